"""Length-prefixed messages on a byte stream."""

import pickle
import struct
from typing import Any

LENGTH = struct.Struct("!I")
MAX_FRAME = 4 * 1024 * 1024
MAX_CONTROL_FRAME = 256 * 1024 * 1024
"""On a pair's control socket. A large group's layouts reach the coordinator in one frame."""


def frame(message: Any, limit: int = MAX_FRAME) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    if len(body) > limit:
        check_length(len(body), limit)
    return LENGTH.pack(len(body)) + body


def check_length(length: int, limit: int = MAX_FRAME) -> int:
    if not 0 < length <= limit:
        raise ConnectionError(f"a frame of {length} bytes is outside the limit of {limit}")
    return length


class FrameParser:
    """Cuts a control socket's stream into frame bodies, however it was split on the way."""

    def __init__(self) -> None:
        self._rest = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        stream = self._rest
        if not stream and len(data) > 4 and LENGTH.unpack_from(data)[0] == len(data) - 4:
            return [data[4:]]
        stream += data
        bodies = []
        start = 0
        with memoryview(stream) as view:
            while len(stream) - start >= LENGTH.size:
                length = check_length(LENGTH.unpack_from(stream, start)[0], MAX_CONTROL_FRAME)
                end = start + LENGTH.size + length
                if end > len(stream):
                    break
                bodies.append(bytes(view[start + LENGTH.size : end]))
                start = end
        del stream[:start]
        return bodies
