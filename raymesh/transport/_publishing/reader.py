"""`fetch`: finds a version, gets all that it wants of it onto this host, and only then writes."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from raymesh._future import all_of, ignore_failure
from raymesh._tasks import in_thread
from raymesh.errors import ConfigError, MemberLostError, TransportError
from raymesh.transport._messaging.protocol import Hold, Holding, Unavailable
from raymesh.transport._net.address import Address
from raymesh.transport._publishing import plan as planner
from raymesh.transport._publishing.catalog import Catalog
from raymesh.transport._publishing.filling import Reading, WriteGuard, fill_into, fill_new
from raymesh.transport._publishing.keeper import Keeper
from raymesh.transport._publishing.layout import Layout, layout_of
from raymesh.transport._publishing.neighbours import Opened, Wanted
from raymesh.transport._publishing.plan import ReadPlan, ShareLayout
from raymesh.transport._publishing.plan_cache import Memo, Outdated
from raymesh.transport._publishing.requests import (
    AddShares,
    Agree,
    Describe,
    Document,
    Leave,
    Locate,
    Located,
    Round,
    Version,
    digest_of,
    distinct_skeletons,
)
from raymesh.transport._publishing.state import PublishingState
from raymesh.transport._publishing.wants import Irregular, Wants, want_everything, want_into
from raymesh.transport._values import tensors
from raymesh.transport._values.packed import PackedValue
from raymesh.transport._values.staging import Staged

_MAX_ATTEMPTS = 32
"""At one version. Each further one follows a loss, or a race with a neighbour."""


@dataclass
class Fetch:
    call: Round
    into: PackedValue | None
    min_version: int
    partial: bool
    cast: bool
    copy: bool
    guard: WriteGuard
    unreachable: set[str] = field(default_factory=set)
    incomplete: int = 0
    target: tuple[Hashable, Layout, Irregular] | None = None
    """Describes `into`, first by a name that is the same for the same layout."""


class Reader:
    def __init__(self, state: PublishingState, keeper: Keeper) -> None:
        self._state = state
        self._keeper = keeper

    def describe(self, fetch: Fetch) -> None:
        """On the caller's thread, while `into` is as it was given."""
        if (into := fetch.into) is None:
            return
        skeleton = digest_of(into.head[0])

        def describe() -> tuple[str, Layout]:
            layout = layout_of(into, skeleton)
            return Document.of(layout).digest, layout

        name = (skeleton, digest_of(into.head[1]), tuple(into.regions))
        digest, layout = self._state.plans[fetch.call.key].targets.compute(name, describe)
        irregular = (
            tuple(
                (index, tensors.byte_strides(leaf), tensors.is_plain_memory(leaf))
                for index, (leaf, item) in enumerate(zip(into.leaves, into.items, strict=True))
                if type(item) is Staged
            )
            if Staged in map(type, into.items)
            else ()
        )
        fetch.target = (digest, irregular), layout, irregular

    async def fetch(self, fetch: Fetch) -> tuple[Any, int]:
        state, call = self._state, fetch.call
        steps, attempts = itertools.count(), (0, 0)

        async def all_are(ready: bool) -> bool:
            if call.size == 1:
                return ready
            return await state.directory.ask(Agree(call.key, call, next(steps), ready))

        while True:
            wanted = fetch.min_version, fetch.incomplete, frozenset(fetch.unreachable)
            located = await state.directory.ask(
                Locate(call.key, call, next(steps), state.host, *wanted)
            )
            number = located.version.number
            attempts = number, attempts[1] + 1 if attempts[0] == number else 1
            if attempts[1] > _MAX_ATTEMPTS:
                raise TransportError(f"no holder gives out version {number} of {call.key!r}")
            with contextlib.ExitStack() as until:
                reading = None
                try:
                    reading = await self._prepare(fetch, located, until)
                except Outdated:
                    await asyncio.sleep(0.002 * (attempts[1] - 1))
                except ConfigError as error:
                    raise ConfigError(f"can't fetch {call.key!r}: {error}.") from None
                if await all_are(reading is not None) and reading is not None:
                    value = await in_thread(functools.partial(self._fill, fetch, reading))
                    break
        if call.size == 1:
            state.directory.tell(Leave(call.key, call, number))
        else:
            await state.directory.ask(Leave(call.key, call, number))
        return value, number

    def _fill(self, fetch: Fetch, reading: Reading) -> Any:
        if fetch.into is not None:
            return fill_into(reading, fetch.into, fetch.guard)
        return fill_new(
            reading, self._device_type(fetch), self._state.endpoint.local.pool, fetch.guard
        )

    def _device_type(self, fetch: Fetch) -> str:
        return self._state.endpoint.local.host.device_type if fetch.copy else "cpu"

    async def _prepare(
        self, fetch: Fetch, located: Located, until: contextlib.ExitStack
    ) -> Reading:
        version = located.version
        catalog, plans = await self._state.plans[fetch.call.key].catalog_of(version)
        skeletons = distinct_skeletons(version.parts)
        name = (fetch.target and fetch.target[0], fetch.partial, fetch.cast, fetch.copy, *skeletons)
        wants = await plans.compute_aside(
            name, lambda: self._wants(fetch, catalog, tuple(skeletons))
        )
        while not (chosen := await self._choose(fetch, located, catalog, plans, wants, name)):
            unreachable = frozenset(fetch.unreachable)
            describe = Describe(fetch.call.key, version.number, self._state.host, unreachable)
            if (newer := await self._state.directory.ask(describe)) is None:
                raise Outdated
            located = newer
        plan_name, plan, shares = chosen
        opened: dict[int, Opened] = {}

        async def open_holder(holder: int) -> None:
            chunks = functools.partial(planner.chunks_of, plan.taken[holder])
            remembered = functools.partial(plans.compute, (plan_name, holder), chunks)
            if holder < len(version.parts):
                size, address = catalog.sizes[holder], version.parts[holder].holding.holder
            else:
                share, address = shares[holder - len(version.parts)]
                size = share.size
            try:
                if holder < len(version.parts):
                    holding = version.parts[holder].holding
                else:
                    holding = await self._hold(fetch, located.version, share, address)
                wanted = Wanted(plan.nbytes[holder], size, remembered)
                opened[holder] = await self._state.neighbours.open(
                    holding, wanted, until, keep=not fetch.copy
                )
            except MemberLostError:
                fetch.unreachable.add(address.id)
                raise Outdated from None

        tasks = self._state.tasks
        shared = [
            tasks.launch(open_holder(each)) for each in plan.taken if each >= len(version.parts)
        ]
        copying = all_of(shared)
        until.callback(ignore_failure(copying).cancel)
        for part in plan.taken:
            if part < len(version.parts):
                await open_holder(part)
        await copying
        return Reading(catalog, wants, plan, opened, skeletons)

    def _wants(self, fetch: Fetch, catalog: Catalog, skeletons: tuple[int, ...]) -> Wants:
        if fetch.target is None:
            return want_everything(catalog, skeletons, self._device_type(fetch))
        _, layout, irregular = fetch.target
        return want_into(
            catalog, skeletons, layout, irregular, partial=fetch.partial, cast=fetch.cast
        )

    async def _choose(
        self,
        fetch: Fetch,
        located: Located,
        catalog: Catalog,
        plans: Memo,
        wants: Wants,
        name: Hashable,
    ) -> tuple[Hashable, ReadPlan, list[tuple[ShareLayout, Address]]] | None:
        """The plan and its shares, or `None` if a neighbour has just changed the host's."""
        state, key, in_place = self._state, fetch.call.key, not fetch.copy
        near = state.near_parts(located.version)
        division = await plans.compute_aside(
            (name, near), lambda: planner.divide(catalog, wants, near, in_place=in_place)
        )
        borrowed, own, replaced = [], [], []
        for share in sorted(located.shares) if division.far else ():
            layout = await state.plans[key].share(plans, share.layout)
            relation = await plans.compute_aside(
                (name, near, share.layout), functools.partial(planner.relate, layout, division)
            )
            if relation == "all":
                own.append((layout, share.keeper))
            elif relation == "some" and share.held:
                borrowed.append((layout, share.keeper))
            elif relation == "some":  # Copying it would bring what nobody here may want.
                replaced.append(share.layout)

        async def plan_with(shares: list[tuple[ShareLayout, Address]]) -> tuple[Hashable, ReadPlan]:
            layouts = [layout for layout, _ in shares]
            plan_name = (name, near, tuple([each.document.digest for each in layouts]))
            return plan_name, await plans.compute_aside(
                plan_name,
                lambda: planner.plan_read(catalog, wants, division, layouts, in_place=in_place),
            )

        plan_name, plan = await plan_with(borrowed + own)
        if plan.gaps:
            gaps, me = plan.gaps, state.endpoint.local.address
            added = await in_thread(lambda: planner.plan_shares(catalog, division, gaps))
            documents = tuple(plans.keep(each.document.digest, each).document for each in added)
            place = located.version.number, state.host, located.revision
            if not await state.directory.ask(
                AddShares(key, *place, me, documents, tuple(replaced))
            ):
                return None
            own += [(layout, me) for layout in added]
            own.sort(key=lambda each: each[0].document.digest)
            plan_name, plan = await plan_with(borrowed + own)
        assert not plan.gaps
        return plan_name, plan, borrowed + own

    async def _hold(
        self, fetch: Fetch, version: Version, share: ShareLayout, keeper: Address
    ) -> Holding:
        endpoint = self._state.endpoint
        unreachable = frozenset(fetch.unreachable)
        hold = Hold(fetch.call.key, version.number, share.document.digest, unreachable)
        if keeper.id == endpoint.local.address.id:
            held = await self._keeper.hold(hold, version)
        else:
            held = await endpoint.peer(keeper).ask(hold)
        if isinstance(held, Unavailable):
            fetch.unreachable |= held.unreachable
            fetch.incomplete = version.number if held.incomplete else 0
            raise Outdated
        return held
