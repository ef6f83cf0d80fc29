"""Answers other members' requests for the snapshots that this one holds."""

import contextlib
import weakref

from raymesh._memory.strided import gather_views
from raymesh._publishing.keeper import Keeper
from raymesh._publishing.plan_cache import Outdated
from raymesh._publishing.protocol import CopyShare, Gather, MapSegment, ReadChunks, Unmap
from raymesh._publishing.snapshots import PART
from raymesh._publishing.state import PublishingState
from raymesh._publishing.streams import FrameSender, refuse
from raymesh._values.documents import Document
from raymesh._values.plan import Chunk, read_chunks
from raymesh.transport._interface import Channel, SharingChannel
from raymesh.transport._messaging.peer import Peer
from raymesh.transport._messaging.switchboard import Service


class SnapshotServer(Service):
    def __init__(self, state: PublishingState, keeper: Keeper) -> None:
        self._state = state
        self._store = state.store
        endpoint = state.endpoint
        endpoint.services.append(self)
        endpoint.answer(CopyShare, lambda _, order: keeper.copy(order))
        endpoint.answer(Gather, self._gather)
        endpoint.handle(Unmap, lambda peer, unmap: state.neighbours.unmap(peer, unmap.segment))
        endpoint.serve_on_channel(ReadChunks, self._read_chunks)
        endpoint.serve_on_channel(MapSegment, self._share_segment)

    def on_disconnected(self, peer: Peer) -> None:
        self._state.neighbours.on_lost(peer)

    def on_tick(self) -> None:
        self._store.trim()
        self._state.plans.trim()

    def _gather(self, _peer: Peer, gather: Gather) -> bytes | None:
        if (snapshot := self._store.use(gather.snapshot)) is None:
            return None
        try:
            return bytes(gather_views(snapshot.segment.start, gather.views))
        finally:
            self._store.done(snapshot)

    async def _read_chunks(self, _peer: Peer, channel: Channel, read: ReadChunks) -> bool:
        with contextlib.ExitStack() as until:
            try:
                await self._send(channel, read, until)
            except Outdated:
                await refuse(channel)
        return True

    async def _share_segment(self, peer: Peer, channel: Channel, request: MapSegment) -> bool:
        segment = self._store.segment(request.segment)
        if segment is None or segment.descriptor is None:
            return False
        assert isinstance(channel, SharingChannel)
        self._state.mappers.setdefault(segment, weakref.WeakSet()).add(peer)
        channel.share(segment.descriptor)
        return True

    async def _send(self, channel: Channel, read: ReadChunks, until: contextlib.ExitStack) -> None:
        if (snapshot := self._store.use(read.snapshot)) is None:
            raise Outdated
        until.callback(self._store.done, snapshot)
        if inflow := snapshot.inflows.get(read.selection):
            return await FrameSender(channel, read, snapshot.segment, inflow.chunks).relay(inflow)
        base = None
        if read.base and snapshot.slot == PART:
            base = self._store.use_newest(read.key, PART, range(read.base, read.base + 1))
            if base:
                until.callback(self._store.done, base)
        sender = FrameSender(channel, read, snapshot.segment, await self._chunks(read))
        await sender.send_own(base.segment if base and base.layout == snapshot.layout else None)

    async def _chunks(self, read: ReadChunks) -> list[Chunk]:
        cache = self._state.plans[read.key]
        known: list[Chunk] | None = cache.selections.get(read.selection)
        if known is not None:
            return known
        document = Document(read.selection, read.document)
        if not read.document:
            (document,) = await cache.documents((read.selection,))
        return await cache.selections.compute_aside(read.selection, lambda: read_chunks(document))
