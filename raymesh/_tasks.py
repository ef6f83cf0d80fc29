"""Work in the background, each piece with an owner that ends it and hears of its errors."""

import asyncio
import contextlib
import contextvars
import functools
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

import anyio
from anyio.abc import TaskGroup

from raymesh._event_loop import forbid_blocking, on_loop, running_loop, wake
from raymesh._future import Future, deliver, fail, finish, ignore_failure
from raymesh.errors import RaymeshError

T = TypeVar("T")

_parents: set["asyncio.Task[None]"] = set()  # A loop holds its tasks only weakly.


class _Operation(NamedTuple):
    work: Coroutine[Any, Any, Any]
    outcome: Future[Any]
    undo: Callable[[Any], object] | None
    awaited: bool


class TaskOwner:
    """The task group of a peer, an actor or a driver, which callbacks and other threads can use.

    Closing it cancels its tasks. One task's error leaves the others running: it goes to that
    task's caller, or else to `on_error`. Tasks inherit no context variables.

    anyio may only be used from within a task. So work that comes from a callback is queued, and
    the group's parent task starts it.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop, on_error: Callable[[BaseException], object]
    ) -> None:
        self.loop = loop
        self.closed = False
        self._on_error = on_error
        self._error: BaseException | None = None
        self._outcomes: set[Future[Any]] = set()
        self._queued: deque[_Operation] = deque()
        # anyio's group needs a parent task. There is one only while there is work, so that an
        # idle peer costs nothing.
        self._parent: asyncio.Task[None] | None = None
        self._group: TaskGroup | None = None
        self._news: asyncio.Future[None] | None = None
        """Wakes the parent when work is queued, the last task ends, or the owner is closed."""

    def launch(
        self,
        work: Coroutine[Any, Any, T],
        future: Future[T] | None = None,
        undo: Callable[[T], object] | None = None,
    ) -> Future[T]:
        """Run `work` for a caller who takes its result. Ending the future early cancels it.

        `undo` gets a result that its caller, being cancelled, will never see.
        """
        outcome: Future[T] = Future() if future is None else future
        self._submit(_Operation(work, outcome, undo, True))
        return outcome

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Run `work` that nobody needs to wait for. Its error goes to `on_error`."""
        outcome: Future[T] = ignore_failure(Future())
        self._submit(_Operation(work, outcome, None, False))
        return outcome

    def close(self, error: BaseException | None = None) -> None:
        """On the loop: cancel every task, later ones too. Their futures fail with any `error`."""
        if not self.closed:
            self.closed, self._error = True, error
            for outcome in list(self._outcomes):
                self._abort(outcome)
            self._wake_parent()

    async def wait_until_idle(self) -> None:
        """Until every task has ended, with its clean-up. Not from one of those tasks."""
        while self._parent is not None:
            await asyncio.wait([self._parent])

    def _abort(self, outcome: Future[Any]) -> None:
        if self._error is None:
            outcome.cancel()
        else:
            fail(outcome, self._error)

    def _submit(self, operation: _Operation) -> None:
        if running_loop() is self.loop:
            return self._begin(operation)
        try:
            self.loop.call_soon_threadsafe(self._begin, operation)
        except RuntimeError as error:
            operation.work.close()
            problem = self._error or RaymeshError(f"the operation can't start: {error}")
            fail(operation.outcome, problem)

    def _begin(self, operation: _Operation) -> None:
        if self.closed:
            operation.work.close()
            return self._abort(operation.outcome)
        self._outcomes.add(operation.outcome)
        if self._group is not None and not self._queued and asyncio.current_task() is not None:
            self._spawn(self._group, operation)
        else:
            self._queued.append(operation)
            self._open_group()
            self._wake_parent()

    def _spawn(self, group: TaskGroup, operation: _Operation) -> None:
        try:
            contextvars.Context().run(group.start_soon, self._run, operation)
        except Exception as error:
            self._refuse(operation, error)

    def _refuse(self, operation: _Operation, error: Exception) -> None:
        operation.work.close()
        self._outcomes.discard(operation.outcome)
        self._wake_parent()
        if not (fail(operation.outcome, error) and operation.awaited):
            self._on_error(error)

    def _wake_parent(self) -> None:
        if self._news is not None:
            wake(self._news)

    def _open_group(self) -> None:
        if self._parent is None and self._queued:
            self._parent = self.loop.create_task(self._run_group(), context=contextvars.Context())
            self._parent.add_done_callback(self._on_group_end)
            _parents.add(self._parent)

    async def _run_group(self) -> None:
        try:
            async with anyio.create_task_group() as group:
                try:
                    await self._feed(group)
                finally:
                    self._group = self._news = None
        except Exception as error:
            while self._queued:
                self._refuse(self._queued.popleft(), error)

    async def _feed(self, group: TaskGroup) -> None:
        self._group = group
        while True:
            while self._queued:
                self._spawn(group, self._queued.popleft())
            if self.closed:
                return group.cancel_scope.cancel()
            if not self._outcomes:
                return
            self._news = self.loop.create_future()
            await self._news

    def _on_group_end(self, parent: "asyncio.Task[None]") -> None:
        _parents.discard(parent)
        self._parent = None
        self._open_group()  # For work that came in the turn of the loop since it ended.

    async def _run(self, operation: _Operation) -> None:
        work, outcome, undo, awaited = operation
        task = running = asyncio.current_task()

        def cancel(_: object) -> None:
            # Once, unlike a cancel scope, so that the work can still await as it cleans up.
            if running is not None:
                on_loop(self.loop, running.cancel)

        try:
            if not outcome.done():
                outcome.add_done_callback(cancel)
                try:
                    result = await work
                finally:
                    running = None
                deliver(outcome, result, undo)
        except asyncio.CancelledError:
            outcome.cancel()
        except GeneratorExit:
            raise
        except BaseException as error:
            # A RaymeshError that lost a race with a cancellation is no longer news.
            told = fail(outcome, error) or isinstance(error, RaymeshError)
            if not (awaited and told):
                self._on_error(error)
        finally:
            work.close()
            self._outcomes.discard(outcome)
            if not self._outcomes:
                self._wake_parent()
        if task is not None and task.cancelling():
            # A request may still be undelivered, and a task that ends cancelled ends its group.
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0)


async def defer_cancellation(wait: Callable[[], Awaitable[object]], timeout: float = 5.0) -> None:
    """Wait on the way out of a task. A cancellation calls `wait` again, and is raised after it."""
    deadline, cancellation = time.monotonic() + timeout, None
    while (left := deadline - time.monotonic()) > 0:
        try:
            with anyio.move_on_after(left, shield=True):
                await wait()
            break
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation is not None:
        raise cancellation


def in_thread(function: Callable[[], T], future: Future[T] | None = None) -> Future[T]:
    """For the user's code, which may never return: nothing waits for its thread, not even exit."""
    outcome: Future[T] = Future() if future is None else future

    def run() -> None:
        try:
            end = functools.partial(finish, outcome, function())
        except BaseException as error:
            end = functools.partial(fail, outcome, error)
        forbid_blocking()  # For the callbacks.
        end()

    threading.Thread(target=run, name="raymesh-user-code", daemon=True).start()
    return outcome
