"""Who takes which regions from whom. Pure, and kept for as long as the layouts stay.

A reader copies from what its host holds: parts that were published there, and *shares*, which are
copies of other hosts' regions. A share is filled by a *transfer* from each part that it overlaps.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from raymesh._memory.strided import View
from raymesh._values.catalog import Catalog, describe_gap
from raymesh._values.documents import Document
from raymesh._values.moves import Move, cut, plan_moves, views_of
from raymesh._values.tiles import (
    Overlap,
    Tile,
    TileIndex,
    aligned,
    cover,
    dense_strides,
    without_repeats,
)
from raymesh._values.wants import Wants
from raymesh.errors import ConfigError

_MIN_CHUNK, _MAX_CHUNK = 256 * 1024, 8 * 1024 * 1024
_CHUNKS = 256
"""A relay passes a chunk on once it has all of it, so each relay adds this share of a trip."""
_MAX_VIEWS = 4096


class Chunk(NamedTuple):
    """The unit in which a snapshot's bytes cross the network."""

    nbytes: int
    width: int
    """The size of most of its elements."""
    views: tuple[View, ...]


class ShareLayout(NamedTuple):
    document: Document
    tiles: list[Tile]
    size: int

    @staticmethod
    def read(document: Document) -> "ShareLayout":
        _, tiles, size = document.read()
        return ShareLayout(document, [Tile(*tile) for tile in tiles], size)


class Division(NamedTuple):
    """What a reader wants, by where it lies."""

    near: list[Overlap]
    """In the parts on its host."""
    far: list[Tile]
    wholes: set[int]
    """The buffers that take a whole tensor."""


class ReadPlan(NamedTuple):
    """Its holders are the version's parts, and then the shares that it was made for."""

    windows: list[list[Move]]
    in_place: dict[int, tuple[int, int]]
    """The holder and the offset of each leaf that needs no copy."""
    taken: dict[int, list[Tile]]
    """From each holder that is needed."""
    nbytes: Counter[int]
    gaps: list[Tile]
    trials: list[list[Move]]
    """These come before `windows`, and write nothing to the reader's own tensors."""


class Transfer(NamedTuple):
    origin: int
    """One of the version's parts, or else of its complete copies."""
    document: Document
    """The chunks as they lie at the origin."""
    chunks: list[Chunk]
    """As they lie in the share."""
    nbytes: int


class CopyPlan(NamedTuple):
    transfers: list[Transfer]
    local: ReadPlan
    """What comes from the parts on this host. Its gaps are those that nobody holds any more."""


class PrivatePlan(NamedTuple):
    """A read through shares that only its reader has, and that end with it."""

    read: ReadPlan
    shares: list[tuple[int, CopyPlan]]
    """The size of each, and what fills it."""


def divide(catalog: Catalog, wants: Wants, near: frozenset[int], *, in_place: bool) -> Division:
    """Raises if the version lacks a region. To be used `in_place`, a tile can't be divided."""
    overlaps, gaps = cover(wants.tiles, catalog.index)
    if gaps:
        raise ConfigError(
            f"the version lacks {describe_gap(catalog, gaps[0])}. To join the pieces of several "
            "ranks, publish them with together=True"
        )
    by_buffer = defaultdict(list)
    for overlap in overlaps:
        by_buffer[overlap.target.buffer].append(overlap)
    wanted = defaultdict(list)
    division = Division([], [], set())
    for tile in wants.tiles:
        wanted[tile.buffer].append(tile)
        if tile.shape == catalog.wholes[tile.tensor].shape:
            division.wholes.add(tile.buffer)
    for buffer, found in by_buffer.items():
        here = [overlap for overlap in found if overlap.holder in near]
        if not here or (in_place and len(found) > 1):
            division.far.extend(wanted[buffer])
        else:
            division.near.extend(here)
            division.far.extend(each.target for each in found if each.holder not in near)
    return division


