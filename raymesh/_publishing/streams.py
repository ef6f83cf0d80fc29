"""A selection's chunks on a channel, in frames, as fast as their holder comes to have them."""

import asyncio
import functools
import pickle
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from raymesh._event_loop import Signal
from raymesh._memory.addresses import bare_view
from raymesh._memory.buffers import Window
from raymesh._memory.segments import Segment
from raymesh._memory.strided import gather_views, is_flat, scatter_views
from raymesh._publishing.deltas import DeltaDecoder, DeltaEncoder
from raymesh._publishing.protocol import ReadChunks
from raymesh._values.plan import Chunk
from raymesh._values.staging import WINDOW
from raymesh.transport._interface import Channel

_HEADER = struct.Struct("!BII")
"""A frame's kind, how many chunks it has, and the size of its deltas."""
_BYTES, _DELTAS, _WAITING, _REFUSED = range(4)
_KEEP_ALIVE_SECONDS = 4.0
_FRAME_SECONDS = 0.004
_IN_SOCKET_BUFFERS = 4 * 1024 * 1024
_DELTA_FRAME = 2 * 1024 * 1024
_CHUNKS_IN_A_TURN = 4
_KEPT_DELTAS = 0.25


@dataclass(eq=False)
class Inflow:
    """One selection on its way into a segment, from where it is relayed."""

    chunks: list[Chunk]
    segment: Segment
    base: int = 0
    """The version that deltas may start from."""
    base_segment: Segment | None = None
    done: int = 0
    failed: bool = False
    changed: Signal = field(default_factory=Signal)
    deltas: dict[int, bytes] = field(default_factory=dict)
    """Kept to be passed on, since a relay overwrites their base."""
    began: float = float("inf")
    allocating: float = 0.0
    """The seconds since then that say nothing about the link."""
    covered: int = 0
    """The bytes of the chunks that are done, of which `dense` came as they are."""
    dense: int = 0
    on_wire: int = 0


class FrameSender:
    """Answers one `ReadChunks`."""

    def __init__(
        self, channel: Channel, read: ReadChunks, segment: Segment, chunks: list[Chunk]
    ) -> None:
        self._channel = channel
        self._read = read
        self._segment = segment
        self._chunks = chunks
        self._began = time.monotonic()
        self._sent = 0

    async def send_own(self, base: Segment | None) -> None:
        total = sum(chunk.nbytes for chunk in self._chunks[self._read.start : self._read.stop])
        encoder = None if base is None else DeltaEncoder(self._read.link_rate, total)

        @functools.lru_cache(maxsize=1)  # A frame ends at the first chunk of the other kind.
        def delta_of(index: int) -> bytes | None:
            if encoder is None or base is None:
                return None
            nbytes, width, views = self._chunks[index]
            ours, old = self._segment.start, base.start
            return encoder.encode(
                nbytes, width, lambda: (gather_views(ours, views), gather_views(old, views))
            )

        position = self._read.start
        while position < self._read.stop:
            position = await self._send_frame(position, self._read.stop, delta_of)

    async def relay(self, inflow: Inflow) -> None:
        position, stop = self._read.start, self._read.stop
        deltas = inflow.deltas if self._read.base == inflow.base else {}
        while position < stop:
            if inflow.failed or (self._read.trial and inflow.done < stop):
                return await refuse(self._channel)
            if position < inflow.done:
                position = await self._send_frame(position, min(inflow.done, stop), deltas.get)
            elif not await inflow.changed.wait(_KEEP_ALIVE_SECONDS):
                await _send_header(self._channel, _WAITING)

    async def _send_frame(
        self, start: int, stop: int, delta_of: Callable[[int], bytes | None]
    ) -> int:
        deltas = [delta_of(start)]
        dense = deltas[0] is None
        room = (self._frame_size() if dense else _DELTA_FRAME) - self._chunks[start].nbytes
        for index in range(start + 1, stop):
            room -= self._chunks[index].nbytes
            if room < 0 or ((delta := delta_of(index)) is None) != dense:
                break
            deltas.append(delta)
        end = start + len(deltas)
        if dense:
            buffers = [gather_views(self._segment.start, c.views) for c in self._chunks[start:end]]
            await _send_header(self._channel, _BYTES, len(deltas))
        else:
            buffers = [memoryview(bytearray(pickle.dumps(deltas, 5)))]
            await _send_header(self._channel, _DELTAS, len(deltas), len(buffers[0]))
        await self._channel.send(Window(buffers, self._segment))
        self._sent += sum(map(len, buffers))
        if _is_time_to_yield(start, end):
            await asyncio.sleep(0)
        return end

    def _frame_size(self) -> float:
        """Long frames cost less on a fast link. On a slow one they would hold each relay up."""
        rate = (self._sent - _IN_SOCKET_BUFFERS) / max(time.monotonic() - self._began, 1e-6)
        return min(rate * _FRAME_SECONDS, WINDOW)


