"""Copies a share of a version from other hosts, for the readers on this one and for relaying."""

import asyncio
import contextlib
import time

from raymesh._future import Future, all_of, shield
from raymesh._publishing.copying import STREAMS, copy_near_parts
from raymesh._publishing.deltas import FAST_LINK
from raymesh._publishing.inflow_puller import InflowPuller
from raymesh._publishing.plan_cache import KeyCache, Outdated
from raymesh._publishing.protocol import CopyShare, Holding, Unavailable
from raymesh._publishing.requests import (
    BeginCopy,
    Describe,
    EndCopy,
    Selection,
    VersionInfo,
)
from raymesh._publishing.snapshots import Snapshot
from raymesh._publishing.state import PublishingState
from raymesh._publishing.streams import Inflow
from raymesh._values.plan import CopyPlan, ShareLayout, plan_copy

_MEASURABLE = 1024 * 1024
_CLEAR_GAIN = 4.0
_OPTIMISM = 1.2


class Keeper:
    def __init__(self, state: PublishingState) -> None:
        self._state = state
        self._copying: dict[tuple[str, int, str], Future[Holding | Unavailable]] = {}

    async def copy(
        self, order: CopyShare, version: VersionInfo | None = None
    ) -> Holding | Unavailable:
        """Returns once the copy is complete. It goes on if the reader gives up."""
        state, name = self._state, (order.key, order.number, order.share)
        if (copying := self._copying.get(name)) is None:
            versions = range(order.number, order.number + 1)
            if snapshot := state.store.use_newest(order.key, order.share, versions):
                state.store.done(snapshot)
                return state.holding(snapshot)
            copying = self._copying[name] = state.tasks.launch(self._copy(order, version))
            copying.add_done_callback(lambda _: self._copying.pop(name))
        return await shield(copying)

    async def _copy(self, order: CopyShare, version: VersionInfo | None) -> Holding | Unavailable:
        state, cache = self._state, self._state.plans[order.key]
        is_for_neighbour = version is None
        try:
            if version is None:
                describe = Describe(order.key, order.number, state.host, order.unreachable)
                if (located := await state.directory.request(describe)) is None:
                    raise Outdated
                version = located.version
            catalog, plans = await cache.catalog_of(version)
            share = await cache.share(plans, order.share)
            copies = [await cache.share(plans, each.layout) for each in version.copies]
            near, missing = state.near_parts(version), version.missing
            plan = await plans.compute_aside(
                (order.share, near, missing, tuple([each.layout for each in version.copies])),
                lambda: plan_copy(catalog, share, near, missing, copies),
            )
            if plan.local.gaps:
                return Unavailable(incomplete=True)
            with contextlib.ExitStack() as until:
                return await self._fill(order, version, share, plan, until, is_for_neighbour)
        except Outdated:
            return Unavailable()

    async def _fill(
        self,
        order: CopyShare,
        version: VersionInfo,
        share: ShareLayout,
        plan: CopyPlan,
        until: contextlib.ExitStack,
        is_for_neighbour: bool,
    ) -> Holding | Unavailable:
        state, key, cache = self._state, order.key, self._state.plans[order.key]
        if base := state.store.use_newest(key, order.share, range(1, order.number)):
            until.callback(state.store.done, base)
        snapshot = state.store.allocate(key, order.share, order.share, share.size, base)
        until.callback(state.store.done, snapshot)
        if base and plan.local.taken:
            # This share repeats what the host has anyway, and a reader still uses the last copy.
            # Keeping that as a spare would cost a whole further copy of the value.
            base.reusable = False
        rate = cache.link_rate or FAST_LINK
        base = base if rate < FAST_LINK else None
        pullers = []
        for transfer in plan.transfers:
            inflow = Inflow(transfer.chunks, snapshot.segment)
            if base:
                inflow.base, inflow.base_segment = base.version, base.segment
            snapshot.inflows[transfer.document.digest] = inflow
            pullers.append(
                InflowPuller(state.endpoint, key, transfer.document.digest, inflow, rate)
            )
        outcome: Holding | Unavailable = Unavailable()
        try:
            begin = _begin_copy(order, version, state.holding(snapshot), share, plan, base)
            sources = await state.directory.request(begin)
            if sources is not None:
                outcome = await self._pull(pullers, sources) or (
                    await self._copy_local(version, plan, snapshot)
                )
        finally:
            complete = isinstance(outcome, Holding)
            end = self._end(order, snapshot, pullers, cache, complete)
            # The directory must hear of the copy before the read ends. This member's own messages
            # keep that order, so only a neighbour's read waits for the round trip.
            must_wait = complete and is_for_neighbour
            if not must_wait:
                state.directory.tell(end)
        if must_wait:
            await state.directory.request(end)
        return outcome

    async def _pull(
        self, pullers: list[InflowPuller], sources: list[list[Holding]]
    ) -> Unavailable | None:
        streams = asyncio.Semaphore(STREAMS)

        async def pull(puller: InflowPuller, its_sources: list[Holding]) -> None:
            async with streams:
                if not await puller.pull(its_sources):
                    raise puller.error or Outdated

        try:
            await all_of(list(map(self._state.tasks.launch, map(pull, pullers, sources))))
        except Outdated:
            return Unavailable(frozenset().union(*(each.unreachable for each in pullers)))
        return None

    async def _copy_local(
        self, version: VersionInfo, plan: CopyPlan, snapshot: Snapshot
    ) -> Holding | Unavailable:
        unreachable: set[str] = set()
        try:
            await copy_near_parts(self._state, version, plan.local, snapshot.segment, unreachable)
        except Outdated:
            return Unavailable(frozenset(unreachable))
        return self._state.holding(snapshot)

    def _end(
        self,
        order: CopyShare,
        snapshot: Snapshot,
        pullers: list[InflowPuller],
        cache: KeyCache,
        complete: bool,
    ) -> EndCopy:
        inflows: list[Inflow] = list(snapshot.inflows.values())
        for inflow in inflows:
            inflow.failed, inflow.base_segment = not complete, None
            inflow.changed.fire()
        snapshot.reusable = complete and not any(each.interrupted for each in pullers)
        sparse = None
        if complete:
            snapshot.version = order.number
            sparse = _learn_link_rate(cache, inflows)
        else:
            self._state.store.release([snapshot.id])
        wants_deltas = (cache.link_rate or FAST_LINK) < FAST_LINK
        slow = tuple({member for each in pullers for member in each.slow})
        return EndCopy(order.key, order.number, snapshot.id, complete, wants_deltas, sparse, slow)


