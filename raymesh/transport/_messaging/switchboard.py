"""Listens for peers, keeps them, and passes each message to whoever has registered for it."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from raymesh._tasks import TaskOwner
from raymesh.errors import RaymeshError, TransportError
from raymesh.transport._messaging import protocol
from raymesh.transport._messaging.peer import Handlers, Losses, Peer
from raymesh.transport._messaging.state import LocalState
from raymesh.transport._net.address import Address
from raymesh.transport._net.handshake import Listener
from raymesh.transport._net.stream import Stream

M = TypeVar("M", bound=tuple[Any, ...])
Q = TypeVar("Q", bound=protocol.Question[Any])

TICK = 5.0


class Service:
    """Something that is built on an endpoint and hears its news. The loop calls each method."""

    def on_lost(self, member_id: str, reason: str) -> None:
        """That process is dead, or can't be reached just now."""

    def on_disconnected(self, peer: Peer) -> None:
        """Whatever was shared with this peer is void."""

    def on_message_lost(self, peer: Peer, problem: str) -> None:
        """One end of the pair couldn't handle a message, and nobody knows what it was."""

    def on_abandoned(self, call: str) -> None:
        """That group call has failed, and its code here has been told or has ended."""

    def on_tick(self) -> None:
        """A few seconds have passed."""


class Switchboard:
    """Create it on the loop that will run it. It fills in the port of `local.address`.

    It moves no tensors, so it is all that the coordinator and an agent need.
    """

    def __init__(self, local: LocalState, port: int = 0) -> None:
        self.local = local
        self.loop = asyncio.get_running_loop()
        self.tasks = TaskOwner(self.loop, local.log.task_failed)
        self.services: list[Service] = []
        self.dead = Losses()
        self.handlers = Handlers({}, {}, self._on_lost, self._on_message_lost)
        self._peers: dict[str, Peer] = {}
        host = local.host.address
        self._listener = Listener(host, port, local.credentials, self._admit, self.tasks)
        local.address = local.address._replace(port=self._listener.port)
        self._timer = self.loop.call_later(TICK, self._tick)
        self.answer(protocol.Ping, lambda _peer, _ping: None)
        self.handle(
            protocol.MessageLost, lambda peer, lost: self._on_message_lost(peer, lost.problem)
        )

    def handle(self, kind: type[M], handler: Callable[[Peer, M], object]) -> None:
        """Have `handler` called on the loop with each message of that kind."""
        self.handlers.messages[kind.__name__] = kind, handler

    def answer(self, kind: type[Q], handler: Callable[[Peer, Q], object]) -> None:
        """The same for a question. `handler` gives the answer, or a future or coroutine of it.

        The handler for `Question` itself gets the kinds that have none of their own.
        """
        self.handlers.questions[kind] = handler

    def peer(self, address: Address, *, dial: bool = True) -> Peer:
        peer = self._peers.get(address.id)
        if peer is None:
            peer = Peer(self.local, address, self.handlers)
            self.add(peer)
            if not peer.closed:
                self._on_new_peer(peer)
        peer.address = address  # Its rank may have changed.
        if dial and peer.writing is None:
            peer.connect()  # Also for a recv: the socket is the first to tell of a death.
        return peer

    def peers(self) -> list[Peer]:
        """A copy, so that any thread may call this."""
        return list(self._peers.values())

    def find(self, peer_id: str) -> Peer | None:
        return self._peers.get(peer_id)

    def add(self, peer: Peer) -> None:
        if (reason := self.dead.get(peer.address.id)) is not None:
            peer.close(reason)
        else:
            self._peers[peer.address.id] = peer

    def declare_dead(self, member_id: str, reason: str) -> None:
        """Fail what waits on a process, and refuse it if it comes back."""
        self.dead.add(member_id, reason)
        if peer := self._peers.pop(member_id, None):
            peer.close(reason)
        for service in self.services:
            service.on_lost(member_id, reason)

    def close(self, error: RaymeshError | None = None) -> None:
        for peer in self._peers.values():
            peer.writing = None  # The others must see a loss, and not the failures that follow.
            peer.closed = True
        self.tasks.close(error or TransportError("this endpoint was closed"))
        self._timer.cancel()
        self._listener.close()
        for peer in self.peers():
            peer.close("this endpoint was closed")

    def _on_new_peer(self, peer: Peer) -> None:
        pass

    def _check_hello(self, hello: Any) -> bool:
        return True

    async def _admit(self, stream: Stream, greeting: bytes) -> None:
        hello: protocol.Hello = self.local.loads(greeting)
        if not self._check_hello(hello):
            await stream.send("that is no greeting")
        elif hello.callee != self.local.address.id:
            await stream.send("another process has its port now")
        elif (peer := self.peer(hello.caller, dial=False)).closed:
            await stream.send(protocol.Dismissal(peer.reason))
        elif hello.channel is not None:
            return await self._serve_channel(peer, stream, hello.channel)
        else:
            await stream.send(self.local.life)
            if not peer.closed:
                peer.adopt(stream, hello.life)
                return
        stream.close()

    async def _serve_channel(
        self, peer: Peer, stream: Stream, request: protocol.ChannelRequest
    ) -> None:
        await stream.send("it moves no tensors")
        stream.close()

    def _on_lost(self, peer: Peer) -> None:
        for service in self.services:
            service.on_disconnected(peer)
        if peer.address.id in self._peers:  # Otherwise `declare_dead` tells them.
            for service in self.services:
                service.on_lost(peer.address.id, peer.reason)

    def _on_message_lost(self, peer: Peer, problem: str) -> None:
        """Nobody knows which call the lost message was for, so none may wait for it."""
        peer.fail_questions(TransportError(problem))
        for service in self.services:
            service.on_message_lost(peer, problem)

    def _tick(self) -> None:
        self._timer = self.loop.call_later(TICK, self._tick)
        for service in self.services:
            service.on_tick()
        for peer in self.peers():
            peer.tick()
