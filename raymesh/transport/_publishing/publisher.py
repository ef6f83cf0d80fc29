"""`publish`: takes a snapshot on the caller's thread, and then has the directory list it."""

import asyncio
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from raymesh._future import Future, chain
from raymesh._tasks import in_thread
from raymesh.errors import ConfigError
from raymesh.transport._memory.addresses import bare_view
from raymesh.transport._memory.buffers import batches
from raymesh.transport._publishing.catalog import summarize
from raymesh.transport._publishing.layout import layout_of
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
from raymesh.transport._values.staging import WINDOW, Item, Staged, copy, run_in_threads
from raymesh.transport._values.tensors import Spec


class _SnapshotPlan(NamedTuple):
    document: Document
    size: int
    nbytes: int
    copied: list[tuple[int, int, int]]
    """Leaves, each with its offset and its size."""
    converted: list[tuple[int, int, Spec]]


class Publisher:
    def __init__(self, state: PublishingState) -> None:
        self._state = state
        self._turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    def publish(self, call: Round, packed: PackedValue, dtype: Any, together: bool) -> Future[int]:
        state, key = self._state, call.key
        skeleton = digest_of(packed.head[0])
        plan = state.plans[key].published.compute(
            (skeleton, digest_of(packed.head[1]), tuple(packed.regions), dtype),
            lambda: _plan(packed, skeleton, dtype),
        )
        snapshot = state.store.allocate(key, PART, plan.document.digest, plan.size)
        try:
            _fill(snapshot, packed, plan)
        except BaseException:
            state.store.release([snapshot.id])
            raise
        finally:
            state.store.done(snapshot)
        part = Part(state.holding(snapshot), skeleton, len(packed.head[0]))
        waiting_for = f"all {call.size} ranks to publish" if together else "the coordinator to list"
        outcome: Future[int] = Future(f"{waiting_for} {key!r}", state.endpoint.local.log)
        # Not cancelled with the call: a version that the directory has listed must be served.
        listing = state.tasks.launch(self._list(call, snapshot, part, plan, together))
        chain(listing, outcome, cancel=False)
        return outcome

    async def _list(
        self, call: Round, snapshot: Snapshot, part: Part, plan: _SnapshotPlan, together: bool
    ) -> int:
        state, key = self._state, call.key
        try:
            async with self._turns.setdefault(key, asyncio.Lock()):
                if together:
                    announce = Announce(key, call, part, await self._check(call, plan), None)
                else:
                    summary = Summary(plan.nbytes, frozenset({0}))
                    announce = Announce(key, call, part, summary, plan.document)
                snapshot.version, released = await state.directory.ask(announce)
        except BaseException:
            state.store.release([snapshot.id])
            raise
        state.store.release(released)
        return snapshot.version

    async def _check(self, call: Round, plan: _SnapshotPlan) -> Summary | None:
        layouts = await self._state.directory.ask(Propose(call.key, call, plan.document))
        if layouts is None:
            return None
        try:
            catalog, _ = await self._state.plans[call.key].catalog(layouts, together=True)
            return await in_thread(lambda: summarize(catalog))
        except ConfigError as error:
            raise ConfigError(f"can't publish {call.key!r}: {error}") from None


def _plan(packed: PackedValue, skeleton: str, dtype: Any) -> _SnapshotPlan:
    layout = layout_of(packed, skeleton, dtype)
    offsets, size = layout.offsets()
    copied, converted, nbytes = [], [], len(packed.head[0])
    for leaf, (spec, before) in enumerate(zip(layout.specs, packed.manifest.specs, strict=True)):
        if spec.nbytes and leaf not in layout.aliases:
            nbytes += spec.nbytes
            if spec is before:
                copied.append((leaf, offsets[leaf], spec.nbytes))
            else:
                converted.append((leaf, offsets[leaf], spec))
    return _SnapshotPlan(Document.of(layout), size, nbytes, copied, converted)


def _fill(snapshot: Snapshot, packed: PackedValue, plan: _SnapshotPlan) -> None:
    for event in packed.events:
        event.synchronize()
    segment, skeleton = snapshot.segment, packed.head[0]
    sources: list[Item] = [memoryview(skeleton), *(packed.items[each[0]] for each in plan.copied)]
    targets: list[Item] = [bare_view(segment.start, len(skeleton))]
    targets += [bare_view(segment.start + offset, nbytes) for _, offset, nbytes in plan.copied]
    jobs: list[Callable[[], object]] = [
        functools.partial(copy, *pair)
        for pair in zip(batches(sources, WINDOW), batches(targets, WINDOW), strict=True)
    ]
    pairs: list[tuple[Any, Any]] = []
    room = 0
    for leaf, offset, spec in plan.converted:
        source = tensors.arranged(packed.leaves[leaf].detach(), spec.order)
        target = tensors.over(segment.memory, offset, spec)
        count = -(-spec.nbytes // WINDOW)
        halves = (target.chunk(count), source.chunk(count)) if count > 1 else ([target], [source])
        for pair in zip(*halves, strict=True):
            if room <= 0:
                pairs, room = [], WINDOW // 2
                jobs.append(functools.partial(_convert, pairs))
            pairs.append(pair)
            room -= pair[0].nbytes
    # Devices belong to the caller's thread, and torch may have threads of its own.
    alone = bool(packed.events) or Staged in map(type, sources)
    alone |= bool(plan.converted) and sys.modules["torch"].get_num_threads() > 1
    run_in_threads(jobs, alone=alone)


def _convert(pairs: list[tuple[Any, Any]]) -> None:
    with sys.modules["torch"].inference_mode():
        for target, source in pairs:
            target.copy_(source)
