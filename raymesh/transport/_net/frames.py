"""Length-prefixed messages on a byte stream."""

import pickle
import struct
from typing import Any

LENGTH = struct.Struct("!I")
MAX_FRAME = 4 * 1024 * 1024


def frame(message: Any) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    if len(body) > MAX_FRAME:
        check_length(len(body))
    return LENGTH.pack(len(body)) + body


def check_length(length: int) -> int:
    if not 0 < length <= MAX_FRAME:
        raise ConnectionError(f"a frame of {length} bytes is outside the limit of {MAX_FRAME}")
    return length


class FrameParser:
    """Cuts a stream into frame bodies, however it was split on the way."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> list[bytes]:
        if not self._rest and len(data) > 4 and LENGTH.unpack_from(data)[0] == len(data) - 4:
            return [data[4:]]
        stream = self._rest + data
        bodies, start = [], 0
        while len(stream) - start >= LENGTH.size:
            end = start + LENGTH.size + check_length(LENGTH.unpack_from(stream, start)[0])
            if end > len(stream):
                break
            bodies.append(stream[start + LENGTH.size : end])
            start = end
        self._rest = stream[start:]
        return bodies
