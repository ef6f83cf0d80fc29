"""The `shm` back end: a ring of shared memory that both ends copy through at the same time.

The memory is a `memfd`. It has no name, so it ends with its last process, and the size of
`/dev/shm` doesn't limit it. Its descriptor crosses a Unix socket whose path is in `/dev/shm` for
the moment of connecting; reaching that socket is the proof that the ends share a host.
"""

import asyncio
import contextlib
import mmap
import os
import secrets
import socket
import time
from collections.abc import Sequence

from raymesh._libc import libc
from raymesh.transport._interface import (
    Ability,
    Channel,
    Host,
    SharingAbility,
    SharingChannel,
    Transport,
)
from raymesh.transport._memory.buffers import batches, gather, scatter
from raymesh.transport._memory.copier import Copier
from raymesh.transport._memory.shared import SHM_DIRECTORY, memory_domain, reserve
from raymesh.transport._net.stream import Stream
from raymesh.transport._net.wire import Wire

_PREFIX = "raymesh-"
_SLOT = 512 * 1024
_SLOTS = 8
_SIGNAL = [b"\x01"]


def sweep_socket_paths(older_than: float = 60.0) -> None:
    """Remove the empty socket paths of pairs that were both killed while connecting."""
    for path in SHM_DIRECTORY.glob(f"{_PREFIX}*.sock"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > older_than:
                path.unlink()


class Shm(Transport):
    name = "shm"

    @classmethod
    def probe(cls, host: Host) -> Ability:
        domain = memory_domain()
        if domain is None or not hasattr(libc, "memfd_create"):
            return Ability(problem="shared memory needs Linux and /dev/shm")
        return SharingAbility(speed=100, domain=domain, note="both ends share memory")

    async def connect(self, wire: Wire, *, device: str, sending: bool) -> Channel:
        channel = ShmChannel(await (_dial(wire) if sending else _accept(wire)))
        try:
            if sending:
                descriptor = reserve(_SLOT * _SLOTS)
                try:
                    channel.use_ring(mmap.mmap(descriptor, 0))
                    channel.share(descriptor)
                finally:
                    os.close(descriptor)
            else:
                channel.use_ring(await channel.map_shared())
        except BaseException:
            channel.close()
            raise
        return channel


class ShmChannel(SharingChannel):
    """One byte on the socket says that a slot is full, and one in reply that it is free."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._slots: list[memoryview] = []
        self._copier = Copier()
        self._turn = 0
        self._free = _SLOTS
        self._full = 0

    def use_ring(self, memory: mmap.mmap) -> None:
        ring = memoryview(memory)
        self._slots = [ring[start : start + _SLOT] for start in range(0, len(ring), _SLOT)]

    async def send(self, buffers: Sequence[memoryview]) -> None:
        for batch in batches(buffers, _SLOT):
            if not self._free:
                self._free = len(await self._stream.read_some(_SLOTS))
            gather(batch, self._next_slot())
            self._free -= 1
            await self._stream.write(_SIGNAL)

    async def recv(self, buffers: Sequence[memoryview]) -> None:
        for batch in batches(buffers, _SLOT):
            if not self._full:
                self._full = len(await self._stream.read_some(_SLOTS))
            if len(batch) == 1:
                self._copier.copy(batch[0], self._next_slot()[: len(batch[0])])
            else:
                scatter(self._next_slot(), batch)
            self._full -= 1
            await self._stream.write(_SIGNAL)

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

    def _next_slot(self) -> memoryview:
        self._turn += 1
        return self._slots[self._turn % _SLOTS]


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
