"""Finds out whether memory may be written, since a write by address would crash or corrupt."""

import ctypes
import mmap
import operator
import struct
from pathlib import Path
from typing import Any

from raymesh._libc import libc
from raymesh.transport._memory.addresses import bare_view, start_of

POPULATE_WRITE = 23
"""The advice to `madvise` that faults pages in as a write would, and changes no byte."""
_IS_RESIZABLE = operator.methodcaller("resizable")
_BYTES_HEADER = struct.Struct("Pnn")
"""What lies before the data of a `bytes` object: its type, its size, and -1 for a hash."""


def are_writable(storages: list[Any]) -> bool:
    """Torch has no flag for it. A storage that can be resized is its own allocation, though."""
    if all(map(_IS_RESIZABLE, storages)):
        return True
    foreign = (each for each in storages if not each.resizable() and each.device.type == "cpu")
    return all(_is_writable(each.data_ptr(), each.nbytes()) for each in foreign)


def is_writable_array(array: Any) -> bool:
    """Its flag may say yes wrongly if its memory is a tensor's, or was found by address."""
    if not array.flags.writeable:
        return False
    owner = array.base if isinstance(array.base, type(array)) else array
    return bool(owner.flags.owndata) or _is_writable(start_of(array), min(array.nbytes, 1))


def _is_writable(start: int, nbytes: int) -> bool:
    if not nbytes:
        return True
    if _starts_bytes_object(start, nbytes):
        return False
    pages = {address - address % mmap.PAGESIZE for address in (start, start + nbytes - 1)}
    if not any(
        libc.madvise(ctypes.c_void_p(page), ctypes.c_size_t(1), POPULATE_WRITE) for page in pages
    ):
        return True
    # The kernel also refuses that for a driver's pinned memory, and before Linux 5.14 for any.
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _ = line.split(maxsplit=2)
        low, high = (int(each, 16) for each in span.split(b"-"))
        if low < start + nbytes and start < high and b"w" not in permissions:
            return False
    return True


def _starts_bytes_object(start: int, nbytes: int) -> bool:
    """The kernel would allow a write to it, as to anything on the heap."""
    if start % mmap.PAGESIZE < _BYTES_HEADER.size:  # The page before may not be mapped.
        return False
    header = bare_view(start - _BYTES_HEADER.size, _BYTES_HEADER.size)
    return _BYTES_HEADER.unpack(header) == (id(bytes), nbytes, -1)
