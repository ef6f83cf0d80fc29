"""The one background loop of a driver."""

import asyncio
import threading

from raymesh._event_loop import run_forever
from raymesh._fork import after_fork
from raymesh._log import Log
from raymesh._tasks import TaskOwner

_lock = threading.Lock()
_tasks: TaskOwner | None = None


def driver_tasks() -> TaskOwner:
    """Lives as long as the process, for work that may outlast a mesh, such as closing it."""
    global _tasks
    with _lock:
        if _tasks is None:
            loop = asyncio.new_event_loop()
            threading.Thread(None, run_forever, "raymesh-driver", (loop,), daemon=True).start()
            _tasks = TaskOwner(loop, Log().task_failed)
        return _tasks


def _after_fork() -> None:
    global _lock, _tasks
    _lock, _tasks = threading.Lock(), None


after_fork(_after_fork)
