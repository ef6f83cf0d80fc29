"""Pulls one peer's offers over the negotiated route, and falls back when a transport fails."""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any

from raymesh._memory.addresses import unfilled_buffer, writable_views
from raymesh._memory.write_guard import WriteGuard
from raymesh._values.packed import Head, PackedValue
from raymesh._values.staging import WINDOW, Item, Staged
from raymesh.errors import RaymeshError, TransportError
from raymesh.transport._interface import Channel, QueueingChannel, SharingChannel
from raymesh.transport._messaging import push_ring
from raymesh.transport._messaging.negotiation import Negotiation, Route
from raymesh.transport._messaging.outbox import is_sent_from_a_copy
from raymesh.transport._messaging.peer import Peer
from raymesh.transport._messaging.protocol import (
    HEAD,
    RING,
    ChannelEnded,
    ChannelRequest,
    CloseChannel,
    DropTransport,
    GetAbilities,
    HeadSizes,
    Ping,
    Pull,
    RingMapped,
    Sent,
    Terms,
    WhenReady,
)
from raymesh.transport._messaging.push_ring import MappedMemory
from raymesh.transport._messaging.state import LocalState
from raymesh.transport._messaging.windows import receive_windows
from raymesh.transport._net.stream import Stream
from raymesh.transport._net.tcp_state import bytes_received, bytes_received_from
from raymesh.transport._registry import only_if_named

STALL_TICKS = 9
"""A transport has failed when it moves nothing for this many ticks while the peer answers."""
_NOISE = 1024
"""Bytes in a tick, which a back end's own chatter may reach."""
_RETRY_DROPPED_TICKS = 60
_MAX_WITHDRAWALS = 8
_WINDOW_IN_PLACE = 1024 * 1024 * 1024
"""Copying threads stand still between windows, so where none takes memory there are few."""
_STALLED = "it stalled"


@dataclass
class _Inbound:
    id: str
    name: str
    device: str
    stream: Stream | None = None
    channel: Channel | None = None
    problem: str | None = None
    withdrawn: bool = False
    """The sender closed it through no fault of the transport."""
    sent: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(0))
    """Counts the pulls whose bytes the sender has vouched for."""
    idle_ticks: int = 0
    guard: WriteGuard | None = None
    """That of the last pull, whose writes show its progress."""
    writes: int = 0
    nbytes: int = 0

    def is_stuck(self, nbytes: int) -> bool:
        """Whether nothing has arrived since this was last asked, for a reason of its own.

        `nbytes` is what the back end's own sockets have received in all.
        """
        writes = self.guard.writes if self.guard else 0
        nbytes += 0 if self.stream is None else bytes_received(self.stream.connection)
        has_moved = writes != self.writes or abs(nbytes - self.nbytes) > _NOISE
        self.writes = writes
        self.nbytes = nbytes
        return not (
            has_moved or (isinstance(self.channel, QueueingChannel) and self.channel.is_queued)
        )


