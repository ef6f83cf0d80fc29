"""Describes the ranks' states, and works out whether and how they make one. Pure."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from raymesh._commits.orders import CommitPart, OwnedTiles
from raymesh._values.catalog import Catalog, merge, owned_tiles
from raymesh._values.documents import Document, digest_of
from raymesh._values.layout import Layout, layout_of
from raymesh._values.outline import outline_of
from raymesh._values.packed import PackedValue
from raymesh._values.pieces import Region
from raymesh.errors import ConfigError

SUBJECT = "the commit"
_ANY_REGION = Region((), (), ())


class PartLayout(NamedTuple):
    layout: Layout
    manifest: bytes
    regions: list[Region | None]
    """With the manifest and the skeleton, what the layout is made from."""
    pieces: list[str]
    """The paths of the pieces, also of those that are all of their tensor."""


def describe_part(packed: PackedValue) -> tuple[CommitPart, Layout]:
    """`packed` has numbered pieces."""
    (skeleton, manifest), regions = packed.head, list(packed.regions)
    digest = digest_of(skeleton)
    layout = layout_of(packed, digest)
    outline = layout.outline
    if None in regions:
        outline = outline_of(skeleton, [_ANY_REGION] * len(regions))
    pieces = [path for path, place in outline.places.items() if place.region]
    document = Document.of(PartLayout(layout, manifest, regions, pieces))
    return CommitPart(document, digest, len(skeleton), layout.offsets()[1]), layout


def is_sharded(parts: Sequence[CommitPart]) -> bool:
    """Whether some rank has a piece that rank 0 doesn't hold whole."""
    layouts: list[PartLayout] = [part.layout.read() for part in parts]
    whole = {path for path, place in layouts[0].layout.outline.places.items() if not place.region}
    return not all(whole.issuperset(each.pieces) for each in layouts)


def catalog_of(parts: Sequence[CommitPart]) -> Catalog:
    """Raises if the ranks disagree."""
    catalog = merge("", [part.layout.read().layout for part in parts], together=True)
    catalog.subject = SUBJECT
    return catalog


def check_stored(parts: Sequence[CommitPart], catalog: Catalog) -> None:
    """Raises if the parts' files lack a tensor, as when release 0.2 took two keys for one."""
    if any(catalog.key_steps) and any(part.absent for part in parts):
        for number, owned in enumerate(divide_ownership(parts)):
            for leaf in parts[number].absent.intersection(owned):
                raise ConfigError(
                    f"the checkpoint lacks {catalog.paths[number][leaf][0]}, since release 0.2 "
                    "couldn't tell apart keys that are objects. Resume from another one, "
                    "or from an empty checkpoint_dir"
                )


def divide_ownership(parts: Sequence[CommitPart]) -> list[OwnedTiles]:
    """Raises unless the parts hold all of every tensor."""
    catalog = catalog_of(parts)
    by_tensor = defaultdict(list)
    for holder, source, _ in owned_tiles(catalog):
        by_tensor[holder, source.tensor].append(source)
    return [
        {
            leaf: tiles
            for leaf, paths in enumerate(leaves)
            if (
                tiles := [
                    tile
                    for tensor in sorted({catalog.listings[path].tensor for path in paths})
                    for tile in by_tensor.get((holder, tensor), ())
                ]
            )
        }
        for holder, leaves in enumerate(catalog.paths)
    ]
