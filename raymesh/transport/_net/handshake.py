"""Listening and dialling. Both ends prove the mesh's secret before anything is unpickled."""

import asyncio
import contextlib
import hmac
import os
import socket
from collections.abc import Awaitable, Callable

from raymesh._fork import keep_from_children
from raymesh._tasks import TaskOwner
from raymesh.transport._net.stream import Stream
from raymesh.transport._net.tcp_state import SILENCE_SECONDS, limit_retransmission, tune

HANDSHAKE_TIMEOUT = 3.0
MAX_UNAUTHENTICATED = 128

_MAGIC = b"raymesh\x01"
_NONCE = _PROOF = 32
_ADMITTED = b"\x01"
_DIAL_ATTEMPTS = 8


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

    def __init__(
        self,
        address: str,
        secret: bytes,
        admit: Callable[[Stream], Awaitable[None]],
        tasks: TaskOwner,
    ) -> None:
        self._secret = secret
        self._admit = admit
        self._tasks = tasks
        self._socket = listen(address)
        self._socket.setblocking(False)
        keep_from_children(self._socket)
        self.port: int = self._socket.getsockname()[1]
        self._unauthenticated: dict[Stream, None] = {}
        self._watch()

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._tasks.loop.remove_reader(self._socket.fileno())
            self._socket.close()
        for stream in self._unauthenticated:
            stream.close()

    def _watch(self) -> None:
        if self._socket.fileno() >= 0:
            self._tasks.loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        """One in each turn, so that a flood of callers can't keep the loop to itself."""
        try:
            connection, _ = self._socket.accept()
        except BlockingIOError:
            return
        except OSError:  # Out of descriptors, or the caller has already hung up.
            self._tasks.loop.remove_reader(self._socket.fileno())
            self._tasks.loop.call_later(0.05, self._watch)
            return
        if len(self._unauthenticated) >= MAX_UNAUTHENTICATED:
            oldest = next(iter(self._unauthenticated))
            del self._unauthenticated[oldest]
            oldest.close()
        stream = Stream(connection)
        self._unauthenticated[stream] = None
        self._tasks.start(self._authenticate(stream))

    async def _authenticate(self, stream: Stream) -> None:
        try:
            try:
                async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                    await self._challenge(stream)
            finally:
                self._unauthenticated.pop(stream, None)
            await self._admit(stream)
        except OSError:
            stream.close()
        except BaseException:
            stream.close()
            raise

    async def _challenge(self, stream: Stream) -> None:
        tune(stream.connection)
        if await stream.read(len(_MAGIC)) != _MAGIC:
            raise PermissionError("not a raymesh connection")
        nonces = await stream.read(_NONCE) + os.urandom(_NONCE)
        await stream.write([bytes(nonces[_NONCE:]) + _proof(self._secret, b"listener", nonces)])
        if not hmac.compare_digest(
            await stream.read(_PROOF), _proof(self._secret, b"dialler", nonces)
        ):
            raise PermissionError("wrong secret")
        await stream.write([_ADMITTED])


async def dial(address: str, port: int, secret: bytes) -> Stream:
    # The listener hangs up on a slow handshake, which a busy loop at either end can cause.
    for attempt in range(_DIAL_ATTEMPTS - 1):
        with contextlib.suppress(ConnectionResetError, BrokenPipeError):
            return await _dial_once(address, port, secret)
        await asyncio.sleep(0.01 * attempt)
    return await _dial_once(address, port, secret)


async def _dial_once(address: str, port: int, secret: bytes) -> Stream:
    stream = Stream(socket.socket(_family(address)))
    try:
        # The kernel accepts for a busy process, so only a missing host takes this long.
        async with asyncio.timeout(SILENCE_SECONDS):
            await asyncio.get_running_loop().sock_connect(stream.connection, (address, port))
        tune(stream.connection)
        limit_retransmission(stream.connection, SILENCE_SECONDS)
        nonce = os.urandom(_NONCE)
        await stream.write([_MAGIC + nonce])
        reply = await stream.read(_NONCE + _PROOF)
        nonces = bytearray(nonce) + reply[:_NONCE]
        if not hmac.compare_digest(reply[_NONCE:], _proof(secret, b"listener", nonces)):
            raise PermissionError(f"{address}:{port} doesn't know this mesh's secret")
        await stream.write([_proof(secret, b"dialler", nonces)])
        await stream.read(len(_ADMITTED))
        limit_retransmission(stream.connection, 0)
    except BaseException:
        stream.close()
        raise
    return stream


def _proof(secret: bytes, role: bytes, nonces: bytearray) -> bytes:
    return hmac.digest(secret, role + nonces, "sha256")


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
