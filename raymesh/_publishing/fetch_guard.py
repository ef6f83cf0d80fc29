"""Settles between threads whether a fetch that is being ended may still write to `into`."""

from collections.abc import Callable

from raymesh._memory.write_guard import WriteGuard
from raymesh.errors import RaymeshError

_VERDICT_SECONDS = 10.0
"""Only a coordinator that has frozen takes this long to say whether the ranks write."""


class FetchGuard(WriteGuard):
    """A failure stops the writing. A cancellation lets it finish, if it has been promised.

    Whoever cancels gets no error that could tell of a half-written `into`, and the other ranks of
    a fetch may be writing the new version already.
    """

    _written = 0
    _promised = False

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

    def stop(self) -> None:
        with self._changed:
            self.stopped, self._promised = True, False
            self._changed.notify_all()
        super().stop()

    def stop_after_promise(self, withdraw: Callable[[], object]) -> None:
        """`withdraw` fails the fetch on every rank, unless they have all promised first."""
        with self._changed:
            if not self._promised:
                self.stopped = True
                return
        withdraw()
        with self._changed:
            self._changed.wait_for(lambda: self.writes or not self._promised, _VERDICT_SECONDS)
            self._changed.wait_for(lambda: not (self.writes and self._promised))
            self.stopped = True

    def describe(self) -> str:
        if self._written:
            return f"`into` holds all of version {self._written}."
        return "`into` may be partly written." if self.writes else "`into` was not touched."

    def _refuse_if_stopped(self) -> None:
        if self.stopped:
            raise RaymeshError("the fetch has ended")
