"""The queue services of a `LocalMesh`'s members."""

from local_mesh import run_on
from waiting import until


class Queues:
    def __init__(self, mesh):
        self.mesh, self._members = mesh, {}

    def member(self):
        (me,) = self.mesh.group("a")
        self._members[me.client.queues] = me
        return me.client.queues

    def waiting(self, puts, takes):
        expected = [("q", puts, takes)] if puts or takes else []
        until(lambda: self.mesh.run(lambda: list(self.mesh.state.queues.report())) == expected)

    def lose(self, lost):
        self.mesh.lose(self._members[lost])


def hold_back(me, kind):
    """Keeps such messages from a member. Returns them, and a function that lets them through."""
    held, messages, name = [], me._endpoint.handlers.messages, kind.__name__
    if name not in messages:
        me._link.listen(kind, held.append)
        return held, None
    _, handle = messages[name]
    me._endpoint.handle(kind, lambda *told: held.append(told))

    def release():
        me._endpoint.handle(kind, handle)
        for told in held:
            handle(*told)

    return held, lambda: run_on(me._endpoint.loop, release)
