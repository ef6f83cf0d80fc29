"""Opens the snapshots on this host for reading: this member's own, and its neighbours'."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from raymesh._memory.addresses import start_of_buffer
from raymesh._memory.segments import MappedSegment, map_copy_on_write, private_memory
from raymesh._memory.shared import has_spare_descriptors
from raymesh._memory.strided import gather_views, scatter_views
from raymesh._publishing.plan_cache import Outdated
from raymesh._publishing.protocol import Gather, Holding, MapSegment
from raymesh._publishing.snapshots import SnapshotStore
from raymesh._values.plan import Chunk
from raymesh.errors import TransportError
from raymesh.transport._interface import Channel, SharingAbility, SharingChannel
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._messaging.peer import Peer
from raymesh.transport._messaging.pipeline import Pipeline
from raymesh.transport._net.control_socket import COUNTED_AS
from raymesh.transport._registry import probe_all


class Opened(NamedTuple):
    memory: Any
    start: int

    @property
    def size(self) -> int:
        return len(getattr(self.memory, "memory", self.memory))


class Wanted(NamedTuple):
    """What a reader takes from a snapshot of `size` bytes."""

    nbytes: int
    size: int
    chunks: Callable[[], list[Chunk]]


class Neighbours:
    def __init__(self, endpoint: Endpoint, store: SnapshotStore) -> None:
        self._endpoint = endpoint
        self._store = store
        self._mapped: dict[Peer, dict[str, tuple[MappedSegment, str]]] = {}

    async def open(
        self, holding: Holding, wanted: Wanted, until: contextlib.ExitStack, *, keep: bool = False
    ) -> Opened:
        """With `keep`, the memory is the caller's to write to, and outlasts `until`."""
        segment: Any
        if holding.holder.id == self._endpoint.local.address.id:
            if (snapshot := self._store.use(holding.snapshot)) is None:
                raise Outdated
            until.callback(self._store.done, snapshot)
            segment = snapshot.segment
        else:
            peer = self._endpoint.peer(holding.holder)
            if peer.closed:
                raise peer.error()
            if holding.segment is None or not (mapped := await self._map(peer, holding.segment)):
                return await self._gather(peer, holding, wanted)
            segment, transport = mapped
            if not segment.lock(holding.snapshot):
                self.unmap(peer, holding.segment)  # Its `Unmap` may have overtaken the mapping.
                raise Outdated
            until.callback(segment.unlock)
            peer.count(transport, 0 if keep else wanted.nbytes)
        opened = Opened(segment, segment.start)
        return for_keeps(opened, wanted) if keep else opened

    def unmap(self, peer: Peer, segment: str) -> None:
        self._mapped.get(peer, {}).pop(segment, None)

    def on_lost(self, peer: Peer) -> None:
        self._mapped.pop(peer, None)

    async def _map(self, peer: Peer, segment: str) -> tuple[MappedSegment, str] | None:
        mapped = self._mapped.setdefault(peer, {})
        if segment in mapped:
            return mapped[segment]
        if not has_spare_descriptors():
            for each in self._mapped.values():
                each.clear()  # A mapping that is being read lasts until its reader is done.
            if not has_spare_descriptors():
                return None
        abilities = probe_all(self._endpoint.local.host)
        sharing = [name for name, each in abilities.items() if isinstance(each, SharingAbility)]

        async def transfer(pipeline: Pipeline, channel: Channel) -> None:
            assert isinstance(channel, SharingChannel)
            peer.post(MapSegment(pipeline.id, segment))
            descriptor = await channel.receive_shared()
            try:
                mapped[segment] = MappedSegment(descriptor), sharing[0]
            finally:
                os.close(descriptor)

        if sharing:
            with contextlib.suppress(TransportError):
                await self._endpoint.puller(peer).use_channel(transfer, sharing[0])
        return mapped.get(segment)

    async def _gather(self, peer: Peer, holding: Holding, wanted: Wanted) -> Opened:
        """For a snapshot that is small, or can't be mapped."""
        copy = _blank(wanted)
        for chunk in wanted.chunks():
            data = await peer.ask(Gather(holding.snapshot, chunk.views))
            if data is None:
                raise Outdated
            scatter_views(memoryview(data), copy.start, chunk.views)
            peer.count(COUNTED_AS, len(data))
        return copy


def for_keeps(opened: Opened, wanted: Wanted) -> Opened:
    """The same bytes in memory that the caller may write to and keep."""
    descriptor = getattr(opened.memory, "descriptor", None)
    if descriptor is not None and has_spare_descriptors():
        memory = map_copy_on_write(descriptor)
        return Opened(memory, start_of_buffer(memory))
    copy = _blank(wanted)
    for chunk in wanted.chunks():
        scatter_views(gather_views(opened.start, chunk.views), copy.start, chunk.views)
    return copy


def _blank(wanted: Wanted) -> Opened:
    memory = private_memory(wanted.size)
    return Opened(memory, start_of_buffer(memory))
