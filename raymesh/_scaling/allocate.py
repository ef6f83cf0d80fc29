"""Shares a cluster among leases: every minimum first, then extras by priority and age."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy

from raymesh._scaling.nodes import NodeResources, ResourceTable
from raymesh._scaling.scale import Scale, max_size, size_step


@dataclass(frozen=True)
class Claim:
    name: str
    scale: Scale
    held: Sequence[Sequence[str]] = ()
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
    reason: str = "nothing more is free"


@dataclass(eq=False)
class _Extra:
    claim: int
    block: int
    rows: list[int]
    demand: Any


def allocate(nodes: Sequence[NodeResources], claims: Sequence[Claim]) -> list[Grant]:
    """One grant for each claim. `claims` come oldest first."""
    return _Allocation(nodes, claims).run()


class _Allocation:
    def __init__(self, nodes: Sequence[NodeResources], claims: Sequence[Claim]) -> None:
        self.claims = claims
        self.table = ResourceTable(nodes, [claim.scale for claim in claims])
        self.free = self.table.free
        self.takeable = numpy.zeros_like(self.free)
        self.grants = [Grant(sum(map(len, claim.held))) for claim in claims]
        self.order = sorted(range(len(claims)), key=lambda index: -claims[index].scale.priority)
        self.occupied: list[list[int]] = [[] for _ in claims]
        self.extras: dict[_Extra, None] = {}
        """Blocks above their lease's minimum, the last to be taken first."""
        for index in self.order:
            demand = self.table.demand(claims[index].scale)
            for block, node_ids in enumerate(claims[index].held):
                rows = [self.table.row[node_id] for node_id in node_ids]
                if len(self.occupied[index]) >= claims[index].scale.min:
                    self.extras[_Extra(index, block, rows, demand)] = None
                self.occupied[index] += rows
            spare = self.occupied[index][len(self._guaranteed(index)) :]
            numpy.subtract.at(self.free, self.occupied[index], demand)
            numpy.add.at(self.takeable, spare, demand)

    def run(self) -> list[Grant]:
        for index in self.order:
            missing = self.claims[index].scale.min - self.grants[index].size
            if missing > 0 and self.claims[index].growing:
                self._serve(index, missing, all_or_nothing=True)
        protected = list(self.extras)[::-1]
        for index in self.order:
            scale, grant = self.claims[index].scale, self.grants[index]
            while protected and self.claims[protected[-1].claim].scale.priority >= scale.priority:
                self._withhold(protected.pop())
            if self.claims[index].growing and scale.min <= grant.size < max_size(scale):
                self._serve(index, max_size(scale) - grant.size, all_or_nothing=False)
            if grant.revoked:
                grant.reason = f"{', '.join(sorted(set(grant.revoked.values())))} comes first"
            elif grant.size >= max_size(scale):
                grant.reason = "its maximum fits"
            elif grant.size < scale.min:
                grant.reason = f"its minimum of {scale.min} doesn't fit"
        return self.grants

    def _guaranteed(self, index: int) -> list[str]:
        kept: list[str] = []
        for block in self.claims[index].held:
            if len(kept) < self.claims[index].scale.min:
                kept += block
        return kept

    def _serve(self, index: int, wanted: int, *, all_or_nothing: bool) -> None:
        scale = self.claims[index].scale
        now, at_best = self._room(index, self.free), self._room(index, self.free + self.takeable)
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
        if all_or_nothing and at_best.sum() < wanted:
            return
        wanted = min(wanted, int(at_best.sum()))
        demand = self.table.demand(scale)
        rows = numpy.flatnonzero(now)[:wanted]
        taken = numpy.repeat(rows, now[rows])[:wanted].tolist()
        numpy.subtract.at(self.free, taken, demand)
        if len(taken) < wanted:
            taken += self._take_from_others(index, wanted - len(taken), at_best - now, demand)
        self.occupied[index] += taken
        self.grants[index].size += len(taken)
        self.grants[index].owed += len(taken)

    def _room(self, index: int, free: Any) -> Any:
        room = self.table.room(self.claims[index].scale, free)
        if self.claims[index].scale.placement == "strict_spread":
            room[self.occupied[index]] = 0
        return room

    def _take_from_others(self, index: int, wanted: int, gain: Any, demand: Any) -> list[int]:
        taken: list[int] = []
        victims: dict[_Extra, None] = {}
        for row, needed in self._useful_victims(gain, demand, victims):
            for extra in needed:
                victims[extra] = None
                self._revoke(extra, self.claims[index].name)
            while (
                len(taken) < wanted and gain[row] and (self.free[row] >= demand)[demand > 0].all()
            ):
                self.free[row] -= demand
                gain[row] -= 1
                taken.append(row)
            if len(taken) == wanted:
                break
        for extra in victims:
            del self.extras[extra]
        return taken

    def _useful_victims(
        self, gain: Any, demand: Any, gone: dict[_Extra, None]
    ) -> Iterator[tuple[int, list[_Extra]]]:
        """Sets of blocks that together make room for a member on one node, weakest first."""
        gathered: defaultdict[int, list[_Extra]] = defaultdict(list)
        for extra in reversed(self.extras):
            for row in dict.fromkeys(extra.rows):
                if not gain[row]:
                    continue
                others = gathered[row] = [each for each in gathered[row] if each not in gone]
                free = self.free[row] + sum(each.demand * each.rows.count(row) for each in others)
                if extra not in gone and extra.demand[free < demand].any():
                    others.append(extra)
                    free = free + extra.demand * extra.rows.count(row)
                if (free >= demand)[demand > 0].all():
                    yield row, gathered.pop(row)

    def _revoke(self, extra: _Extra, taker: str) -> None:
        numpy.subtract.at(self.takeable, extra.rows, extra.demand)
        numpy.add.at(self.free, extra.rows, extra.demand)
        self.grants[extra.claim].size -= len(extra.rows)
        self.grants[extra.claim].revoked[extra.block] = taker

    def _withhold(self, extra: _Extra) -> None:
        if extra in self.extras:
            del self.extras[extra]
            for row in extra.rows:
                self.takeable[row] -= extra.demand
