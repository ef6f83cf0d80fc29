"""Copies straight from another process's memory, with Linux's `process_vm_readv`."""

import array
import asyncio
import contextlib
import ctypes
import errno
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from raymesh._event_loop import on_loop, wake
from raymesh._libc import last_error, libc
from raymesh._memory.threads import copying_threads
from raymesh._memory.write_guard import WriteGuard

_STEP = 32 * 1024 * 1024
"""For one system call, which is as long as a stopped read goes on. Each step costs about 30 µs."""
_LAST_STEPS = 768 * 1024
_THREADS_FROM = 2 * 1024 * 1024
_MOST_SPANS = 1024
_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")

_Vector = ctypes.c_size_t * 2

Spans = Iterable[tuple[int, int, int]]
"""Each has an address in the other process, one in this, and a size."""


class RemoteReader:
    """Its threads start with the first large read, and last as long as it does."""

    def __init__(self) -> None:
        self._threads = copying_threads()
        # An executor's futures would add a tenth to a read of 64 MiB.
        self._jobs: queue.SimpleQueue[_SharedRead | None] | None = None

    async def read(self, pid: int, spans: Spans, nbytes: int, guard: WriteGuard) -> None:
        """The caller holds this process's memory. However it ends, nothing is written afterwards.

        Raises `OSError` if the kernel refuses.
        """
        read = _SharedRead(pid, _steps(spans, nbytes, self._threads), guard)
        if nbytes < _THREADS_FROM:
            read.work()
        else:
            jobs = self._jobs or self._start_threads()
            for _ in range(self._threads):
                jobs.put(read)
        try:
            await read.ended
        except BaseException:
            read.stop()
            raise
        if read.failure is not None:
            raise read.failure

    def _start_threads(self) -> "queue.SimpleQueue[_SharedRead | None]":
        jobs = self._jobs = queue.SimpleQueue()
        for _ in range(self._threads):
            threading.Thread(target=_work, args=[jobs], name="raymesh-read", daemon=True).start()
            weakref.finalize(self, jobs.put, None)
        return jobs


def _work(jobs: "queue.SimpleQueue[_SharedRead | None]") -> None:
    while read := jobs.get():
        read.work()
        del read


def peek(pid: int, start: int, size: int) -> bytes | None:
    """A few bytes of another process, or `None` if the kernel refuses."""
    target = ctypes.create_string_buffer(size)
    ours, theirs = _Vector(ctypes.addressof(target), size), _Vector(start, size)
    one = ctypes.c_ulong(1)
    count = libc.process_vm_readv(pid, ours, one, theirs, one, ctypes.c_ulong(0))
    return target.raw if count == size else None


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
        self._workers = 0
        self._on_idle: Callable[[], object] = lambda: on_loop(self._loop, wake, self.ended)
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self.failure: BaseException | None = None

    def work(self) -> None:
        with self._lock:
            self._workers += 1
            step = next(self._steps, None)
        while step is not None:
            try:
                self._copy(step)
            except BaseException as error:
                self.failure = self.failure or error
            with self._lock:
                step = None if self.failure else next(self._steps, None)
        with self._lock:
            self._workers -= 1
            if self._workers:
                return
            self._steps = iter(())
            on_idle = self._on_idle
        on_idle()

    def stop(self) -> None:
        """Waits for the steps under way."""
        idle = threading.Event()
        with self._lock:
            self._steps = iter(())
            self._on_idle = idle.set
            is_busy = self._workers > 0
        if is_busy:
            idle.wait()

    def _copy(self, step: _ReadStep) -> None:
        vectors = [array.array("L", each) for each in (step.targets, step.sources)]
        ours, theirs = (ctypes.c_void_p(each.buffer_info()[0]) for each in vectors)
        count, flags = ctypes.c_ulong(len(step.sources) // 2), ctypes.c_ulong(0)
        with self._guard.writing():
            read = libc.process_vm_readv(self._pid, ours, count, theirs, count, flags)
        if read != step.nbytes:
            raise last_error() if read < 0 else OSError(errno.EFAULT, os.strerror(errno.EFAULT))


def _steps(spans: Spans, left: int, threads: int) -> Iterator[_ReadStep]:
    """Each thread gets most of its share at once. The rest lets the threads finish together."""
    sources: list[int] = []
    targets: list[int] = []
    limit = room = 0
    sizes: list[int] = []
    for source, target, size in spans:
        while size:
            if not sources:
                sizes = sizes or [_step_size(left // threads)] * threads
                limit = room = min(sizes.pop(), left)
            count = min(size, room)
            sources += source, count
            targets += target, count
            source, target, size, room = source + count, target + count, size - count, room - count
            if not room or len(sources) == 2 * _MOST_SPANS:
                yield _ReadStep(sources, targets, limit - room)
                sources, targets, left = [], [], left - (limit - room)


def _step_size(share: int) -> int:
    return min(share * 4 // 5, _STEP) if share > _LAST_STEPS else _LAST_STEPS
