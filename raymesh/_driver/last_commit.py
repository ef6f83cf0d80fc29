"""A run's last safe commit: where it is kept, and keeping it through losses and resizes."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

import ray

from raymesh._commits import orders
from raymesh._commits.placement import dispensable
from raymesh._driver.checkpoint_writer import CheckpointWriter
from raymesh._driver.checkpoints import Checkpoints, ShardedCheckpoint
from raymesh._driver.member_actor import MemberActor
from raymesh._driver.replicas import Replicas, Stayers, give_order
from raymesh._future import all_of, waiting
from raymesh._log import Log
from raymesh._messages.commits import Commit
from raymesh._tasks import TaskOwner, in_thread
from raymesh._values.stored_state import StoredState
from raymesh.errors import MemberLostError, RaymeshError


class LastCommit:
    """The driver holds an unsharded one itself. Of a sharded one it knows only who holds what."""

    def __init__(
        self, checkpoints: Checkpoints | None, stayers: Stayers, tasks: TaskOwner, log: Log
    ) -> None:
        self.stayers = stayers
        self.metrics: dict[str, float | str] = {}
        self._checkpoints = checkpoints
        self._writer = CheckpointWriter(checkpoints, tasks, log) if checkpoints else None
        self._tasks = tasks
        self._log = log
        self._state: StoredState | bytes | Replicas | ShardedCheckpoint | None = None
        self._number, self._time = 0, 0.0
        self._highest = checkpoints.highest_number() if checkpoints else 0
        self._begun = 0
        self._lost: tuple[int, float, MemberLostError] | None = None
        """A commit that the run must go back from, until it is known how far."""
        self._changed = asyncio.Event()

    @property
    def directory(self) -> str | None:
        """One that a member can see only if it shares `checkpoint_dir`."""
        return self._checkpoints.own_directory if self._checkpoints else None

    async def start(self) -> None:
        await self._read_newest()
        self._tasks.start(self._keep_repairing())

    def begin(self) -> int:
        """Names the snapshots of a commit, which may never become safe."""
        self._begun += 1
        return self._begun

    def keep_order(self) -> orders.KeepOnly:
        kept = self._state.commit if isinstance(self._state, Replicas) else None
        return orders.KeepOnly(kept, self._begun)

    def replace(self, state: StoredState | Replicas) -> None:
        self._highest += 1
        self._state, self._number, self._time = state, self._highest, time.time()
        self._changed.set()
        if self._writer is not None:
            self._writer.offer(self._number, state if isinstance(state, Replicas) else None)

    def save_unsharded(self) -> None:
        """Blocks."""
        if self._checkpoints is not None and isinstance(self._state, StoredState):
            self._checkpoints.save(self._number, self._state.pickled())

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
        if self._state is None:
            fix = "No checkpoint was complete yet"
            if self._checkpoints is None:
                fix = "Give mesh.run a checkpoint_dir, to go on from disk in such a case"
            message = f"commit {self._lost[0]} can't be restored: {loss}. {fix}."
            raise MemberLostError(message, loss.group, loss.rank)

    async def load(self, actors: Sequence[MemberActor]) -> None:
        """Brings a sharded checkpoint into the members' memory, which also checks all of it."""
        while isinstance(checkpoint := self._state, ShardedCheckpoint):
            commit, count = self.begin(), len(checkpoint.files)
            readers = [actors[part * len(actors) // count] for part in range(count)]
            answers = [
                give_order(actor, orders.LoadPart(commit, str(checkpoint.path), file))
                for actor, file in zip(readers, checkpoint.files, strict=True)
            ]
            with waiting(f"the members to read {checkpoint.path}", self._log):
                await all_of(answers)
            results = [each.result() for each in answers]
            if damage := next((each for each in results if isinstance(each, orders.Damage)), None):
                assert self._checkpoints is not None
                self._checkpoints.reject(checkpoint.path, damage.why)
                await self._read_newest()
            else:
                parts, holdings = zip(*results, strict=True)
                self._state = Replicas(commit, list(parts), zip(readers, holdings, strict=True))
                self._changed.set()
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

    async def reference(self) -> Any:
        """For the members to restore from."""
        state: Any = self._state
        if isinstance(state, Replicas):
            if loss := state.loss():
                raise loss
            state = state.state()
        return None if state is None else await asyncio.to_thread(ray.put, Commit(state=state))

    # What the group's supervisor asks

    def status(self) -> tuple[int, float] | None:
        return None if self._state is None else (self._number, time.time() - self._time)

    async def before_close(self) -> None:
        await self.flush()

    def on_change(self) -> None:
        self._changed.set()

    def dispensable(self, actors: Sequence[MemberActor]) -> list[MemberActor]:
        state = self._state
        if isinstance(state, Replicas) and state.loss() is None:
            return dispensable(state.holders(), actors)
        return list(actors)

    async def hand_over(self, stayers: Sequence[MemberActor]) -> None:
        if isinstance(state := self._state, Replicas):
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

    async def _read_newest(self) -> None:
        found = await in_thread(self._checkpoints.load) if self._checkpoints else None
        self._number, self._time, self._state = found or (0, 0.0, None)
