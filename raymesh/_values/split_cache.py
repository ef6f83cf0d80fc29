"""Splits the commonest values without pickling them again: atoms, arrays and sets of host tensors.

Training loops send the same structure at every step, and pickling it costs more than moving it.
"""

import operator
import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raymesh._memory import pins
from raymesh._memory.addresses import bare_view, bare_views, start_of_leaf, starts_of_tensors
from raymesh._values.large_buffers import APART_FROM
from raymesh._values.packed import Head, PackedValue
from raymesh._values.shared_targets import may_overlap
from raymesh._values.staging import Item, Staged
from raymesh._values.targets import prepare_target
from raymesh._values.tensors import check_fillable, is_plain_array, plain_tensor_types

_ATOMS = frozenset({type(None), bool, int, float, str})
_NONE = PackedValue((pickle.dumps(None, 5), b""), [], [], [])
_REMEMBERED = 64
_OF_ONE_KEY = 8
_ATTRIBUTES, _IS_NESTED = map(operator.attrgetter, ("__dict__", "is_nested"))


@dataclass(slots=True)
class _Known:
    head: Head
    is_alike: Callable[..., bool]
    """Whether tensors have the same classes, devices, dtypes, shapes, strides and flags."""
    tied: bool
    starts: list[int]
    resizes: int
    """The storages were large enough for as long as this count stands."""
    items: list[Item]
    """Bare views, which keep no tensor alive."""


class SplitCache:
    def __init__(self, split: Callable[..., PackedValue]) -> None:
        self._split = split
        # Apart, since a member often sends and receives one structure, in different tensors.
        self._sent: dict[Any, list[_Known]] = {}
        self._filled: dict[Any, list[_Known]] = {}
        self._arrays: dict[Any, Head] = {}

    def __call__(self, value: Any, filling: bool = False, message: bool = False) -> PackedValue:
        """`filling` is for an `into`. With `message`, large buffers stay out of the skeleton."""
        if filling:
            return prepare_target(value, self._recall, self._split)
        return self._recall(value, False, message)

    def _recall(self, value: Any, filling: bool, message: bool) -> PackedValue:
        if value is None:
            return _NONE
        kind = type(value)
        if kind in _ATOMS or (kind is bytes and len(value) < APART_FROM):
            return PackedValue((pickle.dumps(value, 5), b""), [], [], [])
        if is_plain_array(value) and value.flags.c_contiguous and value.dtype.isbuiltin == 1:
            return self._recall_array(value, filling)
        found = _look_at(value)
        if found is None:
            return self._split(value, filling, message)
        key, tensors, starts = found
        cache, resizes = self._filled if filling else self._sent, pins.resizes
        for index, known in enumerate(variants := cache.get(key, [])):
            if known.is_alike(*tensors) and (
                current := _moved(known, tensors, starts, resizes, filling)
            ):
                variants[index] = current
                return _packed(value, tensors, current, filling)
        pins.watch_resizing()
        packed = self._split(value, filling, message)
        if new := _remembered(packed, tensors, starts, resizes):
            if len(cache) >= _REMEMBERED:
                cache.clear()
            cache[key] = [new, *variants[: _OF_ONE_KEY - 1]]
        return packed

    def _recall_array(self, array: Any, filling: bool) -> PackedValue:
        key = array.dtype.char, array.shape
        if (head := self._arrays.get(key)) is None:
            if len(self._arrays) >= _REMEMBERED:
                self._arrays.clear()
            packed = self._split(array, filling, False)
            self._arrays[key] = packed.head
            return packed
        packed = PackedValue(head, [array], [bare_view(start_of_leaf(array), array.nbytes)], [])
        if filling:
            check_fillable(array)
            packed.filling = packed.is_simple = True
            packed.value = array
        return packed


def _look_at(value: Any) -> tuple[Any, list[Any], list[int]] | None:
    """A key, the tensors and their addresses. Values of one key pickle alike if the tensors do."""
    kind, tensor_types = type(value), plain_tensor_types()
    names = None
    if kind in tensor_types:
        tensors = [value]
    elif kind in (list, tuple, dict, OrderedDict) and value:
        keyed = kind in (dict, OrderedDict)
        tensors = list(value.values() if keyed else value)
        if type(tensors[0]) not in tensor_types or not set(map(type, tensors)) <= {*tensor_types}:
            return None
        if keyed and (names := _names_of(value)) is None:
            return None
    else:
        return None
    # torch's check would abort the process on a nested tensor.
    if not tensors[0].is_cpu or any(map(_IS_NESTED, tensors)) or any(map(_ATTRIBUTES, tensors)):
        return None
    try:
        return (kind, names, len(tensors), tensors[0].shape), tensors, starts_of_tensors(tensors)
    except RuntimeError:  # Sparse tensors have no address.
        return None


def _names_of(value: dict[Any, Any]) -> tuple[Any, ...] | None:
    if set(map(type, value)) != {str}:
        return None
    try:  # A state dict has an attribute with its modules' versions.
        return tuple(value), pickle.dumps(getattr(value, "__dict__", None))
    except Exception:
        return None


def _remembered(
    packed: PackedValue, tensors: list[Any], starts: list[int], resizes: int
) -> _Known | None:
    leaves = packed.leaves
    if packed.buffers or len(leaves) != len(tensors) or not all(map(operator.is_, leaves, tensors)):
        return None
    if packed.overlaps or Staged in map(type, packed.items):
        return None
    try:  # torch.compile's own check, several times quicker than asking each tensor from Python.
        guards = sys.modules["torch"]._C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
    except (AttributeError, TypeError):  # It is private. Without it, every value is pickled.
        return None
    tied = len(set(starts)) < len(starts)
    return _Known(packed.head, guards.check, tied, starts, resizes, packed.items)


def _moved(
    known: _Known, tensors: list[Any], starts: list[int], resizes: int, filling: bool
) -> _Known | None:
    """With the addresses that they have now. `None` if their ties may have changed."""
    if known.tied and len(set(map(id, tensors))) < len(tensors):
        return None
    if starts == known.starts:
        if known.resizes == resizes:
            return known
    elif known.tied or len(set(starts)) < len(starts):
        return None
    ends = list(map(operator.add, starts, map(len, known.items)))
    if filling and not known.tied and may_overlap(starts, ends):
        return None
    pins.check_extents(tensors, ends)
    return _Known(known.head, known.is_alike, known.tied, starts, resizes, bare_views(starts, ends))


def _packed(value: Any, tensors: list[Any], known: _Known, filling: bool) -> PackedValue:
    packed = PackedValue(known.head, tensors, known.items, [])
    packed.starts = known.starts
    if filling:
        packed.filling, packed.value = True, value
        packed.is_simple = not packed.manifest.aliases
    return packed
