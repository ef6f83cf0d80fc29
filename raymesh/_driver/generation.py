"""The members of one generation of a group, and the calls that go to all of them."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

from raymesh._driver.member_actor import MemberActor, first_cause
from raymesh._driver.session import Session
from raymesh._future import Future, fail, finish
from raymesh._group.roster import Roster
from raymesh._log import Log
from raymesh._member.each import by_rank
from raymesh._tasks import TaskOwner
from raymesh.errors import RaymeshError


class Generation:
    def __init__(
        self,
        roster: Roster,
        actors: list[MemberActor],
        session: Session,
        tasks: TaskOwner,
        log: Log,
        group_failure: Callable[[], RaymeshError | None],
    ) -> None:
        self.number = roster.generation
        self.actors = actors
        self.members = list(map(MemberActor.member, actors, roster.addresses))
        self.replaced = False
        self._group = roster.addresses[0].group
        self._callees = [actor.callee for actor in actors if actor.callee]
        self._session, self._tasks, self._log = session, tasks, log
        self._group_failure = group_failure
        self._calls: set[Future[Any]] = set()
        self._numbers = itertools.count()

    def call(
        self,
        fn: Callable[..., Any] | str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        loss_timeout: float,
        *,
        watched: bool = True,
    ) -> Future[list[Any]]:
        """After a failure, it looks for a lost member for up to `loss_timeout`."""
        outcome: Future[list[Any]] = Future(log=self._log)
        if refusal := self._refusal():
            fail(outcome, refusal)
            return outcome
        pack, size = self._callees[0].pack, len(self._callees)
        packs = [pack(fn, *arguments) for arguments in by_rank(args, kwargs, size)]
        shared = f"{self.number}.{next(self._numbers)}"
        calls = [
            callee.call(packed._replace(shared=shared), watched)
            for callee, packed in zip(self._callees, itertools.cycle(packs))
        ]
        futures = [future for future, _ in calls]
        finished, failed, abandoned = itertools.count(1), itertools.count(), itertools.count()

        def abandon(error: RaymeshError | None) -> None:
            """Ranks may be waiting for one that has failed, or hold its messages."""
            if self._group_failure() is None and not next(abandoned):
                for callee, (_, number) in zip(self._callees, calls, strict=True):
                    callee.abandon(number, shared, error)

        async def fail_all(error: RaymeshError) -> None:
            error = self._group_failure() or await first_cause(error, self.actors, loss_timeout)
            error = self._session.failure or error
            abandon(error)  # First, since the caller may try again at once.
            fail(outcome, error)

        def on_failure(error: RaymeshError) -> None:
            # Closing the group ends `fail_all`, and the call must fail all the same.
            self._tasks.start(fail_all(error)).add_done_callback(
                lambda _: fail(outcome, self._session.failure or self._group_failure() or error)
            )

        def on_answer(future: Future[Any]) -> None:
            if future.cancelled():
                return
            try:
                future.result()
            except RaymeshError as error:
                if not next(failed):
                    on_failure(error)
            else:
                if next(finished) == len(futures):
                    finish(outcome, [each.result() for each in futures])

        def on_end(_: object) -> None:
            self._calls.discard(outcome)
            if outcome.cancelled():
                abandon(None)
                for future in futures:
                    future.cancel()

        self._calls.add(outcome)
        outcome.add_done_callback(on_end)
        for future in futures:
            future.add_done_callback(on_answer)
        return outcome

    async def retire(self, timeout: float) -> None:
        """Take no more calls, and give those under way a moment to end with their ranks intact."""
        self.replaced = True
        deadline = asyncio.get_running_loop().time() + timeout
        while self._calls and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.005)

    def _refusal(self) -> RaymeshError | None:
        if (failure := self._group_failure()) is not None:
            return failure
        if self.replaced:
            return RaymeshError(
                f"generation {self.number} of group {self._group!r} has been replaced. "
                "Use the Group that refresh() returned."
            )
        return next((actor.error() for actor in self.actors if actor.lost), None)
