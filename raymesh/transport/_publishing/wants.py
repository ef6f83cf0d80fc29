"""What a reader wants of a version, as tiles in its own tensors. Pure."""

import pickle
from collections.abc import Set
from typing import Any, NamedTuple

from raymesh.errors import ConfigError
from raymesh.transport._publishing.catalog import (
    VERSION,
    Catalog,
    Listing,
    has_elements,
    is_placeable,
)
from raymesh.transport._publishing.layout import UNNAMED, Layout, is_floating, itemsize_of
from raymesh.transport._values import tensors
from raymesh.transport._values.outline import Place
from raymesh.transport._values.packed import PackedValue
from raymesh.transport._values.staging import Staged
from raymesh.transport._values.tensors import Spec
from raymesh.transport._values.tiles import Tile, dense_strides, tiles_of, whole_runs

Irregular = tuple[tuple[int, tuple[int, ...], bool], ...]
"""Leaves that aren't dense host memory: each with its strides, and whether bytes can fill it."""


class Wants(NamedTuple):
    tiles: list[Tile]
    """Each one's buffer is a leaf. The skeletons' buffers come after the leaves."""
    typed: dict[int, Any]
    """The source's dtype, for the leaves that a copy of bytes can't fill."""
    leaves: dict[str, int]
    """By path."""
    manifest: bytes = b""
    """That of the leaves to allocate, where there is no `into`."""


def irregular_leaves(into: PackedValue) -> Irregular:
    if Staged not in map(type, into.items):
        return ()
    return tuple(
        (index, tensors.byte_strides(leaf), tensors.is_plain_memory(leaf))
        for index, (leaf, item) in enumerate(zip(into.leaves, into.items, strict=True))
        if type(item) is Staged
    )


def want_everything(catalog: Catalog, skeletons: tuple[int, ...], device_type: str) -> Wants:
    wants = Wants([], {}, {})
    specs, aliases = [], {}
    for leaf, (path, listing) in enumerate(catalog.listings.items()):
        spec, wants.leaves[path] = listing.spec, leaf
        specs.append(tuple(spec))
        if listing.tied_to is not None:
            aliases[leaf] = wants.leaves[listing.tied_to]
        elif spec.nbytes:
            itemsize = itemsize_of(spec)
            strides = dense_strides(spec.shape, itemsize, spec.order)
            wants.tiles.extend(tiles_of(listing.tensor, listing.runs, 0, strides, itemsize, leaf))
            if spec.device == device_type != "cpu":
                wants.typed[leaf] = spec.dtype
    _want_skeletons(wants, catalog, skeletons, len(specs))
    return wants._replace(manifest=pickle.dumps((specs, aliases), 5))


def want_into(
    catalog: Catalog,
    skeletons: tuple[int, ...],
    into: Layout,
    irregular: Irregular,
    *,
    partial: bool,
    cast: bool,
    optional: Set[str] = frozenset(),
) -> Wants:
    """Raises on a mismatch. Even without `partial`, `into` may lack the `optional` paths."""
    places = into.outline.places
    _check_paths(catalog, into, partial, optional)
    wants = Wants([], {}, {})
    filled: dict[int, tuple[Listing, Place]] = {}
    for path, listing in catalog.listings.items():
        if (place := places.get(path)) is not None:
            _check_fit(catalog, path, place, into.specs[place.leaf], cast)
            wants.leaves[path] = place.leaf
            # Where `into` ties tensors, the last one wins, as with `load_state_dict`.
            filled[into.aliases.get(place.leaf, place.leaf)] = listing, place
    strided = {leaf: facts for leaf, *facts in irregular}
    for listing, place in filled.values():
        spec = into.specs[place.leaf]
        if has_elements(place, spec):
            itemsize = itemsize_of(spec)
            strides: Any = dense_strides(spec.shape, itemsize, spec.order)
            strides, plain = strided.get(place.leaf, (strides, True))
            region = None if listing.opaque else place.region
            runs = region.runs if region else whole_runs(spec.shape)
            wants.tiles.extend(tiles_of(listing.tensor, runs, 0, strides, itemsize, place.leaf))
            if not plain or spec.dtype != listing.spec.dtype:
                wants.typed[place.leaf] = listing.spec.dtype
    _want_skeletons(wants, catalog, skeletons, len(into.specs))
    return wants


def _want_skeletons(wants: Wants, catalog: Catalog, parts: tuple[int, ...], first: int) -> None:
    for buffer, part in enumerate(parts, first):
        wants.tiles.append(catalog.parts[part][0]._replace(buffer=buffer))


def _check_paths(catalog: Catalog, into: Layout, partial: bool, optional: Set[str]) -> None:
    places = into.outline.places
    for path, place in places.items():
        if path not in catalog.listings and not place.in_attribute:
            raise _mismatch(f"`into` has a tensor at {path}, and {catalog.subject} has none")
    for path, listing in () if partial else catalog.listings.items():
        if path not in places and not listing.in_attribute and path not in optional:
            hint = "" if path.startswith(UNNAMED) else " (partial=True would leave it unfetched)"
            raise _mismatch(f"{catalog.subject} has a tensor at {path}, and `into` has none{hint}")
    for path, setting in catalog.settings.items():
        if into.outline.settings.get(path, setting) != setting:
            raise _mismatch(f"{path} differs, and would give the wrapper's data another meaning")


def _check_fit(catalog: Catalog, path: str, place: Place, spec: Spec, cast: bool) -> None:
    listing, region, subject = catalog.listings[path], place.region, catalog.subject
    if listing.opaque or not is_placeable(place, spec):
        if listing.opaque != region:
            odd = subject if listing.opaque else "`into`"
            raise _mismatch(
                f"at {path}, {odd} has a tensor that doesn't have the shape of "
                f"{listing.opaque or region}, where its placements put it"
            )
        region = None
    have = listing.spec._replace(shape=catalog.wholes[listing.tensor].shape)
    want = spec._replace(shape=region.shape) if region else spec
    alike = (have.kind == "array") == (want.kind == "array") and have.shape == want.shape
    if not alike or have.dtype != want.dtype:
        castable = alike and is_floating(have) and is_floating(want)
        if not (castable and cast):
            piece = "a piece of " if region else ""
            hint = " (cast=True converts it)" if castable and subject == VERSION else ""
            raise _mismatch(f"at {path} {subject} has a {have} and `into` {piece}a {want}{hint}")


def _mismatch(detail: str) -> ConfigError:
    return ConfigError(f"`into` doesn't match: {detail}")
