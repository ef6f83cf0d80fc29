"""What the parts of one member's publishing share."""

import weakref

from raymesh._event_loop import on_loop
from raymesh._link import Link
from raymesh._memory.segments import Segment
from raymesh._memory.shared import memory_domain
from raymesh._publishing.holdings import Holdings
from raymesh._publishing.neighbours import Neighbours
from raymesh._publishing.plan_cache import PlanCache
from raymesh._publishing.protocol import Holding, Unmap
from raymesh._publishing.requests import VersionInfo
from raymesh._publishing.snapshots import Snapshot, SnapshotStore
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._messaging.peer import Peer


class PublishingState:
    def __init__(self, endpoint: Endpoint, directory: Link) -> None:
        self.endpoint = endpoint
        self.tasks = endpoint.tasks
        self.directory = directory
        self.host = memory_domain() or endpoint.local.address.id
        """The same for members that can share memory."""
        self.store = SnapshotStore(lambda segment: on_loop(endpoint.loop, self._unmap, segment))
        self.plans = PlanCache(directory)
        self.holdings = Holdings(self.store, self.plans)
        directory.ledgers.append(self.holdings)
        self.neighbours = Neighbours(endpoint, self.store)
        self.mappers: weakref.WeakKeyDictionary[Segment, weakref.WeakSet[Peer]]
        self.mappers = weakref.WeakKeyDictionary()

    def holding(self, snapshot: Snapshot) -> Holding:
        segment = snapshot.segment
        shared = None if segment.descriptor is None else segment.id
        return Holding(self.endpoint.local.address, self.host, snapshot.id, shared, snapshot.layout)

    def near_parts(self, version: VersionInfo) -> frozenset[int]:
        here = (rank for rank, part in enumerate(version.parts) if part.holding.host == self.host)
        return frozenset(here) - version.missing

    def _unmap(self, segment: Segment) -> None:
        for peer in self.mappers.pop(segment, ()):
            peer.post_when_connected(Unmap(segment.id))
