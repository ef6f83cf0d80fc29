"""Joining a running Ray cluster from a command that must never start one."""

import contextlib
import logging
import os
import socket
import sys
from collections.abc import Iterator
from typing import TextIO

import click

from raymesh._libc import require_linux
from raymesh._status import plain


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
    if address != "auto":
        _check_reachable(address)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except ConnectionError as error:
        raise click.ClickException(
            f"no Ray cluster answers at {address!r}; name one with --address ({error})"
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Fails within seconds where `ray.init` would retry for minutes."""
    if set("@?") & set(address):  # It isn't quoted, since it may hold a password or a token.
        raise click.ClickException(
            "give the address of Ray's head as HOST:PORT, without a user, a password or a query"
        )
    host, _, port = address.rpartition(":")
    if "/" in host or not host or not port.isdecimal() or int(port) > 65535:
        raise click.ClickException(f"give the address of Ray's head as HOST:PORT, not {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except OSError as error:
        raise click.ClickException(f"no Ray cluster answers at {plain(address)}: {error}") from None
