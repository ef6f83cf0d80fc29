"""Shared memory in which a sender leaves mid-sized messages, saving the round trip of a pull."""

import mmap
from collections.abc import Sequence
from typing import NamedTuple

from raymesh._memory.buffers import gather
from raymesh.transport._messaging.flow_control import CREDIT

LARGEST = CREDIT
"""Up to here, a pull's round trips cost more than it saves by copying at both ends at once."""
SIZE = CREDIT + LARGEST
IDLE_TICKS = 3
"""After this many ticks without a message, a pair gives its shared memory back."""


class MappedMemory(NamedTuple):
    """Another process's memory, mapped here."""

    memory: memoryview
    transport: str


class PushRing:
    """A ring that needs no bookkeeping of its own.

    The receiver copies each message out as its `Push` arrives, so the unread bytes are always the
    newest ones. The credit bounds those, and `LARGEST` the gap that wrapping around leaves.
    """

    def __init__(self, descriptor: int, transport: str) -> None:
        self.transport = transport
        """The one through which it was shared."""
        self._memory = memoryview(mmap.mmap(descriptor, SIZE))
        self._position = 0
        self.mapped = False
        """Whether the receiver has it too."""
        self.idle_ticks = 0

    def put(self, buffers: Sequence[memoryview], nbytes: int, *, empty: bool) -> int:
        """Returns the offset. An empty ring starts again where the cache is warm."""
        start = 0 if empty or self._position + nbytes > SIZE else self._position
        gather(buffers, self._memory[start:])
        return start

    def keep(self, start: int, nbytes: int) -> None:
        """The message that was just put is being sent."""
        self._position, self.idle_ticks = start + nbytes, 0
