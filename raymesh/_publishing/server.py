"""Answers other members' requests for the snapshots that this one holds."""

import contextlib
import weakref

from raymesh._memory.strided import gather_views
from raymesh._publishing.keeper import Keeper
from raymesh._publishing.plan_cache import Outdated
from raymesh._publishing.snapshots import PART
from raymesh._publishing.state import PublishingState
from raymesh._publishing.streams import FrameSender, refuse
from raymesh._values.documents import Document
from raymesh._values.plan import Chunk, read_chunks
from raymesh.transport._interface import Channel, SharingChannel
from raymesh.transport._messaging.peer import Peer
from raymesh.transport._messaging.protocol import Gather, Hold, MapSegment, ReadChunks, Unmap


class SnapshotServer:
    def __init__(self, state: PublishingState, keeper: Keeper) -> None:
        self._state = state
        self._store = state.store
        self._keeper = keeper

    async def answer(self, question: Hold | Gather) -> object:
        if isinstance(question, Hold):
            return await self._keeper.hold(question)
        if (snapshot := self._store.use(question.snapshot)) is None:
            return None
        try:
            return bytes(gather_views(snapshot.segment.start, question.views))
        finally:
            self._store.done(snapshot)

    async def serve(self, peer: Peer, channel: Channel, request: ReadChunks | MapSegment) -> bool:
        if isinstance(request, ReadChunks):
            with contextlib.ExitStack() as until:
                try:
                    await self._send(channel, request, until)
                except Outdated:
                    await refuse(channel)
            return True
        segment = self._store.segment(request.segment)
        if segment is None or segment.descriptor is None:
            return False
        assert isinstance(channel, SharingChannel)
        self._state.mappers.setdefault(segment, weakref.WeakSet()).add(peer)
        channel.share(segment.descriptor)
        return True

    def on_unmap(self, peer: Peer, unmap: Unmap) -> None:
        self._state.neighbours.unmap(peer, unmap.segment)

    def on_lost(self, peer: Peer) -> None:
        self._state.neighbours.on_lost(peer)

    def trim(self) -> None:
        self._store.trim()
        self._state.plans.trim()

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
