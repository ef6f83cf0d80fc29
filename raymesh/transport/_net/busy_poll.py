"""Polling for an answer, for as long as that is quicker than sleeping."""

import asyncio
import contextlib
import math
import os
import random
import time
from collections.abc import Callable
from typing import Any

from raymesh._event_loop import running_loop
from raymesh._future import Future
from raymesh._libc import libc

_SPIN = 0.00025
_LONGEST_TURN = 0.001
"""Quick answers keep the loop from its other work for no longer than this."""
_LONG_COPY = 8 * 1024 * 1024
_SHARED = 20e-6
"""A yield that takes this long has let somebody else run."""
_TIME_SLICE = 0.0007
_SHARED_IN_A_ROW = 3
_MOVE_INTERVAL = 0.02
_PAUSE = 0.1


class BusyPoll:
    """Keeps the loop polling for a moment after a send, since an answer usually follows.

    Waking a sleeping process for it costs as much as the message. Polling only pays on a core of
    its own, though. Linux tends to put both ends on one, where they take turns at half the speed,
    and next to a busy process each yield loses a whole time slice.
    """

    def __init__(self, seconds: float = 0.0005) -> None:
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._until = 0.0
        self._read: Callable[[], bool] | None = None
        self._away = 0.0
        """The longest yield since the last send."""
        self._shared = 0
        self._turn_at = self._moved_at = self._paused_until = -math.inf
        self._random = random.Random()  # The global one is the user's.

    def extend(self, read: Callable[[], bool]) -> None:
        """`read` looks for the answer, a turn of the loop sooner than the selector would."""
        if not self._seconds:
            return
        now = time.monotonic()
        if self._away > _SHARED:
            self._on_shared_core(now)
        elif self._away:
            self._shared = 0
        self._away = 0.0
        if now < self._paused_until:
            return
        if self._read is None:
            self._loop.call_soon(self._poll)
        self._read, self._until = read, now + self._seconds

    def expect(self, nbytes: int) -> None:
        """That many are about to be copied. If they are many, the cores are better used for it."""
        if nbytes >= _LONG_COPY:
            self._until = 0.0

    def spin(self, awaited: Future[Any]) -> None:
        """Poll within an `await`, since a quick answer then needs no turn of the loop."""
        if running_loop() is not self._loop:
            return
        until = min(self._until - self._seconds + _SPIN, self._turn_at + _LONGEST_TURN)
        while self._read and time.monotonic() < until and not awaited.done():
            if self._look(self._read):
                return  # Whatever else has come may need the loop.

    def _poll(self) -> None:
        self._turn_at = time.monotonic()
        if self._read is None or self._turn_at > self._until:
            self._read = None
            return
        try:
            self._look(self._read)
        finally:
            self._loop.call_soon(self._poll)  # After whatever the answer has woken.

    def _look(self, read: Callable[[], bool]) -> bool:
        if read():
            return True
        began = time.monotonic()
        os.sched_yield()  # The peer may be waiting for this very core.
        self._away = max(self._away, time.monotonic() - began)
        return read()

    def _on_shared_core(self, now: float) -> None:
        self._shared += 1
        if self._shared < _SHARED_IN_A_ROW:
            return
        if now - self._moved_at > _MOVE_INTERVAL:
            if self._random.random() < 0.5:  # Or both ends would move, and meet again.
                self._shared, self._moved_at = 0, now
                _move_to_another_core()
        elif self._away > _TIME_SLICE:
            self._shared, self._paused_until = 0, now + _PAUSE


def _move_to_another_core() -> None:
    """This thread only, which may then run wherever it could before."""
    with contextlib.suppress(AttributeError, OSError):
        allowed = os.sched_getaffinity(0)
        if others := allowed - {libc.sched_getcpu()}:
            os.sched_setaffinity(0, others)
            os.sched_setaffinity(0, allowed)
