"""The `tcp` back end: buffers go straight between the tensors and a socket.

Large buffers are lent to the kernel, which saves the sender's copy. The kernel may read them at any
time until they have arrived, so the receiver says when they have, and trusts them only once the
sender has answered that it held still until then.
"""

import contextlib
import ctypes
import fcntl
import os
from collections.abc import Sequence

from raymesh._libc import libc
from raymesh.transport._interface import Ability, Channel, Host, Transport
from raymesh.transport._memory.buffers import address_of
from raymesh.transport._net.stream import Wire, advance

_LENT_FROM = 4 * 1024 * 1024  # Below this, the extra round trip costs more than the copy.
_LENT_MEAN = 64 * 1024
_PIPE_SIZE = 1024 * 1024
_NOD = [b"\x01"]


class Tcp(Transport):
    name = "tcp"

    @classmethod
    def probe(cls, host: Host) -> Ability:
        return Ability(speed=50, note="a plain socket")

    async def connect(self, wire: Wire, *, device: str, sending: bool) -> Channel:
        return _TcpChannel(wire)


class _TcpChannel(Channel):
    def __init__(self, wire: Wire) -> None:
        self._wire = wire

    async def send(self, buffers: Sequence[memoryview]) -> None:
        if not _worth_lending(buffers):
            return await self._wire.write(buffers)
        rest = list(buffers)
        # Where the kernel refuses, the rest is copied. A broken connection fails that too.
        with contextlib.suppress(OSError, AttributeError):
            await self._lend(rest)
        await self._wire.write(rest)
        await self._wire._read(1)
        await self._wire.write(_NOD)

    async def recv(self, buffers: Sequence[memoryview]) -> None:
        await self._wire.read_into(buffers)
        if _worth_lending(buffers):
            await self._wire.write(_NOD)
            await self._wire._read(1)

    async def _lend(self, rest: list[memoryview]) -> None:
        """Removes from `rest` what the socket has taken."""
        # A pipe for each call, because all of a user's pipes share one small allowance.
        exit_end, entry = os.pipe()
        try:
            fcntl.fcntl(entry, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
            while rest and (queued := _vmsplice(entry, rest[:16])) > 0:
                while queued:
                    try:
                        count = os.splice(exit_end, self._wire._socket.fileno(), queued)
                    except BlockingIOError:
                        await self._wire._writable()
                    else:
                        advance(rest, count)
                        queued -= count
        finally:
            os.close(exit_end)
            os.close(entry)


def _worth_lending(buffers: Sequence[memoryview]) -> bool:
    return sum(map(len, buffers)) >= max(_LENT_FROM, _LENT_MEAN * len(buffers))


def _vmsplice(pipe: int, buffers: list[memoryview]) -> int:
    """How many bytes' pages the empty pipe has taken, or -1."""
    words = [word for buffer in buffers for word in (address_of(buffer), len(buffer))]
    vectors = (ctypes.c_size_t * len(words))(*words)
    return int(libc.vmsplice(pipe, vectors, ctypes.c_size_t(len(buffers)), os.SPLICE_F_NONBLOCK))
