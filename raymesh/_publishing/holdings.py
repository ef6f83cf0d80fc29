"""What a client has of published keys, which it reports to a coordinator that has come back."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from raymesh._link import Ledger
from raymesh._publishing.deltas import FAST_LINK
from raymesh._publishing.plan_cache import PlanCache
from raymesh._publishing.requests import BeginCopy, HeldCopy, HeldRead, KeyHoldings, Locate
from raymesh._publishing.snapshots import Snapshot, SnapshotStore
from raymesh.transport._messaging.protocol import Question


class Holdings(Ledger):
    def __init__(self, store: SnapshotStore, plans: PlanCache) -> None:
        self._store = store
        self._plans = plans
        self._reads: dict[int, HeldRead] = {}
        """One that waits for its version has the number 0."""

    def begin_read(self, request: Locate) -> None:
        self._reads[request.read] = HeldRead(request, 0)

    def end_read(self, read: int) -> None:
        self._reads.pop(read, None)

    def on_answer(self, question: Question[Any], result: Any) -> None:
        if isinstance(question, Locate) and not self.is_moot(question):
            number = question.number or result[0].version.number
            self._reads[question.read] = HeldRead(question, number)
        elif isinstance(question, BeginCopy):
            snapshot = self._store.find(question.holding.snapshot)
            if snapshot is not None and result is not None:
                snapshot.copy = question

    def is_moot(self, question: Question[Any]) -> bool:
        if not isinstance(question, Locate):
            return False
        read = self._reads.get(question.read)
        return read is None or read.request is not question

    def report(self, unread: Sequence[Any]) -> Iterator[KeyHoldings]:
        snapshots: defaultdict[str, list[Snapshot]] = defaultdict(list)
        for snapshot in self._store.unreleased():
            if snapshot.is_listed or snapshot.copy:
                snapshots[snapshot.key].append(snapshot)
        reads: defaultdict[str, list[HeldRead]] = defaultdict(list)
        for read in self._reads.values():
            if read.number:
                reads[read.request.key].append(read)
        caches = self._plans.in_use()
        for key in {*snapshots, *reads, *caches}:
            cache = caches.get(key)
            is_slow = bool(cache and cache.link_rate and cache.link_rate < FAST_LINK)
            held = snapshots[key]
            yield KeyHoldings(
                key,
                parts=tuple(each.id for each in held if each.is_listed),
                copies=tuple(HeldCopy(s.copy, s.version > 0, is_slow) for s in held if s.copy),
                reads=tuple(reads[key]),
                last_read=cache.last_read if cache else 0,
            )
