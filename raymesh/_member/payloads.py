"""What calls, results and constructors' arguments become for their way to another process.

A *payload* is an atom, a tuple of atoms, or a `Serialized` list. One that is too large for a
frame travels as a message of its own, and may be frozen for that as it is packed.
"""

import pickle
from collections.abc import Callable
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.cloudpickle import CloudPickler

from raymesh._messages import Failure
from raymesh._values import serialize
from raymesh._values.serialize import SMALL, Serialized

Freeze = Callable[[Serialized], Any]

_FIXED = frozenset({type(None), bool, float})
_LONGEST_ATOM = 4096
_MOST_ATOMS = 15
_LOADS_A_NAME = b"\x93"  # Pickle's STACK_GLOBAL.


def pack(value: Any, freeze: Freeze | None = None) -> Any:
    """A snapshot. Ray unpickles nothing of the user's in it, but counts the references in it."""
    if _is_atom(value):
        return value

    def keep(serialized: Serialized) -> Any:
        if freeze is None or has_references(serialized) or size_of(serialized) <= SMALL:
            return serialize.snapshot(serialized)
        return freeze(serialized)

    return pack_with(keep, value)


def pack_call(
    target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], freeze: Freeze | None
) -> Any:
    parts = target, *args, *kwargs, *kwargs.values()
    if len(parts) <= _MOST_ATOMS and all(map(_is_atom, parts)):
        return target, args, kwargs
    return pack((target, args, kwargs), freeze)


def pack_with(keep: Callable[[Serialized], Any], value: Any) -> Any:
    return serialize.serialize(value, CloudPickler, (ray.ObjectRef, ActorHandle), keep)


def size_of(payload: Any) -> int:
    kind = type(payload)
    if kind is list:
        return serialize.size_of(payload)
    if kind is Failure:
        return len(str(payload.error)) + len(payload.pickled_cause or b"")
    return len(payload) if kind in (str, bytes) else 8


def has_references(payload: Any) -> bool:
    return type(payload) is list and bool(payload[4])


def unpack(payload: Any) -> Any:
    if type(payload) is not list:
        return payload
    if not any(payload[1:]):  # Nothing but a skeleton.
        return pickle.loads(payload[0])
    return serialize.deserialize(payload, foreign_pieces=True)


def may_run_code(payload: Any) -> bool:
    """Whether unpacking might import a module or call a class, and so block."""
    if type(payload) is not list:
        return False
    return type(payload[0]) is not bytes or _LOADS_A_NAME in payload[0]


def _is_atom(value: Any) -> bool:
    kind = type(value)
    if kind is int:
        return bool(abs(value) < 2**63)
    return kind in _FIXED or (kind in (str, bytes) and len(value) <= _LONGEST_ATOM)
