"""TLS with Ray's certificates, on a socket that behaves as a plain non-blocking one does."""

import contextlib
import functools
import os
import socket
import ssl
from collections.abc import Iterable
from typing import Any

from raymesh.errors import ConfigError

FILES = ("RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_CA_CERT")
_PAYLOAD = 16 * 1024
_LARGEST_WRITE = 1024 * 1024
_INVALID_PURPOSE = 26
_WOULD_BLOCK = ssl.SSLWantReadError, ssl.SSLWantWriteError


class CertificateRefused(PermissionError):
    """By either end. That is no matter of chance, so nobody dials again."""


def is_on_in_ray() -> bool:
    return os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true")


def context(*, is_listener: bool) -> ssl.SSLContext:
    """Files that have been renewed count from the next connection on."""
    if missing := [name for name in FILES if not os.environ.get(name)]:
        raise ConfigError(
            f"this mesh uses TLS, as its Ray cluster does. Set {', '.join(missing)} in this "
            "process, as for a node of that cluster."
        )
    paths = tuple([os.environ[name] for name in FILES])
    try:
        return _load(is_listener, paths, tuple([os.stat(path).st_mtime_ns for path in paths]))
    except OSError as error:
        named = ", ".join(f"{name}={path}" for name, path in zip(FILES, paths, strict=True))
        hint = ". They must be PEM, and the key must have no passphrase" * ("PEM" in str(error))
        raise ConfigError(f"Ray's files for TLS can't be used ({named}): {error}{hint}") from None


def check_own_certificate() -> None:
    """Each process both dials and listens, so it shakes hands with itself."""
    to_listener, to_caller = ssl.MemoryBIO(), ssl.MemoryBIO()
    caller = context(is_listener=False).wrap_bio(to_caller, to_listener)
    listener = context(is_listener=True).wrap_bio(to_listener, to_caller, server_side=True)
    try:
        for end in (caller, listener) * 2:
            with contextlib.suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLCertVerificationError as error:  # Peers judge all else, by their own authority.
        if error.verify_code == _INVALID_PURPOSE:
            raise ConfigError(
                "the certificate in RAY_TLS_SERVER_CERT must allow both serverAuth and clientAuth, "
                "since every process of a mesh dials others and is dialled by them"
            ) from None


def is_offered(connection: socket.socket) -> bool:
    """Whether the other end speaks TLS, with whatever certificate. It uses the connection up."""
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    try:
        trusting.wrap_socket(connection).close()
    except OSError as error:
        return "ALERT" in str(error)  # It may have missed a certificate.
    return True


@functools.lru_cache(2)
def _load(is_listener: bool, paths: tuple[str, ...], _times: tuple[int, ...]) -> ssl.SSLContext:
    """Both ends must show a certificate of Ray's authority.

    Its names don't matter, since a guest's host needn't be among them. The secret tells the mesh.
    """
    certificate, key, authority = paths
    loaded = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_listener else ssl.PROTOCOL_TLS_CLIENT)
    loaded.minimum_version = ssl.TLSVersion.TLSv1_3
    loaded.check_hostname = False
    loaded.verify_mode = ssl.CERT_REQUIRED
    loaded.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    loaded.load_cert_chain(certificate, key, password="")  # Or OpenSSL would prompt for one.
    loaded.load_verify_locations(authority)
    loaded.sslsocket_class = TlsSocket
    if is_listener:
        loaded.num_tickets = 0
    return loaded


class TlsSocket(ssl.SSLSocket):
    """It takes lists of buffers, and raises `BlockingIOError` and `ConnectionError`."""

    _unfinished = 0
    """The length of a write that the kernel had no room for. OpenSSL wants the same bytes again."""

    def send(self, data: Any, flags: int = 0) -> int:
        """As much as the kernel takes."""
        sent = self.sendmsg([data])
        with contextlib.suppress(BlockingIOError):
            while sent < len(data):
                sent += self.sendmsg([memoryview(data)[sent:]])
        return sent

    def sendmsg(self, buffers: Iterable[Any], *_options: Any) -> int:  # type: ignore[override]
        """Small buffers share a record."""
        first, *others = buffers
        wanted = self._unfinished or (_PAYLOAD if len(first) < _PAYLOAD else _LARGEST_WRITE)
        if len(first) >= (self._unfinished or _PAYLOAD) or not others:
            data = memoryview(first)[:wanted]
        else:
            data = memoryview(_joined([first, *others], wanted))
        try:
            count = super().send(data)
        except _WOULD_BLOCK:
            self._unfinished = len(data)
            raise BlockingIOError from None
        except ssl.SSLError as error:
            raise broken(error) from None
        self._unfinished = 0
        return count

    def recv(self, buflen: int = 1024, flags: int = 0) -> bytes:
        try:
            return super().recv(buflen)
        except _WOULD_BLOCK:
            raise BlockingIOError from None
        except ssl.SSLError as error:
            raise broken(error) from None

    def recvmsg_into(self, buffers: Iterable[Any], *_options: Any) -> tuple[int]:  # type: ignore[override]
        total, read = 0, self.read
        try:
            for buffer in buffers:
                filled, size = 0, len(buffer)
                while filled < size:
                    count: Any = read(size - filled, buffer[filled:])
                    total += count
                    filled += count
                    if not count or total >= _LARGEST_WRITE:  # A caller's guard is held meanwhile.
                        return (total,)
        except _WOULD_BLOCK:
            if not total:
                raise BlockingIOError from None
        except (ssl.SSLError, ValueError) as error:  # The second if it has been closed.
            raise broken(error) from None
        return (total,)


def wrap(connection: socket.socket, *, is_listener: bool) -> ssl.SSLSocket:
    return context(is_listener=is_listener).wrap_socket(
        connection, server_side=is_listener, do_handshake_on_connect=False
    )


def broken(error: Exception) -> OSError:
    reason = getattr(error, "reason", None) or ""
    if isinstance(error, ssl.SSLCertVerificationError) or "ALERT" in reason:
        return CertificateRefused(f"the two ends don't accept each other's certificates: {error}")
    return ConnectionResetError(f"the TLS connection has broken: {error}")


def _joined(buffers: list[Any], limit: int) -> bytearray:
    data = bytearray()
    for buffer in buffers:
        data += memoryview(buffer)[: limit - len(data)]
        if len(data) == limit:
            break
    return data
