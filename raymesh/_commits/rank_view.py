"""A commit as one rank gets it back: its own values first, and then what only others had. Pure."""

import ast
import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from raymesh._commits.orders import CommitPart
from raymesh._commits.parts import catalog_of, read_layouts, stored_name
from raymesh._state.stored import Keys, StoredTensor
from raymesh._values.catalog import Listing
from raymesh._values.layout import UNNAMED
from raymesh._values.outline import Outline, Place
from raymesh._values.samples import may_differ
from raymesh.errors import ConfigError


class Source(NamedTuple):
    """A part whose skeleton goes into the value."""

    number: int
    outline: Outline
    paths: list[list[str]]
    """For each leaf, the listings that can stand in it."""


class RankView:
    """Its catalog lists each tensor under its path, in the variant that this rank gets."""

    def __init__(self, parts: Sequence[CommitPart], rank: int, size: int) -> None:
        self.parts = parts
        self.own = next((n for n, part in enumerate(parts) if rank in part.ranks), None)
        self.sources: list[Source] = []
        self.always_read: set[str] = set()
        """The listings in this rank's `PerRank`s, and those that other ranks' objects need."""
        self._size = size
        self._layouts = read_layouts(parts)
        self._names: dict[str, str] = {}
        """Maps each listing to its name in the catalog of all ranks."""
        self._choose_sources()
        for source in self.sources:
            self._fill_paths(source)
        stored = catalog_of(parts, self._layouts)
        settings = self.sources[0].outline.settings
        self.catalog = dataclasses.replace(
            stored, listings=self._listings(stored.listings), settings=stored.settings | settings
        )

    @functools.cached_property
    def on_some_ranks(self) -> set[str]:
        """`into` needn't have these, such as the tensors of another stage of a pipeline."""
        distinct = {id(each): each.layout.outline for each in self._layouts}.values()
        everywhere = set.intersection(*(set(outline.by_whole()) for outline in distinct))
        return (self._names.keys() - everywhere) | self.always_read

    @functools.cached_property
    def tensors(self) -> dict[Keys, StoredTensor]:
        pieces = {
            source.outline.places[path].whole or path
            for source in self.sources
            for path in self._layouts[source.number].pieces
        }
        return {
            keys: StoredTensor(listing.spec.shape, listing.spec.dtype, path in pieces)
            for path, listing in self.catalog.listings.items()
            if (keys := _keys_in(path)) is not None
        }

    @property
    def has_grown(self) -> bool:
        return self._size > sum(len(part.ranks) for part in self.parts)

    def is_on_every_rank(self, path: str) -> bool:
        outlines = (each.layout.outline for each in self._layouts)
        return all(path in each.entries or path in each.places for each in outlines)

    def is_per_rank(self, path: str) -> bool:
        return any(path.startswith(tuple(source.outline.per_rank)) for source in self.sources)

    def check_size(self, wanted: Collection[str] | None) -> None:
        """Raises if tensors differed between the ranks of a group of another size."""
        size = sum(len(part.ranks) for part in self.parts)
        if size == self._size:
            return
        for part, (layout, *_) in zip(self.parts, self._layouts, strict=True):
            for path, place in layout.outline.places.items() if part.own else ():
                name = place.whole or path
                if place.leaf not in part.own or may_differ(name, layout.specs[place.leaf].shape):
                    continue
                if wanted is None or name in wanted:
                    raise ConfigError(
                        f"each of its {size} ranks had its own {name}, so only a group of {size} "
                        "can read that. Leave it out with `into` and partial=True. To be read at "
                        "any size, it must be committed as a raymesh.Slice or in a raymesh.PerRank"
                    )

    def _choose_sources(self) -> None:
        """A part counts if it has a key that no earlier one has. The earlier one gives the rest."""
        taken: dict[str, bool] = {}
        seen = set()
        for number in [self.own or 0, *range(len(self.parts))]:
            part, layout = self.parts[number], self._layouts[number].layout
            if part.layout.digest in seen:
                continue
            seen.add(part.layout.digest)
            entries = layout.outline.entries
            if self.sources and entries.keys() <= taken.keys():
                continue
            self.sources.append(Source(number, layout.outline, [[] for _ in layout.specs]))
            replaced = tuple([e for e, keyed in entries.items() if keyed and taken.get(e) is False])
            for path, place in layout.outline.places.items():
                if place.is_per_rank:
                    is_shown = number == self.own
                else:
                    is_shown = place.entry not in taken and not path.startswith(replaced)
                if is_shown or path.startswith(UNNAMED):
                    self._names.setdefault(place.whole or path, stored_name(part, path, place))
            taken = entries | taken

    def _fill_paths(self, source: Source) -> None:
        part = self.parts[source.number]
        for path, place in source.outline.places.items():
            listing = self._listing_for(place.whole or path, stored_name(part, path, place), place)
            if listing is not None:
                source.paths[place.leaf].append(listing)

    def _listing_for(self, path: str, name: str, place: Place) -> str | None:
        if self._names.get(path) == name:
            if place.is_per_rank:
                self.always_read.add(path)
            return path
        if not place.in_object:
            return None
        # The object is dropped, but its class must be able to unpickle it first.
        hidden = f"the hidden {name}"
        self._names[hidden] = name
        self.always_read.add(hidden)
        return hidden

    def _listings(self, stored: dict[str, Listing]) -> dict[str, Listing]:
        listings = {}
        first_paths: dict[str, str] = {}
        for path, name in self._names.items():
            if name not in stored:
                raise ConfigError(
                    f"the checkpoint lacks {path}, since release 0.2 couldn't tell apart keys "
                    "that are objects. Resume from another one, or from an empty checkpoint_dir"
                )
            first = first_paths.setdefault(stored[name].tied_to or name, path)
            listings[path] = stored[name]._replace(tied_to=None if first == path else first)
        return listings


def path_of(keys: Keys) -> str:
    return "value" + "".join(f"[{key!r}]" for key in keys)


def _keys_in(path: str) -> Keys | None:
    """`None` if the path leads through an attribute, or through a key that is an object."""
    keys = []
    try:
        node = ast.parse(path, mode="eval").body
        while isinstance(node, ast.Subscript):
            keys.append(ast.literal_eval(node.slice))
            node = node.value
    except (SyntaxError, ValueError):
        return None
    return tuple(reversed(keys)) if isinstance(node, ast.Name) else None
