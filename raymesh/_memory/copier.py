"""Copies large buffers in whichever of two ways is faster on this machine.

`memcpy` tunes itself by the cache sizes that the processor reports, which in a virtual machine are
the whole host's. A plain vector loop can then be a quarter faster. Elsewhere it may be slower.
"""

import itertools
import statistics
import time

LARGE = 256 * 1024
_TARGET_TYPES = ("u8", "i8")  # From `u8`, NumPy copies to the first with memcpy, and loops to cast.
_TRIALS, _PERIOD = 32, 1024


class Copier:
    """Times both ways on a few of its real copies. Keep one for each kind of source and target."""

    def __init__(self) -> None:
        self._calls = itertools.count()
        self._costs = [0.0] * _TRIALS
        self._best = 0

    def copy(self, target: memoryview, source: memoryview) -> None:
        """Releases the GIL for a large buffer."""
        if len(source) < LARGE:
            target[:] = source
            return
        import numpy

        turn = next(self._calls) % _PERIOD
        way = turn % 2 if turn < _TRIALS else self._best
        words, began = len(source) // 8, time.perf_counter()
        numpy.frombuffer(target, _TARGET_TYPES[way], words)[:] = numpy.frombuffer(
            source, "u8", words
        )
        target[8 * words :] = source[8 * words :]
        if turn < _TRIALS:
            self._costs[turn] = (time.perf_counter() - began) / words
        elif turn == _TRIALS:
            self._best = min((0, 1), key=lambda way: statistics.median(self._costs[way::2]))
