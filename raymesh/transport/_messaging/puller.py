"""Pulls one peer's offers over the negotiated route, and falls back when a transport fails."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from raymesh._memory.addresses import unfilled_buffer, writable_views
from raymesh._memory.write_guard import WriteGuard
from raymesh._values.packed import Head, PackedValue
from raymesh._values.staging import WINDOW, Item, Staged
from raymesh.errors import RaymeshError, TransportError
from raymesh.transport._interface import Channel, SharingChannel
from raymesh.transport._messaging import push_ring
from raymesh.transport._messaging.negotiation import SMALL_MESSAGE, Negotiation, Route
from raymesh.transport._messaging.open_offers import read_offer
from raymesh.transport._messaging.peer import Peer
from raymesh.transport._messaging.pipeline import ALONE, Pipeline, PipelineUse
from raymesh.transport._messaging.protocol import (
    HEAD,
    RING,
    ChannelEnded,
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
from raymesh.transport._registry import only_if_named

STALL_TICKS = 9
"""A transport has failed when it moves nothing for this many ticks while the peer answers."""
_RETRY_DROPPED_TICKS = 60
_PAUSES = (0.02, 0.1, 0.3)
"""When none is left, those that haven't stalled are tried again after each of these."""
_MOST_REFUSALS = 8
_MOST_WITHDRAWALS = 1000
"""A pull also starts anew when the sender withdraws another one of its pipeline."""
_WINDOW_IN_PLACE = 1024 * 1024 * 1024
"""Copying threads stand still between windows, so where none takes memory there are few."""
_STALLED = "it stalled"

_Use = Callable[[Pipeline, PipelineUse, Channel], Awaitable[None]]


