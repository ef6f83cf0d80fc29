"""The receiving side: matches messages with receives, and holds a bounded amount in between."""

import asyncio
import bisect
import contextvars
from collections import deque
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass, field
from typing import Any

from raymesh._event_loop import on_loop
from raymesh._future import fail
from raymesh._memory.write_guard import WriteGuard
from raymesh._values.packed import read_manifest
from raymesh.errors import MemberLostError, RaymeshError, TransportError
from raymesh.transport._messaging.delivery import Delivery
from raymesh.transport._messaging.flow_control import CREDIT, FIRST_CREDIT, MESSAGE_OVERHEAD
from raymesh.transport._messaging.incoming import (
    Incoming,
    PendingRecv,
    give_credit,
    size_of,
)
from raymesh.transport._messaging.peer import Peer, returned_error
from raymesh.transport._messaging.protocol import (
    Credit,
    Done,
    Offer,
    Push,
    RankReturned,
    Withdraw,
)
from raymesh.transport._messaging.puller import Puller
from raymesh.transport._messaging.state import LocalState
from raymesh.transport._net.control_socket import COUNTED_AS

CAPACITY = 256 * 1024 * 1024
_LINGER_FROM = 32 * 1024 * 1024
_LINGER_BYTES_PER_SECOND = 2e9
_MOST_INTERRUPTIONS = 2
"""After this many, a message is moved in steps that a cancelled receive doesn't undo."""
_REMEMBERED_CALLS = 4096


@dataclass(slots=True)
class _Queue:
    messages: deque[Incoming] = field(default_factory=deque)
    recvs: deque[PendingRecv] = field(default_factory=deque)


