"""A `State`'s plain values: tensors, containers, `PerRank`s and all that is kept as it is."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from raymesh._memory.addresses import start_of
from raymesh._state.restoring import (
    Entry,
    Restoring,
    items_of,
    list_tensors,
    mismatch,
    name_of_dtype,
    path_of,
)
from raymesh._state.stored import Keys
from raymesh._values.contents import holds_pieces
from raymesh._values.per_rank import PerRank
from raymesh._values.pieces import is_dtensor
from raymesh._values.tensors import is_plain_array


def plan_pieces(restoring: Restoring, keys: Keys, value: Any) -> None:
    """Has the value's pieces filled in place. Its other tensors come new, of whatever shape."""
    restoring.whole.append(keys)
    if not holds_pieces(value):
        return
    if isinstance(value, dict | list):
        for key, inner in items_of(value).items():
            plan_pieces(restoring, (*keys, key), inner)
    else:
        restoring.fill(keys, value)


class ValueEntry:
    """It is replaced by the committed value. Only its pieces are filled in place."""

    is_required = False

    def __init__(self, keys: Keys, value: Any) -> None:
        self._keys = keys
        self._value = value

    def save(self) -> Any:
        return self._value

    def objects(self, restoring: Restoring) -> Iterator[Keys]:
        if not restoring.has_pieces_under(self._keys) and not holds_pieces(self._value):
            yield self._keys

    def plan(self, restoring: Restoring, survey: Any) -> None:
        plan_pieces(restoring, self._keys, self._value)

    def load(self, committed: Any) -> Any:
        return committed


class TensorEntry:
    """It is filled in place. One that is no parameter is replaced if it has changed its shape."""

    def __init__(self, keys: Keys, tensor: Any) -> None:
        self._keys = keys
        self._tensor = tensor
        self._is_array = is_plain_array(tensor)
        is_parameter = not self._is_array and tensor.is_leaf and tensor.requires_grad
        self.is_required = (
            is_parameter or is_dtensor(tensor) or type(tensor).__name__ == "Parameter"
        )
        self._is_kept = self.is_required

    def save(self) -> Any:
        return self._tensor if self._is_array else self._tensor.detach()

    def objects(self, restoring: Restoring) -> Iterable[Keys]:
        return () if self._keys in restoring.tensors or self.is_required else (self._keys,)

    def plan(self, restoring: Restoring, survey: Any) -> None:
        tensor = self._tensor
        stored = restoring.tensors.get(self._keys)
        restoring.whole.append(self._keys)
        if self.is_required:
            if stored is not None or survey is None:
                restoring.check_tensor(self._keys, tensor.shape, tensor.dtype)
        elif stored is not None and self._is_fillable(restoring):
            self._is_kept = (stored.shape, stored.dtype) == (
                tensor.shape,
                name_of_dtype(tensor.dtype),
            )
        if self._is_kept:
            restoring.claimed.add(start_of(tensor))
            restoring.fill(self._keys, tensor)

    def _is_fillable(self, restoring: Restoring) -> bool:
        """A new `State` may have one tensor under two names that have since gone separate ways."""
        tensor = self._tensor
        if not start_of(tensor) or start_of(tensor) in restoring.claimed:
            return False
        if self._is_array:
            return bool(tensor.flags.writeable and all(tensor.strides))
        return not tensor.requires_grad and not tensor.is_inference() and all(tensor.stride())

    def load(self, committed: Any) -> Any:
        if not self._is_kept:
            return committed
        if committed is not self._tensor:  # It was read whole, inside a `PerRank`.
            self.save()[...] = committed
        return self._tensor


class ContainerEntry:
    """A dictionary, a list or a tuple. `inner` has entries for what isn't just plain values."""

    def __init__(self, keys: Keys, value: Any, inner: dict[Any, Entry]) -> None:
        self._keys = keys
        self._value = value
        self._inner = inner
        self._present: list[Any] = []
        self._is_kept = False
        self.is_required = any(each.is_required for each in inner.values())

    def save(self) -> Any:
        if not self.is_required:
            return self._value
        saved = items_of(self._value) | {key: each.save() for key, each in self._inner.items()}
        is_sequence = not isinstance(self._value, dict)
        if is_sequence and all(isinstance(each, TensorEntry) for each in self._inner.values()):
            return list(saved.values())
        return saved  # Ranks' dictionaries are merged by key, so an index serves as one.

    def objects(self, restoring: Restoring) -> Iterator[Keys]:
        if not self.is_required and not restoring.tensors_under(self._keys):
            if not holds_pieces(self._value):
                yield self._keys
            return
        for each in self._inner.values():
            yield from each.objects(restoring)

    def plan(self, restoring: Restoring, survey: Any) -> None:
        # One container under two names may have become two.
        self._is_kept = id(self._value) not in restoring.claimed
        restoring.claimed.add(id(self._value))
        committed = dict.fromkeys(restoring.keys_in(self._keys, survey))
        for key, each in self._inner.items():
            if key in committed:
                self._present.append(key)
                each.plan(restoring, items_of(survey).get(key))
            elif each.is_required:
                where = path_of((*self._keys, key))
                raise mismatch(f"the State has {where}, and the commit doesn't")
        if not self.is_required:
            restoring.whole.append(self._keys)
            return
        own = items_of(self._value)
        are_all_required = len(own) == sum(each.is_required for each in self._inner.values())
        others = [(*self._keys, key) for key in committed if key not in self._inner]
        if are_all_required:
            restoring.check_left_out(others)
        else:
            restoring.whole += others

    def load(self, committed: Any) -> Any:
        items = dict(items_of(committed))
        for key in self._present:
            items[key] = self._inner[key].load(items.get(key))
        if not self.is_required and type(committed) is not type(self._value):
            return _refilled(copy.copy(committed), items) if self._present else committed
        own = items_of(self._value)
        if own and len(own) == sum(each.is_required for each in self._inner.values()):
            items = {key: items[key] for key in own}
        return _refilled(self._value if self._is_kept else copy.copy(self._value), items)


def _refilled(container: Any, items: dict[Any, Any]) -> Any:
    """In place, unless it is a tuple."""
    if isinstance(container, dict):
        container.clear()
        for key, value in items.items():
            container[key] = value
        return container
    values = [items[index] for index in sorted(items)]
    if isinstance(container, list):
        container[:] = values
        return container
    return getattr(type(container), "_make", type(container))(values)


class PerRankEntry:
    """The first reading has all of its value, and so the inner entry is loaded from that."""

    def __init__(self, keys: Keys, marked: PerRank, inner: Entry) -> None:
        self._keys = keys
        self._marked = marked
        self._inner = inner
        self._committed: Any = None
        self.is_required = inner.is_required

    def save(self) -> Any:
        return PerRank(self._inner.save())

    def objects(self, restoring: Restoring) -> Iterator[Keys]:
        yield self._keys

    def plan(self, restoring: Restoring, survey: Any) -> None:
        self._committed = survey
        if survey is not None:
            own = Restoring(dict(list_tensors(self._keys, survey)), restoring.partial, None)
            self._inner.plan(own, survey)

    def load(self, committed: Any) -> Any:
        if self._committed is None:
            return self._marked if self.is_required else PerRank(None)
        return PerRank(self._inner.load(self._committed))
