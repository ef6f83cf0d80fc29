"""The futures of `recv`, `take` and `fetch`, whose operations end when the user gives up on them.

A pending operation is held by the inbox or the queue, so it can't tell that its caller has let go.
The user gets a handle on it instead. Dropping a handle that has timed out ends the operation, and
gives back a value that has come meanwhile.
"""

import asyncio
import contextlib
import gc
import threading
from collections import deque
from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

from raymesh import _fork
from raymesh._client.call import Call, current, current_call
from raymesh._event_loop import on_loop, running_loop
from raymesh._future import (
    Future,
    abandon,
    finish,
    is_retrieved,
    keep_result,
    remove_done_callback,
    set_unattended,
)
from raymesh.transport._messaging.endpoint import Endpoint

T = TypeVar("T")
R = TypeVar("R")

_CATCH_UP_SECONDS = 0.25
_GATE_SECONDS = 1.0

_collecting: int | None = None
"""The thread on which the garbage collector runs just now."""


class Receives:
    """A member's handles. A *line* names one order of values: a source and a tag, or a queue."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.takes: dict[Future[Any], bool] = {}
        """The takes without `into` whose results the user may still ask for."""
        self._endpoint = endpoint
        self._loop = endpoint.loop
        self._lock = threading.RLock()
        self.timed_out: dict[Hashable, set[Future[Any]]] = {}
        self._unwanted: set[Future[Any]] = set()
        """Those that were cancelled just after their values had come."""
        self._gates: dict[Hashable, Future[None]] = {}
        self._dropped: deque[tuple[Hashable, Future[Any]]] = deque()

    def gate(self, line: Hashable) -> Future[None] | None:
        """What a new operation must wait for before it begins, if anything.

        In `future = me.recv(0)`, Python drops the last future only after it has made the next. If
        the last one has timed out and then got a value, that value must be back before the next
        one looks. So the next one begins when that future is dropped, or when it is used itself.
        """
        with self._lock:
            unwanted = self._unwanted & self.timed_out.get(line, set())
        self._dropped.extend((line, operation) for operation in unwanted)
        self._end_dropped()
        with self._lock:
            if line in self.timed_out and line not in self._gates:
                gate = self._gates[line] = Future()
                on_loop(self._loop, self._loop.call_later, _GATE_SECONDS, self._expire, line, gate)
            return self._gates.get(line)

    def open_gate(self, line: Hashable) -> None:
        if self._gates:
            self._end_dropped()
            with self._lock:
                gate = self._gates.pop(line, None)
            if gate is not None:
                finish(gate, None)

    def note_timeout(self, line: Hashable, operation: Future[Any]) -> None:
        with self._lock:
            self.timed_out.setdefault(line, set()).add(operation)

    def note_unwanted(self, operation: Future[Any]) -> None:
        """Its value goes back as soon as a later operation could overtake it."""
        with self._lock:
            self._unwanted.add(operation)

    def forget(self, line: Hashable, operation: Future[Any]) -> None:
        """The operation can no longer give a value back."""
        with self._lock:
            self._unwanted.discard(operation)
            self.timed_out.get(line, set()).discard(operation)
            if self.timed_out.get(line):
                return
            self.timed_out.pop(line, None)
        self.open_gate(line)

    def drop(self, line: Hashable, operation: Future[Any]) -> None:
        """End the operation now, so that its `into` is the user's again, unless that is unsafe."""
        self._dropped.append((line, operation))
        if _collecting != threading.get_ident() and running_loop() is not self._loop:
            return self._end_dropped()
        # This thread may be in the middle of anything, and hold any lock.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._end_dropped)

    def give_back_all(self) -> None:
        """This process is leaving, so nobody will ask for these values any more."""
        with self._lock:
            timed_out = [operation for line in self.timed_out.values() for operation in line]
        for operation in [*timed_out, *self.takes.copy()]:
            if operation.done():
                abandon(operation)

    def arrival(self, operation: Future[Any], call: Call) -> Future[None]:
        """What `call` waits on for an earlier call's operation, which must outlast its failure."""
        arrival: Future[None] = Future()

        def on_end(_: object) -> None:
            if not self._endpoint.is_abandoned(call.shared):  # Or the value may be its retry's.
                finish(arrival, None)

        call.watch(False, arrival)
        operation.add_done_callback(on_end)
        arrival.add_done_callback(lambda _: remove_done_callback(operation, on_end))
        return arrival

    def catch_up(self) -> None:
        """Let the loop deliver what has arrived, so that even a time-out of 0 gets somewhere."""
        turn: Future[None] = Future()
        on_loop(self._loop, finish, turn, None)
        with contextlib.suppress(TimeoutError):
            turn.result(_CATCH_UP_SECONDS)

    def _expire(self, line: Hashable, gate: Future[None]) -> None:
        if not gate.done():
            self.open_gate(line)

    def _end_dropped(self) -> None:
        while self._dropped:
            try:
                line, operation = self._dropped.popleft()
            except IndexError:  # Another thread took the last one.
                return
            abandon(operation)
            self.forget(line, operation)


@dataclass(frozen=True)
class _HandleCallback:
    """A done callback, which keeps its handle alive for as long as it may be called."""

    function: Callable[[Any], object]
    handle: "ReceiveHandle[Any]"

    def __call__(self, _operation: object) -> None:
        self.function(self.handle)


