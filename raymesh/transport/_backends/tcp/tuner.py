"""Finds how many flows pay. Pure.

On a long link, the bytes in flight show when the flows' buffers are the limit. A cap on each flow
shows nothing, so now and then twice or half as many flows get a trial.
"""

from dataclasses import dataclass

MOST_FLOWS = 16
_GAIN = 1.15
"""Twice the flows are kept if they reach this many times the rate."""
_NO_LOSS = 0.96
"""Half the flows are kept if they reach this part of the rate."""
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 32.0
_FEWEST_BYTES = 512 * 1024
"""Acknowledgements come for up to 64 KiB at once, so fewer bytes say little about a rate."""
_MOST_IN_FLIGHT = 1024 * 1024
"""For one flow. With Linux's default buffers it can't have more than about 2.5 MiB."""
_LEAP = 8
"""New flows take many round trips to reach their speed, so a long link gets many at once."""


@dataclass
class _Tally:
    seconds: float = 0.0
    nbytes: int = 0

    def add(self, seconds: float, nbytes: int) -> None:
        self.seconds += seconds
        self.nbytes += nbytes

    def take_rate(self) -> float:
        rate = self.nbytes / self.seconds
        self.seconds = self.nbytes = 0
        return rate


class FlowTuner:
    """Its clock runs only while the channel has bytes to send."""

    def __init__(self, round_trip: float, proven: int | None = None) -> None:
        self.width = proven or 1
        """How many flows to use now."""
        self.proven = self.width
        """The same outside a trial."""
        self._round_trip = round_trip
        self._slow_start = 0.015 + 12 * round_trip
        self._span = 0.03 + 4 * round_trip
        self._grows = True
        self._base = 0.0
        self._pause = _FIRST_PAUSE
        self._to_skip = self._slow_start + (_FIRST_PAUSE if proven else 0)
        self._recent = _Tally()
        self._whole = _Tally()

    def observe(self, seconds: float, nbytes: int) -> None:
        """In that time, `width` busy flows have delivered those bytes."""
        self._whole.add(seconds, nbytes)
        self._recent.add(seconds, nbytes)
        if self._recent.seconds >= 0.005 + self._round_trip:
            rate = self._recent.take_rate()
            if self.width < MOST_FLOWS and self._would_fill_buffers(rate, self.width):
                self.proven = min(_LEAP * self.width, MOST_FLOWS)
                return self._use(self.proven, self._slow_start)
        if self._to_skip:
            if self._whole.seconds >= self._to_skip:
                self._use(self.width, 0.0)
        elif self._whole.seconds >= self._span and self._whole.nbytes >= _FEWEST_BYTES:
            self._judge(self._whole.take_rate())

    def _would_fill_buffers(self, rate: float, width: int) -> bool:
        return rate * self._round_trip > width * _MOST_IN_FLIGHT

    def _judge(self, rate: float) -> None:
        if self.width != self.proven:
            if rate < self._base * (_GAIN if self._grows else _NO_LOSS):
                return self._turn_around()
            self.proven = self.width
            # A gain may be only that of warming up, so the way back soon gets its trial.
            self._pause = 0.0 if self._grows else _FIRST_PAUSE
        self._base = rate
        half = self.width // 2
        if self._grows and self.width < MOST_FLOWS:
            self._use(2 * self.width, self._slow_start)
        elif not self._grows and half and not self._would_fill_buffers(rate, half):
            self._use(half, self._span / 4)
        else:
            self._turn_around()

    def _turn_around(self) -> None:
        self._grows = self.proven == 1 or not self._grows
        self._use(self.proven, self._pause + self._slow_start)
        self._pause = min(2 * self._pause or _FIRST_PAUSE, _LONGEST_PAUSE)

    def _use(self, width: int, skip: float) -> None:
        self.width = width
        self._to_skip = skip
        self._recent = _Tally()
        self._whole = _Tally()
