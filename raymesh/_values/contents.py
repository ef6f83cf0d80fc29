"""Finds the tensors and arrays in an object by its attributes, whatever its pickling shows."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator
from types import MemberDescriptorType
from typing import Any

from raymesh._memory.addresses import start_of
from raymesh._values.pieces import is_device_mesh, is_dtensor
from raymesh._values.sharded_tensors import is_sharded_tensor
from raymesh._values.slices import Slice, Slices

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})


def contents(root: Any, *, through_callables: bool = True) -> Iterator[tuple[str, Any]]:
    """Each tensor and array that has elements of its own, with a path to it."""
    return (each for each in _walk(root, through_callables) if start_of(each[1]))


def is_piece(value: Any) -> bool:
    return is_dtensor(value) or isinstance(value, Slice | Slices) or is_sharded_tensor(value)


def holds_pieces(root: Any) -> bool:
    return find(root, is_piece) is not None


def find(root: Any, is_wanted: Callable[[Any], bool]) -> Any:
    """The first such object that attributes and items lead to, or else `None`."""
    return next((value for _, value in _walk(root, True) if is_wanted(value)), None)


def path_to(root: Any, wanted: Any) -> str:
    """For an error message. Just `value` if only pickling leads there."""
    return next((path for path, value in _walk(root, True) if value is wanted), "value")


def _walk(root: Any, through_callables: bool) -> Iterator[tuple[str, Any]]:
    pending = deque([("value", root)])
    seen: set[int] = set()
    while pending:
        path, value = pending.popleft()
        if type(value) in ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        yield path, value
        if start_of(value) or _holds_no_data(value):
            continue
        if through_callables or not callable(value):
            pending += ((path + step, part) for step, part in _parts(value))


def _holds_no_data(value: Any) -> bool:
    tests = (inspect.isclass, inspect.ismodule, inspect.isroutine, is_device_mesh)
    return any(test(value) for test in tests)


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for index, (key, part) in enumerate(list(value.items())):
            yield f"[{key!r}]" if type(key) in ATOMS else f"[key {index}]", part
    elif isinstance(value, list | tuple | deque):
        yield from ((f"[{index}]", part) for index, part in enumerate(list(value)))
    for name, part in list(getattr(value, "__dict__", {}).items()):
        yield f".{name}", part
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind):
            for name, slot in vars(kind).items():
                if isinstance(slot, MemberDescriptorType) and hasattr(value, name):
                    yield f".{name}", slot.__get__(value)