def relate(share: ShareLayout, division: Division) -> Literal["all", "some", "none"]:
    """How much of the share the reader wants."""
    overlaps, gaps = cover(share.tiles, [division.far])
    return "none" if not overlaps else "some" if gaps else "all"


def plan_read(
    catalog: Catalog,
    wants: Wants,
    division: Division,
    shares: Sequence[ShareLayout],
    *,
    in_place: bool,
) -> ReadPlan:
    overlaps, gaps = list(division.near), division.far
    for holder, share in enumerate(shares, len(catalog.parts)):
        found, rest = cover(gaps, [share.tiles])
        if in_place:
            undivided = set(gaps)
            found = [each for each in found if each.target in undivided]
            taken = {each.target for each in found}
            rest = [tile for tile in gaps if tile not in taken]
        overlaps += [Overlap(holder, each.source, each.target) for each in found]
        gaps = rest
    placed = _placed(catalog, overlaps) if in_place else {}
    return _read_plan(overlaps, wants.typed, placed, gaps)


def plan_read_from(catalog: Catalog, wants: Wants, held: TileIndex, *, in_place: bool) -> ReadPlan:
    """A plan whose holders are those of the index, wherever they have their tiles from."""
    overlaps, gaps = cover(wants.tiles, held)
    placed = _placed(catalog, overlaps) if in_place and not gaps else {}
    return _read_plan(overlaps, wants.typed, placed, gaps)


def plan_private_read(
    catalog: Catalog,
    wants: Wants,
    near: frozenset[int],
    missing: frozenset[int] = frozenset(),
    copies: Sequence[ShareLayout] = (),
    *,
    in_place: bool = False,
) -> PrivatePlan:
    """With `in_place`, a lone tensor that comes from other hosts stays where it has arrived."""
    division = divide(catalog, wants, near, in_place=in_place)
    shares = plan_shares(catalog, division, division.far)
    read = plan_read(catalog, wants, division, shares, in_place=in_place and not division.near)
    assert not read.gaps
    fills = [(share.size, plan_copy(catalog, share, near, missing, copies)) for share in shares]
    return PrivatePlan(read, fills)


def plan_shares(catalog: Catalog, division: Division, gaps: list[Tile]) -> list[ShareLayout]:
    """New shares for what the host lacks.

    Whole tensors go apart from pieces. The ranks of an engine all want the former, and so the
    shares come out the same on every host, whichever rank is first.
    """
    distinct = without_repeats(sorted(gaps, key=lambda tile: tile.buffer not in division.wholes))
    groups: tuple[list[Tile], list[Tile]] = [], []
    for tile in sorted(distinct):
        groups[tile.buffer in division.wholes].append(tile)
    return [_lay_out(catalog, group) for group in groups if group]


def plan_copy(
    catalog: Catalog,
    share: ShareLayout,
    near: frozenset[int],
    missing: frozenset[int],
    copies: Sequence[ShareLayout],
) -> CopyPlan:
    """`copies` stand in for the parts that are `missing`."""
    by_origin = defaultdict(list)
    orphans = []
    for overlap in cover(share.tiles, catalog.index)[0]:
        if overlap.holder in missing:
            orphans.append(overlap.target)
        else:
            by_origin[overlap.holder].append(overlap)
    found, gaps = cover(orphans, [each.tiles for each in copies])
    for overlap in found:
        by_origin[len(catalog.parts) + overlap.holder].append(overlap)
    names = [*range(len(catalog.parts)), *(each.document.digest for each in copies)]
    transfers = []
    for origin in sorted(by_origin.keys() - near):
        pairs = [each[1:] for each in by_origin[origin]]
        transfers.append(_transfer(origin, (catalog.digest, names[origin]), pairs))
    local = [overlap for origin in sorted(near) for overlap in by_origin.get(origin, ())]
    return CopyPlan(transfers, _read_plan(local, {}, {}, gaps))


def plan_replica(size: int) -> Transfer:
    """All of a snapshot, as it lies."""
    everything = Tile(0, ((0, size),), 0, (1,), 1)
    return _transfer(0, ("", 0), [(everything, everything)])


