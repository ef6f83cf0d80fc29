"""Options that several commands take."""

from collections.abc import Callable
from typing import TypeVar

import click

from raymesh._status import plain
from raymesh.errors import RaymeshError

T = TypeVar("T")

NO_MESH = "No mesh runs on this cluster."

address_option = click.option(
    "--address",
    metavar="HOST:PORT",
    help="The Ray cluster. Default: RAY_ADDRESS, else the one started on this machine.",
)
name_option = click.option("--name", help="The mesh to show. Default: every mesh on the cluster.")


def read_meshes(name: str | None, read: Callable[[str], T]) -> list[T]:
    """Calls `read` with the name of each mesh that `--name` asks for."""
    from raymesh._driver.directory import mesh_names

    readings = []
    for each in mesh_names() if name is None else [name]:
        try:
            readings.append(read(each))
        except RaymeshError as error:
            if name is not None or each in mesh_names():  # else it has closed meanwhile
                raise click.ClickException(plain(error)) from None
    return readings
