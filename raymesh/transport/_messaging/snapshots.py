"""Snapshots of published values: taking, lending, borrowing and recycling them."""

import asyncio
import contextlib
import mmap
import os
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from raymesh._future import Future, has_failed, ignore_failure, shield
from raymesh._tasks import TaskOwner
from raymesh.transport._memory.addresses import bare_view_of
from raymesh.transport._memory.buffers import POOLED_FROM
from raymesh.transport._memory.shared import reserve
from raymesh.transport._messaging.outbox import Outbox, PendingOffer, head_or_sizes
from raymesh.transport._messaging.peer import Peer
from raymesh.transport._messaging.protocol import WHOLE, Borrow, Done, Loan, ReturnLoans, Unmap
from raymesh.transport._messaging.puller import Puller
from raymesh.transport._messaging.push_ring import MappedMemory
from raymesh.transport._messaging.state import LocalState
from raymesh.transport._values.into import match_into
from raymesh.transport._values.packed import Head, PackedValue, allocate, read_manifest
from raymesh.transport._values.staging import (
    Item,
    copy_with_threads,
    copy_yielding,
    wait_for_events,
)

T = TypeVar("T")

_SPARE_SECONDS = 30.0


class _Segment:
    """Memory that readers on this host map, if it is large and the kernel grants it."""

    def __init__(self, size: int) -> None:
        self.id = secrets.token_hex(8)
        self.mappers: set[Peer] = set()
        self.descriptor: int | None = None
        if size >= POOLED_FROM:
            with contextlib.suppress(OSError, AttributeError):
                self.descriptor = reserve(size)
        self.memory: Any
        if self.descriptor is None:
            self.memory = bytearray(size)
        else:
            self.memory = mmap.mmap(self.descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)

    def __del__(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)


@dataclass(eq=False)
class Snapshot:
    key: str
    packed: PackedValue
    segment: _Segment
    version: int = 0
    users: int = 1
    """Nothing writes to the segment until this is back at zero."""


