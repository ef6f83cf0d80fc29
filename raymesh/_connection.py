"""Joining a running Ray cluster from a command that must never start one."""

import contextlib
import functools
import logging
import os
import socket
import ssl
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

import click

from raymesh._libc import require_linux
from raymesh._status import plain
from raymesh.errors import ConfigError


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[TextIO]:
    """Gives the stream for results. Ray's news of the cluster, which it prints, goes to stderr."""
    results = sys.stdout
    with contextlib.redirect_stdout(sys.stderr), joined(address):
        yield results


@contextlib.contextmanager
def joined(address: str | None) -> Iterator[None]:
    require_linux()
    import ray

    if ray.is_initialized():
        yield
        return
    address = address or os.environ.get("RAY_ADDRESS") or "auto"
    try:
        _check_reachable(_newest_cluster() if address == "auto" else address)
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except ConnectionError as error:
        raise click.ClickException(
            f"no Ray cluster answers at {address!r}; name one with --address ({error})"
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


def _newest_cluster() -> str:
    from ray._private.services import canonicalize_bootstrap_address

    return str(canonicalize_bootstrap_address("auto"))


def _check_reachable(address: str) -> None:
    """Fails within seconds where `ray.init` would retry for minutes."""
    if set("@?") & set(address):  # It isn't quoted, since it may hold a password or a token.
        raise click.ClickException(
            "give the address of Ray's head as HOST:PORT, without a user, a password or a query"
        )
    host, _, port = address.rpartition(":")
    if "/" in host or not host or not port.isdecimal() or int(port) > 65535:
        raise click.ClickException(f"give the address of Ray's head as HOST:PORT, not {address!r}")
    dial = functools.partial(socket.create_connection, (host.strip("[]"), int(port)), timeout=5)
    try:
        _check_tls(dial)
    except ConfigError as error:
        raise click.ClickException(f"can't join the cluster at {plain(address)}: {error}") from None
    except OSError as error:
        raise click.ClickException(f"no Ray cluster answers at {plain(address)}: {error}") from None


def _check_tls(dial: Callable[[], socket.socket]) -> None:
    from raymesh.transport._net import tls

    with dial() as connection:
        is_offered = tls.is_offered(connection)
    if is_offered and not tls.is_on_in_ray():
        raise ConfigError(
            f"it uses TLS. Set RAY_USE_TLS=1 and {', '.join(tls.FILES)}, as on its nodes"
        )
    if not is_offered and tls.is_on_in_ray():
        raise ConfigError("RAY_USE_TLS is set here, but the cluster doesn't answer with TLS")
    if is_offered:
        try:
            with dial() as connection:
                tls.context(is_listener=False).wrap_socket(connection).close()
        except ssl.SSLError as error:
            raise ConfigError(str(tls.broken(error))) from None
