"""`mesh.run`: enters a function on a group again after each resize or loss."""

import itertools
import math
import secrets
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import anyio
from ray.cloudpickle import CloudPickler

from raymesh._checkpoints.directory import Checkpoints
from raymesh._commits.service import CommitService
from raymesh._driver.commit_rounds import CommitRounds
from raymesh._driver.generation import Generation
from raymesh._driver.last_commit import LastCommit
from raymesh._driver.loop import driver_tasks
from raymesh._driver.member_actor import first_cause
from raymesh._driver.replicas import Replicas
from raymesh._driver.run_loans import RunLoans
from raymesh._driver.session import Session
from raymesh._driver.stored_call import StoredCall
from raymesh._driver.stuck import silent
from raymesh._driver.supervisor import GroupSupervisor, HeldState
from raymesh._future import Future, all_of, chain, failure_in, ignore_failure, until_ended
from raymesh._log import Log
from raymesh._member import payloads
from raymesh._member.attempt import enter_attempt
from raymesh._messages.commits import AttemptSetup, BeginAttempt, Commit
from raymesh._tasks import TaskOwner, in_thread
from raymesh.errors import ConfigError, MemberLostError, RaymeshError, TransportError

_RESIZED: Any = object()


class MetricsHooks(NamedTuple):
    """The user's functions of a commit's metrics."""

    on_commit: Callable[[Any], object] | None
    keep_best: Callable[[Any], object] | None


class Run:
    def __init__(
        self,
        session: Session,
        begin: Callable[[HeldState], Awaitable[tuple[GroupSupervisor, Generation]]],
        job: StoredCall,
        max_failures: int,
        checkpoints: Checkpoints | None,
        hooks: MetricsHooks,
        log: Log,
    ) -> None:
        """`begin` gives the group and its first generation."""
        self.restarts = 0
        self._session, self._begin, self._log = session, begin, log
        self._job = job
        self._max_failures = max_failures
        self._hooks = hooks
        self._failures = 0
        self._tasks = TaskOwner(session.loop, log.task_failed)
        driver = CommitService(session.client.publishing.state, CloudPickler, secrets.token_hex(8))
        self._supervisor: GroupSupervisor
        self._last = LastCommit(
            checkpoints, driver, lambda: self._supervisor.stayers(), self._tasks, log
        )
        self._loans = RunLoans(session)
        self._rounds: CommitRounds | None = None
        self._is_written = False
        self._ends = itertools.count()
        self._ended: Future[None] = ignore_failure(Future())

    async def run(self) -> list[Any]:
        try:
            await self._last.start()
            results = await self._until_done(await self._start_group())
        except (Exception, SystemExit, KeyboardInterrupt):
            if self._rounds is not None:  # A run that fails still ends its last commit.
                pending = ignore_failure(self._tasks.launch(self._rounds.until_safe()))
                await self._while_members_answer(pending)
            raise
        else:
            await self._write_last()
            self._loans.has_returned = True
            return results
        finally:
            await until_ended([self.end()])

    def end(self) -> Future[None]:
        """However the run ends, this writes its last safe commit. Any thread may call it."""
        if not next(self._ends):
            self._last.ending = self._ended
            chain(driver_tasks().start(self._end()), self._ended, cancel=False)
        return self._ended

    async def _end(self) -> None:
        try:
            if self._rounds is not None:
                self._rounds.stop()
            writing = self._tasks.launch(self._write_last())
            with anyio.move_on_after(1):
                await until_ended([writing])
            if not writing.done():
                self._log.warning("writing the last safe commit, before the run ends")
            if self._last.needs_members:
                await self._while_members_answer(writing)
            else:
                await until_ended([writing])
            if error := failure_in(ignore_failure(writing)):
                self._log.warning("the last safe commit isn't on disk", error=str(error))
        finally:
            self._tasks.close()
            await self._loans.end()
            await self._last.close()

    async def _write_last(self) -> None:
        if self._is_written:
            return
        try:
            await self._last.write_last()
        except RaymeshError:
            self._is_written = True
            raise
        self._is_written = True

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
        await self._loans.go_back(generation.number)
        driver = self._session.client.address, self._session.node_id
        setup = AttemptSetup(self._last.keep_order(), self._last.marker, self._loans.run, *driver)
        begin = BeginAttempt(generation.number, setup)
        await all_of([actor.consult(begin) for actor in generation.actors])
        await self._last.spread(generation.actors)
        arguments = await self._job.reference(), await self._last.reference()
        # A collective can time out on a frozen node before the heartbeats give that node up.
        timeout = self._session.settings.node_timeout + 3
        call = generation.call(enter_attempt, arguments, {}, timeout, watched=False)
        self._rounds = CommitRounds(
            self._supervisor, generation, self._last, self._make_safe, self._tasks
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

    async def _make_safe(self, replicas: Replicas, report: Commit) -> None:
        """An error of one of the user's functions ends the run, with this commit as its last."""
        on_commit, keep_best = self._hooks
        score = None
        try:
            if keep_best is not None and report.metrics is not None:
                score = await in_thread(lambda: _score(keep_best(payloads.unpack(report.metrics))))
        except (Exception, SystemExit) as error:
            error.add_note("keep_best has failed on a commit's metrics, which ends the run.")
            await self._replace_last(replicas, report, None)
            raise
        await self._replace_last(replicas, report, score)
        self._last.metrics = report.summary or self._last.metrics
        self._failures = 0
        self._session.renew_soon()
        if on_commit is not None:
            await in_thread(lambda: on_commit(payloads.unpack(report.metrics)))

    async def _replace_last(self, replicas: Replicas, report: Commit, score: float | None) -> None:
        try:
            await self._last.replace(replicas, score)
        finally:
            if self._last.is_now(replicas):
                self._loans.on_safe(report)

    async def _while_members_answer(self, work: Future[Any]) -> None:
        while True:
            with anyio.move_on_after(1):
                return await until_ended([work])
            if await silent(self._supervisor.actors, self._supervisor.scale.stuck_timeout):
                return self._log.warning(
                    "the last commit may not be on disk, since a member doesn't answer"
                )


def _score(given: Any) -> float | None:
    """Neither `None` nor NaN is ever the best."""
    if given is None:
        return None
    if not hasattr(given, "__float__") or math.prod(getattr(given, "shape", ())) != 1:
        raise ConfigError(f"keep_best must give a number or None, not {given!r:.80}")
    score = float(given.item() if hasattr(given, "item") else given)
    return None if math.isnan(score) else score
