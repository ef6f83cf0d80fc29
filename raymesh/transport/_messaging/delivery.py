"""Moves a message's bytes to the receive that the inbox has matched it with, and back again."""

import asyncio
import functools
import pickle
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from raymesh._event_loop import on_loop
from raymesh._future import Future, fail, is_unattended, reopen, try_to_deliver
from raymesh._memory.buffers import scatter
from raymesh._memory.devices import wait_for_events
from raymesh._memory.write_guard import WriteGuard
from raymesh._values.into import match_into
from raymesh._values.packed import Head, PackedValue, allocate
from raymesh._values.pieces import RegionError
from raymesh._values.staging import copy, copy_yielding
from raymesh.errors import ConfigError
from raymesh.transport._interface import MAPPED_AS
from raymesh.transport._messaging.frozen import map_frozen
from raymesh.transport._messaging.incoming import (
    Incoming,
    PendingRecv,
    sources_of,
    unconsumed,
)
from raymesh.transport._messaging.peer import Peer
from raymesh.transport._messaging.protocol import (
    HeadSizes,
    Terms,
)
from raymesh.transport._messaging.puller import Puller
from raymesh.transport._messaging.state import LocalState

Origin = tuple[Peer, Hashable, int | None, str, int, Head]
"""The first fields of an `Incoming`, which costs more to make."""


class _Prefetch(NamedTuple):
    """A receive that got the message of another group call than its own, such as the next one."""

    sent_in: str
    peer: Peer
    tag: Hashable
    into: PackedValue | None
    generation: int | None
    call: str


