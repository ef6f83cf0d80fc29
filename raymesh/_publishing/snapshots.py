"""The snapshots that a member holds, and the reuse of their memory. Any thread may call it."""

import math
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from raymesh._memory.segments import Segment, new_stamp
from raymesh._publishing.requests import BeginCopy

PART = "part"
"""The slot of a member's own published values. A share's slot is its layout's digest."""
_SPARE_SECONDS = 30.0


@dataclass(eq=False)
class Snapshot:
    """A part that this member has published, or its copy of a share."""

    id: str
    key: str
    slot: str
    layout: str
    segment: Segment
    version: int = 0
    """Set once it is complete."""
    users: int = 1
    released_at: float | None = None
    """From then on it is a spare, which stays readable until its memory is needed."""
    reusable: bool = True
    inflows: dict[str, Any] = field(default_factory=dict)
    """By selection, what it relays."""
    is_listed: bool = False
    """Whether the directory has it as a part."""
    copy: BeginCopy | None = None
    """The request by which the directory has it as a copy."""

    @property
    def is_spare(self) -> bool:
        return self.released_at is not None and not self.users


class SnapshotStore:
    def __init__(self, on_discard: Callable[[Segment], None]) -> None:
        self._on_discard = on_discard
        self._snapshots: dict[str, Snapshot] = {}
        self._slots: dict[tuple[str, str], list[Snapshot]] = {}
        self._segments: dict[str, Segment] = {}
        self._lock = threading.RLock()

    def allocate(
        self, key: str, slot: str, layout: str, size: int, over: Snapshot | None = None
    ) -> Snapshot:
        """A new snapshot with the caller as its user, in a spare's memory if there is one.

        `over` is a snapshot that the caller uses, and would rather overwrite.
        """
        name, segment = new_stamp(), None
        with self._lock:
            spares = [each for each in self._slots.get((key, slot), ()) if each.is_spare]
            if over and over.users == 1 and over.reusable and over.segment.stamp(name):
                segment = self._remove(over)
            for spare in spares:
                memory = self._remove(spare)
                fits = spare.reusable and size <= memory.size <= 2 * size
                if segment is None and fits and memory.stamp(name):
                    segment = memory
                else:
                    self._discard(memory)
        if segment is None:
            segment = Segment(size)
            segment.stamp(name)
        snapshot = Snapshot(name, key, slot, layout, segment)
        self.add(snapshot)
        return snapshot

    def add(self, snapshot: Snapshot) -> None:
        with self._lock:
            self._snapshots[snapshot.id] = snapshot
            self._segments[snapshot.segment.id] = snapshot.segment
            self._slots.setdefault((snapshot.key, snapshot.slot), []).append(snapshot)

    def use(self, name: str) -> Snapshot | None:
        """Nothing overwrites it until `done`."""
        with self._lock:
            if snapshot := self._snapshots.get(name):
                snapshot.users += 1
            return snapshot

    def use_newest(self, key: str, slot: str, versions: range) -> Snapshot | None:
        with self._lock:
            found = [each for each in self._slots.get((key, slot), ()) if each.version in versions]
            return self.use(max(found, key=lambda each: each.version).id) if found else None

    def done(self, snapshot: Snapshot) -> None:
        with self._lock:
            snapshot.users -= 1
            self._keep_one_spare(snapshot)

    def find(self, name: str) -> Snapshot | None:
        return self._snapshots.get(name)

    def unreleased(self) -> list[Snapshot]:
        with self._lock:
            return [each for each in self._snapshots.values() if each.released_at is None]

    def of_key(self, key: str) -> list[Snapshot]:
        with self._lock:
            return [each for each in self._snapshots.values() if each.key == key]

    def release(self, names: Iterable[str], *, lasting: bool = False) -> None:
        """A `lasting` spare stays however long it isn't needed."""
        with self._lock:
            for name in names:
                if snapshot := self._snapshots.get(name):
                    snapshot.released_at = math.inf if lasting else time.monotonic()
                    self._keep_one_spare(snapshot)

    def drop_spares(self, key: str) -> None:
        with self._lock:
            for snapshot in list(self._snapshots.values()):
                if snapshot.key == key and snapshot.released_at is not None:
                    snapshot.reusable = False
                    self._keep_one_spare(snapshot)

    def close(self) -> None:
        """Each snapshot is freed as soon as its last user is done."""
        with self._lock:
            for snapshot in self._snapshots.values():
                snapshot.reusable = False
            self.release(list(self._snapshots))

    def segment(self, name: str) -> Segment | None:
        return self._segments.get(name)

    def trim(self) -> None:
        with self._lock:
            for snapshot in [each for each in self._snapshots.values() if each.is_spare]:
                if time.monotonic() - (snapshot.released_at or 0) > _SPARE_SECONDS:
                    self._discard(self._remove(snapshot))

    def _keep_one_spare(self, beside: Snapshot) -> None:
        spares = [each for each in self._slots.get((beside.key, beside.slot), ()) if each.is_spare]
        kept = [each for each in spares if each.reusable][-1:]
        for spare in spares:
            if spare not in kept:
                self._discard(self._remove(spare))

    def _discard(self, segment: Segment) -> None:
        self._segments.pop(segment.id, None)
        segment.free()
        self._on_discard(segment)

    def _remove(self, snapshot: Snapshot) -> Segment:
        del self._snapshots[snapshot.id]
        slot = self._slots[snapshot.key, snapshot.slot]
        slot.remove(snapshot)
        if not slot:
            del self._slots[snapshot.key, snapshot.slot]
        return snapshot.segment
