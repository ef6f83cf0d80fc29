"""The directory of published keys, in the coordinator's core: their versions and who holds what.

It does no I/O and never waits. Ranks that call together meet first, and rank 0 asks for all.
"""

import contextlib
import weakref
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from raymesh._publishing import requests
from raymesh._publishing.evacuation import Evacuation
from raymesh._publishing.key_notes import DirectoryNotes, restore_key
from raymesh._publishing.keys import KeyRecord, OpenRead
from raymesh._publishing.requests import Announce, Listed, Located, Release, TakeOver
from raymesh._publishing.versions import Arrangement, VersionRecord
from raymesh._values.documents import Document, digest_of
from raymesh.errors import RaymeshError, TransportError
from raymesh.transport._net.address import Address

_SLOW_SECONDS = 300.0
_REMEMBERED_VERSIONS = 8
_LONGEST_DOCUMENT = 256 * 1024 * 1024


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

    def note(self, table: str, name: Any, value: Any) -> None:
        """For the coordinator's next life. `None` erases a note."""

    def is_live(self, member: str) -> bool: ...

    def loss_of(self, member: Address) -> RaymeshError:
        """The error for a member that isn't live."""

    def staying(self, group: str) -> Sequence[str]:
        """The members that a group is going to keep."""


class Directory:
    def __init__(self, owner: DirectoryOwner) -> None:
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
        self.notes = DirectoryNotes(owner.note)

    def restore(self, notes: Mapping[str, Mapping[Any, Any]]) -> None:
        """No version is dropped until `stop_awaiting`."""
        self.notes.restore(notes)
        self._last_transient = self.notes.highest_transient
        self._evacuation.handed_over.update(notes["handed over"])
        for name, note in notes["key"].items():
            layouts = {d: self._intern(each) for d, each in notes["layouts"].get(name, {}).items()}
            key = self._keys[name] = restore_key(name, note, layouts)
            key.users = set(filter(self._owner.is_live, key.users))
            self._unsettled[key] = None

    def stop_awaiting(self, groups: Collection[str]) -> None:
        """Every client has reported, or is lost. Any group but these has closed."""
        named = {key.newest.publisher.group for key in self._keys.values() if key.newest}
        named |= {key.loss.group for key in self._keys.values() if key.loss and not key.replaced}
        for group in sorted(named - {*groups, ""}):  # A driver is in no group.
            self.on_closed(group, "its group was closed")
        for key in self._keys.values():
            for version in key.versions.values():
                version.is_awaited = False
            self._drop_unused(key)

    def handle(self, ticket: int | None, member: str, request: requests.Request[Any]) -> None:
        """Without a ticket, nobody waits for the answer. A `RaymeshError` is the answer too."""
        key = self._record_of(request.key)
        if not isinstance(request, requests.EndRead):
            key.users.add(member)
        if ticket is None:
            self._answer_at_once(key, member, request)
        elif isinstance(request, requests.Locate):
            self._end_read(key, member, request.read)
            key.users.update(filter(self._owner.is_live, request.readers))
            self._attempt(key, key.begin_read(member, request, ticket))
        elif isinstance(request, requests.Unpublish):
            key.unpublish(ticket, self.notes.granted_earlier.get(request.id, key.number))
            self.notes.grant(request.id, key.unpublishing[ticket])
            self.notes.touch(key)
            self._drop_unused(key)
        else:
            self._owner.answer(ticket, self._answer_at_once(key, member, request))

    def on_lost(self, member: Address, reason: str, *, shrinking: bool) -> None:
        self._evacuation.on_lost(member.id)
        self._owner.note("handed over", member.id, None)
        self._slow.pop(member.id, None)
        for key in self._keys.values():
            if member.id in key.users:
                for number in [number for reader, number in key.reads if reader == member.id]:
                    self._end_read(key, member.id, number, error=self._owner.loss_of(member))
                key.on_lost(member.id, reason, shrinking=shrinking)
                self.notes.touch(key)
                self._drop_unused(key)
                self._resume(key)

    def on_generation(self, group: str, members: Collection[Address]) -> None:
        for member in self._evacuation.handed_over.intersection(each.id for each in members):
            self._evacuation.handed_over.remove(member)
            self._owner.note("handed over", member, None)
        for key in self._keys.values():
            if key.loss is not None and key.loss.group == group:
                key.replaced = True
                self.notes.touch(key)
            if key.newest and key.newest.stand_ins:
                self._unsettled[key] = None

    def on_closed(self, group: str, reason: str) -> None:
        for key in self._keys.values():
            key.on_closed(group, reason)
            if key.transient or key.loss:
                self.notes.touch(key)
            if key.transient or (key.loss and key.newest):
                self._drop_unused(key)
            self._resume(key)

    def evacuate(self, members: Collection[str], ticket: int | None = None) -> None:
        """Moves their parts to others. `ticket` is answered once no more can be done."""
        self._evacuation.leaving.update(members)
        for key in self._keys.values():
            if not key.users.isdisjoint(members):
                self._unsettled[key] = None
        if ticket is not None:
            self._handing_over[ticket] = members
            self._evacuation.handed_over.update(members)
            for member in members:
                self._owner.note("handed over", member, True)
            self.tick()

    @property
    def needs_tick(self) -> bool:
        return bool(self._unsettled or self._slow)

    def tick(self) -> None:
        now = self._owner.now
        self._slow = {member: at for member, at in self._slow.items() if now - at < _SLOW_SECONDS}
        for key in list(self._unsettled):
            self._resume(key)
            self._drop_unused(key)
            stranded = self._evacuation.start(key)
            if not stranded and key.drop_if_lost():
                self.notes.touch(key)
                self._tell_of_end(key)
            if not (key.is_changed or stranded or len(key.versions) > (key.newest is not None)):
                del self._unsettled[key]
                if key.is_idle:
                    self._forget(key)
        for ticket, members in list(self._handing_over.items()):
            if not self._evacuation.is_busy_for(members):
                del self._handing_over[ticket]
                self._owner.answer(ticket, None)

    def report(self) -> Iterator[KeyReport]:
        for name, key in sorted(self._keys.items()):
            if version := key.newest:
                copying = {name for name, record in version.copies.items() if not record.complete}
                holders = [h.holder.id for h in version.holdings() if h.snapshot not in copying]
                distinct = list(dict.fromkeys(holders))
                nbytes = version.arrangement.nbytes
                yield KeyReport(name, version.number, nbytes, distinct, key.readers)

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

    def _resume(self, key: KeyRecord) -> None:
        if key.is_changed:
            key.is_changed = False
            for read in list(key.waiting):
                self._attempt(key, read)

    def _attempt(self, key: KeyRecord, read: OpenRead) -> None:
        outcome: RaymeshError | list[Located]
        try:
            version = key.version_for(read, self._owner.now)
        except RaymeshError as error:
            outcome = error.with_traceback(None)
        else:
            if version is None:
                if key.is_changed:
                    self._unsettled[key] = None
                return
            outcome = [version.describe(*viewpoint) for viewpoint in read.request.viewpoints]
        del key.waiting[read]
        self._owner.answer(read.ticket, outcome)

    def _end_read(
        self,
        key: KeyRecord,
        member: str,
        name: int,
        number: int = 0,
        error: RaymeshError | None = None,
    ) -> None:
        """`number` is the version that was read, if any was."""
        if (read := key.reads.pop((member, name), None)) is None:
            return
        if read.version is not None:
            read.version.reads -= 1
        if read in key.waiting:
            del key.waiting[read]
            self._owner.answer(read.ticket, error or RaymeshError("the fetch has ended"))
        for reader in key.users.intersection(read.request.readers) if number else ():
            key.readers[reader] = max(number, key.readers.get(reader, 0))
        self._drop_unused(key)

    def _answer_at_once(self, key: KeyRecord, member: str, request: requests.Request[Any]) -> Any:
        match request:
            case Announce():
                return self._announce(key, request)
            case requests.EndRead():
                return self._end_read(key, member, request.read, request.number)
            case requests.KeyHoldings():
                return self._learn(key, member, request)
            case requests.Retract():
                self.notes.touch(key)
                if request.snapshot not in key.announced:
                    key.retracted.setdefault(member, set()).add(request.snapshot)
                return key.announced.get(request.snapshot)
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
                return self._end_copy(key, member, request)
            case requests.EndTakeover():
                self.notes.touch(key)
                return self._evacuation.end(key, member, request)
        raise TypeError(f"the directory has no answer to {request!r}")

    def _learn(self, key: KeyRecord, member: str, held: requests.KeyHoldings) -> None:
        awaited = {number: each for number, each in key.versions.items() if each.is_awaited}
        if held.last_read and key.versions:
            key.readers[member] = held.last_read
        for request, number in held.reads:
            if (version := awaited.get(number)) and (member, request.read) not in key.reads:
                key.reads[member, request.read] = OpenRead(request, -1, None, version)
                version.reads += 1
        released = [name for name in held.parts if not key.has_part(member, name)]
        for copy in held.copies:
            if version := awaited.get(copy.request.number):
                version.restore_copy(copy._replace(request=self._with_known(copy.request)))
            else:
                released.append(copy.request.holding.snapshot)
        if released:  # The last life's word has been lost.
            self._owner.post(member, Release(key.name, tuple(released)))
        self._unsettled[key] = None

    def _announce(self, key: KeyRecord, request: Announce) -> list[Listed]:
        self._unsettled[key] = None
        holdings = [part.holding for part in request.parts]
        if number := self.notes.granted_earlier.get(
            holdings[0].snapshot
        ):  # The answer has been lost.
            return [
                Listed(number, () if key.has_part(holder.id, snapshot) else (snapshot,))
                for holder, _, snapshot, _, _ in holdings
            ]
        for holder, _, snapshot, _, _ in holdings:
            if not self._owner.is_live(holder.id):
                raise self._owner.loss_of(holder)
            if snapshot in key.retracted.get(holder.id, ()):
                raise TransportError(f"the publish of {holder} has failed")
            if holder.id in self._evacuation.handed_over and not request.transient:
                raise TransportError(f"{holder} can't publish, since it is leaving its node")
        layouts = list(map(self._intern, request.layouts))
        arrangement = key.arrangement_like(layouts, together=request.together)
        arrangement = arrangement or Arrangement(layouts, request.together, request.nbytes)
        needed = request.owners.union(requests.distinct_skeletons(request.parts))
        # A member may still have a snapshot of a forgotten key, so no number is used twice.
        number = max(key.number, self._last_transient if request.transient else 0) + 1
        version = VersionRecord(number, request.parts, arrangement, needed)
        key.add_version(version, self._owner.now, transient=request.transient)
        self.notes.touch(key)
        self.notes.grant(holdings[0].snapshot, number, is_transient=request.transient)
        released = self._drop_unused(key, told=version.publishers)
        self._resume(key)
        answers = []
        for rank, holding in enumerate(holdings):
            unneeded = () if rank in needed else (holding.snapshot,)
            answers.append(Listed(number, (*released[holding.holder.id], *unneeded)))
        oldest = number - _REMEMBERED_VERSIONS
        key.announced = {name: each for name, each in key.announced.items() if each.number > oldest}
        key.announced.update(zip((each.snapshot for each in holdings), answers, strict=True))
        return answers

    def _begin_copy(self, key: KeyRecord, request: requests.BeginCopy) -> Any:
        if (version := key.versions.get(request.number)) is None:
            return None
        if request.holding.snapshot not in version.copies:
            shares = version.arrangement.hosts[request.holding.host]
            if request.holding.layout not in shares.keepers:
                return None  # A neighbour has replaced the share, which a reader may have missed.
            request = self._with_known(request)
            load: Counter[str] = Counter()
            for each in key.versions.values():
                each.count_load(load)
            base = request.base if key.sparse and request.base in key.versions else 0
            version.begin_copy(request, base, load, self._slow)
        return version.copies[request.holding.snapshot].sources

    def _with_known(self, request: requests.BeginCopy) -> requests.BeginCopy:
        selections = [s._replace(document=self._intern(s.document)) for s in request.selections]
        return replace(request, share=self._intern(request.share), selections=tuple(selections))

    def _end_copy(self, key: KeyRecord, keeper: str, request: requests.EndCopy) -> None:
        self._slow |= dict.fromkeys(filter(self._owner.is_live, request.slow), self._owner.now)
        key.sparse = key.sparse if request.sparse is None else request.sparse
        version = key.versions.get(request.number)
        record = version.copies.get(request.snapshot) if version else None
        if version is None or record is None or record.holding.holder.id != keeper:
            return
        if request.complete:
            record.end(wants_deltas=request.wants_deltas)
        else:
            del version.copies[request.snapshot]
        for earlier in [each for each in key.versions.values() if each.number < version.number]:
            for old in earlier.copies_of(keeper):
                if old.complete and old.holding.layout == record.holding.layout:
                    del earlier.copies[old.holding.snapshot]
                    self._owner.post(keeper, Release(key.name, (old.holding.snapshot,)))
        self._drop_unused(key)

    def _drop_unused(
        self, key: KeyRecord, told: Collection[str] = ()
    ) -> defaultdict[str, list[str]]:
        """Returns the snapshots that are free now. Members in `told` get that as an answer."""
        self._unsettled[key] = None
        before = len(key.versions)
        released = key.drop_unused(self._owner.now)
        if len(key.versions) != before:
            self.notes.touch(key)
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
        """A guest may have given this digest to other bytes, and those must not be passed on."""
        known = self._documents.setdefault(document.digest, document)
        if known.data == document.data:
            return known
        with contextlib.suppress(zlib.error):
            content = zlib.decompressobj().decompress(known.data, _LONGEST_DOCUMENT)
            if digest_of(content) == known.digest:
                return known
        self._documents[document.digest] = document
        return document
