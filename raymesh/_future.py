"""One result type for scripts, notebooks and async code."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from raymesh import _fork, _reports
from raymesh._event_loop import on_loop, refuse_to_block, running_loop, wake
from raymesh._log import Log
from raymesh._public_names import public
from raymesh._reports import Phrase, start_reporting, text_of, waits

T = TypeVar("T")

_PENDING, _FINISHED, _FAILED, _CANCELLED = "pending", "finished", "failed", "cancelled"
_lock = threading.RLock()  # Reentrant, because a finalizer may settle a future at any point.


@public
class Future(Coroutine[Any, Any, T]):
    """An operation that has already started: `await` it, or call `result()` from plain code."""

    _state = _PENDING
    _outcome: Any = None
    _retrieved = False
    _undo: Callable[[T], object] | None = None
    """Takes back a result whose await was cancelled before it could deliver it."""
    _is_unattended = False
    _is_awaited = False
    _before_end: Callable[[], object] | None = None
    _before_wait: "Callable[[Future[Any]], object] | None" = None

    def __init__(self, waiting_for: Phrase | None = None, log: Log | None = None) -> None:
        self._callbacks: list[Callable[[Future[T]], object]] = []
        self._waiting_for, self._log = waiting_for, log
        self._depth = _fork.depth
        if waiting_for is not None:
            waits[self] = [waiting_for, log]
            start_reporting()

    def result(self, timeout: float | None = None) -> T:
        """Block until the operation ends. A time-out leaves it running; Ctrl-C cancels it."""
        self._wait("result", timeout)
        return self._unwrap()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Block as `result` does, and give the error that it would raise, or `None`."""
        self._wait("exception", timeout)
        return failure_in(ignore_failure(self))

    def cancel(self) -> bool:
        """Cancel the operation, unless it has ended. Returns whether it is now cancelled."""
        if self._depth == _fork.depth:  # A child's clean-up must leave its parent's calls alone.
            self._settle(_CANCELLED, None)
        return self._state is _CANCELLED

    def cancelled(self) -> bool:
        return self._state is _CANCELLED

    def done(self) -> bool:
        return self._state is not _PENDING

    def add_done_callback(self, callback: Callable[["Future[T]"], object]) -> None:
        """Call `callback(future)` on the thread that ends the operation, or now if it has ended."""
        with _lock:
            if self._state is _PENDING:
                self._callbacks.append(callback)
                return
        callback(self)

    def __await__(self) -> Generator[Any, None, T]:
        if self._before_wait is not None and self._state is _PENDING:
            self._before_wait(self)
        if self._state is _PENDING:
            try:
                yield from self._waiter()
            except asyncio.CancelledError:
                self._abandon()
                raise
        return self._unwrap()

    # Being a coroutine lets asyncio run this as a task. A wrapper task that is cancelled before
    # its first step would never reach `__await__`, and the operation would go on unseen.

    def send(self, _value: Any, /) -> Any:
        if self._state is _PENDING:
            return next(self._waiter().__await__(), None)
        raise StopIteration(self._unwrap())

    def throw(self, error: Any, *_details: Any) -> Any:
        self._abandon()
        raise error

    def close(self) -> None:
        self.cancel()

    def __repr__(self) -> str:
        if self._state is _PENDING and self._waiting_for:
            return f"<Future waiting for {text_of(self._waiting_for)}>"
        return f"<Future {self._state}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Future can't be sent: await it, or call its result()")

    def __del__(self) -> None:
        if self._state is _FAILED and not self._retrieved:
            _reports.reporter.report_failure(self._log, self._outcome, time.monotonic())

    # `as_completed` uses the next three, which the future of a `recv` or `take` overrides.

    def _notify(self, callback: Callable[["Future[T]"], object]) -> None:
        self._is_awaited = True
        self.add_done_callback(callback)

    def _stop_notifying(self, callback: Callable[["Future[T]"], object]) -> None:
        self._is_awaited = False
        remove_done_callback(self, callback)

    def _note_timeout(self) -> None:
        pass

    def _wait(self, method: str, timeout: float | None) -> None:
        if self._state is _PENDING:
            _fork.refuse_in_child(self._depth)
            refuse_to_block(
                f"{method}() would block the event loop that it waits on: await instead"
            )
            self._block(timeout)
        if self._state is _CANCELLED:
            raise concurrent.futures.CancelledError

    def _settle(self, state: str, outcome: Any, first: Callable[[], object] | None = None) -> bool:
        if (before := self._before_end) is not None:
            before()
            self._before_end = None  # A cycle through it would delay the result's release.
        with _lock:
            if self._state is not _PENDING:
                return False
            self._outcome, self._state = outcome, state
            callbacks, self._callbacks = self._callbacks, []
            waits.pop(self, None)
            self._waiting_for = None  # It may name a meeting, which refers back to this future.
        if first is not None:
            first()
        for callback in callbacks:
            try:
                callback(self)
            except (Exception, SystemExit) as error:
                (self._log or Log()).warning("a done callback raised", error=repr(error))
        return True

    def _unwrap(self) -> T:
        self._retrieved, self._undo = True, None
        if self._state is _CANCELLED:
            raise asyncio.CancelledError
        if self._state is _FAILED:
            raise self._outcome
        return self._outcome  # type: ignore[no-any-return]

    def _abandon(self) -> None:
        undo = None if self.cancel() or self._retrieved else self._undo
        if undo is not None and self._state is _FINISHED:
            self._state = _CANCELLED  # Or its result could be taken here and from where it goes.
            self._undo = None
            undo(self._outcome)

    def _block(self, timeout: float | None) -> None:
        lock = threading.Lock()
        lock.acquire()

        def release(_: object) -> None:
            lock.release()

        self._is_awaited = True
        self.add_done_callback(release)
        try:
            opened = lock.acquire(
                timeout=-1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
            )
        except KeyboardInterrupt:
            self._abandon()
            raise
        if not opened:
            with _lock:
                if self._state is _PENDING:
                    self._callbacks.remove(release)
                    self._is_awaited = False
                    raise TimeoutError(f"{self!r} didn't end in {timeout:g} s, and goes on")

    def _waiter(self) -> "asyncio.Future[None]":
        if self._depth != _fork.depth:
            _fork.refuse_in_child(self._depth)
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[None] = asyncio.Future(loop=loop)

        def on_done(_: object) -> None:
            if running_loop() is not loop:
                on_loop(loop, wake, waiter)
            elif not waiter.done():
                waiter.set_result(None)

        self._is_awaited = True
        self.add_done_callback(on_done)
        return waiter