def _begin_copy(
    order: CopyShare,
    version: VersionInfo,
    holding: Holding,
    share: ShareLayout,
    plan: CopyPlan,
    base: Snapshot | None,
) -> BeginCopy:
    origins = [*(part.holding for part in version.parts), *version.copies]
    selections = tuple(
        Selection(each.document, origins[each.origin], each.nbytes, each.nbytes // len(each.chunks))
        for each in plan.transfers
    )
    earlier = base.version if base else 0
    return BeginCopy(
        order.key, order.number, holding, share.document, selections, earlier, order.unreachable
    )


def _learn_link_rate(cache: KeyCache, inflows: list[Inflow]) -> bool | None:
    """Returns whether deltas, if they were asked for, saved most of the bytes."""
    covered = sum(each.covered for each in inflows)
    if covered < _MEASURABLE:
        return None
    on_wire = sum(each.on_wire for each in inflows)
    seconds = time.monotonic() - min(each.began for each in inflows)
    seconds = max(seconds - sum(each.allocating for each in inflows), 1e-6)
    if 2 * sum(each.dense for each in inflows) > covered:
        cache.link_rate = on_wire / seconds
    elif cache.link_rate and covered / seconds < _CLEAR_GAIN * cache.link_rate:
        # Deltas say nothing of the link. In a close case this leads to a new measurement.
        cache.link_rate *= _OPTIMISM
    return 2 * on_wire < covered if inflows[0].base else None
