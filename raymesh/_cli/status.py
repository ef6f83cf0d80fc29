"""`raymesh status`."""

import contextlib
import dataclasses
import json
import time

import click

from raymesh._cli.options import NO_MESH, address_option, name_option, read_meshes
from raymesh._connection import connected

_FORMAT_VERSION = 1
_WATCH_INTERVAL = 2.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


@click.command()
@address_option
@name_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON, one line per reading.")
@click.option("--watch", is_flag=True, help="Read again every two seconds, until Ctrl-C.")
def status(address: str | None, name: str | None, as_json: bool, watch: bool) -> None:
    """Show a running mesh: nodes, members, leases, routes, published keys and decisions."""
    from raymesh._driver.directory import read_status

    with connected(address) as out, contextlib.suppress(KeyboardInterrupt):
        while True:
            meshes = read_meshes(name, read_status)
            if as_json:
                listed = [dataclasses.asdict(mesh) for mesh in meshes]
                click.echo(json.dumps({"version": _FORMAT_VERSION, "meshes": listed}), out)
            else:
                text = "\n\n".join(map(str, meshes)) or NO_MESH
                click.echo(_CLEAR_SCREEN + text if watch and out.isatty() else text, out)
            if not watch:
                return
            time.sleep(_WATCH_INTERVAL)
