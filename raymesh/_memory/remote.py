"""Copies straight from another process's memory, with Linux's `process_vm_readv`."""

import array
import asyncio
import concurrent.futures
import contextlib
import ctypes
import errno
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from raymesh._event_loop import on_loop, wake
from raymesh._libc import last_error, libc
from raymesh._memory.threads import copying_threads
from raymesh._memory.write_guard import WriteGuard

_STEP = 4 * 1024 * 1024
"""For one system call, which is as long as a stopped read goes on."""
_LAST_STEPS = 512 * 1024
_THREADS_FROM = 2 * 1024 * 1024
_MOST_SPANS = 1024
_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")

Spans = Iterable[tuple[int, int, int]]
"""Each has an address in the other process, one in this, and a size."""


class RemoteReader:
    """Its threads start with the first large read, and last as long as it does."""

    def __init__(self) -> None:
        self._threads = copying_threads()
        self._pool = concurrent.futures.ThreadPoolExecutor(self._threads, "raymesh-read")

    async def read(self, pid: int, spans: Spans, nbytes: int, guard: WriteGuard) -> None:
        """The caller holds this process's memory. However it ends, nothing is written afterwards.

        Raises `OSError` if the kernel refuses.
        """
        read = _SharedRead(pid, _steps(spans, nbytes, self._threads), guard)
        if nbytes < _THREADS_FROM:
            return read.work()
        loop = asyncio.get_running_loop()
        ended: asyncio.Future[None] = loop.create_future()
        workers: list[concurrent.futures.Future[None]] = []

        def on_end(_: object) -> None:
            if all(worker.done() for worker in workers):
                on_loop(loop, wake, ended)

        try:
            workers.extend(self._pool.submit(read.work) for _ in range(self._threads))
            for worker in workers:
                worker.add_done_callback(on_end)
            await ended
        except BaseException:
            read.stop()
            concurrent.futures.wait([worker for worker in workers if not worker.cancel()])
            raise
        for worker in workers:
            worker.result()


def why_refused(pid: int, error: OSError) -> str:
    """The kernel gives one error for several causes."""
    if not pid:
        return "the sender is in another pid namespace"
    nothing = [None, ctypes.c_ulong(0)] * 2
    if libc.process_vm_readv(os.getpid(), *nothing, ctypes.c_ulong(0)) < 0:
        return f"the kernel or a seccomp filter refuses process_vm_readv ({error.strerror})"
    if error.errno != errno.EPERM:
        return f"process_vm_readv failed ({error.strerror})"
    with contextlib.suppress(OSError):
        if (scope := _YAMA.read_text().strip()) != "0":
            return f"kernel.yama.ptrace_scope is {scope}"
    return "the sender isn't dumpable, or a security module forbids tracing it"


class _ReadStep(NamedTuple):
    sources: list[int]
    targets: list[int]
    """Both as the kernel takes them: an address, a size, the next address, and so on."""
    nbytes: int


class _SharedRead:
    """Threads take its steps in turn, so that a slow one holds nobody up."""

    def __init__(self, pid: int, steps: Iterator[_ReadStep], guard: WriteGuard) -> None:
        self._pid, self._steps, self._guard = pid, steps, guard
        self._lock = threading.Lock()

    def work(self) -> None:
        while step := self._next_step():
            vectors = [array.array("L", each) for each in (step.targets, step.sources)]
            ours, theirs = (ctypes.c_void_p(each.buffer_info()[0]) for each in vectors)
            count, flags = ctypes.c_ulong(len(step.sources) // 2), ctypes.c_ulong(0)
            with self._guard.writing():
                read = libc.process_vm_readv(self._pid, ours, count, theirs, count, flags)
            if read != step.nbytes:
                self.stop()
                raise last_error() if read < 0 else OSError(errno.EFAULT, os.strerror(errno.EFAULT))

    def stop(self) -> None:
        with self._lock:
            self._steps = iter(())

    def _next_step(self) -> _ReadStep | None:
        with self._lock:
            return next(self._steps, None)


def _steps(spans: Spans, left: int, threads: int) -> Iterator[_ReadStep]:
    """They shrink towards the end, so that the threads finish together."""
    sources: list[int] = []
    targets: list[int] = []
    limit = room = 0
    for source, target, size in spans:
        while size:
            if not sources:
                limit = room = min(max(left // (2 * threads), _LAST_STEPS), _STEP, left)
            count = min(size, room)
            sources += source, count
            targets += target, count
            source, target, size, room = source + count, target + count, size - count, room - count
            if not room or len(sources) == 2 * _MOST_SPANS:
                yield _ReadStep(sources, targets, limit - room)
                sources, targets, left = [], [], left - (limit - room)
