"""Copies of boxes between buffers, planned once and then made for any buffers of that layout."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from raymesh._memory.addresses import bare_view
from raymesh._memory.devices import copying
from raymesh._memory.strided import View, array_at, copy_view
from raymesh._values.tiles import Overlap, Tile, narrow

_WINDOW = 8 * 1024 * 1024
_COST_OF_A_MOVE = 4096


class Move(NamedTuple):
    holder: int
    source: View
    buffer: int
    target: View
    dtype: Any
    """The source's, where a copy of bytes won't do: for a cast, a device or a lazy conjugate."""


def plan_moves(overlaps: Iterable[Overlap], typed: dict[int, Any]) -> list[list[Move]]:
    """In windows that each take a few milliseconds. `typed` has a `Move.dtype` by buffer."""
    windows: list[list[Move]] = []
    room = 0
    for overlap in overlaps:
        dtype = typed.get(overlap.target.buffer)
        for source, target in cut(overlap.source, overlap.target, _WINDOW):
            views = views_of(source, [source, target], by_element=dtype is not None)
            cost = views[0].nbytes + _COST_OF_A_MOVE
            if cost > room:
                windows.append([])
                room = _WINDOW
            room -= cost
            windows[-1].append(Move(overlap.holder, views[0], target.buffer, views[1], dtype))
    return windows


def make_moves(
    moves: Iterable[Move], sources: Mapping[int, int], targets: Sequence[int], leaves: Sequence[Any]
) -> None:
    """`sources` and `targets` are the buffers' addresses, and `leaves` the targets themselves."""
    for holder, source, buffer, target, dtype in moves:
        if dtype is None:
            copy_view(targets[buffer], target, sources[holder], source)
        elif hasattr(leaves[buffer], "as_strided"):
            _convert_tensor(leaves[buffer], target, sources[holder], source, dtype)
        else:
            elements = array_at(sources[holder], source, dtype)
            array_at(targets[buffer], target, leaves[buffer].dtype)[...] = elements


def cut(source: Tile, target: Tile, limit: int) -> Iterator[tuple[Tile, Tile]]:
    """Two tiles of one box, in parts of at most `limit` bytes, along the source's slow axes."""
    nbytes = source.nbytes
    if nbytes <= max(limit, source.itemsize):
        yield source, target
        return
    axis = _slow_to_fast(source)[0]
    first, last = source.box[axis]
    step = max(limit // (nbytes // (last - first)), 1)
    for start in range(first, last, step):
        box = (*source.box[:axis], (start, min(start + step, last)), *source.box[axis + 1 :])
        yield from cut(narrow(source, box), narrow(target, box), limit)


def views_of(leader: Tile, tiles: list[Tile], *, by_element: bool = False) -> list[View]:
    """Tiles of one box as views of one shape, which go through it in the leader's order."""
    axes, shape = _slow_to_fast(leader), leader.shape
    run = tiles[0].itemsize
    while axes and not by_element and all(tile.strides[axes[-1]] == run for tile in tiles):
        run *= shape[axes.pop()]
    if not (axes or by_element):
        return [View(tile.offset, run) for tile in tiles]
    grid = tuple([shape[axis] for axis in axes])
    return [
        View(
            tile.offset,
            tile.itemsize if by_element else run,
            grid,
            tuple([tile.strides[axis] for axis in axes]),
        )
        for tile in tiles
    ]


def _slow_to_fast(tile: Tile) -> list[int]:
    axes = [axis for axis, (start, stop) in enumerate(tile.box) if stop - start > 1]
    if len(axes) > 1:
        axes.sort(key=tile.strides.__getitem__, reverse=True)
    return axes


def _convert_tensor(leaf: Any, target: View, start: int, source: View, dtype: str) -> None:
    torch = sys.modules["torch"]
    span = source.end - source.offset
    memory = torch.frombuffer(bare_view(start + source.offset, span), dtype=getattr(torch, dtype))
    elements = memory.as_strided(source.shape, [each // source.run for each in source.strides])
    with copying(leaf):
        strides = [each // target.run for each in target.strides]
        offset = leaf.storage_offset() + target.offset // target.run
        leaf.detach().as_strided(target.shape, strides, offset).copy_(elements)
