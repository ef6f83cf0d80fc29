"""Fills an inflow from the best of its sources, and leaves one that is dead, frozen or slow.

Nobody knows how fast a link should be. So now and then the next source is given a short trial,
and takes over if it is more than twice as fast. It refuses unless it is well ahead of this reader,
which in a chain that works only the first is.
"""

import asyncio
import contextlib
import itertools
import time

from raymesh._publishing.deltas import DamagedDelta
from raymesh._publishing.protocol import Holding, ReadChunks
from raymesh._publishing.streams import Inflow, discard, receive
from raymesh.errors import MemberLostError, RaymeshError, TransportError
from raymesh.transport._interface import Channel
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._messaging.pipeline import Pipeline

_WATCH_SECONDS = 0.6
_RECENT_SECONDS = 0.15
_TRIAL_SECONDS = 0.05
_PATIENCE_SECONDS = 0.5
"""For a trial's first answer."""
_ADVANTAGE = 2.0


class InflowPuller:
    def __init__(
        self,
        endpoint: Endpoint,
        key: str,
        selection: str,
        inflow: Inflow,
        link_rate: float,
        document: bytes = b"",
    ) -> None:
        self.unreachable: set[str] = set()
        self.slow: set[str] = set()
        self.interrupted = False
        """Whether a receive was cut short, after which some back ends may still write."""
        self.error: TransportError | None = None
        self._endpoint = endpoint
        self._key = key
        self._selection = selection
        self._document = document
        self._inflow = inflow
        self._link_rate = link_rate
        self._left: tuple[str, float] | None = None
        """The source that was left last, and its rate."""

    async def pull(self, sources: list[Holding]) -> bool:
        """Whether the inflow is complete."""
        inflow = self._inflow
        while sources and inflow.done < len(inflow.chunks):
            source, began, covered = sources[0], time.monotonic(), inflow.covered
            try:
                async with asyncio.timeout(None) as alarm:
                    watching = self._endpoint.tasks.start(self._watch(sources, alarm))
                    try:
                        await self._pull_from(source)
                    finally:
                        watching.cancel()
            except TimeoutError:
                continue
            except MemberLostError:
                self.unreachable.add(source.holder.id)
            except TransportError as error:
                self.error = error
            sources.remove(source)
            rate = (inflow.covered - covered) / max(time.monotonic() - began, 1e-6)
            if self._left and rate > _ADVANTAGE * self._left[1]:  # So it wasn't our own link.
                self.slow.add(self._left[0])
        return inflow.done == len(inflow.chunks)

    async def _pull_from(self, source: Holding) -> None:
        inflow, peer = self._inflow, self._endpoint.peer(source.holder)

        async def transfer(pipeline: Pipeline, channel: Channel) -> None:
            span = inflow.done, len(inflow.chunks)
            base = inflow.base if inflow.base_segment else 0
            where = pipeline.id, self._key, source.snapshot, self._selection
            rate = self._link_rate
            peer.post(ReadChunks(*where, *span, base, rate, trial=False, document=self._document))
            try:
                await receive(channel, inflow, pipeline.note_progress)
            except DamagedDelta as error:
                self._endpoint.local.log.warning(
                    "a delta was refused", key=self._key, reason=str(error)
                )
                inflow.base_segment = None
                raise  # The channel is opened again, for the bytes themselves.
            except BaseException:
                self.interrupted = True
                raise

        await self._endpoint.puller(peer).use_channel(transfer)

    async def _watch(self, sources: list[Holding], alarm: asyncio.Timeout) -> None:
        inflow, best, turn = self._inflow, 0.0, 0
        total = sum(chunk.nbytes for chunk in inflow.chunks)
        while len(sources) > 1:
            marks = []
            for seconds in (_WATCH_SECONDS, _RECENT_SECONDS):
                marks.append((inflow.covered, time.monotonic()))
                await asyncio.sleep(seconds)
            rate = _rate_since(inflow, marks)
            # The nearest first, so that of a chain behind one slow relay only the first moves.
            best, turn = (rate, 0) if rate < best / 2 else (max(best, rate), turn)
            if total - inflow.covered <= rate * _WATCH_SECONDS:
                continue
            other = sources[1 + turn % (len(sources) - 1)]
            turn += 1
            if (offered := await self._try(other, rate)) <= _ADVANTAGE * rate:
                continue
            # A pause of the first source stops the whole chain, and both may just have woken.
            marks.append((inflow.covered, time.monotonic()))
            await asyncio.sleep(_RECENT_SECONDS)
            if offered > _ADVANTAGE * _rate_since(inflow, marks):
                self._left = sources[0].holder.id, rate
                sources.remove(other)
                sources[:] = [other, *sources[1:], sources[0]]
                return alarm.reschedule(0)

    async def _try(self, source: Holding, rate: float) -> float:
        """The source's rate for the next chunks, or 0 if it is no better than `rate`."""
        start, peer = self._inflow.done, self._endpoint.peer(source.holder)
        sizes = itertools.accumulate(chunk.nbytes for chunk in self._inflow.chunks[start:])
        wanted = _ADVANTAGE * rate * _TRIAL_SECONDS
        stop = start + max(sum(size <= wanted for size in sizes), 1)
        chunks = self._inflow.chunks[start:stop]
        nbytes = sum(chunk.nbytes for chunk in chunks)
        began, measured, loop = 0.0, 0.0, self._endpoint.loop

        def started() -> None:
            nonlocal began
            began = time.monotonic()
            enough = nbytes / (_ADVANTAGE * rate) if rate else _WATCH_SECONDS * 8
            alarm.reschedule(loop.time() + enough)

        async def transfer(pipeline: Pipeline, channel: Channel) -> None:
            nonlocal measured
            where = pipeline.id, self._key, source.snapshot, self._selection
            peer.post(ReadChunks(*where, start, stop, 0, 0.0, trial=True, document=self._document))
            if await discard(channel, chunks, pipeline.note_progress, started):
                measured = nbytes / max(time.monotonic() - began, 1e-6)

        with contextlib.suppress(TimeoutError, RaymeshError):
            async with asyncio.timeout(_PATIENCE_SECONDS) as alarm:
                await self._endpoint.puller(peer).use_channel(transfer)
        return measured


def _rate_since(inflow: Inflow, marks: list[tuple[int, float]]) -> float:
    """The highest, so that a source that has just recovered isn't left."""
    return max((inflow.covered - covered) / (time.monotonic() - at) for covered, at in marks)
