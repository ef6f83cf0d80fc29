"""Bytes that lie in runs at regular steps, such as some columns of a matrix."""

import math
from typing import Any, NamedTuple

from raymesh._memory.addresses import USER_SPACE, bare_view
from raymesh._memory.copier import Copier

_copier = Copier()


class View(NamedTuple):
    """`run` bytes in a row at each point of a grid. The offset is from a buffer's start."""

    offset: int
    run: int
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        return self.run * math.prod(self.shape)

    @property
    def end(self) -> int:
        """The offset behind its last byte, if no stride is negative."""
        steps = zip(self.shape, self.strides, strict=True)
        return self.offset + self.run + sum((size - 1) * stride for size, stride in steps)


def copy_view(target_start: int, target: View, source_start: int, source: View) -> None:
    """Between views of one run and shape. The caller holds the buffers that start there."""
    if source.shape:
        array_at(target_start, target)[...] = array_at(source_start, source)
    else:
        _copier.copy(
            bare_view(target_start + target.offset, target.run),
            bare_view(source_start + source.offset, source.run),
        )


def array_at(start: int, view: View, dtype: Any = None) -> Any:
    """An array with an element for each run. The caller holds the buffer that starts there."""
    import numpy

    # All of memory as the buffer, since a stride may be negative.
    memory = bare_view(*USER_SPACE)
    offset = start + view.offset - USER_SPACE[0]
    return numpy.ndarray(view.shape, dtype or f"V{view.run}", memory, offset, view.strides)


def gather_views(start: int, views: tuple[View, ...]) -> memoryview:
    """The views' bytes in a row: in place if they lie so already, and otherwise a copy."""
    if is_flat(views):
        return bare_view(start + views[0].offset, views[0].run)
    parts = [
        array_at(start, view).copy() if view.shape else bare_view(start + view.offset, view.run)
        for view in views
    ]
    return memoryview(bytearray().join(parts))


def scatter_views(flat: memoryview, start: int, views: tuple[View, ...]) -> None:
    import numpy

    position = 0
    for view in views:
        part = flat[position : position + view.nbytes]
        if view.shape:
            array_at(start, view)[...] = numpy.ndarray(view.shape, f"V{view.run}", part)
        else:
            bare_view(start + view.offset, view.run)[:] = part
        position += len(part)


def is_flat(views: tuple[View, ...]) -> bool:
    return len(views) == 1 and not views[0].shape
