"""Reads the messages of a process that raymesh didn't start, and so can't trust to be sound."""

import dataclasses
import functools
import io
import pickle
import sys
import types
import typing
from collections.abc import Mapping
from typing import Any

_ATOMS = (int, str, bytes, bool, float, types.NoneType)
_LONGEST_INT = 256
"""In bits. Python refuses to print a huge number, or to make a float of it."""
_fields = functools.cache(typing.get_type_hints)


class _PlainUnpickler(pickle.Unpickler):
    """Builds raymesh's own records, and imports and calls nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        is_ours = module.partition(".")[0] == "raymesh" and module in sys.modules
        found = vars(sys.modules[module]).get(name) if is_ours else None
        if not (isinstance(found, type) and _is_plain_record(found)):
            raise pickle.UnpicklingError(f"{module}.{name} is not part of a message")
        return found


def load_screened(body: bytes) -> Any:
    return _PlainUnpickler(io.BytesIO(body)).load()


def conforms(value: Any, hint: Any) -> bool:
    """Whether `value` is of the type that `hint` names, down to the last field."""
    kind: Any = type(value)
    if hint is Any:
        return True
    if hint in _ATOMS:
        return kind is hint and (kind is not int or value.bit_length() <= _LONGEST_INT)
    origin = typing.get_origin(hint)
    if origin is None:
        return isinstance(value, hint) and _is_plain_record(kind) and _fields_conform(value, kind)
    arguments = typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(conforms(value, each) for each in arguments)
    if origin in (dict, Mapping):
        return kind is dict and all(all(map(conforms, item, arguments)) for item in value.items())
    if kind is not origin:
        return False
    if origin is tuple and arguments[-1] is not Ellipsis:
        return len(value) == len(arguments) and all(map(conforms, value, arguments))
    return all(conforms(each, arguments[0]) for each in value)


def _fields_conform(record: Any, kind: Any) -> bool:
    fields = _fields(kind)
    if isinstance(record, tuple):
        return len(record) == len(fields) and all(map(conforms, record, fields.values()))
    attributes = vars(record)
    if attributes.keys() != fields.keys():
        return False
    return all(conforms(attributes[name], hint) for name, hint in fields.items())


@functools.cache
def _is_plain_record(kind: Any) -> bool:
    if not kind.__module__.startswith("raymesh"):
        return False
    is_frozen = dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen  # type: ignore[union-attr]
    return bool(is_frozen or issubclass(kind, tuple))
