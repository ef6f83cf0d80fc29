"""The socket that carries a pair's headers and small messages."""

import asyncio
import pickle
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

from raymesh._future import Future
from raymesh.transport._frames import FrameParser, frame

_READ_SIZE = 120 * 1024  # Under malloc's threshold for mapping fresh pages.


class Link:
    """Driven by loop callbacks, not by a task, to keep a task switch off each message."""

    def __init__(
        self,
        connection: socket.socket,
        on_message: Callable[[Any], None],
        on_close: Callable[[str], None],
    ) -> None:
        self._socket = connection
        self._on_message = on_message
        self._on_close = on_close
        self._parser = FrameParser()
        self._unsent: deque[tuple[bytes, Future[None] | None]] = deque()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(connection.fileno(), self._read)

    def send(self, message: Any, sent: Future[None] | None = None) -> None:
        """`sent` finishes once the kernel has the message, so it outlives this process."""
        self._unsent.append((frame(message), sent))
        if len(self._unsent) == 1 and not self._flush():
            self._loop.add_writer(self._socket.fileno(), self._resume)

    def close(self) -> list[Future[None]]:
        """Deliver what has arrived, close, and return the futures of what wasn't sent."""
        self._on_close = lambda _reason: None
        while self._read():
            pass
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        self._socket.close()
        return [sent for _, sent in self._unsent if sent is not None]

    def _read(self) -> bool:
        try:
            data = self._socket.recv(_READ_SIZE)
            bodies = self._parser.feed(data)
        except BlockingIOError:
            return False
        except OSError as error:
            self._on_close(f"the connection to it failed ({error})")
            return False
        if not data:
            self._on_close("its connection closed")
        for body in bodies:
            self._on_message(pickle.loads(body))
        return bool(data)

    def _resume(self) -> None:
        if self._flush() and not self._unsent:
            self._loop.remove_writer(self._socket.fileno())

    def _flush(self) -> bool:
        """Write until done or broken, which gives `True`, or until the socket is full."""
        finished = []
        try:
            while self._unsent:
                data, sent = self._unsent[0]
                count = self._socket.send(data)
                if count < len(data):
                    self._unsent[0] = (data[count:], sent)
                    return False
                self._unsent.popleft()
                if sent is not None:
                    finished.append(sent)
        except BlockingIOError:
            return False
        except OSError as error:
            self._loop.call_soon(lambda reason: self._on_close(reason), f"sending failed ({error})")
        finally:
            for sent in finished:  # Last, because a callback may send again.
                sent._finish(None)
        return True