class Puller:
    """One transfer at a time. Another puller, made `like` this one, has channels of its own."""

    def __init__(self, local: LocalState, peer: Peer, like: "Puller | None" = None) -> None:
        self.routes: dict[tuple[str, str | None], Route] = like.routes if like else {}
        self.dropped: dict[str, str] = like.dropped if like else {}
        self.lent = False
        self._local = local
        self._peer = peer
        self._inbound: dict[tuple[str, str], _Inbound] = {}
        self._lock = asyncio.Lock()
        self._active: tuple[_Inbound, asyncio.Timeout] | None = None
        self._idle_ticks = 0
        self._checking = False
        self._small_pulls = 0
        self._ticks_since_drop = 0

    async def route(self, device: str) -> Route:
        """The route, proved by opening its channel."""
        note = ""
        if device != "cpu":  # What its back ends can do changes.
            self.routes.pop((device, None), None)

        async def take_note(_inbound: _Inbound, channel: Channel) -> None:
            nonlocal note
            note = channel.note if isinstance(channel, SharingChannel) else ""

        route = await self._with_fallback(device, None, take_note)
        return replace(route, reason=f"{route.reason}; {note}") if note else route

    async def pull(
        self,
        terms: Terms,
        part: str,
        items: list[Item],
        owner: object,
        guard: WriteGuard | None,
        device: str = "cpu",
    ) -> None:
        """Items that are the user's own, those of an `into`, come with a `guard`."""
        is_into = guard is not None
        writes = guard or WriteGuard()

        async def transfer(inbound: _Inbound, channel: Channel) -> None:
            began = time.perf_counter()
            in_place = part == HEAD or not (terms.staged or Staged in map(type, items))
            size = _WINDOW_IN_PLACE if in_place and isinstance(channel, SharingChannel) else WINDOW
            self._peer.post(Pull(inbound.id, terms.number, part, size))
            nbytes = sum(map(len, items))
            self._local.busy_poll.expect(nbytes)
            if isinstance(owner, PackedValue):
                owner.stop_unless_intact()  # While the request is on its way.
            inbound.guard = writes
            inbound.writes = writes.writes
            await receive_windows(
                channel, inbound.device, items, size, owner, writes, is_into=is_into
            )
            if not is_sent_from_a_copy(items, inbound.device):
                await inbound.sent.acquire()
            self._peer.count(inbound.name, nbytes)
            self._local.on_transfer(inbound.name, time.perf_counter() - began)
            if isinstance(channel, SharingChannel) and nbytes <= push_ring.LARGEST:
                await self._map_ring(inbound, channel)

        if terms.pending and part != HEAD:
            # Not in a transfer, where a busy stream would pass for a stall and hold up the others.
            await self._peer.ask(WhenReady(terms.number))
        if device != "cpu" and (route := self.routes.get((device, None))):
            avoided = [*terms.only_if_named, *only_if_named(self._local.host)]
            if route.transport in avoided:
                del self.routes[device, None]
        await self._with_fallback(device, terms.forced, transfer)

    async def pull_head(self, terms: Terms, sizes: HeadSizes) -> tuple[Head, list[Any]]:
        """The head, and the value's large buffers."""
        parts = [unfilled_buffer(size, readonly=readonly) for size, readonly in sizes.parts]
        await self.pull(terms, HEAD, list(writable_views(parts)), parts, None)
        return (parts[0], parts[1]), parts[2:]

    async def use_channel(
        self, use: Callable[[str, Channel], Awaitable[None]], forced: str | None = None
    ) -> None:
        """`use` gets a channel for host memory and its name, and another if that one fails."""

        async def transfer(inbound: _Inbound, channel: Channel) -> None:
            began = time.perf_counter()
            await use(inbound.id, channel)
            self._local.on_transfer(inbound.name, time.perf_counter() - began)

        await self._with_fallback("cpu", forced, transfer)

    def note_progress(self, nbytes: int) -> None:
        """From within `use_channel`."""
        assert self._active is not None
        self._idle_ticks = 0
        self._peer.count(self._active[0].name, nbytes)

    async def _map_ring(self, inbound: _Inbound, channel: SharingChannel) -> None:
        """Once small pulls recur, and only if this transport is the route and not just forced."""
        route = self.routes.get(("cpu", None))
        if self._peer.incoming_ring is None and route and route.transport == inbound.name:
            self._small_pulls += 1
            if self._small_pulls > 1:
                self._small_pulls = 0
                self._peer.post(Pull(inbound.id, 0, RING))
                memory = memoryview(await channel.map_shared())
                self._peer.incoming_ring = MappedMemory(memory, inbound.name)
                self._peer.post(RingMapped())

    def drop(self, name: str, reason: str) -> None:
        if name not in self.dropped:
            self._local.log.warning(
                "transport dropped", transport=name, peer=str(self._peer.address), reason=reason
            )
        self.dropped[name], self._ticks_since_drop = reason, 0
        self.routes.clear()

    def on_sent(self, sent: Sent) -> None:
        for inbound in self._inbound.values():
            if inbound.id == sent.channel:
                inbound.sent.release()

    def on_channel_ended(self, ended: ChannelEnded) -> None:
        for inbound in list(self._inbound.values()):
            if inbound.id == ended.channel:
                inbound.withdrawn = ended.problem is None
                self._break(inbound, f"on the sender, {ended.problem}")

    def on_lost(self) -> None:
        for inbound in list(self._inbound.values()):
            self._break(inbound, "the peer is lost")

    def tick(self) -> None:
        if self._active is not None and not self._checking:
            self._checking = True
            self._peer.tasks.start(self._check_progress())
        for inbound in list(self._inbound.values()):
            inbound.idle_ticks += 1
            idle = inbound.idle_ticks >= push_ring.IDLE_TICKS and not self._lock.locked()
            if idle and isinstance(
                inbound.channel, SharingChannel
            ):  # It costs little to open again.
                self._close(inbound)
        self._ticks_since_drop += 1
        if self.dropped and self._ticks_since_drop >= _RETRY_DROPPED_TICKS:
            # One that stalled would cost a minute each time that it is tried.
            for name in [name for name, why in self.dropped.items() if why != _STALLED]:
                del self.dropped[name]
            self._ticks_since_drop = 0
            self.routes.clear()

    async def _check_progress(self) -> None:
        # A peer that holds its GIL doesn't answer, so its silence isn't held against a transport.
        with contextlib.suppress(RaymeshError):
            await self._peer.ask(Ping())
            stuck = False
            if self._active is not None:
                inbound = self._active[0]
                sockets = self._local.sockets.get(inbound.name, ())
                stuck = inbound.is_stuck(bytes_received_from(self._peer.address.host, sockets))
            self._idle_ticks = self._idle_ticks + 1 if stuck else 0
        self._checking = False
        if self._active is not None and self._idle_ticks >= STALL_TICKS:
            self._break(self._active[0], _STALLED)

    async def _with_fallback(
        self, device: str, forced: str | None, use: Callable[[_Inbound, Channel], Awaitable[None]]
    ) -> Route:
        losses, withdrawals = self._peer.losses, itertools.count()
        failed: set[str] = set()
        async with self._lock:
            while self._peer.losses == losses:
                route = self.routes.get((device, forced)) or await self._negotiate(device, forced)
                key = (route.transport, "cpu" if route.staged else device)
                if key not in self._inbound:
                    self._inbound[key] = _Inbound(secrets.token_hex(8), *key)
                inbound = self._inbound[key]
                try:
                    await self._attempt(inbound, use)
                    return route
                except asyncio.CancelledError:
                    self._close(inbound)
                    raise
                except Exception as error:
                    await self._ping_and_close(inbound)
                    if inbound.withdrawn:
                        if next(withdrawals) == _MAX_WITHDRAWALS:
                            problem = f"{self._peer.address} no longer offers what was asked for"
                            raise TransportError(problem) from error
                    elif inbound.name in failed or inbound.problem == _STALLED:
                        self._give_up(inbound, error, forced)
                    else:  # One broken connection says nothing against a transport.
                        failed.add(inbound.name)
                        self.routes.pop((device, forced), None)  # It may have learnt something.
        raise self._peer.error()

    async def _attempt(
        self, inbound: _Inbound, use: Callable[[_Inbound, Channel], Awaitable[None]]
    ) -> None:
        try:
            async with asyncio.timeout(None) as alarm:
                self._active, self._idle_ticks = (inbound, alarm), 0
                if inbound.channel is None:
                    transport = await self._local.transport(inbound.name)
                    request = ChannelRequest(inbound.id, inbound.name, inbound.device)
                    inbound.stream = await self._peer.dial(request)
                    inbound.channel = await self._local.connect(
                        transport, inbound.stream, inbound.device, sending=False
                    )
                await use(inbound, inbound.channel)
        finally:
            self._active, inbound.idle_ticks = None, 0
        if inbound.problem is not None:  # It broke just too late to interrupt this transfer.
            self._close(inbound)

    async def _ping_and_close(self, inbound: _Inbound) -> None:
        try:
            # The answer tells a dead peer from a broken transport, and follows the peer's own word.
            await self._peer.ask(Ping())
        finally:
            self._close(inbound)

    def _give_up(self, inbound: _Inbound, error: Exception, forced: str | None) -> None:
        reason = inbound.problem or repr(error)
        if forced is not None:
            raise TransportError(
                f"{forced} failed between {self._ends()}: {reason}. "
                "Without transport=, the next one that works is used."
            ) from error
        self.drop(inbound.name, reason)
        self._peer.post(DropTransport(inbound.name, reason))

    async def _negotiate(self, device: str, forced: str | None) -> Route:
        sender = await self._peer.ask(GetAbilities(device))
        case = Negotiation(
            sender, await self._local.abilities(device), device, dict(self.dropped), forced
        )
        route = await self._local.negotiator(case)
        if not route.transport:
            reasons = [f"{name}: {why}" for name, why in route.rejected.items()]
            if forced is None:
                self.dropped.clear()  # Nothing is left to lose by trying them all next time.
            else:
                reasons = [f"{forced}: {route.rejected[forced]}"]
            raise TransportError(f"no route between {self._ends()} ({'; '.join(reasons)})")
        self.routes[device, forced] = route
        return route

    def _break(self, inbound: _Inbound, problem: str) -> None:
        inbound.problem = inbound.problem or problem
        if self._active is None or self._active[0] is not inbound:
            self._close(inbound)
        elif not self._active[1].expired():
            self._active[1].reschedule(0)

    def _close(self, inbound: _Inbound) -> None:
        if self._inbound.get((inbound.name, inbound.device)) is inbound:
            del self._inbound[inbound.name, inbound.device]
            self._peer.post_when_connected(CloseChannel(inbound.id))
            if inbound.stream is not None:
                inbound.stream.close()
            if inbound.channel is not None:
                inbound.channel.close()

    def _ends(self) -> str:
        return f"{self._peer.address} and {self._local.address}"
