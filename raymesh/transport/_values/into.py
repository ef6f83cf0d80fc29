"""Pairs a message's tensors with those of `into`, by their place in the structure."""

import functools
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

from raymesh.errors import ConfigError
from raymesh.transport._values import tensors
from raymesh.transport._values.packed import Head, Joiner, PackedValue, read_manifest
from raymesh.transport._values.pieces import Region
from raymesh.transport._values.staging import Item

_CACHED_SKELETON = 256 * 1024


def match_into(head: Head, into: PackedValue) -> PackedValue:
    """The message's value over `into`'s leaves. Raises on a mismatch, writing nothing."""
    if head == into.head and not into.manifest.aliases:
        packed = PackedValue(head, into.leaves, into.items, into.events)
        packed.value = into.value
    else:
        small = len(head[0]) + len(into.head[0]) <= _CACHED_SKELETON
        packed = _rearranged(head, into, (_cached_pairs if small else _pairs)(head, into.head))
    packed.into = into
    return packed


def _rearranged(head: Head, into: PackedValue, pairs: list[list[int]]) -> PackedValue:
    packed = PackedValue(head, [], [], into.events)
    extra_copies: list[tuple[Item, Item]] = []
    packed.extra_copies = extra_copies
    for index, (spec, targets) in enumerate(zip(packed.manifest.specs, pairs, strict=True)):
        items = [
            into.items[target]
            if into.manifest.specs[target].order == spec.order
            else tensors.item_of(into.leaves[target], spec.order)
            for target in targets
        ]
        if targets:
            packed.leaves.append(into.leaves[targets[0]])
        else:
            spare = tensors.empty(spec, "cpu", None)
            packed.leaves.append(tensors.restore_view(spare, spec, shared=False))
            items = [tensors.item_of(spare)]
        packed.items.append(items[0])
        filled = packed.items[packed.manifest.aliases.get(index, index)]
        extra_copies += [(filled, item) for item in items if item is not filled and spec.nbytes]
    return packed


def _pairs(message: Head, into: Head) -> list[list[int]]:
    """For each leaf of the message, the leaves of `into` that it fills."""
    (sent, sent_settings), (wanted, kept_settings) = _places(message[0]), _places(into[0])
    for path, place in sent.items():
        if path not in wanted and not place.in_attribute:
            raise _mismatch(f"the message has a tensor at {path}, and `into` has none")
    for path, place in wanted.items():
        if path not in sent and not place.in_attribute:
            raise _mismatch(f"`into` has a tensor at {path}, and the message has none")
    ours, theirs = read_manifest(message[1]).specs, read_manifest(into[1]).specs
    if len({place.leaf for place in sent.values()}) < len(ours):
        raise _mismatch("the message has a tensor in a place that can't be named")
    for path, setting in sent_settings.items():
        if kept_settings.get(path, setting) != setting:  # Such as the scale of quantized data.
            raise _mismatch(
                f"{path} differs, and would give the wrapper's new data another meaning"
            )
    pairs: list[list[int]] = [[] for _ in ours]
    for path, place in sent.items():
        if (target := wanted.get(path)) is None:
            continue
        if place.region != target.region:
            raise _mismatch(
                f"at {path} the message has {place.region or 'a whole tensor'} and `into` "
                f"{target.region or 'a whole tensor'}. A piece is only filled from the same "
                "region: gather it with full_tensor(), and cut it at the receiver"
            )
        have, want = ours[place.leaf], theirs[target.leaf]
        if str(have) != str(want):
            raise _mismatch(f"at {path} the message has a {have} and `into` a {want}")
        if target.leaf not in pairs[place.leaf]:
            pairs[place.leaf].append(target.leaf)
    return pairs


_cached_pairs = functools.lru_cache(maxsize=16)(_pairs)


def _mismatch(detail: str) -> ConfigError:
    return ConfigError(f"`into` doesn't match: {detail}. Nothing was written or consumed.")


