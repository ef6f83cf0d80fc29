"""The sending side. Small messages are pushed; others are offered, and their receiver pulls."""

import asyncio
import itertools
import os
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from raymesh._event_loop import on_loop
from raymesh._future import FINISHED, Future, fail, finish
from raymesh._memory.addresses import writable_views
from raymesh._memory.devices import wait_for_events
from raymesh._memory.shared import reserve
from raymesh._values.packed import Head, PackedValue
from raymesh._values.staging import Item, Staged, readable
from raymesh.errors import RaymeshError
from raymesh.transport._interface import Channel, SharingChannel, WideningChannel
from raymesh.transport._messaging import push_ring
from raymesh.transport._messaging.flow_control import CREDIT, MESSAGE_OVERHEAD
from raymesh.transport._messaging.frozen import FrozenValue
from raymesh.transport._messaging.negotiation import SMALL_MESSAGE
from raymesh.transport._messaging.open_offers import open_offer
from raymesh.transport._messaging.peer import Peer
from raymesh.transport._messaging.protocol import (
    HEAD,
    RING,
    ChannelEnded,
    ChannelRequest,
    CloseChannel,
    Done,
    HeadSizes,
    Offer,
    Pull,
    Push,
    RingClosed,
    RingMapped,
    Sent,
    Terms,
    Withdraw,
)
from raymesh.transport._messaging.state import LocalState
from raymesh.transport._messaging.windows import send_windows
from raymesh.transport._net.stream import Stream
from raymesh.transport._registry import only_if_named

_MAX_HEAD = 1024 * 1024
_PUSHED_OVER_SOCKETS = 256 * 1024
"""Where a pull would take a socket too, its round trips cost more than copying this much."""

ChannelHandler = Callable[[Peer, Channel, Any], Awaitable[bool]]
"""Answers a request on a channel, and returns whether the channel stays open."""


def frozen_if_small(local: LocalState, packed: PackedValue) -> PackedValue:
    """Few bytes cost nothing to copy, so their sender needn't wait before it changes them."""
    manifest = packed.manifest
    is_small = 0 < manifest.nbytes <= SMALL_MESSAGE and manifest.on_host and not packed.buffers
    return local.freezer.freeze(packed) if is_small else packed


@dataclass
class PendingOffer:
    peer: Peer
    packed: PackedValue
    outcome: Future[None]
    generation: int | None = None
    forced: str | None = None
    server: "asyncio.Task[None] | None" = None


@dataclass
class _Server:
    """The sending end of one channel."""

    peer: Peer
    task: "asyncio.Task[None]"
    requests: "asyncio.Queue[Any]" = field(default_factory=asyncio.Queue)
    channel: Channel | None = None


