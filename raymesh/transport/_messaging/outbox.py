"""The sending side. Small messages are pushed; others are offered, and their receiver pulls."""

import asyncio
import itertools
import os
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from raymesh._event_loop import on_loop
from raymesh._future import FINISHED, Future, fail, finish
from raymesh.errors import RaymeshError
from raymesh.transport._memory.buffers import batches
from raymesh.transport._memory.shared import reserve
from raymesh.transport._messaging import push_ring as _tray
from raymesh.transport._messaging.flow_control import CREDIT
from raymesh.transport._messaging.negotiation import SMALL_MESSAGE
from raymesh.transport._messaging.peer import Peer
from raymesh.transport._messaging.state import LocalState, Window
from raymesh.transport._net.stream import Wire
from raymesh.transport._values.packed import Head, PackedValue
from raymesh.transport._values.staging import WINDOW, Item, readable, wait_for_events

LETTER_OVERHEAD = 512
_MAX_HEAD = 1024 * 1024

HEAD, WHOLE, SEGMENT, TRAY = "head", "whole", "segment", "tray"
"""What a pull can ask for, besides the leaves of one device type."""


def head_or_sizes(head: Head) -> Head | tuple[int, int]:
    """A long head doesn't fit a frame, and is pulled like a tensor."""
    sizes = len(head[0]), len(head[1])
    return head if sum(sizes) <= _MAX_HEAD else sizes


def is_sent_from_a_copy(items: list[Item], device: str) -> bool:
    """For few bytes, that is cheaper than the sender's word afterwards that they were valid."""
    return device == "cpu" and len(items) <= 16 and sum(map(len, items)) <= SMALL_MESSAGE


@dataclass
class Offer:
    peer: Peer
    packed: PackedValue
    outcome: Future[None]
    generation: int | None = None
    loan: bool = False
    """Whether it is a published version, and not a message."""
    segment: int | None = None
    """A descriptor of shared memory that holds all of the parcel's bytes."""
    server: "asyncio.Task[None] | None" = None


