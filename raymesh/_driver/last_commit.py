"""A run's last safe commit: where it is kept, and keeping it through losses and resizes."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Sequence
from typing import Any

import ray

from raymesh._checkpoints.directory import Checkpoints
from raymesh._checkpoints.index import Checkpoint, Contents
from raymesh._checkpoints.marker import Marker
from raymesh._commits import orders
from raymesh._commits.placement import dispensable
from raymesh._commits.service import CommitService
from raymesh._driver.checkpoint_writer import CheckpointWriter
from raymesh._driver.member_actor import MemberActor
from raymesh._driver.replicas import Holder, Replicas, Stayers, give_order
from raymesh._future import FINISHED, Future, all_of, until_ended, waiting
from raymesh._log import Log
from raymesh._tasks import TaskOwner, in_thread
from raymesh.errors import MemberLostError, RaymeshError

_commit_names = itertools.count(1)
"""They keep rising from one run to the next, since a member may serve several."""
_LARGEST_INLINE = 32 * 1024


class LastCommit:
    def __init__(
        self,
        checkpoints: Checkpoints | None,
        driver: CommitService,
        stayers: Stayers,
        tasks: TaskOwner,
        log: Log,
    ) -> None:
        """`driver` holds the parts of a state that isn't sharded."""
        self.driver = driver
        self.stayers = stayers
        self.metrics: dict[str, float | str] = {}
        self.ending: Future[None] = FINISHED
        """While the run ends, this waits for its last checkpoint."""
        self._checkpoints = checkpoints
        self._writer = None
        if checkpoints is not None and checkpoints.is_writable:
            self._writer = CheckpointWriter(checkpoints, tasks, log)
        self._tasks = tasks
        self._log = log
        self._state: Replicas | Checkpoint | None = None
        self._number, self._time = 0, 0.0
        self._highest = checkpoints.highest_number() if checkpoints else 0
        self._begun = next(_commit_names)
        self._able_to_write: set[MemberActor] = set()
        self.inherited: str | None = None
        """The checkpoint that the run has found, until its own first commit."""
        self._lost: tuple[int, float, MemberLostError] | None = None
        """A commit that the run must go back from, until it is known how far."""
        self._changed = asyncio.Event()

    @property
    def marker(self) -> Marker | None:
        return self._checkpoints.marker if self._checkpoints else None

    @property
    def needs_members(self) -> bool:
        return isinstance(self._state, Replicas) and self._state.is_sharded

    async def start(self) -> None:
        await self._read_newest()
        if isinstance(self._state, Checkpoint):
            self.inherited = str(self._state.folder)
        self._tasks.start(self._keep_repairing())

    def begin(self) -> int:
        """Names the snapshots of a commit, which may never become safe."""
        self._begun = next(_commit_names)
        return self._begun

    def keep_order(self) -> orders.KeepOnly:
        kept = self._state.commit if isinstance(self._state, Replicas) else None
        return orders.KeepOnly(kept, self._begun)

    async def prepare_to_write(self, actors: Sequence[MemberActor]) -> None:
        """Raises unless the members could write a sharded commit."""
        unchecked = [actor for actor in actors if actor not in self._able_to_write]
        if self._checkpoints is None or not unchecked:
            return
        with contextlib.suppress(OSError):  # The storage has failed, which each write will say.
            if marker := await in_thread(self._checkpoints.refresh_marker):
                await all_of([give_order(a, orders.PrepareToWrite(marker)) for a in unchecked])
            self._able_to_write = set(actors)

    async def replace(self, state: Replicas, score: float | None) -> None:
        """An unsharded state is written to `checkpoint_dir` first, unless that is out of reach."""
        if self._writer is not None:
            await self._writer.keep_the_best(score)
        self._highest += 1
        self.inherited = None
        self._state, self._number, self._time = state, self._highest, time.time()
        self.driver.keep_only(self.keep_order())
        self._changed.set()
        if self._writer is not None:
            self._writer.offer(self._number, state, score)
            if not state.is_sharded:
                await self._writer.flush_if_reachable()

    def is_now(self, state: Replicas) -> bool:
        return self._state is state

    async def write_last(self) -> None:
        if self._writer is not None:
            await self._writer.write_last()

    async def close(self) -> None:
        self.driver.keep_only(orders.KeepOnly(None, self._begun))
        if self._checkpoints is not None:
            await in_thread(self._checkpoints.close)

    def note_stall(self, seconds: float) -> None:
        if self._writer is not None:
            self._writer.note_stall(seconds)

    async def flush(self) -> None:
        if self._writer is not None:
            await self._writer.flush()

    async def go_back_if_lost(self) -> None:
        """To the newest checkpoint. Raises if there is none."""
        if not isinstance(self._state, Replicas) or (loss := self._state.loss()) is None:
            return
        self._lost = self._number, self._time, loss
        await self.flush()
        await self._read_newest()
        if self._writer is not None:
            self._writer.forget()
        if self._state is None:
            fix = "No checkpoint was complete yet"
            if self._writer is None:
                fix = "Give mesh.run a checkpoint_dir, to go on from disk in such a case"
            message = f"commit {self._lost[0]} can't be restored: {loss}. {fix}."
            raise MemberLostError(message, loss.group, loss.rank)

    async def load(self, actors: Sequence[MemberActor]) -> None:
        """Brings a checkpoint into its holders' memory, which also checks all of it."""
        while isinstance(self._state, Checkpoint) and isinstance(self._state.contents, Contents):
            await self._load_parts(self._state, self._state.contents, actors)
        self.driver.keep_only(self.keep_order())
        if self._lost is not None:
            (number, safe_at, loss), self._lost = self._lost, None
            self._log.warning(
                "going back to a checkpoint",
                lost_commit=number,
                to_commit=self._number,
                commits_back=number - self._number,
                seconds_back=round(max(safe_at - self._time, 0), 1),
                reason=str(loss),
            )

    async def spread(self, actors: Sequence[MemberActor]) -> None:
        if isinstance(self._state, Replicas):
            with waiting("the last commit to reach every node", self._log):
                await self._state.spread(actors)

    async def reference(self) -> Any:
        """What the members restore from, by reference unless it is small."""
        state = self._state
        if not isinstance(state, Replicas):
            return None if state is None else await asyncio.to_thread(ray.put, state.contents)
        if loss := state.loss():
            raise loss
        if sum(len(part.layout.data) for part in state.parts) <= _LARGEST_INLINE:
            return state.state()
        return await asyncio.to_thread(ray.put, state.state())

    # What the group's supervisor asks

    def status(self) -> tuple[int, float] | None:
        return None if self._state is None else (self._number, time.time() - self._time)

    async def before_close(self) -> None:
        await until_ended([self.ending])

    def on_change(self) -> None:
        self._changed.set()

    def dispensable(self, actors: Sequence[MemberActor]) -> list[MemberActor]:
        state = self._state
        if isinstance(state, Replicas) and state.loss() is None:
            going = dispensable(state.holders(), actors)
            return [actor for actor in actors if actor in going]
        return list(actors)

    async def hand_over(self, stayers: Sequence[MemberActor]) -> None:
        if isinstance(state := self._state, Replicas) and state.is_sharded:
            with waiting("the members that stay to copy the last commit", self._log):
                if not stayers or not await self._repair(state, lambda: [stayers]):
                    await self.flush()

    async def _keep_repairing(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            if isinstance(self._state, Replicas):
                await self._repair(self._state, self.stayers)

    async def _repair(self, replicas: Replicas, stayers: Stayers) -> bool:
        try:
            await replicas.complete(lambda: stayers() if replicas is self._state else ())
        except RaymeshError as error:
            if replicas is self._state and replicas.loss() is None:
                self._log.warning("the last commit lacks a copy", error=str(error))
            return False
        return True

    async def _load_parts(
        self, checkpoint: Checkpoint, contents: Contents, actors: Sequence[MemberActor]
    ) -> None:
        is_sharded = contents.about.get("sharded", True)  # Format 3 has only sharded states.
        commit, count = self.begin(), len(contents.files)
        readers: list[Holder] = [
            actors[part * len(actors) // count] if is_sharded else self.driver
            for part in range(count)
        ]
        answers = [
            give_order(reader, orders.LoadPart(commit, checkpoint.folder, file))
            for reader, file in zip(readers, contents.files, strict=True)
        ]
        with waiting(f"{checkpoint.folder} to be read", self._log):
            await all_of(answers)
        loaded = []
        for result in (each.result() for each in answers):
            if isinstance(result, orders.Damage):
                assert self._checkpoints is not None
                self._checkpoints.reject(checkpoint, result.why)
                return await self._read_newest()
            loaded.append(result)
        self._state = Replicas(commit, [part for part, _ in loaded], is_sharded=is_sharded)
        for part, (reader, (_, holding)) in enumerate(zip(readers, loaded, strict=True)):
            self._state.add(part, reader, holding)
        self._changed.set()

    async def _read_newest(self) -> None:
        found = await in_thread(self._checkpoints.load) if self._checkpoints else None
        self._state = found
        self._number, self._time = (found.number, found.time) if found else (0, 0.0)
