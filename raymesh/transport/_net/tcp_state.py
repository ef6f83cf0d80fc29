"""What Linux knows about a TCP connection: whether it moves, and what it has yet to deliver."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterable

SILENCE_SECONDS = 20
"""A connection on which the other host acknowledges nothing for this long counts as broken."""

# Two fields of `struct tcp_info`: bytes_acked and bytes_received.
_INFO = struct.Struct("120xQQ")
_SHORTEST_ROUND_TRIP = struct.Struct("148xI")
_PACING_RATE = struct.Struct("104xQ")
_COUNT = struct.Struct("i")


def tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # The kernel answers these probes for a busy process, so only a cut ends an idle connection.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, SILENCE_SECONDS // 2)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 2)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, SILENCE_SECONDS // 4)


def limit_retransmission(connection: socket.socket, seconds: int) -> None:
    """Only for few bytes: this limit also ends a connection whose peer is too busy to read."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * seconds)


def limit_unsent(connection: socket.socket, nbytes: int) -> None:
    with contextlib.suppress(OSError):  # A sandbox's kernel may lack it.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, nbytes)


def round_trip(connection: socket.socket) -> float:
    """The shortest so far, in seconds, or 0 if it is unknown."""
    (microseconds, *_) = _info(connection, _SHORTEST_ROUND_TRIP)
    return microseconds / 1e6 if microseconds < 2**31 else 0.0


def sending_rate(connection: socket.socket) -> float:
    """The bytes a second at which the kernel would send, or a fast link's if that is unknown."""
    return _info(connection, _PACING_RATE)[0] or 1e9


def bytes_acknowledged(connection: socket.socket) -> int:
    return _info(connection)[0]


def bytes_received(connection: socket.socket) -> int:
    return _info(connection)[1]


def bytes_in_flight(connection: socket.socket) -> int:
    """Those that were written, and that the other host hasn't acknowledged."""
    import fcntl  # Windows lacks both.
    import termios

    try:
        return int(_COUNT.unpack(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(_COUNT.size)))[0])
    except (OSError, ValueError):  # It was closed just now.
        return 0


def open_sockets() -> set[tuple[int, str]]:
    """This process's sockets, each as its descriptor and its name in `/proc`."""
    descriptors = map(int, os.listdir("/proc/self/fd"))
    named = {(descriptor, _name(descriptor)) for descriptor in descriptors}
    return {(descriptor, name) for descriptor, name in named if name.startswith("socket:")}


def bytes_received_from(host: str, sockets: Iterable[tuple[int, str]]) -> int:
    """Over those of `open_sockets` that are still open and lead to that host."""
    total = 0
    for descriptor, name in sockets:
        # A socket object that is made as non-blocking leaves the mode of its owner's as it is.
        kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
        if _name(descriptor) != name:
            continue
        with contextlib.suppress(OSError), socket.socket(-1, kind, -1, os.dup(descriptor)) as own:
            if own.family != socket.AF_UNIX and own.getpeername()[0] == host:
                total += bytes_received(own)
    return total


def _name(descriptor: int) -> str:
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return ""


def _info(connection: socket.socket, part: struct.Struct = _INFO) -> tuple[int, ...]:
    try:
        return part.unpack(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, part.size))
    except (OSError, struct.error):  # It is closed, or a sandbox's kernel knows less.
        return 0, 0
