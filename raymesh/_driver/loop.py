"""The one background loop of a driver."""

import threading

from raymesh._event_loop import start_loop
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
            _tasks = TaskOwner(start_loop("raymesh-driver"), Log().task_failed)
        return _tasks


def _after_fork() -> None:
    global _lock, _tasks
    _lock, _tasks = threading.Lock(), None


after_fork(_after_fork)
