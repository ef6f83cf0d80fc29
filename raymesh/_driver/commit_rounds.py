"""Answers the ranks of one attempt as they commit, and makes each commit safe."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import ray

from raymesh._commits import orders
from raymesh._commits.parts import divide_ownership, is_sharded
from raymesh._driver.generation import Generation
from raymesh._driver.last_commit import LastCommit
from raymesh._driver.replicas import Replicas, unwrapped
from raymesh._driver.supervisor import GroupSupervisor
from raymesh._event_loop import on_loop
from raymesh._future import (
    FINISHED,
    Future,
    all_of,
    has_failed,
    ignore_failure,
    shield,
    until_ended,
    waiting,
)
from raymesh._messages.api import MemberApi
from raymesh._messages.commits import Accepted, AttemptReply, AttemptReport, Commit, SafeCommit
from raymesh._publishing.requests import distinct_skeletons
from raymesh._tasks import TaskOwner, in_thread
from raymesh._values.stored_state import StoredState
from raymesh.errors import ConfigError, MemberLostError, TransportError


class CommitRounds:
    def __init__(
        self,
        supervisor: GroupSupervisor,
        generation: Generation,
        last: LastCommit,
        on_safe: Callable[[Any], object],
        tasks: TaskOwner,
    ) -> None:
        """`on_safe` is given a commit's packed metrics, on a thread."""
        self._supervisor = supervisor
        self._generation, self._actors = generation.number, generation.actors
        self._last = last
        self._on_safe = on_safe
        self._tasks = tasks
        self._resizing = False
        self._changed = asyncio.Event()
        self._securing: Future[Any] = FINISHED
        """The first step of `_pending`, and the only one that may be given up."""
        self._pending: Future[Any] = FINISHED
        self._decided: dict[tuple[str, ...], list[orders.OwnedTiles] | None] = {}
        """For the latest layouts, who owns what. `None` if they make no sharded state."""

    async def serve(self, call: Future[Any]) -> bool:
        """Returns when the function has ended somewhere, with whether that is for a resize."""
        call.add_done_callback(lambda _: on_loop(self._tasks.loop, self._changed.set))
        replies: list[AttemptReply | None] = [None] * len(self._actors)
        while True:
            references = [
                actor.ref.submit(MemberApi.report, reply)
                for actor, reply in zip(self._actors, replies, strict=True)
            ]
            reports = await self._gather(references, call)
            if reports is None or "raised" in reports:
                return False
            commits = [each for each in reports if isinstance(each, Commit)]
            if len(commits) == len(reports):
                await self.until_safe()
                replies = list(await self._commit(commits, references[0]))
            elif all(each == "asking" for each in reports):
                replies = [self._will_resize()] * len(reports)
            elif commits or "asking" in reports:  # They had met, so an exception came between.
                raise ConfigError(
                    f"a rank of {self._supervisor.name!r} went on after its commit had raised. "
                    "Every rank must commit at the same steps."
                )
            else:
                return "resizing" in reports

    async def until_safe(self) -> None:
        with waiting("the last commit to be safe", self._supervisor.log):
            await shield(self._pending)

    async def give_up(self) -> None:
        """A commit that isn't safe yet never will be. One that is gets its `on_commit`."""
        if self._securing.done() and not has_failed(self._securing):
            with contextlib.suppress(MemberLostError, TransportError):
                await self.until_safe()
        self._securing.cancel()
        await until_ended([self._pending])

    async def _gather(
        self, references: list["ray.ObjectRef[AttemptReport]"], call: Future[Any]
    ) -> list[AttemptReport] | None:
        """Every rank's report, or `None` as soon as the call has failed."""
        answers = [actor.answer(each) for actor, each in zip(self._actors, references, strict=True)]
        for answer in answers:
            answer.add_done_callback(lambda _: self._changed.set())
        while not all(answer.done() for answer in answers):
            if has_failed(call):
                return None
            if has_failed(self._pending):
                self._pending.result()
            self._changed.clear()
            await self._changed.wait()
        return [answer.result() for answer in answers]

    def _will_resize(self) -> bool:
        self._supervisor.pass_safe_point()
        self._resizing = self._resizing or self._supervisor.wants_change()
        return self._resizing

    async def _commit(self, commits: list[Commit], first: Any) -> list[AttemptReply]:
        """`first` refers to rank 0's report."""
        parts = [each.part for each in commits if each.part is not None]
        try:  # It is refused on all ranks, or their next commits wouldn't match.
            _refuse_on([each.problem for each in commits])
            if 0 < len(parts) < len(commits):
                return ["describe"] * len(commits)
            owned = await self._ownership(parts) if parts else None
            if owned is not None:
                _refuse_on([each.directory_problem for each in commits])
        except ConfigError as error:
            return [ConfigError(f"can't commit: {error}")] * len(commits)
        commit, ranks = self._last.begin(), []
        blocking = all(each.wait for each in commits)
        if owned is None:
            securing = self._fetch(commits[0].state)
            if blocking:
                state = await securing
                return [await self._make_safe(state, commits[0], first, None)] * len(commits)
            self._securing = self._tasks.launch(securing)
        else:
            ranks = sorted(
                {r for r, tiles in enumerate(owned) if tiles} | {*distinct_skeletons(parts)}
            )
            self._securing = self._tasks.launch(self._copy(commit, ranks, parts, owned))
        ignore_failure(self._securing)
        resize = None if blocking else self._will_resize()
        self._pending = self._tasks.launch(
            self._announce(self._securing, commits[0], first, resize)
        )
        ignore_failure(self._pending).add_done_callback(lambda _: self._changed.set())
        taking = set(ranks)
        return [Accepted(commit, rank in taking, bool(resize)) for rank in range(len(commits))]

    async def _ownership(self, parts: list[orders.CommitPart]) -> list[orders.OwnedTiles] | None:
        layouts = tuple([part.layout.digest for part in parts])
        if layouts not in self._decided:
            owned = await in_thread(lambda: divide_ownership(parts) if is_sharded(parts) else None)
            self._decided = {layouts: owned}
        return self._decided[layouts]

    async def _fetch(self, state: "StoredState | ray.ObjectRef[StoredState]") -> StoredState:
        return state if isinstance(state, StoredState) else await self._actors[0].answer(state)

    async def _copy(
        self,
        commit: int,
        ranks: list[int],
        parts: list[orders.CommitPart],
        owned: list[orders.OwnedTiles],
    ) -> Replicas:
        """Only `ranks` have anything that a lower rank hasn't."""
        actors = [self._actors[rank] for rank in ranks]
        answers = [unwrapped(actor.ask(MemberApi.taken_part)) for actor in actors]
        await ignore_failure(all_of(answers))
        taken = [each.result() for each in answers]
        self._last.note_stall(max(each.waited for each in taken))
        holdings = zip(actors, (each.holding for each in taken), strict=True)
        replicas = Replicas(commit, [parts[r] for r in ranks], holdings, [owned[r] for r in ranks])
        await replicas.complete(self._last.stayers)
        for actor in self._actors:
            if actor.lost:  # The rest may be too few to make it safe.
                raise actor.error()
        return replicas

    async def _announce(
        self, securing: Future[Any], report: Commit, first: Any, resize: bool | None
    ) -> None:
        safe = await self._make_safe(await securing, report, first, resize)
        for actor in self._actors:
            actor.ask(MemberApi.commit_safe, safe)

    async def _make_safe(
        self, state: StoredState | Replicas, report: Commit, first: Any, resize: bool | None
    ) -> SafeCommit:
        self._last.replace(state)
        self._supervisor.session.renew_soon()
        await in_thread(functools.partial(self._on_safe, report.metrics))
        commit = await self._last.reference() if isinstance(state, Replicas) else first
        resize = self._will_resize() if resize is None else resize
        return SafeCommit(self._generation, commit, self._last.keep_order(), resize)


def _refuse_on(problems: list[str | None]) -> None:
    for rank, problem in enumerate(problems):
        if problem is not None:
            raise ConfigError(f"on rank {rank}, {problem}")