class Outbox:
    def __init__(self, local: LocalState) -> None:
        self._local = local
        self._loop = asyncio.get_running_loop()
        self._offers: dict[int, Offer] = {}
        self._numbers = itertools.count()
        self._servers: dict[str, tuple[Peer, asyncio.Task[None], asyncio.Queue[tuple[int, str]]]]
        self._servers = {}

    def send(
        self,
        peer: Peer,
        packed: PackedValue,
        tag: Hashable,
        generation: int | None,
        forced: str | None,
        caller: Future[None] | None = None,
    ) -> Future[None]:
        """`caller` is the pinned future of another thread, which may cancel it at any moment."""
        if caller is not None and not packed.is_intact():
            return FINISHED
        head, manifest, tray = packed.head, packed.manifest, peer.outgoing_tray
        nbytes = manifest.nbytes
        cost = len(head[0]) + len(head[1]) + nbytes + LETTER_OVERHEAD
        data: bytes | int | None = None
        if (
            manifest.on_host
            and cost - nbytes <= SMALL_MESSAGE
            and peer.in_their_inbox + cost <= CREDIT
        ):
            if nbytes <= SMALL_MESSAGE and forced is None:
                data = b"".join(readable(packed.carried())) if nbytes else b""
            elif (
                tray
                and tray.mapped
                and peer.writing is not None
                and nbytes <= _tray.LARGEST
                and forced in (None, "shm")
            ):
                buffers = readable(packed.carried())
                data = tray.put(buffers, nbytes, empty=not peer.in_their_inbox)
        if data is None:
            outcome: Future[None] = Future()
            number = self.offer(Offer(peer, packed, caller or outcome, generation))
            peer.post(("offer", tag, generation, head_or_sizes(head), number, forced))
            if caller is None:
                packed.pin(outcome)  # While the offer is on its way.
            return caller or outcome
        if caller is not None and caller.done():  # Its later writes may be in the copy.
            return FINISHED
        if tray and type(data) is int:
            tray.keep(data, nbytes)
        peer.in_their_inbox += cost
        credit, peer.taken = peer.taken, 0
        return peer.post(("letter", tag, generation, head, data, credit, cost))

    def offer(self, offer: Offer) -> int:
        """Let the peer pull the parcel until it says that it is done."""
        number = next(self._numbers)
        self._offers[number] = offer
        offer.outcome.add_done_callback(lambda _: on_loop(self._loop, self._withdraw, number))
        return number

    def is_sending_to(self, peer: Peer) -> bool:
        return any(offer.peer is peer for offer in self._offers.values())

    def enter_generation(self, generation: int, error: Exception) -> None:
        for offer in list(self._offers.values()):
            if offer.generation is not None and offer.generation < generation:
                fail(offer.outcome, error)

    def on_lost(self, peer: Peer) -> None:
        # A reader that hasn't noticed may still be copying from a loan, so that stays.
        for offer in list(self._offers.values()):
            if offer.peer is peer and (peer.closed or not offer.loan):
                fail(offer.outcome, peer.error())
        for served, task, _ in self._servers.values():
            if served is peer:
                task.cancel()

    def fail(self, peer: Peer, error: RaymeshError, *, loans: bool) -> None:
        """End the peer's loans, or else the messages on offer to it."""
        for offer in list(self._offers.values()):
            if offer.peer is peer and offer.loan == loans:
                fail(offer.outcome, error)

    def trim(self, peer: Peer) -> None:
        if tray := peer.outgoing_tray:
            tray.idle_ticks += 1
            if tray.idle_ticks >= _tray.IDLE_TICKS:
                peer.outgoing_tray = None
                peer.post_when_connected(("tray closed",))

    def on_credit(self, peer: Peer, nbytes: int) -> None:
        peer.in_their_inbox -= nbytes

    def on_tray_mapped(self, peer: Peer) -> None:
        if peer.outgoing_tray is not None:
            peer.outgoing_tray.mapped = True
        else:
            peer.post(("tray closed",))

    def on_done(self, _peer: Peer, number: int, error: RaymeshError | None) -> None:
        if offer := self._offers.pop(number, None):
            if error is None:
                finish(offer.outcome, None)
            else:
                fail(offer.outcome, error)

    def on_pull(self, _peer: Peer, channel: str, number: int, lane: str) -> None:
        if channel in self._servers:
            self._servers[channel][2].put_nowait((number, lane))

    def on_close(self, _peer: Peer, channel: str) -> None:
        if channel in self._servers:
            self._servers[channel][1].cancel()

    async def serve(self, peer: Peer, wire: Wire, channel_id: str, name: str, device: str) -> None:
        """Be the sending end of a channel that the peer has opened, until it closes or breaks."""
        task = asyncio.current_task()
        assert task is not None
        requests: asyncio.Queue[tuple[int, str]] = asyncio.Queue()
        self._servers[channel_id] = (peer, task, requests)
        channel = problem = None
        try:
            await wire.send(None)
            transport = await self._local.transport(name)
            channel = await transport.connect(wire, device=device, sending=True)
            while True:
                number, lane = await requests.get()
                if lane == TRAY:
                    peer.outgoing_tray = _share_tray(channel)
                    continue
                if not await self._serve_pull(channel, channel_id, device, number, lane):
                    return
        except Exception as error:
            problem = repr(error)
        finally:
            del self._servers[channel_id]
            peer.post(("broke", channel_id, problem))
            wire._close()
            if channel is not None:
                channel.close()

    async def _serve_pull(
        self, channel: Any, channel_id: str, device: str, number: int, lane: str
    ) -> bool:
        """Whether the offer stood until its last byte was read, so that no later write is sent."""
        offer = self._offers.get(number)
        if offer is None or not offer.packed.is_intact():
            return False
        if lane == SEGMENT:
            channel.share(offer.segment)
            return True
        offer.server = asyncio.current_task()
        if offer.packed.events:
            await wait_for_events(offer.packed.events)
        items = _lane(offer.packed, lane)
        if copied := is_sent_from_a_copy(items, device):
            items = [memoryview(bytearray(each)) for each in readable(items)]
            if not self._stands(offer, number):
                return False
        for count, window in enumerate(batches(items, WINDOW)):
            if count:
                await asyncio.sleep(0)
            await channel.send(Window(readable(window, device), offer.packed))
        offer.server = None
        if not copied:
            if not self._stands(offer, number):
                return False
            offer.peer.post(("sent", channel_id))
        return True

    def _stands(self, offer: Offer, number: int) -> bool:
        if offer.outcome.done():  # Ended by another thread, whose callback is yet to run.
            offer.server = None
            self._withdraw(number)
        return number in self._offers

    def _withdraw(self, number: int) -> None:
        if offer := self._offers.pop(number, None):
            offer.peer.post(("withdraw", number))
            if offer.server is not None:
                offer.server.cancel()  # The sender may now change what is being read.


def _share_tray(channel: Any) -> _tray.PushRing:
    descriptor = reserve(_tray.SIZE)
    try:
        channel.share(descriptor)
        return _tray.PushRing(descriptor)
    finally:
        os.close(descriptor)


def _lane(packed: PackedValue, lane: str) -> list[Item]:
    if lane == HEAD:
        return [memoryview(bytearray(part)) for part in packed.head if part]
    return packed.carried(None if lane == WHOLE else lane)
