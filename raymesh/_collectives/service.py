"""A member's `barrier`, `broadcast` and `all_gather`. They may be called from any thread.

Every rank tells rank 0 what it has called, and gets the verdict, which carries the small values.
Others then travel directly or through the relays, and a second verdict says that all have arrived.
"""

import copy
import functools
from collections.abc import Callable
from numbers import Integral
from typing import Any

from raymesh._collectives.meetings import AwaitedRanks, CollectiveTable
from raymesh._collectives.transfers import PendingCollective, RankPlace, Transfers
from raymesh._event_loop import on_loop
from raymesh._future import Future, before_wait, fail, failure_in, finish, ignore_failure
from raymesh._publishing.service import PublishingService
from raymesh.errors import ConfigError, RaymeshError
from raymesh.transport._messaging.endpoint import Endpoint, outdated_error
from raymesh.transport._messaging.incoming import IntoLock
from raymesh.transport._messaging.peer import error_for_others, lost_error, returned_error
from raymesh.transport._messaging.protocol import (
    Abandon,
    Arrive,
    Carried,
    CollectiveId,
    Finished,
    ServiceMessage,
    ValuePart,
    Verdict,
)
from raymesh.transport._messaging.state import Service

_BARRIER = "barrier()"


class CollectiveService(Service):
    def __init__(self, endpoint: Endpoint, publishing: PublishingService) -> None:
        self._endpoint, self._local = endpoint, endpoint.local
        self._transfers = Transfers(endpoint, publishing)
        self._table = CollectiveTable()
        self._pending: dict[CollectiveId, PendingCollective] = {}
        self._generation = 0
        endpoint.local.services.append(self)

    def barrier(self, place: RankPlace) -> Future[None]:
        return self._start(place, _BARRIER, lambda _: None)

    def all_gather(self, place: RankPlace, value: Any) -> Future[list[Any]]:
        offer = functools.partial(self._transfers.offer, value=value)
        return self._start(place, "all_gather()", offer)

    def broadcast(self, place: RankPlace, value: Any, source: int, into: Any) -> Future[Any]:
        def prepare(pending: PendingCollective) -> None:
            size = len(place.addresses)
            if not is_number or not 0 <= source < size:
                raise ConfigError(
                    f"a broadcast's source is a rank of its group, from 0 to {size - 1}, "
                    f"not {source!r:.80}"
                )
            pending.source, is_source = int(source), source == place.rank
            if into is not None and not (is_source and into is value):
                pending.into, pending.target = into, self._local.split(into, filling=True)
                pending.writing = IntoLock(pending.outcome)
                pending.target.pin(pending.outcome)
            if is_source:
                pending.value = value
                self._transfers.offer(pending, value)

        is_number = isinstance(source, Integral) and not isinstance(source, bool)
        return self._start(place, f"broadcast(source={int(source) if is_number else '?'})", prepare)

    def on_message(self, peer: Any, message: ServiceMessage) -> None:
        match message:
            case Verdict():
                self._on_verdict(message)
            case Arrive() if message.id[0] >= self._generation:
                self._table.on_arrive(message, self._on_verdict if peer is None else peer.post)
            case Finished():
                self._table.on_finished(message)
            case Abandon():
                self._table.on_abandon(message)

    def on_lost(self, member_id: str, reason: str) -> None:
        for pending in list(self._pending.values()):
            for address in pending.place.addresses:
                if address.id == member_id and address.rank == 0:
                    fail(pending.outcome, lost_error(address, reason))
                elif address.id == member_id:  # Rank 0 may have ended it well before.
                    self._tell(pending, Abandon(pending.place.id, lost_error(address, reason)))

    def on_returned(self) -> None:
        for pending in list(self._pending.values()):
            self._check_ranks(pending)

    def enter_generation(self, generation: int) -> None:
        self._generation = generation
        for pending in list(self._pending.values()):
            if pending.place.id[0] < generation:
                fail(pending.outcome, outdated_error(generation))
        self._table.forget_before(generation)

    def _start(
        self, place: RankPlace, call: str, prepare: Callable[[PendingCollective], None]
    ) -> Future[Any]:
        """A call that can't even begin still counts, and fails on the other ranks."""
        waiting_for = ("{} in {}", AwaitedRanks(self._table, place.id, len(place.addresses)), call)
        outcome: Future[Any] = Future(waiting_for, self._local.log)
        pending = PendingCollective(place, call, outcome)
        outcome.add_done_callback(lambda _: [step.cancel() for step in list(pending.steps)])
        try:
            prepare(pending)
        except BaseException as error:
            fail(ignore_failure(outcome), error)
            raise
        finally:
            on_loop(self._endpoint.loop, self._arrive, pending)
        before_wait(outcome, self._local.busy_poll.spin)
        return outcome

    def _arrive(self, pending: PendingCollective) -> None:
        place, outcome = pending.place, pending.outcome
        if place.id[0] < self._generation:
            fail(outcome, outdated_error(self._generation))
        for address in place.addresses:
            if (reason := self._endpoint.dead.get(address.id)) is not None:
                fail(outcome, lost_error(address, reason))
        self._pending[place.id] = pending
        self._endpoint.open_tag(place.id)  # No rank sends before all have arrived.
        if pending.target is not None and pending.source is not None:
            self._transfers.expect(pending, pending.source)
        facts = place.rank, len(place.addresses), pending.call, pending.part
        self._tell(pending, Arrive(place.id, *facts, self._error_for_others(pending)))
        self._check_ranks(pending)
        outcome.add_done_callback(lambda _: on_loop(self._endpoint.loop, self._end, pending))

    def _check_ranks(self, pending: PendingCollective) -> None:
        """Rank 0 watches all, and the others watch it. A socket tells of a death or a return."""
        name, rank, addresses, _ = pending.place
        if pending.outcome.done() or pending.is_settled:
            return
        for address in addresses[:1] if rank else addresses[1:]:
            has_returned = self._endpoint.peer(address).returned_in == name[0]
            if has_returned and (rank or not self._table.has_arrived(name, address.rank)):
                fail(pending.outcome, returned_error(address, f"call {pending.call}"))

    def _on_verdict(self, verdict: Verdict) -> None:
        if (pending := self._pending.get(verdict.id)) is None:
            return
        is_last = all(isinstance(part, Carried) for part in verdict.parts.values())
        pending.is_settled = is_last
        if verdict.error is not None:
            fail(pending.outcome, copy.copy(verdict.error))
        elif pending.all_finished is not None:
            finish(pending.all_finished, None)
        elif pending.call == _BARRIER:
            finish(pending.outcome, None)
        else:
            pending.all_finished = None if is_last else Future()
            self._endpoint.tasks.launch(self._complete(pending, verdict.parts), pending.outcome)

    async def _complete(self, pending: PendingCollective, parts: dict[int, ValuePart]) -> Any:
        keeps_own = pending.source == pending.place.rank and pending.target is None
        values = await self._transfers.exchange(pending, parts, [] if keeps_own else sorted(parts))
        if pending.all_finished is not None:
            self._tell(pending, Finished(pending.place.id))
            await pending.all_finished
        return pending.value if keeps_own else values if pending.source is None else values[0]

    def _end(self, pending: PendingCollective) -> None:
        del self._pending[pending.place.id]
        self._endpoint.close_tag(pending.place.id)
        if not pending.is_settled and (error := self._error_for_others(pending)):
            self._tell(pending, Abandon(pending.place.id, error))

    def _error_for_others(self, pending: PendingCollective) -> RaymeshError | None:
        if (error := failure_in(pending.outcome)) is None:
            return None
        return error_for_others(pending.call.partition("(")[0], pending.place.rank, error)

    def _tell(self, pending: PendingCollective, message: Arrive | Finished | Abandon) -> None:
        if pending.place.rank:
            self._endpoint.peer(pending.place.addresses[0]).post(message)
        else:
            self.on_message(None, message)
