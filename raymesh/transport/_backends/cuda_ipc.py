"""The `cuda_ipc` back end: the receiver maps the sender's GPU memory, and copies from it.

Mapping takes longer than copying, so a mapping is kept while transfers use it. It is given up soon
after, because the sender's memory isn't really freed until then.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from raymesh.transport._interface import (
    Ability,
    Channel,
    Host,
    QueueingChannel,
    SharingAbility,
    SpanChannel,
    Transport,
)
from raymesh.transport._memory.addresses import start_of_leaf
from raymesh.transport._memory.buffers import Window
from raymesh.transport._memory.cuda_driver import CudaDriver, GpuAllocation, has_driver
from raymesh.transport._memory.devices import copying, empty_bytes, own_device, wait_for_events
from raymesh.transport._memory.shared import memory_domain
from raymesh.transport._memory.write_guard import WriteGuard
from raymesh.transport._net.wire import Wire

T = TypeVar("T")

SWEEP_SECONDS = 0.25
_UNMAPPED = -1
_BUFFER = 64 * 1024 * 1024
_FIRST_BATCH, _LARGEST_BATCH = 8, 1024
"""The receiver starts on the first few buffers while the sender looks up the rest."""

_Read = tuple[int, int, int, int, int]
"""A buffer's index and an offset in it, an allocation's id and an offset in that, and a size."""


class CudaIpc(Transport):
    name = "cuda_ipc"
    devices = frozenset({"cuda"})

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.driver = CudaDriver()
        self.id = secrets.token_hex(16)
        self._thread = ThreadPoolExecutor(1, "raymesh-cuda-ipc")

    @classmethod
    def probe(cls, host: Host) -> Ability:
        if host.device_type not in cls.devices:
            return Ability(problem="there is no CUDA device")
        if (domain := memory_domain()) is None or not has_driver():
            return Ability(problem="it needs Linux and NVIDIA's driver")
        return SharingAbility(speed=100, domain=domain, note="one copy, from GPU memory")

    async def connect(self, wire: Wire, *, device: str, sending: bool) -> Channel:
        await wire.send(self.id)
        channel = _IpcChannel(self, wire, is_to_itself=await wire.recv() == self.id)
        try:
            await channel.prove(device, sending)
        except BaseException:
            channel.close()
            raise
        return channel

    def in_thread(self, job: Callable[[], T]) -> "asyncio.Future[T]":
        """In order. Mapping and freeing can wait for every kernel on the GPU."""

        def run() -> T:
            with self.driver.current():
                return job()

        return asyncio.wrap_future(self._thread.submit(run))


class _IpcChannel(SpanChannel, QueueingChannel):
    """The sender lists reads, in batches. The receiver answers those that ask, once it is done."""

    def __init__(self, backend: CudaIpc, wire: Wire, *, is_to_itself: bool) -> None:
        self._is_to_itself = is_to_itself
        """A process can't map its own memory, so it reads at the addresses themselves."""
        self._driver, self._in_thread, self._wire = backend.driver, backend.in_thread, wire
        self._buffer: int | None = None
        """At the sending end: memory that can't be shared passes through this."""
        self._mapped: dict[int, int] = {}
        self._used: set[int] = set()
        self._is_reading = False
        self._timer: asyncio.TimerHandle | None = None

    async def prove(self, device: str, sending: bool) -> None:
        """Between GPUs that a bus wrongly takes for peers, a copy succeeds and moves nothing."""
        expected = secrets.token_bytes(16) if sending else await self._wire.recv()

        def sample() -> Any:
            flat, _ = empty_bytes(len(expected), own_device(device))
            with copying(flat):
                return flat.copy_(flat.new_tensor(list(expected))) if sending else flat.zero_()

        flat = await self._in_thread(sample)
        spans = Window([(start_of_leaf(flat), len(expected))], flat)
        if sending:
            await self._wire.send(expected)
            await self.send(spans)
        else:
            await self.recv(spans)
            with copying(flat):
                if bytes(flat.tolist()) != expected:
                    raise ConnectionError("a copy from the sender's GPU gave other bytes")

    async def send(self, buffers: Sequence[tuple[int, int]]) -> None:
        unshared: list[int] = []
        start, count = 0, _FIRST_BATCH
        while start < len(buffers):
            reads: list[_Read] = []
            handles: dict[int, bytes] = {}
            with self._driver.current():
                for index, size, offset, allocation in self._look_up(buffers, start, count):
                    if self._is_to_itself:
                        reads.append((index, 0, _UNMAPPED, allocation.start + offset, size))
                    elif allocation.handle is None:
                        unshared.append(index)
                    else:
                        handles[allocation.id] = allocation.handle
                        reads.append((index, 0, allocation.id, offset, size))
            start, count = start + count, min(2 * count, _LARGEST_BATCH)
            if reads:
                await self._ask(reads, handles, wait=start >= len(buffers) and not unshared)
        if unshared:
            await self._send_through_buffer(buffers, unshared)

    def _look_up(
        self, buffers: Sequence[tuple[int, int]], start: int, count: int
    ) -> Iterator[tuple[int, int, int, GpuAllocation]]:
        found = GpuAllocation(0, 0, 0, None)
        for index, (address, size) in enumerate(buffers[start : start + count], start):
            if not 0 <= address - found.start < found.size:
                found = self._driver.allocation_at(address)
            yield index, size, address - found.start, found

    async def _send_through_buffer(
        self, buffers: Sequence[tuple[int, int]], indices: list[int]
    ) -> None:
        def allocate() -> int:
            self._buffer = self._driver.allocate(_BUFFER)
            return self._buffer

        start = self._buffer or await self._in_thread(allocate)
        for batch in _packed([(index, buffers[index][1]) for index in indices]):
            with self._driver.current():
                ours = self._driver.allocation_at(start)
                for index, skipped, offset, size in batch:
                    self._driver.copy(start + offset, buffers[index][0] + skipped, size)
            copied = self._driver.stream.record_event()
            try:
                await wait_for_events([copied])
            finally:
                copied.synchronize()  # A cancelled send's tensor may be freed next.
            assert ours.handle is not None
            reads = [(index, skipped, ours.id, *where) for index, skipped, *where in batch]
            await self._ask(reads, {ours.id: ours.handle}, wait=True)

    async def _ask(self, reads: Sequence[Any], handles: dict[int, bytes], *, wait: bool) -> None:
        await self._wire.send((reads, handles, wait))
        if wait:
            await self._wire.recv()

    async def recv(self, buffers: Sequence[tuple[int, int]]) -> None:
        guard = getattr(buffers, "guard", None) or WriteGuard()
        missing = sum(size for _, size in buffers)
        self._is_reading = True
        try:
            while missing:
                reads, handles, wait = await self._wire.recv()
                await self._map(handles)
                missing -= self._copy(reads, buffers, guard)
                if wait:
                    await wait_for_events(guard.events)
                    await self._wire.send(None)
        finally:
            for event in guard.events:  # Or a copy could land in memory that has another use.
                event.synchronize()
            self._is_reading = False
            if self._timer is None:
                self._timer = asyncio.get_running_loop().call_later(SWEEP_SECONDS, self._sweep)

    async def _map(self, handles: dict[int, bytes]) -> None:
        def map_new() -> None:
            for number in new:
                self._mapped[number] = self._driver.map(handles[number])

        self._used.update(handles)
        if new := [number for number in handles if number not in self._mapped]:
            self.is_queued = True
            await self._in_thread(map_new)
            self.is_queued = False

    def _copy(
        self, reads: list[_Read], buffers: Sequence[tuple[int, int]], guard: WriteGuard
    ) -> int:
        copy, mapped = self._driver.copy, {_UNMAPPED: 0} if self._is_to_itself else self._mapped
        with guard.writing(), self._driver.current():
            try:
                for index, skipped, number, offset, size in reads:
                    copy(buffers[index][0] + skipped, mapped[number] + offset, size)
            finally:
                guard.events = [self._driver.stream.record_event()]
        return sum(read[-1] for read in reads)

    def _sweep(self) -> None:
        """Gives up what no transfer has used since the last time."""
        self._timer = None
        unused = [self._mapped.pop(each) for each in list(self._mapped) if each not in self._used]
        if unused:
            self._in_thread(lambda: self._release(self._driver.unmap, unused))
        if not self._is_reading:
            self._used.clear()
        if self._mapped:
            self._timer = asyncio.get_running_loop().call_later(SWEEP_SECONDS, self._sweep)

    def close(self) -> None:
        def release() -> None:
            self._release(self._driver.unmap, list(self._mapped.values()))
            self._release(self._driver.free, [self._buffer] if self._buffer else [])
            self._mapped, self._buffer = {}, None

        if self._timer is not None:
            self._timer.cancel()
        self._in_thread(release)

    @staticmethod
    def _release(release: Callable[[int], None], starts: list[int]) -> None:
        for start in starts:
            with contextlib.suppress(OSError):  # After a fault on the GPU, every call fails.
                release(start)


def _packed(sizes: list[tuple[int, int]]) -> Iterator[list[tuple[int, int, int, int]]]:
    """Fillings of the buffer. A part is an index, the bytes before it, its offset and its size."""
    batch: list[tuple[int, int, int, int]] = []
    offset = 0
    for index, total in sizes:
        skipped = 0
        while skipped < total:
            if offset >= _BUFFER or len(batch) == _LARGEST_BATCH:
                yield batch
                batch, offset = [], 0
            size = min(total - skipped, _BUFFER - offset)
            batch.append((index, skipped, offset, size))
            skipped, offset = skipped + size, offset + size + -size % 256
    yield batch
