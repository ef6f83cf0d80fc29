"""Has a commit's holders write it to `checkpoint_dir`, one commit at a time."""

import asyncio
import contextlib
import math
import time
from typing import NamedTuple

import anyio

from raymesh._checkpoints.directory import Checkpoints
from raymesh._checkpoints.folder import Folder
from raymesh._checkpoints.index import Contents
from raymesh._commits import orders
from raymesh._commits.parts import divide_ownership
from raymesh._driver.replicas import Replicas, give_order, is_lost
from raymesh._future import FINISHED, Future, shield, until_ended, waiting
from raymesh._log import Log
from raymesh._publishing.requests import distinct_skeletons
from raymesh._tasks import TaskOwner, in_thread
from raymesh.errors import ConfigError, MemberLostError, RaymeshError, TransportError

_PAUSE_FACTOR = 9
"""So that waiting for the disk takes at most a tenth of the time."""
_LEAST_PATIENCE = 10.0
_PATIENCE_FACTOR = 5
"""Storage counts as out of reach once a write takes this many times as long as the last."""


class _Offered(NamedTuple):
    number: int
    replicas: Replicas
    score: float | None


class CheckpointWriter:
    """Of the commits that become safe during a write, only the newest is written."""

    def __init__(self, checkpoints: Checkpoints, tasks: TaskOwner, log: Log) -> None:
        self._checkpoints = checkpoints
        self._tasks = tasks
        self._log = log
        self._newest: _Offered | None = None
        self._is_due = False
        """Whether the newest is still to be tried."""
        self._error: Exception | None = None
        self._has_failed = False
        """Whether the last write that has ended did."""
        self._patience = math.inf
        """How long a commit waits for its write. It is 0 while the storage is out of reach."""
        self._writing: Future[None] = FINISHED
        self._not_before = 0.0
        self._hurry = asyncio.Event()
        self._owned: tuple[object, list[orders.OwnedTiles]] = None, []
        """What each part writes, for the latest kind of commit."""

    def offer(self, number: int, replicas: Replicas, score: float | None) -> None:
        self._newest = _Offered(number, replicas, score)
        self._begin_writing()

    def forget(self) -> None:
        """The run has gone back to a checkpoint."""
        self._newest = None

    def note_stall(self, seconds: float) -> None:
        self._not_before = max(self._not_before, time.monotonic() + _PAUSE_FACTOR * seconds)

    async def keep_the_best(self, next_score: float | None) -> None:
        """Call this before a commit replaces the newest, which mustn't be skipped if it is best."""
        if self._newest and (score := self._newest.score) is not None and not self._has_failed:
            best = self._checkpoints.best_score
            if (best is None or score < best) and (next_score is None or score <= next_score):
                await self.flush()

    async def flush(self) -> None:
        self._hurry.set()
        try:
            with waiting("the last commit to reach checkpoint_dir", self._log):
                await shield(self._writing)
        finally:
            self._hurry.clear()

    async def flush_if_reachable(self) -> None:
        """Each try at storage that is out of reach can take a minute, which no step should."""
        if self._has_failed or not self._patience:
            return
        with anyio.move_on_after(self._patience):
            return await self.flush()
        self._log.warning(
            "checkpoint_dir doesn't answer, so commits go on without it until it does",
            waited=round(self._patience),
        )
        self._patience = 0

    async def write_last(self) -> None:
        """Raises unless the newest commit is there in the end, even if it once was."""
        await self.flush()
        if self._newest is None or await in_thread(self._has_newest):
            return
        self._begin_writing()
        await self.flush()
        if self._error is not None:
            raise RaymeshError(
                f"commit {self._newest.number} is the run's last, and it couldn't be written to "
                f"checkpoint_dir: {self._error}"
            )

    def _has_newest(self) -> bool:
        assert self._newest is not None
        with contextlib.suppress(ConfigError):
            found = None if self._error else self._checkpoints.load()
            return found is not None and found.number == self._newest.number
        return False

    def _begin_writing(self) -> None:
        self._is_due = True
        if self._writing.done():
            self._writing = self._tasks.start(self._keep_writing())

    async def _keep_writing(self) -> None:
        while self._is_due:
            with anyio.move_on_after(self._not_before - time.monotonic()):
                await self._hurry.wait()
            commit, self._is_due, self._error = self._newest, False, None
            if commit is None:
                return
            holders = [holder for each in commit.replicas.holders() for holder in each]
            began = time.monotonic()
            try:
                await self._write(commit)
                self._has_failed = False
                self._patience = max(_LEAST_PATIENCE, _PATIENCE_FACTOR * (time.monotonic() - began))
            except (RaymeshError, OSError) as error:
                self._error = error
                if commit.replicas.loss() is not None:
                    continue  # The run goes back, and says so.
                if isinstance(error, MemberLostError) and any(map(is_lost, holders)):
                    self._is_due = True  # Another has a copy.
                # A TransportError is that of a snapshot whose memory a later commit has taken.
                elif commit is self._newest or not isinstance(error, TransportError):
                    self._has_failed = True
                    self._log.warning("a checkpoint wasn't written", error=str(error))

    async def _write(self, commit: _Offered) -> None:
        if loss := commit.replicas.loss():
            raise loss
        checkpoints = self._checkpoints
        owned = await self._ownership(commit.replicas.parts)
        folder = await in_thread(lambda: checkpoints.begin(commit.number))
        try:
            contents = await _write_files(commit.replicas, owned, folder)
            await in_thread(
                lambda: checkpoints.complete(commit.number, folder, contents, commit.score)
            )
        except Exception:
            await in_thread(lambda: checkpoints.abandon(folder))
            raise

    async def _ownership(self, parts: list[orders.CommitPart]) -> list[orders.OwnedTiles]:
        kind = [(part.layout.digest, part.absent, part.own) for part in parts]
        if kind != self._owned[0]:
            self._owned = kind, await in_thread(lambda: divide_ownership(parts))
        return self._owned[1]


async def _write_files(
    replicas: Replicas, owned: list[orders.OwnedTiles], folder: Folder
) -> Contents:
    if loss := replicas.loss():
        raise loss
    writers = replicas.writers()
    with_values = distinct_skeletons(replicas.parts)
    writes = []
    for number, (holder, holding) in enumerate(writers):
        order = orders.WritePart(
            folder=folder,
            name=f"__{number}_0.distcp",
            snapshot=holding.snapshot,
            part=replicas.parts[number],
            owned=owned[number],
            with_values=number in with_values,
        )
        writes.append(give_order(holder, order))
    await until_ended(writes)
    written = [each.result() for each in writes]
    entries = {file.name: document for file, document in written}
    digest = await give_order(writers[0][0], orders.WriteMetadata(folder, entries))
    return Contents([file for file, _ in written], digest, {"sharded": replicas.is_sharded})
