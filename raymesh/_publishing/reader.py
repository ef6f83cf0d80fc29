"""`fetch`: finds a version, gets all that it wants of it onto this host, and only then writes."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from raymesh._future import all_of, ignore_failure
from raymesh._publishing.fetch_guard import FetchGuard
from raymesh._publishing.filling import Reading, check_ties, fill_into, fill_new
from raymesh._publishing.keeper import Keeper
from raymesh._publishing.neighbours import Opened, Wanted
from raymesh._publishing.plan_cache import Outdated
from raymesh._publishing.requests import (
    Agree,
    Leave,
    Locate,
    Located,
    Round,
    Version,
    distinct_skeletons,
)
from raymesh._publishing.shares import KeptShare, ShareChooser
from raymesh._publishing.state import PublishingState
from raymesh._tasks import in_thread
from raymesh._values.catalog import Catalog
from raymesh._values.documents import Document, digest_of
from raymesh._values.layout import Layout, layout_of
from raymesh._values.packed import PackedValue
from raymesh._values.plan import chunks_of
from raymesh._values.shared_targets import Overlaps
from raymesh._values.wants import (
    Irregular,
    Wants,
    irregular_leaves,
    want_everything,
    want_into,
)
from raymesh.errors import ConfigError, MemberLostError, TransportError
from raymesh.transport._messaging.protocol import Hold, Holding, Unavailable
from raymesh.transport._net.address import Address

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
    guard: FetchGuard
    threads: int
    unreachable: set[str] = field(default_factory=set)
    incomplete: int = 0
    target: tuple[Hashable, Layout, Irregular, Overlaps] | None = None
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
        irregular = irregular_leaves(into)
        fetch.target = (digest, irregular, into.overlaps), layout, irregular, into.overlaps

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
                if reading is not None and fetch.into is not None:
                    fetch.guard.promise()
                if await all_are(reading is not None) and reading is not None:
                    value = await in_thread(functools.partial(self._fill, fetch, reading))
                    break
                fetch.guard.settle(0)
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
        key, in_place = fetch.call.key, not fetch.copy
        chooser = ShareChooser(self._state, key, catalog, plans, wants, name, in_place)
        plan_name, plan, shares = await chooser.choose(located, frozenset(fetch.unreachable))
        assert not plan.gaps
        opened: dict[int, Opened] = {}

        async def open_holding(holder: int, holding: Holding, size: int) -> None:
            chunks = functools.partial(chunks_of, plan.taken[holder])
            remembered = functools.partial(plans.compute, (plan_name, holder), chunks)
            wanted = Wanted(plan.nbytes[holder], size, remembered)
            with _noting_loss(fetch, holding.holder):
                opened[holder] = await self._state.neighbours.open(
                    holding, wanted, until, keep=in_place
                )

        async def open_share(holder: int, share: KeptShare) -> None:
            await open_holding(holder, await self._hold(fetch, version, share), share.layout.size)

        used = [each for each in enumerate(shares, len(version.parts)) if each[0] in plan.taken]
        copying = all_of([self._state.tasks.launch(open_share(*each)) for each in used])
        until.callback(ignore_failure(copying).cancel)
        for rank, part in enumerate(version.parts):
            if rank in plan.taken:
                await open_holding(rank, part.holding, catalog.sizes[rank])
        await copying
        reading = Reading(version.number, catalog, wants, plan, opened, skeletons, fetch.threads)
        if wants.doubtful and fetch.into is not None:
            await in_thread(functools.partial(check_ties, reading, fetch.into))
        return reading

    def _wants(self, fetch: Fetch, catalog: Catalog, skeletons: tuple[int, ...]) -> Wants:
        if fetch.target is None:
            return want_everything(catalog, skeletons, self._device_type(fetch))
        _, layout, irregular, overlaps = fetch.target
        return want_into(
            catalog, skeletons, layout, irregular, overlaps, partial=fetch.partial, cast=fetch.cast
        )

    async def _hold(self, fetch: Fetch, version: Version, share: KeptShare) -> Holding:
        endpoint = self._state.endpoint
        unreachable = frozenset(fetch.unreachable)
        hold = Hold(fetch.call.key, version.number, share.layout.document.digest, unreachable)
        if share.keeper.id == endpoint.local.address.id:
            held = await self._keeper.hold(hold, version)
        else:
            with _noting_loss(fetch, share.keeper):
                held = await endpoint.peer(share.keeper).ask(hold)
        if isinstance(held, Unavailable):
            fetch.unreachable |= held.unreachable
            fetch.incomplete = version.number if held.incomplete else 0
            raise Outdated
        return held


@contextlib.contextmanager
def _noting_loss(fetch: Fetch, member: Address) -> Iterator[None]:
    try:
        yield
    except MemberLostError:
        fetch.unreachable.add(member.id)
        raise Outdated from None
