"""The one background loop of a driver."""

import asyncio
import os
import threading

from raymesh._event_loop import run_forever

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None


def driver_loop() -> asyncio.AbstractEventLoop:
    global _loop
    with _lock:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            threading.Thread(None, run_forever, "raymesh-driver", (_loop,), daemon=True).start()
        return _loop


def _after_fork() -> None:
    global _lock, _loop
    _lock, _loop = threading.Lock(), None


os.register_at_fork(after_in_child=_after_fork)
