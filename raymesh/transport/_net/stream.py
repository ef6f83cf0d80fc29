"""A connected socket, driven by the event loop without copies."""

import asyncio
import contextlib
import pickle
import socket
import ssl
from collections.abc import Callable, Sequence
from typing import Any

from raymesh._event_loop import wake
from raymesh._fork import keep_from_children
from raymesh._memory.write_guard import WriteGuard
from raymesh.transport._net import tls
from raymesh.transport._net.frames import LENGTH, MAX_FRAME, check_length, frame

IOV_MAX = 1024
_WAKE_AT = 1024 * 1024
_SHORT_READ = 16 * 1024
_UNGUARDED = contextlib.nullcontext()


class Stream:
    """One task may read while another writes. A closed stream raises `ConnectionError`."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        keep_from_children(connection)
        self.connection = connection
        self._fd = connection.fileno()
        self._loop = asyncio.get_running_loop()
        self._reader: asyncio.Future[None] | None = None
        self._writer: asyncio.Future[None] | None = None
        self._watching = False
        self._wake_at = 1

    @property
    def is_encrypted(self) -> bool:
        return isinstance(self.connection, ssl.SSLSocket)

    async def encrypt(self, *, is_listener: bool) -> None:
        connection = self.connection = tls.wrap(self.connection, is_listener=is_listener)
        keep_from_children(connection)
        while True:
            try:
                return connection.do_handshake()
            except ssl.SSLWantReadError:
                await self.readable()
            except ssl.SSLWantWriteError:
                await self.writable()
            except ssl.SSLError as error:
                raise tls.broken(error) from None

    async def send(self, message: Any) -> None:
        """Send a picklable object of at most 4 MiB."""
        await self.write([frame(message)])

    async def recv(self, loads: Callable[[Any], Any] = pickle.loads, limit: int = MAX_FRAME) -> Any:
        """Receive the object of one `send`."""
        (length,) = LENGTH.unpack(await self.read(LENGTH.size))
        return loads(await self.read(check_length(length, limit)))

    async def write(self, buffers: Sequence[bytes | memoryview]) -> None:
        """Write all of the buffers."""
        rest = list(buffers)
        while rest:
            try:
                advance(rest, self.connection.sendmsg(rest[:IOV_MAX]))
            except BlockingIOError:
                await self.writable()

    async def read_into(self, buffers: Sequence[memoryview]) -> None:
        """Fill all of the buffers."""
        rest = [buffer for buffer in buffers if len(buffer)]
        while not self.read_arrived(rest):
            await self.readable(sum(map(len, rest[:IOV_MAX])))

    def read_arrived(self, rest: list[memoryview], guard: WriteGuard | None = None) -> bool:
        """Removes from `rest` what it fills while the `guard` allows, and says if that is all."""
        while rest:
            try:
                with guard.writing() if guard else _UNGUARDED:
                    count = self.connection.recvmsg_into(rest[:IOV_MAX])[0]
            except BlockingIOError:
                return False
            if not count:
                raise ConnectionResetError("the other end closed the connection")
            advance(rest, count)
        return True

    async def read(self, count: int) -> bytearray:
        data = bytearray(count)
        await self.read_into([memoryview(data)])
        return data

    async def read_some(self, limit: int) -> bytes:
        while True:
            try:
                data = self.connection.recv(limit)
            except BlockingIOError:
                await self.readable()
                continue
            if not data:
                raise ConnectionResetError("the other end closed the connection")
            return data

    def readable(
        self, wanted: int = 1, waiter: "asyncio.Future[None] | None" = None
    ) -> "asyncio.Future[None]":
        """Several streams may share one `waiter`."""
        if self.is_encrypted:  # OpenSSL may have a part already, and should start early.
            wanted = 1
        # Waking for every packet of a long read would cost both ends more than the copy.
        wake_at = _WAKE_AT if wanted >= 2 * _WAKE_AT else min(wanted, _WAKE_AT // 4)
        wake_at = wake_at if wake_at >= _SHORT_READ else 1
        if wake_at != self._wake_at:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, wake_at)
            self._wake_at = wake_at
        self._reader = waiter or self._loop.create_future()
        if not self._watching:
            self._watching = True
            self._loop.add_reader(self._fd, self._on_readable)
        return self._reader

    def _on_readable(self) -> None:
        # Registering costs more than a read, so it lasts until data comes that nobody waits for.
        if self._reader is None:
            self._unwatch()
        else:
            wake(self._reader)
            self._reader = None

    def _unwatch(self) -> None:
        if self._watching:
            self._watching = False
            self._loop.remove_reader(self._fd)

    async def writable(self) -> None:
        self._writer = self._loop.create_future()
        self._loop.add_writer(self._fd, wake, self._writer)
        try:
            await self._writer
        finally:
            if self.connection.fileno() >= 0:  # Once closed, the number may be another's.
                self._loop.remove_writer(self._fd)

    def detach(self) -> socket.socket:
        self._unwatch()
        return self.connection

    def close(self) -> None:
        if self.connection.fileno() < 0:
            return
        self._unwatch()
        self._loop.remove_writer(self._fd)
        hang_up(self.connection)
        for waiter in (self._reader, self._writer):
            if waiter is not None and not waiter.done():
                waiter.set_exception(ConnectionAbortedError("the connection was closed"))


def hang_up(connection: socket.socket) -> None:
    """Closing alone tells the other end nothing while a forked child has the socket too."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_WR)
    connection.close()


def advance(buffers: list[Any], count: int) -> None:
    """Remove the first `count` bytes."""
    for index, buffer in enumerate(buffers):
        if count < len(buffer):
            buffers[: index + 1] = [memoryview(buffer)[count:]]
            return
        count -= len(buffer)
    buffers.clear()
