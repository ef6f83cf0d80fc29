"""Finds out whether memory may be written, since a write by address would crash or corrupt."""

import ctypes
import functools
import mmap
import operator
import re
import struct
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from raymesh._libc import libc
from raymesh._memory.addresses import bare_view, start_of

POPULATE_WRITE = 23
"""The advice to `madvise` that faults pages in as a write would, and changes no byte."""
_IS_RESIZABLE = operator.methodcaller("resizable")
_BYTES_HEADER = struct.Struct("Pnn")
"""What lies before the data of a `bytes` object: its type, its size, and -1 for a hash."""
_OBJECT_STORE = re.compile(rb"/plasma\w{6} \(deleted\)$")

_proved: dict[int, "weakref.ref[Any]"] = {}
"""By id, the live storages that are known to be writable. Asking the kernel takes microseconds,
and `numpy()` alone keeps a storage from being resized."""


class _Mapping(NamedTuple):
    span: range
    is_writable: bool
    is_object_store: bool


def are_writable(storages: list[Any]) -> bool:
    """Torch has no flag for it. A storage that can be resized is its own allocation, though."""
    if all(map(_IS_RESIZABLE, storages)) or all(map(_proved.__contains__, map(id, storages))):
        return True
    for storage in storages:
        is_foreign = not storage.resizable() and storage.device.type == "cpu"
        if id(storage) not in _proved:
            if is_foreign and not _is_writable(storage.data_ptr(), storage.nbytes()):
                return False
            forget = functools.partial(_proved.pop, id(storage))
            _proved[id(storage)] = weakref.ref(storage, forget)
    return True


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
    end = start + nbytes
    may_be_stored = any(start in store for store in _object_stores())
    if not may_be_stored and _takes_writes(start) and _takes_writes(end - 1):
        return True
    # The kernel also refuses the quick test for a driver's pinned memory, and before Linux 5.14.
    overlapping = (each for each in _mappings() if each.span.start < end and start < each.span.stop)
    return all(each.is_writable and not each.is_object_store for each in overlapping)


def _takes_writes(address: int) -> bool:
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    return not libc.madvise(page, ctypes.c_size_t(1), POPULATE_WRITE)


def _mappings() -> Iterator[_Mapping]:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, rest = line.split(maxsplit=2)
        low, high = (int(each, 16) for each in span.split(b"-"))
        yield _Mapping(range(low, high), b"w" in permissions, bool(_OBJECT_STORE.search(rest)))


@functools.cache
def _object_stores() -> list[range]:
    """A worker maps Ray's store as it starts. A write there would change an object for everyone."""
    return [each.span for each in _mappings() if each.is_object_store]


def _starts_bytes_object(start: int, nbytes: int) -> bool:
    """The kernel would allow a write to it, as to anything on the heap."""
    if start % mmap.PAGESIZE < _BYTES_HEADER.size:  # The page before may not be mapped.
        return False
    header = bare_view(start - _BYTES_HEADER.size, _BYTES_HEADER.size)
    return _BYTES_HEADER.unpack(header) == (id(bytes), nbytes, -1)
