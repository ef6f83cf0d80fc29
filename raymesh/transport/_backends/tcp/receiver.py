"""The receiving end of a `tcp` channel. It reads each flow's pieces straight to their places."""

import asyncio
from collections.abc import Sequence

from raymesh._event_loop import wake
from raymesh._memory.write_guard import WriteGuard
from raymesh.transport._backends.tcp.pieces import CONFIRMED, HEADER, Stretch
from raymesh.transport._interface import WideningChannel
from raymesh.transport._net.stream import Stream


class _IncomingFlow:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.header = memoryview(bytearray(HEADER.size))
        self.rest = [self.header]
        """Where its next bytes go. It is empty while its piece waits for a later call."""
        self.size = 0
        """That of the piece which is being read, or 0 while a header is."""


class TcpReceiver(WideningChannel):
    def __init__(self, stream: Stream) -> None:
        self._first = stream
        self._flows = [_IncomingFlow(stream)]
        self._position = 0
        self._missing = 0
        self._asked = 0
        self._was_lent = False
        self._news: asyncio.Future[None] | None = None

    def adopt(self, stream: Stream) -> None:
        self._flows.append(_IncomingFlow(stream))
        if self._news is not None:
            wake(self._news)

    async def send(self, buffers: Sequence[memoryview]) -> None:
        raise TypeError("this end of the channel only receives")

    async def recv(self, buffers: Sequence[memoryview]) -> None:
        stretch = Stretch(buffers, self._position)
        guard = getattr(buffers, "guard", None)
        self._position = stretch.end
        self._missing = stretch.end - stretch.start
        self._was_lent = False
        while True:
            for flow in self._flows[::-1]:  # Or small calls would never see the last ones end.
                self._read(flow, stretch, guard)
            if not self._missing:
                break
            self._news = asyncio.get_running_loop().create_future()
            for flow in self._flows:
                if flow.rest:
                    flow.stream.readable(sum(map(len, flow.rest)), self._news)
            await self._news
        if self._was_lent:
            await self._first.write(CONFIRMED)
            await self._first.read(1)

    def close(self) -> None:
        for flow in self._flows:
            flow.stream.close()

    def _read(self, flow: _IncomingFlow, stretch: Stretch, guard: WriteGuard | None) -> None:
        """Whatever has arrived on the flow for this call."""
        while self._missing and flow.stream.read_arrived(flow.rest, guard if flow.size else None):
            if flow.size:
                self._missing -= flow.size
                flow.size = 0
                flow.rest = [flow.header]
                continue
            offset, size, asked, is_lent = HEADER.unpack(flow.header)
            while self._asked < asked:
                self._asked += 1
                self.widen()
            if not size:
                self._flows.remove(flow)
                return flow.stream.close()
            if offset >= stretch.end:
                return
            if offset < stretch.start or offset + size > stretch.end:
                raise ConnectionError("the two ends of a channel are out of step")
            self._was_lent |= is_lent
            flow.size = size
            flow.rest = stretch.cut(offset, size)
