"""The socket that carries a pair's headers and small messages."""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Callable

from raymesh._future import FINISHED, Future, finish
from raymesh.transport._net.frames import FrameParser
from raymesh.transport._net.stream import hang_up
from raymesh.transport._net.tcp_state import SILENCE_SECONDS, bytes_acknowledged, bytes_in_flight

COUNTED_AS = "tcp"
"""The transport under which `status` shows the bytes that ride this socket."""
_READ_SIZE = 120 * 1024  # Under malloc's threshold for mapping fresh pages.


class ControlSocket:
    """Driven by loop callbacks, not by a task, to keep a task switch off each message."""

    def __init__(
        self,
        connection: socket.socket,
        on_frame: Callable[["ControlSocket", bytes], None],
        on_close: Callable[["ControlSocket"], None],
    ) -> None:
        self.position: int | None = None
        """The number of the next message to arrive, once the other end has said where it starts."""
        self._socket = connection
        self._on_frame = on_frame
        self._on_close = on_close
        self._parser = FrameParser()
        self._bodies: deque[bytes] = deque()
        self._unsent: deque[tuple[bytes | memoryview, Future[None]]] = deque()
        self._acknowledged = 0
        self._moved_at = time.monotonic()
        self._loop = asyncio.get_running_loop()
        self._may_stop_watching = not isinstance(self._loop, asyncio.BaseEventLoop)
        self._loop.add_reader(connection.fileno(), self._on_readable)

    def send(self, data: bytes) -> Future[None]:
        """Finishes once the kernel has the frame, so that it outlives this process."""
        if not self._unsent:
            try:
                count = self._socket.send(data)
            except BlockingIOError:
                count = 0
            except OSError:  # `_flush` reports it. uvloop can't watch a socket that was reset.
                self._loop.call_soon(self._flush)
                return self._queue(data)
            if count == len(data):
                return FINISHED
            data = data[count:]
            self._loop.add_writer(self._socket.fileno(), self._flush)
        return self._queue(data)

    def is_stuck(self) -> bool:
        """Whether the other host has long acknowledged nothing. Ask this every few seconds."""
        now = time.monotonic()
        acknowledged = bytes_acknowledged(self._socket)
        if acknowledged != self._acknowledged or not (acknowledged and self.has_undelivered()):
            self._acknowledged = acknowledged
            self._moved_at = now
        return now - self._moved_at >= SILENCE_SECONDS

    def has_undelivered(self) -> bool:
        return bool(self._unsent or bytes_in_flight(self._socket))

    def close(self) -> None:
        """Deliver what has arrived, and hang up."""
        self._on_close = lambda _link: None
        while self.read():
            pass
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            hang_up(self._socket)

    def read(self) -> bool:
        """Deliver what has arrived, and say whether anything had."""
        try:
            data = self._socket.recv(_READ_SIZE)
            bodies = self._parser.feed(data)
        except BlockingIOError:
            return False
        except OSError:
            data, bodies = b"", []
        if not data:
            self._on_close(self)
        self._bodies += bodies  # A handler may read too, and must get the earlier ones first.
        while self._bodies:
            self._on_frame(self, self._bodies.popleft())
        return bool(data)

    def _on_readable(self) -> None:
        """After a reset, uvloop calls this only once more, although data may precede the error."""
        if self.read() and self._may_stop_watching:
            self._loop.call_soon(self._read_on)

    def _read_on(self) -> None:
        if self._socket.fileno() >= 0:
            self._on_readable()

    def _queue(self, data: bytes) -> Future[None]:
        sent: Future[None] = Future()
        self._unsent.append((data, sent))
        return sent

    def _flush(self) -> None:
        while self._unsent:
            data, sent = self._unsent[0]
            try:
                count = self._socket.send(data)
            except BlockingIOError:
                return
            except OSError:
                return self._on_close(self)
            if count < len(data):
                self._unsent[0] = (memoryview(data)[count:], sent)
                return
            self._unsent.popleft()
            if not self._unsent:
                self._loop.remove_writer(self._socket.fileno())
            finish(sent, None)
