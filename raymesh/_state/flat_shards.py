"""FSDP1's flat shards, as pieces of the parameters that were flattened into them.

A rank holds one run of each parameter's elements. That run is a few boxes of the parameter, so a
`Slices` of views describes it, and no rank has to gather anything.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from raymesh._values.slices import Slice, Slices


class FlatRun(NamedTuple):
    """The elements of one parameter that this rank holds."""

    names: list[str]
    """A tied parameter has several."""
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """Those of a parameter that isn't contiguous, which is flattened in its order in memory."""
    start: int
    """Where the run begins in the flattened parameter."""
    length: int
    offset: int
    """Where the run begins in the shard."""
    original: Any
    """With `use_orig_params`, the parameter that optimizers get."""

    @property
    def is_elsewhere(self) -> bool:
        return not self.length and math.prod(self.shape) > 0

    def piece_of_shard(self, shard: Any) -> Any:
        return self.piece(shard[self.offset : self.offset + self.length])

    def piece(self, elements: Any) -> Any:
        """Views the run's elements as a part of the parameter, or as all of it."""
        if self.is_elsewhere:
            return Slice(elements.view(0, *self.shape[1:]), [0] * len(self.shape), self.shape)
        axes = list(range(len(self.shape)))
        if self.strides is not None:
            strides = self.strides
            axes.sort(key=lambda axis: -strides[axis])
        shape = tuple(self.shape[axis] for axis in axes)
        back = [axes.index(axis) for axis in range(len(axes))]
        if self.length == math.prod(shape):
            return elements.view(shape).permute(back)
        slices = []
        done = 0
        for offsets, sizes in boxes_of(shape, self.start, self.start + self.length):
            view = elements[done : done + math.prod(sizes)].view(sizes)
            done += math.prod(sizes)
            if self.strides is not None:
                view = view.permute(back)
            slices.append(Slice(view, [offsets[axis] for axis in back], self.shape))
        return Slices(slices)


class FlatShard(NamedTuple):
    parameter: Any
    """The flat parameter, which optimizers get unless FSDP1 has `use_orig_params`."""
    local: Any
    """This rank's shard of it."""
    runs: list[FlatRun]
    is_sharded: bool


def boxes_of(
    shape: tuple[int, ...], start: int, stop: int
) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The offsets and sizes of the boxes that the elements from `start` to `stop` make up."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        offsets = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        axis = next(
            axis
            for axis, stride in enumerate(strides)
            if start % stride == 0 and stride <= stop - start
        )
        count = min((stop - start) // strides[axis], shape[axis] - offsets[axis])
        yield offsets, (*[1] * axis, count, *shape[axis + 1 :])
        start += count * strides[axis]