def finish(future: Future[T], value: T) -> bool:
    """Whether this ended it. These are functions because they are not for a future's user."""
    return future._settle(_FINISHED, value)


def fail(future: Future[Any], error: BaseException) -> bool:
    return future._settle(_FAILED, error)


def deliver(future: Future[T], value: T, undo: Callable[[T], object] | None) -> None:
    """Finish it, and have `undo` take the value back if a cancellation comes between."""
    future._undo = undo
    if not future._settle(_FINISHED, value) and undo is not None:
        future._undo = None
        undo(value)


def try_to_deliver(
    future: Future[T], value: T, undo: Callable[[T], object], consume: Callable[[], object]
) -> bool:
    """The same for a value that stays where it is if the future has ended already.

    Otherwise `consume` runs before the future's callbacks.
    """
    future._undo = undo
    if future._settle(_FINISHED, value, consume):
        return True
    future._undo = None
    return False


def abandon(future: Future[Any]) -> None:
    """Cancel it, or have its result taken back if nobody has asked for that."""
    future._abandon()


def reopen(future: Future[Any]) -> bool:
    """Make it pending again, unless its result has been asked for. Returns whether it now is."""
    with _lock:
        if future._state is not _FINISHED or future._undo is None or future._retrieved:
            return False
        future._state = _PENDING
        future._outcome = future._undo = None
    return True


def is_awaited(future: Future[Any]) -> bool:
    """Whether a thread or a task waits for it, rather than going on with other work."""
    return future._is_awaited


