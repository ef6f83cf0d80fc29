"""Rank 0's side of collectives: it waits for every rank, and gives all the same verdict."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from raymesh.errors import ConfigError, RaymeshError
from raymesh.transport._messaging.protocol import (
    Abandon,
    Arrive,
    Carried,
    CollectiveId,
    Finished,
    Verdict,
)

Reply = Callable[[Verdict], object]

_REMEMBERED = 1024
_NAMED_RANKS = 8


@dataclass
class _Collective:
    size: int
    arrivals: dict[int, Arrive] = field(default_factory=dict)
    replies: list[Reply] = field(default_factory=list)
    finished: int = 0
    error: RaymeshError | None = None


class CollectiveTable:
    def __init__(self) -> None:
        self._open: dict[CollectiveId, _Collective] = {}
        self._failed: dict[CollectiveId, _Collective] = {}
        """For the ranks that have yet to come."""

    def on_arrive(self, arrive: Arrive, reply: Reply) -> None:
        name = arrive.id
        if failed := self._failed.get(name):
            failed.arrivals[arrive.rank] = arrive._replace(part=None)
            if len(failed.arrivals) == failed.size:
                del self._failed[name]
            reply(Verdict(name, {}, failed.error))
            return
        if (collective := self._open.get(name)) is None:
            collective = self._open[name] = _Collective(arrive.size)
        collective.arrivals[arrive.rank] = arrive
        collective.replies.append(reply)
        if arrive.error is not None:
            self.on_abandon(Abandon(name, arrive.error))
        elif len(collective.arrivals) == collective.size:
            self._decide(name, collective)

    def on_finished(self, finished: Finished) -> None:
        if collective := self._open.get(finished.id):
            collective.finished += 1
            if collective.finished == collective.size:
                del self._open[finished.id]
                _tell_all(collective, Verdict(finished.id, {}, None))

    def on_abandon(self, abandon: Abandon) -> None:
        if (collective := self._open.pop(abandon.id, None)) is None:
            return
        collective.error = abandon.error
        if len(collective.arrivals) < collective.size:
            for rank, arrive in collective.arrivals.items():
                collective.arrivals[rank] = arrive._replace(part=None)
            self._failed[abandon.id] = collective
            if len(self._failed) > _REMEMBERED:
                del self._failed[next(iter(self._failed))]
        _tell_all(collective, Verdict(abandon.id, {}, abandon.error))

    def has_arrived(self, name: CollectiveId, rank: int) -> bool:
        return name not in self._open or rank in self._open[name].arrivals

    def missing(self, name: CollectiveId) -> list[int]:
        """From any thread."""
        found = self._open.get(name)
        return [rank for rank in range(found.size) if rank not in found.arrivals] if found else []

    def forget_before(self, generation: int) -> None:
        for table in (self._open, self._failed):
            for name in [each for each in table if each[0] < generation]:
                del table[name]

    def _decide(self, name: CollectiveId, collective: _Collective) -> None:
        arrivals = collective.arrivals
        if len({each.call for each in arrivals.values()}) > 1:
            return self.on_abandon(Abandon(name, _mismatch(arrivals)))
        parts = {rank: each.part for rank, each in arrivals.items() if each.part is not None}
        if all(isinstance(part, Carried) for part in parts.values()):
            del self._open[name]
        _tell_all(collective, Verdict(name, parts, None))


class AwaitedRanks(NamedTuple):
    """For the report of a long wait, in which rank 0 can name them."""

    table: CollectiveTable
    id: CollectiveId
    size: int

    def __str__(self) -> str:
        missing = self.table.missing(self.id)[:_NAMED_RANKS]
        return f"ranks {missing} of {self.size}" if missing else f"all {self.size} ranks"


def _tell_all(collective: _Collective, verdict: Verdict) -> None:
    """Rank 0 itself comes last, since its code may go on to block the loop."""
    ranks = list(collective.arrivals)
    for _, reply in sorted(zip(ranks, collective.replies, strict=True), key=lambda r: not r[0]):
        reply(verdict)


def _mismatch(arrivals: dict[int, Arrive]) -> ConfigError:
    ranks: defaultdict[str, list[int]] = defaultdict(list)
    for rank in sorted(arrivals):
        ranks[arrivals[rank].call].append(rank)
    described = []
    for call, callers in ranks.items():
        named = ", ".join(f"rank {rank}" for rank in callers[:_NAMED_RANKS])
        more = len(callers) - _NAMED_RANKS
        described.append(f"{named}{f' and {more} more' if more > 0 else ''} called {call}")
    return ConfigError(
        f"the ranks called different collectives: {'; '.join(described)}. "
        "Every rank must call the same ones, in the same order."
    )
