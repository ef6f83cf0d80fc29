"""The directory of published keys, in the coordinator's core: their versions and who holds what.

It does no I/O and never waits. A request that can't be answered yet is parked with its meeting.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from raymesh._publishing import requests
from raymesh._publishing.comparing import compare
from raymesh._publishing.evacuation import Evacuation
from raymesh._publishing.keys import KeyRecord
from raymesh._publishing.meetings import Asked, Meeting, MeetingTable, NotYet
from raymesh._publishing.requests import Announce, Located, Release, TakeOver
from raymesh._publishing.versions import Arrangement, VersionRecord
from raymesh._values.documents import Document
from raymesh.errors import RaymeshError, TransportError
from raymesh.transport._net.address import Address

_LAST_STEP = -1
_SETTLING = 2
"""The step of a publish that only new layouts need, between proposing and announcing."""
_SLOW_SECONDS = 300.0


class KeyReport(NamedTuple):
    """Members go by their ids."""

    key: str
    version: int
    nbytes: int
    holders: list[str]
    readers: dict[str, int]
    """The version that each has fetched last."""


class DirectoryOwner(Protocol):
    now: float

    def post(self, recipient: str, event: Release | TakeOver) -> None: ...

    def answer(self, ticket: int, outcome: Any, after: Collection[str] = ()) -> None:
        """With a `RaymeshError`, the request fails. `after` must first have taken their posts."""

    def staying(self, group: str) -> Sequence[str]:
        """The members that a group is going to keep."""


class Directory:
    def __init__(self, owner: DirectoryOwner) -> None:
        self.meetings = MeetingTable()
        self._owner = owner
        self._evacuation = Evacuation(owner.post, owner.staying)
        self._handing_over: dict[int, Collection[str]] = {}
        self._keys: dict[str, KeyRecord] = {}
        self._last_numbers: dict[str, int] = {}
        """The last version of each key that has no record any more, since versions keep rising."""
        self._last_transient = 0
        """The same for all transient keys at once."""
        self._unsettled: dict[KeyRecord, None] = {}
        """The keys that `tick` may change."""
        self._documents: weakref.WeakValueDictionary[str, Document] = weakref.WeakValueDictionary()
        self._slow: dict[str, float] = {}
        self._ranks_wait = False

    def handle(self, ticket: int, member: str, request: requests.Request[Any]) -> None:
        key = self._record_of(request.key)
        if not isinstance(request, requests.Leave):
            key.users.add(member)
        match request:
            case Announce() if request.part.holding.snapshot in key.announced:
                self._owner.answer(ticket, key.announced[request.part.holding.snapshot])
            case requests.Leave(outcome=RaymeshError() as error):
                self.meetings.end(self.meetings.join(request.round), error)
                self._drop_unused(key)
                self._owner.answer(ticket, None)
            case requests.Leave() if self.meetings.has_ended_well(request.round):
                self._owner.answer(ticket, None)  # A repeat.
            case (
                requests.Locate()
                | requests.Leave()
                | requests.Agree()
                | requests.Propose()
                | requests.Settle()
                | Announce()
            ):
                meeting = self.meetings.join(request.round)
                key.calls.add(meeting)
                self._attempt(Asked(ticket, member, request, meeting))
            case requests.Unpublish():
                key.unpublish(ticket)
                self._drop_unused(key)
            case _:
                self._owner.answer(ticket, self._answer_at_once(key, member, request))
        self._resume()

    def on_lost(self, member: Address, reason: str, *, shrinking: bool) -> None:
        self.meetings.on_lost(member, reason)
        self._evacuation.on_lost(member.id)
        for key in self._keys.values():
            if member.id in key.users:
                key.on_lost(member.id, reason, shrinking=shrinking)
                self._drop_unused(key)
        self._resume()

    def on_generation(self, group: str, generation: int, members: Collection[Address]) -> None:
        self.meetings.on_generation(group, generation, {each.id for each in members})
        self._evacuation.handed_over.difference_update(each.id for each in members)
        for key in self._keys.values():
            key.replaced |= key.loss is not None and key.loss.group == group
            if key.newest and key.newest.stand_ins:
                self._unsettled[key] = None
        self._resume()

    def on_returned(self, member: Address, generation: int) -> None:
        self.meetings.on_returned(member, generation)
        self._resume()

    def on_closed(self, group: str, reason: str) -> None:
        self.meetings.on_closed(group)
        for key in self._keys.values():
            key.on_closed(group, reason)
            if key.transient or (key.loss and key.newest):
                self._drop_unused(key)
        self._resume()

    def evacuate(self, members: Collection[str], ticket: int | None = None) -> None:
        """Moves their parts to others. `ticket` is answered once no more can be done."""
        self._evacuation.leaving.update(members)
        for key in self._keys.values():
            if not key.users.isdisjoint(members):
                self._unsettled[key] = None
        if ticket is not None:
            self._handing_over[ticket] = members
            self._evacuation.handed_over.update(members)
            self.tick()

    @property
    def needs_tick(self) -> bool:
        return self._ranks_wait or bool(self._unsettled or self._slow)

    def tick(self) -> None:
        now = self._owner.now
        self._ranks_wait = self.meetings.end_mismatched(now)
        self._slow = {member: at for member, at in self._slow.items() if now - at < _SLOW_SECONDS}
        for key in list(self._unsettled):
            explaining, key.explaining = key.explaining, {}
            for meeting in explaining:
                meeting.wake()
            self._drop_unused(key)
            stranded = self._evacuation.start(key)
            if not stranded and key.drop_if_lost():
                self._tell_of_end(key)
            if not (explaining or stranded or len(key.versions) > (key.newest is not None)):
                del self._unsettled[key]
                if key.is_idle:
                    self._forget(key)
        self._resume()
        for ticket, members in list(self._handing_over.items()):
            if not self._evacuation.is_busy_for(members):
                del self._handing_over[ticket]
                self._owner.answer(ticket, None)

    def report(self) -> Iterator[KeyReport]:
        for name, key in sorted(self._keys.items()):
            if version := key.newest:
                copying = {name for name, record in version.copies.items() if not record.complete}
                holders = [h.holder.id for h in version.holdings() if h.snapshot not in copying]
                nbytes = version.arrangement.summary.nbytes
                yield KeyReport(
                    name, version.number, nbytes, [*dict.fromkeys(holders)], key.readers
                )

    def _record_of(self, name: str) -> KeyRecord:
        if name not in self._keys:
            self._keys[name] = KeyRecord(name, self._last_numbers.pop(name, 0))
            self._unsettled[self._keys[name]] = None
        return self._keys[name]

    def _forget(self, key: KeyRecord) -> None:
        del self._keys[key.name]
        self._tell_of_end(key)
        if key.transient:
            self._last_transient = max(self._last_transient, key.number)
        elif key.number:
            self._last_numbers[key.name] = key.number

    def _tell_of_end(self, key: KeyRecord) -> list[str]:
        """Has the key's users drop their spare snapshots and their plans, and returns them."""
        users = sorted(key.users)
        for member in users:
            self._owner.post(member, Release(key.name, (), unpublished=True))
        return users

    def _resume(self) -> None:
        while self.meetings.woken:
            self._attempt(self.meetings.woken.popleft())

    def _attempt(self, asked: Asked) -> None:
        key, meeting = self._record_of(asked.request.key), asked.meeting
        try:
            outcome = self._answer_together(key, asked)
        except NotYet:
            self._ranks_wait |= meeting.call.size > 1
            if key.explaining:
                self._unsettled[key] = None
            return meeting.parked.append(asked)
        except RaymeshError as error:
            outcome = error.with_traceback(None)
            key.waiting.pop(meeting, None)
            self._unsettled[key] = None
            self.meetings.end(meeting, error)
        self._owner.answer(asked.ticket, outcome)

    def _answer_together(self, key: KeyRecord, asked: Asked) -> Any:
        meeting = asked.meeting
        match request := asked.request:
            case requests.Locate():
                return self._locate(key, meeting, request)
            case requests.Leave():
                return self._leave(key, meeting, asked.member, request)
            case requests.Propose():
                return self._propose(key, meeting, request)
            case requests.Settle():
                summary = meeting.gather(request.round.rank, _SETTLING, request.summary)[0]
                meeting.results[_SETTLING] = summary
                return summary.probes.get(request.round.rank)
            case requests.Announce():
                return self._announce(key, meeting, request)
            case requests.Agree():
                votes = meeting.gather(request.round.rank, request.step, request.ready)
                if request.step not in meeting.results:
                    meeting.results[request.step] = all(votes)
                return meeting.results[request.step]

    def _answer_at_once(self, key: KeyRecord, member: str, request: requests.Request[Any]) -> Any:
        match request:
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
            case requests.EndTakeover():
                return self._evacuation.end(key, member, request)
        raise TypeError(f"the directory has no answer to {request!r}")

    def _propose(
        self, key: KeyRecord, meeting: Meeting, request: requests.Propose
    ) -> requests.Proposed:
        rank = request.round.rank
        layouts = meeting.gather(rank, 0, self._intern(request.layout))
        if 0 not in meeting.results:
            meeting.results[0] = key.arrangement_like(layouts, together=True)
        if known := meeting.results[0]:
            return requests.Proposed(False, (), known.summary.probes.get(rank))
        digests = () if rank else tuple([each.digest for each in layouts])
        return requests.Proposed(True, digests, None)

    def _announce(
        self, key: KeyRecord, meeting: Meeting, request: Announce
    ) -> tuple[int, tuple[str, ...]]:
        """A second step, so that a rank that has died since it proposed is waited for in vain."""
        arrivals = meeting.gather(request.round.rank, 1, request)
        if 1 not in meeting.results:
            for holder in (each.part.holding.holder for each in arrivals):
                if holder.id in self._evacuation.handed_over and not request.transient:
                    raise TransportError(f"{holder} can't publish, since it is leaving its node")
            meeting.results[1] = self._add_version(key, meeting, arrivals)
            key.announced = {s: a for s, a in key.announced.items() if a[0] > key.number - 8}
            key.announced |= meeting.results[1]
            self.meetings.end(meeting)
        answer: tuple[int, tuple[str, ...]] = meeting.results[1][request.part.holding.snapshot]
        return answer

    def _add_version(
        self, key: KeyRecord, meeting: Meeting, arrivals: list[Announce]
    ) -> dict[str, tuple[int, tuple[str, ...]]]:
        first, parts = arrivals[0], tuple([each.part for each in arrivals])
        together = first.layout is None
        if first.layout is None:
            layouts = [layout for _, layout in sorted(meeting.steps[0].items())]
            arrangement = meeting.results[0]
        else:
            layouts = [self._intern(first.layout)]
            arrangement = key.arrangement_like(layouts, together=False)
        if arrangement is None:
            summary = first.summary or meeting.results[_SETTLING]
            arrangement = Arrangement(layouts, together, summary)
        compare(key.name, arrangement.summary.comparisons, [each.samples for each in arrivals])
        needed = arrangement.summary.owners.union(requests.distinct_skeletons(parts))
        if key.newest:
            key.newest.replaced_at = self._owner.now
        key.transient = first.transient
        # A member may still have a snapshot of a forgotten key, so no number is used twice.
        key.number = max(key.number, self._last_transient if key.transient else 0) + 1
        version = VersionRecord(key.number, parts, arrangement, needed)
        key.newest = key.versions[key.number] = version
        key.loss, key.replaced = None, False
        key.wake()
        released = self._drop_unused(key, told=version.publishers)
        for rank in set(range(len(parts))) - needed:
            released[parts[rank].holding.holder.id].append(parts[rank].holding.snapshot)
        holdings = [part.holding for part in parts]
        return {each.snapshot: (key.number, (*released[each.holder.id],)) for each in holdings}

    def _locate(self, key: KeyRecord, meeting: Meeting, request: requests.Locate) -> Located:
        arrivals = meeting.gather(request.round.rank, request.step, request)
        if request.step not in meeting.results:
            meeting.results[request.step] = key.version_for(meeting, arrivals, self._owner.now)
            meeting.wake()
        located: Located = meeting.results[request.step].describe(request.host, request.unreachable)
        return located

    def _leave(self, key: KeyRecord, meeting: Meeting, member: str, leave: requests.Leave) -> None:
        assert isinstance(leave.outcome, int)
        meeting.gather(leave.round.rank, _LAST_STEP, None)
        if member in key.users:
            key.readers[member] = max(leave.outcome, key.readers.get(member, 0))
        if _LAST_STEP not in meeting.results:
            meeting.results[_LAST_STEP] = None
            self.meetings.end(meeting)
            for version in key.versions.values():
                version.readers.discard(meeting)
            self._drop_unused(key)

    def _begin_copy(self, key: KeyRecord, request: requests.BeginCopy) -> Any:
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
            version.begin_copy(request, base, load, self._slow)
        return version.copies[request.holding.snapshot].sources

    def _end_copy(self, key: KeyRecord, request: requests.EndCopy) -> None:
        self._slow |= dict.fromkeys(request.slow, self._owner.now)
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
            for old in earlier.copies_of(keeper):
                if old.complete and old.holding.layout == share:
                    del earlier.copies[old.holding.snapshot]
                    self._owner.post(keeper, Release(key.name, (old.holding.snapshot,)))
        self._drop_unused(key)

    def _drop_unused(
        self, key: KeyRecord, told: Collection[str] = ()
    ) -> defaultdict[str, list[str]]:
        """Returns the snapshots that are free now. Members in `told` get that as an answer."""
        self._unsettled[key] = None
        key.calls = set(filter(self.meetings.is_open, key.calls))
        released = key.drop_unused(self._owner.now)
        for member, snapshots in released.items():
            if member not in told:
                self._owner.post(member, Release(key.name, tuple(snapshots)))
        for ticket, last in list(key.unpublishing.items()):
            if all(number > last for number in key.versions):
                del key.unpublishing[ticket]
                if key.newest is None:
                    key.readers, key.announced = {}, {}
                users = self._tell_of_end(key)
                if key.is_idle:
                    key.users.clear()
                if ticket is not None:
                    self._owner.answer(ticket, None, after=users)
        return released

    def _intern(self, document: Document) -> Document:
        return self._documents.setdefault(document.digest, document)
