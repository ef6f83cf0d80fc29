"""`publish`: takes a snapshot on the caller's thread, and then has the directory list it."""

import asyncio
import weakref
from typing import Any

from raymesh._future import Future, chain, failure_in, finish, ignore_failure
from raymesh._publishing.comparing import take_samples, with_comparisons
from raymesh._publishing.copying import copy_part
from raymesh._publishing.plan_cache import Outdated
from raymesh._publishing.requests import (
    Announce,
    EndTakeover,
    Part,
    Propose,
    Round,
    Settle,
    TakeOver,
)
from raymesh._publishing.snapshots import PART, Snapshot
from raymesh._publishing.state import PublishingState
from raymesh._tasks import in_thread
from raymesh._values.capture import SnapshotPlan, fill_snapshot, plan_snapshot
from raymesh._values.catalog import Samples, Summary, summarize
from raymesh._values.documents import Document, digest_of
from raymesh._values.layout import layout_of
from raymesh._values.packed import PackedValue
from raymesh.errors import ConfigError, RaymeshError


class Publisher:
    def __init__(self, state: PublishingState) -> None:
        self._state = state
        self._turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    def publish(
        self,
        call: Round,
        packed: PackedValue,
        dtype: Any,
        threads: int,
        *,
        together: bool,
        transient: bool,
    ) -> Future[int]:
        state, key = self._state, call.key
        skeleton = digest_of(packed.head[0])
        document, plan = state.plans[key].published.compute(
            (skeleton, digest_of(packed.head[1]), tuple(packed.regions), dtype),
            lambda: _plan(packed, skeleton, dtype),
        )
        taken: Future[tuple[Snapshot, Part]] = Future()
        # Now, so that the ranks meet while they copy. It isn't cancelled with the call, since a
        # version that the directory has listed must be served.
        listing = ignore_failure(
            state.tasks.launch(self._list(call, taken, document, plan.nbytes, together, transient))
        )
        try:
            snapshot = self._take(key, packed, document, plan, threads)
        except BaseException:
            listing.cancel()
            raise

        def release_unless_listed(_: object) -> None:
            if failure_in(listing) is not None:
                state.store.release([snapshot.id])

        part = Part(state.holding(snapshot), skeleton, len(packed.head[0]), plan.size)
        finish(taken, (snapshot, part))
        listing.add_done_callback(release_unless_listed)
        waiting_for = f"all {call.size} ranks to publish" if together else "the coordinator to list"
        outcome: Future[int] = Future(f"{waiting_for} {key!r}", state.endpoint.local.log)
        chain(listing, outcome, cancel=False)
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
        listed = await state.directory.ask(
            EndTakeover(order.key, order.number, order.rank, holding)
        )
        if snapshot is not None:
            snapshot.reusable = False
            state.store.done(snapshot)
            state.store.release([] if listed else [snapshot.id])

    def _take(
        self, key: str, packed: PackedValue, document: Document, plan: SnapshotPlan, threads: int
    ) -> Snapshot:
        store = self._state.store
        snapshot = store.allocate(key, PART, document.digest, plan.size)
        try:
            fill_snapshot(snapshot.segment, packed, plan, threads)
        except BaseException:
            store.release([snapshot.id])
            raise
        finally:
            store.done(snapshot)
        return snapshot

    async def _list(
        self,
        call: Round,
        taken: Future[tuple[Snapshot, Part]],
        document: Document,
        nbytes: int,
        together: bool,
        transient: bool,
    ) -> int:
        state, key = self._state, call.key
        async with self._turns.setdefault(key, asyncio.Lock()):
            probes = await self._propose(call, document) if together else None
            snapshot, part = await taken
            if together:
                samples = await self._sample(snapshot, probes) if probes else {}
                announce = Announce(key, call, part, None, None, transient, samples)
            else:
                announce = Announce(
                    key, call, part, Summary(nbytes, frozenset({0})), document, transient
                )
            snapshot.version, released = await state.directory.ask(announce)
        state.store.release(released)
        return snapshot.version

    async def _propose(self, call: Round, document: Document) -> Document | None:
        """Returns where this rank's samples lie, if it holds anything that another does."""
        directory = self._state.directory
        proposed = await directory.ask(Propose(call.key, call, document))
        if not proposed.are_new:
            return proposed.probes
        summary = await self._check(call.key, proposed.layouts) if proposed.layouts else None
        return await directory.ask(Settle(call.key, call, summary))

    async def _check(self, key: str, layouts: tuple[str, ...]) -> Summary | None:
        try:
            catalog, _ = await self._state.plans[key].catalog(layouts, together=True)
            return await in_thread(lambda: with_comparisons(summarize(catalog), catalog))
        except Outdated:  # The call has failed on another rank, as the next step will say.
            return None
        except ConfigError as error:
            raise ConfigError(f"can't publish {key!r}: {error}") from None

    async def _sample(self, snapshot: Snapshot, probes: Document) -> Samples:
        known = self._state.plans[snapshot.key].probes
        return await in_thread(
            lambda: take_samples(snapshot.segment.start, known.compute(probes.digest, probes.read))
        )


def _plan(packed: PackedValue, skeleton: str, dtype: Any) -> tuple[Document, SnapshotPlan]:
    layout = layout_of(packed, skeleton, dtype)
    return Document.of(layout), plan_snapshot(packed, layout)
