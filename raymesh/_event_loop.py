"""Running raymesh's event loops, reaching them from other threads, and never blocking them."""

import asyncio
import contextlib
import contextvars
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from raymesh import _fork
from raymesh.errors import ConfigError

T = TypeVar("T")

running_loop = asyncio._get_running_loop
"""This thread's running loop, or `None`."""

_thread = threading.local()


def wake(waiter: "asyncio.Future[None]") -> None:
    if not waiter.done():
        waiter.set_result(None)


class Signal:
    """Wakes whoever is waiting at the moment."""

    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()

    def fire(self) -> None:
        for waiter in self._waiters:
            wake(waiter)

    async def wait(self, timeout: float | None = None) -> bool:
        """Whether it fired in time."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.add(waiter)
        try:
            async with asyncio.timeout(timeout):
                await waiter
        except TimeoutError:
            return False
        finally:
            self._waiters.discard(waiter)
        return True


class Mailbox(Generic[T]):
    """Takes items from any thread to a loop. Those that come before it wakes share one turn."""

    def __init__(self, loop: asyncio.AbstractEventLoop, take: Callable[[list[T]], None]) -> None:
        self._loop = loop
        self._take = take
        self._items: deque[T] = deque()
        self._is_due = False
        self._context = contextvars.Context()

    def put(self, item: T) -> None:
        self._items.append(item)
        if not self._is_due:
            try:
                self._is_due = True
                self._loop.call_soon_threadsafe(self._empty, context=self._context)
            except RuntimeError:  # A closed loop has nobody left to tell.
                self._items.clear()
                self._is_due = False
            except KeyboardInterrupt:
                self._is_due = False
                raise

    def _empty(self) -> None:
        self._is_due = False
        self._take([self._items.popleft() for _ in range(len(self._items))])


def on_loop(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> None:
    """Call at once if this thread runs `loop`, else as soon as the loop can."""
    if running_loop() is loop:
        callback(*args)
    else:
        with contextlib.suppress(RuntimeError):  # A closed loop has nobody left to tell.
            loop.call_soon_threadsafe(callback, *args)


def run_forever(loop: asyncio.AbstractEventLoop) -> None:
    """asyncio lets `sys.exit` in any task end the loop. Here it only ends that task."""
    forbid_blocking()
    asyncio.set_event_loop(loop)
    while True:
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            return loop.run_forever()


def start_loop(
    name: str, on_closed: Callable[[], object] = lambda: None
) -> asyncio.AbstractEventLoop:
    """A new loop on a thread of its own. Once it is stopped, it closes."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        try:
            run_forever(loop)
            loop.close()
        finally:
            on_closed()

    threading.Thread(target=run, name=name, daemon=True).start()
    return loop


def stop_when_idle(loop: asyncio.AbstractEventLoop, seconds: float = 10.0) -> None:
    """Call this on the loop, after cancelling its tasks. They get `seconds` to clean up."""

    def look(_ended: object = None) -> None:
        if tasks := asyncio.all_tasks(loop):
            tasks.pop().add_done_callback(look)
        else:
            loop.call_soon(loop.stop)  # The last tasks' done callbacks have yet to run.

    loop.call_later(seconds, loop.stop)
    loop.call_soon(look)


def forbid_blocking() -> None:
    """Mark this thread as one that runs a raymesh event loop."""
    _thread.unblockable = _fork.depth


def refuse_to_block(message: str) -> None:
    if getattr(_thread, "unblockable", None) == _fork.depth:
        raise ConfigError(message)
