"""The receiving end of one channel, and the pulls that stand in line on it.

Each pull is asked for at once, and the sender answers them in that order. So the bytes of one
follow those of the last without a round trip between them.
"""

import asyncio
import contextlib
import itertools
import math
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from raymesh._event_loop import wake
from raymesh._memory.shared import has_spare_descriptors
from raymesh._memory.write_guard import WriteGuard
from raymesh.transport._interface import Channel, QueueingChannel, WideningChannel, WireTransport
from raymesh.transport._messaging.negotiation import SMALL_MESSAGE
from raymesh.transport._messaging.peer import Peer
from raymesh.transport._messaging.protocol import ChannelRequest, CloseChannel, Pull
from raymesh.transport._messaging.state import LocalState
from raymesh.transport._net.stream import Stream
from raymesh.transport._net.tcp_state import bytes_received, bytes_received_from

T = TypeVar("T")

ALONE = math.inf
"""The size of a use that has the channel to itself."""
_MOST_TIMES_LARGER = 4
"""A pull waits behind none that is more than this many times as large."""
_NOISE = 1024
"""Bytes in a tick, which a back end's own chatter may reach."""


@dataclass(eq=False, slots=True)
class PipelineUse:
    """One pull in a pipeline, or another use of its channel."""

    nbytes: float
    number: float = math.inf
    """Its place among the requests, once it has made one."""
    is_waiting: bool = True
    """Whether it has yet to touch the channel, so that a failure isn't held against it."""
    is_interrupted: bool = False
    alarm: asyncio.Timeout | None = None
    vouched: "asyncio.Future[None] | None" = None
    """Ends when the sender has said that the offer stood until its last byte."""


class Pipeline:
    def __init__(self, local: LocalState, peer: Peer, name: str, device: str) -> None:
        self.id = secrets.token_hex(8)
        self.name = name
        self.device = device
        self.channel: Channel | None = None
        self.problem: str | None = None
        self.withdrawn = False
        """The sender closed it through no fault of the transport."""
        self.is_ending = False
        """It takes no more pulls, and closes when the last one has left."""
        self.is_closed = False
        self.is_cheap = False
        """Whether it costs little to open again."""
        self.idle_ticks = 0
        self.stuck_ticks = 0
        self.guard: WriteGuard | None = None
        """That of the last pull, whose writes show its progress."""
        self._local = local
        self._peer = peer
        self._stream: Stream | None = None
        self._places: dict[PipelineUse, None] = {}
        self._vouching: dict[int, asyncio.Future[None]] = {}
        self._largest = 0.0
        self._numbers = itertools.count()
        self._opening = asyncio.Lock()
        self._reading = asyncio.Lock()
        self._progress: tuple[WriteGuard | None, int, int] = None, 0, 0

    @property
    def is_busy(self) -> bool:
        return bool(self._places)

    def takes(self, nbytes: float) -> bool:
        """A device's channel holds memory there, so its pulls share one whatever their sizes."""
        if self.is_ending or not self._places:
            return not self.is_ending
        if ALONE in (nbytes, self._largest):
            return False
        is_alike = self._largest <= _MOST_TIMES_LARGER * max(nbytes, SMALL_MESSAGE)
        return is_alike or not nbytes or self.device != "cpu"

    def enter(self, nbytes: float) -> PipelineUse:
        self._largest = max(self._largest, nbytes) if self._places else nbytes
        place = PipelineUse(nbytes)
        self._places[place] = None
        return place

    def leave(self, place: PipelineUse) -> None:
        del self._places[place]
        self.idle_ticks = self.stuck_ticks = 0
        if self.is_ending and not self._places:
            self.close()

    async def carry(self, place: PipelineUse, use: Callable[[Channel], Awaitable[None]]) -> None:
        """If `use` ends early, its bytes are still to come, so the pulls behind it start anew."""
        try:
            async with asyncio.timeout(None) as place.alarm:
                await use(self.channel or await self._open(place))
        except BaseException:
            self.is_ending = True
            if not place.is_interrupted:
                for other in self._places:
                    if other.number >= place.number and other is not place:
                        _interrupt(other)
            raise
        finally:
            place.alarm = None

    async def pull(self, place: PipelineUse, pull: Pull, read: Callable[[], Awaitable[T]]) -> T:
        """Asks for the bytes now, and calls `read` when they are next on the channel."""
        _refuse_if_interrupted(place)
        place.number = number = next(self._numbers)
        if pull.needs_word:
            place.vouched = self._vouching[number] = asyncio.get_running_loop().create_future()
        self._peer.post(pull._replace(number=number))
        place.is_waiting = True
        async with self._reading:
            _refuse_if_interrupted(place)
            place.is_waiting = False
            result = await read()
        if place.vouched is not None:
            await place.vouched
        return result

    def on_sent(self, number: int) -> None:
        wake(self._vouching.pop(number))

    def note_progress(self, nbytes: int) -> None:
        self.stuck_ticks = 0
        self._peer.count(self.name, nbytes)

    def is_stuck(self) -> bool:
        """Whether nothing has arrived since this was last asked, for a reason of its own."""
        sockets = self._local.sockets.get(self.name, ())
        nbytes = bytes_received_from(self._peer.address.host, sockets)
        nbytes += 0 if self._stream is None else bytes_received(self._stream.connection)
        writes = self.guard.writes if self.guard else 0
        last_guard, last_writes, last_nbytes = self._progress
        self._progress = self.guard, writes, nbytes
        has_written = writes != (last_writes if last_guard is self.guard else 0)
        is_queued = isinstance(self.channel, QueueingChannel) and self.channel.is_queued
        return not (has_written or is_queued or abs(nbytes - last_nbytes) > _NOISE)

    def fail(self, problem: str) -> None:
        self.problem = self.problem or problem
        self.is_ending = True
        for place in self._places:
            _interrupt(place)
        if not self._places:
            self.close()

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = self.is_ending = True
            self._peer.post_when_connected(CloseChannel(self.id))
            if self._stream is not None:
                self._stream.close()
            if self.channel is not None:
                self.channel.close()

    async def _open(self, place: PipelineUse) -> Channel:
        async with self._opening:
            _refuse_if_interrupted(place)
            if self.channel is None:
                place.is_waiting = False
                transport = await self._local.transport(self.name)
                self.is_cheap = isinstance(transport, WireTransport)
                self._stream, _ = await self._peer.dial(
                    ChannelRequest(self.id, self.name, self.device)
                )
                self.channel = await self._local.connect(
                    transport, self._stream, self.device, sending=False
                )
                if isinstance(self.channel, WideningChannel):
                    self.channel.widen = self._widen
            return self.channel

    def _widen(self) -> None:
        if has_spare_descriptors():
            self._peer.tasks.start(self._add_connection())

    async def _add_connection(self) -> None:
        """The sender uses it only once it is adopted here, so a failure loses nothing."""
        assert isinstance(self.channel, WideningChannel)
        with contextlib.suppress(OSError):
            request = ChannelRequest(self.id, self.name, self.device, is_extra=True)
            stream, _ = await self._peer.dial(request)
            if self.is_closed:
                return stream.close()
            self.channel.adopt(stream)
            await stream.send(None)


def _interrupt(place: PipelineUse) -> None:
    place.is_interrupted = True
    if place.alarm is not None and not place.alarm.expired():
        place.alarm.reschedule(0)


def _refuse_if_interrupted(place: PipelineUse) -> None:
    """A lock can wake its next task before the alarm does."""
    if place.is_interrupted:
        raise ConnectionAbortedError("the channel was closed")
