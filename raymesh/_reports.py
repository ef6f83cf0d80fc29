"""Logs long waits and failures that nobody has retrieved, in few lines however many there are."""

import functools
import math
import threading
import time
from collections import defaultdict
from typing import Any, Protocol, runtime_checkable

from raymesh import _fork
from raymesh._log import Log

LONG_WAIT = 30.0
_PASS_SECONDS = 1.0
_QUIET_SECONDS = 10.0
"""Waits are reported at most this often. Failures get `_MOST_LINES` in this time."""
_MOST_LINES = 8

Phrase = str | tuple[Any, ...]
"""Text, or a format string and its arguments, which is cheaper where it is rarely read."""

waits: dict[object, list[Any]] = {}
"""Maps each watched future to its phrase and its log. The reporter appends when the wait began,
and its length at its next report."""


@runtime_checkable
class Gathering(Protocol):
    """An argument of a phrase that can find out where the ranks are that it waits for."""

    def late_ranks(self) -> str: ...


def text_of(phrase: Phrase) -> str:
    return phrase if isinstance(phrase, str) else str(phrase[0]).format(*phrase[1:])


def _late_ranks(phrase: Phrase) -> str:
    arguments = () if isinstance(phrase, str) else phrase[1:]
    return next((each.late_ranks() for each in arguments if isinstance(each, Gathering)), "")


class Reporter:
    def __init__(self) -> None:
        self._quiet_until = -math.inf
        self._failures: set[str] = set()
        """The errors that were logged in this period."""
        self._period_end = -math.inf
        self._unlogged = 0

    def report_waits(self, now: float) -> None:
        """Log each wait at `LONG_WAIT`, and again whenever its length has doubled."""
        overdue: defaultdict[object, list[tuple[float, Phrase, Log | None]]] = defaultdict(list)
        for wait in waits.copy().values():
            if len(wait) == 2:
                wait += now - _PASS_SECONDS, LONG_WAIT
            phrase, log, since, due = wait
            if now - since >= due and now >= self._quiet_until:
                wait[:] = phrase, log, since, 2 * (now - since)
                kind = phrase if isinstance(phrase, str) else phrase[0]
                overdue[log, kind].append((now - since, phrase, log))
        if overdue:
            self._quiet_until = now + _QUIET_SECONDS
        kinds = list(overdue.values())
        for alike in kinds[:_MOST_LINES]:
            seconds, phrase, log = alike[0]  # The oldest.
            fields = {"on": text_of(phrase), "waits": len(alike), "seconds": round(seconds)}
            if late := _late_ranks(phrase):
                fields["late"] = late
            (log or Log()).warning("still waiting", **fields)
        if others := sum(map(len, kinds[_MOST_LINES:])):
            Log().warning("still waiting", on="other things", waits=others)

    def report_failure(self, log: Log | None, error: BaseException, now: float) -> None:
        self.end_period(now)
        if not self._failures:
            self._period_end = now + _QUIET_SECONDS
        text = str(error)
        if text in self._failures or len(self._failures) >= _MOST_LINES:
            self._unlogged += 1
        else:
            self._failures.add(text)
            (log or Log()).warning("a failure was never retrieved", error=text)

    def end_period(self, now: float) -> None:
        if now >= self._period_end:
            unlogged, self._unlogged = self._unlogged, 0
            self._failures.clear()
            if unlogged:
                Log().warning("more failures were never retrieved", count=unlogged)


reporter = Reporter()


@functools.cache
def start_reporting() -> None:
    # A thread, so that waits are also reported while a loop is blocked.
    def report_forever() -> None:
        while True:
            time.sleep(_PASS_SECONDS)
            reporter.report_waits(time.monotonic())
            reporter.end_period(time.monotonic())

    threading.Thread(target=report_forever, name="raymesh-waits", daemon=True).start()


def _after_fork() -> None:
    waits.clear()
    start_reporting.cache_clear()


_fork.after_fork(_after_fork)
