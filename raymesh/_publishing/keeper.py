"""Copies a share of a version from other hosts, for the readers on this one and for relaying."""

import asyncio
import contextlib
import functools
import time

from raymesh._future import Future, all_of, shield
from raymesh._memory.threads import copying_threads, run_in_threads
from raymesh._publishing.deltas import FAST_LINK
from raymesh._publishing.inflow_puller import InflowPuller
from raymesh._publishing.neighbours import Wanted
from raymesh._publishing.plan_cache import KeyCache, Outdated
from raymesh._publishing.protocol import Hold, Holding, Unavailable
from raymesh._publishing.requests import (
    BeginCopy,
    Describe,
    EndCopy,
    Selection,
    Version,
)
from raymesh._publishing.snapshots import Snapshot
from raymesh._publishing.state import PublishingState
from raymesh._publishing.streams import Inflow
from raymesh._tasks import in_thread
from raymesh._values.catalog import Catalog
from raymesh._values.moves import make_moves
from raymesh._values.plan import CopyPlan, ShareLayout, chunks_of, plan_copy
from raymesh.errors import MemberLostError

_STREAMS = 4
"""At once, for one share. Hosts take them in one order, so no two wait for each other."""
_MEASURABLE = 1024 * 1024
_CLEAR_GAIN = 4.0
_OPTIMISM = 1.2


class Keeper:
    def __init__(self, state: PublishingState) -> None:
        self._state = state
        self._copying: dict[tuple[str, int, str], Future[Holding | Unavailable]] = {}

    async def hold(self, hold: Hold, version: Version | None = None) -> Holding | Unavailable:
        """Returns once the copy is complete. It goes on if the reader gives up."""
        state, name = self._state, (hold.key, hold.number, hold.share)
        if (copying := self._copying.get(name)) is None:
            versions = range(hold.number, hold.number + 1)
            if snapshot := state.store.use_newest(hold.key, hold.share, versions):
                state.store.done(snapshot)
                return state.holding(snapshot)
            copying = self._copying[name] = state.tasks.launch(self._copy(hold, version))
            copying.add_done_callback(lambda _: self._copying.pop(name))
        return await shield(copying)

    async def _copy(self, hold: Hold, version: Version | None) -> Holding | Unavailable:
        state, cache = self._state, self._state.plans[hold.key]
        try:
            if version is None:
                describe = Describe(hold.key, hold.number, state.host, hold.unreachable)
                if (located := await state.directory.request(describe)) is None:
                    raise Outdated
                version = located.version
            catalog, plans = await cache.catalog_of(version)
            share = await cache.share(plans, hold.share)
            copies = [await cache.share(plans, each.layout) for each in version.copies]
            near, missing = state.near_parts(version), version.missing
            plan = await plans.compute_aside(
                (hold.share, near, missing, tuple([each.layout for each in version.copies])),
                lambda: plan_copy(catalog, share, near, missing, copies),
            )
            if plan.local.gaps:
                return Unavailable(incomplete=True)
            with contextlib.ExitStack() as until:
                return await self._fill(hold, version, catalog, share, plan, until)
        except Outdated:
            return Unavailable()

    async def _fill(
        self,
        hold: Hold,
        version: Version,
        catalog: Catalog,
        share: ShareLayout,
        plan: CopyPlan,
        until: contextlib.ExitStack,
    ) -> Holding | Unavailable:
        state, key, cache = self._state, hold.key, self._state.plans[hold.key]
        if base := state.store.use_newest(key, hold.share, range(1, hold.number)):
            until.callback(state.store.done, base)
        snapshot = state.store.allocate(key, hold.share, hold.share, share.size, base)
        until.callback(state.store.done, snapshot)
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
            begin = _begin_copy(hold, version, state.holding(snapshot), share, plan, base)
            sources = await state.directory.request(begin)
            if sources is not None:
                outcome = await self._pull(pullers, sources) or (
                    await self._copy_local(version, catalog, plan, snapshot, until)
                )
        finally:
            complete = isinstance(outcome, Holding)
            end = self._end(hold, snapshot, pullers, cache, complete)
            if not complete:
                state.directory.tell(end)
        if complete:
            await state.directory.request(end)
        return outcome

    async def _pull(
        self, pullers: list[InflowPuller], sources: list[list[Holding]]
    ) -> Unavailable | None:
        streams = asyncio.Semaphore(_STREAMS)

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
        self,
        version: Version,
        catalog: Catalog,
        plan: CopyPlan,
        snapshot: Snapshot,
        until: contextlib.ExitStack,
    ) -> Holding | Unavailable:
        """Only a share of whole tensors for `copy=False` repeats what this host has."""
        opened = {}
        for part, tiles in plan.local.taken.items():
            holding = version.parts[part].holding
            chunks = functools.partial(chunks_of, tiles)
            wanted = Wanted(plan.local.nbytes[part], catalog.sizes[part], chunks)
            try:
                opened[part] = await self._state.neighbours.open(holding, wanted, until)
            except MemberLostError:
                return Unavailable(frozenset({holding.holder.id}))
        segment = snapshot.segment

        def copy() -> None:
            run_in_threads(segment.allocation_steps(segment.size), copying_threads())
            places = {part: each.start for part, each in opened.items()}, [segment.start], ()
            jobs = [functools.partial(make_moves, window, *places) for window in plan.local.windows]
            run_in_threads(jobs, copying_threads())

        if opened:
            await in_thread(copy)
        return self._state.holding(snapshot)

    def _end(
        self,
        hold: Hold,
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
            snapshot.version = hold.number
            sparse = _learn_link_rate(cache, inflows)
        else:
            self._state.store.release([snapshot.id])
        wants_deltas = (cache.link_rate or FAST_LINK) < FAST_LINK
        slow = tuple({member for each in pullers for member in each.slow})
        return EndCopy(hold.key, hold.number, snapshot.id, complete, wants_deltas, sparse, slow)


def _begin_copy(
    hold: Hold,
    version: Version,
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
        hold.key, hold.number, holding, share.document, selections, earlier, hold.unreachable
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