class Inbox:
    def __init__(
        self,
        local: LocalState,
        puller: Callable[[Peer], Puller],
        is_sending_to: Callable[[Peer], bool],
    ) -> None:
        self._local = local
        self._delivery = Delivery(local, puller, self._file, self._remove, self._release_sender)
        self._is_sending_to = is_sending_to
        self._loop = asyncio.get_running_loop()
        self._generation = 0
        self._queues: dict[tuple[str, Hashable], _Queue] = {}
        self._open_tags: dict[Hashable, set[Peer]] = {}
        """Maps each tag that a service still uses to the peers that have a queue with it."""
        self._abandoned: dict[str, None] = {}
        """The latest group calls that have failed."""
        self._offered: dict[tuple[Peer, int], Incoming] = {}
        self._needing_room: dict[Incoming, None] = {}
        self._used = 0
        self._without_credit: list[Peer] = []
        self._returned = False
        self._tasks: set[asyncio.Task[None]] = set()

    def recv(self, peer: Peer, tag: Hashable, recv: PendingRecv) -> None:
        queue = self._queue(peer, tag)
        queue.recvs.append(recv)
        if queue.messages or peer.lost is not None or peer.returned_in is not None:
            self._match(peer, tag)

    def on_push(self, peer: Peer, push: Push) -> None:
        tag, generation, call, head, pushed, credit, cost = push
        peer.credit.outstanding -= credit
        data: bytes | memoryview
        if isinstance(pushed, int):
            assert peer.incoming_ring is not None
            ring, transport = peer.incoming_ring
            data = ring[pushed : pushed + read_manifest(head[1]).nbytes]
        else:
            data, transport = pushed, COUNTED_AS
        if nbytes := len(data):
            peer.moved[transport] += nbytes
            self._local.received[transport] += nbytes
        queue = self._queue(peer, tag)
        if queue.recvs and not queue.messages and generation in (None, self._generation):
            recv = queue.recvs[0]
            if call in (recv.call, "") and recv.call not in self._abandoned:

                def consume() -> None:
                    queue.recvs.popleft()
                    give_credit(peer, cost)

                origin = peer, tag, generation, call, peer.received, head
                if self._delivery.try_at_once(origin, data, recv, consume):
                    return
        message = Incoming(peer, tag, generation, call, peer.received, head, data, cost)
        self._file(message)
        if queue.messages:
            message.data = bytes(data)  # Out of the ring, which the sender may reuse.

    def on_offer(self, peer: Peer, offer: Offer) -> None:
        tag, generation, call, head, terms = offer
        message = Incoming(peer, tag, generation, call, peer.received, head, offer=terms)
        self._offered[peer, terms.number] = message
        self._file(message)
        if message.offer is None or message.task is not None:
            return
        # A recv that comes in a moment saves a large message its stay in memory. It won't come if
        # this member is itself waiting for the peer to take something.
        size = size_of(message)
        if size > _LINGER_FROM and not self._is_sending_to(peer):
            self._loop.call_later(size / _LINGER_BYTES_PER_SECOND, self._ask_for_room, message)
        else:
            self._ask_for_room(message)

    def on_withdraw(self, peer: Peer, withdraw: Withdraw) -> None:
        if message := self._offered.get((peer, withdraw.offer)):
            self._remove(message)
            self._match(peer, message.tag)

    def on_new_peer(self, peer: Peer) -> None:
        self._without_credit.append(peer)
        self._grant_credit()

    def on_lost(self, peer: Peer) -> None:
        broken = TransportError(f"the connection to {self._local.address} broke")
        for message in [each for each in self._offered.values() if each.peer is peer]:
            self._release_sender(message, broken)
            self._remove(message)
        for tag, queue in self._queues_of(peer):
            if peer.closed:
                # Its messages stay receivable. No credit bounds them any more, so they take room.
                for message in queue.messages:
                    message.room += message.credit
                    self._used += message.credit
            self._match(peer, tag)

    def on_returned(self, peer: Peer, returned: RankReturned) -> None:
        peer.returned_in = returned.generation
        for tag, _ in self._queues_of(peer):
            self._match(peer, tag)

    def fail(self, peer: Peer, error: RaymeshError) -> None:
        """Fail the receives that wait for the peer."""
        for _, queue in self._queues_of(peer):
            for recv in list(queue.recvs):
                fail(recv.outcome, error)

    def open_tag(self, tag: tuple[Any, ...]) -> None:
        self._open_tags[tag] = set()

    def close_tag(self, tag: tuple[Any, ...]) -> None:
        for peer in self._open_tags.pop(tag, ()):
            for message in list(self._queue(peer, tag).messages):
                self._remove(message)
            del self._queues[peer.address.id, tag]

    def abandon_call(self, call: str) -> None:
        """Drop that group call's messages, and give its receives none.

        The receives aren't failed here. Their error could reach the driver before the call's real
        cause does, and the driver ends them in a moment.
        """
        if call in self._abandoned:
            return
        self._abandoned[call] = None
        if len(self._abandoned) > _REMEMBERED_CALLS:
            del self._abandoned[next(iter(self._abandoned))]
        reopened = list(self._delivery.take_back(call))
        for peer, tag, recv in reopened:
            self._queue(peer, tag).recvs.appendleft(recv)
        self._drop_stale()
        for peer, tag, _ in reopened:
            self._match(peer, tag)

    def is_abandoned(self, call: str) -> bool:
        return call in self._abandoned

    def stop_receiving(self) -> None:
        """Until the next generation no `recv` will come, and so no room."""
        self._returned = True
        self._admit()

    def enter_generation(self, generation: int, error: Exception) -> None:
        self._generation, self._returned = generation, False
        for queue in list(self._queues.values()):
            for recv in list(queue.recvs):
                if recv.generation is not None and recv.generation < generation:
                    fail(recv.outcome, error)
        self._drop_stale()

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def sweep(self) -> None:
        """Forget cancelled receives."""
        for key, queue in list(self._queues.items()):
            queue.recvs = deque(each for each in queue.recvs if not each.outcome.done())
            if not queue.messages and not queue.recvs:
                del self._queues[key]
        self._grant_credit()

    def _grant_credit(self) -> None:
        """Not while the inbox is overfull, or senders that come and go could push without end."""
        overfull = self._used + CREDIT > CAPACITY and any(
            message.peer.closed for queue in self._queues.values() for message in queue.messages
        )
        waiting, self._without_credit = self._without_credit, []
        for peer in waiting:
            if not overfull:
                peer.post_when_connected(Credit(CREDIT - FIRST_CREDIT))
            elif not peer.closed:
                self._without_credit.append(peer)

    def _queues_of(self, peer: Peer) -> list[tuple[Hashable, _Queue]]:
        return [(key[1], queue) for key, queue in self._queues.items() if key[0] == peer.address.id]

    def _queue(self, peer: Peer, tag: Hashable) -> _Queue:
        key = (peer.address.id, tag)
        if (queue := self._queues.get(key)) is None:
            queue = self._queues[key] = _Queue()
            if tag in self._open_tags:
                self._open_tags[tag].add(peer)
        return queue

    def _file(self, message: Incoming) -> None:
        messages = self._queue(message.peer, message.tag).messages
        if messages and message.serial < messages[-1].serial:  # It was given back.
            bisect.insort(messages, message, key=lambda each: each.serial)
        else:
            messages.append(message)
        if self._is_stale(message):
            self._remove(message)
        self._match(message.peer, message.tag)

    def _is_stale(self, message: Incoming) -> bool:
        return (
            (message.generation is not None and message.generation < self._generation)
            or message.call in self._abandoned
            or (isinstance(message.tag, tuple) and message.tag not in self._open_tags)
        )

    def _drop_stale(self) -> None:
        for queue in list(self._queues.values()):
            messages = list(queue.messages)
            for message in filter(self._is_stale, messages):
                self._remove(message)
            for message in messages[:1]:
                self._match(message.peer, message.tag)

    def _match(self, peer: Peer, tag: Hashable) -> None:
        queue = self._queue(peer, tag)
        while queue.recvs:
            recv = queue.recvs[0]
            if recv.has_ended() or recv.call in self._abandoned:
                queue.recvs.popleft()
                continue
            if not queue.messages:
                if peer.lost is not None:
                    fail(recv.outcome, peer.error())
                elif peer.returned_in == self._generation and not recv.is_promised:
                    fail(recv.outcome, returned_error(peer.address, "send anything"))
                else:
                    return
                continue
            if recv.busy:
                return
            message = queue.messages[0]
            if message.task is not None or (message.generation or 0) > self._generation:
                return
            if message.offer is None and recv.into and not recv.into.is_intact():
                continue
            is_direct = recv.into is not None and message.interruptions < _MOST_INTERRUPTIONS
            if message.offer is not None and not is_direct:
                self._start(message, self._delivery.hold(message))
            elif recv.into is None or recv.writing is None:
                self._delivery.deliver_now(message, recv)
            elif recv.into.events or (message.data is None and is_direct):
                guard = recv.writing.guard = WriteGuard()
                if not recv.writing.is_closed:
                    self._start(message, self._delivery.fill(message, recv, recv.into, guard), recv)
            else:
                with recv.writing.lock:
                    if not recv.writing.is_closed:
                        self._delivery.deliver_now(message, recv)

    def _start(
        self, message: Incoming, work: Coroutine[Any, Any, None], recv: PendingRecv | None = None
    ) -> None:
        """`recv` is the one whose `into` the work fills."""

        def stop(_: object) -> None:
            if message.task is task:
                message.interruptions += 1
                on_loop(self._loop, task.cancel)

        def on_end(_: object) -> None:
            self._tasks.discard(task)
            if message.task is task:  # A `fill` lets go before it ends, so another may have begun.
                message.task = None
            if recv is not None:
                recv.busy = False
            error = None if task.cancelled() else task.exception()
            if error is not None and not isinstance(error, MemberLostError):
                self._give_up(message, error)
            if recv is not None:
                self._ask_for_room(message)
            self._match(message.peer, message.tag)

        self._needing_room.pop(message, None)
        # One for each pulled message, so a bare task: docs/architecture.md has a task group's cost.
        task = message.task = self._loop.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(on_end)
        if recv is not None:
            recv.busy = True
            recv.outcome.add_done_callback(stop)

    def _give_up(self, message: Incoming, error: BaseException) -> None:
        problem = str(error)
        if not isinstance(error, TransportError):
            problem = f"{self._local.address} can't take a message: {error!r}"
        queue = self._queue(message.peer, message.tag)
        awaited = bool(queue.messages) and queue.messages[0] is message
        forced = message.offer is not None and message.offer.forced is not None
        self._release_sender(message, TransportError(problem))
        self._remove(message)
        # A sender that forced a transport can send again without it, so its receiver waits on.
        if awaited and not forced:
            for recv in list(queue.recvs):
                if fail(recv.outcome, TransportError(problem)):
                    break

    def _ask_for_room(self, message: Incoming) -> None:
        if message.offer is not None and message.task is None:
            self._needing_room[message] = None
            self._admit()

    def _admit(self) -> None:
        while self._needing_room:
            message = next(iter(self._needing_room))
            room = 0 if message.room else size_of(message) + 4 * MESSAGE_OVERHEAD
            if self._used and self._used + room > CAPACITY:
                if not self._returned:
                    return
                self._release_sender(message, returned_error(self._local.address, "take this"))
                self._needing_room.pop(message)
                self._used -= message.room
                self._queue(message.peer, message.tag).messages.remove(message)
                continue
            message.room += room
            self._used += room
            self._start(message, self._delivery.hold(message))

    def _free_room(self, message: Incoming) -> None:
        self._used -= message.room
        message.room = 0
        self._admit()

    def _release_sender(self, message: Incoming, error: RaymeshError | None = None) -> None:
        if message.offer is not None:
            message.peer.post(Done(message.offer.number, error))
            del self._offered[message.peer, message.offer.number]
            message.offer = None

    def _remove(self, message: Incoming) -> None:
        peer = message.peer
        messages = self._queue(peer, message.tag).messages
        if message not in messages:
            return
        messages.remove(message)
        if message.task is not None:
            message.task.cancel()
        self._release_sender(message)
        self._needing_room.pop(message, None)
        self._free_room(message)
        give_credit(peer, message.credit)
