"""The geometry of pieces: which boxes of a whole tensor lie where, and what covers what. Pure."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

Box = tuple[tuple[int, int], ...]
"""A start and a stop on each axis of a whole tensor."""
Runs = tuple[tuple[tuple[int, int], ...], ...]
"""For each axis, the starts and stops that a piece holds, in its own order."""

ALIGNMENT = 64
_FEW_TILES = 8


class Tile(NamedTuple):
    """A box of a whole tensor, and its place in a buffer. Offsets and strides count bytes."""

    tensor: int
    box: Box
    offset: int
    strides: tuple[int, ...]
    itemsize: int
    buffer: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([stop - start for start, stop in self.box])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


class Overlap(NamedTuple):
    """One box, where it is held and where it is wanted."""

    holder: int
    source: Tile
    target: Tile


class TileIndex:
    """The tiles of some holders, by tensor and then by holder."""

    def __init__(self, holders: Sequence[Iterable[Tile]]) -> None:
        self.by_tensor: defaultdict[int, dict[int, _Shelf]] = defaultdict(dict)
        for holder, tiles in enumerate(holders):
            for tensor, own in _by_tensor(tiles).items():
                self.by_tensor[tensor][holder] = _Shelf(own)


class _Shelf:
    """Tiles of one tensor. Many are sorted along an axis, so that a search needn't try them all."""

    def __init__(self, tiles: list[Tile]) -> None:
        self.tiles = tiles
        self._axis: int | None = None
        if len(tiles) > _FEW_TILES and tiles[0].box:
            runs = [{tile.box[axis] for tile in tiles} for axis in range(len(tiles[0].box))]
            axis = self._axis = runs.index(max(runs, key=len))
            self._order = sorted(
                range(len(tiles)), key=lambda i: (tiles[i].box[axis], tiles[i].box)
            )
            self._starts = [tiles[i].box[axis][0] for i in self._order]
            stops = (tiles[i].box[axis][1] for i in self._order)
            self._reaches = list(itertools.accumulate(stops, max))

    def carve(self, box: Box, *, before: int | None = None) -> tuple[list[Tile], list[Box]]:
        """The parts of the tiles, or of those `before` one, that lie in the box, and its rest."""
        found = []
        passed: list[Box] = []
        left = [box]
        for number in self._near(box):
            if before is not None and number >= before:
                continue
            tile = self.tiles[number]
            rest = []
            for part in left:
                common = intersect(part, tile.box)
                if common is not None:
                    found.append(narrow(tile, common))
                    rest += _subtract(part, common)
                elif self._axis is not None and part[self._axis][1] <= tile.box[self._axis][0]:
                    passed.append(part)  # No later tile begins earlier.
                else:
                    rest.append(part)
            left = rest
            if not left:
                break
        return found, passed + left

    def _near(self, box: Box) -> Sequence[int]:
        if self._axis is None:
            return range(len(self.tiles))
        start, stop = box[self._axis]
        first = bisect.bisect_right(self._reaches, start)
        return self._order[first : bisect.bisect_left(self._starts, stop)]


def cover(
    wanted: Iterable[Tile], holders: TileIndex | Sequence[Iterable[Tile]]
) -> tuple[list[Overlap], list[Tile]]:
    """Each wanted element from the first holder that has it, and the gaps that none has."""
    index = holders if isinstance(holders, TileIndex) else TileIndex(holders)
    overlaps: list[Overlap] = []
    gaps: list[Tile] = []
    for want in wanted:
        missing = [want.box]
        for holder, shelf in index.by_tensor.get(want.tensor, {}).items():
            rest = []
            for box in missing:
                found, left = shelf.carve(box)
                overlaps += [Overlap(holder, tile, narrow(want, tile.box)) for tile in found]
                rest += left
            missing = rest
            if not missing:
                break
        gaps += [narrow(want, box) for box in missing]
    return overlaps, gaps


def without_repeats(tiles: Iterable[Tile]) -> list[Tile]:
    """Of each tile, the parts that no earlier one has."""
    distinct = []
    for own in _by_tensor(tiles).values():
        shelf = _Shelf(own)
        for number, tile in enumerate(own):
            distinct += [narrow(tile, box) for box in shelf.carve(tile.box, before=number)[1]]
    return distinct


def narrow(tile: Tile, box: Box) -> Tile:
    """The part of the tile that is `box`."""
    if box == tile.box:
        return tile
    steps = zip(box, tile.box, tile.strides, strict=True)
    skipped = sum((new[0] - old[0]) * stride for new, old, stride in steps)
    return Tile(tile.tensor, box, tile.offset + skipped, *tile[3:])


def tiles_of(
    tensor: int, runs: Runs, offset: int, strides: tuple[int, ...], itemsize: int, buffer: int = 0
) -> Iterator[Tile]:
    """Those of a piece whose first element is at `offset`."""
    for box in itertools.product(*runs):
        skipped = 0
        for run, axis, stride in zip(box, runs, strides, strict=True):
            if len(axis) > 1:
                skipped += stride * sum(stop - start for start, stop in axis[: axis.index(run)])
        yield Tile(tensor, box, offset + skipped, strides, itemsize, buffer)


def byte_range(tiles: Sequence[Tile]) -> tuple[int, int]:
    """From the first byte of any of them to the one behind the last."""
    lasts = (narrow(tile, tuple([(stop - 1, stop) for _, stop in tile.box])) for tile in tiles)
    return min(tile.offset for tile in tiles), max(last.offset + last.itemsize for last in lasts)


def whole_runs(shape: Sequence[int]) -> Runs:
    return tuple([((0, size),) if size else () for size in shape])


def dense_strides(
    shape: Sequence[int], itemsize: int, order: Sequence[int] | None = None
) -> tuple[int, ...]:
    """`order` has the axes from slowest to fastest."""
    strides = [0] * len(shape)
    for axis in reversed(order or range(len(shape))):
        strides[axis], itemsize = itemsize, itemsize * shape[axis]
    return tuple(strides)


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def show(box: Box) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in box)}]"


def intersect(one: Box, other: Box) -> Box | None:
    if one == other:
        return one
    common = tuple([(max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(one, other, strict=True)])
    return common if all(start < stop for start, stop in common) else None


def _by_tensor(tiles: Iterable[Tile]) -> dict[int, list[Tile]]:
    found = defaultdict(list)
    for tile in tiles:
        found[tile.tensor].append(tile)
    return found


def _subtract(box: Box, inner: Box) -> list[Box]:
    rest: list[Box] = []
    if box != inner:
        for axis, ((start, stop), (low, high)) in enumerate(zip(box, inner, strict=True)):
            for side in ((start, low), (high, stop)):
                if side[0] < side[1]:
                    rest.append((*inner[:axis], side, *box[axis + 1 :]))
    return rest
