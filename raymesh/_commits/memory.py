"""The snapshots of a holder's commits. Commit N+1 reuses the memory of commit N-1."""

import contextlib
from collections.abc import Iterator

from raymesh._memory.segments import BorrowedSegment, new_stamp
from raymesh._publishing.plan_cache import Outdated
from raymesh._publishing.snapshots import Snapshot, SnapshotStore

KEY = ""
"""In the store, where no published key is empty."""
_SLACK = 1.05


class CommitMemory:
    """Any thread may call it."""

    def __init__(self, store: SnapshotStore, key: str) -> None:
        self._key = key
        self.kept: int | None = None
        self._latest = 0
        self._store = store

    @contextlib.contextmanager
    def filling(self, commit: int | None, size: int) -> Iterator[Snapshot]:
        """A new snapshot. It is freed if the block fails, or if it is for no commit."""
        spares = [each for each in self._store.of_key(self._key) if each.is_spare]
        fitting = [each for each in spares if size <= each.segment.size <= _SLACK * size]
        if not fitting:
            self._free(spares)
        slot = fitting[0].slot if fitting else new_stamp()
        snapshot = self._store.allocate(self._key, slot, "", size)
        try:
            yield snapshot
            if commit is not None:
                self.assign(snapshot, commit)
        except BaseException:
            snapshot.version = 0
            raise
        finally:
            if not snapshot.version:  # A receive that was cut short may still write to it.
                self._free([snapshot])
            self._store.done(snapshot)

    def assign(self, snapshot: Snapshot, commit: int) -> None:
        """For a snapshot that is still `filling`."""
        snapshot.version = commit
        if self._is_over(commit):
            raise Outdated

    def adopt(self, commit: int, name: str, segment: BorrowedSegment) -> Snapshot:
        """It keeps its name, since readers check the stamp in its memory against that."""
        snapshot = Snapshot(name, self._key, new_stamp(), "", segment, commit, 0, reusable=False)
        self._store.add(snapshot)
        if self._is_over(commit):
            self._free([snapshot])
            raise Outdated
        return snapshot

    def keep_only(self, commit: int | None, latest: int) -> None:
        if latest < self._latest:
            return
        self.kept, self._latest = commit, latest
        snapshots = [each for each in self._store.of_key(self._key) if each.version]
        over = [each for each in snapshots if self._is_over(each.version)]
        spares = sum(each.version == commit for each in snapshots)
        over.sort(key=lambda each: -each.version)
        self._store.release([each.id for each in over[:spares]], lasting=True)
        self._free(over[spares:])

    def _is_over(self, commit: int) -> bool:
        return commit <= self._latest and commit != self.kept

    def _free(self, snapshots: list[Snapshot]) -> None:
        for snapshot in snapshots:
            snapshot.reusable = False
        self._store.release([each.id for each in snapshots])
