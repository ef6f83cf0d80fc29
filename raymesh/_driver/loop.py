"""The one background loop of a driver."""

import asyncio
import threading

from raymesh._future import forbid_blocking

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None


def driver_loop() -> asyncio.AbstractEventLoop:
    global _loop
    with _lock:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            _loop.call_soon(forbid_blocking)
            threading.Thread(target=_loop.run_forever, name="raymesh-driver", daemon=True).start()
        return _loop
