"""Answers the ranks of one attempt as they commit, and makes each commit safe."""

import asyncio
import contextlib
import dataclasses
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from raymesh._commits import orders
from raymesh._commits.agreement import Agreement, Allotment
from raymesh._commits.parts import SMALL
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
from raymesh._messages.commits import (
    Accepted,
    AttemptReply,
    AttemptReport,
    Commit,
    GetMetrics,
    GetReport,
    GetTakenPart,
    SafeCommit,
    TellSafe,
)
from raymesh._scaling.scale import max_size
from raymesh._tasks import TaskOwner, in_thread
from raymesh.errors import ConfigError, MemberLostError, TransportError

_REMEMBERED_ALLOTMENTS = 8


class CommitRounds:
    def __init__(
        self,
        supervisor: GroupSupervisor,
        generation: Generation,
        last: LastCommit,
        make_safe: Callable[[Replicas, Commit], Awaitable[None]],
        tasks: TaskOwner,
    ) -> None:
        """`make_safe` is given a commit that has its copies, and rank 0's report with all takes."""
        self._supervisor = supervisor
        self._generation, self._actors = generation.number, generation.actors
        self._last = last
        self._make_safe = make_safe
        self._tasks = tasks
        self._resizing = False
        self._changed = asyncio.Event()
        self._securing: Future[Any] = FINISHED
        """The first step of `_pending`, and the only one that may be given up."""
        self._pending: Future[Any] = FINISHED
        self._agreements: dict[tuple[str, ...], Agreement] = {}
        """That of the latest layouts, by their digests."""
        self._allotments: dict[frozenset[str], Allotment] = {}
        """For those layouts, by the tensors that differ."""

    async def serve(self, call: Future[Any]) -> bool:
        """Returns when the function has ended somewhere, with whether that is for a resize."""
        call.add_done_callback(lambda _: on_loop(self._tasks.loop, self._changed.set))
        replies: list[AttemptReply | None] = [None] * len(self._actors)
        while True:
            answers = [
                actor.consult(GetReport(self._generation, reply))
                for actor, reply in zip(self._actors, replies, strict=True)
            ]
            reports = await self._gather(answers, call)
            if reports is None or "raised" in reports:
                return False
            commits = [each for each in reports if isinstance(each, Commit)]
            if len(commits) == len(reports):
                await self.until_safe()
                replies = list(await self._commit(commits))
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

    def stop(self) -> None:
        self._pending.cancel()

    async def _gather(
        self, answers: list[Future[AttemptReport]], call: Future[Any]
    ) -> list[AttemptReport] | None:
        """Every rank's report, or `None` as soon as the call has failed."""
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

    async def _commit(self, commits: list[Commit]) -> list[AttemptReply]:
        described = [each.part for each in commits if each.part is not None]
        try:  # It is refused on all ranks, or their next commits wouldn't match.
            _refuse_on([each.problem for each in commits])
            if self._last.inherited and not any(each.has_restored for each in commits):
                raise ConfigError(
                    f"the run has the checkpoint {self._last.inherited} to go on from, and no rank "
                    "has called restore(), so its progress would be lost. Restore before the first "
                    "commit, or give a new checkpoint_dir to start afresh"
                )
            agreement = await self._agreement_on(described)
            if agreement.compares_pieces and not all(each.has_sampled_pieces for each in commits):
                return ["sample"] * len(commits)
            allotment = await self._divide(agreement, [each.samples for each in commits])
            if allotment.is_sharded:
                await self._last.prepare_to_write(self._actors)
        except ConfigError as error:
            return [ConfigError(f"can't commit: {error}")] * len(commits)
        if taken := tuple(take for each in commits for take in each.taken):
            commits[0] = dataclasses.replace(commits[0], taken=taken)
        if commits[0].has_bulky_metrics:
            metrics = await self._actors[0].consult(GetMetrics(self._generation))
            commits[0] = dataclasses.replace(commits[0], metrics=metrics)
        parts = allotment.parts(described)
        replicas = Replicas(self._last.begin(), parts, is_sharded=allotment.is_sharded)
        takers = {}
        for number, part in enumerate(parts):
            snapshot = commits[part.ranks[0]].snapshot
            if snapshot is None or allotment.is_sharded:
                takers[part.ranks[0]] = number
            else:
                driver = self._last.driver
                replicas.add(number, driver, driver.hold(replicas.commit, snapshot))
        blocking = all(each.wait for each in commits)
        if blocking and not takers:
            return [await self._conclude(replicas, commits[0], None)] * len(commits)
        self._securing = ignore_failure(self._tasks.launch(self._secure(replicas, takers)))
        resize = None if blocking else self._will_resize()
        self._pending = self._tasks.launch(self._announce(replicas, commits[0], resize))
        ignore_failure(self._pending).add_done_callback(lambda _: self._changed.set())
        nodes = [actor.slot.node_id for actor in self._actors]
        copiers = Counter(nodes[rank] for rank, part in takers.items() if parts[part].size > SMALL)
        return [
            Accepted(
                commit=replicas.commit,
                absent=parts[takers[rank]].absent if rank in takers else None,
                copiers=max(copiers[node], 1),
                resize=bool(resize),
            )
            for rank, node in enumerate(nodes)
        ]

    async def _agreement_on(self, parts: list[orders.CommitPart]) -> Agreement:
        layouts = tuple([part.layout.digest for part in parts])
        if layouts not in self._agreements:
            self._agreements = {layouts: await in_thread(lambda: Agreement(parts))}
            self._allotments = {}
        return self._agreements[layouts]

    async def _divide(self, agreement: Agreement, samples: list[bytes]) -> Allotment:
        differing = agreement.differing(samples)
        if differing not in self._allotments:
            if len(self._allotments) >= _REMEMBERED_ALLOTMENTS:
                self._allotments = {}
            self._allotments[differing] = await in_thread(lambda: agreement.divide(differing))
        allotment, scale = self._allotments[differing], self._supervisor.scale
        if allotment.size_bound is not None and scale.min != max_size(scale):
            raise ConfigError(
                f"{allotment.size_bound} differs between the ranks, so it couldn't be restored "
                "after a resize. If it is a shard, give it as a DTensor or a raymesh.Slice. If "
                "each rank has its own, put it in a raymesh.PerRank"
            )
        return allotment

    async def _secure(self, replicas: Replicas, takers: dict[int, int]) -> None:
        """`takers` maps each rank that takes a snapshot to its part."""
        actors = [self._actors[rank] for rank in takers]
        answers = [unwrapped(actor.consult(GetTakenPart(self._generation))) for actor in actors]
        await ignore_failure(all_of(answers))
        for actor, part, answer in zip(actors, takers.values(), answers, strict=True):
            self._last.note_stall(answer.result().waited)
            replicas.add(part, actor, answer.result().holding)
        if not replicas.is_sharded:
            return await replicas.give_to(self._last.driver)
        await replicas.complete(self._last.stayers)
        for actor in self._actors:
            if actor.lost:  # The rest may be too few to make it safe.
                raise actor.error()

    async def _announce(self, replicas: Replicas, report: Commit, resize: bool | None) -> None:
        await self._securing
        safe = await self._conclude(replicas, report, resize)
        for actor in self._actors:
            actor.consult(TellSafe(self._generation, safe))

    async def _conclude(
        self, replicas: Replicas, report: Commit, resize: bool | None
    ) -> SafeCommit:
        await self._make_safe(replicas, report)
        commit = await self._last.reference()
        resize = self._will_resize() if resize is None else resize
        return SafeCommit(commit, self._last.keep_order(), resize)


def _refuse_on(problems: list[str | None]) -> None:
    for rank, problem in enumerate(problems):
        if problem is not None:
            raise ConfigError(f"on rank {rank}, {problem}")
