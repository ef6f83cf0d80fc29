"""Copy-on-write mappings of other processes' segments, kept from one value to the next.

Mapping a segment's pages takes about as long as copying them. A private mapping shows the segment's
new bytes in every page that was never written here, so one without writes can be used again.
"""

import mmap
import os
import time
import weakref
from collections import deque
from typing import Any, NamedTuple

from raymesh._memory.addresses import start_of_buffer

_MOST_KEPT = 16
_MOST_BYTES = 1 << 30
"""Beyond the newest mapping. A kept one holds its segment's memory, also once its owner is gone."""
_KEPT_SECONDS = 10.0
_IS_MAPPED, _IS_SHARED = 0b11 << 62, 1 << 61
"""In an entry of `/proc/self/pagemap`."""


class _KeptMap(NamedTuple):
    inode: int
    memory: mmap.mmap
    since: float


class PrivateMaps:
    """One thread uses it. Finalizers run on any thread at any moment, so they only append."""

    def __init__(self) -> None:
        self._kept: deque[_KeptMap] = deque(maxlen=_MOST_KEPT)

    def open(self, path: str) -> Any:
        """A `uint8` array. Its segment isn't reused while it lives, here or in a forked child."""
        import fcntl  # Windows lacks it.

        import numpy

        lock = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_SH)
            inode = os.fstat(lock).st_ino
            memory = self.trim(but=inode)
            if memory is None or _has_own_pages(memory):
                # A duplicate of the lock's descriptor would keep the lock.
                with open(f"/proc/self/fd/{lock}", "rb", buffering=0) as file:
                    memory = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE)
        except BaseException:
            os.close(lock)
            raise
        array = numpy.frombuffer(memory, numpy.uint8)
        weakref.finalize(array, self._keep, lock, inode, memory).atexit = False
        return array

    def trim(self, but: int | None = None) -> mmap.mmap | None:
        """Drops the old mappings, and hands out that of the segment with this inode."""
        found = None
        cutoff = time.monotonic() - _KEPT_SECONDS
        room = _MOST_BYTES
        for kept in [self._kept.pop() for _ in range(len(self._kept))]:
            if kept.inode == but:
                found = kept.memory
            elif kept.since > cutoff and room > 0:
                room -= len(kept.memory)
                self._kept.appendleft(kept)
        return found

    def _keep(self, lock: int, inode: int, memory: mmap.mmap) -> None:
        self._kept.append(_KeptMap(inode, memory, time.monotonic()))
        os.close(lock)


def _has_own_pages(memory: mmap.mmap) -> bool:
    """Also true if the kernel doesn't tell."""
    import numpy

    first = start_of_buffer(memory) // mmap.PAGESIZE
    count = -(-len(memory) // mmap.PAGESIZE)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            entries = numpy.frombuffer(os.pread(file.fileno(), 8 * count, 8 * first), numpy.uint64)
    except OSError:
        return True
    # The stamp in the last page has been read, so a kernel that tells the truth has it mapped.
    if len(entries) < count or not entries[-1] & _IS_MAPPED:
        return True
    return bool(((entries & _IS_MAPPED != 0) & (entries & _IS_SHARED == 0)).any())