def is_retrieved(future: Future[Any]) -> bool:
    return future._retrieved


def keep_result(future: Future[Any]) -> None:
    """Its result counts as seen, and is never taken back."""
    future._undo = None


def is_kept(future: Future[Any]) -> bool:
    """Whether it has a result that can no longer be taken back."""
    return future._state is _FINISHED and future._undo is None


def set_unattended(future: Future[Any], is_unattended: bool) -> None:
    """An unattended future has timed out, so its result may be taken back much later."""
    future._is_unattended = is_unattended


def is_unattended(future: Future[Any]) -> bool:
    return future._is_unattended


def before_end(future: Future[Any], callback: Callable[[], object]) -> None:
    """Each attempt to end it first calls this, so before anybody can see that it has ended."""
    future._before_end = callback


def before_wait(future: Future[Any], callback: Callable[[Future[Any]], object]) -> None:
    """An `await` first calls this, which may end the future and so save it the wait."""
    future._before_wait = callback


def remove_done_callback(future: Future[T], callback: Callable[[Future[T]], object]) -> None:
    with _lock:
        if callback in future._callbacks:
            future._callbacks.remove(callback)


def has_failed(future: Future[Any]) -> bool:
    return future._state is _FAILED


def failure_in(future: Future[Any]) -> BaseException | None:
    """What awaiting it would raise. This doesn't count as retrieving it."""
    if future._state is _CANCELLED:
        return asyncio.CancelledError()
    error: BaseException | None = future._outcome if future._state is _FAILED else None
    return error


def ignore_failure(future: Future[T]) -> Future[T]:
    """Don't warn if it fails and nobody looks."""
    future._retrieved = True
    return future


def watch(future: Future[T], waiting_for: Phrase, log: Log) -> Future[T]:
    """Report it if it takes long, or if it fails and nobody looks."""
    with _lock:
        future._waiting_for, future._log, future._retrieved = waiting_for, log, False
        if future._state is _PENDING:
            waits[future] = [waiting_for, log]
    start_reporting()
    return future


async def shield(future: Future[T]) -> T:
    """Await it, but leave it running if the caller is cancelled."""
    if not ignore_failure(future).done():
        await future._waiter()
    return future._unwrap()


async def until_ended(futures: Iterable[Future[Any]]) -> None:
    """However they end. Cancelling the caller leaves them running."""
    for future in futures:
        if not future.done():
            await future._waiter()


def all_of(futures: Sequence[Future[Any]]) -> Future[None]:
    """Finishes when all have, or ends as the first that doesn't. Its end cancels the rest."""
    outcome: Future[None] = Future()
    finished = itertools.count(1)

    def on_end(future: Future[Any]) -> None:
        if future._state is not _FINISHED:
            outcome._settle(future._state, future._outcome)
        elif next(finished) == len(futures):
            finish(outcome, None)

    outcome.add_done_callback(lambda _: [future.cancel() for future in futures])
    for future in futures:
        ignore_failure(future).add_done_callback(on_end)
    return outcome if futures else FINISHED


def block_anywhere(future: Future[T]) -> T:
    """`result()` even on an event loop, for a future that another thread ends."""
    future._block(None)
    return future.result()


FINISHED: Future[None] = Future()
finish(FINISHED, None)


def chain(source: Future[T], target: Future[T], *, cancel: bool = True) -> None:
    """End `target` as `source` ends. With `cancel`, ending `target` first cancels `source`."""
    ignore_failure(source)
    # A callback that named `source` would keep it and `target` in a cycle, if it never ends.
    source.add_done_callback(lambda ended: target._settle(ended._state, ended._outcome))
    if cancel:
        target.add_done_callback(lambda _: source.cancel())


@contextlib.contextmanager
def waiting(what: str, log: Log) -> Iterator[None]:
    """Have the block reported if it takes long."""
    wait: Future[None] = Future(what, log)
    try:
        yield
    finally:
        wait.cancel()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # Another thread may have held it.


_fork.after_fork(_after_fork)
