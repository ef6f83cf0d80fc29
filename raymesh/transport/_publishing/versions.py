"""The directory's record of one version: its parts, the hosts' shares, and their copies."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from raymesh.transport._messaging.protocol import Holding
from raymesh.transport._net.address import Address
from raymesh.transport._publishing.meetings import Meeting
from raymesh.transport._publishing.relays import Relay, choose_sources
from raymesh.transport._publishing.requests import (
    AddShares,
    BeginCopy,
    Document,
    Located,
    Part,
    Share,
    Summary,
    Version,
)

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
    summary: Summary
    hosts: defaultdict[str, HostShares] = field(default_factory=lambda: defaultdict(HostShares))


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
    readers: set[Meeting] = field(default_factory=set)
    replaced_at: float = 0.0

    def is_in_use(self) -> bool:
        self.readers = {each for each in self.readers if each.error is None}
        return bool(self.readers) or not all(each.complete for each in self.copies.values())

    def holdings(self) -> list[Holding]:
        parts = [self.parts[rank].holding for rank in sorted(self.needed - self.lost.keys())]
        return parts + [each.holding for each in self.copies.values()]

    def describe(self, host: str, unreachable: Collection[str]) -> Located:
        missing = frozenset(
            rank
            for rank in self.needed
            if rank in self.lost or self.parts[rank].holding.holder.id in unreachable
        )
        copies = [c for c in self.copies.values() if c.holding.holder.id not in unreachable]
        complete = {c.holding.layout: c.holding for c in copies if c.complete} if missing else {}
        held = {(c.holding.layout, c.holding.holder.id) for c in copies if c.holding.host == host}
        shares = self.arrangement.hosts.get(host) or HostShares()
        usable = tuple(
            Share(layout, keeper, (layout, keeper.id) in held)
            for layout, (_, keeper) in shares.keepers.items()
            if keeper.id not in unreachable
        )
        together = self.arrangement.together
        version = Version(self.number, together, self.parts, missing, tuple(complete.values()))
        return Located(version, usable, shares.revision)

    def add_shares(self, request: AddShares) -> bool:
        shares = self.arrangement.hosts[request.host]
        held = {each.layout for each in self.describe(request.host, ()).shares if each.held}
        if shares.revision != request.revision or held.intersection(request.replaced):
            return False
        shares.revision += 1
        for layout in request.replaced:
            shares.keepers.pop(layout, None)
        shares.keepers |= {each.digest: (each, request.keeper) for each in request.shares}
        return True

    def has_share(self, holding: Holding) -> bool:
        """Not once a neighbour has replaced it, which a reader may have missed."""
        return holding.layout in self.arrangement.hosts[holding.host].keepers

    def begin_copy(
        self, request: BeginCopy, base: int, load: Counter[str], slow: Collection[str]
    ) -> CopyRecord:
        """`base` is the request's, if it is worth a chain of its own."""
        live = {
            each.snapshot for each in self.holdings() if each.holder.id not in request.unreachable
        }
        copy = CopyRecord(request, [], {})
        for selection in request.selections:
            digest = selection.document.digest
            relays = [
                each.relays[digest]
                for each in self.copies.values()
                if digest in each.relays and each.holding.snapshot in live
            ]
            origin = selection.origin if selection.origin.snapshot in live else None
            host = request.holding.host
            sources, depth = choose_sources(selection, origin, relays, load, slow, host, base)
            if sources:
                load[sources[0].host] += selection.nbytes
                upstream = tuple(sources[:_UPSTREAM])
                copy.relays[digest] = Relay(request.holding, request.base, upstream, depth)
            copy.sources.append(sources)
        return copy

    def count_load(self, load: Counter[str]) -> None:
        for copy in self.copies.values():
            for selection, sources in zip(copy.request.selections, copy.sources, strict=True):
                if sources and not copy.complete:
                    load[sources[0].host] += selection.nbytes

    def forget(self, member: str, reason: str) -> Address | None:
        """Returns its address if it is one of the publishers."""
        self.copies = {n: c for n, c in self.copies.items() if c.holding.holder.id != member}
        for shares in self.arrangement.hosts.values():
            shares.keepers = {k: v for k, v in shares.keepers.items() if v[1].id != member}
        for rank, part in enumerate(self.parts):
            if part.holding.holder.id == member:
                self.lost[rank] = reason
                return part.holding.holder
        return None
