"""The directory of published keys, which the coordinator runs: their versions and who holds what.

A version's parts stay until its last reader has left. After that they stay for a while if a host
on a slow link has nothing newer, since its next version can then come as a delta.
"""

import copy
import weakref
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from raymesh._event_loop import Signal
from raymesh.errors import MemberLostError, RaymeshError
from raymesh.transport._net.address import Address
from raymesh.transport._publishing import requests
from raymesh.transport._publishing.meetings import Meeting, MeetingTable
from raymesh.transport._publishing.requests import Announce, Document, Located, Release
from raymesh.transport._publishing.versions import Arrangement, VersionRecord

_LAST_STEP = -1
_BASES = 2
_BASE_SECONDS = 600.0
_SLOW_SECONDS = 300.0
_EXPLANATION_SECONDS = 0.5
"""A reader can find a holder gone before the reason is known here."""


class KeyReport(NamedTuple):
    """Members go by their ids."""

    key: str
    version: int
    nbytes: int
    holders: list[str]
    readers: dict[str, int]
    """The version that each has fetched last."""


@dataclass
class _Key:
    number: int = 0
    versions: dict[int, VersionRecord] = field(default_factory=dict)
    newest: VersionRecord | None = None
    loss: MemberLostError | None = None
    """That of a publisher of the newest version."""
    replaced: bool = False
    """Whether the publisher's group has moved on since its loss, so that another may follow."""
    announced: dict[str, tuple[int, tuple[str, ...]]] = field(default_factory=dict)
    """The last few answers to `Announce`, by snapshot, since a request may be repeated."""
    sparse: bool = True
    readers: dict[str, int] = field(default_factory=dict)
    users: set[str] = field(default_factory=set)
    waiting: set[Meeting] = field(default_factory=set)
    dropped: Signal = field(default_factory=Signal)


