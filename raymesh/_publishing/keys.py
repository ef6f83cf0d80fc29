"""The directory's record of one key: its versions, its readers, and who waits for it.

A version's parts stay until its last reader has left. After that they stay for a while if a host
on a slow link has nothing newer, since its next version can then come as a delta.
"""

import copy
from collections import defaultdict
from dataclasses import dataclass, field

from raymesh._publishing.requests import Listed, Locate
from raymesh._publishing.versions import Arrangement, VersionRecord
from raymesh._values.documents import Document
from raymesh.errors import MemberLostError, RaymeshError
from raymesh.transport._net.address import Address

_BASES = 2
_BASE_SECONDS = 600.0
_EXPLANATION_SECONDS = 0.5
"""A reader can find a holder gone before the reason is known here."""


@dataclass(eq=False)
class OpenRead:
    """A fetch or a hold, from its `Locate` to its `EndRead`."""

    request: Locate
    ticket: int
    excused: MemberLostError | None
    """A publisher's loss that doesn't end the wait, since another publisher may follow."""
    version: VersionRecord | None = None
    explained_by: float | None = None


@dataclass(eq=False)
class KeyRecord:
    name: str
    number: int = 0
    versions: dict[int, VersionRecord] = field(default_factory=dict)
    newest: VersionRecord | None = None
    loss: MemberLostError | None = None
    """That of a publisher of the newest version."""
    replaced: bool = False
    """Whether the publisher's group has moved on since its loss, so that another may follow."""
    announced: dict[str, Listed] = field(default_factory=dict)
    """The last few answers to `Announce`, by snapshot, for a rank whose answer got lost."""
    retracted: dict[str, set[str]] = field(default_factory=dict)
    """By member, the snapshots that it has taken back before they were listed."""
    sparse: bool = True
    readers: dict[str, int] = field(default_factory=dict)
    users: set[str] = field(default_factory=set)
    reads: dict[tuple[str, int], OpenRead] = field(default_factory=dict)
    """By the member that has asked, and its number for the read."""
    waiting: dict[OpenRead, None] = field(default_factory=dict)
    """The reads that have no version yet."""
    is_changed: bool = False
    """Whether those are worth another look."""
    unpublishing: dict[int | None, int] = field(default_factory=dict)
    """By ticket, the last version that must be gone. Nobody waits for the ticket `None`."""
    transient: bool = False
    """Whether the key goes with its publisher."""
    noted_arrangements: set[Arrangement] = field(default_factory=set)

    @property
    def is_idle(self) -> bool:
        """Whether only the number of its last version is worth keeping."""
        return not (self.versions or self.reads or self.unpublishing or self.loss or self.retracted)

    def arrangements(self) -> set[Arrangement]:
        return {version.arrangement for version in self.versions.values()}

    def has_part(self, holder: str, snapshot: str) -> bool:
        return any(each.has_part(holder, snapshot) for each in self.versions.values())

    def arrangement_like(self, layouts: list[Document], *, together: bool) -> Arrangement | None:
        known = self.newest and self.newest.arrangement
        return known if known and (known.layouts, known.together) == (layouts, together) else None

    def add_version(self, version: VersionRecord, now: float, *, transient: bool) -> None:
        if self.newest:
            self.newest.replaced_at = now
        self.number = version.number
        self.newest = self.versions[version.number] = version
        self.users.update(version.publishers)
        self.transient = transient
        self.loss = None
        self.replaced = False
        self.is_changed = True

    def begin_read(self, member: str, request: Locate, ticket: int) -> OpenRead:
        read = OpenRead(request, ticket, self.loss if self.replaced else None)
        self.reads[member, request.read] = read
        self.waiting[read] = None
        return read

    def version_for(self, read: OpenRead, now: float) -> VersionRecord | None:
        """Gives `None` if the read must wait, or raises the reason why it would wait in vain."""
        version = self.newest
        wanted = read.request.min_version
        if read.request.number:
            version = self.versions.get(read.request.number)
            if version is None:
                raise RaymeshError(f"version {read.request.number} of {self.name!r} is gone")
        if version is None or version.number < wanted:
            is_over = self.loss is not read.excused or wanted <= self.number
            if self.loss is not None and is_over:
                raise copy.copy(self.loss)
        elif version.number != read.request.incomplete:
            read.version = version
            version.reads += 1
            return version
        elif self.loss is not None:
            raise copy.copy(self.loss)
        elif not version.shrunk:
            read.explained_by = read.explained_by or now + _EXPLANATION_SECONDS
            if now >= read.explained_by:
                raise self._unreachable(version, read.request)
            self.is_changed = True  # So that the next tick looks again.
        return None

    def on_lost(self, member: str, reason: str, *, shrinking: bool) -> None:
        self.users.discard(member)  # The end of its last read may have let the key forget it.
        self.readers.pop(member, None)
        self.retracted.pop(member, None)
        if self.transient and self.newest and member in self.newest.publishers:
            self.unpublish(None, self.number)
        for version in self.versions.values():
            before = version.shrunk, self.loss
            took_parts, publisher = version.forget(member, reason), version.publishers.get(member)
            if shrinking and (version.arrangement.together or not took_parts):
                version.shrunk |= took_parts
            elif publisher and version is self.newest and self.loss is None:
                self.loss = self._gone(version, publisher, reason)
            if (version.shrunk, self.loss) != before:
                self.is_changed = True

    def on_closed(self, group: str, reason: str) -> None:
        self.replaced |= self.loss is not None and self.loss.group == group
        if self.newest and self.newest.publisher.group == group:
            self.loss = self.loss or self._gone(self.newest, self.newest.publisher, reason)
            self.replaced = True
            self.is_changed = True
            if self.transient:
                self.unpublish(None, self.number)

    def unpublish(self, ticket: int | None, last: int) -> None:
        self.unpublishing[ticket] = last
        if last < self.number:
            return
        self.newest = self.loss = None
        for version in self.versions.values():
            version.replaced_at = -_BASE_SECONDS

    def drop_if_lost(self) -> bool:
        """Drops a newest version that nobody holds any more. Its loss stays, for the readers."""
        if not (self.loss and self.newest) or self.newest.is_awaited or self.newest.holdings():
            return False
        self.newest = None
        return True

    def drop_unused(self, now: float) -> defaultdict[str, list[str]]:
        """Returns the snapshots that are free now, by member."""
        released, bases = defaultdict(list), 0
        for version in reversed(list(self.versions.values())):
            if version is self.newest or version.is_in_use():
                continue
            if (
                bases < _BASES
                and self.newest is not None
                and version.arrangement is self.newest.arrangement
                and now - version.replaced_at < _BASE_SECONDS
                and any(record.wants_deltas for record in version.copies.values())
            ):
                bases += 1
                continue
            del self.versions[version.number]
            for holding in version.holdings():
                released[holding.holder.id].append(holding.snapshot)
        return released

    def _gone(self, version: VersionRecord, holder: Address, reason: str) -> MemberLostError:
        verb = "published" if holder.id in version.publishers else "kept"
        return MemberLostError(
            f"{holder}, which {verb} version {version.number} of {self.name!r}, is lost "
            f"({reason}), and no other member holds what was asked for. Publish the key again.",
            holder.group,
            holder.rank,
        )

    def _unreachable(self, version: VersionRecord, request: Locate) -> MemberLostError:
        for rank, reason in version.lost.items():
            return self._gone(version, version.parts[rank].holding.holder, reason)
        holders = [part.holding.holder for part in version.parts]
        unreachable = set().union(*(each.unreachable for each in request.viewpoints))
        found = [each for each in holders if each.id in unreachable]
        return self._gone(version, (found or holders)[0], "it cannot be reached")
