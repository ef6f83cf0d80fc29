"""Lends a sender's pages to the kernel, which saves the sender's copy.

The kernel may read them at any time until they have arrived. So the receiver says when they have,
and trusts them only once the sender has answered that it held still until then.
"""

import os
import socket
from collections.abc import Sequence

from raymesh._memory.addresses import lend_to_pipe
from raymesh.transport._net.stream import advance

_LENT_FROM = 4 * 1024 * 1024
_LENT_MEAN = 64 * 1024
_LONGEST_ROUND_TRIP = 0.0003
_PIPE_SIZE = 1024 * 1024


def is_worth_lending(buffers: Sequence[memoryview], nbytes: int, round_trip: float) -> bool:
    """For fewer bytes or on a longer link, the confirmation costs more than the copy."""
    is_large = nbytes >= max(_LENT_FROM, _LENT_MEAN * len(buffers))
    return is_large and round_trip <= _LONGEST_ROUND_TRIP


class Lender:
    """It lasts for one call, because all of a user's pipes share one small allowance."""

    def __init__(self) -> None:
        self._pipe: tuple[int, ...] = ()
        self._queued = 0
        self._is_refused = False

    def write(self, connection: socket.socket, rest: list[memoryview]) -> None:
        """Removes from `rest` what the socket takes, and raises `BlockingIOError` if that is full.

        What the kernel refuses stays in `rest`, to be copied. A broken connection fails that too.
        """
        try:
            while rest and not self._is_refused:
                self._queued = self._queued or lend_to_pipe(self._entry(), rest[:16])
                if self._queued <= 0:
                    raise OSError("the kernel takes no pages")
                count = os.splice(self._pipe[0], connection.fileno(), self._queued)
                advance(rest, count)
                self._queued -= count
        except BlockingIOError:
            raise
        except (OSError, AttributeError):
            self._is_refused = True

    def close(self) -> None:
        self._is_refused = True
        for end in self._pipe:
            os.close(end)
        self._pipe = ()

    def _entry(self) -> int:
        if not self._pipe:
            import fcntl  # Windows lacks it.

            self._pipe = os.pipe()
            fcntl.fcntl(self._pipe[1], fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
        return self._pipe[1]
