"""Reads a skeleton without running it: where its leaves lie, each named by a path."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from raymesh._values.documents import digest_of
from raymesh._values.pieces import Region
from raymesh._values.recipes import (
    DictRecipe,
    LeafRecipe,
    PerRankRecipe,
    Recipe,
    SlicesRecipe,
    are_plain,
    name_of,
    read_recipes,
    steps_to,
)

_CONTAINERS = (Recipe, dict, list, tuple)
TABLE_FROM = 1024
"""A dictionary with this many plain keys and plain values is a *table*, and counts as one value."""


class Place(NamedTuple):
    leaf: int
    region: Region | None
    in_attribute: bool
    """Of a tensor. Such a place is filled only if both ends have it."""
    wrapped: bool
    """Whether it is part of a wrapper subclass of `Tensor`."""
    entry: str
    """The start of its path that leads through dictionaries alone."""
    whole: str | None = None
    """For a piece of a `Slices`, the path of that, by which the whole tensor goes."""
    in_object: bool = False
    """Whether it lies in an object, whose class may need it in order to be unpickled."""
    is_per_rank: bool = False


class Outline(NamedTuple):
    """Each part goes by paths."""

    places: dict[str, Place]
    settings: dict[str, Any]
    """The state of wrappers, besides their tensors."""
    entries: dict[str, bool]
    """All but `None` that is reached through dictionaries alone, and whether it is one itself."""
    key_steps: dict[str, list[str]]
    """For each mapping with objects among its keys, the step to each item in its order."""
    per_rank: list[str]
    """The paths of the `PerRank`s. A path leads through one without a step."""

    def by_whole(self) -> dict[str, list[str]]:
        """The paths of each whole tensor's places. Only a `Slices` has more than one."""
        paths: dict[str, list[str]] = {}
        for path, place in self.places.items():
            paths.setdefault(place.whole or path, []).append(path)
        return paths

    def add_place(self, path: str, leaf: int) -> None:
        self.places[path] = Place(leaf, None, False, False, "value", in_object=True)


class _Visit(NamedTuple):
    path: str
    value: Any
    region: Region | None
    wrapped: bool
    entry: str
    in_object: bool
    is_per_rank: bool


def outline_of(skeleton: bytes, regions: Sequence[Region | None] = ()) -> Outline:
    """`regions` are those of a skeleton with numbered pieces."""
    outline = Outline({}, {}, {}, {}, [])
    seen: set[int] = set()
    pending = [_Visit("value", read_recipes(skeleton, regions), None, False, "value", False, False)]
    # Attributes come last, since one may lead back to a part that has a path of its own.
    attributes: list[_Visit] = []
    in_attribute = False
    while pending or attributes:
        if not pending:
            pending, attributes, in_attribute = attributes[::-1], [], True
        visit = pending.pop()
        path, value, region, wrapped, entry, in_object, is_per_rank = visit
        is_entry = entry == path and not is_per_rank
        keyed = is_entry and isinstance(value, dict | DictRecipe)
        if is_entry and value is not None:
            outline.entries[path] = keyed
        if not isinstance(value, _CONTAINERS):
            continue
        if isinstance(value, PerRankRecipe):
            outline.per_rank.append(path)
            pending.append(visit._replace(value=value.arguments[0], is_per_rank=True))
            continue
        region = getattr(value, "region", None) or region
        facts = in_attribute, wrapped, entry
        if isinstance(value, LeafRecipe):
            leaf = value.arguments[0]
            outline.places[path] = Place(leaf, region, *facts, None, in_object, is_per_rank)
        if isinstance(value, SlicesRecipe):
            for index, view in enumerate(value.arguments):
                place = Place(view.arguments[0], view.region, *facts, path, in_object, is_per_rank)
                outline.places[f"{path}.slices[{index}]"] = place
            continue
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Recipe):
            in_object |= not isinstance(value, DictRecipe)
            if value.settings is not None:
                wrapped = True
                for name, part in value.settings.items():
                    outline.settings[f"{path}.{name}"] = _plain(part)
            attributes += [
                _Visit(f"{path}.{name}", part, None, wrapped, entry, in_object, is_per_rank)
                for name, part in sorted((value.attributes or {}).items())
            ]
        if isinstance(value, LeafRecipe) or (isinstance(value, list | tuple) and are_plain(value)):
            continue
        items = _items_of(value)
        if type(value) is dict and is_table(items):
            if keyed:  # One entry stands for all of its keys.
                outline.entries[f"{path}[{digest_of(repr(list(items)).encode())}]"] = False
            continue
        steps = steps_to(items)
        if not are_plain(items):
            outline.key_steps[path] = steps
        for step, child in reversed(_children(value, steps)):
            own_entry = path + step if keyed and step[0] == "[" else entry
            if own_entry is not entry or isinstance(child, _CONTAINERS):
                pending.append(
                    _Visit(path + step, child, region, wrapped, own_entry, in_object, is_per_rank)
                )
    return outline


def is_table(mapping: Mapping[Any, Any]) -> bool:
    return len(mapping) >= TABLE_FROM and are_plain(mapping) and are_plain(mapping.values())


def _children(value: Any, steps: list[str]) -> list[tuple[str, Any]]:
    """`steps` lead to a mapping's items."""
    if isinstance(value, list | tuple):
        return [(f"[{index}]", child) for index, child in enumerate(value)]
    children = dict(zip(steps, _items_of(value).values(), strict=True))
    if isinstance(value, Recipe):
        # A mapping's key may look like the position of an argument to its class.
        children |= {step + "()" * (step in children): part for step, part in value.parts.items()}
    return sorted(children.items(), key=operator.itemgetter(0))


def _items_of(value: Any) -> dict[Any, Any]:
    return value.items if isinstance(value, Recipe) else value if isinstance(value, dict) else {}


def _plain(value: Any, depth: int = 8) -> Any:
    """An outline as something to compare. Leaves are all alike."""
    if isinstance(value, LeafRecipe) or not depth:
        return None
    if isinstance(value, _CONTAINERS):
        children = _children(value, steps_to(_items_of(value)))
        return {step: _plain(child, depth - 1) for step, child in children}
    return name_of(value)
