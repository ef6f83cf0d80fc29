"""Lets the threads that a call starts, or gives work to, count as a part of that call.

Python hands a context on to asyncio tasks, but not to threads. Without this, a failed call would
leave behind whatever it had sent from a thread pool.
"""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from raymesh._client.call import Call, current_call, lent_threads


@functools.cache
def follow_calls_into_threads() -> None:
    """Wraps `Thread.start` and `ThreadPoolExecutor.submit`, for the life of the process."""
    start = threading.Thread.start
    submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @functools.wraps(start)
    def start_in_call(thread: threading.Thread) -> None:
        if (call := current_call()) is not None:
            lent_threads[thread] = call
        start(thread)

    @functools.wraps(submit)
    def submit_in_call(
        pool: ThreadPoolExecutor, work: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        return submit(pool, _run_in, current_call(), work, *args, **kwargs)

    threading.Thread.start = start_in_call  # type: ignore[method-assign,assignment]
    ThreadPoolExecutor.submit = submit_in_call  # type: ignore[method-assign,assignment]


def _run_in(call: Call | None, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    thread = threading.current_thread()
    lent_threads[thread] = call
    try:
        return work(*args, **kwargs)
    finally:
        del lent_threads[thread]
