"""Listening and dialling. Both ends prove the mesh's secret before anything is unpickled."""

import asyncio
import contextlib
import hmac
import os
import socket
from collections.abc import Awaitable, Callable

from raymesh._fork import keep_from_children
from raymesh._tasks import background
from raymesh.transport._net.stream import Wire

HANDSHAKE_TIMEOUT = 3.0
MAX_UNAUTHENTICATED = 128

_MAGIC = b"raymesh\x01"
_NONCE = _PROOF = 32
_ADMITTED = b"\x01"
_DIAL_ATTEMPTS = 8
_CONNECT_TIMEOUT = 30.0


def listen(address: str, port: int = 0) -> socket.socket:
    return socket.create_server((address, port), family=_family(address), backlog=1024)


def is_listening(address: str, port: int) -> bool:
    """Blocks briefly. A sign of life that doesn't depend on Ray, or on the process's loop."""
    try:
        socket.create_connection((address, port), timeout=0.25).close()
    except OSError:
        return False
    return True


class Listener:
    """Accepts connections on one address and hands on those that prove the secret."""

    def __init__(self, address: str, secret: bytes, admit: Callable[[Wire], Awaitable[None]]):
        self._secret = secret
        self._admit = admit
        self._socket = listen(address)
        self._socket.setblocking(False)
        keep_from_children(self._socket)
        self.port: int = self._socket.getsockname()[1]
        self._unauthenticated: dict[Wire, None] = {}
        self._task = background(self._accept())

    def close(self) -> None:
        self._task.cancel()
        self._task.add_done_callback(lambda _: self._socket.close())

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, _ = await loop.sock_accept(self._socket)
            except OSError:  # Out of descriptors, or the caller has already hung up.
                await asyncio.sleep(0.05)
                continue
            if len(self._unauthenticated) >= MAX_UNAUTHENTICATED:
                oldest = next(iter(self._unauthenticated))
                del self._unauthenticated[oldest]
                oldest._close()
            wire = Wire(connection)
            self._unauthenticated[wire] = None
            background(self._greet(wire))
            await asyncio.sleep(0)  # A flood of callers must not keep the loop to itself.

    async def _greet(self, wire: Wire) -> None:
        try:
            try:
                async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                    await self._challenge(wire)
            finally:
                self._unauthenticated.pop(wire, None)
            await self._admit(wire)
        except OSError:
            wire._close()

    async def _challenge(self, wire: Wire) -> None:
        _tune(wire._socket)
        if await wire._read(len(_MAGIC)) != _MAGIC:
            raise PermissionError("not a raymesh connection")
        nonces = await wire._read(_NONCE) + os.urandom(_NONCE)
        await wire.write([bytes(nonces[_NONCE:]) + _proof(self._secret, b"listener", nonces)])
        if not hmac.compare_digest(
            await wire._read(_PROOF), _proof(self._secret, b"dialler", nonces)
        ):
            raise PermissionError("wrong secret")
        await wire.write([_ADMITTED])


async def dial(address: str, port: int, secret: bytes) -> Wire:
    # The listener hangs up on a slow handshake, which a busy loop at either end can cause.
    for attempt in range(_DIAL_ATTEMPTS - 1):
        with contextlib.suppress(ConnectionResetError, BrokenPipeError):
            return await _dial_once(address, port, secret)
        await asyncio.sleep(0.01 * attempt)
    return await _dial_once(address, port, secret)


async def _dial_once(address: str, port: int, secret: bytes) -> Wire:
    wire = Wire(socket.socket(_family(address)))
    try:
        # The kernel accepts for a busy process, so only a missing host takes this long.
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            await asyncio.get_running_loop().sock_connect(wire._socket, (address, port))
        _tune(wire._socket)
        nonce = os.urandom(_NONCE)
        await wire.write([_MAGIC + nonce])
        reply = await wire._read(_NONCE + _PROOF)
        nonces = bytearray(nonce) + reply[:_NONCE]
        if not hmac.compare_digest(reply[_NONCE:], _proof(secret, b"listener", nonces)):
            raise PermissionError(f"{address}:{port} doesn't know this mesh's secret")
        await wire.write([_proof(secret, b"dialler", nonces)])
        await wire._read(len(_ADMITTED))
    except BaseException:
        wire._close()
        raise
    return wire


def _proof(secret: bytes, role: bytes, nonces: bytearray) -> bytes:
    return hmac.digest(secret, role + nonces, "sha256")


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Notices in a minute a cut between two members that can both still reach the coordinator.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
