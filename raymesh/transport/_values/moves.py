"""Copies of boxes between buffers, planned once and then made for any buffers of that layout."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from raymesh.transport._memory.addresses import bare_view
from raymesh.transport._memory.strided import View, array_at, copy_view
from raymesh.transport._values.blocks import Block, Overlap, narrow
from raymesh.transport._values.staging import side_stream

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
    moves: Iterable[Move], sources: Sequence[int], targets: Sequence[int], leaves: Sequence[Any]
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


def cut(source: Block, target: Block, limit: int) -> Iterator[tuple[Block, Block]]:
    """Two blocks of one box, in parts of at most `limit` bytes, along the source's slow axes."""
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


def views_of(leader: Block, blocks: list[Block], *, by_element: bool = False) -> list[View]:
    """Blocks of one box as views of one shape, which go through it in the leader's order."""
    axes, shape = _slow_to_fast(leader), leader.shape
    run = blocks[0].itemsize
    while axes and not by_element and all(block.strides[axes[-1]] == run for block in blocks):
        run *= shape[axes.pop()]
    if not (axes or by_element):
        return [View(block.offset, run) for block in blocks]
    grid = tuple([shape[axis] for axis in axes])
    return [
        View(
            block.offset,
            block.itemsize if by_element else run,
            grid,
            tuple([block.strides[axis] for axis in axes]),
        )
        for block in blocks
    ]


def _slow_to_fast(block: Block) -> list[int]:
    axes = [axis for axis, (start, stop) in enumerate(block.box) if stop - start > 1]
    if len(axes) > 1:
        axes.sort(key=block.strides.__getitem__, reverse=True)
    return axes


def _convert_tensor(leaf: Any, target: View, start: int, source: View, dtype: str) -> None:
    torch = sys.modules["torch"]
    steps = zip(source.shape, source.strides, strict=True)
    span = source.run + sum((size - 1) * stride for size, stride in steps)
    memory = torch.frombuffer(bare_view(start + source.offset, span), dtype=getattr(torch, dtype))
    elements = memory.as_strided(source.shape, [each // source.run for each in source.strides])
    with side_stream(leaf):
        strides = [each // target.run for each in target.strides]
        offset = leaf.storage_offset() + target.offset // target.run
        leaf.detach().as_strided(target.shape, strides, offset).copy_(elements)
