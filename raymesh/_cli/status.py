"""`raymesh status`."""

import contextlib
import dataclasses
import json
import time

import click

from raymesh._cli.options import address_option
from raymesh._connection import connected
from raymesh._status import Status, plain
from raymesh.errors import RaymeshError

_FORMAT_VERSION = 1
_WATCH_INTERVAL = 2.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


@click.command()
@address_option
@click.option("--name", help="The mesh to show. Default: every mesh on the cluster.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, one line per reading.")
@click.option("--watch", is_flag=True, help="Read again every two seconds, until Ctrl-C.")
def status(address: str | None, name: str | None, as_json: bool, watch: bool) -> None:
    """Show a running mesh: nodes, members, leases, routes, published keys and decisions."""
    with connected(address) as out, contextlib.suppress(KeyboardInterrupt):
        while True:
            meshes = _read(name)
            if as_json:
                listed = [dataclasses.asdict(mesh) for mesh in meshes]
                click.echo(json.dumps({"version": _FORMAT_VERSION, "meshes": listed}), out)
            else:
                text = "\n\n".join(map(str, meshes)) or "No mesh runs on this cluster."
                click.echo(_CLEAR_SCREEN + text if watch and out.isatty() else text, out)
            if not watch:
                return
            time.sleep(_WATCH_INTERVAL)


def _read(name: str | None) -> list[Status]:
    from raymesh._driver.directory import mesh_names, read_status

    meshes = []
    for each in mesh_names() if name is None else [name]:
        try:
            meshes.append(read_status(each))
        except RaymeshError as error:
            if name is not None or each in mesh_names():  # else it has closed meanwhile
                raise click.ClickException(plain(error)) from None
    return meshes
