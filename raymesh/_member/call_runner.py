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
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray

from raymesh import _fork
from raymesh._client.call import Call, Recallable, current, has_tasks
from raymesh._event_loop import on_loop, wake
from raymesh._group.membership import Scope
from raymesh._group.stacks import MEMBER_THREAD
from raymesh._member import payloads
from raymesh._member.failure import failure_of
from raymesh.errors import ConfigError, RaymeshError
from raymesh.transport._messaging.endpoint import Endpoint

_REMEMBERED = 4096
_GENERATORS = (types.GeneratorType, types.AsyncGeneratorType)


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


@dataclass
class _CallOrder:
    """Callers number their calls, since a large one, or one through Ray, may be overtaken."""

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
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._depth = _fork.depth
        self._loop = asyncio.get_running_loop()
        self._callers: defaultdict[str, _CallOrder] = defaultdict(_CallOrder)
        self._jobs: queue.SimpleQueue[tuple[Call, Callable[[], Any], asyncio.Future[Any]]]
        self._jobs = queue.SimpleQueue()
        self._unfinished_jobs = 0
        self._cancelled: set[tuple[str, int]] = set()
        """The callers and numbers of cancelled calls that may not have arrived yet."""
        self._group_calls: weakref.WeakValueDictionary[str, Call] = weakref.WeakValueDictionary()
        """Those that run, and those that have left an operation pending or a result unasked."""
        self._arrived: dict[str, Scope] = {}
        """The latest group calls that have come here."""
        self._overtaken: dict[str, RaymeshError | None] = {}
        """The group calls that were abandoned before they came."""
        self.in_plain_call = False
        self.is_leaving = False
        """From then on no call is answered, since what it sends or puts would be lost."""
        threading.Thread(target=self._work, name=MEMBER_THREAD, daemon=True).start()

    async def run(
        self,
        caller_id: str,
        number: int,
        function: Callable[[], Any],
        is_async: bool,
        shared: str,
        pack: Callable[[Any], Any],
        batch: Recallable | None = None,
    ) -> Any:
        """Gives what `pack` makes of the result, or a `Failure`."""
        caller = self._callers[caller_id]
        if number < caller.turn or number in caller.skipped:
            return None
        call = caller.calls[number] = Call(plain=not is_async, shared=shared, batch=batch)
        if (caller_id, number) in self._cancelled:
            self._cancelled.remove((caller_id, number))
            call.cancel()
        if shared:
            self._group_calls[shared] = call
            self._arrived[shared] = call.scope = Scope(shared)
            if len(self._arrived) > _REMEMBERED:
                del self._arrived[next(iter(self._arrived))]
            if shared in self._overtaken:
                self._stop(call, self._overtaken.pop(shared))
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
                result = await self.on_thread(lambda: _unless_awaitable(pack, function()), call)
                if not inspect.isawaitable(result):
                    return _unless_spoiled(call, result)
                function = lambda: result  # noqa: E731
            call.task = asyncio.current_task()
            current.set(call)
            result = await function()
            _end_if_forked(self._depth)
            return _unless_spoiled(call, pack(result))
        except BaseException as error:
            if not isinstance(error, GeneratorExit):  # That is only a child's garbage collection.
                _end_if_forked(self._depth, error)
            return self._on_error(call, error)
        finally:
            call.ended = True
            del caller.calls[number]
            if call.cancelled:
                call.cancel_operations()
            if call.cancelled or call.is_abandoned:
                call.end_receiving()
            while self.is_leaving:
                await asyncio.sleep(3600)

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
        # This runs beside the loop, which the call may be blocking, or be about to.
        self._cancelled.add((caller_id, number))
        if (caller := self._callers.get(caller_id)) and (call := caller.calls.get(number)):
            call.cancel()
        on_loop(self._loop, self._cancel_on_loop, caller_id, number)

    def abandon(self, shared: str, error: RaymeshError | None) -> None:
        """A group call has failed on some rank, or with no `error` it was cancelled.

        Whether it runs here, has ended or is yet to come, it must leave nothing for its retry.
        This runs on any thread, and may be repeated.
        """
        self._overtaken[shared] = error
        if call := self._group_calls.get(shared):
            self._stop(call, error)
        on_loop(self._loop, self._abandon_on_loop, shared)

    def find_scope(self, shared: str) -> tuple[Scope | None, bool]:
        """A group call has returned only once no task of it is left. Runs on any thread."""
        if call := self._group_calls.get(shared):
            return call.scope, call.ended and not has_tasks(call, self._loop)
        scope = self._arrived.get(shared)
        return scope, scope is not None

    def recall(self, caller_id: str, number: int) -> list[Any] | None:
        call = caller.calls.get(number) if (caller := self._callers.get(caller_id)) else None
        return call.batch.recall() if call and call.batch else None

    def interrupt_plain(self, error: RaymeshError, *, group_only: bool = False) -> None:
        for caller in list(self._callers.values()):
            for call in list(caller.calls.values()):
                if call.plain:
                    call.interrupt(error, group_only=group_only)

    def spoil_running(self, error: RaymeshError) -> None:
        """Fail every call that has begun, whatever its code does next. Runs on any thread."""
        for caller in list(self._callers.values()):
            for call in list(caller.calls.values()):
                if call.started or call.task is not None:
                    call.spoiled_by = error
                    call.interrupt(error)

    def _stop(self, call: Call, error: RaymeshError | None) -> None:
        call.is_abandoned = True
        if error is None:
            call.cancel()
        else:
            call.interrupt(error)

    def _abandon_on_loop(self, shared: str) -> None:
        self._endpoint.abandon_call(shared)
        if call := self._group_calls.get(shared):
            if call.cancelled:
                self._cancel_task(call)
            call.end_receiving()
        if shared in self._arrived:  # Once raised, the error holds the frames of the user's code.
            self._overtaken.pop(shared, None)
        elif len(self._overtaken) > _REMEMBERED:
            del self._overtaken[next(iter(self._overtaken.copy()))]

    def _cancel_on_loop(self, caller_id: str, number: int) -> None:
        caller = self._callers[caller_id]
        self._cancelled.discard((caller_id, number))
        if call := caller.calls.get(number):
            self._cancel_task(call)
        elif number == caller.turn:
            caller.advance()
        elif number > caller.turn:
            caller.skipped.add(number)

    def _cancel_task(self, call: Call) -> None:
        call.cancelled = True
        task, call.task = call.task, None  # A second cancellation would cut its clean-up short.
        if task is not None and not call.ended:
            task.cancel()
        call.cancel_operations()

    def _on_error(self, call: Call, error: BaseException) -> Any:
        """The caller's next call may start here before the caller has heard of this failure."""
        if call.shared:
            on_loop(self._loop, self._endpoint.abandon_call, call.shared)
        call.end_receiving()
        error = call.spoiled_by or error
        return None if call.cancelled else failure_of(error, self._endpoint.local.address)

    def _work(self) -> None:
        while True:
            self._do(*self._jobs.get())

    def _do(self, call: Call, function: Callable[[], Any], result: "asyncio.Future[Any]") -> None:
        current.set(call)
        call.started = True
        try:
            try:
                self.in_plain_call = True
                outcome = None if call.cancelled else function()
            finally:
                self.in_plain_call = False
        except BaseException as error:
            _end_if_forked(self._depth, error)
            outcome = self._on_error(call, error)
        _end_if_forked(self._depth)
        self._loop.call_soon_threadsafe(self._finish_job, result, outcome)

    def _finish_job(self, result: "asyncio.Future[Any]", outcome: Any) -> None:
        self._unfinished_jobs -= 1
        if not result.done():
            result.set_result(outcome)


def _unless_spoiled(call: Call, result: Any) -> Any:
    if call.spoiled_by is not None:
        raise call.spoiled_by
    return result


def _unless_awaitable(pack: Callable[[Any], Any], result: Any) -> Any:
    return result if is_to_be_awaited(result) else pack(result)


def is_to_be_awaited(result: Any) -> bool:
    """For what a plain method has returned. An `ObjectRef` is awaitable, but is itself a result."""
    return inspect.isawaitable(result) and not isinstance(result, ray.ObjectRef)


def pack_result(result: Any, freeze: payloads.Freeze | None = None) -> Any:
    if isinstance(result, _GENERATORS):
        refuse_generator(result)
    return payloads.pack(result, freeze)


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
