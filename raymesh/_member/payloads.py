"""What calls, results and constructors' arguments become for their way through Ray."""

import pickle
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.cloudpickle import CloudPickler

from raymesh._values.serialize import deserialize, serialize

_ATOMS = frozenset({type(None), bool, float, str})
_LOADS_A_NAME = b"\x93"  # Pickle's STACK_GLOBAL.


def pack(value: Any) -> Any:
    """Ray unpickles nothing of the user's in this, but still counts the references in it."""
    if type(value) in _ATOMS or (type(value) is int and abs(value) < 2**63):
        return value
    return serialize(value, CloudPickler, (ray.ObjectRef, ActorHandle))


def snapshot(payload: Any) -> Any:
    """For one that isn't sent at once: its arrays are still the value's own, which may change."""
    if type(payload) is list and payload[3]:
        payload[3] = [buffer.copy() for buffer in payload[3]]
    return payload


def size_of(payload: Any) -> int:
    if type(payload) is not list:
        return len(payload) if type(payload) is str else 8
    return len(payload[0]) + sum(map(len, payload[2])) + sum(map(len, payload[3]))


def has_references(payload: Any) -> bool:
    return type(payload) is list and bool(payload[4])


def unpack(payload: Any) -> Any:
    if type(payload) is not list:
        return payload
    if not any(payload[1:]):  # Nothing but a skeleton.
        return pickle.loads(payload[0])
    return deserialize(payload, foreign_pieces=True)


def may_run_code(payload: Any) -> bool:
    """Whether unpacking might import a module or call a class, and so block."""
    if type(payload) is not list:
        return False
    return type(payload[0]) is not bytes or _LOADS_A_NAME in payload[0]
