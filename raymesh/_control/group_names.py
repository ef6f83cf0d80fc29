"""The names of a mesh's placement groups, by which they are found again after a death."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup

_PREFIX = "raymesh:"


class GroupName(NamedTuple):
    mesh: str
    coordinator: str
    """Its id, which stays through its lives. A later mesh of that name has another."""
    driver: str
    block: str

    def __str__(self) -> str:
        return _PREFIX + ":".join(self)


def groups_of(mesh: str) -> Iterator[tuple[GroupName, Any, dict[str, Any]]]:
    """Blocks. Each of them that Ray still has, with its handle and its row of Ray's table."""
    for key, row in ray.util.placement_group_table().items():
        parts = row["name"].removeprefix(_PREFIX).rsplit(":", 3)
        is_ours = row["name"].startswith(_PREFIX) and len(parts) == 4 and parts[0] == mesh
        if is_ours and row["state"] != "REMOVED":
            yield GroupName(*parts), PlacementGroup(ray.PlacementGroupID.from_hex(key)), row


def remove_groups(mesh: str, driver: str | None = None) -> None:
    """Blocks. For when no coordinator is left to do it."""
    for name, group, _ in groups_of(mesh):
        if driver in (None, name.driver):
            ray.util.remove_placement_group(group)
