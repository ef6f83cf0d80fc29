"""Pausing the garbage collector, which slows torch's import and work on many tensors.

A pause raises the first threshold. `gc.disable()` and a threshold of 0 stay the program's own, so
whatever it sets during a pause still holds afterwards.
"""

import contextlib
import gc
import threading
from collections.abc import Iterator

from raymesh._fork import after_fork

_PAUSED = 1_000_003
"""It is finite, so the collector still runs now and then if pauses overlap without end."""

_lock = threading.RLock()  # A finalizer or a signal handler may pause in the middle of a change.
_pauses: set[object] = set()
_threshold = _PAUSED
"""The program's own, which comes back when the last pause ends."""


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Any number of threads may be in this at once."""
    global _threshold
    pause = object()
    try:
        with _lock:
            _pauses.add(pause)
            threshold = gc.get_threshold()[0]
            if 0 < threshold < _PAUSED:
                _threshold = threshold
                gc.set_threshold(_PAUSED)
        yield
    finally:
        with _lock:
            _pauses.discard(pause)
            _resume_if_unpaused()


def _resume_if_unpaused() -> None:
    if not _pauses and gc.get_threshold()[0] == _PAUSED:
        gc.set_threshold(_threshold)


def _end_inherited_pauses() -> None:
    """A forked child lacks the threads that would end them."""
    global _lock
    _lock = threading.RLock()
    _pauses.clear()
    _resume_if_unpaused()


after_fork(_end_inherited_pauses)
