"""The members of one generation of a group, and the calls that go to all of them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import anyio

from raymesh._driver import hangs
from raymesh._driver.member_actor import MemberActor, first_cause
from raymesh._driver.session import Session
from raymesh._future import Future, fail, failure_in, finish, ignore_failure, until_ended
from raymesh._group.roster import Roster
from raymesh._log import Log
from raymesh._member.attempt import enter_attempt
from raymesh._member.each import by_rank
from raymesh._member.group_errors import is_group_error
from raymesh._tasks import TaskOwner
from raymesh.errors import RaymeshError, TransportError
from raymesh.transport._messaging.peer import lost_error


class Generation:
    def __init__(
        self,
        roster: Roster,
        actors: list[MemberActor],
        session: Session,
        tasks: TaskOwner,
        log: Log,
        group_failure: Callable[[], RaymeshError | None],
        stuck_timeout: float,
        dispensable: Callable[[Sequence[MemberActor]], list[MemberActor]],
    ) -> None:
        """`dispensable` says which of some members can go without the last commit."""
        self.number = roster.generation
        self.actors = actors
        self.members = list(map(MemberActor.member, actors, roster.addresses))
        self.replaced = False
        self.group_error: RaymeshError | None = None
        """A failure of its process group, after which a member may hang."""
        self._stuck_timeout = stuck_timeout
        self._dispensable = dispensable
        self._group = roster.addresses[0].group
        self._elsewhere = sum(each.host != session.client.address.host for each in roster.addresses)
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
        shared = f"{self.number}.{next(self._numbers)}"
        distinct = by_rank(args, kwargs, size)
        elsewhere = self._elsewhere if len(distinct) == 1 else 0
        packs = [pack(fn, *arguments, shared, elsewhere=elsewhere) for arguments in distinct]
        calls = [
            callee.call(packed, watched)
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
            cause = self._group_failure()
            if cause is None and is_group_error(error):
                self.group_error = error
                if fn is enter_attempt and isinstance(error, TransportError):
                    cause = await self._replace_hung(futures)
            error = cause or await first_cause(error, self.actors, loss_timeout)
            error = self._session.failure or error
            abandon(error)  # First, since the caller may try again at once.
            fail(outcome, error)

        def on_failure(error: RaymeshError) -> None:
            # Closing the group ends `fail_all`, and the call must fail all the same.
            self._tasks.start(fail_all(error)).add_done_callback(
                lambda _: fail(outcome, self._session.failure or self._group_failure() or error)
            )

        def on_answer(future: Future[Any]) -> None:
            # If the error were raised here, its traceback would keep the other ranks' results.
            error = failure_in(ignore_failure(future))
            if isinstance(error, RaymeshError) and not next(failed):
                on_failure(error)
            elif error is None and next(finished) == len(futures):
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
        with anyio.move_on_after(timeout):
            await until_ended(self._calls.copy())

    async def _replace_hung(self, calls: Sequence[Future[Any]]) -> RaymeshError | None:
        """Gives the error that names the culprit, if the process group has timed out.

        A rank that times out closes its connections, so the first error may be of a broken one.
        """
        ranks = await hangs.examine(self.actors, calls, self._stuck_timeout)
        if ranks is None or not any(each.has_timed_out for each in ranks):
            return None
        hung = {self.actors[rank]: reason for rank, reason in hangs.hung_ranks(ranks).items()}
        if not hung:
            return hangs.late_error(ranks)
        # The next refresh replaces the rest, once others have their parts of the commit.
        for actor in self._dispensable(list(hung)):
            self._log.warning("replacing a hung rank", rank=actor.address.rank, reason=hung[actor])
            actor.lose(hung[actor])
        first = next(iter(hung))
        return lost_error(first.address, hung[first])

    def _refusal(self) -> RaymeshError | None:
        if (failure := self._group_failure()) is not None:
            return failure
        if self.replaced:
            return RaymeshError(
                f"generation {self.number} of group {self._group!r} has been replaced. "
                "Use the Group that refresh() returned."
            )
        return next((actor.error() for actor in self.actors if actor.lost), None)