async def refuse(channel: Channel) -> None:
    await _send_header(channel, _REFUSED)


async def receive(channel: Channel, inflow: Inflow, count: Callable[[int], None]) -> None:
    """Until the inflow is complete, or the holder refuses. `count` gets the bytes on the wire."""
    decoder = None
    while inflow.done < len(inflow.chunks):
        kind, number, size = await _receive_header(channel)
        if kind == _REFUSED:
            return
        chunks = inflow.chunks[inflow.done : inflow.done + number]
        nbytes = sum(chunk.nbytes for chunk in chunks)
        if chunks:
            inflow.began = min(inflow.began, time.monotonic())
            _allocate(inflow, chunks)
        if kind == _BYTES:
            await _receive_bytes(channel, inflow.segment, chunks)
            inflow.dense += nbytes
        elif kind == _DELTAS:
            payload = memoryview(bytearray(size))
            await channel.recv(Window([payload], payload))
            decoder = decoder or DeltaDecoder()
            _apply(decoder, inflow, chunks, pickle.loads(payload))
        inflow.done += number
        inflow.covered += nbytes
        inflow.on_wire += size or nbytes
        count(size or nbytes)
        inflow.changed.fire()
        if _is_time_to_yield(inflow.done - number, inflow.done):
            await asyncio.sleep(0)


async def discard(
    channel: Channel,
    chunks: list[Chunk],
    on_frame: Callable[[int], None],
    started: Callable[[], None],
) -> bool:
    """Receive the chunks of a trial. Returns whether the holder had them."""
    position = 0
    while position < len(chunks):
        kind, number, _ = await _receive_header(channel)
        if kind == _REFUSED:
            return False
        if not position:
            started()
        buffers = [memoryview(bytearray(c.nbytes)) for c in chunks[position : position + number]]
        await channel.recv(Window(buffers, buffers))
        on_frame(sum(map(len, buffers)))
        position += number
    return True


def _is_time_to_yield(start: int, end: int) -> bool:
    """A stream that never has to wait must still let the others run."""
    return start // _CHUNKS_IN_A_TURN != end // _CHUNKS_IN_A_TURN


def _allocate(inflow: Inflow, chunks: list[Chunk]) -> None:
    if not inflow.segment.is_allocated:
        began = time.monotonic()
        end = max(view.end for chunk in chunks for view in chunk.views)
        for step in inflow.segment.allocation_steps(end):
            step()
        inflow.allocating += time.monotonic() - began


async def _receive_bytes(channel: Channel, segment: Segment, chunks: list[Chunk]) -> None:
    # One buffer for each chunk, as at the sender, however either lays its bytes out.
    buffers = [
        bare_view(segment.start + views[0].offset, nbytes)
        if is_flat(views)
        else memoryview(bytearray(nbytes))
        for nbytes, _, views in chunks
    ]
    await channel.recv(Window(buffers, segment))
    for chunk, buffer in zip(chunks, buffers, strict=True):
        if not is_flat(chunk.views):
            scatter_views(buffer, segment.start, chunk.views)


def _apply(decoder: DeltaDecoder, inflow: Inflow, chunks: list[Chunk], deltas: list[bytes]) -> None:
    segment, base = inflow.segment, inflow.base_segment
    assert base is not None
    for index, ((nbytes, width, views), delta) in enumerate(zip(chunks, deltas, strict=True)):
        memory = gather_views(base.start, views)
        if is_flat(views) and base is not segment:
            old, memory = memory, gather_views(segment.start, views)
            memory[:] = old
        decoder.apply(delta, memory, width)
        if not is_flat(views):
            scatter_views(memory, segment.start, views)
        if len(delta) <= _KEPT_DELTAS * nbytes:
            inflow.deltas[inflow.done + index] = delta


async def _send_header(channel: Channel, kind: int, number: int = 0, size: int = 0) -> None:
    header = memoryview(bytearray(_HEADER.pack(kind, number, size)))
    await channel.send(Window([header], header))


async def _receive_header(channel: Channel) -> tuple[int, int, int]:
    header = memoryview(bytearray(_HEADER.size))
    await channel.recv(Window([header], header))
    kind, number, size = _HEADER.unpack(header)
    return kind, number, size
