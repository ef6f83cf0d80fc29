"""Gives classes the names under which users know them, in tracebacks, reprs and pickles."""

import copyreg
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

C = TypeVar("C", bound=type)


def public_in(module: str) -> Callable[[C], C]:
    def rename(cls: C) -> C:
        cls.__module__ = module
        return cls

    return rename


public = public_in("raymesh")


def name_as_stored(*functions: Callable[..., Any]) -> None:
    """Checkpoints name these functions in `raymesh.stored`, wherever their code lives."""
    module = sys.modules.setdefault("raymesh.stored", types.ModuleType("raymesh.stored"))
    for function in functions:
        function.__module__ = module.__name__
        setattr(module, function.__name__, function)


def prints_as_its_base(cls: C) -> C:
    """For a private kind of error. It pickles by its own name."""
    home = f"{cls.__module__}:{cls.__qualname__}"

    def reduce(error: BaseException) -> tuple[object, ...]:
        return _rebuild, (home, error.args), vars(error)

    copyreg.pickle(cls, reduce)  # type: ignore[arg-type]
    base = cls.__bases__[0]
    cls.__module__, cls.__qualname__, cls.__name__ = base.__module__, base.__name__, base.__name__
    return cls


def _rebuild(home: str, args: tuple[object, ...]) -> object:
    return pkgutil.resolve_name(home)(*args)
