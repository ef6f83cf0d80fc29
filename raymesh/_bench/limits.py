"""What the machine itself can do: a memcpy, and a blocking socket with nothing on top."""

import socket
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from raymesh._bench.timing import time_rounds
from raymesh._memory.threads import usable_cores

_TIMEOUT = 300.0
_STEP = 4 * 1024 * 1024
_THREADS_FROM_MEAN = 64 * 1024
_MAX_BUFFERS = 512  # For one system call; Linux and macOS take 1,024.


def copy_rounds(sources: Sequence[Any], targets: Sequence[Any], rounds: int) -> list[float]:
    """On all cores, unless the bytes are so few that starting threads would take longer."""
    pairs = list(zip(_bytes_of(targets), _bytes_of(sources), strict=True))
    nbytes = sum(len(source) for _, source in pairs)
    if nbytes < max(_STEP, _THREADS_FROM_MEAN * len(pairs)):

        def one_round() -> None:
            for target, source in pairs:
                target[:] = source

        return time_rounds(one_round, rounds)
    cores = usable_cores()
    step = min(_STEP, nbytes // cores)
    steps = [
        [np.frombuffer(view[start : start + step], np.uint8) for view in pair]
        for pair in pairs
        for start in range(0, len(pair[0]), step)
    ]
    return rounds_on_threads(np.copyto, steps, cores, rounds)


def rounds_on_threads(
    copy: Callable[..., object], steps: Sequence[Sequence[Any]], threads: int, rounds: int
) -> list[float]:
    """Each round calls `copy(*step)` for every step, on whichever thread is free."""

    def work(left: Iterator[Sequence[Any]]) -> None:
        for step in left:
            copy(*step)

    def one_round() -> None:
        left = iter(steps)
        helpers = [pool.submit(work, left) for _ in range(threads - 1)]
        work(left)
        for helper in helpers:
            helper.result()

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(time.sleep, [0.001] * threads))  # Starts them.
        return time_rounds(one_round, rounds)


class PlainSocket:
    """One end of a TCP connection that carries bare bytes, and a one-byte reply to each round."""

    def __init__(self, address: str) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._socket = socket.create_server((address, 0), family=family)
        self._socket.settimeout(_TIMEOUT)
        self.address = (address, self._socket.getsockname()[1])

    def connect(self, address: tuple[str, int]) -> None:
        self._use(socket.create_connection(address, _TIMEOUT))

    def accept(self) -> None:
        self._use(self._socket.accept()[0])

    def send_rounds(self, arrays: Sequence[Any], rounds: int) -> list[float]:
        views = _bytes_of(arrays)

        def one_round() -> None:
            _move(views, self._socket.sendmsg)
            self._socket.recv(1)

        self._socket.recv(1)
        return time_rounds(one_round, rounds)

    def receive_rounds(self, arrays: Sequence[Any], rounds: int) -> None:
        views = _bytes_of(arrays)
        self._socket.send(b".")
        for _ in range(rounds):
            _move(views, lambda batch: self._socket.recvmsg_into(batch, 0, socket.MSG_WAITALL)[0])
            self._socket.send(b".")

    def _use(self, connection: socket.socket) -> None:
        self._socket.close()
        self._socket = connection
        connection.settimeout(None)  # With a time-out, Python polls before every call.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _bytes_of(arrays: Sequence[Any]) -> list[memoryview]:
    return [array.reshape(-1).view(np.uint8).data for array in arrays]


def _move(views: list[memoryview], call: Callable[[list[memoryview]], int]) -> None:
    views, first = list(views), 0
    while first < len(views):
        moved = call(views[first : first + _MAX_BUFFERS])
        if not moved:
            raise ConnectionError("the other end of the plain socket has closed")
        while first < len(views) and moved >= len(views[first]):
            moved -= len(views[first])
            first += 1
        if moved:
            views[first] = views[first][moved:]