class Directory:
    def __init__(
        self,
        post: Callable[[str, Release], None],
        delivered: Callable[[str], Awaitable[None]],
        now: Callable[[], float],
    ) -> None:
        """`delivered` returns once a member has taken all that was posted to it, or is lost."""
        self.meetings = MeetingTable()
        self._post, self._delivered, self._now = post, delivered, now
        self._keys: defaultdict[str, _Key] = defaultdict(_Key)
        self._documents: weakref.WeakValueDictionary[str, Document] = weakref.WeakValueDictionary()
        self._slow: dict[str, float] = {}

    async def handle(self, member: str, request: requests.Request[Any]) -> Any:
        key = self._keys[request.key]
        if not isinstance(request, requests.Leave):
            key.users.add(member)
        match request:
            case requests.Locate():
                return await self._locate(key, request)
            case requests.Leave():
                return await self._leave(key, member, request)
            case requests.Propose():
                return await self._propose(key, request)
            case requests.Announce():
                return await self._announce(key, request)
            case requests.Agree():
                meeting = self.meetings.join(request.round)
                return all(await meeting.gather(request.round.rank, request.step, request.ready))
            case requests.Describe():
                version = key.versions.get(request.number)
                return version and version.describe(request.host, request.unreachable)
            case requests.GetDocuments():
                found = [self._documents.get(digest) for digest in request.digests]
                return found if all(found) else None
            case requests.AddShares():
                request = replace(request, shares=tuple(map(self._intern, request.shares)))
                version = key.versions.get(request.number)
                return version is not None and version.add_shares(request)
            case requests.BeginCopy():
                return self._begin_copy(key, request)
            case requests.EndCopy():
                return self._end_copy(key, request)
            case requests.Unpublish():
                return await self._unpublish(request.key, key)
        raise TypeError(f"the directory has no answer to {request!r}")

    def on_lost(self, member: Address, reason: str, *, shrinking: bool) -> None:
        self.meetings.on_lost(member, reason)
        for name, key in self._keys.items():
            if member.id not in key.users:
                continue
            key.users.remove(member.id)
            key.readers.pop(member.id, None)
            for version in key.versions.values():
                publisher = version.forget(member.id, reason)
                if publisher and shrinking and version.arrangement.together:
                    version.shrunk = True
                elif publisher and version is key.newest and key.loss is None:
                    key.loss = _gone(name, version, publisher, reason)
            self._changed(name, key)

    def on_generation(self, group: str, generation: int, members: set[str]) -> None:
        self.meetings.on_generation(group, generation, members)
        for key in self._keys.values():
            key.replaced |= key.loss is not None and key.loss.group == group

    def on_closed(self, group: str, reason: str) -> None:
        self.meetings.on_closed(group)
        for name, key in self._keys.items():
            if key.newest and (publisher := key.newest.parts[0].holding.holder).group == group:
                key.loss = key.loss or _gone(name, key.newest, publisher, reason)
                key.replaced = True
                self._changed(name, key)

    def tick(self) -> None:
        now = self._now()
        self.meetings.end_mismatched(now)
        self._slow = {member: at for member, at in self._slow.items() if now - at < _SLOW_SECONDS}
        for name, key in self._keys.items():
            if len(key.versions) > (key.newest is not None):
                self._drop_unused(name, key)

    def report(self) -> Iterator[KeyReport]:
        for name, key in sorted(self._keys.items()):
            if version := key.newest:
                copying = {name for name, record in version.copies.items() if not record.complete}
                holders = [h.holder.id for h in version.holdings() if h.snapshot not in copying]
                nbytes = version.arrangement.summary.nbytes
                yield KeyReport(
                    name, version.number, nbytes, [*dict.fromkeys(holders)], key.readers
                )

    async def _propose(self, key: _Key, request: requests.Propose) -> tuple[str, ...] | None:
        meeting, rank = self.meetings.join(request.round), request.round.rank
        layouts = await meeting.gather(rank, 0, self._intern(request.layout))
        if 0 not in meeting.results:
            meeting.results[0] = _arrangement_like(key, layouts, together=True)
        return None if rank or meeting.results[0] else tuple([each.digest for each in layouts])

    async def _announce(self, key: _Key, request: Announce) -> tuple[int, tuple[str, ...]]:
        """A second step, so that a rank that has died since it proposed is waited for in vain."""
        snapshot = request.part.holding.snapshot
        if snapshot in key.announced:
            return key.announced[snapshot]
        meeting, rank = self.meetings.join(request.round), request.round.rank
        if (arrivals := meeting.arrive(rank, 1, request)) is None:
            await meeting.gather(rank, 1, request)
        else:
            meeting.results[1] = self._add_version(request.key, key, meeting, arrivals)
            key.announced = {s: a for s, a in key.announced.items() if a[0] > key.number - 8}
            key.announced |= meeting.results[1]
            self.meetings.end(meeting)
        answer: tuple[int, tuple[str, ...]] = meeting.results[1][snapshot]
        return answer

    def _add_version(
        self, name: str, key: _Key, meeting: Meeting, arrivals: list[Announce]
    ) -> dict[str, tuple[int, tuple[str, ...]]]:
        first, parts = arrivals[0], tuple([each.part for each in arrivals])
        together = first.layout is None
        if first.layout is None:
            layouts = [layout for _, layout in sorted(meeting.steps[0].items())]
            arrangement = meeting.results[0]
        else:
            layouts = [self._intern(first.layout)]
            arrangement = _arrangement_like(key, layouts, together=False)
        if arrangement is None:
            assert first.summary is not None
            arrangement = Arrangement(layouts, together, first.summary)
        needed = arrangement.summary.owners.union(requests.distinct_skeletons(parts))
        if key.newest:
            key.newest.replaced_at = self._now()
        key.number += 1
        key.newest = key.versions[key.number] = VersionRecord(
            key.number, parts, arrangement, needed
        )
        key.loss, key.replaced = None, False
        released = self._changed(name, key, told={part.holding.holder.id for part in parts})
        for rank in set(range(len(parts))) - needed:
            released[parts[rank].holding.holder.id].append(parts[rank].holding.snapshot)
        holdings = [part.holding for part in parts]
        return {each.snapshot: (key.number, (*released[each.holder.id],)) for each in holdings}

    async def _locate(self, key: _Key, request: requests.Locate) -> Located:
        meeting, step = self.meetings.join(request.round), request.step
        arrivals: list[requests.Locate] = await meeting.gather(request.round.rank, step, request)
        if step not in meeting.results:
            for version in key.versions.values():
                version.readers.discard(meeting)
            key.waiting.add(meeting)
            try:
                await self._wait_for_version(key, meeting, step, arrivals)
            except RaymeshError as error:
                self.meetings.end(meeting, error)
                raise
            finally:
                key.waiting.discard(meeting)
        located: Located = meeting.results[step].describe(request.host, request.unreachable)
        return located

    async def _wait_for_version(
        self, key: _Key, meeting: Meeting, step: int, arrivals: list[requests.Locate]
    ) -> None:
        wanted = max(each.min_version for each in arrivals)
        incomplete = max(each.incomplete for each in arrivals)
        excused, explained = key.loss if key.replaced else None, False
        while step not in meeting.results:
            meeting.check()
            version, timeout = key.newest, None
            if version is None or version.number < wanted:
                if key.loss is not None and key.loss is not excused:
                    raise copy.copy(key.loss)
            elif version.number != incomplete:
                meeting.results[step] = version
                version.readers.add(meeting)
                return meeting.changed.fire()
            elif key.loss is not None:
                raise copy.copy(key.loss)
            elif not version.shrunk:
                if explained:
                    raise _unreachable(version, arrivals)
                explained, timeout = True, _EXPLANATION_SECONDS
            await meeting.changed.wait(timeout)

    async def _leave(self, key: _Key, member: str, request: requests.Leave) -> None:
        call = request.round
        if isinstance(request.outcome, RaymeshError):
            self.meetings.end(self.meetings.join(call), request.outcome)
        elif (meeting := self.meetings.find(call)) is not None:  # Else the request is a repeat.
            await meeting.gather(call.rank, _LAST_STEP, None)
            self.meetings.end(meeting)
            for version in key.versions.values():
                version.readers.discard(meeting)
            if member in key.users:
                key.readers[member] = max(request.outcome, key.readers.get(member, 0))
        self._drop_unused(request.key, key)

    def _begin_copy(self, key: _Key, request: requests.BeginCopy) -> Any:
        if (version := key.versions.get(request.number)) is None:
            return None
        if request.holding.snapshot not in version.copies:
            if not version.has_share(request.holding):
                return None
            selections = [s._replace(document=self._intern(s.document)) for s in request.selections]
            share = self._intern(request.share)
            request = replace(request, share=share, selections=tuple(selections))
            load: Counter[str] = Counter()
            for each in key.versions.values():
                each.count_load(load)
            base = request.base if key.sparse and request.base in key.versions else 0
            record = version.begin_copy(request, base, load, self._slow)
            version.copies[request.holding.snapshot] = record
        return version.copies[request.holding.snapshot].sources

    def _end_copy(self, key: _Key, request: requests.EndCopy) -> None:
        self._slow |= dict.fromkeys(request.slow, self._now())
        key.sparse = key.sparse if request.sparse is None else request.sparse
        version = key.versions.get(request.number)
        if version is None or (record := version.copies.get(request.snapshot)) is None:
            return
        record.complete, record.wants_deltas = request.complete, request.wants_deltas
        record.relays = {
            n: each._replace(upstream=(), depth=0) for n, each in record.relays.items()
        }
        if not request.complete:
            del version.copies[request.snapshot]
        keeper, share = record.holding.holder.id, record.holding.layout
        for earlier in [each for each in key.versions.values() if each.number < version.number]:
            for name, old in list(earlier.copies.items()):
                if old.complete and (old.holding.holder.id, old.holding.layout) == (keeper, share):
                    del earlier.copies[name]
                    self._post(keeper, Release(request.key, (name,)))
        self._drop_unused(request.key, key)

    async def _unpublish(self, name: str, key: _Key) -> None:
        last, key.newest, key.loss = key.number, None, None
        for version in key.versions.values():
            version.replaced_at = -_BASE_SECONDS
        self._drop_unused(name, key)
        while any(number <= last for number in key.versions):
            await key.dropped.wait()
        users = set(key.users)
        if key.newest is None:
            key.readers, key.announced = {}, {}
        for member in users:
            self._post(member, Release(name, (), unpublished=True))
        for member in users:
            await self._delivered(member)

    def _changed(
        self, name: str, key: _Key, told: set[str] | None = None
    ) -> defaultdict[str, list[str]]:
        for meeting in key.waiting:
            meeting.changed.fire()
        return self._drop_unused(name, key, told or set())

    def _drop_unused(
        self, name: str, key: _Key, told: set[str] | frozenset[str] = frozenset()
    ) -> defaultdict[str, list[str]]:
        """Returns the snapshots that are free now. Members in `told` get that as an answer."""
        released, bases = defaultdict(list), 0
        for version in reversed(list(key.versions.values())):
            if version is key.newest or version.is_in_use():
                continue
            if (
                bases < _BASES
                and key.newest is not None
                and version.arrangement is key.newest.arrangement
                and self._now() - version.replaced_at < _BASE_SECONDS
                and any(record.wants_deltas for record in version.copies.values())
            ):
                bases += 1
                continue
            del key.versions[version.number]
            key.dropped.fire()
            for holding in version.holdings():
                released[holding.holder.id].append(holding.snapshot)
        for member in released.keys() - told:
            self._post(member, Release(name, tuple(released[member])))
        return released

    def _intern(self, document: Document) -> Document:
        return self._documents.setdefault(document.digest, document)


def _arrangement_like(key: _Key, layouts: list[Document], *, together: bool) -> Arrangement | None:
    known = key.newest and key.newest.arrangement
    return known if known and (known.layouts, known.together) == (layouts, together) else None


def _gone(name: str, version: VersionRecord, publisher: Address, reason: str) -> MemberLostError:
    return MemberLostError(
        f"{publisher}, which published version {version.number} of {name!r}, is lost ({reason}), "
        "and no other member holds what was asked for. Publish the key again.",
        publisher.group,
        publisher.rank,
    )


def _unreachable(version: VersionRecord, arrivals: list[requests.Locate]) -> MemberLostError:
    holders = [part.holding.holder for part in version.parts]
    found = [each for each in holders if any(each.id in one.unreachable for one in arrivals)]
    return _gone(arrivals[0].key, version, (found or holders)[0], "it cannot be reached")
