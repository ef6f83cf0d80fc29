"""The calls of NVIDIA's driver that let one process read another's GPU memory.

torch's own way makes a storage for each tensor, and takes the sender's allocator to free it.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

_LIBRARY = "libcuda.so.1"
_ENABLE_PEER_ACCESS = 1
_ATTRIBUTES = (ctypes.c_int * 4)(7, 11, 12, 10)
"""The numbers of a pointer's buffer id, its range's start and size, and whether IPC can take it."""


class _IpcHandle(ctypes.Structure):
    _fields_ = [("data", ctypes.c_ubyte * 64)]


class GpuAllocation(NamedTuple):
    id: int
    """Unlike an address, it is never used again in its process."""
    start: int
    size: int
    handle: bytes | None
    """`None` for what can't be shared, such as torch's expandable segments."""


@functools.cache
def has_driver() -> bool:
    try:
        ctypes.CDLL(_LIBRARY)
    except OSError:
        return False
    return True


class CudaDriver:
    """For a member's first GPU. Its methods are called within `current`."""

    def __init__(self) -> None:
        import torch

        self.stream: Any = torch.cuda.Stream(0, priority=-1)
        self._stream = ctypes.c_void_p(self.stream.cuda_stream)
        self._library = ctypes.CDLL(_LIBRARY)
        self._context = ctypes.c_void_p()
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), 0)
        self._copy = self._library.cuMemcpyDtoDAsync_v2
        self._copy.argtypes = [ctypes.c_uint64, ctypes.c_uint64, ctypes.c_size_t, ctypes.c_void_p]
        self._values = values = (ctypes.c_uint64 * 4)()
        self._places = (ctypes.c_void_p * 4)(*range(ctypes.addressof(values), 2**64, 8)[:4])
        self._allocations: dict[int, GpuAllocation] = {}

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """The thread may have another GPU's context, or none."""
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    def allocation_at(self, address: int) -> GpuAllocation:
        """From one thread only."""
        self._call("cuPointerGetAttributes", 4, _ATTRIBUTES, self._places, ctypes.c_uint64(address))
        number, start, size, can_share = self._values
        if number not in self._allocations:
            if len(self._allocations) >= 65536:
                self._allocations.clear()
            handle = _IpcHandle()
            if can_share:
                self._call("cuIpcGetMemHandle", ctypes.byref(handle), ctypes.c_uint64(start))
            shared = bytes(handle) if can_share else None
            self._allocations[number] = GpuAllocation(number, start, size, shared)
        return self._allocations[number]

    def map(self, handle: bytes) -> int:
        start, theirs = ctypes.c_uint64(), _IpcHandle.from_buffer_copy(handle)
        self._call("cuIpcOpenMemHandle_v2", ctypes.byref(start), theirs, _ENABLE_PEER_ACCESS)
        return start.value

    def unmap(self, start: int) -> None:
        self._call("cuIpcCloseMemHandle", ctypes.c_uint64(start))

    def allocate(self, size: int) -> int:
        """Memory that can be shared, however torch's allocator is set."""
        start = ctypes.c_uint64()
        self._call("cuMemAlloc_v2", ctypes.byref(start), ctypes.c_size_t(size))
        return start.value

    def free(self, start: int) -> None:
        self._call("cuMemFree_v2", ctypes.c_uint64(start))

    def copy(self, target: int, source: int, size: int) -> None:
        """Queued on `stream`."""
        if status := self._copy(target, source, size, self._stream):
            raise self._error("cuMemcpyDtoDAsync", status)

    def _call(self, name: str, *args: Any) -> None:
        if status := getattr(self._library, name)(*args):
            raise self._error(name, status)

    def _error(self, name: str, status: int) -> OSError:
        text = ctypes.c_char_p(b"")
        self._library.cuGetErrorString(status, ctypes.byref(text))
        return OSError(f"{name} failed with CUDA error {status}: {(text.value or b'').decode()}")
