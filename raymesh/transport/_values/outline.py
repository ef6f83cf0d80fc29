"""Reads a skeleton without running it: where its leaves lie, each named by a path."""

import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from raymesh.transport._values.packed import Joiner
from raymesh.transport._values.pieces import Region
from raymesh.transport._values.slices import region_at


class Place(NamedTuple):
    leaf: int
    region: Region | None
    in_attribute: bool
    """Of a tensor. Such a place is filled only if both ends have it."""
    wrapped: bool
    """Whether it is part of a wrapper subclass of `Tensor`."""
    entry: str
    """The start of its path that leads through dictionaries alone."""


class Outline(NamedTuple):
    """Each part goes by paths."""

    places: dict[str, Place]
    settings: dict[str, Any]
    """The state of wrappers, besides their tensors."""
    entries: dict[str, bool]
    """All that is reached through dictionaries alone, and whether it is one itself."""

    def add_place(self, path: str, leaf: int) -> None:
        self.places[path] = Place(leaf, None, False, False, "value")


def outline_of(skeleton: bytes, regions: Sequence[Region | None] = ()) -> Outline:
    """`regions` are those of a skeleton with numbered pieces."""
    outline = Outline({}, {}, {})
    outliner = _Outliner(io.BytesIO(skeleton), buffers=itertools.repeat(b""))
    outliner.parts = _PARTS | {"piece": lambda local, number, _: _held(local, regions[number])}
    seen: set[int] = set()
    pending: list[_Visit] = [("value", outliner.load(), None, False, "value")]
    # Attributes come last, since one may lead back to a part that has a path of its own.
    attributes: list[_Visit] = []
    in_attribute = False
    while pending or attributes:
        if not pending:
            pending, attributes, in_attribute = attributes[::-1], [], True
        path, value, region, wrapped, entry = pending.pop()
        keyed = entry == path and isinstance(value, dict | _Dictionary)
        if entry == path:
            outline.entries[path] = keyed
        if not isinstance(value, _Recipe | dict | list | tuple):
            continue
        region = getattr(value, "region", None) or region
        if isinstance(value, _Leaf):
            outline.places[path] = Place(value.arguments[0], region, in_attribute, wrapped, entry)
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, _Recipe):
            if value.settings is not None:
                wrapped = True
                for name, part in value.settings.items():
                    outline.settings[f"{path}.{name}"] = _plain(part)
            attributes += [
                (f"{path}.{name}", value.attributes[name], None, wrapped, entry)
                for name in sorted(value.attributes or ())
            ]
        pending += [
            (path + step, child, region, wrapped, path + step if is_entry else entry)
            for step, child in _children(value)
            if (is_entry := keyed and step[0] == "[") or isinstance(child, _CONTAINERS)
        ][::-1]
    return outline


_Visit = tuple[str, Any, Region | None, bool, str]


class _Recipe:
    """Records how an object would be rebuilt, so that no user code runs on stand-in leaves."""

    parts: dict[str, Any]
    arguments: tuple[Any, ...]
    attributes: Any = None
    """Those of a tensor."""
    region: Region | None = None
    settings: dict[str, Any] | None = None
    """The state of a wrapper subclass of `Tensor`."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> "_Recipe":
        node = super().__new__(cls)
        node.arguments = arguments
        node.parts = {f"[{index}]": value for index, value in enumerate(arguments)}
        node.parts |= {f".{name}": value for name, value in keywords.items()}
        return node

    def __call__(self, *arguments: Any) -> "_Recipe":
        return _Recipe(*arguments)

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


class _Leaf(_Recipe):
    pass


class _Dictionary(_Recipe):
    """One of the standard library's subclasses of `dict`."""

    def __new__(cls, *_arguments: Any) -> "_Dictionary":
        node = super().__new__(cls)
        assert isinstance(node, _Dictionary)
        return node


_CONTAINERS = (_Recipe, dict, list, tuple)


def _held(local: _Recipe, region: Region | None) -> _Recipe:
    local.region = region
    return local


def _wrapper(*arguments: Any) -> _Recipe:
    node, state = _Recipe(*arguments), arguments[-1]
    parts = state if isinstance(state, tuple) else (state,)  # With slots, it is two.
    node.settings = {k: v for part in parts if isinstance(part, dict) for k, v in part.items()}
    return node


def _plain(value: Any, depth: int = 8) -> Any:
    """An outline as something to compare. Leaves are all alike."""
    if isinstance(value, _Leaf) or not depth:
        return None
    if isinstance(value, _Recipe):
        value = value.parts
    if isinstance(value, dict):
        return {repr(key): _plain(part, depth - 1) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part, depth - 1) for part in value]
    return sorted(map(repr, value)) if isinstance(value, set | frozenset) else repr(value)


_PARTS: dict[str, Any] = {
    "leaf": _Leaf,
    "load_class": lambda _pickled: _Recipe,
    "_subclassed": lambda _kind, inner, _requires_grad: inner,
    "_array_subclassed": lambda _kind, inner: inner,
    "_set_attributes": lambda node, attributes: setattr(node, "attributes", attributes),
    "_dtensor": lambda local, region, *_: _held(local, region and Region(*region)),
    "_slice": lambda local, *where: _held(local, region_at(*where)),
}


class _Outliner(Joiner):
    """Sees through a tensor's class, so that any two classes can be paired."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
            return _wrapper
        if module == "collections" and name in ("OrderedDict", "defaultdict"):
            return _Dictionary
        return self.parts.get(name, _Recipe) if module.startswith("raymesh.") else _Recipe


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, _Recipe):
        yield from sorted(value.parts.items(), key=lambda part: part[0])
    elif isinstance(value, dict):
        yield from ((f"[{key!r}]", value[key]) for key in sorted(value, key=repr))
    else:
        yield from ((f"[{index}]", child) for index, child in enumerate(value))
