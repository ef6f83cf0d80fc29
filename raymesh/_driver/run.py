"""`mesh.run`: enters a function on a group again after each resize or loss."""

from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from raymesh._driver.checkpoints import Checkpoints
from raymesh._driver.commit_rounds import CommitRounds
from raymesh._driver.generation import Generation
from raymesh._driver.last_commit import LastCommit
from raymesh._driver.member_actor import first_cause
from raymesh._driver.session import Session
from raymesh._driver.stored_call import StoredCall
from raymesh._driver.stuck import silent
from raymesh._driver.supervisor import GroupSupervisor, HeldState
from raymesh._future import all_of, ignore_failure, until_ended
from raymesh._log import Log
from raymesh._member import payloads
from raymesh._member.attempt import enter_attempt
from raymesh._messages.api import MemberApi
from raymesh._messages.commits import AttemptSetup
from raymesh._tasks import TaskOwner
from raymesh.errors import MemberLostError, RaymeshError, TransportError

_RESIZED: Any = object()


class Run:
    def __init__(
        self,
        session: Session,
        begin: Callable[[HeldState], Awaitable[tuple[GroupSupervisor, Generation]]],
        job: StoredCall,
        max_failures: int,
        checkpoints: Checkpoints | None,
        on_commit: Callable[[Any], object] | None,
        log: Log,
    ) -> None:
        """`begin` gives the group and its first generation."""
        self.restarts = 0
        self._session, self._begin, self._log = session, begin, log
        self._job = job
        self._max_failures = max_failures
        self._on_commit = on_commit
        self._failures = 0
        self._tasks = TaskOwner(session.loop, log.task_failed)
        self._last = LastCommit(checkpoints, lambda: self._supervisor.stayers(), self._tasks, log)
        self._rounds: CommitRounds | None = None

    async def run(self) -> list[Any]:
        try:
            await self._last.start()
            generation = await self._start_group()
            try:
                results = await self._until_done(generation)
            except (Exception, SystemExit, KeyboardInterrupt):
                await self._save_what_can_be()
                raise
            else:
                await self._last.flush()
                return results
        finally:
            self._tasks.close()

    async def _start_group(self) -> Generation:
        while True:
            try:
                self._supervisor, generation = await self._begin(self._last)
                return generation
            except MemberLostError as error:
                self._count(error)

    async def _until_done(self, generation: Generation) -> list[Any]:
        first = generation.number
        while True:
            failure, self.restarts = None, generation.number - first
            try:
                results: list[Any] = await self._attempt(generation)
                if results is not _RESIZED:
                    return results
            except (MemberLostError, TransportError) as error:
                failure = error
                if self._rounds is not None:
                    await self._rounds.give_up()
                losses = [actor for actor in generation.actors if actor.lost]
                if not losses or not all(actor.planned_loss for actor in losses):
                    self._count(error)
            await self._last.go_back_if_lost()  # If the run can't go on, it needn't wait for nodes.
            # Always a new generation, so that no message of this attempt reaches the next.
            generation = await self._supervisor.refresh(failure, restart=True)
            await self._last.go_back_if_lost()

    def _count(self, error: RaymeshError) -> None:
        self._failures += 1
        if self._failures > self._max_failures:
            error.add_note(
                f"That is failure {self._failures} since the last commit, "
                f"and max_failures is {self._max_failures}."
            )
            raise error
        self._log.warning("restarting from the last commit", error=error.args[0])

    async def _attempt(self, generation: Generation) -> Any:
        self._rounds = None
        await self._last.load(generation.actors)
        setup = AttemptSetup(self._last.keep_order(), self._last.directory)
        await all_of([actor.ask(MemberApi.begin_attempt, setup) for actor in generation.actors])
        arguments = await self._job.reference(), await self._last.reference()
        # A collective can time out on a frozen node before the heartbeats give that node up.
        timeout = self._session.settings.node_timeout + 3
        call = generation.call(enter_attempt, arguments, {}, timeout, watched=False)
        self._rounds = CommitRounds(
            self._supervisor, generation, self._last, self._on_safe, self._tasks
        )
        try:
            resizing = await self._rounds.serve(call)
            results = await call
            await self._rounds.until_safe()
        except MemberLostError as error:
            raise await first_cause(error, generation.actors, timeout) from None
        finally:
            ignore_failure(call).cancel()
        return _RESIZED if resizing else results

    def _on_safe(self, metrics: Any) -> None:
        self._failures = 0
        self._last.save_unsharded()
        if self._on_commit is not None:
            self._on_commit(payloads.unpack(metrics))

    async def _save_what_can_be(self) -> None:
        """A run that fails still ends its last commit, for as long as its members answer."""

        async def save() -> None:
            if self._rounds is not None:
                await until_ended([ignore_failure(self._tasks.launch(self._rounds.until_safe()))])
            await self._last.flush()

        saving = self._tasks.start(save())
        while self._supervisor.failure is None:
            with anyio.move_on_after(1):
                return await until_ended([saving])
            if await silent(self._supervisor.actors, self._supervisor.scale.stuck_timeout):
                return self._supervisor.log.warning(
                    "the last commit may not be on disk, since a member doesn't answer"
                )
