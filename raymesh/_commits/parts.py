"""Describes the ranks' states, and lists the whole tensors that their parts make. Pure."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from raymesh._commits.orders import CommitPart, OwnedTiles
from raymesh._values.catalog import Catalog, merge, owned_tiles
from raymesh._values.documents import Document, digest_of
from raymesh._values.layout import Layout, layout_of
from raymesh._values.outline import Place, outline_of
from raymesh._values.packed import PackedValue
from raymesh._values.pieces import Region
from raymesh.errors import ConfigError

SMALL = 64 * 1024
"""A part up to this size leaves nothing out, since it may travel in its rank's report."""
_ANY_REGION = Region((), (), ())


class PartLayout(NamedTuple):
    layout: Layout
    manifest: bytes
    regions: list[Region | None]
    """With the manifest and the skeleton, what the layout is made from."""
    pieces: list[str]
    """The paths of the pieces, also of those that are all of their tensor."""


def describe_part(packed: PackedValue) -> tuple[CommitPart, PartLayout]:
    """`packed` has numbered pieces."""
    (skeleton, manifest), regions = packed.head, list(packed.regions)
    digest = digest_of(skeleton)
    layout = layout_of(packed, digest)
    outline = layout.outline
    if None in regions:
        outline = outline_of(skeleton, [_ANY_REGION] * len(regions))
    pieces = [path for path, place in outline.places.items() if place.region]
    for path in pieces:
        if outline.places[path].is_per_rank:
            raise ConfigError(
                f"the PerRank at {path} holds a piece of a whole tensor. "
                "Give the piece without PerRank, or give PerRank its local tensor"
            )
    described = PartLayout(layout, manifest, regions, pieces)
    return CommitPart(Document.of(described), digest, len(skeleton), layout.offsets()[1]), described


def read_layouts(parts: Sequence[CommitPart]) -> list[PartLayout]:
    """Parts with equal layouts get the same object."""
    documents = {part.layout.digest: part.layout for part in parts}
    read = {digest: document.read() for digest, document in documents.items()}
    return [read[part.layout.digest] for part in parts]


def stored_name(part: CommitPart, path: str, place: Place) -> str:
    """What a catalog calls a place's whole tensor. Each variant of one has a name of its own."""
    name = place.whole or path
    if place.is_per_rank:
        return f"{name} in the PerRank of rank {part.ranks[0]}"
    return f"{name} of rank {part.own[place.leaf]}" if place.leaf in part.own else name


def catalog_of(parts: Sequence[CommitPart], layouts: Sequence[PartLayout]) -> Catalog:
    """Raises if the ranks' pieces don't fit together."""
    stored = [_as_stored(part, each.layout) for part, each in zip(parts, layouts, strict=True)]
    catalog = merge("", stored, together=True)
    catalog.subject = "the commit"
    return catalog


def divide_ownership(
    parts: Sequence[CommitPart], layouts: Sequence[PartLayout] | None = None
) -> list[OwnedTiles]:
    """Raises unless the parts hold all of every tensor."""
    catalog = catalog_of(parts, layouts or read_layouts(parts))
    by_tensor = defaultdict(list)
    for holder, source, _ in owned_tiles(catalog):
        by_tensor[holder, source.tensor].append(source)
    owned: list[OwnedTiles] = [{} for _ in parts]
    for holder, leaves in enumerate(catalog.paths):
        for leaf, names in enumerate(leaves):
            for tensor in sorted({catalog.listings[name].tensor for name in names}):
                if tiles := by_tensor.get((holder, tensor)):
                    owned[holder].setdefault(leaf, []).extend(tiles)
    return owned


def _as_stored(part: CommitPart, layout: Layout) -> Layout:
    """It has no entries, since a rank gets its own back where the ranks' structures differ."""
    places = {
        path: place._replace(whole=stored_name(part, path, place))
        if place.is_per_rank or place.leaf in part.own
        else place
        for path, place in layout.outline.places.items()
        if place.leaf not in part.absent
    }
    outline = layout.outline._replace(places=places, entries={})
    return layout._replace(outline=outline, absent=part.absent)
