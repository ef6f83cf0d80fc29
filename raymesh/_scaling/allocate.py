"""Shares a cluster among leases: every minimum first, then extras by priority and age."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy

from raymesh._scaling.nodes import NodeResources, ResourceTable
from raymesh._scaling.scale import Scale, max_size, shape_of, size_step


@dataclass(frozen=True)
class Claim:
    name: str
    scale: Scale
    held: Sequence[Collection[str]] = ()
    """The blocks that it has reserved, oldest first, each as the node of every member. A block is
    given up whole."""
    growing: bool = True


@dataclass
class Grant:
    size: int
    """How many members the lease should end up with."""
    owed: int = 0
    """How many of them it has yet to reserve."""
    revoked: dict[int, str] = field(default_factory=dict)
    """The blocks that it must give up, each with the lease that takes it."""


class _Extra(NamedTuple):
    """A block above its lease's minimum."""

    claim: int
    block: int
    rows: list[int]
    demand: Any


def allocate(nodes: Sequence[NodeResources], claims: Sequence[Claim]) -> list[Grant]:
    """One grant for each claim. `claims` come oldest first."""
    return _Allocation(nodes, claims).run()


def misplaced(
    nodes: Sequence[NodeResources],
    claims: Sequence[Claim],
    sizes: Sequence[int],
    placed: Sequence[Sequence[Collection[str]]],
) -> set[int]:
    """The claims whose newly `placed` blocks may lie where one that comes first needs the room.

    `sizes` were granted before Ray chose the nodes.
    """
    with_placed = [replace(c, held=[*c.held, *new]) for c, new in zip(claims, placed, strict=True)]
    grants = allocate(nodes, with_placed)

    def turn(index: int, size: int) -> tuple[bool, int, int]:
        scale = claims[index].scale
        return size >= scale.min, -scale.priority, index

    harmed = [turn(i, grant.size) for i, grant in enumerate(grants) if grant.size < sizes[i]]
    first = min(harmed, default=None)
    return {
        index
        for index, claim in enumerate(claims)
        if placed[index]
        and (
            (first is not None and turn(index, sum(map(len, claim.held))) > first)
            or max(grants[index].revoked, default=-1) >= len(claim.held)
        )
    }


