"""`raymesh stacks`."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import click

from raymesh._cli.options import NO_MESH, address_option, name_option, read_meshes
from raymesh._connection import connected
from raymesh._group.stacks import Stacks, in_full, in_one_line, name_ranks
from raymesh._status import plain

if TYPE_CHECKING:
    from raymesh._messages import ListedMember

_Reading = tuple["ListedMember", Stacks | str]
"""A member, with its stacks or with why it has given none."""


@click.command()
@address_option
@name_option
def stacks(address: str | None, name: str | None) -> None:
    """Show where each member's code is. Ranks that are in the same place are shown once."""
    from raymesh._driver.directory import read_stacks

    with connected(address) as out:
        meshes = read_meshes(name, lambda each: _mesh_text(each, read_stacks(each)))
        click.echo("\n\n".join(meshes) or NO_MESH, out)


def _mesh_text(name: str, readings: Sequence[_Reading]) -> str:
    if not readings:
        return f"Mesh {plain(name)} has no members."
    groups: dict[str, list[_Reading]] = {}
    for member, found in readings:
        groups.setdefault(member.lease, []).append((member, found))
    paragraphs = [text for group in groups.values() for text in _paragraphs(group)]
    return "\n\n".join([f"Mesh {plain(name)}", *paragraphs])


def _paragraphs(group: Sequence[_Reading]) -> Iterator[str]:
    """The fewest ranks come first, since those are usually what the others wait for."""
    alike: dict[object, list[_Reading]] = {}
    for member, found in group:
        # Each of the silent is shown with its process, and threads' names differ between members.
        place = member.actor if isinstance(found, str) else frozenset(each.frames for each in found)
        alike.setdefault((place, member.rank is None), []).append((member, found))
    for readings in sorted(alike.values(), key=len):
        member, found = readings[0]
        ranks = [each.rank for each, _ in readings if each.rank is not None]
        who = name_ranks(ranks) if ranks else f"{len(readings)} joining"
        if len(readings) == 1:
            who += f" (pid {member.pid} on {plain(member.host)})"
        heading = f"Group {plain(member.group)}, {who}:"
        if isinstance(found, str):
            yield f"{heading} {plain(found)}"
        elif found:
            yield "\n".join([heading, *in_full(found)])
        else:
            yield f"{heading} {in_one_line(found)}"
