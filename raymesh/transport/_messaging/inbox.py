"""The receiving side: matches letters with receives, and holds a bounded amount in between."""

import asyncio
import functools
from collections import deque
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass, field
from typing import Any

from raymesh._event_loop import on_loop
from raymesh._future import fail, finish
from raymesh._tasks import background
from raymesh.errors import ConfigError, MemberLostError, RaymeshError, TransportError
from raymesh.transport._messaging.flow_control import CREDIT, FIRST_CREDIT
from raymesh.transport._messaging.incoming import (
    NOT_SO_SIMPLE,
    Incoming,
    PendingRecv,
    give_credit,
    open_at_once,
    size_of,
    sources_of,
)
from raymesh.transport._messaging.outbox import LETTER_OVERHEAD
from raymesh.transport._messaging.peer import Peer, returned_error
from raymesh.transport._messaging.puller import Puller
from raymesh.transport._messaging.state import LocalState
from raymesh.transport._values.into import match_into
from raymesh.transport._values.packed import Head, PackedValue, allocate, read_manifest
from raymesh.transport._values.pieces import RegionError
from raymesh.transport._values.staging import copy, copy_yielding, wait_for_events

CAPACITY = 256 * 1024 * 1024
_LINGER_FROM = 32 * 1024 * 1024
_LINGER_BYTES_PER_SECOND = 2e9

_Origin = tuple[Peer, Hashable, int | None, Head, PackedValue | None]
"""A delivered message's sender, tag, generation and head, and the parcel that has its bytes."""


@dataclass(slots=True)
class _Queue:
    letters: deque[Incoming] = field(default_factory=deque)
    receipts: deque[PendingRecv] = field(default_factory=deque)


