"""What a reader wants of a version, as tiles in its own tensors. Pure."""

import itertools
import pickle
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

from raymesh._values import tensors
from raymesh._values.catalog import (
    VERSION,
    Catalog,
    Listing,
    Whole,
    has_elements,
    is_placeable,
)
from raymesh._values.layout import (
    UNNAMED,
    Layout,
    is_float8,
    is_floating,
    is_scale,
    itemsize_of,
)
from raymesh._values.outline import Place
from raymesh._values.packed import PackedValue
from raymesh._values.shared_targets import Filling, Overlaps, find_doubtful
from raymesh._values.staging import Staged
from raymesh._values.tensors import Spec
from raymesh._values.tiles import Tile, dense_strides, tiles_of, whole_runs
from raymesh.errors import ConfigError

Irregular = tuple[tuple[int, tuple[int, ...], bool], ...]
"""Leaves that aren't dense host memory: each with its strides, and whether bytes can fill it."""


class Wants(NamedTuple):
    tiles: list[Tile]
    """Their buffers are the leaves and then the skeletons. Trials count down from -1."""
    typed: dict[int, Any]
    """The source's dtype, for the leaves that a copy of bytes can't fill."""
    leaves: dict[str, int]
    """By path."""
    manifest: bytes = b""
    """That of the leaves to allocate, where there is no `into`."""
    doubtful: Sequence[list[Filling]] = ()
    """Where `into` ties what the source doesn't. Each path fills a trial first, in this order."""


def irregular_leaves(into: PackedValue) -> Irregular:
    if Staged not in map(type, into.items):
        return ()
    return tuple(
        (index, tensors.byte_strides(leaf), tensors.is_plain_memory(leaf))
        for index, (leaf, item) in enumerate(zip(into.leaves, into.items, strict=True))
        if type(item) is Staged
    )


def want_listed(
    catalog: Catalog, listings: Mapping[str, Listing], skeletons: tuple[int, ...], device_type: str
) -> Wants:
    """Wants some of the catalog's listings, each in a new leaf."""
    wants = Wants([], {}, {})
    specs, aliases = [], {}
    for leaf, (path, listing) in enumerate(listings.items()):
        spec, wants.leaves[path] = listing.spec, leaf
        specs.append(tuple(spec))
        if listing.tied_to is not None and listing.tied_to in wants.leaves:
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
    overlaps: Overlaps = (),
    *,
    partial: bool,
    cast: bool,
    optional: Set[str] = frozenset(),
) -> Wants:
    """Raises on a mismatch. Even without `partial`, `into` may lack the `optional` paths."""
    places = into.outline.places
    paths = into.outline.by_whole()
    _check_paths(catalog, into, paths, partial, optional)
    wants = Wants([], {}, {})
    strided = {leaf: facts for leaf, *facts in irregular}
    chosen: dict[str, Listing] = {}
    fillings = []
    for name, listed in catalog.listings.items():
        for path in paths.get(name, ()):
            place = places[path]
            spec = into.specs[place.leaf]
            exact = catalog.exact.get(name)
            listing = exact if exact and exact.spec.dtype == spec.dtype else listed
            _check_fit(
                catalog.subject, catalog.wholes[listing.tensor], listing, name, place, spec, cast
            )
            wants.leaves[name] = place.leaf
            if has_elements(place, spec):
                chosen[path] = listing
                source = listing.tensor, place.region, spec.shape, spec.order, spec.dtype
                fillings.append(Filling(path, place.leaf, source))
    if cast:
        _check_scales(catalog, into, paths)

    def want(path: str, buffer: int, strides: Any, plain: Any) -> None:
        listing, place = chosen[path], places[path]
        spec = into.specs[place.leaf]
        region = None if listing.opaque else place.region
        runs = region.runs if region else whole_runs(spec.shape)
        wants.tiles.extend(tiles_of(listing.tensor, runs, 0, strides, itemsize_of(spec), buffer))
        if not plain or spec.dtype != listing.spec.dtype:
            wants.typed[buffer] = listing.spec.dtype

    for path, leaf, _ in {into.aliases.get(f.leaf, f.leaf): f for f in fillings}.values():
        spec = into.specs[leaf]
        dense = dense_strides(spec.shape, itemsize_of(spec), spec.order)
        want(path, leaf, *strided.get(leaf, (dense, True)))
    doubtful = find_doubtful(fillings, into.aliases, overlaps)
    for number, (path, leaf, _) in enumerate(itertools.chain(*doubtful), 1):
        spec = into.specs[leaf]
        want(path, -number, dense_strides(spec.shape, itemsize_of(spec)), True)
    _want_skeletons(wants, catalog, skeletons, len(into.specs))
    return wants._replace(doubtful=doubtful)


