"""One process's end of every conversation. Its operations may be called from any thread."""

import asyncio
from collections.abc import Callable, Hashable, Iterator
from numbers import Integral
from typing import Any

from raymesh import _fork
from raymesh._event_loop import on_loop, running_loop
from raymesh._future import FINISHED, Future, chain, fail, watch
from raymesh._tasks import TaskOwner, launch
from raymesh.errors import ConfigError, TransportError
from raymesh.transport import _registry
from raymesh.transport._messaging.inbox import Inbox
from raymesh.transport._messaging.incoming import PendingRecv
from raymesh.transport._messaging.negotiation import Route
from raymesh.transport._messaging.outbox import Outbox
from raymesh.transport._messaging.peer import Losses, Peer
from raymesh.transport._messaging.puller import Puller
from raymesh.transport._messaging.snapshots import SnapshotStore
from raymesh.transport._messaging.state import LocalState
from raymesh.transport._net.address import Address
from raymesh.transport._net.handshake import Listener
from raymesh.transport._net.stream import Wire
from raymesh.transport._values.packed import PackedValue

TICK = 5.0


class Endpoint:
    """Create it on the loop that will run it. It fills in the port of `local.address`."""

    def __init__(self, local: LocalState) -> None:
        self.local = local
        self.loop = asyncio.get_running_loop()
        self.tasks = TaskOwner(self.loop, local.log.task_failed)
        self._listener = Listener(local.host.address, local.secret, self._admit)
        local.address = local.address._replace(port=self._listener.port)
        self._peers: dict[str, Peer] = {}
        self._pullers: dict[Peer, Puller] = {}
        self._dead = Losses()
        self._depth = _fork.depth
        self._generation = 0
        self._returned = False
        self._outbox = outbox = Outbox(local)
        self._inbox = inbox = Inbox(local, self._puller, outbox.is_sending_to)
        self.snapshots = snapshots = SnapshotStore(local, outbox, self._puller)
        self._handlers: dict[str, Callable[..., Any]] = {
            "letter": inbox.on_letter,
            "offer": inbox.on_offer,
            "withdraw": inbox.on_withdraw,
            "credit": outbox.on_credit,
            "tray mapped": outbox.on_tray_mapped,
            "tray closed": lambda peer: setattr(peer, "incoming_tray", None),
            "pull": outbox.on_pull,
            "done": outbox.on_done,
            "close": outbox.on_close,
            "borrow": snapshots.on_borrow,
            "unmap": snapshots.on_unmap,
            "return loans": lambda peer: outbox.fail(peer, peer.error(), loans=True),
            "returned": inbox.on_returned,
            "garbled": self._on_garbled,
            "sent": lambda peer, channel: self._puller(peer).on_sent(channel),
            "broke": lambda peer, *details: self._puller(peer).on_broke(*details),
            "drop": lambda peer, *details: self._puller(peer).drop(*details),
            "route": lambda peer, device: self._puller(peer).route(device),
            "abilities": lambda _peer: local.abilities(),
            "ping": lambda _peer: None,
            "lost": self._on_lost,
        }
        self._timer = self.loop.call_later(TICK, self._tick)

    def send(
        self,
        value: Any,
        to: Address,
        tag: Hashable = 0,
        transport: str | None = None,
        generation: int | None = None,
    ) -> Future[None]:
        if type(tag) is not int:
            tag = _plain_tag(tag)
        packed = self.local.split(value)
        if transport is not None:
            carried = _registry.lookup(transport).devices
            for device in packed.manifest.by_device.keys() - carried:
                raise ConfigError(
                    f"{transport} carries {' and '.join(sorted(carried))} tensors, not {device}. "
                    "Leave out transport= to get one that does."
                )

        if running_loop() is self.loop:
            outcome = self._begin_send(to, packed, tag, generation, transport, None)
            if outcome is FINISHED:
                return outcome
        else:
            outcome = Future()
            packed.pin(outcome)
            self._later(outcome, self._send_for, outcome, to, packed, tag, generation, transport)
        return watch(outcome, ("{} to take a message (tag {!r})", to, tag), self.local.log)

    def recv(
        self, source: Address, tag: Hashable = 0, into: Any = None, generation: int | None = None
    ) -> Future[Any]:
        if type(tag) is not int:
            tag = _plain_tag(tag)
        target = None if into is None else self.local.split(into, filling=True)
        outcome: Future[Any] = Future(("a message from {} (tag {!r})", source, tag), self.local.log)
        if target is not None:
            target.pin(outcome)
        receipt = PendingRecv(outcome, target, generation)
        if running_loop() is self.loop:
            self._begin_recv(source, tag, receipt)
        else:
            self._later(outcome, self._begin_recv, source, tag, receipt)
        return outcome

    def route(self, to: Address, device: str = "cpu") -> Future[Route]:
        _fork.refuse_in_child(self._depth)

        async def ask() -> Route:
            route: Route = await self.peer(to).ask("route", device)
            return route

        return launch(ask(), self.loop, Future(f"a route to {to}", self.local.log))

    def peer(self, address: Address, *, dial: bool = True) -> Peer:
        peer = self._peers.get(address.id)
        if peer is None:
            peer = Peer(self.local, address, self._handlers)
            if (reason := self._dead.get(address.id)) is not None:
                peer.close(reason)
            else:
                self._peers[address.id] = peer
                self._inbox.on_new_peer(peer)
                if self._returned:
                    self._tell_of_return(peer)
        peer.address = address  # Its rank may have changed.
        if dial and peer.writing is None:
            peer.connect()  # Also for a recv: the socket is the first to tell of a death.
        return peer

    def declare_dead(self, member_id: str, reason: str) -> None:
        """Fail what waits on a member, and refuse it if it comes back."""
        self._dead.add(member_id, reason)
        if peer := self._peers.pop(member_id, None):
            peer.close(reason)

    def enter_generation(self, generation: int) -> None:
        self._generation, self._returned = generation, False
        self._outbox.enter_generation(generation, _outdated(generation))
        self._inbox.enter_generation(generation, _outdated(generation))

    def announce_return(self, generation: int) -> None:
        """This rank's part of a run has ended, so the others must not wait for it."""
        if generation == self._generation:
            self._returned = True
            self._inbox.stop_receiving()
            for peer in self._peers.values():
                self._tell_of_return(peer)

    def traffic(self) -> Iterator[tuple[Address, Route | None, int]]:
        """For each live sender: its host route, if negotiated, and the bytes that it has sent."""
        for peer in self._peers.values():
            routes = self._pullers[peer].routes if peer in self._pullers else {}
            route = routes.get(("cpu", None)) or next(iter(routes.values()), None)
            if route or peer.moved:
                yield peer.address, route, peer.moved.total()

    def close(self) -> None:
        self._timer.cancel()
        self._listener.close()
        for peer in list(self._peers.values()):
            peer.close("this endpoint was closed")

    def _begin_send(
        self,
        to: Address,
        packed: PackedValue,
        tag: Hashable,
        generation: int | None,
        forced: str | None,
        caller: Future[None] | None,
    ) -> Future[None]:
        if generation is not None and generation < self._generation:
            return _failed(_outdated(self._generation))
        return self._outbox.send(self.peer(to), packed, tag, generation, forced, caller)

    def _send_for(self, caller: Future[None], *message: Any) -> None:
        if (begun := self._begin_send(*message, caller=caller)) is not caller:  # type: ignore[misc]
            chain(begun, caller)

    def _begin_recv(self, source: Address, tag: Hashable, receipt: PendingRecv) -> None:
        # Another thread may have read the generation just before it changed.
        if receipt.generation is not None and receipt.generation < self._generation:
            fail(receipt.outcome, _outdated(self._generation))
        else:
            self._inbox.recv(self.peer(source), tag, receipt)

    def _tell_of_return(self, peer: Peer) -> None:
        if peer.address.group == self.local.address.group:
            peer.post_when_connected(("returned", self._generation))

    def _later(self, outcome: Future[Any], begin: Callable[..., None], *args: Any) -> None:
        if self._depth != _fork.depth:  # asyncio tells a forked child that it has no running loop.
            outcome.cancel()
            _fork.refuse_in_child(self._depth)

        def guarded() -> None:
            try:
                if not outcome.done():
                    begin(*args)
            except Exception as error:
                fail(outcome, error)

        on_loop(self.loop, guarded)

    def _puller(self, peer: Peer) -> Puller:
        puller = self._pullers.get(peer) or Puller(self.local, peer)
        if not peer.closed:
            self._pullers[peer] = puller
        return puller

    async def _admit(self, wire: Wire) -> None:
        caller, wanted, channel = await wire.recv()
        peer = self.peer(caller, dial=False)
        if wanted != self.local.address.id:
            await wire.send("another member has its port now")
        elif peer.closed:
            await wire.send("it has given this member up as lost")
        elif channel:
            await self._outbox.serve(peer, wire, *channel)
        else:
            await wire.send(None)
            if not peer.closed:
                peer.adopt(wire)
                return
        wire._close()

    def _on_lost(self, peer: Peer) -> None:
        if puller := self._pullers.get(peer):
            puller.on_lost()
            if peer.closed:
                del self._pullers[peer]
        self.snapshots.on_lost(peer)
        self._outbox.on_lost(peer)
        self._inbox.on_lost(peer)

    def _on_garbled(self, peer: Peer, problem: str) -> None:
        """Nobody knows which call the lost message was for, so none may wait for it."""
        error = TransportError(problem)
        self._outbox.fail(peer, error, loans=False)
        self._inbox.fail(peer, error)
        peer.fail_questions(error)

    def _tick(self) -> None:
        self._timer = self.loop.call_later(TICK, self._tick)
        self.local.pool.trim()
        self.snapshots.trim()
        self._inbox.sweep()
        for puller in self._pullers.values():
            puller.tick()
        for peer in self._peers.values():
            self._outbox.trim(peer)
            peer.acknowledge()


def _plain_tag(tag: object) -> int | str:
    """Not of a subclass, such as an enum, which the receiver might be unable to unpickle."""
    if isinstance(tag, str) and len(tag) <= 1024:
        return tag if type(tag) is str else str.__str__(tag)
    if isinstance(tag, Integral):
        return int(tag)
    raise ConfigError(f"a tag is an int or a short string, not {tag!r:.80}")


def _outdated(generation: int) -> TransportError:
    return TransportError(
        f"the group went on to generation {generation}, and ranks don't carry over. "
        "Address a Member to reach it across generations."
    )


def _failed(error: Exception) -> Future[None]:
    future: Future[None] = Future()
    fail(future, error)
    return future
