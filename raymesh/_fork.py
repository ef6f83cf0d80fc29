"""What a forked child must let go of, and may not use.

A child has its parent's sockets and locks but none of its threads. While it holds a socket, the
other end can't see the parent die, and whatever it asks of a thread is never answered.
"""

import contextlib
import ctypes
import gc
import os
import re
import socket
import sys
import weakref
from collections.abc import Callable
from typing import Protocol

from raymesh._libc import libc
from raymesh.errors import ConfigError

depth = 0
"""Rises in a forked child. What was made at another depth belongs to an ancestor."""


class _File(Protocol):
    def fileno(self) -> int: ...


_files: "weakref.WeakSet[_File]" = weakref.WeakSet()
_paths: set[str] = set()
_ports: set[int] = set()


def after_fork(callback: Callable[[], object]) -> None:
    """Call it in each forked child. Windows has no forks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


def refuse_in_child(made_at: int) -> None:
    if made_at != depth:
        raise ConfigError(
            "this process was forked, as a DataLoader's or a pool's worker is, and the mesh "
            "belongs to its parent. Make the call in the parent, and hand the data over."
        )


def keep_from_children(file: _File) -> None:
    _files.add(file)


def keep_sockets_from_children(*, peer_path: str, own_port: int | None = None) -> None:
    """The same for another library's sockets: by a pattern for a Unix peer, or by their port."""
    _paths.add(peer_path)
    if own_port:
        _ports.add(own_port)


def skip_native_clean_up() -> None:
    """At exit: end with the program's status before any library's destructor runs."""
    gc.freeze()
    libc.on_exit(libc._exit, None)


def _is_kept(descriptor: int) -> bool:
    # Not through Python's socket class, which may change a mode that the parent shares.
    address, size = ctypes.create_string_buffer(128), ctypes.c_uint(128)
    if libc.getsockname(descriptor, address, ctypes.byref(size)):
        return False
    if int.from_bytes(address.raw[:2], sys.byteorder) in (socket.AF_INET, socket.AF_INET6):
        return int.from_bytes(address.raw[2:4], "big") in _ports
    if libc.getpeername(descriptor, address, ctypes.byref(ctypes.c_uint(128))):
        return False
    path = os.fsdecode(address.raw[2:].partition(b"\0")[0])
    return any(re.fullmatch(pattern, path) for pattern in _paths)


def _let_go() -> None:
    global depth
    depth += 1
    descriptors = []
    for file in list(_files):
        with contextlib.suppress(ValueError):  # It is closed.
            descriptors.append(file.fileno())
    if _paths:
        with contextlib.suppress(OSError):
            descriptors += filter(_is_kept, map(int, os.listdir("/proc/self/fd")))
    for inherited in (_files, _paths, _ports):
        inherited.clear()
    # Replaced and not closed, because their owners will still close those numbers.
    with open(os.devnull, "rb") as nothing:
        for descriptor in descriptors:
            if descriptor >= 0:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)


after_fork(_let_go)
