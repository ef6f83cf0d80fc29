"""Copies straight from another process's memory, with Linux's `process_vm_readv`."""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import errno
import os
from collections import deque
from collections.abc import Sequence
from typing import Any

from raymesh._event_loop import on_loop, wake
from raymesh._libc import last_error, libc
from raymesh.transport._memory.threads import copying_threads
from raymesh.transport._memory.write_guard import WriteGuard

Numbers = Sequence[int]

_STEP = 4 * 1024 * 1024
"""For one system call, which is as long as a stopped read goes on."""
_LAST_STEPS = 512 * 1024
_THREADS_FROM = 2 * 1024 * 1024
_MOST_SPANS = 1024
_SPAN = 2 * ctypes.sizeof(ctypes.c_size_t)


class RemoteReader:
    """Its threads start with the first large read, and end with it."""

    def __init__(self) -> None:
        self._threads = copying_threads()
        self._pool = concurrent.futures.ThreadPoolExecutor(self._threads, "raymesh-read")

    async def read(
        self, pid: int, sources: Numbers, targets: Numbers, sizes: Numbers, guard: WriteGuard
    ) -> None:
        """The caller holds the targets' memory. However this ends, nothing is written afterwards.

        Raises `OSError` if the kernel refuses.
        """
        import numpy

        arrays = (numpy.asarray(each, numpy.int64) for each in (sources, targets, sizes))
        read = _Read(pid, self._threads, guard, *arrays)
        if read.nbytes < _THREADS_FROM:
            return read.work()
        loop = asyncio.get_running_loop()
        ended: asyncio.Future[None] = loop.create_future()
        workers = [self._pool.submit(read.work) for _ in range(self._threads)]

        def on_end(_: object) -> None:
            if all(worker.done() for worker in workers):
                on_loop(loop, wake, ended)

        for worker in workers:
            worker.add_done_callback(on_end)
        try:
            await ended
        except BaseException:
            read.steps.clear()
            concurrent.futures.wait([worker for worker in workers if not worker.cancel()])
            raise
        for worker in workers:
            worker.result()


class _Read:
    """Cut into steps, which threads take in turn, so that a slow one holds nobody up."""

    def __init__(
        self, pid: int, threads: int, guard: WriteGuard, sources: Any, targets: Any, sizes: Any
    ) -> None:
        import numpy

        self._pid, self._guard = pid, guard
        ends = sizes.cumsum()
        starts = ends - sizes
        self.nbytes = int(ends[-1])
        firsts = numpy.union1d(_step_starts(self.nbytes, threads), starts[::_MOST_SPANS])
        cuts = numpy.union1d(starts, firsts)
        buffers = ends.searchsorted(cuts, "right")
        self._spans = numpy.empty((2, len(cuts), 2), numpy.uintp)
        self._spans[0, :, 0] = (targets - starts)[buffers] + cuts
        self._spans[1, :, 0] = (sources - starts)[buffers] + cuts
        self._spans[:, :-1, 1] = cuts[1:] - cuts[:-1]
        self._spans[:, -1, 1] = self.nbytes - cuts[-1]
        spans = [*cuts.searchsorted(firsts).tolist(), len(cuts)]
        offsets = [*firsts.tolist(), self.nbytes]
        self.steps = deque(zip(spans, spans[1:], offsets, offsets[1:], strict=False))

    def work(self) -> None:
        ours, theirs = self._spans[0].ctypes.data, self._spans[1].ctypes.data
        with contextlib.suppress(IndexError):  # No step is left.
            while True:
                first, last, start, end = self.steps.popleft()
                count = ctypes.c_ulong(last - first)
                target, source = (ctypes.c_void_p(at + first * _SPAN) for at in (ours, theirs))
                with self._guard.writing():
                    read = libc.process_vm_readv(
                        self._pid, target, count, source, count, ctypes.c_ulong(0)
                    )
                if read != end - start:
                    self.steps.clear()
                    short = OSError(errno.EFAULT, os.strerror(errno.EFAULT))
                    raise last_error() if read < 0 else short


def _step_starts(nbytes: int, threads: int) -> list[int]:
    """Steps shrink towards the end, so that the threads finish together."""
    starts, start = [], 0
    while start < nbytes:
        starts.append(start)
        share = (nbytes - start) // (2 * threads) if nbytes >= _THREADS_FROM else nbytes
        start += min(max(share, _LAST_STEPS), _STEP)
    return starts
