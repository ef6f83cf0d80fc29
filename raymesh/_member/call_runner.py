"""Runs calls in each caller's order: async ones on the loop, plain ones on a single thread."""

import asyncio
import difflib
import inspect
import os
import queue
import sys
import threading
import traceback
import types
from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from raymesh import _fork
from raymesh._event_loop import on_loop, wake
from raymesh._future import FINISHED, Future, block_anywhere, fail, ignore_failure
from raymesh._member import payloads
from raymesh._member.failure import failure_of
from raymesh.errors import ConfigError, RaymeshError
from raymesh.transport._facade import Address

T = TypeVar("T")

_GENERATORS = (types.GeneratorType, types.AsyncGeneratorType)


class Recallable(Protocol):
    def recall(self) -> list[Any]: ...


def refuse_generator(function: Any) -> None:
    """Takes a function, or what one has returned."""
    if (
        isinstance(function, _GENERATORS)
        or inspect.isgeneratorfunction(function)
        or inspect.isasyncgenfunction(function)
    ):
        raise ConfigError(
            f"{getattr(function, '__name__', 'the function')}() is a generator, and a call has one "
            "result. Return a list, call once for each item, or pass the items on with me.send()."
        )


def check_method(cls: type, name: str) -> None:
    if not callable(method := getattr(cls, name, None)):
        methods = [each for each in dir(cls) if callable(getattr(cls, each, None))]
        similar = difflib.get_close_matches(name, methods, n=1)
        hint = f". Did you mean {similar[0]!r}?" if similar else ""
        raise ConfigError(f"{cls.__name__} has no method {name!r}{hint}")
    refuse_generator(method)


@dataclass(eq=False)
class Call:
    task: "asyncio.Task[Any] | None" = None
    plain: bool = False
    shared: str = ""
    """The same on every rank of a `group.call`."""
    counts: dict[int, dict[Any, Any]] = field(default_factory=dict)
    """Of what it has done together with the other ranks, by generation."""
    started: bool = False
    ended: bool = False
    cancelled: bool = False
    error: RaymeshError | None = None
    group_error: RaymeshError | None = None
    """Like `error`, but only for what needs the other ranks."""
    waits: dict[Future[Any], bool] = field(default_factory=dict)
    """With whether each needs the other ranks."""
    blocked_on: Future[Any] | None = None
    batch: Recallable | None = None
    owned: dict[Future[Any], bool] = field(default_factory=dict)
    """Its pending puts, takes and collectives, with whether each is a take."""

    def interrupt(self, error: RaymeshError, *, group_only: bool = False) -> None:
        """Fail what this call waits for in the mesh, now and from now on. Runs on any thread."""
        self.group_error = self.group_error or error
        if not group_only:
            self.error = self.error or error
        for wait, in_group in self.waits.copy().items():
            if in_group or not group_only:
                fail(wait, error)

    def cancel(self) -> None:
        self.cancelled = True
        for operation in self.owned.copy():
            operation.cancel()
        if self.task is not None and (rendezvous := self.blocked_on) is not None:
            rendezvous.cancel()  # It blocks the loop, which cancelling the task needs.

    def end_takes(self) -> None:
        """Its code has been left, so their values would reach nobody."""
        for operation, is_take in self.owned.copy().items():
            if is_take:
                fail(ignore_failure(operation), RaymeshError("the call that made this take ended"))


_current: ContextVar[Call | None] = ContextVar("raymesh call", default=None)


def interruptible(in_group: bool, start: Callable[..., Future[T]], *args: Any) -> Future[T]:
    """Start an operation that fails when the running call is interrupted."""
    call = _current.get()
    if call is None or call.ended:
        return start(*args)
    # Not even started, since it might meet the calls of a later generation.
    future: Future[T] = Future() if in_group and call.group_error else start(*args)
    if future is not FINISHED:
        _watch(call, in_group, future)
    return future


def fail_with_call(in_group: bool, future: Future[Any]) -> None:
    """The same for an operation that has started."""
    if (call := _current.get()) is not None and not call.ended:
        _watch(call, in_group, future)