def read_chunks(document: Document) -> list[Chunk]:
    """Those of a `Transfer`'s document."""
    return [
        Chunk(nbytes, width, tuple([View(*view) for view in views]))
        for nbytes, width, views in document.read()[2]
    ]


def chunks_of(tiles: Iterable[Tile]) -> list[Chunk]:
    """Small enough for a message."""
    return _chunks([(tile, tile) for tile in tiles], _MIN_CHUNK)[0]


def _placed(catalog: Catalog, overlaps: list[Overlap]) -> dict[int, tuple[int, int]]:
    """The leaves that lie at one holder just as they are wanted."""
    pieces = Counter(overlap.target.buffer for overlap in overlaps)
    return {
        target.buffer: (holder, source.offset)
        for holder, source, target in overlaps
        if target.tensor >= len(catalog.parts)
        and pieces[target.buffer] == 1
        and source.strides == target.strides
    }


def _read_plan(
    overlaps: list[Overlap],
    typed: dict[int, object],
    in_place: dict[int, tuple[int, int]],
    gaps: list[Tile],
) -> ReadPlan:
    taken = defaultdict(list)
    nbytes: Counter[int] = Counter()
    for holder, source, _ in overlaps:
        taken[holder].append(source)
        nbytes[holder] += source.nbytes
    copied = [each for each in overlaps if each.target.buffer not in in_place]
    windows = plan_moves([each for each in copied if each.target.buffer >= 0], typed)
    trials = plan_moves([each for each in copied if each.target.buffer < 0], typed)
    return ReadPlan(windows, in_place, dict(taken), nbytes, gaps, trials)


def _transfer(origin: int, name: tuple[str, object], pairs: list[tuple[Tile, Tile]]) -> Transfer:
    nbytes = sum(source.nbytes for source, _ in pairs)
    theirs, ours = _chunks(pairs, min(max(nbytes // _CHUNKS, _MIN_CHUNK), _MAX_CHUNK))
    plain = [(*chunk[:2], list(map(tuple, chunk.views))) for chunk in theirs]
    return Transfer(origin, Document.of((*name, plain)), ours, nbytes)


def _lay_out(catalog: Catalog, wanted: list[Tile]) -> ShareLayout:
    tiles, end = [], 0
    for tile in wanted:
        whole = catalog.wholes[tile.tensor]
        strides = dense_strides(tile.shape, whole.itemsize, whole.order)
        tiles.append(Tile(tile.tensor, tile.box, end, strides, whole.itemsize))
        end += aligned(tiles[-1].nbytes)
    return ShareLayout(Document.of((catalog.digest, list(map(tuple, tiles)), end)), tiles, end)


def _chunks(pairs: list[tuple[Tile, Tile]], limit: int) -> tuple[list[Chunk], list[Chunk]]:
    """The same bytes in the same order, at the source and at the target."""
    groups: list[list[tuple[Tile, Tile]]] = []
    room = 0
    for pair in pairs:
        for source, target in cut(*pair, limit):
            nbytes = source.nbytes
            if nbytes > room or len(groups[-1]) == _MAX_VIEWS:
                groups.append([])
                room = limit
            room -= nbytes
            groups[-1].append((source, target))
    theirs, ours = ([_chunk(group, side) for group in groups] for side in (0, 1))
    return theirs, ours


def _chunk(group: list[tuple[Tile, Tile]], side: int) -> Chunk:
    views: list[View] = []
    for pair in group:
        (view,) = views_of(pair[0], [pair[side]])
        last = views[-1] if views else None
        if last and not (last.shape or view.shape) and last.offset + last.run == view.offset:
            views[-1] = View(last.offset, last.run + view.run)
        else:
            views.append(view)
    nbytes = sum(view.nbytes for view in views)
    largest = max((pair[0] for pair in group), key=lambda tile: tile.nbytes)
    return Chunk(nbytes, math.gcd(largest.itemsize, nbytes, 8), tuple(views))
