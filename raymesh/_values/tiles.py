"""The geometry of pieces: which boxes of a whole tensor lie where, and what covers what. Pure."""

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


def cover(
    wanted: Iterable[Tile], holders: Sequence[Iterable[Tile]]
) -> tuple[list[Overlap], list[Tile]]:
    """Each wanted element from the first holder that has it, and the gaps that none has."""
    held: defaultdict[int, list[tuple[int, Tile]]] = defaultdict(list)
    for holder, tiles in enumerate(holders):
        for tile in tiles:
            held[tile.tensor].append((holder, tile))
    overlaps: list[Overlap] = []
    gaps: list[Tile] = []
    for want in wanted:
        missing = [want.box]
        for holder, tile in held.get(want.tensor, ()):
            rest = []
            for box in missing:
                if (common := intersect(box, tile.box)) is None:
                    rest.append(box)
                else:
                    overlaps.append(Overlap(holder, narrow(tile, common), narrow(want, common)))
                    rest += _subtract(box, common)
            if not (missing := rest):
                break
        gaps += [narrow(want, box) for box in missing]
    return overlaps, gaps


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


def _subtract(box: Box, inner: Box) -> list[Box]:
    rest: list[Box] = []
    if box != inner:
        for axis, ((start, stop), (low, high)) in enumerate(zip(box, inner, strict=True)):
            for side in ((start, low), (high, stop)):
                if side[0] < side[1]:
                    rest.append((*inner[:axis], side, *box[axis + 1 :]))
    return rest
