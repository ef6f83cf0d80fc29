"""The directory's record of one version: its parts, the hosts' shares, and their copies."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from raymesh._publishing.protocol import Holding
from raymesh._publishing.relays import Relay, choose_sources
from raymesh._publishing.requests import (
    AddShares,
    BeginCopy,
    HeldCopy,
    Located,
    Part,
    Share,
    VersionInfo,
)
from raymesh._values.documents import Document
from raymesh.transport._net.address import Address

_UPSTREAM = 4


@dataclass
class HostShares:
    """They outlast a version, so that the member with the earlier copy makes the next."""

    keepers: dict[str, tuple[Document, Address]] = field(default_factory=dict)
    revision: int = 0


@dataclass(eq=False)
class Arrangement:
    """What stays the same from version to version while the publishers' layouts do."""

    layouts: list[Document]
    together: bool
    nbytes: int
    hosts: defaultdict[str, HostShares] = field(default_factory=lambda: defaultdict(HostShares))
    keeps_on: dict[str, str] = field(default_factory=dict)
    """The host of each member that has kept a share."""


@dataclass(eq=False)
class CopyRecord:
    request: BeginCopy
    sources: list[list[Holding]]
    relays: dict[str, Relay]
    """By selection."""
    complete: bool = False
    wants_deltas: bool = False

    @property
    def holding(self) -> Holding:
        return self.request.holding

    def end(self, *, wants_deltas: bool) -> None:
        """It is complete, so it relays each of its selections without waiting for anybody."""
        self.complete, self.wants_deltas = True, wants_deltas
        relay = Relay(self.holding, self.request.base, (), 0)
        self.relays = {each.document.digest: relay for each in self.request.selections}


class PartPlaces(NamedTuple):
    """Where a version's parts were published, where they are, and where they were in between."""

    published: tuple[Part, ...]
    current: tuple[Part, ...]
    former: dict[int, list[Holding]]
    lost: dict[int, str]


