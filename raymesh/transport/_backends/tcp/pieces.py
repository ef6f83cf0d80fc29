"""What travels on a flow: pieces of the channel's bytes, each behind a header."""

import bisect
import itertools
import struct
from collections.abc import Sequence

HEADER = struct.Struct("!QII?")
"""The piece's offset in the channel's bytes, its size, how many extra flows the sender has asked
for so far, and whether its pages were lent. A piece of no size is the last on its flow."""
CONFIRMED = [b"\x01"]


class Stretch:
    """The buffers of one call, as the channel's bytes from `start` to `end`."""

    def __init__(self, buffers: Sequence[memoryview], start: int) -> None:
        self._buffers = buffers
        self._starts = list(itertools.accumulate(map(len, buffers), initial=start))
        self.start = start
        self.end = self._starts[-1]

    def cut(self, offset: int, size: int) -> list[memoryview]:
        first = bisect.bisect_right(self._starts, offset) - 1
        last = bisect.bisect_left(self._starts, offset + size, first) - 1
        views = list(self._buffers[first : last + 1])
        views[-1] = views[-1][: offset + size - self._starts[last]]
        views[0] = views[0][offset - self._starts[first] :]
        return views
