"""The puts of one entry into `mesh.run`'s function. A failure ends only the uncommitted ones."""

from raymesh._client.call import Call
from raymesh._future import Future, chain


class RunPuts:
    """The run goes on from its last commit, so it never makes the puts before that again."""

    def __init__(self) -> None:
        self._uncommitted: set[Future[None]] = set()

    def follow(self, put: Future[None], call: Call) -> Future[None]:
        """The user's future, which ends with the call even where the put itself goes on."""
        outcome: Future[None] = Future()

        def on_end(_: object) -> None:
            if put in self._uncommitted or (outcome.cancelled() and not call.cancelled):
                put.cancel()
            self._uncommitted.discard(put)

        self._uncommitted.add(put)
        outcome.add_done_callback(on_end)
        chain(put, outcome, cancel=False)
        call.watch(False, outcome)
        return outcome

    def on_commit(self) -> None:
        self._uncommitted.clear()
