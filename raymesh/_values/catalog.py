"""Merges the ranks' layouts into one list of whole tensors, with who holds which tiles. Pure."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raymesh._values.documents import Document
from raymesh._values.layout import Layout, itemsize_of
from raymesh._values.outline import Place
from raymesh._values.pieces import Region
from raymesh._values.tensors import Spec
from raymesh._values.tiles import (
    Overlap,
    Runs,
    Tile,
    TileIndex,
    cover,
    dense_strides,
    show,
    tiles_of,
    whole_runs,
)
from raymesh.errors import ConfigError

VERSION = "the version"


class Whole(NamedTuple):
    name: str
    shape: tuple[int, ...]
    itemsize: int
    order: tuple[int, ...] | None


class Listing(NamedTuple):
    """What lies at one path."""

    tensor: int
    spec: Spec
    """As a reader without `into` gets it."""
    runs: Runs
    """What that reader gets of the whole."""
    in_attribute: bool
    opaque: Region | None
    """Of a piece whose elements can't be placed. It is a whole that fills only that region."""
    tied_to: str | None
    """An earlier path with the same bytes."""


@dataclass
class Catalog:
    """The first tensors are the parts' skeletons, as bytes."""

    digest: str
    wholes: list[Whole] = field(default_factory=list)
    listings: dict[str, Listing] = field(default_factory=dict)
    exact: dict[str, Listing] = field(default_factory=dict)
    """The small tensors that `dtype=` has rounded, once more as they were."""
    parts: list[list[Tile]] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    """Of the parts' snapshots."""
    paths: list[list[list[str]]] = field(default_factory=list)
    """By part and leaf."""
    key_steps: list[dict[str, list[str]]] = field(default_factory=list)
    """By part, as in its outline."""
    settings: dict[str, Any] = field(default_factory=dict)
    subject: str = VERSION
    """What an error calls it."""

    @functools.cached_property
    def index(self) -> TileIndex:
        return TileIndex(self.parts)

    def whole_listing(self, listing: Listing) -> Listing:
        """The listing of all of the tensor, where this one is of a piece that stays a piece."""
        whole = self.wholes[listing.tensor]
        if listing.spec.shape == whole.shape:
            return listing
        spec = _of_whole(listing.spec, whole.shape, whole.itemsize)
        return listing._replace(spec=spec, runs=whole_runs(whole.shape), tied_to=None)


class _Held(NamedTuple):
    rank: int
    place: Place
    spec: Spec
    offset: int
    memory: int
    """The first of its rank's leaves with these bytes."""


def merge(digest: str, layouts: list[Layout], *, together: bool) -> Catalog:
    """Raises if the ranks disagree. A piece stays one, unless it is `together` or in `Slices`."""
    catalog = Catalog(digest)
    held: dict[str, list[_Held]] = {}
    exact: dict[str, list[_Held]] = {}
    entries: dict[str, tuple[int, bool]] = {}
    for rank, layout in enumerate(layouts):
        offsets, size = layout.offsets()
        catalog.wholes.append(Whole("the value's structure", (layout.skeleton_room,), 1, None))
        catalog.parts.append([Tile(rank, ((0, layout.skeleton_room),), 0, (1,), 1)])
        catalog.sizes.append(size)
        catalog.paths.append([[] for _ in range(len(layout.specs) - len(layout.exact))])
        catalog.key_steps.append(layout.outline.key_steps)
        catalog.settings = layout.outline.settings | catalog.settings
        if rank:
            _check_structure(rank, layout, entries, held)
        for path, keyed in layout.outline.entries.items() if len(layouts) > 1 else ():
            entries.setdefault(path, (rank, keyed))
        for path, place in sorted(layout.outline.places.items(), key=lambda each: each[1].leaf):
            name = place.whole or path
            catalog.paths[rank][place.leaf].append(name)
            for found, leaf in ((held, place.leaf), (exact, layout.exact.get(place.leaf))):
                if leaf is not None:
                    memory = layout.aliases.get(leaf, leaf)
                    own = _Held(rank, place, layout.specs[leaf], offsets[leaf], memory)
                    found.setdefault(name, []).append(own)
    tensors: dict[Any, str] = {}
    for path, holders in held.items():
        catalog.listings[path] = _list(catalog, catalog.listings, path, holders, tensors, together)
    for path, holders in exact.items():
        if len(holders) == len(held[path]) and len({each.spec.dtype for each in holders}) == 1:
            catalog.exact[path] = _list(catalog, catalog.exact, path, holders, tensors, together)
    return catalog


class Comparison(NamedTuple):
    """Tensors, or regions of them, that each of some ranks holds."""

    ranks: tuple[int, ...]
    names: tuple[str, ...]


Samples = Mapping[int, bytes]
"""One rank's digests for each comparison that it is in, by its number."""


class Summary(NamedTuple):
    """Of layouts that make up a whole value."""

    nbytes: int
    owners: frozenset[int]
    """The ranks that are the lowest to hold some element."""
    comparisons: tuple[Comparison, ...] = ()
    probes: Mapping[int, Document] = {}
    """By rank, where in its snapshot its samples lie."""


