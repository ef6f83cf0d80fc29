"""Keeps large `bytes` and other buffers out of a skeleton, so that they travel as they lie.

Pickle has no hook for `bytes` but one that is called for every object. It does hand a large one
straight to its file, after a header. `SkeletonFile` puts the opcode for an out-of-band buffer in
that header's place, and an unpickler then takes the object that it is given.
"""

import io
import pickle
from typing import Any

from raymesh.errors import ConfigError

APART_FROM = 256 * 1024  # Above the size of pickle's frames.
_HEADERS = [(pickle.BINBYTES, 4), (pickle.BINBYTES8, 8), (pickle.BYTEARRAY8, 8)]
"""Opcodes, each with the width of the length that follows it."""


class SkeletonFile(io.BytesIO):
    def __init__(self) -> None:
        super().__init__()
        self.buffers: list[memoryview] = []
        """They arrive as `bytes` if they are read-only, and else as `bytearray`."""

    def write(self, data: Any, /) -> int:
        if type(data) is bytes and len(data) < APART_FROM:
            return super().write(data)
        buffer = pickle.PickleBuffer(data).raw()
        for opcode, width in _HEADERS:
            if not APART_FROM <= len(buffer) < 256**width:
                continue
            header = opcode + len(buffer).to_bytes(width, "little")
            start = self.seek(max(self.tell() - len(header), 0))
            if self.read() == header:
                self.truncate(self.seek(start))
                super().write(pickle.NEXT_BUFFER)
                self.buffers.append(buffer)
                return len(buffer)
        return super().write(buffer)


def reduce_view(view: memoryview, *, in_place: bool) -> tuple[Any, ...]:
    """Pickle refuses a `memoryview`, and cloudpickle turns it into `bytes`."""
    memory: Any
    if in_place and view.c_contiguous:
        memory = pickle.PickleBuffer(view)
    else:
        memory = bytes(view) if view.readonly else bytearray(view)
    try:
        rebuild_view(memory, view.format, view.shape)
    except (TypeError, ValueError):
        raise ConfigError(
            f"Python can't rebuild a memoryview of the format {view.format!r}: "
            "send numpy.asarray(view) instead"
        ) from None
    return rebuild_view, (memory, view.format, view.shape)


def rebuild_view(memory: Any, kind: Any, shape: Any) -> memoryview:
    flat = pickle.PickleBuffer(memory).raw()
    return flat.cast(kind, shape) if len(flat) else flat.cast(kind)