class Puller:
    """Pulls of like sizes share a pipeline. A much smaller one passes them in another."""

    def __init__(self, local: LocalState, peer: Peer) -> None:
        self.routes: dict[tuple[str, str | None], Route] = {}
        self.dropped: dict[str, str] = {}
        self._local = local
        self._peer = peer
        self._pipelines: dict[str, Pipeline] = {}
        self._negotiating = asyncio.Lock()
        self._checking = False
        self._is_mapping = False
        self._missed_pushes = 0
        self._ticks_since_drop = 0

    async def route(self, device: str) -> Route:
        """The route, proved by opening its channel."""
        note = ""
        if device != "cpu":  # What its back ends can do changes.
            self.routes.pop((device, None), None)

        async def take_note(_pipeline: Pipeline, _place: PipelineUse, channel: Channel) -> None:
            nonlocal note
            note = channel.note if isinstance(channel, SharingChannel) else ""

        route = await self._with_fallback(device, None, 0, take_note)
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
        nbytes = sum(map(len, items))
        in_place = part == HEAD or not (terms.staged or Staged in map(type, items))

        def before_reading(pipeline: Pipeline) -> None:
            self._local.busy_poll.expect(nbytes)
            if isinstance(owner, PackedValue):
                owner.stop_unless_intact()
            pipeline.guard = writes

        async def transfer(pipeline: Pipeline, place: PipelineUse, channel: Channel) -> None:
            began = time.perf_counter()
            if terms.opened and part != HEAD and isinstance(channel, SharingChannel):
                before_reading(pipeline)
                if await read_offer(channel, terms.opened, items, writes):
                    self._local.on_transfer(pipeline.name, time.perf_counter() - began)
                    return self._peer.count(pipeline.name, nbytes)
            size = _WINDOW_IN_PLACE if in_place and isinstance(channel, SharingChannel) else WINDOW

            async def read() -> float:
                began = time.perf_counter()
                before_reading(pipeline)  # While the request is on its way.
                await receive_windows(
                    channel, pipeline.device, items, size, owner, writes, is_into=is_into
                )
                return time.perf_counter() - began

            # For few bytes, a copy is cheaper than the sender's word that they were valid.
            needs_word = pipeline.device != "cpu" or len(items) > 16 or nbytes > SMALL_MESSAGE
            pull = Pull(pipeline.id, terms.number, part, size, needs_word)
            self._local.on_transfer(pipeline.name, await pipeline.pull(place, pull, read))
            self._peer.count(pipeline.name, nbytes)
            if terms.ring_size and isinstance(channel, SharingChannel):
                self._note_missed_push(pipeline.name, terms.ring_size)

        if terms.pending and part != HEAD:
            # Not in a transfer, where a busy stream would pass for a stall and hold up the others.
            await self._peer.ask(WhenReady(terms.number))
        if device != "cpu" and (route := self.routes.get((device, None))):
            avoided = [*terms.only_if_named, *only_if_named(self._local.host)]
            if route.transport in avoided:
                del self.routes[device, None]
        await self._with_fallback(device, terms.forced, nbytes, transfer)

    async def pull_head(self, terms: Terms, sizes: HeadSizes) -> tuple[Head, list[Any]]:
        """The head, and the value's large buffers."""
        parts = [unfilled_buffer(size, readonly=readonly) for size, readonly in sizes.parts]
        await self.pull(terms, HEAD, list(writable_views(parts)), parts, None)
        return (parts[0], parts[1]), parts[2:]

    async def use_channel(
        self, use: Callable[[Pipeline, Channel], Awaitable[None]], forced: str | None = None
    ) -> None:
        """`use` gets a channel for host memory to itself, and another if that one fails."""

        async def transfer(pipeline: Pipeline, place: PipelineUse, channel: Channel) -> None:
            began = time.perf_counter()
            place.is_waiting = False
            await use(pipeline, channel)
            self._local.on_transfer(pipeline.name, time.perf_counter() - began)

        await self._with_fallback("cpu", forced, ALONE, transfer)

    def drop(self, name: str, reason: str) -> None:
        if name not in self.dropped:
            self._local.log.warning(
                "transport dropped", transport=name, peer=str(self._peer.address), reason=reason
            )
        self.dropped[name], self._ticks_since_drop = reason, 0
        self.routes.clear()

    def on_sent(self, sent: Sent) -> None:
        if pipeline := self._pipelines.get(sent.channel):
            pipeline.on_sent(sent.number)

    def on_channel_ended(self, ended: ChannelEnded) -> None:
        if pipeline := self._pipelines.get(ended.channel):
            pipeline.withdrawn = ended.problem is None
            pipeline.fail(f"on the sender, {ended.problem}")

    def on_lost(self) -> None:
        for pipeline in self._pipelines.values():
            pipeline.fail("the peer is lost")

    def tick(self) -> None:
        for pipeline in self._pipelines.values():
            pipeline.idle_ticks += 1
            if pipeline.is_busy and not self._checking:
                self._checking = True
                self._peer.tasks.start(self._check_progress())
            elif (
                pipeline.is_cheap
                and pipeline.idle_ticks >= push_ring.IDLE_TICKS
                and not pipeline.is_busy
            ):
                pipeline.close()
        self._forget_closed()
        self._ticks_since_drop += 1
        if self.dropped and self._ticks_since_drop >= _RETRY_DROPPED_TICKS:
            # One that stalled would cost a minute each time that it is tried.
            for name in [name for name, why in self.dropped.items() if why != _STALLED]:
                del self.dropped[name]
            self._ticks_since_drop = 0
            self.routes.clear()

    def _note_missed_push(self, name: str, size: int) -> None:
        """A ring is mapped once such pulls recur, if this transport is the route and not forced."""
        route = self.routes.get(("cpu", None))
        ring = self._peer.incoming_ring
        is_larger = ring is None or size > len(ring.memory)
        if route and route.transport == name and is_larger and not self._is_mapping:
            self._missed_pushes += 1
            if self._missed_pushes > 1:
                self._missed_pushes = 0
                self._is_mapping = True
                self._peer.tasks.start(self._map_ring(name, size))

    async def _map_ring(self, name: str, size: int) -> None:
        async def transfer(pipeline: Pipeline, place: PipelineUse, channel: Channel) -> None:
            assert isinstance(channel, SharingChannel)
            memory = await pipeline.pull(
                place, Pull(pipeline.id, 0, RING, size), channel.map_shared
            )
            await self._peer.ask(Ping())  # The answer follows the last push into the old ring.
            self._peer.incoming_ring = MappedMemory(memoryview(memory), name)
            self._peer.post(RingMapped())

        with contextlib.suppress(RaymeshError):
            await self._with_fallback("cpu", name, 1, transfer)
        self._is_mapping = False

    async def _check_progress(self) -> None:
        # A peer that holds its GIL doesn't answer, so its silence isn't held against a transport.
        with contextlib.suppress(RaymeshError):
            await self._peer.ask(Ping())
            for pipeline in self._pipelines.values():
                pipeline.stuck_ticks = (
                    pipeline.stuck_ticks + 1 if pipeline.is_busy and pipeline.is_stuck() else 0
                )
                if pipeline.stuck_ticks >= STALL_TICKS:
                    pipeline.fail(_STALLED)
        self._checking = False

    async def _with_fallback(
        self, device: str, forced: str | None, nbytes: float, use: _Use
    ) -> Route:
        losses = self._peer.losses
        withdrawals = 0
        failed: set[str] = set()
        pauses = iter(_PAUSES)
        while self._peer.losses == losses:
            if (route := self.routes.get((device, forced))) is None:
                stalled = {name: why for name, why in self.dropped.items() if why == _STALLED}
                may_retry = not forced and len(self.dropped) > len(stalled)
                try:
                    route = await self._negotiate(device, forced)
                except TransportError:
                    if not (may_retry and (pause := next(pauses, None))):
                        raise
                    self.dropped.update(stalled)
                    failed.clear()
                    await asyncio.sleep(pause)
                    continue
            pipeline = self._pipeline_for(
                route.transport, "cpu" if route.staged else device, nbytes
            )
            place = pipeline.enter(nbytes)
            try:
                await pipeline.carry(place, functools.partial(use, pipeline, place))
                return route
            except Exception as error:
                # The answer tells a dead peer from a broken transport, and follows the peer's word.
                await self._peer.ask(Ping())
                is_blameless = place.is_waiting or (place.is_interrupted and not pipeline.problem)
                if pipeline.withdrawn or is_blameless:
                    withdrawals += pipeline.withdrawn
                    if withdrawals > (_MOST_REFUSALS if nbytes == ALONE else _MOST_WITHDRAWALS):
                        problem = f"{self._peer.address} no longer offers what was asked for"
                        raise TransportError(problem) from error
                elif pipeline.name in failed or pipeline.problem == _STALLED:
                    self._give_up(pipeline, error, forced)
                else:  # One broken connection says nothing against a transport.
                    failed.add(pipeline.name)
                    self.routes.pop((device, forced), None)  # It may have learnt something.
            finally:
                pipeline.leave(place)
        raise self._peer.error()

    def _pipeline_for(self, name: str, device: str, nbytes: float) -> Pipeline:
        for pipeline in self._pipelines.values():
            if pipeline.name == name and pipeline.device == device and pipeline.takes(nbytes):
                return pipeline
        self._forget_closed()
        pipeline = Pipeline(self._local, self._peer, name, device)
        self._pipelines[pipeline.id] = pipeline
        return pipeline

    def _forget_closed(self) -> None:
        self._pipelines = {
            pipeline.id: pipeline for pipeline in self._pipelines.values() if not pipeline.is_closed
        }

    def _give_up(self, pipeline: Pipeline, error: Exception, forced: str | None) -> None:
        reason = pipeline.problem or repr(error)
        if forced is not None:
            raise TransportError(
                f"{forced} failed between {self._ends()}: {reason}. "
                "Without transport=, the next one that works is used."
            ) from error
        self.drop(pipeline.name, reason)
        self._peer.post(DropTransport(pipeline.name, reason))

    async def _negotiate(self, device: str, forced: str | None) -> Route:
        async with self._negotiating:
            if route := self.routes.get((device, forced)):
                return route
            sender = await self._peer.ask(GetAbilities(device, forced))
            ours = await self._local.abilities(device, forced)
            case = Negotiation(sender, ours, device, dict(self.dropped), forced)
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

    def _ends(self) -> str:
        return f"{self._peer.address} and {self._local.address}"
