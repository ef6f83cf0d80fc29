"""A rank's side of meetings: its steps, and its failure, which every other rank hears of."""

import asyncio
import concurrent.futures
import contextlib
import copy
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

from raymesh._event_loop import on_loop
from raymesh._future import Future, chain, fail, failure_in, finish, ignore_failure
from raymesh._group.protocol import Abandon, Arrive, MeetingId, Verdict
from raymesh._group.roster import Position, Roster
from raymesh._group.table import MeetingTable
from raymesh.errors import ConfigError, MemberLostError, RaymeshError, TransportError
from raymesh.transport._messaging.endpoint import Endpoint, outdated_error
from raymesh.transport._messaging.peer import Peer, lost_error
from raymesh.transport._messaging.switchboard import Service
from raymesh.transport._net.address import Address

T = TypeVar("T")

_NAMED_RANKS = 8
_SEARCH_SECONDS = 5.0


class MeetingPlace(Service):
    """The meetings that go through one endpoint. Rank 0's has the table."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.table = MeetingTable()
        self.pending: dict[MeetingId, Meeting] = {}
        self.generation = 0
        self.describe_late: Callable[[Meeting], Future[str]] | None = None
        endpoint.services.append(self)
        endpoint.handle(Arrive, self._on_arrive)
        endpoint.handle(Abandon, lambda _, abandon: self.table.abandon(abandon))
        endpoint.handle(Verdict, lambda _, verdict: self.on_verdict(verdict))

    def enter_generation(self, generation: int) -> None:
        self.generation = generation
        for meeting in list(self.pending.values()):
            if meeting.position.generation < generation:
                meeting.fail(outdated_error(generation))

    def on_verdict(self, verdict: Verdict) -> None:
        if meeting := self.pending.get(verdict.id):
            meeting.on_verdict(verdict)

    def on_lost(self, member_id: str, reason: str) -> None:
        is_dead = member_id in self.endpoint.dead
        for meeting in list(self.pending.values()):
            for address in meeting.roster.addresses:
                if address.id != member_id:
                    continue
                if address.rank == 0:
                    meeting.fail(lost_error(address, reason))
                elif is_dead or meeting.position.rank == 0:
                    # Only the table knows whether the meeting had ended well before this loss.
                    meeting.abandon(lost_error(address, reason))

    def _on_arrive(self, peer: Peer, arrive: Arrive) -> None:
        if arrive.id[0] >= self.generation:
            self.table.arrive(arrive, peer.post)


class Meeting:
    """One rank's part in one meeting. Call its steps on the loop of its place."""

    def __init__(
        self,
        place: MeetingPlace,
        name: MeetingId,
        what: str,
        roster: Roster,
        position: Position,
        leader: Address,
    ) -> None:
        self.id = name
        self.what = what
        self.roster = roster
        self.position = position
        self.began_at = time.monotonic()
        self.outcome: Future[Any] | None = None
        """The future of the user's call."""
        self.failure: Future[Any] = ignore_failure(Future())
        """Fails as soon as this rank knows that the meeting has."""
        self.is_over = False
        """Whether the table has ended it, well or not."""
        self.has_everybody = False
        self._place = place
        self._leader = leader
        self._steps = 0
        self._step: Future[Any] | None = None
        place.pending[name] = self

    def __str__(self) -> str:
        """What a long wait is reported as. Rank 0 can name the missing ranks."""
        missing = self._place.table.missing(self.id)[:_NAMED_RANKS]
        size = self.position.size
        ranks = f"ranks {missing} of {size}" if missing else f"all {size} ranks"
        return f"{ranks} in {self.what}"

    def late_ranks(self) -> str:
        """Where the ranks are that this one waits for. Blocks for a few seconds at most."""
        describe = self._place.describe_late
        with contextlib.suppress(RaymeshError, TimeoutError, concurrent.futures.CancelledError):
            return describe(self).result(_SEARCH_SECONDS) if describe else ""
        return ""

    @property
    def is_over_well(self) -> bool:
        return self.is_over and not self.failure.done()

    def end_with(self, outcome: Future[Any]) -> None:
        """The meeting ends here when `outcome` does. A failure is passed on to the others."""
        self.outcome = self.outcome or outcome
        outcome.add_done_callback(lambda _: self.end(failure_in(outcome)))

    def end(self, error: BaseException | None) -> None:
        """Runs on any thread. A call that can't even begin still counts, so it ends here too."""
        on_loop(self._place.endpoint.loop, self._end, error)

    def report(self, error: BaseException | None) -> None:
        """Pass a failure on from any thread. This rank's steps go on until they hear of it."""
        if error is not None:
            on_loop(self._place.endpoint.loop, self._report, error)

    def gather(self, value: Any = None, *, wants_more: bool = False) -> Future[dict[int, Any]]:
        """A step that gives the value of each rank that has brought one."""
        return self._arrive(value, wants_more, is_led=False)

    async def decide(
        self,
        value: Any,
        lead: Callable[[list[Any]], Awaitable[Sequence[T]]],
        *,
        wants_more: bool = False,
    ) -> T:
        """A step in which rank 0 runs `lead` on all values, and so gives each rank its answer."""
        answer = await self._arrive(value, wants_more, is_led=True)
        if self.position.rank:
            return answer  # type: ignore[no-any-return]
        try:
            answers = await lead([answer.get(rank) for rank in range(self.position.size)])
        except RaymeshError as error:
            self.abandon(_plain(error, str(error.args[0])))
            raise
        self._place.table.conclude(self.id, answers)
        return answers[0]

    def first_step_lasted(self, seconds: float) -> bool:
        """For `lead`: whether this is the first step, and some rank has waited that long in it."""
        record = self._place.table.open.get(self.id)
        is_old = record is None or time.monotonic() > record.opened_at + seconds
        return self._steps == 1 and is_old

    @contextlib.contextmanager
    def sealed(self) -> Iterator[None]:
        """For `lead`: this step is the last, and the outcome of the block is that of every rank."""
        record = self._place.table.open.get(self.id)
        if record is None:
            raise failure_in(self.failure) or outdated_error(self._place.generation)
        record.is_last_step = record.is_sealed = True
        try:
            yield
        finally:
            record.is_sealed = False

    def unless_failed(self, future: Future[T]) -> Future[T]:
        """For a long wait between two steps, which must end if another rank fails."""
        chain(self.failure, future, cancel=False)
        return future

    def abandon(self, error: RaymeshError) -> None:
        """Have the table fail the meeting on every rank, unless it has ended by then."""
        if self.is_over:
            return
        if self._steps:
            self._tell(Abandon(self.id, error))
        else:
            self._tell(self._arrival(None, False, is_led=False, error=error))

    def fail(self, error: RaymeshError) -> None:
        """Fail it here, without waiting for the table, unless it has ended well."""
        if not self.is_over:
            self._fail(error)

    def _fail(self, error: RaymeshError) -> None:
        fail(self.failure, error)
        if self._step is not None:
            fail(self._step, error)

    def on_verdict(self, verdict: Verdict) -> None:
        if verdict.error is not None:
            self.is_over = True
            self._fail(copy.copy(verdict.error))
            return
        if self.failure.done():
            return  # It has failed here already, so its caller can't learn of a good end from this.
        self.has_everybody = True
        self.is_over = verdict.is_last and verdict.id not in self._place.table.open
        assert self._step is not None
        finish(self._step, verdict.answer)

    def _arrive(self, value: Any, wants_more: bool, *, is_led: bool) -> Future[Any]:
        step: Future[Any] = ignore_failure(Future())
        self._step = step
        if not self._steps:
            self._check_ranks()
        if (error := failure_in(self.failure)) is not None:
            fail(step, error)
        else:
            self._tell(self._arrival(value, wants_more, is_led=is_led))
        return step

    def _arrival(
        self, value: Any, wants_more: bool, *, is_led: bool, error: RaymeshError | None = None
    ) -> Arrive:
        rank = self.position.rank
        step = self._steps
        self._steps += 1
        size = self.position.size
        return Arrive(self.id, step, rank, size, self.what, value, wants_more, is_led, error)

    def _check_ranks(self) -> None:
        place = self._place
        if self.position.generation < place.generation:
            self.fail(outdated_error(place.generation))
        if dead := place.endpoint.dead:
            for address in self.roster.addresses:
                if address.id in dead:
                    self.fail(lost_error(address, dead[address.id]))

    def _tell(self, message: Arrive | Abandon) -> None:
        place = self._place
        if self.position.rank:
            place.endpoint.peer(self._leader).post(message)
        elif isinstance(message, Arrive):
            place.table.arrive(message, self.on_verdict)
        else:
            place.table.abandon(message)

    def _end(self, error: BaseException | None) -> None:
        if self._place.pending.pop(self.id, None) is not None and error is not None:
            self._report(error)

    def _report(self, error: BaseException) -> None:
        # An error of the meeting itself is the same news for every rank.
        shared = failure_in(self.failure)
        self.abandon(self._blame(error) if shared is None else _plain(shared, str(shared)))

    def _blame(self, error: BaseException) -> RaymeshError:
        """The error that the other ranks get if this rank's call ends with `error`."""
        if isinstance(error, MemberLostError):
            return _plain(error, str(error))
        if isinstance(error, asyncio.CancelledError):
            text = "it was cancelled"
        elif isinstance(error, RaymeshError):
            text = str(error.args[0])
        else:
            text = f"it raised {error!r}"
        operation = self.what.partition("(")[0]
        return _plain(error, f"the {operation} of rank {self.position.rank} failed: {text}")


def _plain(error: BaseException, text: str) -> RaymeshError:
    """An error of the same public kind, which any process can unpickle."""
    if isinstance(error, MemberLostError):
        return MemberLostError(text, error.group, error.rank)
    for kind in (ConfigError, TransportError):
        if isinstance(error, kind):
            return kind(text)
    return RaymeshError(text)
