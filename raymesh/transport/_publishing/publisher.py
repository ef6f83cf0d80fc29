"""`publish`: takes a snapshot on the caller's thread, and then has the directory list it."""

import asyncio
import functools
import math
import sys
import weakref
from typing import Any, NamedTuple

from raymesh._future import Future, chain, failure_in, finish, ignore_failure
from raymesh._tasks import in_thread
from raymesh.errors import ConfigError
from raymesh.transport._memory.addresses import bare_view
from raymesh.transport._publishing.catalog import summarize
from raymesh.transport._publishing.layout import layout_of
from raymesh.transport._publishing.plan_cache import Outdated
from raymesh.transport._publishing.requests import (
    Announce,
    Document,
    Part,
    Propose,
    Round,
    Summary,
    digest_of,
)
from raymesh.transport._publishing.snapshots import PART, Snapshot
from raymesh.transport._publishing.state import PublishingState
from raymesh.transport._values import tensors
from raymesh.transport._values.packed import PackedValue
from raymesh.transport._values.staging import WINDOW, Staged, copy_item, run_in_threads
from raymesh.transport._values.tensors import Spec


class _Step(NamedTuple):
    """Some bytes of a leaf, on their way to an offset in the snapshot."""

    leaf: int
    offset: int
    part: slice
    """Of its bytes, or of its first axis if it is converted."""
    converted: Spec | None


class _SnapshotPlan(NamedTuple):
    document: Document
    size: int
    nbytes: int
    windows: list[list[_Step]]
    converts: bool


class Publisher:
    def __init__(self, state: PublishingState) -> None:
        self._state = state
        self._turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    def publish(
        self, call: Round, packed: PackedValue, dtype: Any, together: bool, threads: int
    ) -> Future[int]:
        state, key = self._state, call.key
        skeleton = digest_of(packed.head[0])
        plan = state.plans[key].published.compute(
            (skeleton, digest_of(packed.head[1]), tuple(packed.regions), dtype),
            lambda: _plan(packed, skeleton, dtype),
        )
        taken: Future[tuple[Snapshot, Part]] = Future()
        # Now, so that the ranks meet while they copy. It isn't cancelled with the call, since a
        # version that the directory has listed must be served.
        listing = ignore_failure(state.tasks.launch(self._list(call, taken, plan, together)))
        try:
            snapshot = self._take(key, packed, plan, threads)
        except BaseException:
            listing.cancel()
            raise

        def release_unless_listed(_: object) -> None:
            if failure_in(listing) is not None:
                state.store.release([snapshot.id])

        finish(taken, (snapshot, Part(state.holding(snapshot), skeleton, len(packed.head[0]))))
        listing.add_done_callback(release_unless_listed)
        waiting_for = f"all {call.size} ranks to publish" if together else "the coordinator to list"
        outcome: Future[int] = Future(f"{waiting_for} {key!r}", state.endpoint.local.log)
        chain(listing, outcome, cancel=False)
        return outcome

    def _take(self, key: str, packed: PackedValue, plan: _SnapshotPlan, threads: int) -> Snapshot:
        store = self._state.store
        snapshot = store.allocate(key, PART, plan.document.digest, plan.size)
        try:
            _fill(snapshot, packed, plan, threads)
        except BaseException:
            store.release([snapshot.id])
            raise
        finally:
            store.done(snapshot)
        return snapshot

    async def _list(
        self, call: Round, taken: Future[tuple[Snapshot, Part]], plan: _SnapshotPlan, together: bool
    ) -> int:
        state, key = self._state, call.key
        async with self._turns.setdefault(key, asyncio.Lock()):
            alone = Summary(plan.nbytes, frozenset({0}))
            summary = await self._check(call, plan) if together else alone
            snapshot, part = await taken
            announce = Announce(key, call, part, summary, None if together else plan.document)
            snapshot.version, released = await state.directory.ask(announce)
        state.store.release(released)
        return snapshot.version

    async def _check(self, call: Round, plan: _SnapshotPlan) -> Summary | None:
        layouts = await self._state.directory.ask(Propose(call.key, call, plan.document))
        if layouts is None:
            return None
        try:
            catalog, _ = await self._state.plans[call.key].catalog(layouts, together=True)
            return await in_thread(lambda: summarize(catalog))
        except Outdated:  # The call has failed on another rank, as the next step will say.
            return None
        except ConfigError as error:
            raise ConfigError(f"can't publish {call.key!r}: {error}") from None


def _plan(packed: PackedValue, skeleton: str, dtype: Any) -> _SnapshotPlan:
    layout = layout_of(packed, skeleton, dtype)
    offsets, size = layout.offsets()
    windows: list[list[_Step]] = []
    room, nbytes = 0, len(packed.head[0])
    for leaf, (spec, before) in enumerate(zip(layout.specs, packed.manifest.specs, strict=True)):
        if not spec.nbytes or leaf in layout.aliases:
            continue
        nbytes += spec.nbytes
        converted = None if spec is before else spec
        length = math.prod(tensors.travelling_shape(spec)[:1]) if converted else spec.nbytes
        unit = spec.nbytes // length
        step = max(WINDOW // unit, 1)
        for start in range(0, length, step):
            part = slice(start, min(start + step, length))
            if room <= 0:
                windows.append([])
                room = WINDOW // 2
            windows[-1].append(_Step(leaf, offsets[leaf], part, converted))
            room -= (part.stop - start) * unit
    converts = layout.specs != packed.manifest.specs
    return _SnapshotPlan(Document.of(layout), size, nbytes, windows, converts)


def _fill(snapshot: Snapshot, packed: PackedValue, plan: _SnapshotPlan, threads: int) -> None:
    for event in packed.events:
        event.synchronize()
    segment, skeleton = snapshot.segment, packed.head[0]
    run_in_threads(segment.allocation_steps(plan.size), threads)
    memory = bare_view(segment.start, plan.size)
    memory[: len(skeleton)] = skeleton

    def write(window: list[_Step]) -> None:
        for leaf, offset, part, spec in window:
            if spec is None:
                target = memory[offset + part.start : offset + part.stop]
                copy_item(packed.items[leaf][part], target)
            else:
                source = tensors.arranged(packed.leaves[leaf].detach(), spec.order)
                whole = tensors.over(memory, offset, spec)
                whole[part if spec.shape else ...].copy_(source[part if spec.shape else ...])

    # Devices belong to the caller's thread, and torch may have threads of its own.
    alone = bool(packed.events) or Staged in map(type, packed.items)
    alone |= plan.converts and sys.modules["torch"].get_num_threads() > 1
    run_in_threads(
        [functools.partial(write, window) for window in plan.windows], 1 if alone else threads
    )
