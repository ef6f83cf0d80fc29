"""LightGBM's own sockets: ports for them, and a way out when a peer is gone."""

import os
import re
import socket
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from raymesh._client.call import watch_other_ranks
from raymesh.errors import ConfigError, RaymeshError, TransportError
from raymesh.lightgbm._engine.c_api import free_network, init_network

if TYPE_CHECKING:
    from raymesh._member.context import Context

HostPort = tuple[str, int]

_PEER_NAME = 28
"""Linux's `SO_PEERNAME`, which unlike `getpeername` still answers after a reset."""
_SOCKET_FAILURE = re.compile(
    r"Binding port \d+ failed|Socket (send|recv|accept|construction) error"
)


@contextmanager
def native_network(me: "Context", workers: int, minutes: int) -> Iterator[None]:
    """LightGBM's network among the first `workers` ranks, on this thread."""
    if workers == 1:
        yield
        return
    with reserve_ports(me) as addresses:
        if me.rank < workers:
            machines = f"{format_machines(addresses[:workers])},rank={me.rank}"
            # LightGBM dials the higher ranks, and sleeps for 200 ms if one isn't listening yet.
            time.sleep(min(0.005 * (workers - 1 - me.rank), 0.1))
            with _no_stdout():
                init_network(machines, addresses[me.rank][1], minutes, workers)
        yield


@contextmanager
def reserve_ports(me: "Context") -> Iterator[list[HostPort]]:
    """An address for each rank. Inside, a loss or a failed socket is a `TransportError`."""
    with me.rendezvous() as reserved:
        addresses = [(_ipv4(host), port) for host, port in reserved]
        try:
            with _abort_on_failure(me, addresses):
                yield addresses
        except Exception as error:
            if isinstance(error, RaymeshError) or not is_socket_failure(error):
                raise
            raise TransportError(f"LightGBM's network failed on rank {me.rank}: {error}") from error
        finally:
            free_network()


def is_socket_failure(error: Exception) -> bool:
    return bool(_SOCKET_FAILURE.match(str(error)))


def format_machines(addresses: list[HostPort]) -> str:
    return ",".join(f"{host}:{port}" for host, port in addresses)


def _ipv4(host: str) -> str:
    if ":" in host:
        raise ConfigError(
            f"LightGBM's sockets speak only IPv4, but a member's node has the IPv6 address {host}; "
            "start Ray there with an IPv4 --node-ip-address"
        )
    return socket.gethostbyname(host)


@contextmanager
def _abort_on_failure(me: "Context", addresses: list[HostPort]) -> Iterator[None]:
    """LightGBM spins forever on a closed connection, so a loss has to be made an error for it."""
    lock, inside = threading.Lock(), True

    def on_broken(alarm: Any) -> None:
        with suppress(BaseException):
            alarm.result()
        with lock:
            if inside:
                _abort_sockets(addresses, addresses[me.rank])

    alarm = watch_other_ranks()
    alarm.add_done_callback(on_broken)
    try:
        yield
    finally:
        with lock:
            inside = False
        alarm.cancel()


def _abort_sockets(addresses: list[HostPort], own: HostPort) -> None:
    """Swaps LightGBM's sockets for a file, on which its next call fails. It still closes them."""
    with open(os.devnull, "rb") as nothing:
        # Not by the kernel's list of connections, which lacks those that have been reset.
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):
                if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                    continue
                with socket.socket(fileno=os.dup(descriptor)) as connection:
                    if _is_between(connection, addresses, own):
                        os.dup2(nothing.fileno(), descriptor)
                        connection.shutdown(socket.SHUT_RDWR)  # wakes a call that is blocked on it


def _is_between(connection: socket.socket, addresses: list[HostPort], own: HostPort) -> bool:
    if connection.family != socket.AF_INET:
        return False
    peer = connection.getsockopt(socket.SOL_SOCKET, _PEER_NAME, 16)
    remote = socket.inet_ntoa(peer[4:8]), int.from_bytes(peer[2:4])
    return connection.getsockname() == own or remote in addresses


@contextmanager
def _no_stdout() -> Iterator[None]:
    """LightGBM's listener thread prints whatever the verbosity."""
    with open(os.devnull, "wb") as nothing, open(os.dup(1), "wb") as original:
        os.dup2(nothing.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 1)