def _want_skeletons(wants: Wants, catalog: Catalog, parts: tuple[int, ...], first: int) -> None:
    for buffer, part in enumerate(parts, first):
        wants.tiles.append(catalog.parts[part][0]._replace(buffer=buffer))


def _check_paths(
    catalog: Catalog, into: Layout, paths: dict[str, list[str]], partial: bool, optional: Set[str]
) -> None:
    for path, own in paths.items():
        if path not in catalog.listings and not into.outline.places[own[0]].in_attribute:
            raise _mismatch(f"`into` has a tensor at {path}, and {catalog.subject} has none")
    for path, listing in () if partial else catalog.listings.items():
        if path not in paths and not listing.in_attribute and path not in optional:
            hint = "" if path.startswith(UNNAMED) else " (partial=True would leave it unfetched)"
            raise _mismatch(f"{catalog.subject} has a tensor at {path}, and `into` has none{hint}")
    for path, setting in catalog.settings.items():
        if into.outline.settings.get(path, setting) != setting:
            raise _mismatch(f"{path} differs, and would give the wrapper's data another meaning")


def _check_scales(catalog: Catalog, into: Layout, paths: dict[str, list[str]]) -> None:
    """A cast out of float8 is exact, but its result still needs the scales."""
    places = into.outline.places
    scale = next((path for path in catalog.listings if is_scale(path) and path not in paths), None)
    for path, place in places.items() if scale else ():
        listing = catalog.listings.get(place.whole or path)
        if (
            listing
            and is_float8(listing.spec.dtype)
            and not is_float8(into.specs[place.leaf].dtype)
        ):
            raise _mismatch(
                f"{path} is {listing.spec.dtype}, cast=True applies no scale, and `into` lacks "
                f"{scale}. Fetch the scales too, or publish the weights before they are quantized"
            )


def _check_fit(
    subject: str, whole: Whole, listing: Listing, path: str, place: Place, spec: Spec, cast: bool
) -> None:
    region = place.region
    if listing.opaque or not is_placeable(place, spec):
        if listing.opaque != region:
            odd = subject if listing.opaque else "`into`"
            raise _mismatch(
                f"at {path}, {odd} has a tensor that doesn't have the shape of "
                f"{listing.opaque or region}, where its placements put it"
            )
        region = None
    have = listing.spec._replace(shape=whole.shape)
    want = spec._replace(shape=region.shape) if region else spec
    alike = (have.kind == "array") == (want.kind == "array") and have.shape == want.shape
    if not alike or have.dtype != want.dtype:
        castable = alike and is_floating(have) and is_floating(want)
        if not (castable and cast) or is_float8(want.dtype):
            piece = "a piece of " if region else ""
            hint = " (cast=True converts it)" if castable and subject == VERSION else ""
            if hint and is_float8(want.dtype):
                hint = (
                    ". A cast applies no scale, and would round small weights to zero. Fetch it "
                    "as it is, and quantize it then"
                )
            raise _mismatch(f"at {path} {subject} has a {have} and `into` {piece}a {want}{hint}")


def _mismatch(detail: str) -> ConfigError:
    return ConfigError(f"`into` doesn't match: {detail}")
