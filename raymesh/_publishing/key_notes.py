"""What the directory notes of a key, for the coordinator's next life.

A version must be found again even if its publisher dies meanwhile, and only copies are left. So the
notes list the versions. Whoever holds or reads something of them reports that itself.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from raymesh._publishing.keys import KeyRecord
from raymesh._publishing.requests import Listed
from raymesh._publishing.versions import Arrangement, PartPlaces, VersionRecord
from raymesh._values.documents import Document
from raymesh.errors import MemberLostError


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


def note_of(key: KeyRecord) -> KeyNote:
    return KeyNote(
        key.number,
        key.newest.number if key.newest else 0,
        tuple([_version_note(each) for each in key.versions.values()]),
        key.transient,
        key.loss,
        key.replaced,
        {member: set(snapshots) for member, snapshots in key.retracted.items()},
    )


def layouts_of(arrangements: Iterable[Arrangement]) -> dict[str, Document]:
    return {layout.digest: layout for each in arrangements for layout in each.layouts}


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
