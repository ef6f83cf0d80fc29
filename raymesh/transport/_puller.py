"""Pulls one peer's offers over the negotiated route, and falls back when a transport fails."""

import asyncio
import mmap
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from raymesh._future import background
from raymesh.errors import MemberLostError, TransportError
from raymesh.transport import _tray
from raymesh.transport._interface import Channel
from raymesh.transport._local import Local, Window
from raymesh.transport._memory import batches
from raymesh.transport._negotiate import Negotiation, Route
from raymesh.transport._outbox import HEAD, SEGMENT, TRAY
from raymesh.transport._parcel import Head
from raymesh.transport._peer import Peer
from raymesh.transport._shm import ShmChannel
from raymesh.transport._staging import WINDOW, Item, writable
from raymesh.transport._wire import Wire

STALL_TICKS = 12
"""A transport has failed when it moves nothing for this many ticks while the peer answers."""


@dataclass
class _Inbound:
    id: str
    name: str
    device: str
    wire: Wire | None = None
    channel: Channel | None = None
    problem: str | None = None
    withdrawn: bool = False
    """The sender closed it through no fault of the transport."""


class Puller:
    def __init__(self, local: Local, peer: Peer) -> None:
        self.routes: dict[tuple[str, str | None], Route] = {}
        self._local = local
        self._peer = peer
        self._dropped: dict[str, str] = {}
        self._inbound: dict[tuple[str, str], _Inbound] = {}
        self._lock = asyncio.Lock()
        self._active: tuple[_Inbound, asyncio.Timeout] | None = None
        self._idle_ticks = 0
        self._checking = False
        self._has_tray = False

    async def route(self, device: str) -> Route:
        """The route, proved by opening its channel."""

        async def nothing(_inbound: _Inbound, _channel: Channel) -> None:
            pass

        return await self._with_fallback(device, None, nothing)

    async def pull(
        self,
        offer: int,
        lane: str,
        items: list[Item],
        owner: object,
        device: str = "cpu",
        forced: str | None = None,
    ) -> None:
        async def transfer(inbound: _Inbound, channel: Channel) -> None:
            began = time.perf_counter()
            self._peer.post(("pull", inbound.id, offer, lane))
            for count, window in enumerate(batches(items, WINDOW)):
                if count:
                    await asyncio.sleep(0)
                buffers, complete = writable(window, inbound.device)
                await channel.recv(Window(buffers, owner))
                complete()
                self._idle_ticks = 0
            nbytes = sum(map(len, items))
            self.count(inbound.name, nbytes)
            self._local.on_transfer(inbound.name, time.perf_counter() - began)
            if isinstance(channel, ShmChannel) and nbytes <= _tray.LARGEST and not self._has_tray:
                # More of this size will follow. Only if `shm` is the route, not just forced once.
                route = self.routes.get(("cpu", None))
                if route is not None and route.transport == inbound.name:
                    self._has_tray = True
                    self._peer.post(("pull", inbound.id, offer, TRAY))
                    self._peer.incoming_tray = memoryview(await channel.map_shared())
                    self._peer.post(("tray mapped",))

        await self._with_fallback(device, forced, transfer)

    async def pull_head(self, offer: int, sizes: tuple[int, int], forced: str | None) -> Head:
        skeleton, manifest = map(bytearray, sizes)
        items: list[Item] = [memoryview(part) for part in (skeleton, manifest) if part]
        await self.pull(offer, HEAD, items, items, forced=forced)
        return bytes(skeleton), bytes(manifest)

    async def map_segment(self, offer: int) -> mmap.mmap | None:
        """The offer's own memory, if the route is shared memory."""
        mapped = None

        async def transfer(inbound: _Inbound, channel: Channel) -> None:
            nonlocal mapped
            if isinstance(channel, ShmChannel):
                self._peer.post(("pull", inbound.id, offer, SEGMENT))
                mapped = await channel.map_shared()

        await self._with_fallback("cpu", None, transfer)
        return mapped

    def count(self, transport: str, nbytes: int) -> None:
        self._peer.moved[transport] += nbytes
        self._local.received[transport] += nbytes

    def drop(self, name: str, reason: str) -> None:
        if name not in self._dropped:
            self._local.log.warning(
                "transport dropped", transport=name, peer=str(self._peer.address), reason=reason
            )
        self._dropped[name] = reason
        self.routes.clear()

    def on_broke(self, channel_id: str, problem: str | None) -> None:
        for inbound in list(self._inbound.values()):
            if inbound.id == channel_id:
                inbound.withdrawn = problem is None
                self._break(inbound, f"on the sender, {problem}")

    def on_lost(self) -> None:
        for inbound in list(self._inbound.values()):
            self._break(inbound, "the peer is lost")

    def tick(self) -> None:
        if self._active is not None and not self._checking:
            self._checking = True
            background(self._check_progress())

    async def _check_progress(self) -> None:
        # A peer that holds its GIL doesn't answer, so its silence isn't held against a transport.
        try:
            await self._peer.ask("ping")
        except MemberLostError:
            return
        self._checking = False
        self._idle_ticks += 1
        if self._active is not None and self._idle_ticks >= STALL_TICKS:
            self._break(self._active[0], "it stalled")

    async def _with_fallback(
        self, device: str, forced: str | None, use: Callable[[_Inbound, Channel], Awaitable[None]]
    ) -> Route:
        async with self._lock:
            while True:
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
                    await self._recover(inbound, error, forced)

    async def _attempt(
        self, inbound: _Inbound, use: Callable[[_Inbound, Channel], Awaitable[None]]
    ) -> None:
        try:
            async with asyncio.timeout(None) as alarm:
                self._active, self._idle_ticks = (inbound, alarm), 0
                if inbound.channel is None:
                    transport = await self._local.transport(inbound.name)
                    inbound.wire = await self._peer.dial(inbound.id, inbound.name, inbound.device)
                    inbound.channel = await transport.connect(
                        inbound.wire, device=inbound.device, sending=False
                    )
                await use(inbound, inbound.channel)
        finally:
            self._active = None
        if inbound.problem is not None:  # It broke just too late to interrupt this transfer.
            self._close(inbound)

    async def _recover(self, inbound: _Inbound, error: Exception, forced: str | None) -> None:
        try:
            # The answer tells a dead peer from a broken transport, and follows the peer's own word.
            await self._peer.ask("ping")
        finally:
            self._close(inbound)
        if inbound.withdrawn:
            return
        reason = inbound.problem or repr(error)
        if forced is not None:
            raise TransportError(
                f"{forced} failed between {self._ends()}: {reason}. "
                "Without transport=, the next one that works is used."
            ) from error
        self.drop(inbound.name, reason)
        self._peer.post(("drop", inbound.name, reason))

    async def _negotiate(self, device: str, forced: str | None) -> Route:
        sender = await self._peer.ask("abilities")
        case = Negotiation(sender, self._local.abilities(), device, dict(self._dropped), forced)
        route = await self._local.negotiator(case)
        if not route.transport:
            reasons = [f"{name}: {why}" for name, why in route.rejected.items()]
            if forced is None:
                self._dropped.clear()  # Nothing is left to lose by trying them all next time.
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
            self._peer.post(("close", inbound.id))
            if inbound.wire is not None:
                inbound.wire._close()
            if inbound.channel is not None:
                inbound.channel.close()

    def _ends(self) -> str:
        return f"{self._peer.address} and {self._local.address}"
