"""Settles between threads whether a fetch that is being ended may still write to `into`."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from raymesh.errors import RaymeshError

_VERDICT_SECONDS = 10.0
"""Only a coordinator that has frozen takes this long to say whether the ranks write."""


class WriteGuard:
    """A failure stops the writing. A cancellation lets it finish, if it has been promised.

    Whoever cancels gets no error that could tell of a half-written `into`, and the other ranks of
    a fetch may be writing the new version already.
    """

    def __init__(self) -> None:
        self._touched = False
        self._written = 0
        self._promised = False
        self._stopped = False
        self._writers: set[int] = set()
        self._changed = threading.Condition()

    def promise(self) -> None:
        """To write, if every rank is ready to."""
        with self._changed:
            self._refuse_if_stopped()
            self._promised = True

    def settle(self, written: int) -> None:
        """The promise is over: that version is written, or with 0, none was to be."""
        with self._changed:
            self._promised, self._written = False, written
            self._changed.notify_all()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with self._changed:
            self._refuse_if_stopped()
            self._touched = True
            self._writers.add(threading.get_ident())
        try:
            yield
        finally:
            with self._changed:
                self._writers.remove(threading.get_ident())
                self._changed.notify_all()

    def stop(self) -> None:
        """Waits for the windows under way, which take a few milliseconds."""
        with self._changed:
            self._stopped, self._promised = True, False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._writers <= {threading.get_ident()})

    def stop_after_promise(self, withdraw: Callable[[], object]) -> None:
        """`withdraw` fails the fetch on every rank, unless they have all promised first."""
        with self._changed:
            if not self._promised:
                self._stopped = True
                return
        withdraw()
        with self._changed:
            self._changed.wait_for(lambda: self._touched or not self._promised, _VERDICT_SECONDS)
            self._changed.wait_for(lambda: not (self._touched and self._promised))
            self._stopped = True

    def describe(self) -> str:
        if self._written:
            return f"`into` holds all of version {self._written}."
        return "`into` may be partly written." if self._touched else "`into` was not touched."

    def _refuse_if_stopped(self) -> None:
        if self._stopped:
            raise RaymeshError("the fetch has ended")
