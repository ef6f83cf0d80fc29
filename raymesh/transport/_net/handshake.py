"""Listening and dialling. Both ends prove the mesh's secret before anything is unpickled.

Under TLS, that happens inside of it.
"""

import asyncio
import contextlib
import hmac
import os
import socket
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import anyio

from raymesh._fork import keep_from_children
from raymesh._tasks import TaskOwner
from raymesh.transport._net import tls
from raymesh.transport._net.frames import frame
from raymesh.transport._net.stream import Stream
from raymesh.transport._net.tcp_state import SILENCE_SECONDS, limit_retransmission, tune

HANDSHAKE_TIMEOUT = 3.0
MAX_UNAUTHENTICATED = 128

_MAGIC = b"raymesh\x02"
_NONCE = _PROOF = 32
_LONGEST_GREETING = 64 * 1024
_DIAL_ATTEMPTS = 8


class Credentials(NamedTuple):
    secret: bytes
    uses_tls: bool


def listen(address: str, port: int = 0) -> socket.socket:
    return socket.create_server((address, port), family=_family(address), backlog=1024)


def is_listening(address: str, port: int) -> bool:
    """Blocks briefly. A sign of life that doesn't depend on Ray, or on the process's loop."""
    try:
        socket.create_connection((address, port), timeout=0.25).close()
    except OSError:
        return False
    return True


async def is_refused(address: str, port: int) -> bool:
    """Whether the host says that nobody listens there. A silent host doesn't."""
    with contextlib.suppress(OSError), anyio.move_on_after(HANDSHAKE_TIMEOUT):
        try:
            _, writer = await asyncio.open_connection(address, port)
            writer.close()
        except ConnectionRefusedError:
            return True
    return False


class Listener:
    """Accepts connections on one address and hands on those that prove the secret."""

    def __init__(
        self,
        address: str,
        port: int,
        credentials: Credentials,
        admit: Callable[[Stream, bytes], Awaitable[None]],
        tasks: TaskOwner,
    ) -> None:
        """`admit` gets each with the body of its first frame, the greeting."""
        self._secret, self._uses_tls = credentials
        if self._uses_tls:
            tls.check_own_certificate()
        self._admit = admit
        self._tasks = tasks
        self._socket = listen(address, port)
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
                    greeting = await stream.recv(bytes, _LONGEST_GREETING)
            finally:
                self._unauthenticated.pop(stream, None)
            await self._admit(stream, greeting)
        except OSError:
            stream.close()
        except BaseException:
            stream.close()
            raise

    async def _challenge(self, stream: Stream) -> None:
        tune(stream.connection)
        if self._uses_tls:
            await stream.encrypt(is_listener=True)
        if await stream.read(len(_MAGIC)) != _MAGIC:
            raise PermissionError("not a raymesh connection")
        nonces = await stream.read(_NONCE) + os.urandom(_NONCE)
        await stream.write([bytes(nonces[_NONCE:]) + _proof(self._secret, b"listener", nonces)])
        if not hmac.compare_digest(
            await stream.read(_PROOF), _proof(self._secret, b"dialler", nonces)
        ):
            raise PermissionError("wrong secret")


async def dial(
    address: str, port: int, credentials: Credentials, greeting: Any, loads: Callable[[Any], Any]
) -> tuple[Stream, Any]:
    """Gives the connection, and the answer to the greeting."""
    # The listener hangs up on a slow handshake, which a busy loop at either end can cause.
    for attempt in range(_DIAL_ATTEMPTS - 1):
        with contextlib.suppress(ConnectionResetError, BrokenPipeError):
            return await _dial_once(address, port, credentials, greeting, loads)
        await asyncio.sleep(0.01 * attempt)
    return await _dial_once(address, port, credentials, greeting, loads)


async def _dial_once(
    address: str, port: int, credentials: Credentials, greeting: Any, loads: Callable[[Any], Any]
) -> tuple[Stream, Any]:
    secret, uses_tls = credentials
    stream = Stream(socket.socket(_family(address)))
    try:
        # The kernel accepts for a busy process, so only a missing host takes this long.
        async with asyncio.timeout(SILENCE_SECONDS):
            await asyncio.get_running_loop().sock_connect(stream.connection, (address, port))
        tune(stream.connection)
        limit_retransmission(stream.connection, SILENCE_SECONDS)
        if uses_tls:
            await stream.encrypt(is_listener=False)
        nonce = os.urandom(_NONCE)
        await stream.write([_MAGIC + nonce])
        reply = await stream.read(_NONCE + _PROOF)
        nonces = bytearray(nonce) + reply[:_NONCE]
        if not hmac.compare_digest(reply[_NONCE:], _proof(secret, b"listener", nonces)):
            raise PermissionError(f"{address}:{port} doesn't know this mesh's secret")
        await stream.write([_proof(secret, b"dialler", nonces), frame(greeting)])
        answer = await stream.recv(loads)
        limit_retransmission(stream.connection, 0)
    except BaseException:
        stream.close()
        raise
    return stream, answer


def _proof(secret: bytes, role: bytes, nonces: bytearray) -> bytes:
    return hmac.digest(secret, role + nonces, "sha256")


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
