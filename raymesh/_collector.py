"""Pausing the garbage collector, which slows torch's import and work on many tensors."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """By the threshold, so that a `gc.disable()` in an imported module still holds afterwards."""
    threshold = gc.get_threshold()[0]
    gc.set_threshold(0)
    try:
        yield
    finally:
        gc.set_threshold(gc.get_threshold()[0] or threshold)  # The module may have set its own.
