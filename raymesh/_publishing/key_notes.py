"""What the directory notes of a key, for the coordinator's next life.

A version must be found again even if its publisher dies meanwhile, and only copies are left. So the
notes list the versions. Whoever holds or reads something of them reports that itself.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from raymesh._publishing.keys import KeyRecord
from raymesh._publishing.requests import Listed
from raymesh._publishing.versions import Arrangement, PartPlaces, VersionRecord
from raymesh._values.documents import Document
from raymesh.errors import MemberLostError

_REMEMBERED_REQUESTS = 1024


class VersionNote(NamedTuple):
    number: int
    places: PartPlaces
    needed: frozenset[int]
    together: bool
    nbytes: int
    shrunk: bool


class KeyNote(NamedTuple):
    number: int
    newest: int
    """0 if the key has no newest version."""
    versions: tuple[VersionNote, ...]
    transient: bool
    loss: MemberLostError | None
    replaced: bool
    retracted: dict[str, set[str]]


class DirectoryNotes:
    def __init__(self, note: Callable[[str, Any, Any], None]) -> None:
        self.granted_earlier: dict[str, int] = {}
        """The version that each recent `Announce` or `Unpublish` of an earlier life was about."""
        self.highest_transient = 0
        self._note = note
        self._granted: dict[str, None] = {}
        self._touched: dict[KeyRecord, None] = {}

    def restore(self, notes: Mapping[str, Mapping[Any, Any]]) -> None:
        self.granted_earlier = dict(notes["granted"])
        self._granted = dict.fromkeys(self.granted_earlier)
        self.highest_transient = notes["last transient"].get("", 0)

    def touch(self, key: KeyRecord) -> None:
        self._touched[key] = None

    def grant(self, request: str, number: int, *, is_transient: bool = False) -> None:
        """The request comes again if its answer is lost."""
        self._granted[request] = None
        self._note("granted", request, number)
        if len(self._granted) > _REMEMBERED_REQUESTS:
            del self._granted[oldest := next(iter(self._granted))]
            self._note("granted", oldest, None)
        if is_transient and number > self.highest_transient:
            self.highest_transient = number
            self._note("last transient", "", number)

    def write(self) -> None:
        """Call it before anything is sent that the last changes have led to."""
        for key in self._touched:
            is_gone = key.is_idle and (key.transient or not key.number)
            self._note("key", key.name, None if is_gone else _key_note(key))
            if (arrangements := key.arrangements()) != key.noted_arrangements:
                key.noted_arrangements = arrangements
                layouts = {one.digest: one for each in arrangements for one in each.layouts}
                self._note("layouts", key.name, layouts or None)
        self._touched.clear()


def _key_note(key: KeyRecord) -> KeyNote:
    return KeyNote(
        key.number,
        key.newest.number if key.newest else 0,
        tuple([_version_note(each) for each in key.versions.values()]),
        key.transient,
        key.loss,
        key.replaced,
        {member: set(snapshots) for member, snapshots in key.retracted.items()},
    )


def restore_key(name: str, note: KeyNote, layouts: Mapping[str, Document]) -> KeyRecord:
    key = KeyRecord(name, note.number, loss=note.loss, replaced=note.replaced)
    key.transient = note.transient
    key.retracted = {member: set(snapshots) for member, snapshots in note.retracted.items()}
    key.users.update(key.retracted)
    for number, places, needed, together, nbytes, shrunk in note.versions:
        documents = [layouts[part.holding.layout] for part in places.published]
        arrangement = key.arrangement_like(documents, together=together)
        arrangement = arrangement or Arrangement(documents, together, nbytes)
        version = VersionRecord(number, places.published, arrangement, needed, shrunk=shrunk)
        version.restore(places)
        key.newest = key.versions[number] = version
        key.announced |= {part.holding.snapshot: Listed(number, ()) for part in places.published}
        key.users.update(version.publishers, (each.holder.id for each in version.holdings()))
    key.newest = key.versions.get(note.newest)
    key.noted_arrangements = key.arrangements()
    return key


def _version_note(version: VersionRecord) -> VersionNote:
    arrangement = version.arrangement
    return VersionNote(
        version.number,
        version.part_places(),
        version.needed,
        arrangement.together,
        arrangement.nbytes,
        version.shrunk,
    )
