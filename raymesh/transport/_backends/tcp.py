"""The `tcp` back end: buffers go straight between the tensors and a socket.

Large buffers are lent to the kernel, which saves the sender's copy. The kernel may read them at any
time until they have arrived, so the receiver says when they have, and trusts them only once the
sender has answered that it held still until then.
"""

import contextlib
import os
from collections.abc import Sequence

from raymesh._memory.addresses import lend_to_pipe
from raymesh.transport._interface import Ability, Channel, GuardedChannel, Host, WireTransport
from raymesh.transport._net.stream import Stream, advance
from raymesh.transport._net.wire import Wire, stream_of

_LENT_FROM = 4 * 1024 * 1024  # Below this, the extra round trip costs more than the copy.
_LENT_MEAN = 64 * 1024
_PIPE_SIZE = 1024 * 1024
_CONFIRMED = [b"\x01"]


class Tcp(WireTransport):
    name = "tcp"

    @classmethod
    def probe(cls, host: Host) -> Ability:
        return Ability(speed=50, note="a plain socket")

    async def connect(self, wire: Wire, *, device: str, sending: bool) -> Channel:
        return _TcpChannel(stream_of(wire))


class _TcpChannel(GuardedChannel):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    async def send(self, buffers: Sequence[memoryview]) -> None:
        if not _worth_lending(buffers):
            return await self._stream.write(buffers)
        rest = list(buffers)
        # Where the kernel refuses, the rest is copied. A broken connection fails that too.
        with contextlib.suppress(OSError, AttributeError):
            await self._lend(rest)
        await self._stream.write(rest)
        await self._stream.read(1)
        await self._stream.write(_CONFIRMED)

    async def recv(self, buffers: Sequence[memoryview]) -> None:
        await self._stream.read_into(buffers, getattr(buffers, "guard", None))
        if _worth_lending(buffers):
            await self._stream.write(_CONFIRMED)
            await self._stream.read(1)

    async def _lend(self, rest: list[memoryview]) -> None:
        """Removes from `rest` what the socket has taken."""
        import fcntl  # Windows lacks it.

        # A pipe for each call, because all of a user's pipes share one small allowance.
        exit_end, entry = os.pipe()
        try:
            fcntl.fcntl(entry, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
            while rest and (queued := lend_to_pipe(entry, rest[:16])) > 0:
                while queued:
                    try:
                        count = os.splice(exit_end, self._stream.connection.fileno(), queued)
                    except BlockingIOError:
                        await self._stream.writable()
                    else:
                        advance(rest, count)
                        queued -= count
        finally:
            os.close(exit_end)
            os.close(entry)


def _worth_lending(buffers: Sequence[memoryview]) -> bool:
    return sum(map(len, buffers)) >= max(_LENT_FROM, _LENT_MEAN * len(buffers))