@dataclass(eq=False)
class VersionRecord:
    number: int
    parts: tuple[Part, ...]
    arrangement: Arrangement
    needed: frozenset[int]
    """The parts that have something which no lower one has."""
    lost: dict[int, str] = field(default_factory=dict)
    """With the reason, by part."""
    shrunk: bool = False
    copies: dict[str, CopyRecord] = field(default_factory=dict)
    reads: int = 0
    """How many reads keep its parts in place."""
    replaced_at: float = 0.0
    is_awaited: bool = False
    """Whether some client has yet to report what it holds or reads of it."""

    def __post_init__(self) -> None:
        self._published = self.parts
        self.publisher = self.parts[0].holding.holder
        self.publishers = {part.holding.holder.id: part.holding.holder for part in self.parts}
        self.stand_ins: set[str] = set()
        """The members of other groups that have taken a part over."""
        self._ranks = {part.holding.holder.id: [rank] for rank, part in enumerate(self.parts)}
        """By member, the parts that it has held."""
        self._former: dict[int, list[Holding]] = {}
        """By part, where it was before it moved. Readers may still be on their way there."""
        self._copied: dict[str, list[str]] = {}
        """By member, the copies that it has begun."""

    def is_in_use(self) -> bool:
        is_copied = not all(each.complete for each in self.copies.values())
        return bool(self.reads) or is_copied or self.is_awaited

    def part_places(self) -> PartPlaces:
        former = {rank: list(holdings) for rank, holdings in self._former.items()}
        return PartPlaces(self._published, self.parts, former, dict(self.lost))

    def restore(self, places: PartPlaces) -> None:
        self.parts, self.lost, self.is_awaited = places.current, dict(places.lost), True
        self._former = {rank: list(holdings) for rank, holdings in places.former.items()}
        self._ranks = {}
        for rank in sorted(set(range(len(self.parts))) - self.lost.keys()):
            for holding in self.places(rank):
                self._note_holder(rank, holding.holder)

    def restore_copy(self, held: HeldCopy) -> None:
        """No other copy is sent to one that is incomplete, since its own sources are unknown."""
        request = held.request
        keeper, host, snapshot, _, layout = request.holding
        if snapshot in self.copies:
            raise ValueError("the copy has the name of another snapshot")
        copy = self.copies[snapshot] = CopyRecord(request, [[] for _ in request.selections], {})
        if held.complete:
            copy.end(wants_deltas=held.wants_deltas)
        self._copied.setdefault(keeper.id, []).append(snapshot)
        shares = self.arrangement.hosts[host]
        if layout not in shares.keepers:
            shares.keepers[layout] = request.share, keeper
            shares.revision += 1
            self.arrangement.keeps_on[keeper.id] = host

    def holdings(self) -> list[Holding]:
        parts = [self.parts[rank].holding for rank in sorted(self.needed - self.lost.keys())]
        former = [holding for each in self._former.values() for holding in each]
        return parts + former + [each.holding for each in self.copies.values()]

    def places(self, rank: int) -> list[Holding]:
        return [self.parts[rank].holding, *self._former.get(rank, ())]

    def has_part(self, holder: str, snapshot: str) -> bool:
        ranks = self.needed.intersection(self._ranks.get(holder, ()))
        return any(each.snapshot == snapshot for rank in ranks for each in self.places(rank))

    def held_by(self, members: Collection[str]) -> list[int]:
        """The parts for which readers are sent to these members."""
        return sorted(
            {
                rank
                for member in members
                for rank in self._ranks.get(member, ())
                if rank in self.needed and self.parts[rank].holding.holder.id == member
            }
            - self.lost.keys()
        )

    def copies_of(self, member: str) -> list[CopyRecord]:
        return [self.copies[name] for name in self._copied.get(member, ()) if name in self.copies]

    def move(self, rank: int, holding: Holding) -> None:
        if self.lost.pop(rank, None) is None:
            self._former.setdefault(rank, []).append(self.parts[rank].holding)
        self._note_holder(rank, holding.holder)
        self._relist(rank, holding)

    def describe(self, host: str, unreachable: Collection[str]) -> Located:
        missing = self.needed.intersection([*self.lost, *self.held_by(unreachable)])
        complete = {
            each.holding.layout: each.holding
            for each in (self.copies.values() if missing else ())
            if each.complete and each.holding.holder.id not in unreachable
        }
        shares = self.arrangement.hosts.get(host) or HostShares()
        usable = tuple(
            Share(layout, keeper, layout in [c.holding.layout for c in self.copies_of(keeper.id)])
            for layout, (_, keeper) in shares.keepers.items()
            if keeper.id not in unreachable
        )
        together = self.arrangement.together
        version = VersionInfo(self.number, together, self.parts, missing, tuple(complete.values()))
        return Located(version, usable, shares.revision)

    def add_shares(self, request: AddShares) -> bool:
        shares = self.arrangement.hosts[request.host]
        held = {each.layout for each in self.describe(request.host, ()).shares if each.held}
        if shares.revision != request.revision or held.intersection(request.replaced):
            return False
        shares.revision += 1
        for layout in request.replaced:
            shares.keepers.pop(layout, None)
        self.arrangement.keeps_on[request.keeper.id] = request.host
        shares.keepers |= {each.digest: (each, request.keeper) for each in request.shares}
        return True

    def begin_copy(
        self, request: BeginCopy, base: int, load: Counter[str], slow: Collection[str]
    ) -> None:
        """`base` is the request's, if it is worth a chain of its own."""
        known = {each.snapshot: each for each in self.holdings()}
        if request.holding.snapshot in known:
            raise ValueError("the copy has the name of another snapshot")
        live = {n: each for n, each in known.items() if each.holder.id not in request.unreachable}
        copy = CopyRecord(request, [], {})
        for selection in request.selections:
            digest = selection.document.digest
            relays = [
                each.relays[digest]
                for each in self.copies.values()
                if digest in each.relays and each.holding.snapshot in live
            ]
            origin = live.get(selection.origin.snapshot)
            host = request.holding.host
            sources, depth = choose_sources(selection, origin, relays, load, slow, host, base)
            if sources:
                load[sources[0].host] += selection.nbytes
                upstream = tuple(sources[:_UPSTREAM])
                copy.relays[digest] = Relay(request.holding, request.base, upstream, depth)
            copy.sources.append(sources)
        self.copies[request.holding.snapshot] = copy
        self._copied.setdefault(request.holding.holder.id, []).append(request.holding.snapshot)

    def count_load(self, load: Counter[str]) -> None:
        for copy in self.copies.values():
            for selection, sources in zip(copy.request.selections, copy.sources, strict=True):
                if sources and not copy.complete:
                    load[sources[0].host] += selection.nbytes

    def forget(self, member: str, reason: str) -> bool:
        """Returns whether a part is lost with it."""
        for name in self._copied.pop(member, ()):
            self.copies.pop(name, None)
        if member in self.arrangement.keeps_on:
            shares = self.arrangement.hosts[self.arrangement.keeps_on.pop(member)]
            shares.keepers = {k: v for k, v in shares.keepers.items() if v[1].id != member}
        before = len(self.lost)
        for rank in self._ranks.pop(member, ()):
            former = [each for each in self._former.pop(rank, ()) if each.holder.id != member]
            if self.parts[rank].holding.holder.id == member:
                if former:
                    self._relist(rank, former.pop())
                else:
                    self.lost[rank] = reason
            if former:
                self._former[rank] = former
        return len(self.lost) > before

    def _note_holder(self, rank: int, holder: Address) -> None:
        self._ranks.setdefault(holder.id, []).append(rank)
        if holder.group != self.publisher.group:
            self.stand_ins.add(holder.id)

    def _relist(self, rank: int, holding: Holding) -> None:
        part = self.parts[rank]._replace(holding=holding)
        self.parts = (*self.parts[:rank], part, *self.parts[rank + 1 :])