class Outbox:
    def __init__(self, local: LocalState) -> None:
        self._local = local
        self._loop = asyncio.get_running_loop()
        self._offers: dict[int, PendingOffer] = {}
        self._numbers = itertools.count()
        self._servers: dict[str, _Server] = {}
        self._sharing: dict[Peer, SharingChannel] = {}
        """For each peer that has one, an open channel."""
        self.channel_handlers: dict[type, ChannelHandler] = {}

    def send(
        self,
        peer: Peer,
        packed: PackedValue,
        tag: Hashable,
        generation: int | None,
        call: str,
        forced: str | None,
        caller: Future[None] | None = None,
    ) -> Future[None]:
        """`caller` is the pinned future of another thread, which may cancel it at any moment."""
        if caller is not None and not packed.is_intact():
            return FINISHED
        head, manifest, ring = packed.head, packed.manifest, peer.outgoing_ring
        nbytes = manifest.nbytes
        cost = len(head[0]) + len(head[1]) + nbytes + MESSAGE_OVERHEAD
        unread = peer.credit.outstanding
        is_plain = manifest.on_host and not packed.buffers and cost - nbytes <= SMALL_MESSAGE
        data: bytes | int | None = None
        if is_plain and unread + cost <= CREDIT:
            if nbytes <= peer.largest_push and forced is None:
                data = b"".join(readable(packed.carried())) if nbytes else b""
            elif ring and ring.mapped and peer.writing and forced in (None, ring.transport):
                data = ring.room_for(nbytes, unread)
                if data is not None:
                    ring.put(readable(packed.carried()), data)
        if data is None:
            outcome: Future[None] = Future()
            if caller is None:
                packed = frozen_if_small(self._local, packed)
            number = self._offer(PendingOffer(peer, packed, caller or outcome, generation, forced))
            staged = Staged in map(type, packed.items)
            pending = not all(event.query() for event in packed.events)
            opt_in = [] if manifest.on_host else only_if_named(self._local.host)
            shared = packed.place if isinstance(packed, FrozenValue) else None
            suits_a_ring = is_plain and cost <= push_ring.LARGEST
            ring_size = push_ring.next_size(ring, unread + cost) if suits_a_ring else 0
            sharing = self._sharing.get(peer) if manifest.on_host else None
            opened = open_offer(sharing, packed, caller or outcome) if sharing else None
            terms = Terms(number, forced, staged, pending, opt_in, shared, ring_size, opened)
            peer.post(Offer(tag, generation, call, _head_or_sizes(packed), terms))
            if opened:
                self._local.busy_poll.expect(nbytes)
            if caller is None:
                packed.pin(outcome)  # While the offer is on its way.
            return caller or outcome
        if caller is not None and caller.done():  # Its later writes may be in the copy.
            return FINISHED
        if ring and type(data) is int:
            ring.keep(data, nbytes, unread)
        return peer.post(Push(tag, generation, call, head, data, peer.credit.spend(cost), cost))

    def _offer(self, offer: PendingOffer) -> int:
        """Let the peer pull the value until it says that it is done."""
        number = next(self._numbers)
        self._offers[number] = offer
        offer.outcome.add_done_callback(lambda _: on_loop(self._loop, self._withdraw, number))
        return number

    async def until_ready(self, number: int) -> None:
        if offer := self._offers.get(number):
            await wait_for_events(offer.packed.events)

    def is_sending_to(self, peer: Peer) -> bool:
        return any(offer.peer is peer for offer in self._offers.values())

    def enter_generation(self, generation: int, error: Exception) -> None:
        for offer in list(self._offers.values()):
            if offer.generation is not None and offer.generation < generation:
                fail(offer.outcome, error)

    def on_lost(self, peer: Peer) -> None:
        self.fail(peer, peer.error())
        for server in self._servers.values():
            if server.peer is peer:
                server.task.cancel()

    def fail(self, peer: Peer, error: RaymeshError) -> None:
        """End the messages on offer to the peer."""
        for offer in list(self._offers.values()):
            if offer.peer is peer:
                fail(offer.outcome, error)

    def trim(self, peer: Peer) -> None:
        if ring := peer.outgoing_ring:
            ring.idle_ticks += 1
            if ring.idle_ticks >= push_ring.IDLE_TICKS:
                peer.outgoing_ring = None
                peer.post_when_connected(RingClosed())

    def on_ring_mapped(self, peer: Peer, _mapped: RingMapped) -> None:
        if peer.outgoing_ring is not None:
            peer.outgoing_ring.mapped = True
        else:
            peer.post(RingClosed())

    def on_done(self, _peer: Peer, done: Done) -> None:
        if offer := self._offers.pop(done.offer, None):
            offer.packed.buffers = ()  # While it is viewed, a `bytearray` can't be resized.
            if done.error is None:
                finish(offer.outcome, None)
            else:
                fail(offer.outcome, done.error)

    def on_pull(self, _peer: Peer, pull: Any) -> None:
        """Takes a `Pull`, or a request of a kind in `channel_handlers`."""
        if server := self._servers.get(pull.channel):
            server.requests.put_nowait(pull)

    def on_close_channel(self, _peer: Peer, close: CloseChannel) -> None:
        if server := self._servers.get(close.channel):
            server.task.cancel()

    async def serve(self, peer: Peer, stream: Stream, request: ChannelRequest) -> None:
        """Be the sending end of a channel that the peer has opened, until it closes or breaks."""
        task = asyncio.current_task()
        assert task is not None
        server = self._servers[request.id] = _Server(peer, task)
        channel = problem = None
        try:
            await stream.send(None)
            transport = await self._local.transport(request.transport)
            channel = await self._local.connect(transport, stream, request.device, sending=True)
            server.channel = channel
            if isinstance(channel, SharingChannel):
                self._sharing.setdefault(peer, channel)
            while True:
                pull = await server.requests.get()
                if not isinstance(pull, Pull):
                    if not await self.channel_handlers[type(pull)](peer, channel, pull):
                        return
                elif pull.part == RING:
                    peer.outgoing_ring = _share_ring(channel, request.transport, pull.size)
                elif not await self._serve_pull(channel, request.device, pull):
                    # The receiver closes the channel, once it has read the pulls before this one.
                    await asyncio.Event().wait()
        except Exception as error:
            problem = repr(error)
        finally:
            self._servers.pop(request.id, None)  # A dial that was repeated has the same id.
            if channel is not None and self._sharing.get(peer) is channel:
                del self._sharing[peer]
            peer.post(ChannelEnded(request.id, problem))
            stream.close()
            if channel is not None:
                channel.close()

    async def widen(self, stream: Stream, request: ChannelRequest) -> bool:
        """Adds a connection to a channel, unless that has closed. Returns whether it has."""
        await stream.send(None)
        await stream.recv()
        server = self._servers.get(request.id)
        if server is None or not isinstance(server.channel, WideningChannel):
            return False
        server.channel.adopt(stream)
        return True

    async def _serve_pull(self, channel: Channel, device: str, pull: Pull) -> bool:
        """Whether the offer stood until its last byte was read, so that no later write is sent."""
        number = pull.offer
        offer = self._offers.get(number)
        if offer is None or not offer.packed.is_intact():
            return False
        offer.server = asyncio.current_task()
        items = _items_of(offer.packed, pull.part)
        if offer.forced is None:
            is_socket = isinstance(channel, WideningChannel)
            offer.peer.largest_push = _PUSHED_OVER_SOCKETS if is_socket else SMALL_MESSAGE
        if not pull.needs_word:
            items = [memoryview(bytearray(each)) for each in readable(items)]
            if not self._is_valid(offer, number):
                return False
        self._local.busy_poll.expect(offer.packed.manifest.nbytes)
        owner = offer.packed, offer.packed.buffers
        await send_windows(channel, device, items, pull.size, owner)
        offer.server = None
        if pull.needs_word:
            if not self._is_valid(offer, number):
                return False
            offer.peer.post(Sent(pull.channel, pull.number))
        return True

    def _is_valid(self, offer: PendingOffer, number: int) -> bool:
        if offer.outcome.done():  # Ended by another thread, whose callback is yet to run.
            offer.server = None
            self._withdraw(number)
        return number in self._offers

    def _withdraw(self, number: int) -> None:
        if offer := self._offers.pop(number, None):
            offer.peer.post(Withdraw(number))
            if offer.server is not None:
                offer.server.cancel()  # The sender may now change what is being read.


def _share_ring(channel: Channel, transport: str, size: int) -> push_ring.PushRing:
    assert isinstance(channel, SharingChannel)
    descriptor = reserve(size)
    try:
        channel.share(descriptor)
        return push_ring.PushRing(descriptor, transport)
    finally:
        os.close(descriptor)


def _head_or_sizes(packed: PackedValue) -> Head | HeadSizes:
    if not packed.buffers and sum(map(len, packed.head)) <= _MAX_HEAD:
        return packed.head
    parts = [memoryview(each) for each in (*packed.head, *packed.buffers)]
    return HeadSizes([(len(each), each.readonly) for each in parts], packed.manifest.nbytes)


def _items_of(packed: PackedValue, part: str) -> list[Item]:
    if part == HEAD:
        return list(writable_views([*packed.head, *packed.buffers]))
    return packed.carried(part)
