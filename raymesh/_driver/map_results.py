"""What `group.map` returns. It draws the items and opens the results on its consumer's thread."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from typing import Any

from raymesh import _fork
from raymesh._driver.map_dispatcher import MapDispatcher, MapItem, MapOutcome
from raymesh._driver.supervisor import GroupSupervisor
from raymesh._event_loop import refuse_to_block
from raymesh._future import Future, finish, ignore_failure
from raymesh._log import Log
from raymesh._member import payloads
from raymesh._tasks import TaskOwner
from raymesh.errors import ConfigError, MemberLostError, RaymeshError

_WINDOW = 64
"""For each member, how many items may be drawn and not yet yielded, behind one that is slow."""
_HELD_BYTES = 256 * 1024 * 1024
_DRAWING_SECONDS = 0.002
"""A result that is ready waits no longer than this, and one more item, for a slow iterator."""
_END: Any = object()
_PENDING: Any = object()


class MapResults:
    """Each loop over it has an iterator of its own, whose end cancels the rest."""

    def __init__(
        self,
        supervisor: GroupSupervisor,
        fn: Callable[..., Any] | str,
        items: Iterable[Any] | AsyncIterable[Any],
        ordered: bool,
        max_failures: int,
    ) -> None:
        if ordered not in (True, False):
            raise ConfigError(f"ordered is True or False, not {ordered!r:.80}")
        if isinstance(max_failures, bool) or not isinstance(max_failures, int) or max_failures < 0:
            raise ConfigError(f"max_failures is a whole number from 0 up, not {max_failures!r:.80}")
        if not (isinstance(items, Iterable | AsyncIterable) or hasattr(items, "__getitem__")):
            raise ConfigError(f"map takes an iterable of items, not {items!r:.80}")
        self._window = _MapWindow(supervisor, fn, ordered, max_failures)
        self._items: Any = items
        self._source: Iterator[Any] | _AsyncSource | None = None

    def __iter__(self) -> Iterator[Any]:
        return _MapLoop(self)

    def __aiter__(self) -> AsyncIterator[Any]:
        return _MapLoop(self)

    def __next__(self) -> Any:
        window = self._window
        refuse_to_block("map would block the event loop: use `async for`")
        if isinstance(self._items, AsyncIterable) and (
            isinstance(self._source, _AsyncSource) or not isinstance(self._items, Iterable)
        ):
            raise ConfigError("the items of this map are an async iterable: use `async for`")
        with window.closed_on_error():
            while True:
                self._draw()
                if (news := window.expect()) is None:
                    break
                news.result()
            if (result := window.pop()) is _END:
                raise StopIteration
        return result

    async def __anext__(self) -> Any:
        window = self._window
        if self._source is None and isinstance(self._items, AsyncIterable):
            self._source = _AsyncSource(aiter(self._items), window)
        with window.closed_on_error():
            while True:
                self._draw()
                if (news := window.expect()) is None:
                    break
                await news
            if (result := window.pop()) is _END:
                raise StopAsyncIteration
        return result

    def _draw(self) -> None:
        if self._source is None:
            self._source = iter(self._items)
        for _ in self._window.room():
            with self._window.drawing():
                if (item := next(self._source, _END)) is not _PENDING:
                    self._window.add(item)

    def close(self) -> None:
        """Cancel the rest."""
        if hasattr(self, "_window"):  # Its constructor may have raised.
            self._window.close()

    def __del__(self) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<raymesh.Group.map: {self._window}>"


class _AsyncSource:
    """Awaits each item in a task, so that results don't wait for it."""

    def __init__(self, items: AsyncIterator[Any], window: "_MapWindow") -> None:
        self._items, self._window = items, window
        self._tasks = TaskOwner(asyncio.get_running_loop(), Log().task_failed)

    def __next__(self) -> Any:
        async def draw() -> Any:
            return await anext(self._items, _END)

        window = self._window
        if (drawn := window.coming) is None:
            window.coming = ignore_failure(self._tasks.launch(draw()))
            window.coming.add_done_callback(lambda _: window.on_news())
            return _PENDING
        window.coming = None
        return drawn.result()


class _MapLoop:
    """Python drops a loop's iterator as the loop is left, be it `for` or `async for`."""

    def __init__(self, results: MapResults) -> None:
        self._results = results

    def __iter__(self) -> "_MapLoop":
        return self

    def __next__(self) -> Any:
        return next(self._results)

    def __aiter__(self) -> "_MapLoop":
        return self

    async def __anext__(self) -> Any:
        return await anext(self._results)

    def close(self) -> None:
        self._results.close()

    __del__ = close


