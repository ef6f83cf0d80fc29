"""The directory of published values: each key's newest version, and who holds it."""

import random
from collections import defaultdict
from dataclasses import dataclass, field

from raymesh._control.state import CoordinatorState, MemberRecord, Signal
from raymesh._messages import Search, Source, Superseded
from raymesh.errors import MemberLostError


@dataclass
class _Entry:
    version: int = 0
    publisher: MemberRecord | None = None
    replaced: bool = False
    """Whether the publisher's group has moved on since its loss, so that another may follow."""
    holders: dict[MemberRecord, str] = field(default_factory=dict)
    """With their hosts."""
    replicating: dict[str, Search] = field(default_factory=dict)
    """By host. The other readers there wait, so that a version crosses the network once."""
    changed: Signal = field(default_factory=Signal)


class PublishingDirectory:
    def __init__(self, state: CoordinatorState) -> None:
        self._state = state
        self._entries: defaultdict[str, _Entry] = defaultdict(_Entry)
        self._searches: dict[str, Search] = {}

    def publish(self, key: str, member: MemberRecord, host: str) -> int:
        entry = self._entries[key]
        entry.version += 1
        for holder in entry.holders.keys() - {member}:
            self._state.post(holder.address.id, Superseded(key, entry.version))
        entry.publisher, entry.replaced, entry.holders = member, False, {member: host}
        entry.changed.fire()
        return entry.version

    async def locate(self, search: Search) -> Source | None:
        entry = self._entries[search.key]
        self._searches[search.ticket] = search
        excused = entry.publisher if entry.replaced else None
        try:
            while search.ticket in self._searches and search.member in self._state.members:
                if entry.version < search.min_version:
                    if entry.publisher not in (None, excused) and entry.publisher.lost:
                        raise _gone(search.key, entry)
                elif source := self._choose(entry, search):
                    return source
                await entry.changed.wait()
            return None
        finally:
            self._searches.pop(search.ticket, None)

    def finish(self, search: Search, version: int | None) -> None:
        """The reader has stopped searching, and now holds `version` if that isn't `None`."""
        entry = self._entries[search.key]
        self._searches.pop(search.ticket, None)
        if entry.replicating.get(search.host) == search:
            del entry.replicating[search.host]
        member = self._state.members.get(search.member)
        if member is not None and version == entry.version:
            entry.holders[member] = search.host
        elif version is not None:
            self._state.post(search.member, Superseded(search.key, entry.version))
        entry.changed.fire()

    def forget_lost(self) -> None:
        for entry in self._entries.values():
            entry.holders = {each: host for each, host in entry.holders.items() if not each.lost}
            entry.replicating = {
                host: search
                for host, search in entry.replicating.items()
                if search.member in self._state.members
            }
            entry.changed.fire()

    def moved_on(self, lease: str) -> None:
        for entry in self._entries.values():
            if entry.publisher and entry.publisher.lost and entry.publisher.arrival.lease == lease:
                entry.replaced = True

    def _choose(self, entry: _Entry, search: Search) -> Source | None:
        holders = [each for each in entry.holders if each.address.id not in search.unreachable]
        near = [each for each in holders if entry.holders[each] == search.host]
        if near:
            return Source(near[0].address, entry.version, replicate=False)
        if entry.replicating.get(search.host, search) != search:
            return None
        if not holders:
            raise _gone(search.key, entry)
        entry.replicating[search.host] = search
        return Source(random.choice(holders).address, entry.version, replicate=True)


def _gone(key: str, entry: _Entry) -> MemberLostError:
    assert entry.publisher is not None
    address = entry.publisher.address
    return MemberLostError(
        f"{address}, which published version {entry.version} of {key!r}, is lost "
        f"({entry.publisher.lost or 'it cannot be reached'}), and no other member holds the "
        "version asked for. Publish the key again.",
        address.group,
        address.rank,
    )