class Inbox:
    def __init__(
        self,
        local: LocalState,
        puller: Callable[[Peer], Puller],
        is_sending_to: Callable[[Peer], bool],
    ) -> None:
        self._local = local
        self._puller = puller
        self._is_sending_to = is_sending_to
        self._loop = asyncio.get_running_loop()
        self._generation = 0
        self._queues: dict[tuple[str, Hashable], _Queue] = {}
        self._offered: dict[tuple[Peer, int], Incoming] = {}
        self._needing_room: dict[Incoming, None] = {}
        self._used = 0
        self._without_credit: list[Peer] = []
        self._returned = False

    def recv(self, peer: Peer, tag: Hashable, receipt: PendingRecv) -> None:
        queue = self._queue(peer, tag)
        queue.receipts.append(receipt)
        if queue.letters or peer.lost is not None or peer.returned_in is not None:
            self._match(peer, tag)

    def on_letter(
        self,
        peer: Peer,
        tag: Hashable,
        generation: int | None,
        head: Head,
        data: Any,
        credit: int,
        cost: int,
    ) -> None:
        """`data` is the tensors' bytes, or their offset in the peer's tray."""
        peer.in_their_inbox -= credit
        transport = "tcp"
        if type(data) is int and peer.incoming_tray is not None:
            data, transport = peer.incoming_tray[data : data + read_manifest(head[1]).nbytes], "shm"
        if nbytes := len(data):
            peer.moved[transport] += nbytes
            self._local.received[transport] += nbytes
        queue = self._queue(peer, tag)
        if queue.receipts and not queue.letters and generation in (None, self._generation):
            receipt = queue.receipts[0]
            if (value := open_at_once(head, data, receipt)) is not NOT_SO_SIMPLE:
                queue.receipts.popleft()
                give_credit(peer, cost)
                self._hand_over(receipt, value, (peer, tag, generation, head, receipt.into))
                return
        letter = Incoming(peer, tag, generation, head, data, cost)
        self._file(letter)
        if queue.letters:
            letter.data = bytes(data)  # Out of the tray, which the sender may reuse.

    def on_offer(
        self,
        peer: Peer,
        tag: Hashable,
        generation: int | None,
        head: Head | tuple[int, int],
        number: int,
        forced: str | None,
    ) -> None:
        letter = Incoming(peer, tag, generation, head, offer=number, forced=forced)
        self._offered[peer, number] = letter
        self._file(letter)
        if letter.offer is None or letter.task is not None:
            return
        # A recv that comes in a moment saves a large message its stay in memory. It won't come if
        # this member is itself waiting for the peer to take something.
        size = size_of(letter)
        if size > _LINGER_FROM and not self._is_sending_to(peer):
            self._loop.call_later(size / _LINGER_BYTES_PER_SECOND, self._ask_for_room, letter)
        else:
            self._ask_for_room(letter)

    def on_withdraw(self, peer: Peer, number: int) -> None:
        if letter := self._offered.get((peer, number)):
            self._remove(letter)
            self._match(peer, letter.tag)

    def on_new_peer(self, peer: Peer) -> None:
        self._without_credit.append(peer)
        self._grant_credit()

    def on_lost(self, peer: Peer) -> None:
        broken = TransportError(f"the connection to {self._local.address} broke")
        for letter in [each for each in self._offered.values() if each.peer is peer]:
            self._release_sender(letter, broken)
            self._remove(letter)
        for tag, queue in self._queues_of(peer):
            if peer.closed:
                # Its messages stay receivable. No credit bounds them any more, so they take room.
                for letter in queue.letters:
                    letter.room += letter.credit
                    self._used += letter.credit
            self._match(peer, tag)

    def on_returned(self, peer: Peer, generation: int) -> None:
        peer.returned_in = generation
        for tag, _ in self._queues_of(peer):
            self._match(peer, tag)

    def fail(self, peer: Peer, error: RaymeshError) -> None:
        """Fail the receives that wait for the peer."""
        for _, queue in self._queues_of(peer):
            for receipt in list(queue.receipts):
                fail(receipt.outcome, error)

    def stop_receiving(self) -> None:
        """Until the next generation no `recv` will come, and so no room."""
        self._returned = True
        self._admit()

    def enter_generation(self, generation: int, error: Exception) -> None:
        self._generation, self._returned = generation, False
        for queue in list(self._queues.values()):
            letters = list(queue.letters)
            for receipt in list(queue.receipts):
                if receipt.generation is not None and receipt.generation < generation:
                    fail(receipt.outcome, error)
            for letter in letters:
                if self._is_stale(letter):
                    self._remove(letter)
            for letter in letters[:1]:
                self._match(letter.peer, letter.tag)

    def sweep(self) -> None:
        """Forget cancelled receives."""
        for key, queue in list(self._queues.items()):
            queue.receipts = deque(each for each in queue.receipts if not each.outcome.done())
            if not queue.letters and not queue.receipts:
                del self._queues[key]
        self._grant_credit()

    def _grant_credit(self) -> None:
        """Not while the inbox is overfull, or senders that come and go could push without end."""
        overfull = self._used + CREDIT > CAPACITY and any(
            letter.peer.closed for queue in self._queues.values() for letter in queue.letters
        )
        waiting, self._without_credit = self._without_credit, []
        for peer in waiting:
            if not overfull:
                peer.post_when_connected(("credit", CREDIT - FIRST_CREDIT))
            elif not peer.closed:
                self._without_credit.append(peer)

    def _queues_of(self, peer: Peer) -> list[tuple[Hashable, _Queue]]:
        return [(key[1], queue) for key, queue in self._queues.items() if key[0] == peer.address.id]

    def _queue(self, peer: Peer, tag: Hashable) -> _Queue:
        key = (peer.address.id, tag)
        return self._queues.get(key) or self._queues.setdefault(key, _Queue())

    def _file(self, letter: Incoming, *, first: bool = False) -> None:
        letters = self._queue(letter.peer, letter.tag).letters
        letters.insert(0 if first else len(letters), letter)
        if self._is_stale(letter):
            self._remove(letter)
        self._match(letter.peer, letter.tag)

    def _is_stale(self, letter: Incoming) -> bool:
        return letter.generation is not None and letter.generation < self._generation

    def _match(self, peer: Peer, tag: Hashable) -> None:
        queue = self._queue(peer, tag)
        while queue.receipts:
            receipt = queue.receipts[0]
            if receipt.outcome.done():
                queue.receipts.popleft()
                continue
            if not queue.letters:
                if peer.lost is not None:
                    fail(receipt.outcome, peer.error())
                elif peer.returned_in == self._generation:
                    fail(receipt.outcome, returned_error(peer.address, "send anything"))
                else:
                    return
                continue
            if receipt.busy:
                return
            letter = queue.letters[0]
            if letter.task is not None or (letter.generation or 0) > self._generation:
                return
            if letter.offer is None and receipt.into and not receipt.into.is_intact():
                continue
            if receipt.into is None and letter.offer is not None:
                self._start(letter, self._hold(letter))
            elif receipt.into is not None and (letter.data is None or receipt.into.events):
                self._start(letter, self._fill(letter, receipt, receipt.into), receipt)
            else:
                self._deliver_now(letter, receipt)

    def _deliver_now(self, letter: Incoming, receipt: PendingRecv) -> None:
        try:
            if receipt.into is not None:
                packed = match_into(letter.head, receipt.into)
            else:
                packed = letter.held or self._allocate(letter.head)
        except Exception as error:
            fail(receipt.outcome, error)
            return
        if letter.data:
            copy(sources_of(letter), packed.carried())
        self._deliver(letter, receipt, packed)

    def _deliver(self, letter: Incoming, receipt: PendingRecv, packed: PackedValue) -> None:
        try:
            value = packed.open()
        except ConfigError as error:
            # What no `recv` can ever take must not block the messages behind it.
            if receipt.into is None and not isinstance(error, RegionError):
                self._remove(letter)
            fail(receipt.outcome, error)
            return
        self._remove(letter)
        origin = (letter.peer, letter.tag, letter.generation, letter.head, packed)
        self._hand_over(receipt, value, origin)

    def _hand_over(self, receipt: PendingRecv, value: Any, origin: _Origin) -> None:
        put_back = functools.partial(self._put_back, origin)
        receipt.outcome._undo = put_back
        if not finish(receipt.outcome, value):  # Cancelled just now, by another thread.
            receipt.outcome._undo = None
            put_back(value)

    async def _fill(self, letter: Incoming, receipt: PendingRecv, into: PackedValue) -> None:
        await self._complete_head(letter)
        try:
            packed = match_into(letter.head, into)
        except Exception as error:
            fail(receipt.outcome, error)
            return
        if letter.offer is None:
            await wait_for_events(packed.events)
            await copy_yielding(sources_of(letter), packed.carried())
        else:
            await self._pull(letter, letter.offer, packed)
        packed.stop_unless_intact()
        letter.task = None
        self._deliver(letter, receipt, packed)

    async def _hold(self, letter: Incoming) -> None:
        assert letter.offer is not None
        await self._complete_head(letter)
        packed = self._allocate(letter.head)
        await self._pull(letter, letter.offer, packed)
        letter.held = packed
        self._release_sender(letter)

    async def _complete_head(self, letter: Incoming) -> None:
        if letter.offer is not None and isinstance(letter.head[0], int):
            puller = self._puller(letter.peer)
            letter.head = await puller.pull_head(letter.offer, letter.head, letter.forced)

    async def _pull(self, letter: Incoming, offer: int, packed: PackedValue) -> None:
        if packed.events:
            await wait_for_events(packed.events)
        puller = self._puller(letter.peer)
        for lane in packed.manifest.by_device:
            await puller.pull(offer, lane, packed.carried(lane), packed, lane, letter.forced)

    def _allocate(self, head: Head) -> PackedValue:
        return allocate(head, self._local.host.device_type, self._local.pool)

    def _start(
        self, letter: Incoming, work: Coroutine[Any, Any, None], receipt: PendingRecv | None = None
    ) -> None:
        def stop(_: object) -> None:
            if letter.task is task:
                on_loop(self._loop, task.cancel)

        def on_end(_: object) -> None:
            letter.task = None
            if receipt is not None:
                receipt.busy = False
            error = None if task.cancelled() else task.exception()
            if error is not None and not isinstance(error, MemberLostError):
                self._give_up(letter, error)
            if receipt is not None:
                self._ask_for_room(letter)
            self._match(letter.peer, letter.tag)

        self._needing_room.pop(letter, None)
        task = letter.task = background(work)
        task.add_done_callback(on_end)
        if receipt is not None:
            receipt.busy = True
            receipt.outcome.add_done_callback(stop)

    def _give_up(self, letter: Incoming, error: BaseException) -> None:
        problem = str(error)
        if not isinstance(error, TransportError):
            problem = f"{self._local.address} can't take a message: {error!r}"
        queue = self._queue(letter.peer, letter.tag)
        awaited = bool(queue.letters) and queue.letters[0] is letter
        self._release_sender(letter, TransportError(problem))
        self._remove(letter)
        # A sender that forced a transport can send again without it, so its receiver waits on.
        if awaited and letter.forced is None:
            for receipt in list(queue.receipts):
                if fail(receipt.outcome, TransportError(problem)):
                    break

    def _ask_for_room(self, letter: Incoming) -> None:
        if letter.offer is not None and letter.task is None:
            self._needing_room[letter] = None
            self._admit()

    def _admit(self) -> None:
        while self._needing_room:
            letter = next(iter(self._needing_room))
            room = 0 if letter.room else size_of(letter) + 4 * LETTER_OVERHEAD
            if self._used and self._used + room > CAPACITY:
                if not self._returned:
                    return
                self._release_sender(letter, returned_error(self._local.address, "take this"))
                self._needing_room.pop(letter)
                self._used -= letter.room
                self._queue(letter.peer, letter.tag).letters.remove(letter)
                continue
            letter.room += room
            self._used += room
            self._start(letter, self._hold(letter))

    def _free_room(self, letter: Incoming) -> None:
        self._used -= letter.room
        letter.room = 0
        self._admit()

    def _release_sender(self, letter: Incoming, error: RaymeshError | None = None) -> None:
        if letter.offer is not None:
            letter.peer.post(("done", letter.offer, error))
            del self._offered[letter.peer, letter.offer]
            letter.offer = None

    def _remove(self, letter: Incoming) -> None:
        peer = letter.peer
        letters = self._queue(peer, letter.tag).letters
        if letter not in letters:
            return
        letters.remove(letter)
        if letter.task is not None:
            letter.task.cancel()
        self._release_sender(letter)
        self._needing_room.pop(letter, None)
        self._free_room(letter)
        give_credit(peer, letter.credit)

    def _put_back(self, origin: _Origin, _value: Any) -> None:
        """Make a value that its receiver never saw the next letter again. Runs on any thread."""
        peer, tag, generation, head, packed = origin
        if packed is None:
            packed = PackedValue(head, [], [], [])
        elif packed.filling or packed.into is not None:
            # Copied now, as `into` may be reused, and outside the pool, which is the loop's.
            theirs, packed = packed, allocate(packed.head, self._local.host.device_type, None)
            copy(theirs.carried(), packed.carried())
        letter = Incoming(peer, tag, generation, packed.head, held=packed)
        on_loop(self._loop, functools.partial(self._file, letter, first=True))
