"""Splits the commonest values without pickling them again: atoms, and flat sets of host tensors.

Training loops send the same structure at every step, and pickling it costs more than moving it.
"""

import operator
import pickle
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raymesh.transport._memory import pins
from raymesh.transport._memory.addresses import bare_views, start_of_leaf, starts_of_tensors
from raymesh.transport._values.large_buffers import APART_FROM
from raymesh.transport._values.packed import Head, PackedValue
from raymesh.transport._values.staging import Item
from raymesh.transport._values.tensors import plain_tensor_types

_ATOMS = frozenset({type(None), bool, int, float, str})
_NONE = PackedValue((pickle.dumps(None, 5), b""), [], [], [])
_REMEMBERED = 64
_FACTS = [operator.attrgetter(name) for name in ("dtype", "shape", "requires_grad")]
_IS_CPU, _ATTRIBUTES = map(operator.attrgetter, ("is_cpu", "__dict__"))


@dataclass(slots=True)
class _Known:
    head: Head
    starts: list[int]
    resizes: int
    """The storages were large enough for as long as this count stands."""
    items: list[Item]
    """Bare views, which keep no tensor alive."""


class SplitCache:
    def __init__(self, split: Callable[[Any, bool, bool], PackedValue]) -> None:
        self._split = split
        # Apart, since a member often sends and receives one structure, in different tensors.
        self._sent: dict[Any, _Known] = {}
        self._filled: dict[Any, _Known] = {}

    def __call__(self, value: Any, filling: bool = False, message: bool = False) -> PackedValue:
        """With `message`, large buffers stay out of the skeleton."""
        if value is None:
            return _NONE
        kind = type(value)
        if kind in _ATOMS or (kind is bytes and len(value) < APART_FROM):
            return PackedValue((pickle.dumps(value, 5), b""), [], [], [])
        tensor_types = plain_tensor_types()
        try:
            if kind in tensor_types:
                found = _look_at_tensor(value)
            else:
                found = _look_at_container(value, tensor_types)
        except RuntimeError:  # Sparse and nested tensors have no pointer or no shape.
            found = None
        if found is None:
            return self._split(value, filling, message)
        return self._recall(value, filling, message, *found)

    def _recall(
        self,
        value: Any,
        filling: bool,
        message: bool,
        key: Any,
        tensors: list[Any],
        starts: list[int],
    ) -> PackedValue:
        resizes = pins.resizes
        cache = self._filled if filling else self._sent
        known = cache.get(key)
        moved = known is None or known.starts != starts
        if moved and not all(map(_IS_CPU, tensors)):  # Else the addresses show the device.
            return self._split(value, filling, message)
        if known is None:
            pins.watch_resizing()
            packed = self._split(value, filling, message)
            if (
                not packed.buffers
                and len(packed.leaves) == len(tensors)
                and all(map(operator.is_, packed.leaves, tensors))
            ):
                if len(cache) >= _REMEMBERED:
                    cache.clear()
                cache[key] = _Known(packed.head, starts, resizes, packed.items)
            return packed
        if moved or known.resizes != resizes:
            ends = list(map(operator.add, starts, map(len, known.items)))
            pins.check_extents(tensors, ends)
            items = bare_views(starts, ends)
            known = cache[key] = _Known(known.head, starts, resizes, items)
        packed = PackedValue(known.head, tensors, known.items, [])
        packed.starts = starts
        if filling:
            packed.filling, packed.value = True, value
            packed.is_simple = not packed.manifest.aliases
        return packed


def _look_at_tensor(tensor: Any) -> tuple[Any, list[Any], list[int]] | None:
    if not (tensor.is_cpu and tensor.is_contiguous()):
        return None
    if tensor.is_neg() or tensor.is_conj() or tensor.__dict__:
        return None
    key = (type(tensor), tensor.dtype, tensor.shape, tensor.requires_grad)
    return key, [tensor], [start_of_leaf(tensor)]


def _look_at_container(
    value: Any, tensor_types: tuple[type, ...]
) -> tuple[Any, list[Any], list[int]] | None:
    """A key that is equal only for values that pickle alike, the tensors, and their addresses."""
    kind = type(value)
    if kind not in (list, tuple, dict, OrderedDict) or not value:
        return None
    keyed = kind in (dict, OrderedDict)
    tensors = list(value.values() if keyed else value)
    if type(tensors[0]) not in tensor_types:
        return None
    classes = tuple(map(type, tensors))
    if not set(classes) <= set(tensor_types):
        return None
    base: Any = tensor_types[0]
    if not (tensors[0].is_cpu and all(map(base.is_contiguous, tensors))):
        return None
    if any(map(base.is_neg, tensors)) or any(map(_ATTRIBUTES, tensors)):
        return None
    dtypes, shapes, grads = (tuple(map(fact, tensors)) for fact in _FACTS)
    if any(dtype.is_complex for dtype in set(dtypes)):  # They may be lazily conjugated.
        return None
    names = None
    if keyed:
        if set(map(type, value)) != {str}:
            return None
        try:  # A state dict has an attribute with its modules' versions.
            names = (tuple(value), pickle.dumps(getattr(value, "__dict__", None)))
        except Exception:
            return None
    starts = starts_of_tensors(tensors)
    ties = None
    if len(set(starts)) < len(starts):
        if len(set(map(id, tensors))) < len(tensors):
            return None
        ties = tuple(starts)
    return (kind, names, ties, classes, dtypes, shapes, grads), tensors, starts
