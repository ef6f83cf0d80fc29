"""The `shm` back end: the receiver reads the sender's memory, or both copy through a shared ring.

Reading takes one copy, and the right to trace the sender, which each pair tries out. The ring is
for few bytes, and for whatever the kernel refuses.

The ring is a `memfd`. It has no name, so it ends with its last process, and the size of
`/dev/shm` doesn't limit it. Its descriptor crosses a Unix socket whose path is in `/dev/shm` for
the moment of connecting; reaching that socket is the proof that the ends share a host.
"""

import array
import asyncio
import contextlib
import errno
import mmap
import os
import secrets
import socket
import struct
import time
from collections.abc import Sequence

from raymesh._libc import libc
from raymesh._memory.addresses import starts_of_buffers
from raymesh._memory.buffers import batches, gather, scatter
from raymesh._memory.copier import Copier
from raymesh._memory.remote import RemoteReader, peek, why_refused
from raymesh._memory.shared import SHM_DIRECTORY, memory_domain, reserve
from raymesh._memory.write_guard import WriteGuard
from raymesh.transport._interface import (
    Ability,
    Channel,
    Host,
    QueueingChannel,
    SharingAbility,
    SharingChannel,
    WireTransport,
)
from raymesh.transport._net.stream import Stream
from raymesh.transport._net.wire import Wire

_PREFIX = "raymesh-"
_SLOT = 512 * 1024
_SLOTS = 8
_SLOTS_IN_A_TURN = 16
_SIGNAL = [b"\x01"]
# Below these, waking threads and looking up pages cost more than a second copy in the cache.
_READ_FROM = 8 * 1024 * 1024
_READ_MEAN = 32 * 1024
_READ, _NOT_THESE, _NEVER = b"r", b"t", b"n"
_CREDENTIALS = struct.Struct("iII")