class _Outline:
    """Records how an object would be rebuilt, so that no user code runs on stand-in leaves."""

    parts: dict[str, Any]
    arguments: tuple[Any, ...]
    attributes: Any = None
    """Those of a tensor."""
    region: Region | None = None
    settings: dict[str, Any] | None = None
    """The state of a wrapper subclass of `Tensor`."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> "_Outline":
        node = super().__new__(cls)
        node.arguments = arguments
        node.parts = {f"[{index}]": value for index, value in enumerate(arguments)}
        node.parts |= {f".{name}": value for name, value in keywords.items()}
        return node

    def __call__(self, *arguments: Any) -> "_Outline":
        return _Outline(*arguments)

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


class _Leaf(_Outline):
    pass


def _piece(local: _Outline, region: Any, *_rest: Any) -> _Outline:
    local.region = region and Region(*region)
    return local


def _wrapper(*arguments: Any) -> _Outline:
    node, state = _Outline(*arguments), arguments[-1]
    parts = state if isinstance(state, tuple) else (state,)  # With slots, it is two.
    node.settings = {k: v for part in parts if isinstance(part, dict) for k, v in part.items()}
    return node


def _plain(value: Any, depth: int = 8) -> Any:
    """An outline as something to compare. Leaves are all alike."""
    if isinstance(value, _Leaf) or not depth:
        return None
    if isinstance(value, _Outline):
        value = value.parts
    if isinstance(value, dict):
        return {repr(key): _plain(part, depth - 1) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part, depth - 1) for part in value]
    return sorted(map(repr, value)) if isinstance(value, set | frozenset) else repr(value)


class _Outliner(Joiner):
    """Sees through a tensor's class, so that any two classes can be paired."""

    parts = {  # noqa: RUF012 (never changed)
        "leaf": _Leaf,
        "load_class": lambda _pickled: _Outline,
        "_subclassed": lambda _kind, inner, _requires_grad: inner,
        "_array_subclassed": lambda _kind, inner: inner,
        "_set_attributes": lambda node, attributes: setattr(node, "attributes", attributes),
        "_dtensor": _piece,
    }

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
            return _wrapper
        return self.parts.get(name, _Outline) if module.startswith("raymesh.") else _Outline


class _Place(NamedTuple):
    leaf: int
    region: Region | None
    in_attribute: bool
    """Of a tensor. Such a place is filled only if both ends have it."""


def _places(skeleton: bytes) -> tuple[dict[str, _Place], dict[str, Any]]:
    """The skeleton's leaves, and the settings of its wrappers, each by its path."""
    places: dict[str, _Place] = {}
    settings: dict[str, Any] = {}
    seen: set[int] = set()
    root = _Outliner(io.BytesIO(skeleton)).load()
    pending: list[tuple[str, Any, Region | None]] = [("value", root, None)]
    # Attributes come last, since one may lead back to a part that has a path of its own.
    attributes: list[tuple[str, Any, Region | None]] = []
    in_attribute = False
    while pending or attributes:
        if not pending:
            pending, attributes, in_attribute = attributes[::-1], [], True
        path, value, region = pending.pop()
        region = getattr(value, "region", None) or region
        if isinstance(value, _Leaf):
            places[path] = _Place(value.arguments[0], region, in_attribute)
        if id(value) in seen:
            continue
        seen.add(id(value))
        pending += [(path + step, child, region) for step, child in _children(value)][::-1]
        if isinstance(value, _Outline) and value.settings:
            settings |= {f"{path}.{name}": _plain(part) for name, part in value.settings.items()}
        if isinstance(value, _Outline) and value.attributes:
            attributes += [
                (f"{path}.{name}", value.attributes[name], None)
                for name in sorted(value.attributes)
            ]
    return places, settings


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    children: list[tuple[str, Any]] = []
    if isinstance(value, _Outline):
        children = sorted(value.parts.items(), key=lambda part: part[0])
    elif isinstance(value, dict):
        children = [(f"[{key!r}]", value[key]) for key in sorted(value, key=repr)]
    elif isinstance(value, list | tuple):
        children = [(f"[{index}]", child) for index, child in enumerate(value)]
    return (each for each in children if isinstance(each[1], _Outline | dict | list | tuple))
