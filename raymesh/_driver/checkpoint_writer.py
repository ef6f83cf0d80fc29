"""Has the members write sharded commits to disk in the background, one at a time."""

import asyncio
import time
from pathlib import Path
from typing import NamedTuple

import anyio

from raymesh._commits import orders
from raymesh._driver.checkpoints import METADATA, Checkpoints
from raymesh._driver.replicas import Replicas, give_order
from raymesh._future import FINISHED, Future, shield, until_ended, waiting
from raymesh._log import Log
from raymesh._publishing.requests import distinct_skeletons
from raymesh._tasks import TaskOwner, in_thread
from raymesh.errors import MemberLostError, RaymeshError, TransportError

_PAUSE_FACTOR = 9
"""So that waiting for the disk takes at most a tenth of the time."""


class _Unwritten(NamedTuple):
    number: int
    replicas: Replicas


class CheckpointWriter:
    """Of the commits that become safe during a write, only the newest is written."""

    def __init__(self, checkpoints: Checkpoints, tasks: TaskOwner, log: Log) -> None:
        self._checkpoints = checkpoints
        self._tasks = tasks
        self._log = log
        self._newest: _Unwritten | None = None
        self._writing: Future[None] = FINISHED
        self._not_before = 0.0
        self._hurry = asyncio.Event()

    def offer(self, number: int, replicas: Replicas | None) -> None:
        self._newest = None if replicas is None else _Unwritten(number, replicas)
        if self._newest is not None and self._writing.done():
            self._writing = self._tasks.start(self._keep_writing())

    def note_stall(self, seconds: float) -> None:
        self._not_before = max(self._not_before, time.monotonic() + _PAUSE_FACTOR * seconds)

    async def flush(self) -> None:
        self._hurry.set()
        try:
            with waiting("the last commit to reach the disk", self._log):
                await shield(self._writing)
        finally:
            self._hurry.clear()

    async def _keep_writing(self) -> None:
        while self._newest is not None:
            with anyio.move_on_after(self._not_before - time.monotonic()):
                await self._hurry.wait()
            if (commit := self._newest) is None:
                return
            holders = [actor for each in commit.replicas.holders() for actor in each]
            try:
                if commit.replicas.loss() is None:
                    await self._write(commit)
            except (RaymeshError, OSError) as error:
                if isinstance(error, MemberLostError) and any(each.lost for each in holders):
                    continue  # Another has a copy.
                # A TransportError is that of a snapshot whose memory a later commit has taken.
                if commit is self._newest or not isinstance(error, TransportError):
                    self._checkpoints.warn_unwritten(error)
            if commit is self._newest:
                self._newest = None

    async def _write(self, commit: _Unwritten) -> None:
        directory = await in_thread(self._checkpoints.begin_sharded)
        try:
            files, digest = await _write_files(commit.replicas, directory)
            await in_thread(
                lambda: self._checkpoints.save_sharded(commit.number, directory, files, digest)
            )
        except Exception:
            await in_thread(lambda: self._checkpoints.abandon(directory))
            raise


async def _write_files(replicas: Replicas, directory: Path) -> tuple[list[orders.PartFile], str]:
    if loss := replicas.loss():
        raise loss
    writers = [next(iter(each.items())) for each in replicas.holders()]
    with_values = distinct_skeletons(replicas.parts)
    writes = []
    for part, (actor, holding) in enumerate(writers):
        path, contents = (
            directory / f"__{part}_0.distcp",
            (replicas.parts[part], replicas.owned[part]),
        )
        order = orders.WritePart(str(path), holding.snapshot, *contents, part in with_values)
        writes.append(give_order(actor, order))
    await until_ended(writes)
    written = [each.result() for each in writes]
    entries = {file.name: document for file, document in written}
    digest = await give_order(
        writers[0][0], orders.WriteMetadata(str(directory / METADATA), entries)
    )
    return [file for file, _ in written], digest
