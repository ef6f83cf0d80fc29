"""Lets a constructor do what it could in a plain Ray actor, although Ray keeps the main thread.

Python installs and runs signal handlers on the main thread only. All that Ray runs there is such
handlers, so a handler of ours takes the constructor's requests.
"""

import _thread
import asyncio
import concurrent.futures
import contextlib
import ctypes
import functools
import inspect
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from raymesh._log import Log

_REQUEST = 43
"""Linux's real-time signal SIGRTMIN + 9, which other systems can't name. It is only simulated."""
_TIMEOUT = 30.0
_requests: deque[tuple[Callable[[], Any], "concurrent.futures.Future[Any]"]] = deque()


def listen() -> None:
    """Call this on the main thread."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(_REQUEST, _serve)


def choose_event_loop(cls: type) -> None:
    """As in Ray, a class with async methods keeps the running loop, and any other gets its own."""
    if not inspect.getmembers_static(cls, inspect.iscoroutinefunction):
        asyncio.set_event_loop(asyncio.new_event_loop())


@contextlib.contextmanager
def signals_allowed(is_in_call: Callable[[], bool]) -> Iterator[None]:
    """This thread may install handlers meanwhile. What they raise later is raised on it."""
    native: Any = sys.modules["_signal"]  # `signal`'s functions look theirs up here at each call.
    install, look_up, set_wakeup_fd = native.signal, native.getsignal, signal.set_wakeup_fd
    thread = threading.get_ident()

    def forwarded(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        work = functools.partial(function, *args, **kwargs)
        if threading.get_ident() != thread or signal.getsignal(_REQUEST) is not _serve:
            return work()
        outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
        _requests.append((work, outcome))
        _thread.interrupt_main(_REQUEST)  # type: ignore[arg-type]
        return outcome.result(_TIMEOUT)

    def install_handler(number: int, handler: Any) -> Any:
        if callable(handler):
            handler = _Handler(handler, thread, is_in_call)
            native.getsignal = lambda number: _unwrapped(look_up(number))
        return _unwrapped(forwarded(install, number, handler))

    native.signal = install_handler
    signal.set_wakeup_fd = functools.partial(forwarded, set_wakeup_fd)
    try:
        yield
    finally:
        native.signal, signal.set_wakeup_fd = install, set_wakeup_fd


class _Handler:
    def __init__(self, handler: Callable[..., Any], thread: int, is_in_call: Callable[[], bool]):
        self.handler = handler
        self._thread = thread
        self._is_in_call = is_in_call

    def __call__(self, *details: Any) -> None:
        try:
            self.handler(*details)
        except Exception as error:  # `sys.exit` still ends the process.
            if not self._is_in_call():
                Log().warning("a signal handler raised outside any call", error=repr(error))
                return
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread), ctypes.py_object(_raiser(error))
            )


def _raiser(error: BaseException) -> type:
    """Another thread can only be given a class to raise. This one's instance is `error`."""
    return type("Raised", (BaseException,), {"__new__": lambda *_: error})


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Handler) else handler


def _serve(*_details: object) -> None:
    while _requests:
        work, outcome = _requests.popleft()
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)