class SnapshotStore:
    """Holds at most one version of each key, plus those that slow readers still use."""

    def __init__(
        self, local: LocalState, outbox: Outbox, puller: Callable[[Peer], Puller], tasks: TaskOwner
    ) -> None:
        self._tasks = tasks
        self._local = local
        self._outbox = outbox
        self._puller = puller
        self._held: dict[str, Snapshot] = {}
        self._spare: dict[str, tuple[_Segment, float]] = {}
        self._announcing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._mapped: dict[tuple[Peer, str], MappedMemory] = {}

    def take(self, key: str, packed: PackedValue) -> Snapshot:
        """Copy a value now, on the calling thread."""
        snapshot = self._blank(key, packed.head)
        for event in packed.events:
            event.synchronize()
        copy_with_threads(packed.carried(), snapshot.packed.carried())
        return snapshot

    async def publish(self, snapshot: Snapshot, announce: Callable[[], Awaitable[int]]) -> int:
        async def finish() -> int:
            async with self._announcing[snapshot.key]:
                snapshot.version = await announce()
                self._keep(snapshot)
            return snapshot.version

        # A version that the directory has heard of must be served, even after a cancellation.
        return await shield(self._tasks.launch(finish()))

    def retire(self, key: str, below: float) -> None:
        if key in self._held and self._held[key].version < below:
            self._release(self._held.pop(key))

    async def read_own(
        self, key: str, version: int, into: PackedValue | None
    ) -> tuple[Any, int] | None:
        """The value and its version, or `None` if nothing that new is here any more."""
        snapshot = await self._use(key, version)
        if snapshot is None:
            return None
        try:
            return await self._copy_out(snapshot.packed, into), snapshot.version
        finally:
            self._release(snapshot)

    async def read(
        self, holder: Peer, key: str, version: int, into: PackedValue | None
    ) -> tuple[Any, int] | None:
        """The same from another holder, through its own memory where that is shared."""

        async def use(loan: Loan, head: Head) -> tuple[Any, int]:
            puller, segment = self._puller(holder), loan.segment
            target = self._target(head, into)
            await wait_for_events(target.events)
            mapped = segment and (
                self._mapped.get((holder, segment)) or await puller.map_segment(loan.offer)
            )
            if segment and mapped:
                self._mapped[holder, segment] = mapped
                await copy_yielding(_laid_out(head, mapped.memory).carried(), target.carried())
                puller.count(mapped.transport, target.manifest.nbytes)
            else:
                await puller.pull(loan.offer, WHOLE, target.carried(), target)
            return _open(target), loan.version

        return await self._borrow(holder, Borrow(key, version), use)

    async def replicate(self, holder: Peer, key: str, version: int) -> int | None:
        """Become a holder too, of the version that is returned."""

        async def use(loan: Loan, head: Head) -> int:
            snapshot = await asyncio.to_thread(self._blank, key, head)
            snapshot.version = loan.version
            await self._puller(holder).pull(loan.offer, WHOLE, snapshot.packed.carried(), snapshot)
            self._keep(snapshot)
            return loan.version

        return await self._borrow(holder, Borrow(key, version), use)

    async def on_borrow(self, peer: Peer, borrow: Borrow) -> Loan | None:
        snapshot = await self._use(borrow.key, borrow.version)
        if snapshot is None:
            return None
        loan: Future[None] = Future()
        ignore_failure(loan)
        loan.add_done_callback(lambda _: self._release(snapshot))
        segment = snapshot.segment
        segment.mappers.add(peer)
        offer = PendingOffer(peer, snapshot.packed, loan, loan=True, segment=segment.descriptor)
        number = self._outbox.offer(offer)
        if peer.closed:
            loan.cancel()
        shared = None if segment.descriptor is None else segment.id
        return Loan(number, head_or_sizes(snapshot.packed.head), shared, snapshot.version)

    def on_unmap(self, peer: Peer, unmap: Unmap) -> None:
        self._mapped.pop((peer, unmap.segment), None)

    def on_lost(self, peer: Peer) -> None:
        self._mapped = {key: memory for key, memory in self._mapped.items() if key[0] is not peer}
        peer.post_when_connected(ReturnLoans())

    def trim(self) -> None:
        for key, (_, since) in list(self._spare.items()):
            if time.monotonic() - since > _SPARE_SECONDS:
                self._discard(self._spare.pop(key, None))

    async def _borrow(
        self, holder: Peer, borrow: Borrow, use: Callable[[Loan, Head], Awaitable[T]]
    ) -> T | None:
        def give_back(asked: Future[Loan | None]) -> None:
            if not has_failed(asked) and (loan := asked.result()):
                holder.post(Done(loan.offer, None))

        losses = holder.losses
        asking = holder.ask(borrow)
        try:
            loan = await shield(asking)  # A loan that comes after a cancellation is given back too.
            if loan is None:
                return None
            head = await self._puller(holder).pull_head(loan.offer, loan.head, None)
            result = await use(loan, head)
            if holder.losses != losses:
                # That has ended the loan, so the holder may have reused the memory.
                raise holder.error()
            return result
        finally:
            asking.add_done_callback(give_back)

    async def _use(self, key: str, version: int) -> Snapshot | None:
        if key not in self._held or self._held[key].version < version:
            async with self._announcing[key]:  # A reader can hear of a version before we do.
                pass
        snapshot = self._held.get(key)
        if snapshot is None or snapshot.version < version:
            return None
        snapshot.users += 1
        return snapshot

    async def _copy_out(self, source: PackedValue, into: PackedValue | None) -> Any:
        target = self._target(source.head, into)
        await wait_for_events(target.events)
        await copy_yielding(source.carried(), target.carried())
        return _open(target)

    def _target(self, head: Head, into: PackedValue | None) -> PackedValue:
        if into is None:
            return allocate(head, self._local.host.device_type, self._local.pool)
        into.stop_unless_intact()
        return match_into(head, into)

    def _blank(self, key: str, head: Head) -> Snapshot:
        size = _offsets(head)[-1]
        spare = self._spare.pop(key, None)
        if spare is not None and size <= len(spare[0].memory) <= 2 * size:
            segment = spare[0]
        else:
            self._tasks.loop.call_soon_threadsafe(self._discard, spare)
            segment = _Segment(size)
        packed = _laid_out(head, segment.memory)
        packed.leaves = [segment]
        return Snapshot(key, packed, segment)

    def _keep(self, snapshot: Snapshot) -> None:
        self.retire(snapshot.key, below=snapshot.version)
        if self._held.setdefault(snapshot.key, snapshot) is not snapshot:
            self._release(snapshot)

    def _release(self, snapshot: Snapshot) -> None:
        snapshot.users -= 1
        if not snapshot.users:
            self._discard(self._spare.pop(snapshot.key, None))
            self._spare[snapshot.key] = (snapshot.segment, time.monotonic())

    def _discard(self, spare: tuple[_Segment, float] | None) -> None:
        if spare is not None and spare[0].descriptor is not None:
            for peer in spare[0].mappers:
                peer.post_when_connected(Unmap(spare[0].id))


def _open(target: PackedValue) -> Any:
    target.stop_unless_intact()
    return target.open()


def _offsets(head: Head) -> list[int]:
    """Where each carried leaf starts in a segment, and where the last one ends."""
    manifest = read_manifest(head[1])
    offsets = [0]
    for index in manifest.carried:
        offsets.append(offsets[-1] + -(-manifest.specs[index].nbytes // 64) * 64)
    return offsets


def _laid_out(head: Head, memory: Any) -> PackedValue:
    manifest = read_manifest(head[1])
    view = bare_view_of(memory)
    items: list[Item] = [
        view[offset : offset + manifest.specs[index].nbytes]
        for index, offset in zip(manifest.carried, _offsets(head), strict=False)
    ]
    return PackedValue(head, [memory], items, [])
