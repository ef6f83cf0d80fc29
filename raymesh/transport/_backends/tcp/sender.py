"""The sending end of a `tcp` channel. It gives each piece to the next flow that has room."""

import asyncio
import time
from collections.abc import Sequence

from raymesh._event_loop import wake
from raymesh._memory.shared import has_spare_descriptors
from raymesh.transport._backends.tcp.flow import SMALLEST_PIECE, OutgoingFlow
from raymesh.transport._backends.tcp.lending import Lender, is_worth_lending
from raymesh.transport._backends.tcp.pieces import CONFIRMED, HEADER, Stretch
from raymesh.transport._backends.tcp.tuner import FlowTuner
from raymesh.transport._interface import WideningChannel
from raymesh.transport._net.stream import Stream
from raymesh.transport._net.tcp_state import bytes_acknowledged, bytes_in_flight, round_trip

_WIDE_FROM = 2 * 1024 * 1024
"""Extra flows are for a burst of at least this many bytes."""
_LARGEST_COPIED = 4 * 1024 * 1024
"""What a socket can't take of a piece is copied once more when its call ends."""
_LONE_BELOW = 1024
"""A shorter piece shares a packet with the next. If a rested flow begins with such a packet alone,
BBR distrusts its round trip and stops the flow for 200 ms to measure anew."""
_SHORTEST_GAP = 0.003
_IDLE_SECONDS = 15.0


class TcpSender(WideningChannel):
    def __init__(self, stream: Stream, widths: dict[str, int]) -> None:
        self._flows = [OutgoingFlow(stream, self._on_news)]
        self._host: str = stream.connection.getpeername()[0]
        self._widths = widths
        self._round_trip = round_trip(stream.connection)
        self._tuner = FlowTuner(self._round_trip, widths.get(self._host))
        self._is_local = self._host == stream.connection.getsockname()[0]
        self._may_lend = not stream.is_encrypted
        self._position = 0
        self._burst_from = 0
        """The position after the last time that the channel had nothing to send."""
        self._returned_at = 0.0
        self._reading: tuple[float, int] | None = None
        """When this burst was last measured, and the bytes delivered until then."""
        self._turn = 0
        self._asked = 0
        self._adopted = 0
        self._failure: OSError | None = None
        self._news: asyncio.Future[None] | None = None

    def adopt(self, stream: Stream) -> None:
        self._adopted += 1
        self._flows.append(OutgoingFlow(stream, self._on_news))
        self._reading = None
        self._on_news(None)

    async def recv(self, buffers: Sequence[memoryview]) -> None:
        raise TypeError("this end of the channel only sends")

    async def send(self, buffers: Sequence[memoryview]) -> None:
        stretch = Stretch(buffers, self._position)
        now = time.monotonic()
        if now - self._returned_at > _SHORTEST_GAP + self._round_trip / 2:
            self._burst_from = stretch.start
            self._reading = None
        if len(self._flows) > 1:
            self._close_idle_flow(now)
        if (
            self._may_lend
            and self._tuner.width == 1
            and is_worth_lending(buffers, stretch.end - stretch.start, self._round_trip)
        ):
            await self._lend(stretch)
        else:
            await self._write(stretch, None)
            while len(self._flows) == 1 and not self._flows[0].is_free:
                await self._wait()
            for flow in self._flows:
                flow.let_go()
        self._returned_at = time.monotonic()

    def close(self) -> None:
        for flow in self._flows:
            flow.close()

    async def _lend(self, stretch: Stretch) -> None:
        lender = Lender()
        first = self._flows[0]
        try:
            await self._write(stretch, lender)
            while not all(flow.is_free for flow in self._flows):
                await self._wait()
        finally:
            lender.close()
        await first.stream.read(1)
        await first.stream.write(CONFIRMED)

    async def _write(self, stretch: Stretch, lender: Lender | None) -> None:
        """The `lender` serves only the first flow, since its pipe holds one piece at a time."""
        while self._position < stretch.end:
            is_wide = stretch.end - self._burst_from >= _WIDE_FROM
            if is_wide:
                self._ask_for_flows()
            if (flow := self._free_flow(self._tuner.width if is_wide else 1)) is None:
                await self._wait()
                continue
            size = stretch.end - self._position
            if not self._is_local and size > SMALLEST_PIECE:
                size = min(size, flow.piece_size(), size if lender else _LARGEST_COPIED)
                if size >= _WIDE_FROM:  # Where the cores are the limit, flows are seldom full.
                    self._measure()
            header = HEADER.pack(self._position, size, self._asked, lender is not None)
            piece = stretch.cut(self._position, size)
            holds = size < _LONE_BELOW and len(self._flows) > 1
            flow.write(header, piece, lender if flow is self._flows[0] else None, holds=holds)
            self._turn -= holds
            self._position += size

    def _free_flow(self, width: int) -> OutgoingFlow | None:
        if self._failure is not None:
            raise self._failure
        width = min(width, len(self._flows))
        for _ in range(width):
            self._turn = (self._turn + 1) % width
            if (flow := self._flows[self._turn]).is_free:
                flow.used_at = time.monotonic()
                return flow
        return None

    def _ask_for_flows(self) -> None:
        lacking = self._tuner.width - len(self._flows) - (self._asked - self._adopted)
        if lacking > 0 and has_spare_descriptors():
            self._asked += lacking

    def _close_idle_flow(self, now: float) -> None:
        flow = self._flows[-1]
        if now - flow.used_at > _IDLE_SECONDS and not bytes_in_flight(flow.stream.connection):
            flow.write(HEADER.pack(0, 0, 0, False), [], None)
            self._flows.pop().close()
            self._reading = None

    async def _wait(self) -> None:
        if self._failure is not None:
            raise self._failure
        if not self._is_local:
            self._measure()
        self._news = asyncio.get_running_loop().create_future()
        await self._news

    def _measure(self) -> None:
        """Not while flows are yet to come, or while those that were left out still deliver."""
        width = self._tuner.width
        sockets = [flow.stream.connection for flow in self._flows]
        last, self._reading = self._reading, None
        is_wide = self._position - self._burst_from >= _WIDE_FROM or width == 1
        if not is_wide or len(sockets) < width or any(map(bytes_in_flight, sockets[width:])):
            return
        now = time.monotonic()
        delivered = sum(map(bytes_acknowledged, sockets))
        self._reading = now, delivered
        if last is not None:
            self._tuner.observe(now - last[0], delivered - last[1])
            if self._tuner.width != width:
                self._reading = None
                self._widths[self._host] = self._tuner.proven

    def _on_news(self, failure: OSError | None) -> None:
        self._failure = self._failure or failure
        if self._news is not None:
            wake(self._news)
