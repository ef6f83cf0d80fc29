"""This process's C library, and the facts and settings that other libraries need."""

import contextlib
import ctypes
import importlib.util
import os
import threading
from collections.abc import Iterator

libc = ctypes.CDLL(None, use_errno=True)
_environment_lock = threading.Lock()


def is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except (ImportError, ValueError):
        return False


def interface_of(address: str) -> str | None:
    """The network interface that has this address."""
    import psutil

    for name, assigned in psutil.net_if_addrs().items():
        if any(entry.address.split("%")[0] == address for entry in assigned):
            return name
    return None


@contextlib.contextmanager
def default_environment(**defaults: str | None) -> Iterator[None]:
    """Set the variables that the user hasn't, while a library reads its configuration."""
    with _environment_lock:
        added = {key: value for key, value in defaults.items() if value and key not in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            for key in added:
                os.environ.pop(key, None)
