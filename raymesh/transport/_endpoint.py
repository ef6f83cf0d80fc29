"""One process's end of every conversation. Its operations may be called from any thread."""

import asyncio
from collections.abc import Callable, Hashable, Iterator
from numbers import Integral
from typing import Any

from raymesh._future import FINISHED, Future, chain, launch, on_loop
from raymesh.errors import ConfigError, TransportError
from raymesh.transport import _registry
from raymesh.transport._gate import Gate
from raymesh.transport._inbox import Inbox
from raymesh.transport._letter import Receipt
from raymesh.transport._local import Address, Local
from raymesh.transport._negotiate import Route
from raymesh.transport._outbox import Outbox
from raymesh.transport._peer import Losses, Peer
from raymesh.transport._puller import Puller
from raymesh.transport._shelf import Shelf
from raymesh.transport._wire import Wire

TICK = 5.0


class Endpoint:
    """Create it on the loop that will run it. It fills in the port of `local.address`."""

    def __init__(self, local: Local) -> None:
        self.local = local
        self.loop = asyncio.get_running_loop()
        self._gate = Gate(local.host.address, local.secret, self._admit)
        local.address = local.address._replace(port=self._gate.port)
        self._peers: dict[str, Peer] = {}
        self._pullers: dict[Peer, Puller] = {}
        self._dead = Losses()
        self._outbox = outbox = Outbox(local)
        self._inbox = inbox = Inbox(local, self._puller, outbox.is_sending_to)
        self.shelf = shelf = Shelf(local, outbox, self._puller)
        self._handlers: dict[str, Callable[..., Any]] = {
            "letter": inbox.on_letter,
            "offer": inbox.on_offer,
            "withdraw": inbox.on_withdraw,
            "credit": outbox.on_credit,
            "tray mapped": outbox.on_tray_mapped,
            "pull": outbox.on_pull,
            "done": outbox.on_done,
            "close": outbox.on_close,
            "borrow": shelf.on_borrow,
            "unmap": shelf.on_unmap,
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
        *,
        tag: Hashable = 0,
        transport: str | None = None,
        generation: int | None = None,
    ) -> Future[None]:
        _check_tag(tag)
        parcel = self.local.split(value)
        if transport is not None:
            carried = _registry.lookup(transport).devices
            for device in parcel.manifest.lanes.keys() - carried:
                raise ConfigError(
                    f"{transport} carries {' and '.join(sorted(carried))} tensors, not {device}. "
                    "Leave out transport= to get one that does."
                )

        def begin() -> Future[None]:
            return self._outbox.send(self.peer(to), parcel, tag, generation, transport)

        if asyncio._get_running_loop() is self.loop:
            outcome = begin()
            if outcome is FINISHED:
                return outcome
            outcome._retrieved = False
        else:
            outcome = Future()
            self._later(lambda: chain(begin(), outcome), outcome)
        return outcome._watch(("{} to take a message (tag {!r})", to, tag), self.local.log)

    def recv(
        self, source: Address, *, tag: Hashable = 0, into: Any = None, generation: int | None = None
    ) -> Future[Any]:
        _check_tag(tag)
        target = None if into is None else self.local.split(into, filling=True)
        outcome: Future[Any] = Future(("a message from {} (tag {!r})", source, tag), self.local.log)
        receipt = Receipt(outcome, target, generation)
        if asyncio._get_running_loop() is self.loop:
            self._inbox.recv(self.peer(source), tag, receipt)
        else:
            self._later(lambda: self._inbox.recv(self.peer(source), tag, receipt), outcome)
        return outcome

    def route(self, to: Address, device: str = "cpu") -> Future[Route]:
        async def ask() -> Route:
            route: Route = await self.peer(to).ask("route", device)
            return route

        return launch(ask(), self.loop, Future(f"a route to {to}", self.local.log))

    def peer(self, address: Address, *, dial: bool = True) -> Peer:
        peer = self._peers.get(address.id)
        if peer is None:
            peer = Peer(self.local, address, self._handlers)
            peer.lost = self._dead.get(address.id)
            if peer.lost is None:
                self._peers[address.id] = peer
        peer.address = address  # Its rank may have changed.
        if dial:
            peer.connect()  # Also for a recv: the socket is the first to tell of a death.
        return peer

    def has_lost(self, address: Address) -> bool:
        peer = self._peers.get(address.id)
        return address.id in self._dead or (peer is not None and peer.lost is not None)

    def declare_dead(self, member_id: str, reason: str) -> None:
        """Fail what waits on a member, and refuse it if it comes back."""
        self._dead.add(member_id, reason)
        if peer := self._peers.pop(member_id, None):
            peer.lose(reason)

    def enter_generation(self, generation: int) -> None:
        error = TransportError(
            f"the group went on to generation {generation}, and ranks don't carry over. "
            "Address a Member to reach it across generations."
        )
        self._outbox.enter_generation(generation, error)
        self._inbox.enter_generation(generation, error)
        # A pair that only lost its connection may try again.
        self._peers = {key: peer for key, peer in self._peers.items() if peer.lost is None}

    def traffic(self) -> Iterator[tuple[Address, Route | None, int]]:
        """For each live sender: its host route, if negotiated, and the bytes that it has sent."""
        for peer in self._peers.values():
            routes = self._pullers[peer].routes if peer in self._pullers else {}
            route = routes.get(("cpu", None)) or next(iter(routes.values()), None)
            if peer.lost is None and (route or peer.moved):
                yield peer.address, route, peer.moved.total()

    def close(self) -> None:
        self._timer.cancel()
        self._gate.close()
        for peer in list(self._peers.values()):
            peer.lose("this endpoint was closed")

    def _later(self, begin: Callable[[], None], outcome: Future[Any]) -> None:
        def guarded() -> None:
            try:
                if not outcome.done():
                    begin()
            except Exception as error:
                outcome._fail(error)

        on_loop(self.loop, guarded)

    def _puller(self, peer: Peer) -> Puller:
        puller = self._pullers.get(peer) or Puller(self.local, peer)
        if peer.lost is None:
            self._pullers[peer] = puller
        return puller

    async def _admit(self, wire: Wire) -> None:
        caller, wanted, channel = await wire.recv()
        known = self._peers.get(caller.id)
        if known is not None and known.lost is not None and not channel:
            del self._peers[caller.id]
        peer = self.peer(caller, dial=False)
        if wanted != self.local.address.id:
            await wire.send("another member has its port now")
        elif peer.lost is not None:
            await wire.send("it has given this member up as lost")
        elif channel:
            await self._outbox.serve(peer, wire, *channel)
        else:
            await wire.send(None)
            peer.adopt(wire)
            return
        wire._close()

    def _on_lost(self, peer: Peer) -> None:
        if puller := self._pullers.pop(peer, None):
            puller.on_lost()
        self.shelf.on_lost(peer)
        self._outbox.on_lost(peer)
        self._inbox.on_lost(peer)

    def _tick(self) -> None:
        self._timer = self.loop.call_later(TICK, self._tick)
        self.local.pool.trim()
        self.shelf.trim()
        self._inbox.sweep()
        for puller in self._pullers.values():
            puller.tick()


def _check_tag(tag: object) -> None:
    if type(tag) is int:
        return
    if not (isinstance(tag, Integral) or (isinstance(tag, str) and len(tag) <= 1024)):
        raise ConfigError(f"a tag is an int or a short string, not {tag!r:.80}")