class Delivery:
    """It is given the inbox's ways to file a message, to remove one, and to release its sender."""

    def __init__(
        self,
        local: LocalState,
        puller: Callable[[Peer], Puller],
        file: Callable[[Incoming], None],
        remove: Callable[[Incoming], None],
        release_sender: Callable[[Incoming], None],
    ) -> None:
        self._local = local
        self._puller = puller
        self._file = file
        self._remove = remove
        self._release_sender = release_sender
        self._loop = asyncio.get_running_loop()
        self._prefetched: weakref.WeakKeyDictionary[Future[Any], _Prefetch]
        self._prefetched = weakref.WeakKeyDictionary()

    def try_at_once(
        self,
        origin: Origin,
        data: bytes | memoryview,
        recv: PendingRecv,
        consume: Callable[[], None],
    ) -> bool:
        """The commonest deliveries of a push, at a fraction of the general path's cost.

        The message must be of the receive's own group call, or of none.
        """
        _, _, _, call, _, head = origin
        into = recv.into
        outcome = recv.outcome
        recv.sent_in = call
        undo = functools.partial(self._put_back_pushed, origin, into)
        if into is None or recv.writing is None:
            if head[1] or outcome.done():
                return False
            try:
                value = pickle.loads(head[0])
            except (Exception, SystemExit):  # The general path reports it.
                return False
            return try_to_deliver(outcome, value, undo, consume)
        if recv.busy or not into.is_simple or head != into.head or is_unattended(outcome):
            return False
        with recv.writing.lock:
            if recv.writing.is_closed or not into.is_intact():
                return False
            scatter(memoryview(data), into.items)
            into.mark_written()
            return try_to_deliver(outcome, into.value, undo, consume)

    def take_back(self, call: str) -> Iterator[tuple[Peer, Hashable, PendingRecv]]:
        """Reopens the receives that have that call's messages but weren't asked, newest first."""
        for outcome, prefetch in reversed(list(self._prefetched.items())):
            if prefetch.sent_in == call and reopen(outcome):
                del self._prefetched[outcome]
                recv = PendingRecv(outcome, prefetch.into, prefetch.generation, prefetch.call)
                yield prefetch.peer, prefetch.tag, recv

    def deliver_now(self, message: Incoming, recv: PendingRecv) -> None:
        try:
            if recv.into is not None:
                packed = match_into(message.head, recv.into)
            else:
                packed = message.held or self._allocate(message.head)
        except Exception as error:
            fail(recv.outcome, error)
            return
        if message.data or (message.held is not None and recv.into is not None):
            copy(sources_of(message), packed.carried())
        self._deliver(message, recv, packed)

    def _deliver(self, message: Incoming, recv: PendingRecv, packed: PackedValue) -> None:
        packed.buffers = message.buffers
        try:
            value = packed.open()
        except ConfigError as error:
            # What no `recv` can ever take must not block the messages behind it.
            if recv.into is None and not isinstance(error, RegionError):
                self._remove(message)
            fail(recv.outcome, error)
            return
        self._hand_over(message, recv, value, packed, functools.partial(self._remove, message))

    def _hand_over(
        self,
        message: Incoming,
        recv: PendingRecv,
        value: Any,
        packed: PackedValue | None,
        consume: Callable[[], None],
    ) -> bool:
        """If another thread has cancelled, `into` is its again, so the message must stay."""
        source = message
        recv.sent_in = message.call
        if recv.into is not None and is_unattended(recv.outcome):
            # It may be given back much later, when `into` has long had other uses.
            source = unconsumed(message, packed, self._local.host.device_type)
            packed = source.held
        undo = functools.partial(self._put_back, source, packed)
        if message.call not in ("", recv.call) and not recv.is_promised:
            terms = recv.into, recv.generation, recv.call
            prefetch = _Prefetch(message.call, message.peer, message.tag, *terms)
            self._prefetched[recv.outcome] = prefetch
        is_delivered = try_to_deliver(recv.outcome, value, undo, consume)
        if is_delivered:
            message.data = message.held = None
        return is_delivered

    async def fill(
        self, message: Incoming, recv: PendingRecv, into: PackedValue, guard: WriteGuard
    ) -> None:
        await self._complete_head(message)
        try:
            packed = match_into(message.head, into)
        except Exception as error:
            fail(recv.outcome, error)
            return
        if message.offer is None:
            await wait_for_events(packed.events)
            await copy_yielding(sources_of(message), packed.carried(), guard)
        else:
            await self._pull(message.peer, message.offer, packed, guard)
        packed.stop_unless_intact()
        if packed.extra_copies:
            with guard.writing():
                packed.make_extra_copies()
        message.task = None
        self._deliver(message, recv, packed)

    async def hold(self, message: Incoming) -> None:
        assert message.offer is not None
        await self._complete_head(message)
        shared = message.offer.shared
        packed = None if shared is None else map_frozen(message.head, shared, self._local.maps)
        if packed is None:
            packed = self._allocate(message.head)
            await self._pull(message.peer, message.offer, packed, None)
        else:
            message.peer.count(MAPPED_AS, packed.manifest.nbytes)
        message.held = packed
        self._release_sender(message)

    async def _complete_head(self, message: Incoming) -> None:
        if message.offer is not None and isinstance(message.head, HeadSizes):
            puller = self._puller(message.peer)
            message.head, message.buffers = await puller.pull_head(message.offer, message.head)

    async def _pull(
        self, peer: Peer, terms: Terms, packed: PackedValue, guard: WriteGuard | None
    ) -> None:
        if packed.events:
            await wait_for_events(packed.events)
        puller = self._puller(peer)
        for part in packed.manifest.by_device:
            await puller.pull(terms, part, packed.carried(part), packed, guard, part)

    def _allocate(self, head: Head) -> PackedValue:
        return allocate(head, self._local.host.device_type, self._local.pool)

    def _put_back(self, message: Incoming, packed: PackedValue | None, _value: Any) -> None:
        """Make a value that its receiver never saw a message again. Runs on any thread."""
        on_loop(self._loop, self._file, unconsumed(message, packed, self._local.host.device_type))

    def _put_back_pushed(self, origin: Origin, into: PackedValue | None, value: Any) -> None:
        self._put_back(Incoming(*origin), into, value)
