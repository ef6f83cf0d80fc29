"""The memory of a snapshot, which readers on its host map and its holder uses again.

A reader holds a shared `flock` for as long as it needs the bytes. The kernel drops that with the
last mapping or process, so a holder knows without any message when it may write again. A stamp
behind the data names the snapshot, for a reader that comes too late.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import secrets
from collections.abc import Callable
from typing import Any

from raymesh._libc import libc
from raymesh._memory.addresses import start_of_buffer
from raymesh._memory.buffers import POOLED_FROM
from raymesh._memory.protection import POPULATE_WRITE
from raymesh._memory.shared import has_spare_descriptors, reserve

_STAMP = 16
_POPULATE_READ = 22
_ALLOCATION_STEP = 512 * 1024


def new_stamp() -> str:
    return secrets.token_hex(_STAMP // 2)


class Segment:
    """Shared if it is large, descriptors are to spare, and the kernel grants it."""

    descriptor: int | None = None

    def __init__(self, size: int, *, is_shared: bool = True) -> None:
        self.id = secrets.token_hex(8)
        self.size = size
        self.memory: Any
        if is_shared and size >= POOLED_FROM and has_spare_descriptors():
            with contextlib.suppress(OSError, AttributeError):
                self.descriptor, self.memory = _shared_memory(size)
        if self.descriptor is None:
            self.memory = private_memory(size + _STAMP)
        self.start = start_of_buffer(self.memory)
        self._allocated = size if self.descriptor is None else 0

    @property
    def is_allocated(self) -> bool:
        return self._allocated >= self.size

    def allocation_steps(self, end: int) -> list[Callable[[], None]]:
        """What must have run, in any order, before the first `end` bytes are written.

        New pages can take longer than the network, so a copy gets them as its bytes arrive.
        """
        starts = range(self._allocated, min(end, self.size), _ALLOCATION_STEP)
        self._allocated += len(starts) * _ALLOCATION_STEP
        return [functools.partial(self._allocate, start) for start in starts]

    def _allocate(self, start: int) -> None:
        assert self.descriptor is not None
        size = min(_ALLOCATION_STEP, self.size - start)
        try:
            os.posix_fallocate(self.descriptor, start, size)
        except OSError as error:
            self._allocated = 0
            raise MemoryError(f"no room for a snapshot of {self.size} bytes: {error}") from error
        # Quicker than a fault for each page, which is what kernels before 5.14 are left with.
        libc.madvise(ctypes.c_void_p(self.start + start), ctypes.c_size_t(size), POPULATE_WRITE)

    def stamp(self, name: str) -> bool:
        """Begin a new snapshot here, unless a reader still needs the old one."""
        import fcntl  # Windows lacks it, and can still import raymesh.

        if self.descriptor is not None:
            if not _try_lock(self.descriptor, fcntl.LOCK_EX):
                return False
            self.memory[-_STAMP:] = name.encode()
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        return True

    def free(self) -> None:
        """Give its pages back now if no reader needs them, whoever may still refer to it."""
        if self.descriptor is not None and self.stamp(new_stamp()):
            pages = ctypes.c_size_t(self.size - self.size % mmap.PAGESIZE)
            libc.madvise(ctypes.c_void_p(self.start), pages, mmap.MADV_REMOVE)

    def __del__(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)


class BorrowedSegment(Segment):
    """Memory that was opened for reading, served as this process's own until it is given back."""

    def __init__(self, memory: Any, start: int, size: int, give_back: Callable[[], object]) -> None:
        self.id = secrets.token_hex(8)
        self.memory = memory
        self.start = start
        self.size = self._allocated = size
        self.descriptor = getattr(memory, "descriptor", None)
        self._give_back = give_back

    def stamp(self, name: str) -> bool:
        return False

    def free(self) -> None:
        self._give_back()

    def __del__(self) -> None:
        """The descriptor is the mapping's."""


class MappedSegment:
    """Another process's segment. It is mapped once for all the snapshots that it will hold."""

    descriptor: int | None = None

    def __init__(self, shared: int) -> None:
        self.descriptor = _reopen(shared)
        self.memory = mmap.mmap(self.descriptor, 0, prot=mmap.PROT_READ)
        self.start = start_of_buffer(self.memory)
        self._locks = 0
        self._ready: set[tuple[int, int]] = set()

    def is_ready(self, start: int, stop: int) -> bool:
        return (start, stop) in self._ready

    def make_ready(self, start: int, stop: int) -> None:
        """Maps these bytes' pages now. A first copy that has to do so takes about twice as long."""
        first = start - start % mmap.PAGESIZE
        libc.madvise(
            ctypes.c_void_p(self.start + first), ctypes.c_size_t(stop - first), _POPULATE_READ
        )
        self._ready.add((start, stop))

    def lock(self, name: str) -> bool:
        """Whether it holds that snapshot, which then stays until `unlock`."""
        import fcntl

        assert self.descriptor is not None
        if not _try_lock(self.descriptor, fcntl.LOCK_SH):
            return False
        self._locks += 1
        if self.memory[-_STAMP:] == name.encode():
            return True
        self.unlock()
        return False

    def unlock(self) -> None:
        import fcntl

        self._locks -= 1
        if not self._locks and self.descriptor is not None:
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)

    def __del__(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)


def map_copy_on_write(descriptor: int) -> mmap.mmap:
    """Of a segment that can't be reused just now. It then isn't until this mapping is gone."""
    import fcntl

    own = _reopen(descriptor)
    try:
        fcntl.flock(own, fcntl.LOCK_SH)
        return mmap.mmap(own, 0, mmap.MAP_PRIVATE)
    finally:
        os.close(own)


def private_memory(size: int) -> Any:
    """Where it is large, only the pages that are written take any room."""
    if size < POOLED_FROM:
        return bytearray(size)
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def _shared_memory(size: int) -> tuple[int, mmap.mmap]:
    """A descriptor and its mapping, in which only the stamp behind `size` bytes is allocated."""
    descriptor = reserve(size + _STAMP, allocate=False)
    try:
        os.posix_fallocate(descriptor, size, _STAMP)
        return descriptor, mmap.mmap(descriptor, 0)
    except OSError:
        os.close(descriptor)
        raise


def _reopen(descriptor: int) -> int:
    """A duplicate would share its locks with the original."""
    return os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)


def _try_lock(descriptor: int, kind: int) -> bool:
    import fcntl

    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
