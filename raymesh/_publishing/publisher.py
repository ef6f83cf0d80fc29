"""`publish`: takes a snapshot on the caller's thread, and then has the directory list it."""

import asyncio
import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from raymesh._future import Future, chain, failure_in, ignore_failure
from raymesh._group.meeting import Meeting
from raymesh._publishing.comparing import compare, take_samples, with_comparisons
from raymesh._publishing.copying import copy_part
from raymesh._publishing.drawing import Drawing
from raymesh._publishing.plan_cache import Outdated
from raymesh._publishing.requests import Announce, EndTakeover, Listed, Part, Retract, TakeOver
from raymesh._publishing.snapshots import PART, Snapshot
from raymesh._publishing.state import PublishingState
from raymesh._tasks import in_thread
from raymesh._values.capture import SnapshotPlan, fill_snapshot, plan_snapshot
from raymesh._values.catalog import Samples, Summary, summarize
from raymesh._values.documents import Document, digest_of
from raymesh._values.layout import layout_of
from raymesh._values.packed import PackedValue
from raymesh.errors import ConfigError, RaymeshError

_FIRST = frozenset({0})
_FEW_PROBES = 200
"""In bytes of their document, which has room for about ten tensors."""
_FRESH_SECONDS = 0.02


class _Brought(NamedTuple):
    part: Part
    layout: Document
    probes: str | None
    """The digest of those by which the samples were taken."""
    samples: Samples


