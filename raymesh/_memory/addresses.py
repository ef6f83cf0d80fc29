"""Turns memory into addresses, and addresses into views.

A *bare view* is a `memoryview` that keeps nothing alive. It is several times cheaper to make than a
view through NumPy. Each function says who holds the memory meanwhile; for a tensor that is its
`PackedValue`, with a `Pin` against its being resized.
"""

import ctypes
import mmap
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from raymesh._libc import libc

_ADDRESS_SPACE = memoryview((ctypes.c_ubyte * sys.maxsize).from_address(0)).cast("B")
_NEW_BUFFER = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)
_HUGE_FROM = 4 * 1024 * 1024

USER_SPACE = (4096, 2**57 - 8192)
"""The start and size of all that a process can map: 47 bits on x86-64, 48 on arm64, 57 at most."""


def start_of(value: Any) -> int:
    """The address of an array's or a tensor's elements; 0 for a wrapper, or anything else."""
    array_type: Any = getattr(sys.modules.get("numpy"), "ndarray", ())
    if isinstance(value, array_type):
        return _start_of_array(value) if value.size else 0
    tensor_type: Any = getattr(sys.modules.get("torch"), "Tensor", ())
    if isinstance(value, tensor_type):
        with sys.modules["torch"]._C.DisableTorchFunctionSubclass():
            try:
                return int(tensor_type.data_ptr(value))
            except RuntimeError:  # Sparse tensors and some wrappers have none.
                pass
    return 0


def start_of_leaf(leaf: Any) -> int:
    """The same, but quicker, for what is known to be a plain array or tensor."""
    start: int = leaf.data_ptr() if hasattr(leaf, "data_ptr") else _start_of_array(leaf)
    return start


def starts_of_tensors(tensors: list[Any]) -> list[int]:
    return list(map(sys.modules["torch"].Tensor.data_ptr, tensors))


def bare_view(start: int, nbytes: int) -> memoryview:
    """The caller holds the tensor or array that starts there."""
    return _ADDRESS_SPACE[start : start + nbytes]


def bare_views(starts: list[int], ends: list[int]) -> list[Any]:
    """The caller holds the tensors that lie there."""
    return list(map(_ADDRESS_SPACE.__getitem__, map(slice, starts, ends)))


def start_of_buffer(memory: Any) -> int:
    """The caller holds `memory`."""
    return _address_of(memoryview(memory))


def writable_views(buffers: Sequence[Any]) -> list[memoryview]:
    """Bare views of those that aren't empty, which the caller holds. Libraries warn of others."""
    return [bare_view(start_of_buffer(each), len(each)) for each in buffers if len(each)]


def unfilled_buffer(size: int, *, readonly: bool) -> Any:
    """A new `bytes` or `bytearray`, to be filled by address before anybody else sees it."""
    name = "PyBytes_FromStringAndSize" if readonly else "PyByteArray_FromStringAndSize"
    buffer = _NEW_BUFFER((name, ctypes.pythonapi))(None, size)
    prefer_huge_pages(buffer)
    return buffer


def prefer_huge_pages(buffer: Any) -> None:
    """For new memory that is about to be filled. Small pages are several times slower to get."""
    if len(buffer) >= _HUGE_FROM and hasattr(mmap, "MADV_HUGEPAGE"):
        start = start_of_buffer(buffer)
        skipped = -start % mmap.PAGESIZE
        pages = ctypes.c_void_p(start + skipped), ctypes.c_size_t(len(buffer) - skipped)
        libc.madvise(*pages, mmap.MADV_HUGEPAGE)


class Regions(NamedTuple):
    """Memory for a library that goes by addresses. They are valid while this is held."""

    spans: list[tuple[int, int]]
    """Starts and sizes."""
    owner: object


def regions_of(buffers: Sequence[memoryview], owner: object) -> Regions:
    """`owner` holds the memory behind the buffers, which may be bare views."""
    return Regions(list(zip(starts_of_buffers(buffers), map(len, buffers), strict=True)), owner)


def starts_of_buffers(buffers: Sequence[memoryview]) -> list[int]:
    """The caller holds the memory behind them. None is empty."""
    try:
        return list(map(ctypes.addressof, map(ctypes.c_char.from_buffer, buffers)))
    except TypeError:  # The quick way refuses read-only memory.
        return list(map(_address_of, buffers))


def lend_to_pipe(pipe: int, buffers: Sequence[memoryview]) -> int:
    """How many bytes the empty pipe has taken, or -1. The kernel then holds their pages itself."""
    words = [word for span in regions_of(buffers, buffers).spans for word in span]
    vectors = (ctypes.c_size_t * len(words))(*words)
    return int(libc.vmsplice(pipe, vectors, ctypes.c_size_t(len(buffers)), os.SPLICE_F_NONBLOCK))


def _start_of_array(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _address_of(view: memoryview) -> int:
    import numpy

    return int(numpy.frombuffer(view, "u1").ctypes.data)
