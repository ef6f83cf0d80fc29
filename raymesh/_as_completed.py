"""`raymesh.as_completed`: futures in the order in which they end."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from raymesh._event_loop import refuse_to_block
from raymesh._future import Future, finish
from raymesh.errors import ConfigError

T = TypeVar("T")


def as_completed(futures: Iterable[Future[T]], timeout: float | None = None) -> "Completions[T]":
    """Yield each future once it has ended, to `for` or `async for`.

    `TimeoutError` is raised if some haven't after `timeout` seconds from this call. They go on.
    """
    if isinstance(futures, Future) or not isinstance(futures, Iterable):
        raise ConfigError(f"as_completed takes a list of futures, not {futures!r:.80}")
    if timeout is not None and not isinstance(timeout, int | float):
        raise ConfigError(f"timeout is a number of seconds or None, not {timeout!r:.80}")
    listed = list(futures)
    for future in listed:
        if not isinstance(future, Future):
            raise ConfigError(f"as_completed takes raymesh's futures, not {future!r:.80}")
    return Completions(listed, timeout)


class _Ended(deque[Future[Any]]):
    """Apart from its iterator, which the futures' callbacks must not keep alive."""

    arrival: Future[None] | None = None

    def __call__(self, future: Future[Any]) -> None:
        self.append(future)
        if (arrival := self.arrival) is not None:
            finish(arrival, None)

    def __eq__(self, other: object) -> bool:
        return self is other


class Completions(Generic[T]):
    def __init__(self, futures: list[Future[T]], timeout: float | None) -> None:
        self._left = dict.fromkeys(futures)
        self._count, self._timeout, self._began = len(self._left), timeout, time.monotonic()
        self._ended = _Ended()
        for future in self._left:
            future._notify(self._ended)  # noqa: SLF001

    def __iter__(self) -> "Completions[T]":
        return self

    def __next__(self) -> Future[T]:
        if not self._left:
            raise StopIteration
        while arrival := self._expect():
            refuse_to_block("as_completed would block the event loop: use `async for`")
            try:
                arrival.result(self._seconds_left())
            except TimeoutError:
                raise self._overdue() from None
        return self._pop()

    def __aiter__(self) -> "Completions[T]":
        return self

    async def __anext__(self) -> Future[T]:
        if not self._left:
            raise StopAsyncIteration
        while arrival := self._expect():
            try:
                async with asyncio.timeout(self._seconds_left()):
                    await arrival
            except TimeoutError:
                raise self._overdue() from None
        return self._pop()

    def __repr__(self) -> str:
        return f"<raymesh.as_completed: {len(self._left)} of {self._count} futures left>"

    def __del__(self) -> None:
        for future in self._left:
            future._stop_notifying(self._ended)  # noqa: SLF001

    def _expect(self) -> Future[None] | None:
        """What to wait for, unless a future has ended already."""
        arrival = self._ended.arrival = Future()
        return None if self._ended else arrival

    def _pop(self) -> Future[T]:
        del self._left[future := self._ended.popleft()]
        future.done()  # A `recv` then counts as seen.
        return future

    def _seconds_left(self) -> float | None:
        return None if self._timeout is None else self._began + self._timeout - time.monotonic()

    def _overdue(self) -> TimeoutError:
        for future in self._left:
            future._note_timeout()  # noqa: SLF001
        left = f"{len(self._left)} of {self._count} futures"
        return TimeoutError(f"{left} didn't end in {self._timeout:g} s, and go on")
