"""One connection of a `tcp` channel, at its sender."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable
from typing import Any

from raymesh.transport._backends.tcp.lending import Lender
from raymesh.transport._net.stream import IOV_MAX, Stream, advance
from raymesh.transport._net.tcp_state import limit_unsent, sending_rate

SMALLEST_PIECE, _LARGEST_PIECE = 32 * 1024, 16 * 1024 * 1024
_PIECE_SECONDS = 0.002
_UNSENT_PIECES = 2


class OutgoingFlow:
    """It takes one piece at a time. The loop writes what the socket had no room for."""

    def __init__(self, stream: Stream, on_news: Callable[[OSError | None], None]) -> None:
        self.stream = stream
        self.is_free = True
        self.used_at = time.monotonic()
        self._on_news = on_news
        self._loop = asyncio.get_running_loop()
        self._copied: list[Any] = []
        self._lent: list[memoryview] = []
        self._lender: Lender | None = None
        self._piece_size = 0
        self._holds = False

    def write(
        self, header: bytes, piece: list[memoryview], lender: Lender | None, *, holds: bool = False
    ) -> None:
        """If it `holds`, the piece leaves with the next one, or at the loop's next turn."""
        self._holds = holds
        if holds:
            self._loop.call_soon(self._release)
        self._copied = [header] if lender else [header, *piece]
        self._lent = piece if lender else []
        self._lender = lender
        if not self._flush():
            self.is_free = False
            self._loop.add_writer(self.stream.connection.fileno(), self._on_writable)

    def let_go(self) -> None:
        """Copies what is left of its piece, since the call that gave it is ending."""
        if self._copied and type(self._copied[-1]) is memoryview:
            self._copied = [b"".join(self._copied)]

    def piece_size(self) -> int:
        """Bytes that wait in a slow flow hold up the others, so each gets a few moments' worth."""
        connection = self.stream.connection
        size = 1 << int(sending_rate(connection) * _PIECE_SECONDS).bit_length()
        size = min(max(size, SMALLEST_PIECE), _LARGEST_PIECE)
        if size != self._piece_size:
            self._piece_size = size
            limit_unsent(connection, _UNSENT_PIECES * size)
        return size

    def close(self) -> None:
        self._copied = self._lent = []
        self.stream.close()

    def _release(self) -> None:
        if self._holds:
            self._holds = False
            with contextlib.suppress(OSError):  # Setting the option again sends what waits.
                self.stream.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _flush(self) -> bool:
        connection = self.stream.connection
        try:
            _copy(connection, self._copied, socket.MSG_MORE if self._lent or self._holds else 0)
            if self._lender is not None:
                self._lender.write(connection, self._lent)
                _copy(connection, self._lent, 0)
        except BlockingIOError:
            return False
        return True

    def _on_writable(self) -> None:
        failure = None
        try:
            if not self._flush():
                return
            self.is_free = True
        except OSError as error:
            failure = error
        self._loop.remove_writer(self.stream.connection.fileno())
        self._on_news(failure)


def _copy(connection: socket.socket, rest: list[Any], flags: int) -> None:
    while rest:
        advance(rest, connection.sendmsg(rest[:IOV_MAX], (), flags))
