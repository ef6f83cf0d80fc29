"""Reads a skeleton without running it: where its leaves lie, each named by a path."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from raymesh._values.pieces import Region
from raymesh._values.recipes import (
    DictRecipe,
    LeafRecipe,
    Recipe,
    SlicesRecipe,
    are_plain,
    name_of,
    read_recipes,
    steps_to,
)

_CONTAINERS = (Recipe, dict, list, tuple)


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


class Outline(NamedTuple):
    """Each part goes by paths."""

    places: dict[str, Place]
    settings: dict[str, Any]
    """The state of wrappers, besides their tensors."""
    entries: dict[str, bool]
    """All but `None` that is reached through dictionaries alone, and whether it is one itself."""
    key_steps: dict[str, list[str]]
    """For each mapping with objects among its keys, the step to each item in its order."""

    def by_whole(self) -> dict[str, list[str]]:
        """The paths of each whole tensor's places. Only a `Slices` has more than one."""
        paths: dict[str, list[str]] = {}
        for path, place in self.places.items():
            paths.setdefault(place.whole or path, []).append(path)
        return paths

    def add_place(self, path: str, leaf: int) -> None:
        self.places[path] = Place(leaf, None, False, False, "value")


def outline_of(skeleton: bytes, regions: Sequence[Region | None] = ()) -> Outline:
    """`regions` are those of a skeleton with numbered pieces."""
    outline = Outline({}, {}, {}, {})
    seen: set[int] = set()
    pending: list[_Visit] = [("value", read_recipes(skeleton, regions), None, False, "value")]
    # Attributes come last, since one may lead back to a part that has a path of its own.
    attributes: list[_Visit] = []
    in_attribute = False
    while pending or attributes:
        if not pending:
            pending, attributes, in_attribute = attributes[::-1], [], True
        path, value, region, wrapped, entry = pending.pop()
        keyed = entry == path and isinstance(value, dict | DictRecipe)
        if entry == path and value is not None:
            outline.entries[path] = keyed
        if not isinstance(value, _CONTAINERS):
            continue
        region = getattr(value, "region", None) or region
        if isinstance(value, LeafRecipe):
            outline.places[path] = Place(value.arguments[0], region, in_attribute, wrapped, entry)
        if isinstance(value, SlicesRecipe):
            for index, view in enumerate(value.arguments):
                place = Place(view.arguments[0], view.region, in_attribute, wrapped, entry, path)
                outline.places[f"{path}.slices[{index}]"] = place
            continue
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Recipe):
            if value.settings is not None:
                wrapped = True
                for name, part in value.settings.items():
                    outline.settings[f"{path}.{name}"] = _plain(part)
            attributes += [
                (f"{path}.{name}", value.attributes[name], None, wrapped, entry)
                for name in sorted(value.attributes or ())
            ]
        if isinstance(value, LeafRecipe):
            continue
        steps = steps_to(_items_of(value))
        if not are_plain(_items_of(value)):
            outline.key_steps[path] = steps
        pending += [
            (path + step, child, region, wrapped, path + step if is_entry else entry)
            for step, child in _children(value, steps)
            if (is_entry := keyed and step[0] == "[") or isinstance(child, _CONTAINERS)
        ][::-1]
    return outline


_Visit = tuple[str, Any, Region | None, bool, str]


def _children(value: Any, steps: list[str]) -> Iterable[tuple[str, Any]]:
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
