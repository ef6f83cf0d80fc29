"""`Slice` and `Slices`: pieces of a whole tensor that were cut by hand."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from raymesh._public_names import public
from raymesh._values.pieces import Region, is_dtensor
from raymesh._values.tensors import is_plain_array, plain_tensor_types
from raymesh._values.tiles import Tile, without_repeats
from raymesh.errors import ConfigError


@public
@dataclass(frozen=True, eq=False)
class Slice:
    """A plain tensor, array or view that lies at `offsets` in a whole of `shape`.

    It is checked where it is used, so that the error can name its key.
    """

    tensor: Any
    offsets: Sequence[int]
    shape: Sequence[int]


@public
@dataclass(frozen=True, eq=False)
class Slices:
    """Several `Slice`s of one whole, under one name."""

    slices: Sequence[Slice]

    def __init__(self, slices: Iterable[Slice]) -> None:
        if not isinstance(slices, Iterable):
            raise ConfigError(
                f"Slices takes a list of Slice objects, not a {type(slices).__name__}"
            )
        object.__setattr__(self, "slices", tuple(slices))


class SliceError(ConfigError):
    """Raised while pickling, where the slice's place in the value isn't known."""

    def __init__(self, piece: Slice | Slices, problem: str) -> None:
        super().__init__(problem)
        self.piece = piece


class Extent(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    shape: tuple[int, ...]
    """That of the whole."""


def open_slice(piece: Slice) -> tuple[Any, Extent]:
    """A new view of its tensor, and where that lies."""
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
    return view, Extent(offsets, sizes, shape)


def open_slices(group: Slices, *, may_overlap: bool) -> tuple[list[Any], list[Extent]]:
    if not group.slices:
        raise SliceError(group, "is empty. Leave its name out instead")
    views: list[Any] = []
    extents: list[Extent] = []
    for piece in group.slices:
        if not isinstance(piece, Slice):
            raise SliceError(group, f"holds a {type(piece).__name__}, not a Slice")
        view, extent = open_slice(piece)
        views.append(view)
        extents.append(extent)
        if extent.shape != extents[0].shape or str(view.dtype) != str(views[0].dtype):
            raise SliceError(
                group,
                f"has pieces of two wholes: a {views[0].dtype} {list(extents[0].shape)} and a "
                f"{view.dtype} {list(extent.shape)}",
            )
    if not may_overlap:
        tiles = [_tile_at(extent) for extent in extents if all(extent.sizes)]
        if without_repeats(tiles) != tiles:
            raise SliceError(group, "has pieces that overlap, so an element has two values")
    return views, extents


def _tile_at(extent: Extent) -> Tile:
    box = tuple([(at, at + size) for at, size in zip(extent.offsets, extent.sizes, strict=True)])
    return Tile(0, box, 0, (0,) * len(box), 1)


def region_at(offsets: Sequence[int], sizes: Sequence[int], shape: Sequence[int]) -> Region | None:
    """`None` for all of the whole."""
    if sizes == shape:
        return None
    runs = [((at, at + size),) if size else () for at, size in zip(offsets, sizes, strict=True)]
    return Region(tuple(shape), tuple(runs), ())


def _slice(view: Any, offsets: Any, _sizes: Any, shape: Any) -> Slice:
    return Slice(view, offsets, shape)


def _slices(views: list[Any], extents: list[tuple[Any, ...]]) -> Slices:
    return Slices(_slice(view, *extent) for view, extent in zip(views, extents, strict=True))


rebuild_slice = _slice
rebuild_slices = _slices
"""Checkpoints name these two functions, so their names are a stored format."""
