"""A copy of a value that can be sent later, and that a receiver on the same host can map.

The receiver's mapping is private, so its writes reach nobody else. The value holds the segment's
shared lock, so the sender uses that memory again only when the receiver has dropped the value.
"""

import functools
import os
import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from raymesh._future import Future
from raymesh._memory.buffers import POOLED_FROM, Pool, batches
from raymesh._memory.devices import devices_of, fence, synchronize
from raymesh._memory.private_maps import PrivateMaps
from raymesh._memory.segments import Segment, new_stamp
from raymesh._memory.shared import has_spare_descriptors, memory_domain
from raymesh._memory.threads import copying_threads, run_in_threads
from raymesh._values import tensors
from raymesh._values.packed import Head, Manifest, PackedValue, allocate, read_manifest
from raymesh._values.staging import WINDOW, Item, Staged, copy, copy_item

_SHARED_FROM = 4 * 1024 * 1024
_STEP = 4 * 1024 * 1024
_ALIGNMENT = 64
_MOST_SPARES = 16
_SPARE_SECONDS = 10.0


class SharedPlace(NamedTuple):
    """Where another process on the host finds a frozen value."""

    domain: str
    path: str
    stamp: str


class FrozenValue(PackedValue):
    """Its carried leaves lie one after another in `memory`, which is in host memory."""

    place: SharedPlace | None = None

    def __init__(self, head: Head, memory: Any, buffers: Sequence[Any]) -> None:
        super().__init__(head, [], _items_in(read_manifest(head[1]), memory), [])
        self.memory = memory
        self.buffers = buffers

    def pin(self, outcome: Future[Any]) -> None:
        """Its memory is its own."""


class Freezer:
    """Makes frozen values on any thread, and reuses their memory."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._spares: deque[tuple[Segment, float]] = deque(maxlen=_MOST_SPARES)

    def freeze(self, packed: PackedValue) -> FrozenValue:
        size = _offsets(packed.manifest)[-1]
        memory, place = self._allocate(size, packed.manifest.on_host)
        frozen = FrozenValue(packed.head, memory, list(map(_frozen_buffer, packed.buffers)))
        frozen.place = place
        synchronize(packed.events)
        sources, targets = packed.carried(), frozen.carried()
        if size < WINDOW or Staged in map(type, sources):  # A device belongs to this thread.
            copy(sources, targets)
        else:
            run_in_threads(_copying_jobs(sources, targets), copying_threads())
        return frozen

    def freeze_on_device(self, packed: PackedValue) -> PackedValue:
        """For a value that is sent soon: a device's tensors are copied there, on its stream."""
        if packed.manifest.on_host:
            return self.freeze(packed)
        items = list(packed.items)
        for index in packed.manifest.carried:
            items[index] = _clone(items[index])
        devices = devices_of(item.data for item in items if type(item) is Staged)
        frozen = PackedValue(packed.head, [], items, fence(devices))
        frozen.buffers = list(map(_frozen_buffer, packed.buffers))
        return frozen

    def trim(self) -> None:
        for segment, since in self._take_spares():
            if time.monotonic() - since < _SPARE_SECONDS:
                self._spares.append((segment, since))

    def _allocate(self, size: int, may_share: bool) -> tuple[Any, SharedPlace | None]:
        if size < POOLED_FROM:
            return bytearray(size), None
        domain = _domain()
        if size < _SHARED_FROM or not may_share or domain is None:
            return self._pool.take(size), None
        import numpy

        stamp = new_stamp()
        segment = self._segment(size, stamp)
        run_in_threads(segment.allocation_steps(size), copying_threads())
        memory = numpy.frombuffer(segment.memory, numpy.uint8, size)
        weakref.finalize(memory, lambda: self._spares.append((segment, time.monotonic())))
        if segment.descriptor is None:
            return memory, None
        return memory, SharedPlace(domain, f"/proc/{os.getpid()}/fd/{segment.descriptor}", stamp)

    def _segment(self, size: int, stamp: str) -> Segment:
        found = None
        for segment, since in self._take_spares():
            if not size <= segment.size <= 2 * size:
                continue  # The sizes have changed, so it would only pile up.
            if found is None and segment.stamp(stamp):
                found = segment
            else:
                self._spares.append((segment, since))
        if found is None:
            found = Segment(size + size // 4)  # Pages that are never written take no room.
            found.stamp(stamp)
        return found

    def _take_spares(self) -> list[tuple[Segment, float]]:
        """Without a lock, since a finalizer may add one at any moment."""
        spares = []
        try:
            while True:
                spares.append(self._spares.popleft())
        except IndexError:
            return spares


def map_frozen(head: Head, place: SharedPlace, maps: PrivateMaps) -> PackedValue | None:
    """The value over its sender's memory, or `None` if this process can't map that."""
    try:
        if place.domain != _domain() or not has_spare_descriptors():
            return None
        if not os.readlink(place.path).startswith("/memfd:raymesh"):
            return None  # The sender has closed it since.
        memory = maps.open(place.path)
    except (OSError, ValueError):
        return None
    if memory[-len(place.stamp) :].tobytes() != place.stamp.encode():
        return None
    manifest = read_manifest(head[1])
    offsets = dict(zip(manifest.carried, _offsets(manifest), strict=False))
    # Small leaves get memory of their own, so that keeping one doesn't keep the whole mapping.
    small = [index for index in offsets if manifest.specs[index].nbytes < POOLED_FROM]
    large = offsets.keys() - small
    given = {index: tensors.over(memory, offsets[index], manifest.specs[index]) for index in large}
    packed = allocate(head, "cpu", None, given)
    sources = _items_in(manifest, memory)
    copy([sources[index] for index in small], [packed.items[index] for index in small])
    return packed


@functools.cache
def _domain() -> str | None:
    """The same for processes that share memory and see each other's process ids."""
    shared = memory_domain()
    try:
        return shared and f"{shared}:{os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return None


def _offsets(manifest: Manifest) -> list[int]:
    """The start of each carried leaf, and then the size of all."""
    offsets = [0]
    for index in manifest.carried:
        end = offsets[-1] + manifest.specs[index].nbytes
        offsets.append(end + -end % _ALIGNMENT)
    return offsets


def _items_in(manifest: Manifest, memory: Any) -> list[Item]:
    view = memoryview(memory)
    items: list[Item] = [view[:0]] * len(manifest.specs)
    for index, start in zip(manifest.carried, _offsets(manifest), strict=False):
        items[index] = view[start : start + manifest.specs[index].nbytes]
    return items


def _copying_jobs(sources: list[Any], targets: list[Any]) -> list[Any]:
    def copy_batch(ours: list[Any], theirs: list[Any]) -> None:
        for source, target in zip(ours, theirs, strict=True):
            copy_item(source, target)

    pairs = zip(batches(sources, _STEP), batches(targets, _STEP), strict=True)
    return [functools.partial(copy_batch, *pair) for pair in pairs]


def _clone(item: Item) -> Item:
    if isinstance(item, memoryview):
        return memoryview(bytearray(item))
    return Staged(item.data.copy() if tensors.is_plain_array(item.data) else item.data.clone())


def _frozen_buffer(buffer: memoryview) -> memoryview:
    if type(buffer.obj) is bytes:
        return buffer
    return memoryview(bytes(buffer) if buffer.readonly else bytearray(buffer))
