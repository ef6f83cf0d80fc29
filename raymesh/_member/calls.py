"""Runs calls in each caller's order: async ones on the loop, plain ones on a single thread."""

import asyncio
import contextlib
import inspect
import queue
import re
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ray import cloudpickle

from raymesh._future import FINISHED, Future, wake
from raymesh.errors import ConfigError, MemberError, MemberLostError, RaymeshError, TransportError
from raymesh.transport._local import Address

T = TypeVar("T")


# A raymesh error that escapes user code can be caught in the driver under either name.
class _MemberConfigError(MemberError, ConfigError):
    pass


class _MemberTransportError(MemberError, TransportError):
    pass


def import_advice(error: object) -> str:
    """Ray wraps a failure to unpickle in several layers, so this goes by the text."""
    missing = re.search(r"No module named '[^']+'", str(error))
    if missing is None:
        return ""
    return (
        f" ({missing[0]} on its node: install it there, or ship your code with "
        "raymesh.start(runtime_env={'working_dir': '.'}))"
    )


@dataclass(frozen=True)
class Failure:
    """Stands in for the result of a call that raised."""

    error: RaymeshError
    pickled_cause: bytes | None = None

    @staticmethod
    def of(error: BaseException, address: Address) -> "Failure":
        if isinstance(error, MemberLostError):
            return Failure(MemberLostError(str(error), error.group, error.rank))
        kind = MemberError
        if isinstance(error, ConfigError | TransportError):
            kind = _MemberConfigError if isinstance(error, ConfigError) else _MemberTransportError
        frames = error.__traceback__
        while frames and frames.tb_next and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        trace = "".join(traceback.format_exception(type(error), error, frames))
        summary = "".join(traceback.format_exception_only(error)).strip()
        wrapped = kind(
            f"{address} raised {summary}{import_advice(summary)}",
            address.group,
            address.rank,
            trace,
        )
        try:
            return Failure(wrapped, cloudpickle.dumps(error))
        except Exception:
            return Failure(wrapped)

    def restore(self) -> RaymeshError:
        if self.pickled_cause is not None and isinstance(self.error, MemberError):
            with contextlib.suppress(Exception):  # Its class may not exist here.
                self.error.cause = cloudpickle.loads(self.pickled_cause)
        return self.error


@dataclass(eq=False)
class Call:
    task: "asyncio.Task[Any] | None" = None
    plain: bool = False
    started: bool = False
    ended: bool = False
    cancelled: bool = False
    error: RaymeshError | None = None
    waits: set[Future[Any]] = field(default_factory=set)

    def interrupt(self, error: RaymeshError) -> None:
        """Fail what this call waits for in the mesh, now and from now on."""
        self.error = self.error or error
        for wait in self.waits.copy():
            wait._fail(self.error)


_current: ContextVar[Call | None] = ContextVar("raymesh call", default=None)


def interruptible(future: Future[T]) -> Future[T]:
    call = _current.get()
    if call is not None and future is not FINISHED and not call.ended:
        call.waits.add(future)
        future.add_done_callback(call.waits.discard)
        if call.error is not None:
            future._fail(call.error)
    return future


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


class Calls:
    def __init__(self, address: Callable[[], Address]) -> None:
        self._address = address
        self._loop = asyncio.get_running_loop()
        self._callers: defaultdict[str, _Caller] = defaultdict(_Caller)
        self._jobs: queue.SimpleQueue[tuple[Call, Callable[[], Any], asyncio.Future[Any]]]
        self._jobs = queue.SimpleQueue()
        threading.Thread(target=self._work, name="raymesh-member", daemon=True).start()

    async def run(
        self, caller_id: str, number: int, function: Callable[[], Any], is_async: bool
    ) -> Any:
        caller = self._callers[caller_id]
        if number < caller.turn or number in caller.skipped:
            return None
        call = caller.calls[number] = Call(plain=not is_async)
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
                caller.last_plain = call
                result = await self.on_thread(function, call)
                if not inspect.isawaitable(result):
                    return result
                function = lambda: result  # noqa: E731
            call.task = asyncio.current_task()
            _current.set(call)
            return await function()
        except BaseException as error:
            return None if call.cancelled else Failure.of(error, self._address())
        finally:
            call.ended = True
            del caller.calls[number]

    def on_thread(
        self, function: Callable[[], Any], call: Call | None = None
    ) -> "asyncio.Future[Any]":
        """Resolves to the function's result or `Failure`."""
        result = self._loop.create_future()
        self._jobs.put((call or Call(), function, result))
        return result

    def cancel(self, caller_id: str, number: int) -> None:
        """Also stands in for a call that will never arrive, which would block the later ones."""
        caller = self._callers[caller_id]
        if call := caller.calls.get(number):
            call.cancelled = True
            if call.task is not None:
                call.task.cancel()
        elif number == caller.turn:
            caller.advance()
        elif number > caller.turn:
            caller.skipped.add(number)

    def interrupt(self, caller_id: str, number: int, error: RaymeshError) -> None:
        caller = self._callers[caller_id]
        if call := caller.calls.get(number):
            call.interrupt(error)
        else:
            self.cancel(caller_id, number)

    def interrupt_plain(self, error: RaymeshError) -> None:
        for caller in self._callers.values():
            for call in list(caller.calls.values()):
                if call.plain:
                    call.interrupt(error)

    def _work(self) -> None:
        while True:
            self._do(*self._jobs.get())

    def _do(self, call: Call, function: Callable[[], Any], result: "asyncio.Future[Any]") -> None:
        _current.set(call)
        call.started = True
        try:
            outcome = None if call.cancelled else function()
        except BaseException as error:
            outcome = Failure.of(error, self._address())
        self._loop.call_soon_threadsafe(result.set_result, outcome)


async def _until_started(earlier: Call, call: Call) -> None:
    # Polled, because waking the loop would hand it the GIL just before the earlier call begins.
    pause = 0.0002
    while not (earlier.started or earlier.cancelled or call.cancelled):
        await asyncio.sleep(pause)
        pause = min(2 * pause, 0.05)
