"""`mesh.run`: enters a function on a group again after each resize or loss."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

import ray

from raymesh._driver.checkpoints import Checkpoints
from raymesh._driver.generation import Generation
from raymesh._driver.member_actor import first_cause
from raymesh._driver.stored_call import StoredCall
from raymesh._driver.supervisor import GroupSupervisor
from raymesh._event_loop import on_loop
from raymesh._future import Future, all_of, has_failed, ignore_failure, waiting
from raymesh._member import payloads
from raymesh._member.attempt import enter_attempt
from raymesh._messages import AttemptReport, Commit, CommitReply
from raymesh._messages.api import MemberApi
from raymesh._tasks import in_thread
from raymesh.errors import ConfigError, MemberLostError, RaymeshError, TransportError

_RESIZED: Any = object()


class Run:
    def __init__(
        self,
        new_supervisor: Callable[[], GroupSupervisor],
        job: StoredCall,
        max_failures: int,
        checkpoints: Checkpoints | None,
        on_commit: Callable[[Any], object] | None,
    ) -> None:
        self._new_supervisor = new_supervisor
        self._job = job
        self._max_failures = max_failures
        self._checkpoints = checkpoints
        self._on_commit = on_commit
        self._state: bytes | None = None
        self._failures = 0
        self._changed = asyncio.Event()

    async def run(self) -> list[Any]:
        if self._checkpoints is not None:
            self._state = await asyncio.to_thread(self._checkpoints.load)
        while True:
            self._supervisor = self._new_supervisor()
            try:
                generation = await self._supervisor.start()
                break
            except MemberLostError as error:
                self._count(error)
        try:
            return await self._until_done(generation)
        finally:
            await self._supervisor.close()

    async def _until_done(self, generation: Generation) -> list[Any]:
        while True:
            failure = None
            try:
                results: list[Any] = await self._attempt(generation)
                if results is not _RESIZED:
                    return results
            except (MemberLostError, TransportError) as error:
                failure = error
                losses = [actor for actor in generation.actors if actor.lost]
                if not losses or not all(actor.planned_loss for actor in losses):
                    self._count(error)
            # Always a new generation, so that no message of this attempt reaches the next.
            generation = await self._supervisor.refresh(failure, restart=True)

    def _count(self, error: RaymeshError) -> None:
        self._failures += 1
        if self._failures > self._max_failures:
            error.add_note(
                f"That is failure {self._failures} since the last commit, "
                f"and max_failures is {self._max_failures}."
            )
            raise error
        self._supervisor.log.warning("restarting from the last commit", error=error.args[0])

    async def _attempt(self, generation: Generation) -> Any:
        await all_of([actor.ask(MemberApi.begin_attempt) for actor in generation.actors])
        last = await asyncio.to_thread(self._last_commit)
        # A collective can time out on a frozen node before the heartbeats give that node up.
        timeout = self._supervisor.session.settings.node_timeout + 3
        call = generation.call(
            enter_attempt, (await self._job.reference(), last), {}, timeout, watched=False
        )
        call.add_done_callback(lambda _: on_loop(self._supervisor.session.loop, self._changed.set))
        try:
            resizing = await self._serve_commits(generation, call)
            results = await call
        except MemberLostError as error:
            raise await first_cause(error, generation.actors, timeout) from None
        finally:
            ignore_failure(call)
        return _RESIZED if resizing else results

    async def _serve_commits(self, generation: Generation, call: Future[Any]) -> bool:
        """Returns when the function has ended somewhere, with whether that is for a resize."""
        reply = None
        while True:
            references = [actor.ref.submit(MemberApi.report, reply) for actor in generation.actors]
            reports = await self._gather(generation, references, call)
            if reports is None or "raised" in reports:
                return False
            committing = [rank for rank, each in enumerate(reports) if isinstance(each, Commit)]
            if not committing:
                return "resizing" in reports
            if len(committing) < len(reports):
                raise ConfigError(
                    f"ranks {committing} of {self._supervisor.name!r} called commit() while the "
                    "others returned. Every rank must commit at the same steps."
                )
            assert isinstance(reports[0], Commit)
            await in_thread(functools.partial(self._store, reports[0]))
            self._supervisor.pass_safe_point()
            reply = CommitReply(self._supervisor.wants_change(), references[0])

    async def _gather(
        self,
        generation: Generation,
        references: list["ray.ObjectRef[AttemptReport]"],
        call: Future[Any],
    ) -> list[AttemptReport] | None:
        """Every rank's report, or `None` as soon as the call has failed."""
        answers = [
            actor.answer(each) for actor, each in zip(generation.actors, references, strict=True)
        ]
        for answer in answers:
            answer.add_done_callback(lambda _: self._changed.set())
        while late := [rank for rank, answer in enumerate(answers) if not answer.done()]:
            if has_failed(call):
                return None
            self._changed.clear()
            if len(late) == len(answers):
                await self._changed.wait()
            else:
                with waiting(
                    f"ranks {late} to commit or return, as the others have", self._supervisor.log
                ):
                    await self._changed.wait()
        return [answer.result() for answer in answers]

    def _last_commit(self) -> Any:
        return None if self._state is None else ray.put(Commit(self._state))

    def _store(self, commit: Commit) -> None:
        assert commit.state is not None
        self._state, self._failures = commit.state, 0
        if self._checkpoints is not None:
            self._checkpoints.save(commit.state)
        if self._on_commit is not None:
            self._on_commit(payloads.unpack(commit.metrics))
