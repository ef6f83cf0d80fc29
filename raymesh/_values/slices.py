"""`Slice`: a piece of a whole tensor that was cut by hand."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raymesh._values.pieces import Region, is_dtensor
from raymesh._values.tensors import is_plain_array, plain_tensor_types
from raymesh.errors import ConfigError


@dataclass(frozen=True, eq=False)
class Slice:
    """A plain tensor, array or view that lies at `offsets` in a whole of `shape`.

    It is checked where it is used, so that the error can name its key.
    """

    tensor: Any
    offsets: Sequence[int]
    shape: Sequence[int]


class SliceError(ConfigError):
    """Raised while pickling, where the slice's place in the value isn't known."""

    def __init__(self, piece: Slice, problem: str) -> None:
        super().__init__(problem)
        self.piece = piece


def open_slice(piece: Slice) -> tuple[Any, tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """A new view of its tensor, and its offsets, its sizes and its whole's shape."""
    tensor = piece.tensor
    is_tensor: bool = isinstance(tensor, plain_tensor_types())
    if is_plain_array(tensor):
        view = tensor.view()
    elif is_tensor and not is_dtensor(tensor):
        view = tensor.detach()
    else:
        raise SliceError(piece, f"holds a {type(tensor).__name__}, not a plain tensor or array")
    try:
        offsets, shape = (tuple(map(operator.index, of)) for of in (piece.offsets, piece.shape))
    except TypeError:
        raise SliceError(piece, "needs a whole number for each axis in offsets and shape") from None
    sizes = tuple(tensor.shape)
    where = f"has the shape {list(sizes)} at the offsets {list(offsets)}"
    if not len(offsets) == len(shape) == len(sizes):
        raise SliceError(piece, f"{where} of {list(shape)}, which differ in their number of axes")
    if not all(0 <= at <= of - size for at, size, of in zip(offsets, sizes, shape, strict=True)):
        raise SliceError(piece, f"{where}, which lies outside its whole of {list(shape)}")
    return view, offsets, sizes, shape


def region_at(offsets: Sequence[int], sizes: Sequence[int], shape: Sequence[int]) -> Region | None:
    """`None` for all of the whole."""
    if sizes == shape:
        return None
    runs = [((at, at + size),) if size else () for at, size in zip(offsets, sizes, strict=True)]
    return Region(tuple(shape), tuple(runs), ())


def _slice(view: Any, offsets: Any, _sizes: Any, shape: Any) -> Slice:
    return Slice(view, offsets, shape)


rebuild_slice = _slice
"""Checkpoints name that function, so its name is a stored format."""
