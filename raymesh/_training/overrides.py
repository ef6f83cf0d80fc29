"""Changes a library's objects for a while, and checks that it has the names that raymesh needs."""

import contextlib
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from raymesh.errors import ConfigError

_ABSENT = object()


@contextlib.contextmanager
def overridden(owner: Any, **values: Any) -> Iterator[None]:
    """Sets attributes of an instance, which may hide its class's methods."""
    before = {name: vars(owner).get(name, _ABSENT) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = value


def require_names(owner: Any, names: Iterable[str], installed: str, needed: str) -> None:
    for name in names:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            raise ConfigError(
                f"raymesh needs {needed}. In {installed}, {type(owner).__name__} has no {name}"
            ) from None