class ReceiveHandle(Future[T]):
    """Stands for `operation`, which has all of the state."""

    _has_timed_out = False
    _is_asked = False
    _is_seen_done = False

    def __init__(
        self,
        receives: Receives,
        operation: Future[T],
        line: Hashable,
        call: Call | None,
        *,
        fills: bool,
        consumes: bool = True,
    ) -> None:
        """One that `consumes` a value ends as soon as its call's code has been left by an error."""
        self._receives = receives
        self._operation = operation
        self._line = line
        self._call = call
        self._fills = fills
        self._depth = _fork.depth
        if call is not None and consumes:
            call.receiving[operation] = None
        if type(line) is str and not fills:
            receives.takes[operation] = True

    def result(self, timeout: float | None = None) -> T:
        try:
            return self._ask(self._operation.result, timeout)
        finally:
            del self  # An error's traceback must not keep the handle.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        try:
            return self._ask(self._operation.exception, timeout)
        finally:
            del self

    def cancel(self) -> bool:
        if is_cancelled := self._operation.cancel():
            self._note_asked()
        elif not (self._fills or self._is_asked):
            self._give_up()
            if not self._is_seen_done:
                self._receives.note_unwanted(self._operation)
        return is_cancelled

    def cancelled(self) -> bool:
        return self._operation.cancelled()

    def done(self) -> bool:
        self._receives.open_gate(self._line)
        is_done = self._is_seen_done = self._operation.done()
        if not is_done:  # Polling and then dropping it is a time-out of the user's own.
            self._give_up()
        elif self._fills:  # The user may read `into` now, and never ask for the result.
            keep_result(self._operation)
            self._note_asked()
        return is_done

    def add_done_callback(self, callback: Callable[[Future[T]], object]) -> None:
        self._operation.add_done_callback(lambda _: self.done())
        self._notify(callback)

    def __await__(self) -> Generator[Any, None, T]:
        if self._receives.timed_out or current.get() is not self._call:
            return self._await_with_care()
        self._is_asked = True  # A cancelled `await` gives its value back by itself.
        return self._operation.__await__()

    def send(self, value: Any, /) -> Any:
        self._receives.open_gate(self._line)
        self._note_asked()
        return self._operation.send(value)

    def throw(self, error: Any, *details: Any) -> Any:
        return self._operation.throw(error, *details)

    def __repr__(self) -> str:
        return repr(self._operation)

    def __del__(self) -> None:
        if self._depth != _fork.depth:
            return
        operation, call = self._operation, self._call
        # A take without `into` has no use but its result, so it needs no time-out to end here.
        is_take = self._receives.takes.pop(operation, False)
        if not self._is_asked and (self._has_timed_out or is_take):
            self._receives.drop(self._line, operation)
        if call is None or operation not in call.receiving:
            return
        if is_retrieved(operation):
            del call.receiving[operation]
        else:
            operation.add_done_callback(call.receiving.pop)

    def _notify(self, callback: Callable[[Future[T]], object]) -> None:
        self._receives.open_gate(self._line)
        self._operation.add_done_callback(_HandleCallback(callback, self))

    def _stop_notifying(self, callback: Callable[[Future[T]], object]) -> None:
        remove_done_callback(self._operation, _HandleCallback(callback, self))

    def _note_timeout(self) -> None:
        self._give_up()
        set_unattended(self._operation, self._has_timed_out)

    def _give_up(self) -> None:
        if not (self._is_asked or self._has_timed_out):
            self._has_timed_out = True
            self._receives.note_timeout(self._line, self._operation)

    def _arrival(self) -> Future[None] | None:
        """Only in another call than the one that made the operation."""
        call = current_call()
        if call is self._call or call is None or self._is_asked:
            return None
        return self._receives.arrival(self._operation, call)

    def _await_with_care(self) -> Generator[Any, None, T]:
        self._receives.open_gate(self._line)
        if (arrival := self._arrival()) is not None:
            try:
                yield from arrival.__await__()
            except asyncio.CancelledError:
                call = current_call()
                if not (call and call.cancelled):
                    abandon(self._operation)
                raise
        self._note_asked()
        return (yield from self._operation.__await__())

    def _ask(self, wait: Callable[[float | None], R], timeout: float | None) -> R:
        arrival = self._arrival()
        try:
            self._receives.open_gate(self._line)
            set_unattended(self._operation, False)
            try:
                if arrival is not None:
                    arrival.result(timeout)
                return wait(timeout)
            except TimeoutError:
                self._receives.catch_up()
                if not (arrival or self._operation).done():
                    self._note_timeout()
                    raise
            return wait(None)
        finally:
            if arrival is not None:
                arrival.cancel()
            if is_retrieved(self._operation):
                self._note_asked()
            del self

    def _note_asked(self) -> None:
        self._is_asked = True
        self._receives.takes.pop(self._operation, None)
        if self._has_timed_out:
            self._has_timed_out = False
            set_unattended(self._operation, False)
            self._receives.forget(self._line, self._operation)


def _note_collection(phase: str, _details: object) -> None:
    global _collecting
    _collecting = threading.get_ident() if phase == "start" else None


gc.callbacks.append(_note_collection)
