"""A call that runs in a member, or a guest's whole stay, and the operations that end with it."""

import asyncio
import contextvars
import gc
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from raymesh._future import FINISHED, Future, abandon, block_anywhere, fail, ignore_failure
from raymesh._group.membership import Scope
from raymesh.errors import RaymeshError

T = TypeVar("T")


class Recallable(Protocol):
    def recall(self) -> list[Any]: ...


@dataclass(eq=False)
class Call:
    task: "asyncio.Task[Any] | None" = None
    plain: bool = False
    shared: str = ""
    """The same on every rank of a `group.call`."""
    scope: Scope | None = None
    """Counts the meetings of a group call."""
    started: bool = False
    ended: bool = False
    cancelled: bool = False
    is_abandoned: bool = False
    """Whether it is part of a group call that has failed or was cancelled."""
    error: RaymeshError | None = None
    group_error: RaymeshError | None = None
    """Like `error`, but only for what needs the other ranks."""
    spoiled_by: RaymeshError | None = None
    """The call fails with this however it ends, since it may have computed with garbage."""
    waits: dict[Future[Any], bool] = field(default_factory=dict)
    """Maps each pending operation to True if it needs the other ranks."""
    receiving: dict[Future[Any], None] = field(default_factory=dict)
    """Its `recv`s and `take`s that are pending, or whose results may still be asked for."""
    blocked_on: Future[Any] | None = None
    batch: Recallable | None = None

    def interrupt(self, error: RaymeshError, *, group_only: bool = False) -> None:
        """Fail what this call waits for in the mesh, now and from now on. Runs on any thread."""
        self.group_error = self.group_error or error
        if not group_only:
            self.error = self.error or error
        for wait, in_group in self.waits.copy().items():
            if in_group or not group_only:
                # A group call's error is raised in the driver, so its echo here is no news.
                fail(ignore_failure(wait) if self.shared else wait, error)

    def cancel(self) -> None:
        """Runs on any thread. An async call's operations end on the loop, after its task."""
        self.cancelled = True
        if self.task is None or self.ended:
            self.cancel_operations()
        elif (rendezvous := self.blocked_on) is not None:
            rendezvous.cancel()  # It blocks the loop, which cancelling the task needs.

    def cancel_operations(self) -> None:
        for operation in self.waits.copy():
            operation.cancel()

    def end_receiving(self) -> None:
        """Its code has been left, so the values of its `recv`s and `take`s would reach nobody."""
        operations = self.receiving.copy()
        for operation in operations:  # All of these first, or one would get a value that goes back.
            if not operation.done():
                error = RaymeshError("the call that made this recv or take has ended")
                fail(ignore_failure(operation), error)
        for operation in operations:
            abandon(operation)

    def watch(self, in_group: bool, operation: Future[Any]) -> None:
        self.waits[operation] = in_group
        operation.add_done_callback(self._forget)  # Which keeps this record while it has any.
        if error := self.group_error if in_group else self.error:
            fail(operation, error)
        elif self.cancelled:
            operation.cancel()

    def _forget(self, operation: Future[Any]) -> None:
        del self.waits[operation]


current: ContextVar[Call | None] = ContextVar("raymesh call", default=None)
lent_threads: weakref.WeakKeyDictionary[threading.Thread, Call | None] = weakref.WeakKeyDictionary()
"""Maps each thread that works for a call, but lacks its context, to that call."""


def current_call() -> Call | None:
    """`None` also in a task or a thread that has outlived its call."""
    call = current.get() or lent_threads.get(threading.current_thread())
    return None if call is None or call.ended else call


def current_scope() -> Scope | None:
    """The running group call's, also in a task that has outlived that call."""
    call = current.get()
    return call.scope if call else None


def has_tasks(call: Call, loop: asyncio.AbstractEventLoop) -> bool:
    """Whether a task that the call has started lives on. Runs on any thread."""
    # Before Python 3.12, a task shows its context only to the garbage collector.
    held = gc.get_referents(*asyncio.all_tasks(loop))
    return any(type(each) is contextvars.Context and each.get(current) is call for each in held)


def interruptible(in_group: bool, start: Callable[..., Future[T]], *args: Any) -> Future[T]:
    """Start an operation that ends when the running call is interrupted or cancelled."""
    return start_in(current_call(), in_group, start, args)


def start_in(
    call: Call | None, in_group: bool, start: Callable[..., Future[T]], args: tuple[Any, ...]
) -> Future[T]:
    """The same for a caller that has looked the running call up already."""
    if call is None:
        return start(*args)
    # Not even started, since it might meet the calls of a later generation.
    future: Future[T] = Future() if in_group and call.group_error else start(*args)
    if future is not FINISHED:
        call.watch(in_group, future)
    return future


def fail_with_call(future: Future[Any]) -> None:
    """The same for an operation that has started, and that needs the other ranks."""
    if call := current_call():
        call.watch(True, future)


def watch_other_ranks() -> Future[None]:
    """Ends when the running call is interrupted or cancelled. Cancel it once it isn't needed."""
    return ignore_failure(interruptible(True, Future))


def block_on(rendezvous: Future[T]) -> T:
    """Also on the member's loop, since other threads end a rendezvous or interrupt it."""
    call = current.get() or Call()
    call.blocked_on = rendezvous
    if call.cancelled:
        rendezvous.cancel()
    try:
        return block_anywhere(rendezvous)
    finally:
        call.blocked_on = None
