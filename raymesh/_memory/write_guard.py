"""Stops other threads' writes to an `into` before its owner gets it back."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any


class WriteGuard:
    writes = 0
    """How many have begun."""
    stopped = False
    events: Sequence[Any] = ()
    """Those of the writes that were queued on a device, and may not have happened yet."""

    def __init__(self) -> None:
        self._writers: set[int] = set()
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with self._changed:
            self._refuse_if_stopped()
            self.writes += 1
            self._writers.add(threading.get_ident())
        try:
            yield
        finally:
            with self._changed:
                self._writers.remove(threading.get_ident())
                self._changed.notify_all()

    def stop(self) -> None:
        """Waits for the writes under way, which take a few milliseconds."""
        with self._changed:
            self.stopped = True
            self._changed.wait_for(lambda: self._writers <= {threading.get_ident()})
        for event in self.events:
            event.synchronize()

    def _refuse_if_stopped(self) -> None:
        if self.stopped:
            raise asyncio.CancelledError  # The call has its outcome, so the writer only ends.
