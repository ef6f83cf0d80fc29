"""The system under this process: that it is Linux, and its C library."""

import ctypes
import os
import sys
from typing import Any

from raymesh.errors import ConfigError


def require_linux() -> None:
    if sys.platform != "linux":
        raise ConfigError(
            f"raymesh needs Linux to run a mesh, and this system is {sys.platform}. Run the "
            "program on a Linux cluster, for example with `ray job submit`, or in a container. "
            "Loading a LightGBM model and predicting work on any system."
        )


class _Libc:
    """Looks each function up at its first use, so that raymesh can be imported on Windows."""

    def __getattr__(self, name: str) -> Any:
        if sys.platform == "win32":
            raise AttributeError(f"Windows has no {name}")
        function = vars(self)[name] = getattr(ctypes.CDLL(None, use_errno=True), name)
        return function


libc = _Libc()
"""For calls that Python has no wrapper for."""


def last_error() -> OSError:
    """What this thread's last call into `libc` failed with."""
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def trim_heap() -> None:
    """Has glibc give back the pages of what was freed."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