def end_with_call(operation: Future[T], *, is_take: bool = False) -> Future[T]:
    """For an operation that would otherwise wait, or consume, for a caller who has given up."""
    if (call := _current.get()) is not None and not call.ended:
        call.owned[operation] = is_take
        operation.add_done_callback(call.owned.pop)
        if call.cancelled:
            operation.cancel()
    return operation


def current_call() -> Call | None:
    return _current.get()


def current_group_call() -> Call | None:
    """Also in a task that has outlived it."""
    call = _current.get()
    return call if call is not None and call.shared else None


def _watch(call: Call, in_group: bool, future: Future[Any]) -> None:
    call.waits[future] = in_group
    future.add_done_callback(call.waits.pop)
    if error := call.group_error if in_group else call.error:
        fail(future, error)


def watch_other_ranks() -> Future[None]:
    """Fails when another rank's failure ends the running call. Cancel it once it isn't needed."""
    return ignore_failure(interruptible(True, Future))


def block_on(rendezvous: Future[T]) -> T:
    """Also on the member's loop, since other threads end a rendezvous or interrupt it."""
    call = _current.get() or Call()
    call.blocked_on = rendezvous
    if call.cancelled:
        call.cancel()
    try:
        return block_anywhere(rendezvous)
    finally:
        call.blocked_on = None


@dataclass
class _Caller:
    """Ray may start an async actor's calls out of order, so callers number them."""

    turn: int = 0
    waiting: dict[int, "asyncio.Future[None]"] = field(default_factory=dict)
    skipped: set[int] = field(default_factory=set)
    calls: dict[int, Call] = field(default_factory=dict)
    last_plain: Call | None = None

    def advance(self) -> None:
        self.turn += 1
        while self.turn in self.skipped:
            self.skipped.remove(self.turn)
            self.turn += 1
        if waiter := self.waiting.pop(self.turn, None):
            wake(waiter)


