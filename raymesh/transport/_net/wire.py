"""The public face of a stream, which is what a back end gets."""

import socket
from collections.abc import Sequence
from typing import Any

from raymesh.transport._net.stream import Stream


class Wire:
    """A byte stream to one other member, who has proved the mesh's secret.

    It is encrypted if Ray's TLS is on.
    One task may read while another writes. A closed stream raises `ConnectionError`.
    """

    def __init__(self, connection: socket.socket | Stream) -> None:
        self._stream = connection if isinstance(connection, Stream) else Stream(connection)

    async def send(self, message: Any) -> None:
        """Send a picklable object of at most 4 MiB."""
        await self._stream.send(message)

    async def recv(self) -> Any:
        """Receive the object of one `send`."""
        return await self._stream.recv()

    async def write(self, buffers: Sequence[bytes | memoryview]) -> None:
        """Write all of the buffers."""
        await self._stream.write(buffers)

    async def read_into(self, buffers: Sequence[memoryview]) -> None:
        """Fill all of the buffers."""
        await self._stream.read_into(buffers)


def stream_of(wire: Wire) -> Stream:
    """For the built-in back ends. A function, so that it isn't part of the public class."""
    return wire._stream  # noqa: SLF001
