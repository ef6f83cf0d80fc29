"""Pairs a message's tensors with those of `into`, by their place in the structure."""

import functools
import io
import pickle
from typing import Any

from raymesh.errors import ConfigError
from raymesh.transport import _leaves, _parcel
from raymesh.transport._parcel import Head, Parcel, pick, read_manifest
from raymesh.transport._staging import Item

_CACHED_SKELETON = 256 * 1024


def aim(head: Head, into: Parcel) -> Parcel:
    """A parcel for the message whose leaves are `into`'s. Raises on a mismatch, writing nothing."""
    if head == into.head and not into.manifest.aliases:
        parcel = Parcel(head, into.leaves, into.items, into.events)
        parcel.value = into.value
    else:
        small = len(head[0]) + len(into.head[0]) <= _CACHED_SKELETON
        parcel = _rearranged(head, into, (_cached_pairs if small else _pairs)(head, into.head))
    parcel.storages = into.storages
    parcel.overwritten = pick(into.leaves, into.manifest.tensors)
    return parcel


def _rearranged(head: Head, into: Parcel, pairs: list[list[int]]) -> Parcel:
    parcel = Parcel(head, [], [], into.events)
    echoes: list[tuple[Item, Item]] = []
    parcel.echoes = echoes
    for index, (spec, targets) in enumerate(zip(parcel.manifest.specs, pairs, strict=True)):
        items = [
            into.items[target]
            if into.manifest.specs[target].order == spec.order
            else _leaves.item_of(into.leaves[target], spec.order)
            for target in targets
        ]
        parcel.leaves.append(into.leaves[targets[0]])
        parcel.items.append(items[0])
        filled = parcel.items[parcel.manifest.aliases.get(index, index)]
        echoes += [(filled, item) for item in items if item is not filled and spec.nbytes]
    return parcel


def _pairs(message: Head, into: Head) -> list[list[int]]:
    """For each leaf of the message, the leaves of `into` that it fills."""
    sent, wanted = _places(message[0]), _places(into[0])
    for path in sent:
        if path not in wanted:
            raise _mismatch(f"the message has a tensor at {path}, and `into` has none")
    for path in wanted:
        if path not in sent:
            raise _mismatch(f"`into` has a tensor at {path}, and the message has none")
    ours, theirs = read_manifest(message[1]).specs, read_manifest(into[1]).specs
    pairs: list[list[int]] = [[] for _ in ours]
    for path, index in sent.items():
        have, want = ours[index], theirs[wanted[path]]
        if str(have) != str(want):
            raise _mismatch(f"at {path} the message has a {have} and `into` a {want}")
        if wanted[path] not in pairs[index]:
            pairs[index].append(wanted[path])
    if not all(pairs):
        raise _mismatch("the message has a tensor in a place that can't be named")
    return pairs


_cached_pairs = functools.lru_cache(maxsize=16)(_pairs)


def _mismatch(detail: str) -> ConfigError:
    return ConfigError(f"`into` doesn't match: {detail}. Nothing was written or consumed.")


class _Node:
    """Records how an object would be rebuilt, so that no user code runs on stand-in leaves."""

    parts: dict[str, Any]
    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any, **keywords: Any) -> "_Node":
        node = super().__new__(cls)
        node.arguments = arguments
        node.parts = {f"[{index}]": value for index, value in enumerate(arguments)}
        node.parts |= {f".{name}": value for name, value in keywords.items()}
        return node

    def __call__(self, *arguments: Any) -> "_Node":
        return _Node(*arguments)

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.parts |= {f".{name}": value for name, value in state.items()}
        else:
            self.parts[".state"] = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.parts[f"[{key!r}]"] = value

    def append(self, value: Any) -> None:
        self.parts[f"[{len(self.parts)}]"] = value

    def __repr__(self) -> str:
        return repr(self.arguments)


class _Leaf(_Node):
    pass


class _Outliner(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (_leaves.__name__, _leaves._set_attributes.__name__):
            return _Node.__setstate__
        return _Leaf if (module, name) == (_parcel.__name__, _parcel.leaf.__name__) else _Node


def _places(skeleton: bytes) -> dict[str, int]:
    """Maps each path at which the skeleton has a leaf to that leaf."""
    places: dict[str, int] = {}
    seen: set[int] = set()
    root = _Outliner(io.BytesIO(skeleton)).load()
    pending: list[tuple[str, Any]] = [("value", root)]
    while pending:
        path, value = pending.pop()
        if isinstance(value, _Leaf):
            places[path] = value.arguments[0]
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, _Node):
            children = sorted(value.parts.items(), key=lambda part: part[0], reverse=True)
        elif isinstance(value, dict):
            children = [(f"[{key!r}]", value[key]) for key in sorted(value, key=repr, reverse=True)]
        elif isinstance(value, list | tuple):
            children = [(f"[{index}]", child) for index, child in enumerate(value)][::-1]
        else:
            continue
        pending += [
            (path + step, child)
            for step, child in children
            if isinstance(child, _Node | dict | list | tuple)
        ]
    return places