class _Allocation:
    def __init__(self, nodes: Sequence[NodeResources], claims: Sequence[Claim]) -> None:
        self.claims = claims
        self.table = ResourceTable(nodes, [claim.scale for claim in claims])
        self.demands = [self.table.demand(claim.scale) for claim in claims]
        self.order = sorted(range(len(claims)), key=lambda index: -claims[index].scale.priority)
        row = self.table.row
        self.occupied = [[row[node] for block in each.held for node in block] for each in claims]
        self.grants = [Grant(len(rows)) for rows in self.occupied]
        self.free = self.table.free - self._sum(self.occupied)
        self.first_extra, spare = [], []
        for claim, rows in zip(claims, self.occupied, strict=True):
            block = guaranteed = 0
            while block < len(claim.held) and guaranteed < claim.scale.min:
                block, guaranteed = block + 1, guaranteed + len(claim.held[block])
            self.first_extra.append(block)
            spare.append(rows[guaranteed:])
        self.spare = spare
        self.takeable = self._sum(spare)
        self.exposed = [index for index in reversed(self.order) if spare[index]]
        """The claims whose extras may be taken, the weakest first."""
        # By shape, so that many claims of one shape don't each search all nodes.
        self.open_rows: dict[Hashable, Any] = {}
        self.most: dict[Hashable, int] = {}

    def run(self) -> list[Grant]:
        for index in self.order:
            missing = self.claims[index].scale.min - self.grants[index].size
            if missing > 0 and self.claims[index].growing:
                self._serve(index, missing, at_least=missing)
        for index in self.order:
            scale, grant = self.claims[index].scale, self.grants[index]
            if self.claims[index].growing and scale.min <= grant.size < max_size(scale):
                self._protect(scale.priority)
                self._serve(index, max_size(scale) - grant.size, at_least=1)
        return self.grants

    def _sum(self, rows: list[list[int]]) -> Any:
        """What the claims' members in these rows hold, by node."""
        total = numpy.zeros_like(self.table.free)
        if flat := [row for each in rows for row in each]:
            numpy.add.at(total, flat, numpy.repeat(self.demands, list(map(len, rows)), axis=0))
        return total

    def _protect(self, priority: int) -> None:
        while self.exposed and self.claims[self.exposed[-1]].scale.priority >= priority:
            index = self.exposed.pop()
            rows = self.spare[index]
            if self.grants[index].revoked:
                rows = [row for extra in self._extras(index) for row in extra.rows]
            numpy.subtract.at(self.takeable, rows, self.demands[index])

    def _serve(self, index: int, wanted: int, at_least: int) -> None:
        scale = self.claims[index].scale
        shape = shape_of(scale) if not scale.tpu and scale.placement != "strict_spread" else index
        if self.most.get(shape, at_least) < at_least:
            return
        if taken := self._first_fit(scale, shape, wanted):
            numpy.subtract.at(self.free, taken, self.demands[index])
        else:
            taken = self._search(index, shape, wanted, at_least)
        self.occupied[index] += taken
        self.grants[index].size += len(taken)
        self.grants[index].owed += len(taken)

    def _first_fit(self, scale: Scale, shape: Hashable, wanted: int) -> list[int]:
        """All that is wanted, from the next few nodes that had room, or else nothing."""
        if (rows := self.open_rows.get(shape)) is None or wanted > len(rows):
            return []
        room = self.table.room(scale, self.free[rows[: 2 * wanted]], any_node=True)
        if room.sum() < wanted:
            return []
        self.open_rows[shape] = rows[numpy.flatnonzero(room)[0] :]
        return _fill(rows, room, wanted)

    def _search(self, index: int, shape: Hashable, wanted: int, at_least: int) -> list[int]:
        scale, demand = self.claims[index].scale, self.demands[index]
        now = self._room(index, self.free)
        at_best = self._room(index, self.free + self.takeable) if self.exposed else now
        if scale.tpu is not None:
            whole = [
                rows
                for rows in self.table.slices(scale.tpu)
                if at_best[rows].sum() >= size_step(scale)
            ]
            whole.sort(key=lambda rows: now[rows].sum() < size_step(scale))
            allowed = numpy.zeros(len(now), bool)
            allowed[[row for rows in whole[: wanted // size_step(scale)] for row in rows]] = True
            now, at_best = now * allowed, at_best * allowed
        most = int(at_best.sum())
        if shape != index:
            self.most[shape], self.open_rows[shape] = most, numpy.flatnonzero(now)
        if most < at_least:
            return []
        wanted = min(wanted, most)
        taken = _fill(numpy.arange(len(now)), now, wanted)
        numpy.subtract.at(self.free, taken, demand)
        if len(taken) < wanted:
            taken += self._take_from_others(index, wanted - len(taken), at_best - now, demand)
        return taken

    def _room(self, index: int, free: Any) -> Any:
        room = self.table.room(self.claims[index].scale, free)
        if self.claims[index].scale.placement == "strict_spread":
            room[self.occupied[index]] = 0
        return room

    def _take_from_others(self, index: int, wanted: int, gain: Any, demand: Any) -> list[int]:
        taken: list[int] = []
        for row, needed in self._useful_victims(gain, demand):
            for extra in needed:
                self._revoke(extra, self.claims[index].name)
            # A block of several frees other nodes too.
            for freed in dict.fromkeys([row, *(each for extra in needed for each in extra.rows)]):
                while len(taken) < wanted and gain[freed] and _fits(self.free[freed], demand):
                    self.free[freed] -= demand
                    gain[freed] -= 1
                    taken.append(freed)
            if len(taken) == wanted:
                break
        return taken

    def _useful_victims(self, gain: Any, demand: Any) -> Iterator[tuple[int, list[_Extra]]]:
        """Sets of blocks that together make room for a member on one node, weakest first."""
        gathered: defaultdict[int, list[_Extra]] = defaultdict(list)
        for extra in (each for index in self.exposed for each in self._extras(index)):
            for row in dict.fromkeys(extra.rows):
                if not gain[row] or self._is_revoked(extra):
                    continue
                others = gathered[row] = [e for e in gathered[row] if not self._is_revoked(e)]
                free = self.free[row] + sum(each.demand * each.rows.count(row) for each in others)
                if extra.demand[free < demand].any():
                    others.append(extra)
                    free = free + extra.demand * extra.rows.count(row)
                if _fits(free, demand):
                    yield row, gathered.pop(row)

    def _extras(self, index: int) -> Iterator[_Extra]:
        """Those that it still has, the newest first."""
        held, revoked = self.claims[index].held, self.grants[index].revoked
        for block in reversed(range(self.first_extra[index], len(held))):
            if block not in revoked:
                rows = [self.table.row[node] for node in held[block]]
                yield _Extra(index, block, rows, self.demands[index])

    def _is_revoked(self, extra: _Extra) -> bool:
        return extra.block in self.grants[extra.claim].revoked

    def _revoke(self, extra: _Extra, taker: str) -> None:
        numpy.subtract.at(self.takeable, extra.rows, extra.demand)
        numpy.add.at(self.free, extra.rows, extra.demand)
        self.grants[extra.claim].size -= len(extra.rows)
        self.grants[extra.claim].revoked[extra.block] = taker


def _fill(rows: Any, room: Any, wanted: int) -> list[int]:
    """The row of each member, with the first rows filled first."""
    first = numpy.flatnonzero(room)[:wanted]
    taken: list[int] = numpy.repeat(rows[first], room[first].clip(max=wanted))[:wanted].tolist()
    return taken


def _fits(free: Any, demand: Any) -> bool:
    return bool((free >= demand)[demand > 0].all())
