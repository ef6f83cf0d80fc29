"""A chunk as its difference from an earlier version's, and when that is worth its cost.

Elements are compared as integers, so that every bit counts and NaNs are nothing special. A delta is
a checksum of the new bytes, and then under zstd the gaps between the changed elements and their
differences, each sorted by byte.
"""

import time
from collections.abc import Callable
from typing import Any

FAST_LINK = 800e6
"""From this many bytes a second, no delta is quicker than the bytes themselves."""
_CHECKSUM = 8
_GAP = 4
_TRYING_AT_FIRST, _TRYING = 0.03, 0.02
"""The shares of a transfer's time that may go to deltas that don't pay: at once, and as it goes."""


class DamagedDelta(Exception):
    pass


class DeltaEncoder:
    """Times itself, and only goes on while it saves more time on the link than it takes."""

    def __init__(self, link_rate: float, total: int) -> None:
        import zstandard

        self._compress = zstandard.ZstdCompressor(level=1).compress
        self._rate = link_rate
        self._seconds_saved = _TRYING_AT_FIRST * total / link_rate

    def encode(
        self, nbytes: int, width: int, read: Callable[[], tuple[memoryview, memoryview]]
    ) -> bytes | None:
        """`read` gives the new bytes and the old. `None` says to send the new ones."""
        self._seconds_saved += _TRYING * nbytes / self._rate
        if self._seconds_saved < 0:
            return None
        began = time.thread_time()
        delta = self._difference(*read(), width)
        saved = 0 if delta is None else (nbytes - len(delta)) / self._rate
        self._seconds_saved += saved - 2 * (time.thread_time() - began)  # Decoding costs as much.
        return delta

    def _difference(self, new: memoryview, old: memoryview, width: int) -> bytes | None:
        import numpy

        after, before = (numpy.frombuffer(each, f"u{width}") for each in (new, old))
        changed = after != before
        count = numpy.count_nonzero(changed)
        if 3 * count * (width + 1) > 2 * len(new):
            return None
        if not count:
            return _checksum(new)
        places = numpy.flatnonzero(changed)
        gaps = places.astype(f"u{_GAP}")
        gaps[1:] -= gaps[:-1].copy()
        body = _by_byte(gaps) + _by_byte(after.take(places) - before.take(places))
        return _checksum(new) + self._compress(body)


class DeltaDecoder:
    def __init__(self) -> None:
        import zstandard

        self._decompress = zstandard.ZstdDecompressor().decompress

    def apply(self, delta: bytes, memory: memoryview, width: int) -> None:
        """Turn the old bytes in `memory` into the new ones."""
        import numpy
        import zstandard

        try:
            if len(delta) > _CHECKSUM:
                body = numpy.frombuffer(self._decompress(delta[_CHECKSUM:]), numpy.uint8)
                planes = body.reshape(_GAP + width, -1)
                places = numpy.cumsum(_by_element(planes[:_GAP]), dtype=numpy.intp)
                elements = numpy.frombuffer(memory, f"u{width}")
                elements[places] = elements.take(places) + _by_element(planes[_GAP:])
        except (zstandard.ZstdError, ValueError, IndexError) as error:
            raise DamagedDelta(repr(error)) from error
        if _checksum(memory) != delta[:_CHECKSUM]:
            raise DamagedDelta("its checksum is wrong")


def _checksum(data: memoryview) -> bytes:
    import xxhash

    return xxhash.xxh3_64_digest(data)


def _by_byte(numbers: Any) -> bytes:
    return bytes(numbers.view("u1").reshape(-1, numbers.itemsize).T.tobytes())


def _by_element(planes: Any) -> Any:
    import numpy

    numbers = numpy.empty(planes.shape[::-1], numpy.uint8)
    for index, plane in enumerate(planes):
        numbers[:, index] = plane
    return numbers.view(f"u{len(planes)}").reshape(-1)
