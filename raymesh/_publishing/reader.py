"""`fetch`: finds a version, gets all that it wants of it onto this host, and only then writes."""

import asyncio
import contextlib
import functools
import itertools
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raymesh._future import all_of, ignore_failure
from raymesh._group.meeting import Meeting
from raymesh._publishing.fetch_guard import FetchGuard
from raymesh._publishing.filling import Reading, check_ties, fill_into, fill_new
from raymesh._publishing.keeper import Keeper
from raymesh._publishing.neighbours import Opened, Wanted
from raymesh._publishing.plan_cache import Outdated
from raymesh._publishing.protocol import Hold, Holding, Unavailable
from raymesh._publishing.requests import (
    EndRead,
    Locate,
    Located,
    Version,
    Viewpoint,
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
from raymesh.transport._net.address import Address

_MAX_ATTEMPTS = 32
"""At one version. Each further one follows a loss, or a race with a neighbour."""
_QUICK_SECONDS = 0.0005
"""A thread would take about as long to start and to report back."""
_READY = "ready"
_AGAIN = "again"


class _Wish(NamedTuple):
    """What one rank asks of the version that all will read."""

    viewpoint: Viewpoint
    min_version: int
    incomplete: int


@dataclass
class Fetch:
    key: str
    meeting: Meeting | None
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
        self._numbers = itertools.count()

    def describe(self, fetch: Fetch) -> None:
        """On the caller's thread, while `into` is as it was given."""
        if (into := fetch.into) is None:
            return
        skeleton = digest_of(into.head[0])

        def describe() -> tuple[str, Layout]:
            layout = layout_of(into, skeleton)
            return Document.of(layout).digest, layout

        name = (skeleton, digest_of(into.head[1]), tuple(into.regions))
        digest, layout = self._state.plans[fetch.key].targets.compute(name, describe)
        irregular = irregular_leaves(into)
        fetch.target = (digest, irregular, into.overlaps), layout, irregular, into.overlaps

    async def fetch(self, fetch: Fetch) -> tuple[Any, int]:
        read = next(self._numbers)
        number = 0
        try:
            value, number = await self._fetch(fetch, read)
        finally:
            if fetch.meeting is None or fetch.meeting.position.rank == 0:
                self._state.directory.tell(EndRead(fetch.key, read, number))
        return value, number

    async def _fetch(self, fetch: Fetch, read: int) -> tuple[Any, int]:
        attempts: Counter[int] = Counter()
        while True:
            located = await self._locate(fetch, read)
            number = located.version.number
            attempts[number] += 1
            if attempts[number] > _MAX_ATTEMPTS:
                raise TransportError(f"no holder gives out version {number} of {fetch.key!r}")
            with contextlib.ExitStack() as until:
                try:
                    reading = await self._prepare(fetch, located, until)
                except Outdated:
                    await asyncio.sleep(0.002 * (attempts[number] - 1))
                    await self._vote(fetch, _AGAIN)
                    continue
                except ConfigError as error:
                    raise ConfigError(f"can't fetch {fetch.key!r}: {error}.") from None
                if fetch.into is None:  # Nobody sees new tensors before the fetch has ended.
                    value = await self._fill(fetch, reading, located.version)
                    if not await self._vote(fetch, None):
                        continue
                else:
                    fetch.guard.promise()
                    if not await self._vote(fetch, _READY):
                        fetch.guard.settle(0)
                        continue
                    value = await self._fill(fetch, reading, located.version)
            if fetch.meeting is not None and not fetch.meeting.is_over_well:
                await fetch.meeting.gather()
            return value, number

    async def _locate(self, fetch: Fetch, read: int) -> Located:
        meeting = fetch.meeting
        addresses = meeting.roster.addresses if meeting else [self._state.endpoint.local.address]

        async def locate(wishes: list[_Wish]) -> list[Located]:
            viewpoints = tuple({each.viewpoint for each in wishes})
            request = Locate(
                fetch.key,
                read,
                readers=tuple([each.id for each in addresses]),
                viewpoints=viewpoints,
                min_version=max(each.min_version for each in wishes),
                incomplete=max(each.incomplete for each in wishes),
            )
            answer = self._state.directory.request(request)
            views = await (meeting.unless_failed(answer) if meeting else answer)
            found = dict(zip(viewpoints, views, strict=True))
            return [found[each.viewpoint] for each in wishes]

        viewpoint = Viewpoint(self._state.host, frozenset(fetch.unreachable))
        wish = _Wish(viewpoint, fetch.min_version, fetch.incomplete)
        if meeting is None:
            return (await locate([wish]))[0]
        return await meeting.decide(wish, locate, wants_more=True)

    async def _vote(self, fetch: Fetch, stage: str | None) -> bool:
        """Whether every rank has this version. A rank that has nothing to write says `None`."""
        if fetch.meeting is None:
            return stage != _AGAIN
        stages = await fetch.meeting.gather(stage, wants_more=stage is not None)
        return _AGAIN not in stages.values()

    async def _fill(self, fetch: Fetch, reading: Reading, version: Version) -> Any:
        """Unpickling may run the user's code, so this takes a thread unless it was quick before."""
        quick = self._state.plans[fetch.key].quick_fills
        name = id(reading.plan), *(version.parts[rank].skeleton for rank in reading.skeletons)

        def fill() -> Any:
            began = time.monotonic()
            if fetch.into is not None:
                value = fill_into(reading, fetch.into, fetch.guard)
            else:
                pool = self._state.endpoint.local.pool
                value = fill_new(reading, self._device_type(fetch), pool, fetch.guard)
            quick.keep(name, reading.plan if time.monotonic() - began < _QUICK_SECONDS else None)
            return value

        is_on_host = self._state.endpoint.local.host.device_type == "cpu"
        is_on_host &= fetch.into is None or fetch.into.manifest.on_host
        return fill() if is_on_host and quick.get(name) else await in_thread(fill)

    def _device_type(self, fetch: Fetch) -> str:
        return self._state.endpoint.local.host.device_type if fetch.copy else "cpu"

    async def _prepare(
        self, fetch: Fetch, located: Located, until: contextlib.ExitStack
    ) -> Reading:
        version = located.version
        catalog, plans = await self._state.plans[fetch.key].catalog_of(version)
        skeletons = distinct_skeletons(version.parts)
        name = (fetch.target and fetch.target[0], fetch.partial, fetch.cast, fetch.copy, *skeletons)
        wants = await plans.compute_aside(
            name, lambda: self._wants(fetch, catalog, tuple(skeletons))
        )
        key, in_place = fetch.key, not fetch.copy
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
        hold = Hold(fetch.key, version.number, share.layout.document.digest, unreachable)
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