def sweep_socket_paths(older_than: float = 60.0) -> None:
    """Remove the empty socket paths of pairs that were both killed while connecting."""
    for path in SHM_DIRECTORY.glob(f"{_PREFIX}*.sock"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > older_than:
                path.unlink()


class Shm(WireTransport):
    name = "shm"

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._reader = RemoteReader()

    @classmethod
    def probe(cls, host: Host) -> Ability:
        domain = memory_domain()
        if domain is None or not hasattr(libc, "memfd_create"):
            return Ability(problem="shared memory needs Linux and /dev/shm")
        return SharingAbility(speed=100, domain=domain, note="both ends share memory")

    async def connect(self, wire: Wire, *, device: str, sending: bool) -> Channel:
        channel = ShmChannel(await (_dial(wire) if sending else _accept(wire)), self._reader)
        try:
            await channel.grow_ring(1, sending)
            await channel.try_reading(sending)
        except BaseException:
            channel.close()
            raise
        return channel


class ShmChannel(SharingChannel, QueueingChannel):
    """On the socket, one byte says that a slot is full, and one in reply that it is free.

    For a read, the sender writes its buffers' addresses, and the receiver one byte for the outcome.
    It trusts the bytes only once the sender has answered that it held still until then.
    """

    def __init__(self, stream: Stream, reader: RemoteReader) -> None:
        self._stream = stream
        self._reader = reader
        self._slots: list[memoryview] = []
        self._copier = Copier()
        self._turn = 0
        self._free = 0
        self._readable = True
        # The kernel gives the number that the other end has here, or 0 if it is out of sight.
        option = socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        self._pid: int = _CREDENTIALS.unpack(stream.connection.getsockopt(*option))[0]

    async def grow_ring(self, nbytes: int, sending: bool) -> None:
        """A ring is only as large as its largest call, since each pair of members has one."""
        size = min(max(1 << (nbytes - 1).bit_length(), mmap.PAGESIZE), _SLOT * _SLOTS)
        if size <= sum(map(len, self._slots)):
            return
        if sending:
            await self._stream.read(len(self._slots) - self._free)
            descriptor = reserve(size)
            try:
                ring = memoryview(mmap.mmap(descriptor, 0))
                self.share(descriptor)
            finally:
                os.close(descriptor)
        else:
            ring = memoryview(await self.map_shared())
        self._slots = [ring[start : start + _SLOT] for start in range(0, size, _SLOT)]
        self._free = len(self._slots)

    async def try_reading(self, sending: bool) -> None:
        sample = [memoryview(bytearray(1))]
        self.note = "one copy: the receiver reads the sender's memory"
        await (self._lend(sample) if sending else self._read(sample, WriteGuard(), trial=True))

    async def send(self, buffers: Sequence[memoryview]) -> None:
        nbytes = sum(map(len, buffers))
        if self.is_worth_reading(buffers, nbytes) and await self._lend(buffers):
            return
        await self.grow_ring(nbytes, sending=True)
        for batch in batches(buffers, _SLOT):
            if not self._free:
                self._free = len(await self._stream.read_some(_SLOTS))
            gather(batch, await self._next_slot())
            self._free -= 1
            await self._stream.write(_SIGNAL)

    async def recv(self, buffers: Sequence[memoryview]) -> None:
        guard = getattr(buffers, "guard", None) or WriteGuard()
        nbytes = sum(map(len, buffers))
        if self.is_worth_reading(buffers, nbytes) and await self._read(buffers, guard):
            return
        await self.grow_ring(nbytes, sending=False)
        for batch in batches(buffers, _SLOT):
            await self._stream.read_some(1)
            slot = await self._next_slot()
            with guard.writing():
                if len(batch) == 1:
                    self._copier.copy(batch[0], slot[: len(batch[0])])
                else:
                    scatter(slot, batch)
            await self._stream.write(_SIGNAL)

    def is_worth_reading(self, buffers: Sequence[memoryview], nbytes: int) -> bool:
        return self._readable and nbytes >= max(_READ_FROM, _READ_MEAN * len(buffers))

    async def _lend(self, buffers: Sequence[memoryview]) -> bool:
        await self._stream.write([array.array("Q", starts_of_buffers(buffers)).tobytes()])
        # The answers for the slots that were still full come first.
        answers = await self._stream.read(len(self._slots) - self._free + 1)
        self._free, outcome = len(self._slots), answers[-1:]
        self._readable = outcome != _NEVER
        await self._stream.write(_SIGNAL)
        return outcome == _READ

    def peek(self, start: int, size: int) -> bytes | None:
        return peek(self._pid, start, size)

    async def read_from(
        self, starts: Sequence[int], buffers: Sequence[memoryview], guard: WriteGuard
    ) -> bool:
        return await self._copy(starts, buffers, guard) is None

    async def _read(
        self, buffers: Sequence[memoryview], guard: WriteGuard, *, trial: bool = False
    ) -> bool:
        starts = memoryview(await self._stream.read(8 * len(buffers))).cast("Q")
        outcome = _READ
        if error := await self._copy(starts, buffers, guard):
            # The kernel can't reach some kinds of memory, such as what a driver has mapped.
            outcome = _NOT_THESE if error.errno == errno.EFAULT and not trial else _NEVER
            if outcome == _NEVER:
                self._readable = False
                self.note = f"two copies, through a ring: {why_refused(self._pid, error)}"
        await self._stream.write([outcome])
        await self._stream.read(1)
        return outcome == _READ

    async def _copy(
        self, starts: Sequence[int], buffers: Sequence[memoryview], guard: WriteGuard
    ) -> OSError | None:
        sizes = list(map(len, buffers))
        spans = zip(starts, starts_of_buffers(buffers), sizes, strict=True)
        self.is_queued = True  # All pairs share the threads.
        try:
            await self._reader.read(self._pid, spans, sum(sizes), guard)
        except OSError as error:
            return error
        finally:
            self.is_queued = False
        return None

    def share(self, descriptor: int) -> None:
        socket.send_fds(self._stream.connection, _SIGNAL, [descriptor])

    async def receive_shared(self) -> int:
        while True:
            try:
                _, descriptors, _, _ = socket.recv_fds(self._stream.connection, 1, 1)
                break
            except BlockingIOError:
                await self._stream.readable()
        if not descriptors:
            raise ConnectionResetError("the other end shared no memory")
        return descriptors[0]

    def close(self) -> None:
        self._stream.close()
        self._slots = []

    async def _next_slot(self) -> memoryview:
        self._turn += 1
        if not self._turn % _SLOTS_IN_A_TURN:  # An end that never has to wait must still yield.
            await asyncio.sleep(0)
        return self._slots[self._turn % len(self._slots)]


# Both ends know the path before it exists and both remove it, so one survivor is enough.


async def _accept(wire: Wire) -> Stream:
    path = SHM_DIRECTORY / f"{_PREFIX}{secrets.token_hex(12)}.sock"
    await wire.send(path.name)
    try:
        with socket.socket(socket.AF_UNIX) as listener:
            os.fchmod(listener.fileno(), 0o600)  # Linux gives the path the socket's mode.
            listener.bind(str(path))
            listener.listen(1)
            listener.setblocking(False)
            await wire.send(None)
            token = await wire.recv()
            stream = Stream(listener.accept()[0])
    finally:
        path.unlink(missing_ok=True)
    try:
        if await stream.read(len(token)) != token:
            raise PermissionError("another process connected to the shared-memory socket")
    except BaseException:
        stream.close()
        raise
    return stream


async def _dial(wire: Wire) -> Stream:
    path = SHM_DIRECTORY / await wire.recv()
    stream = Stream(socket.socket(socket.AF_UNIX))
    try:
        await wire.recv()
        await asyncio.get_running_loop().sock_connect(stream.connection, str(path))
        token = secrets.token_bytes(16)
        await stream.write([token])
        await wire.send(token)
    except BaseException:
        stream.close()
        raise
    finally:
        path.unlink(missing_ok=True)
    return stream
