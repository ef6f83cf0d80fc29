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
def environment(**values: str) -> Iterator[None]:
    """Set these variables while a library reads its configuration."""
    with _environment_lock:
        before = {key: os.environ[key] for key in values if key in os.environ}
        os.environ.update(values)
        try:
            yield
        finally:
            for key, value in values.items():
                if os.environ.get(key) != value:  # Another thread has set it meanwhile.
                    continue
                if key in before:
                    os.environ[key] = before[key]
                else:
                    del os.environ[key]


def default_environment(**defaults: str | None) -> contextlib.AbstractContextManager[None]:
    """The same for those that the user hasn't set."""
    with _environment_lock:
        added = {key: value for key, value in defaults.items() if value and key not in os.environ}
    return environment(**added)