class _MapWindow:
    """The items that have been drawn and not yet yielded."""

    def __init__(
        self,
        supervisor: GroupSupervisor,
        fn: Callable[..., Any] | str,
        ordered: bool,
        max_failures: int,
    ) -> None:
        callee = supervisor.current.actors[0].callee
        assert callee is not None
        call = callee.pack(fn, (), {}, is_for_map=True)._replace(map_id=secrets.token_hex(8))
        self.coming: Future[Any] | None = None
        """The next item of an async iterable."""
        self._supervisor, self._ordered, self._name = supervisor, ordered, call.name
        self._dispatcher = MapDispatcher(supervisor, call, max_failures, self.on_news)
        self._ready: dict[int, MapOutcome] = {}
        self._drawn = self._yielded = self._held_bytes = 0
        self._sizes: dict[int, int] = {}
        self._is_exhausted = self._closed = self._is_dispatch_due = False
        self._last_error: Exception | None = None
        """That of drawing, which is raised after the earlier items' results."""
        self._news: Future[None] = Future()

    def __str__(self) -> str:
        return f"{self._name}() on group {self._supervisor.name!r}, {self._yielded} results so far"

    def room(self) -> Iterator[None]:
        """Yields for as long as another item should be drawn."""
        _fork.refuse_in_child(self._supervisor.session.depth)
        began = time.monotonic()
        while self._has_room():
            yield
            if self._is_ready() and time.monotonic() - began > _DRAWING_SECONDS:
                return

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._is_exhausted, self._last_error = True, error

    def add(self, item: Any) -> None:
        if item is _END:
            self._is_exhausted = True
            return
        try:
            payload = payloads.pack(item)
        except Exception as error:
            raise ConfigError(f"item {self._drawn} of map can't be sent: {error}") from error
        self._sizes[self._drawn] = size = payloads.size_of(payload)
        self._dispatcher.drawn.append(MapItem(self._drawn, payload, size))
        self._drawn, self._held_bytes = self._drawn + 1, self._held_bytes + size
        if self._dispatcher.wants_items and not self._is_dispatch_due:
            self._is_dispatch_due = True
            self._supervisor.session.loop.call_soon_threadsafe(self._dispatch)

    def expect(self) -> Future[None] | None:
        """What to wait for, unless `pop` has something to give."""
        if self._closed or self._is_ready() or self._is_complete():
            return None
        news = self._news = Future()
        is_refreshing = bool(self._supervisor.refreshes)
        is_deserted = not self._dispatcher.members() and self._dispatcher.is_idle
        if self._is_ready() or self._has_room():
            finish(news, None)
        elif failure := self._supervisor.session.failure or self._supervisor.failure:
            raise failure
        elif is_deserted and not is_refreshing and not self._dispatcher.outcomes:
            last = self._supervisor.current.actors[-1].error()
            text = f"map has no member of group {last.group!r} left. The last: {last}"
            raise MemberLostError(text, last.group, last.rank)
        return news

    def pop(self) -> Any:
        if error := self._last_error if self._is_complete() else None:
            self._last_error = None
            raise error
        if self._is_complete():
            return _END
        if self._closed:
            raise RaymeshError("this map was cancelled when the loop over it was left")
        outcome = self._ready.pop(self._yielded if self._ordered else next(iter(self._ready)))
        self._yielded, self._held_bytes = self._yielded + 1, self._held_bytes - outcome.size
        try:
            if outcome.callee is None:
                raise outcome.result
            return outcome.callee.open(outcome.result)
        except RaymeshError as error:
            error.add_note(f"That was for item {outcome.index} of map.")
            raise

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if not self._closed and not self._supervisor.session.is_inherited:
            self._closed = True
            self._supervisor.session.loop.call_soon_threadsafe(self._release)

    def _release(self) -> None:
        self._dispatcher.close()
        if (coming := self.coming) is not None:
            coming.cancel()
        self.on_news()

    def _has_room(self) -> bool:
        if self._closed or self._is_exhausted or (self.coming and not self.coming.done()):
            return False
        members, ahead = len(self._supervisor.current.actors), self._drawn - self._yielded
        enough = 3 * members * self._dispatcher.batch_size
        if self._held_bytes > _HELD_BYTES:
            return ahead <= members
        if self._is_ready():  # The consumer is behind, so more would only go stale.
            return ahead <= enough
        return ahead - len(self._ready) < enough and ahead < members * _WINDOW

    def _is_ready(self) -> bool:
        outcomes = self._dispatcher.outcomes
        while outcomes:
            outcome = outcomes.popleft()
            self._ready[outcome.index] = outcome
            self._held_bytes += outcome.size - self._sizes.pop(outcome.index)
        return self._yielded in self._ready if self._ordered else bool(self._ready)

    def _is_complete(self) -> bool:
        return self._is_exhausted and self._yielded == self._drawn

    def _dispatch(self) -> None:
        self._is_dispatch_due = False
        self._dispatcher.dispatch()
        if self._dispatcher.is_idle:  # The last member may have gone meanwhile.
            self.on_news()

    def on_news(self) -> None:
        finish(self._news, None)
