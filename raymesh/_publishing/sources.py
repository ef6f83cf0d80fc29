"""The three ways in which a read gets its regions open on this host.

Most go through the host's *shares*, which neighbours use too and which relay to other hosts. A
read that must hold little pulls *privately*. A read of what was *prefetched* moves nothing.
"""

import asyncio
import contextlib
import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from raymesh._future import all_of, ignore_failure
from raymesh._memory.segments import Segment
from raymesh._publishing.claim import VersionClaim
from raymesh._publishing.copying import STREAMS, copy_near_parts, noting_loss, pull
from raymesh._publishing.keeper import Keeper
from raymesh._publishing.neighbours import Opened, Wanted, for_keeps
from raymesh._publishing.plan_cache import Outdated
from raymesh._publishing.protocol import CopyShare, Holding, Unavailable
from raymesh._publishing.reads import VersionRead
from raymesh._publishing.requests import Located, VersionInfo
from raymesh._publishing.shares import KeptShare, ShareChooser
from raymesh._publishing.state import PublishingState
from raymesh._values.plan import ReadPlan, Transfer, chunks_of, plan_private_read, plan_read_from
from raymesh._values.tiles import TileIndex
from raymesh._values.wants import Wants


class Sources(NamedTuple):
    """A plan, and the memory of each holder that it takes from."""

    name: Hashable
    plan: ReadPlan
    opened: dict[int, Opened]


@dataclass
class Opening:
    """One attempt of a read. Its methods raise `Outdated` if another attempt may succeed."""

    state: PublishingState
    claim: VersionClaim
    read: VersionRead
    wants: Wants
    name: Hashable
    """That of the wants, among the claim's plans."""
    until: contextlib.ExitStack

    async def through_shares(self, located: Located, keeper: Keeper) -> Sources:
        claim = self.claim
        version = located.version
        in_place = not self.read.copy
        chooser = ShareChooser(
            self.state, claim.key, claim.catalog, claim.plans, self.wants, self.name, in_place
        )
        name, plan, shares = await chooser.choose(located, frozenset(self.read.unreachable))
        assert not plan.gaps
        sources = Sources(name, plan, {})

        async def open_share(holder: int, share: KeptShare) -> None:
            holding = await self._have_copied(version, share, keeper)
            await self._open(sources, holder, holding, share.layout.size, keep=in_place)

        numbered = enumerate(shares, len(version.parts))
        used = [(holder, share) for holder, share in numbered if holder in plan.taken]
        copying = all_of([self.state.tasks.launch(open_share(*each)) for each in used])
        self.until.callback(ignore_failure(copying).cancel)
        await self._open_parts(sources, version, keep=in_place)
        await copying
        return sources

    async def privately(self, version: VersionInfo) -> Sources:
        state = self.state
        claim = self.claim
        near = state.near_parts(version)
        layouts = tuple([each.layout for each in version.copies])
        copies = [await state.plans[claim.key].share(claim.plans, each) for each in layouts]
        name = self.name, "private", near, version.missing, layouts
        terms = claim.catalog, self.wants, near, version.missing, copies
        make = functools.partial(plan_private_read, *terms, in_place=not self.read.copy)
        plan = await claim.plans.compute_aside(name, make)
        if any(copy.local.gaps for _, copy in plan.shares):
            self.read.incomplete = version.number
            raise Outdated
        sources = Sources(name, plan.read, {})
        origins = [*(part.holding for part in version.parts), *version.copies]
        streams = asyncio.Semaphore(STREAMS)

        async def pull_from_origin(transfer: Transfer, segment: Segment) -> None:
            origin = origins[transfer.origin]
            async with streams:
                with noting_loss(self.read.unreachable, origin.holder):
                    await pull(state, claim.key, transfer, [origin], segment)

        for holder, (size, copy) in enumerate(plan.shares, len(version.parts)):
            segment = Segment(size, is_shared=False)
            sources.opened[holder] = Opened(segment.memory, segment.start)
            pulls = [pull_from_origin(transfer, segment) for transfer in copy.transfers]
            await all_of(list(map(state.tasks.launch, pulls)))
            await copy_near_parts(state, version, copy.local, segment, self.read.unreachable)
        await self._open_parts(sources, version, keep=False)
        return sources

    async def from_prefetched(self, prefetched: Mapping[Hashable, Sources]) -> Sources | None:
        """`None` unless they have all that the read wants."""
        plans = self.claim.plans
        names = tuple(prefetched)
        holders = [(each, holder) for each in prefetched.values() for holder in each.plan.taken]
        in_place = not self.read.copy and not self.read.is_private

        def index() -> TileIndex:
            return TileIndex([each.plan.taken[holder] for each, holder in holders])

        def make() -> ReadPlan:
            held = plans.compute(("prefetched", names), index)
            return plan_read_from(self.claim.catalog, self.wants, held, in_place=in_place)

        name = self.name, "prefetched", names, in_place
        plan = await plans.compute_aside(name, make)
        if plan.gaps:
            return None
        sources = Sources(name, plan, {})
        for number in plan.taken:
            each, holder = holders[number]
            opened = each.opened[holder]
            if in_place:
                opened = for_keeps(opened, self._wanted(sources, number, opened.size))
            sources.opened[number] = opened
        return sources

    async def _open_parts(self, sources: Sources, version: VersionInfo, *, keep: bool) -> None:
        for rank, part in enumerate(version.parts):
            if rank in sources.plan.taken:
                await self._open(sources, rank, part.holding, part.size, keep=keep)

    async def _open(
        self, sources: Sources, holder: int, holding: Holding, size: int, *, keep: bool
    ) -> None:
        wanted = self._wanted(sources, holder, size)
        with noting_loss(self.read.unreachable, holding.holder):
            opened = await self.state.neighbours.open(holding, wanted, self.until, keep=keep)
        sources.opened[holder] = opened

    def _wanted(self, sources: Sources, holder: int, size: int) -> Wanted:
        chunks = functools.partial(chunks_of, sources.plan.taken[holder])
        remembered = functools.partial(self.claim.plans.compute, (sources.name, holder), chunks)
        return Wanted(sources.plan.nbytes[holder], size, remembered)

    async def _have_copied(self, version: VersionInfo, share: KeptShare, keeper: Keeper) -> Holding:
        endpoint = self.state.endpoint
        read = self.read
        digest = share.layout.document.digest
        order = CopyShare(self.claim.key, version.number, digest, frozenset(read.unreachable))
        if share.keeper.id == endpoint.local.address.id:
            outcome = await keeper.copy(order, version)
        else:
            with noting_loss(read.unreachable, share.keeper):
                outcome = await endpoint.peer(share.keeper).ask(order)
        if isinstance(outcome, Unavailable):
            read.unreachable |= outcome.unreachable
            read.incomplete = version.number if outcome.incomplete else 0
            raise Outdated
        return outcome