class Publisher:
    def __init__(self, state: PublishingState) -> None:
        self._state = state
        self._turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    def publish(
        self,
        key: str,
        packed: PackedValue,
        dtype: Any,
        threads: int,
        meeting: Meeting | None,
        drawing: Drawing | None,
        *,
        transient: bool,
    ) -> Future[int]:
        """`drawing` has made the value, if that has come from an iterator."""
        state = self._state
        packed = drawing.with_devices(packed) if drawing else packed
        skeleton = digest_of(packed.head[0])
        document, plan = state.plans[key].published.compute(
            (skeleton, digest_of(packed.head[1]), tuple(packed.regions), dtype),
            lambda: _plan(packed, skeleton, dtype),
        )
        begun = drawing and drawing.take_snapshot(packed, document.digest, plan)
        snapshot, rest = begun or (
            state.store.allocate(key, PART, document.digest, plan.size),
            plan,
        )
        self._fill(snapshot, packed, rest, threads)
        part = Part(state.holding(snapshot), skeleton, len(packed.head[0]), plan.size)
        alone = Announce(key, (part,), (document,), False, plan.nbytes, _FIRST, transient)

        def release_unless_listed(_: object) -> None:
            if failure_in(listing) is not None:
                state.store.release([snapshot.id])
            state.plans.note_outcome(key, listing)

        # It isn't cancelled with the call, since a version that is listed must be served.
        listing = ignore_failure(state.tasks.launch(self._list(snapshot, alone, meeting)))
        listing.add_done_callback(release_unless_listed)
        waiting_for = ("{}", meeting or f"the coordinator to list {key!r}")
        outcome: Future[int] = Future(waiting_for, state.endpoint.local.log)
        chain(listing, outcome, cancel=False)
        if meeting is not None:
            meeting.outcome = outcome
            meeting.end_with(listing)
            outcome.add_done_callback(lambda _: meeting.report(failure_in(outcome)))
        return outcome

    async def take_over(self, order: TakeOver) -> None:
        """Becomes the holder of another member's part."""
        state, (source, *_, size) = self._state, order.part
        snapshot = holding = None
        try:
            snapshot = state.store.allocate(order.key, f"{PART} {order.rank}", source.layout, size)
            await copy_part(state, order.key, [source], size, snapshot.segment)
            snapshot.version, holding = order.number, state.holding(snapshot)
        except Outdated:
            pass
        except (RaymeshError, OSError, MemoryError) as error:
            state.endpoint.local.log.warning(
                "couldn't copy a version off a draining node", key=order.key, error=str(error)
            )
        listed = await state.directory.request(
            EndTakeover(order.key, order.number, order.rank, holding)
        )
        if snapshot is not None:
            snapshot.reusable = False
            snapshot.is_listed = listed
            state.store.done(snapshot)
            state.store.release([] if listed else [snapshot.id])

    def _fill(
        self, snapshot: Snapshot, packed: PackedValue, plan: SnapshotPlan, threads: int
    ) -> None:
        store = self._state.store
        try:
            fill_snapshot(snapshot.segment, packed, plan, threads)
        except BaseException:
            store.release([snapshot.id])
            raise
        finally:
            store.done(snapshot)

    async def _list(self, snapshot: Snapshot, alone: Announce, meeting: Meeting | None) -> int:
        """`alone` would list this rank's part as a version of its own."""
        turn = self._turns.setdefault(snapshot.key, asyncio.Lock())
        if meeting is not None and meeting.position.rank and turn.locked():
            # Rank 0 keeps the order. Two group calls may reach this rank in the opposite one.
            turn = asyncio.Lock()
        async with turn:
            if meeting is None:
                (listed,) = await self._state.directory.request(alone)
            else:
                listed = await self._list_together(snapshot, alone, meeting)
        snapshot.version = listed.number
        snapshot.is_listed = True
        self._state.store.release(listed.released)
        return listed.number

    async def _list_together(self, snapshot: Snapshot, alone: Announce, meeting: Meeting) -> Listed:
        """Brings rank 0 this rank's part, and brings it again if rank 0 answers with probes."""
        (part,) = alone.parts
        (layout,) = alone.layouts
        cache = self._state.plans[snapshot.key]
        lead = functools.partial(self._lead, snapshot.key, meeting)
        while True:
            probes = cache.own_probes.get(layout.digest)
            samples = await self._sample(snapshot, probes) if probes else {}
            brought = _Brought(part, layout, probes.digest if probes else None, samples)
            try:
                answer = await meeting.decide(brought, lead, wants_more=True)
            except RaymeshError:
                if meeting.is_over:
                    raise
                # Rank 0 is out of reach, and may have listed the version.
                answer = await self._state.directory.request(Retract(snapshot.key, snapshot.id))
                if answer is None:
                    raise
            if isinstance(answer, Listed):
                return answer
            cache.own_probes = {layout.digest: answer}

    async def _lead(
        self, key: str, meeting: Meeting, brought: list[_Brought]
    ) -> Sequence[Listed | Document | None]:
        layouts = tuple([each.layout for each in brought])
        summary = await self._summarize(key, layouts)
        probes = [summary.probes.get(rank) for rank in range(len(brought))]
        are_sampled = [each.probes for each in brought] == [each and each.digest for each in probes]
        # A rank that has waited long may have died unnoticed, so it must show that it hasn't.
        if not are_sampled or meeting.first_step_lasted(_FRESH_SECONDS):
            return probes
        compare(key, summary.comparisons, [each.samples for each in brought])
        parts = tuple([each.part for each in brought])
        request = Announce(key, parts, layouts, True, summary.nbytes, summary.owners, False)
        with meeting.sealed():
            return await self._state.directory.request(request)

    async def _summarize(self, key: str, layouts: tuple[Document, ...]) -> Summary:
        """Raises unless the ranks' layouts make a whole value."""
        cache = self._state.plans[key]
        digests = tuple([each.digest for each in layouts])
        known: Summary | None = cache.summaries.get(digests)
        if known is not None:
            return known
        try:
            catalog, _ = await cache.build_catalog(digests, set(layouts), together=True)
            return await cache.summaries.compute_aside(
                digests, lambda: with_comparisons(summarize(catalog), catalog)
            )
        except ConfigError as error:
            raise ConfigError(f"can't publish {key!r}: {error}") from None

    async def _sample(self, snapshot: Snapshot, probes: Document) -> Samples:
        known = self._state.plans[snapshot.key].probes

        def sample() -> Samples:
            return take_samples(snapshot.segment.start, known.compute(probes.digest, probes.read))

        # A thread costs more than a few samples do.
        return sample() if len(probes.data) <= _FEW_PROBES else await in_thread(sample)


def _plan(packed: PackedValue, skeleton: str, dtype: Any) -> tuple[Document, SnapshotPlan]:
    layout = layout_of(packed, skeleton, dtype)
    return Document.of(layout), plan_snapshot(packed, layout)