class CallRunner:
    def __init__(self, address: Callable[[], Address]) -> None:
        self._address = address
        self._depth = _fork.depth
        self._loop = asyncio.get_running_loop()
        self._callers: defaultdict[str, _Caller] = defaultdict(_Caller)
        self._jobs: queue.SimpleQueue[tuple[Call, Callable[[], Any], asyncio.Future[Any]]]
        self._jobs = queue.SimpleQueue()
        self._unfinished_jobs = 0
        self._endings: dict[tuple[str, int], Callable[[Call], None]] = {}
        """Cancellations and interruptions of calls that may not have arrived yet."""
        self.in_plain_call = False
        threading.Thread(target=self._work, name="raymesh-member", daemon=True).start()

    async def run(
        self,
        caller_id: str,
        number: int,
        function: Callable[[], Any],
        is_async: bool,
        shared: str,
        batch: Recallable | None = None,
    ) -> Any:
        caller = self._callers[caller_id]
        if number < caller.turn or number in caller.skipped:
            return None
        call = caller.calls[number] = Call(plain=not is_async, shared=shared, batch=batch)
        pack = pack_result if batch is None else lambda answer, **_: answer
        if ending := self._endings.pop((caller_id, number), None):
            ending(call)
        try:
            if number > caller.turn:
                caller.waiting[number] = self._loop.create_future()
                await caller.waiting[number]
            if is_async and caller.last_plain is not None:
                await _until_started(caller.last_plain, call)
            caller.advance()
            if call.cancelled:
                return None
            if not is_async:
                if batch is None:  # One that a map has sent ahead must not hold up async calls.
                    caller.last_plain = call
                result = await self.on_thread(lambda: pack(function(), unless_awaitable=True), call)
                if not inspect.isawaitable(result):
                    return result
                function = lambda: result  # noqa: E731
            call.task = asyncio.current_task()
            _current.set(call)
            result = await function()
            _end_if_forked(self._depth)
            return pack(result)
        except BaseException as error:
            if not isinstance(error, GeneratorExit):  # That is only a child's garbage collection.
                _end_if_forked(self._depth, error)
            call.end_takes()
            return None if call.cancelled else failure_of(error, self._address())
        finally:
            call.ended = True
            del caller.calls[number]

    def on_thread(
        self, function: Callable[[], Any], call: Call | None = None
    ) -> "asyncio.Future[Any]":
        """Resolves to the function's result or `Failure`."""
        result = self._loop.create_future()
        self._unfinished_jobs += 1
        self._jobs.put((call or Call(), function, result))
        return result

    @property
    def is_thread_free(self) -> bool:
        return not self._unfinished_jobs

    def cancel(self, caller_id: str, number: int) -> None:
        """Also stands in for a call that will never arrive, which would block the later ones."""
        self._end(caller_id, number, Call.cancel)

    def interrupt(self, caller_id: str, number: int, error: RaymeshError) -> None:
        self._end(caller_id, number, lambda call: call.interrupt(error))

    def recall(self, caller_id: str, number: int) -> list[Any] | None:
        call = caller.calls.get(number) if (caller := self._callers.get(caller_id)) else None
        return call.batch.recall() if call and call.batch else None

    def interrupt_plain(self, error: RaymeshError, *, group_only: bool = False) -> None:
        for caller in list(self._callers.values()):
            for call in list(caller.calls.values()):
                if call.plain:
                    call.interrupt(error, group_only=group_only)

    def _end(self, caller_id: str, number: int, ending: Callable[[Call], None]) -> None:
        """Runs beside the loop, which the call may be blocking, or be about to."""
        if self._endings.get((caller_id, number)) is not Call.cancel:
            self._endings[caller_id, number] = ending
        if (caller := self._callers.get(caller_id)) and (call := caller.calls.get(number)):
            ending(call)
        on_loop(self._loop, self._end_on_loop, caller_id, number)

    def _end_on_loop(self, caller_id: str, number: int) -> None:
        caller, key = self._callers[caller_id], (caller_id, number)
        call = caller.calls.get(number)
        if call is None and number >= caller.turn and number not in caller.skipped:
            if self._endings.get(key) is not Call.cancel:
                return  # An interrupted call still runs, and finds the error waiting for it.
            if number == caller.turn:
                caller.advance()
            else:
                caller.skipped.add(number)
        self._endings.pop(key, None)
        if call is not None and call.cancelled and call.task is not None:
            call.task.cancel()

    def _work(self) -> None:
        while True:
            self._do(*self._jobs.get())

    def _do(self, call: Call, function: Callable[[], Any], result: "asyncio.Future[Any]") -> None:
        _current.set(call)
        call.started = True
        try:
            try:
                self.in_plain_call = True
                outcome = None if call.cancelled else function()
            finally:
                self.in_plain_call = False
        except BaseException as error:
            _end_if_forked(self._depth, error)
            call.end_takes()
            outcome = failure_of(error, self._address())
        _end_if_forked(self._depth)
        self._loop.call_soon_threadsafe(self._finish_job, result, outcome)

    def _finish_job(self, result: "asyncio.Future[Any]", outcome: Any) -> None:
        self._unfinished_jobs -= 1
        if not result.done():
            result.set_result(outcome)


def pack_result(result: Any, *, unless_awaitable: bool = False) -> Any:
    if unless_awaitable and inspect.isawaitable(result):
        return result
    if isinstance(result, _GENERATORS):
        refuse_generator(result)
    return payloads.snapshot(payloads.pack(result))  # The next call may start before Ray copies it.


def _end_if_forked(depth: int, error: BaseException | None = None) -> None:
    """A child of `os.fork` that leaves the method must not go on as a second member."""
    if depth != _fork.depth:
        code = error.code if isinstance(error, SystemExit) else error
        if isinstance(code, BaseException):
            traceback.print_exception(code)
        sys.stdout.flush()
        os._exit(code if isinstance(code, int) else code is not None)


async def _until_started(earlier: Call, call: Call) -> None:
    # Polled, because waking the loop would hand it the GIL just before the earlier call begins.
    pause = 0.0002
    while not (earlier.started or earlier.cancelled or call.cancelled):
        await asyncio.sleep(pause)
        pause = min(2 * pause, 0.05)
