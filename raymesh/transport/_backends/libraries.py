"""Finding and configuring the libraries that back ends use."""

import contextlib
import importlib.util
import os
import threading
from collections.abc import Iterator

_environment_lock = threading.Lock()


def is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except (ImportError, ValueError):
        return False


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