def summarize(catalog: Catalog) -> Summary:
    overlaps = owned_tiles(catalog)
    repeated = {listing.tensor for listing in catalog.exact.values()}
    nbytes = sum(each.source.nbytes for each in overlaps if each.source.tensor not in repeated)
    return Summary(nbytes, frozenset(each.holder for each in overlaps))


def owned_tiles(catalog: Catalog) -> list[Overlap]:
    """Each element, from the lowest part that has it. Raises unless they hold every tensor."""
    wanted = [
        tile
        for tensor, whole in enumerate(catalog.wholes)
        if tensor >= len(catalog.parts)
        for tile in tiles_of(tensor, whole_runs(whole.shape), 0, (0,) * len(whole.shape), 1)
    ]
    overlaps, gaps = cover(wanted, catalog.index)
    if gaps:
        raise ConfigError(f"no rank holds {describe_gap(catalog, gaps[0])}")
    return overlaps


def describe_gap(catalog: Catalog, gap: Tile) -> str:
    whole = catalog.wholes[gap.tensor]
    return f"the region {show(gap.box)} of {whole.name}, whose shape is {list(whole.shape)}"


def is_placeable(place: Place, spec: Spec) -> bool:
    """Whether the leaf's elements are its region's, unlike a scale in a quantized piece."""
    return place.region is None or bool(place.region.terms) or place.region.sizes == spec.shape


def has_elements(place: Place, spec: Spec) -> bool:
    """A rank outside a scalar's device mesh holds a zero in its place."""
    return bool(spec.nbytes) and not (place.region and place.region.terms)


def _list(
    catalog: Catalog,
    earlier: dict[str, Listing],
    path: str,
    holders: list[_Held],
    tensors: dict[Any, str],
    together: bool,
) -> Listing:
    first = holders[0]
    spec, region, opaque = first.spec, first.place.region, None
    is_joined = together or first.place.whole is not None
    if is_joined:
        for each in holders:
            _check_agreement(path, first, each)
    elif not is_placeable(first.place, spec):
        opaque, region = region, None
        holders = [first._replace(place=first.place._replace(region=None))]
    shape = region.shape if region else spec.shape
    holders = [each for each in holders if has_elements(each.place, each.spec)]
    itemsize = itemsize_of(holders[0].spec if holders else spec)
    if is_joined and region:
        spec = _of_whole(spec, shape, itemsize)
    runs = region.runs if region and not is_joined else whole_runs(shape)

    # Paths are one tensor if every rank has them in the same memory, and in the same way.
    same = tuple((h.rank, h.memory, h.spec.shape, h.spec.order, h.place.region) for h in holders)
    tied_to = tensors.setdefault((same, shape, spec.dtype), path) if holders else path
    if tied_to != path:
        tensor = earlier[tied_to].tensor
    else:
        tensor = len(catalog.wholes)
        catalog.wholes.append(Whole(path, shape, itemsize, spec.order))
        for each in holders:
            own = each.place.region.runs if each.place.region else whole_runs(shape)
            strides = dense_strides(each.spec.shape, itemsize, each.spec.order)
            catalog.parts[each.rank] += tiles_of(tensor, own, each.offset, strides, itemsize)
    if spec.nbytes and not (is_joined and region):  # Such as a tensor and its transpose.
        tied_to = tensors.setdefault((first.rank, first.memory), tied_to)
    tie = None if tied_to == path else tied_to
    return Listing(tensor, spec, runs, first.place.in_attribute, opaque, tie)


def _of_whole(spec: Spec, shape: tuple[int, ...], itemsize: int) -> Spec:
    return spec._replace(shape=shape, nbytes=math.prod(shape) * itemsize, order=None)


def _check_agreement(path: str, first: _Held, other: _Held) -> None:
    if not is_placeable(other.place, other.spec):
        raise ConfigError(
            f"on rank {other.rank}, {path} has the shape {list(other.spec.shape)}, but its "
            f"placements make it {other.place.region}. Give it as a raymesh.Slice instead"
        )
    if other is not first and _as_whole(first) != _as_whole(other):
        raise ConfigError(
            f"{path} is a {_as_whole(first)} on rank {first.rank}, "
            f"and a {_as_whole(other)} on rank {other.rank}"
        )


def _as_whole(held: _Held) -> str:
    region = held.place.region
    return str(held.spec._replace(shape=region.shape) if region else held.spec)


def _check_structure(
    rank: int, layout: Layout, entries: dict[str, tuple[int, bool]], held: dict[str, list[_Held]]
) -> None:
    """Only dictionaries are merged, so a tensor inside anything else could get lost."""
    replaced = [
        path
        for path, keyed in layout.outline.entries.items()
        if keyed and path in entries and not entries[path][1]
    ]
    for path, place in layout.outline.places.items():
        if (place.whole or path) not in held and not place.in_attribute:
            for entry in [place.entry, *filter(path.startswith, replaced)]:
                if entry in entries:
                    raise ConfigError(
                        f"rank {rank} has a tensor at {path}, where the {entry} of rank "
                        f"{entries[entry][0]} has none. Ranks may only differ in the keys of "
                        "dictionaries"
                    )
