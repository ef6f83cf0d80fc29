"""`restore`: plans as a fetch does, gets all that it wants onto this host, and only then writes."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from typing import Any

from raymesh._collector import collector_paused
from raymesh._commits.memory import KEY, CommitMemory
from raymesh._commits.orders import ShardedState
from raymesh._commits.parts import SUBJECT, catalog_of, check_stored
from raymesh._event_loop import on_loop
from raymesh._future import Future, all_of
from raymesh._memory.addresses import start_of_buffer
from raymesh._publishing.copying import STREAMS, nearest, pull
from raymesh._publishing.fetch_guard import FetchGuard
from raymesh._publishing.filling import Reading, check_ties, fill_into, fill_new
from raymesh._publishing.neighbours import Opened, Wanted
from raymesh._publishing.plan_cache import Outdated
from raymesh._publishing.requests import distinct_skeletons
from raymesh._publishing.state import PublishingState
from raymesh._values import plan as planner
from raymesh._values.catalog import Catalog, merge
from raymesh._values.documents import digest_of
from raymesh._values.layout import layout_of
from raymesh._values.packed import PackedValue
from raymesh._values.plan import PrivatePlan, Transfer
from raymesh._values.stored_state import StoredState
from raymesh._values.wants import Wants, irregular_leaves, want_everything, want_into
from raymesh.errors import TransportError


def restore_unsharded(stored: StoredState, into: PackedValue, partial: bool, threads: int) -> Any:
    """It is read as a version of one part, whose leaves stay where they are."""
    skeleton = bytes(stored.skeleton)
    packed = PackedValue((skeleton, stored.manifest), [], [], [])
    with collector_paused():
        layout = layout_of(packed, digest_of(skeleton))
        room = skeleton.ljust(layout.skeleton_room)
        start = start_of_buffer(room)
        carried = dict(zip(packed.manifest.carried, map(start_of_buffer, stored.data), strict=True))
        leaves = (layout.aliases.get(leaf, leaf) for leaf in range(len(layout.specs)))
        places = [carried.get(leaf, start) - start for leaf in leaves]
        catalog = merge("", [layout], together=False, places=places)
        catalog.subject = SUBJECT
        wants = _wants(catalog, (0,), into, partial)
        plan = planner.plan_private_read(catalog, wants, frozenset({0}))
    opened, skeletons = {0: Opened(room, start)}, {0: len(skeleton)}
    reading = Reading(1, catalog, wants, plan.read, opened, skeletons, threads)
    check_ties(reading, into)
    return fill_into(reading, into, FetchGuard())


class Restorer:
    def __init__(self, state: PublishingState, memory: CommitMemory) -> None:
        self._state = state
        self._memory = memory

    def restore(
        self,
        commit: ShardedState,
        into: PackedValue | None,
        partial: bool,
        threads: int,
        watch: Callable[[Future[Any]], object],
    ) -> Any:
        """Blocks. `watch` may fail the future that it gets, before anything is written."""
        state, skeletons = self._state, distinct_skeletons(commit.parts)
        local = state.endpoint.local
        near = frozenset(part for part, each in enumerate(commit.holdings) if nearest(state, each))
        with collector_paused():
            catalog = catalog_of(commit.parts)
            check_stored(commit.parts, catalog)
            if into is None:
                wants = want_everything(catalog, tuple(skeletons), local.host.device_type)
            else:
                wants = _wants(catalog, tuple(skeletons), into, partial)
            plan = planner.plan_private_read(catalog, wants, near)
        opening: Future[tuple[dict[int, Opened], contextlib.ExitStack]]
        opening = Future("the other members' parts of the last commit", local.log)
        watch(opening)
        state.tasks.launch(self._open(commit, plan), opening, lambda result: result[1].close())
        opened, until = opening.result()
        try:
            reading = Reading(1, catalog, wants, plan.read, opened, skeletons, threads)
            if into is None:
                return fill_new(reading, local.host.device_type, None, FetchGuard())
            check_ties(reading, into)
            return fill_into(reading, into, FetchGuard())
        finally:
            on_loop(state.endpoint.loop, until.close)

    async def _open(
        self, commit: ShardedState, plan: PrivatePlan
    ) -> tuple[dict[int, Opened], contextlib.ExitStack]:
        state, opened, streams = self._state, {}, asyncio.Semaphore(STREAMS)

        async def pull_part(transfer: Transfer, target: Opened) -> None:
            sources = commit.holdings[transfer.origin]
            turn = state.endpoint.local.address.rank % len(sources)  # Readers share the holders.
            async with streams:
                await pull(state, KEY, transfer, sources[turn:] + sources[:turn], target.memory)

        with contextlib.ExitStack() as until:
            pulls = []
            for holder, (size, copy) in enumerate(plan.shares, len(commit.parts)):
                segment = until.enter_context(self._memory.filling(None, size)).segment
                opened[holder] = Opened(segment, segment.start)
                pulls += [(transfer, opened[holder]) for transfer in copy.transfers]
            try:
                await all_of([state.tasks.launch(pull_part(*each)) for each in pulls])
                for part in plan.read.taken.keys() - opened.keys():
                    holding = nearest(state, commit.holdings[part])
                    assert holding is not None
                    chunks = functools.partial(planner.chunks_of, plan.read.taken[part])
                    wanted = Wanted(plan.read.nbytes[part], commit.parts[part].size, chunks)
                    opened[part] = await state.neighbours.open(holding, wanted, until)
            except Outdated:
                raise TransportError("a newer commit has replaced the one being restored") from None
            return opened, until.pop_all()


def _wants(catalog: Catalog, skeletons: tuple[int, ...], into: PackedValue, partial: bool) -> Wants:
    """A rank needn't ask for what only some ranks held, such as another stage of a pipeline."""
    layout = layout_of(into, digest_of(into.head[0]))
    held = [{path for leaf in catalog.paths[part] for path in leaf} for part in skeletons]
    optional = catalog.listings.keys() - held[0].intersection(*held)
    return want_into(
        catalog,
        skeletons,
        layout,
        irregular_leaves(into),
        into.overlaps,
        partial=partial,
        cast=False,
        optional=optional,
    )
