"""Members and a matcher in this process, each on its own loop, without Ray."""

from two_ends import on_its_loop
from waiting import until

from raymesh._event_loop import on_loop
from raymesh._queues.matcher import Matcher
from raymesh._queues.service import QueueService
from raymesh.transport._harness import start_endpoint, stop_endpoint
from raymesh.transport._messaging.state import Service


class Queues(Service):
    def __init__(self):
        self.endpoint, self.members = start_endpoint(), []
        self.endpoint.local.services.append(self)
        self.matcher = Matcher(lambda member, message: self.endpoint.peer(member).post(message))

    def on_message(self, peer, message):
        self.matcher.handle(peer.address, message)

    def member(self):
        async def find():
            return self.endpoint.local.address

        self.members.append(me := QueueService(start_endpoint(), find))
        return me

    def waiting(self, puts, takes):
        expected = [("q", puts, takes)] if puts or takes else []
        until(lambda: on_its_loop(self.endpoint, lambda: list(self.matcher.report())) == expected)

    def lose(self, lost):
        self.members.remove(lost)
        stop_endpoint(lost._endpoint)
        for endpoint in [self.endpoint, *(me._endpoint for me in self.members)]:
            on_loop(endpoint.loop, endpoint.declare_dead, lost._local.address.id, "killed")
        on_loop(self.endpoint.loop, self.matcher.on_lost, lost._local.address.id)

    def close(self):
        for me in self.members:
            me.cancel_puts()
            stop_endpoint(me._endpoint)
        stop_endpoint(self.endpoint)


def hold_back(me, kind):
    """Keeps such messages from a member. Returns them, and a function that lets them through."""
    held, handle = [], me.on_message
    me.on_message = lambda *told: held.append(told) if type(told[1]) is kind else handle(*told)

    def release():
        me.on_message = handle
        for told in held:
            handle(*told)

    return held, lambda: on_its_loop(me._endpoint, release)
