"""Shared memory in which a sender leaves mid-sized messages, saving the round trip of a pull."""

import mmap
from collections.abc import Sequence
from typing import NamedTuple

from raymesh._memory.buffers import gather
from raymesh.transport._messaging.flow_control import CREDIT

LARGEST = CREDIT
"""Up to here, a pull's round trips cost more than it saves by copying at both ends at once."""
IDLE_TICKS = 3
"""After this many ticks without a message, a pair gives its shared memory back."""
_FULL_SIZE = CREDIT + LARGEST
"""Room for all that the credit allows, and for the gap that wrapping around leaves."""


class MappedMemory(NamedTuple):
    """Another process's memory, mapped here."""

    memory: memoryview
    transport: str


class PushRing:
    """A ring whose only bookkeeping is the sender's credit.

    The receiver copies each message out as its `Push` arrives. So the unread bytes are always the
    newest ones, and they are no more than the credit that is outstanding.
    """

    def __init__(self, descriptor: int, transport: str) -> None:
        self.transport = transport
        """The one through which it was shared."""
        self._memory = memoryview(mmap.mmap(descriptor, 0))
        self.size = len(self._memory)
        self._position = 0
        self._wrapped_at = self.size
        self.mapped = False
        """Whether the receiver has it too."""
        self.idle_ticks = 0

    def room_for(self, nbytes: int, unread: int) -> int | None:
        """The offset at which they fit. An empty ring starts again where the cache is warm."""
        if nbytes + unread > self.size:
            return None
        if not unread:
            return 0
        if self._position + nbytes > self.size:
            return 0 if nbytes + unread <= self._position else None
        is_clear = unread <= self._position or nbytes + unread <= self._wrapped_at
        return self._position if is_clear else None

    def put(self, buffers: Sequence[memoryview], start: int) -> None:
        gather(buffers, self._memory[start:])

    def keep(self, start: int, nbytes: int, unread: int) -> None:
        """The message that was just put is being sent."""
        if not start:
            self._wrapped_at = self._position if unread and self._position else self.size
        self._position = start + nbytes
        self.idle_ticks = 0


def next_size(ring: PushRing | None, nbytes: int) -> int:
    """For a ring that would have taken a message, with those before it. 0 if none should come.

    Rings grow with their traffic, since a group in which all send to all has one for each pair.
    """
    if ring is not None and (ring.size == _FULL_SIZE or not ring.mapped):
        return 0
    size = max(3 * nbytes, 2 * ring.size if ring else 0)
    return min(size + -size % mmap.PAGESIZE, _FULL_SIZE)
