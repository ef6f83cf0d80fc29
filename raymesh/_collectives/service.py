"""`barrier`, `broadcast` and `all_gather`. They may be called from any thread.

The ranks meet, and the first step carries the small values. Any others then travel directly or
through the relays, and a second step says that all have arrived.
"""

import functools
from collections.abc import Callable
from numbers import Integral
from typing import Any

from raymesh._collectives.transfers import Carried, PendingCollective, Transfers, ValuePart
from raymesh._event_loop import on_loop
from raymesh._future import Future, before_wait, chain, fail, failure_in, finish, ignore_failure
from raymesh._group.membership import Membership, Scope
from raymesh._publishing.service import PublishingService
from raymesh.errors import ConfigError
from raymesh.transport._messaging.incoming import IntoLock


class CollectiveService:
    """It runs on the main loop, so that a collective in async code needs no other thread."""

    def __init__(self, membership: Membership, publishing: PublishingService) -> None:
        self._membership = membership
        self._endpoint = membership.main.endpoint
        self._local = self._endpoint.local
        self._transfers = Transfers(self._endpoint, publishing)

    def barrier(self, scope: Scope | None) -> Future[None]:
        return self._start(scope, "barrier()", None)

    def all_gather(self, scope: Scope | None, value: Any) -> Future[list[Any]]:
        offer = functools.partial(self._transfers.offer, value=value)
        return self._start(scope, "all_gather()", offer)

    def broadcast(self, scope: Scope | None, value: Any, source: int, into: Any) -> Future[Any]:
        def prepare(pending: PendingCollective) -> None:
            me = pending.meeting.position
            if not is_number or not 0 <= source < me.size:
                raise ConfigError(
                    f"a broadcast's source is a rank of its group, from 0 to {me.size - 1}, "
                    f"not {source!r:.80}"
                )
            pending.source = int(source)
            is_source = source == me.rank
            if into is not None and not (is_source and into is value):
                pending.into = into
                pending.target = self._local.split(into, filling=True)
                pending.writing = IntoLock(pending.outcome)
                pending.target.pin(pending.outcome)
            if is_source:
                pending.value = value
                self._transfers.offer(pending, value)

        is_number = isinstance(source, Integral) and not isinstance(source, bool)
        return self._start(scope, f"broadcast(source={int(source) if is_number else '?'})", prepare)

    def _start(
        self, scope: Scope | None, what: str, prepare: Callable[[PendingCollective], None] | None
    ) -> Future[Any]:
        meeting = self._membership.begin(self._membership.main, scope, "collectives", what)
        outcome: Future[Any] = Future(("{}", meeting), self._local.log)
        pending = PendingCollective(meeting, outcome)
        if prepare is not None:
            outcome.add_done_callback(lambda _: [step.cancel() for step in list(pending.steps)])
        meeting.end_with(outcome)
        try:
            if prepare is not None:
                prepare(pending)
        except BaseException as error:
            fail(ignore_failure(outcome), error)
            raise
        on_loop(self._endpoint.loop, self._arrive, pending, prepare is not None)
        before_wait(outcome, self._local.busy_poll.spin)
        return outcome

    def _arrive(self, pending: PendingCollective, has_values: bool) -> None:
        meeting = pending.meeting
        outcome = pending.outcome
        if outcome.done():
            return
        if has_values:
            self._endpoint.open_tag(meeting.id)  # No rank sends before all have arrived.
            outcome.add_done_callback(
                lambda _: on_loop(self._endpoint.loop, self._endpoint.close_tag, meeting.id)
            )
        if pending.target is not None and pending.source is not None:
            self._transfers.expect(pending, pending.source)

        def on_gathered(step: Future[dict[int, ValuePart]]) -> None:
            if (error := failure_in(step)) is not None:
                fail(outcome, error)
            elif has_values:
                self._endpoint.tasks.launch(self._complete(pending, step.result()), outcome)
                chain(meeting.failure, outcome, cancel=False)
            else:
                finish(outcome, None)

        moves_later = pending.part is not None and not isinstance(pending.part, Carried)
        meeting.gather(pending.part, wants_more=moves_later).add_done_callback(on_gathered)

    async def _complete(self, pending: PendingCollective, parts: dict[int, ValuePart]) -> Any:
        meeting = pending.meeting
        keeps_own = pending.source == meeting.position.rank and pending.target is None
        values = await self._transfers.exchange(pending, parts, [] if keeps_own else sorted(parts))
        if not meeting.is_over_well:
            await meeting.gather()
        if keeps_own:
            return pending.value
        return values if pending.source is None else values[0]
