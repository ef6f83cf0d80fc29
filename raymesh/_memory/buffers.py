"""Host buffers: grouping them, copying between them, and a pool for receiving."""

import bisect
import contextlib
import itertools
import mmap
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from raymesh._memory.write_guard import WriteGuard

POOLED_FROM = 1024 * 1024
_POOL_SECONDS = 10.0
_POOL_FLOOR = 256 * 1024 * 1024


class Window(list[Any]):
    """Buffers that keep their memory alive, for back ends whose threads outlast a cancellation."""

    def __init__(self, buffers: list[Any], owner: object, guard: WriteGuard | None = None) -> None:
        super().__init__(buffers)
        self.owner = owner
        self.guard = guard
        """A back end that can stop at once holds this around its writes."""


def batches(buffers: Sequence[Any], limit: int) -> Iterator[list[Any]]:
    """Group buffers into runs of at most `limit` bytes, by their lengths alone.

    A longer buffer is cut at multiples of `limit` from its own start, so never inside an element.
    """
    if 0 < sum(map(len, buffers)) <= limit:
        yield list(buffers)
        return
    ends = list(itertools.accumulate(map(len, buffers)))
    index = start = 0
    while index < len(buffers):
        first = buffers[index]
        while ends[index] - start > limit:
            yield [first[:limit]]
            first, start = first[limit:], start + limit
        stop = bisect.bisect_right(ends, start + limit, index)
        yield [first, *buffers[index + 1 : stop]]
        index, start = stop, ends[stop - 1]


def gather(buffers: Sequence[Any], flat: Any) -> int:
    start = 0
    for buffer in buffers:
        end = start + len(buffer)
        flat[start:end] = buffer
        start = end
    return start


def scatter(flat: Any, buffers: Sequence[Any]) -> None:
    start = 0
    for buffer in buffers:
        end = start + len(buffer)
        buffer[:] = flat[start:end]
        start = end


class Pool:
    """Recycles the memory of received tensors, since fresh pages are several times slower."""

    def __init__(self) -> None:
        # Finalizers run on any thread at any moment, so they only append.
        self._returned: deque[tuple[mmap.mmap, float]] = deque()
        self._idle: dict[int, list[tuple[mmap.mmap, float]]] = {}
        self._lock = threading.Lock()

    def take(self, size: int) -> Any:
        """A `uint8` array whose memory comes back here when its last user is gone."""
        import numpy

        block = None
        with self._lock:
            self._sort_returned()
            if self._idle.get(size):
                block, _ = self._idle[size].pop()
            elif sum(held * len(blocks) for held, blocks in self._idle.items()) > _POOL_FLOOR:
                self._idle.clear()  # The sizes have changed, so these would only pile up.
        if block is None:
            block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):
                block.madvise(mmap.MADV_HUGEPAGE)
        array = numpy.frombuffer(block, numpy.uint8)
        weakref.finalize(array, lambda: self._returned.append((block, time.monotonic())))
        return array

    def trim(self) -> None:
        cutoff = time.monotonic() - _POOL_SECONDS
        with self._lock:
            self._sort_returned()
            self._idle = {
                size: recent
                for size, blocks in self._idle.items()
                if (recent := [entry for entry in blocks if entry[1] > cutoff])
            }

    def _sort_returned(self) -> None:
        while self._returned:
            entry = self._returned.popleft()
            self._idle.setdefault(len(entry[0]), []).append(entry)
