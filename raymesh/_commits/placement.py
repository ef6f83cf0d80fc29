"""Which members get copies of a commit's parts. Pure."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TypeVar

M = TypeVar("M", bound=Hashable)

_COPIES = 2


def plan_copies(holders: Sequence[Collection[M]], stayers: Mapping[M, str]) -> list[tuple[int, M]]:
    """The copies that give each part two of `stayers`, on two nodes if they have as many.

    `stayers` has each one's node. On equal nodes, each gets the part of its like on the one before.
    """
    members = sorted(stayers, key=lambda member: stayers[member])
    position = {member: index for index, member in enumerate(members)}
    nodes = Counter(stayers.values())
    places: Sequence[object] = [stayers[each] for each in members] if len(nodes) > 1 else members
    shift = max(nodes.values()) if len(nodes) > 1 else 1
    held = [[position[member] for member in each if member in position] for each in holders]
    counts = Counter(index for each in held for index in each)
    loads = [counts[index] for index in range(len(members))]
    copies = []
    for part, have in enumerate(held):
        while len(taken := {places[index] for index in have}) < min(_COPIES, len(members)):
            best = _least_loaded(loads, places, taken, have[0] + shift if have else 0)
            have.append(best)
            loads[best] += 1
            copies.append((part, members[best]))
    return copies


def dispensable(holders: Sequence[Collection[M]], members: Sequence[M]) -> list[M]:
    """Those of `members` that can go together, and leave each part a holder."""
    left, going = [set(each) for each in holders], []
    for member in members:
        if {member} not in left:
            going.append(member)
            for each in left:
                each.discard(member)
    return going


def _least_loaded(
    loads: list[int], places: Sequence[object], taken: set[object], start: int
) -> int:
    lowest, found = min(loads), []
    for step in range(len(loads)):
        index = (start + step) % len(loads)
        if places[index] not in taken:
            if loads[index] == lowest:
                return index
            found.append(index)
    return min(found, key=loads.__getitem__)
