"""A member's pending takes. Each claims the value that it is matched with from its producer.

A take waits in a *turn*, which is its place at the matcher and then its claim. A turn usually ends
with its take. But a member whose takes are cancelled faster than a value travels would never get
one. So once a cancelled take has missed a value, the member counts as *polling* that queue: the
turn of its next cancelled take goes on, and the take after that continues it.
"""

import asyncio
import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from raymesh._event_loop import on_loop
from raymesh._future import (
    FINISHED,
    Future,
    before_end,
    fail,
    failure_in,
    ignore_failure,
    is_unattended,
    try_to_deliver,
)
from raymesh._queues.borrower import Borrower
from raymesh._queues.protocol import (
    Avoid,
    Borrowed,
    ClaimClosed,
    Contested,
    Dequeue,
    Enqueue,
    GiveBack,
    Matched,
    PutClaim,
    Receipt,
    Rematch,
    ToMatcher,
    WaitingCall,
    time_of_day,
)
from raymesh._queues.reachability import Reachability
from raymesh._queues.takers_copies import TakersCopies, size_of
from raymesh._values.packed import PackedValue
from raymesh._values.pieces import RegionError
from raymesh.errors import ConfigError, MemberLostError, RaymeshError, TransportError
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._messaging.incoming import PendingRecv
from raymesh.transport._messaging.peer import Peer

_LONGEST_PAUSE = 600.0
"""A turn waits for the next take for twice the time between the last two, and at most this long."""
_MOST_POLLED = 1024

PutBack = Callable[[str, int, str, Any], object]
"""Makes this member the producer of a value: by its queue, its place there and its group call."""


@dataclass(eq=False, slots=True)
class PendingTake:
    queue: str
    into: PackedValue | None
    outcome: Future[Any]
    call: str
    borrower: Borrower | None = None
    """For a take whose value is only lent, until its run commits."""
    turn: "_Turn | None" = None
    receiving: Future[Any] | None = None
    is_ending: bool = False

    def stop_receiving(self) -> None:
        """Runs before anybody can see the take's end, so nothing is written to `into` after it."""
        self.is_ending = True
        if (receiving := self.receiving) is not None:
            receiving.cancel()


@dataclass(eq=False, slots=True)
class _Turn:
    queue: str
    number: int
    may_go_on: bool
    """Whether it outlasts a cancelled take."""
    borrower: Borrower | None
    take: PendingTake | None = None
    claim: tuple[Peer, PutClaim] | None = None
    order: int = 0
    """The claimed put's place in the queue."""
    is_local: bool = False
    avoided: set[str] = field(default_factory=set)
    given_up: dict[str, str] = field(default_factory=dict)
    """Maps each producer that has stayed out of reach to the reason."""
    expiry: asyncio.TimerHandle | None = None
    was_continued: bool = False
    since: int = field(default_factory=time_of_day)

    def entry(self) -> Enqueue:
        stamp = self.borrower.stamp if self.borrower else None
        return Enqueue(self.queue, self.number, False, is_polling=self.may_go_on, stamp=stamp)


class Taker:
    def __init__(
        self,
        endpoint: Endpoint,
        tell: Callable[[ToMatcher], None],
        numbers: "itertools.count[int]",
        put_back: PutBack,
        copy_of: Callable[[Any], Any],
        copies: TakersCopies,
    ) -> None:
        self._endpoint = endpoint
        self._tell = tell
        self._numbers = numbers
        self._put_back = put_back
        self._copy_of = copy_of
        self._copies = copies
        self._reachability = Reachability(endpoint)
        self.turns: dict[int, _Turn] = {}
        self._claims: dict[PutClaim, _Turn] = {}
        self._polled: dict[str, float] = {}
        """Maps each queue that this member polls to when a take of it was last cancelled."""
        self._paused: dict[str, list[_Turn]] = {}
        """By queue, the turns that wait for a next take."""
        self._is_closed = False

    def start(self, take: PendingTake, after: Future[None]) -> None:
        """Runs on any thread. The take begins once `after` has ended."""
        loop = self._endpoint.loop
        before_end(take.outcome, take.stop_receiving)
        after.add_done_callback(lambda _: on_loop(loop, self._begin, take))
        take.outcome.add_done_callback(lambda _: on_loop(loop, self._on_take_ended, take))

    def relist(self) -> list[WaitingCall]:
        return [
            WaitingCall(turn.entry(), turn.since, turn.claim is not None, frozenset(turn.avoided))
            for turn in self.turns.values()
        ]

    def on_matched(self, matched: Matched) -> None:
        producer = matched.producer
        if (turn := self.turns.get(matched.take)) is None:
            self._note_missed(matched.queue)
        elif producer.id in turn.given_up:
            where = f"{self._endpoint.local.address} can't reach {producer} at {producer.host}"
            problem = f"{where}, which has a value of queue {turn.queue!r}"
            self._fail(turn, TransportError(f"{problem}: {turn.given_up[producer.id]}"))
        elif self._reachability.is_doubted(producer):
            self._avoid(turn, self._endpoint.peer(producer, dial=False), matched.put)
        else:
            peer = self._endpoint.peer(producer)
            claim = PutClaim(matched.put, next(self._numbers), turn.borrower is not None)
            turn.claim = peer, claim
            turn.order = matched.order
            turn.is_local = matched.is_local
            self._claims[claim] = turn
            self._endpoint.open_tag(claim)
            peer.post(claim)
            if turn.take is None:
                self._give_to_later_take(turn)
            else:
                self._receive(turn)

    def on_contested(self, contested: Contested) -> None:
        if turn := self.turns.get(contested.take):
            turn.may_go_on = False
            if turn.take is None:
                self._end(turn)

    def on_claim_closed(self, peer: Peer, closed: ClaimClosed) -> None:
        if turn := self._claims.get(closed.claim):
            self._close_claim(turn)
            self._tell(Rematch(turn.number, peer.address.id, closed.claim.put, closed.has_ended))

    def fail_all(self, error: RaymeshError) -> None:
        for turn in list(self.turns.values()):
            self._fail(turn, error)

    def close(self) -> None:
        """The member is leaving. Its takes get nothing more, and its code isn't told."""
        self._is_closed = True
        for turn in list(self.turns.values()):
            self._end(turn)

    def end_turns_of(self, borrower: Borrower) -> None:
        """Its attempt is over, so its turns mustn't get the values that now come back."""
        for turn in [each for each in self.turns.values() if each.borrower is borrower]:
            self._fail(turn, RaymeshError("the function that made this take has been left"))

    def _begin(self, take: PendingTake) -> None:
        if self._is_closed:
            return
        for turn in list(self._paused.get(take.queue, ())):
            if turn.borrower is not take.borrower:
                self._end(turn)
        if paused := self._paused.get(take.queue):
            turn = min(paused, key=lambda each: (each.claim is None, each.order, each.number))
            self._resume(turn)
        else:
            is_polling = take.queue in self._polled
            turn = _Turn(take.queue, next(self._numbers), is_polling, take.borrower)
            self.turns[turn.number] = turn
            self._tell(turn.entry())
        turn.take = take
        take.turn = turn
        if take.outcome.done():
            self._on_take_ended(take)
        else:
            self._receive(turn)

    def _receive(self, turn: _Turn) -> None:
        if (take := turn.take) is None or turn.claim is None:
            return
        peer, claim = turn.claim
        recv = PendingRecv(ignore_failure(Future()), take.into, call=take.call, is_promised=True)
        take.receiving = recv.outcome
        if not take.is_ending:
            recv.outcome.add_done_callback(lambda _: self._on_received(turn, take, recv))
            self._endpoint.recv_pending(peer.address, claim, recv)

    def _on_received(self, turn: _Turn, take: PendingTake, recv: PendingRecv) -> None:
        receiving = recv.outcome
        if receiving.cancelled() or turn.claim is None:
            return
        error = failure_in(receiving)
        if error is None:
            self._deliver(turn, take, receiving.result(), recv.sent_in)
        elif isinstance(error, MemberLostError):
            peer, claim = turn.claim
            self._close_claim(turn)
            self._avoid(turn, peer, claim.put)
        else:
            # A value that can't be unpickled must not block the queue, so its put fails too.
            is_config = isinstance(error, ConfigError)
            if is_config and take.into is None and not isinstance(error, RegionError):
                text = f"{self._endpoint.local.address} couldn't take the value: {error}"
                self._end(turn, error=ConfigError(text))
            fail(take.outcome, error)

    def _deliver(self, turn: _Turn, take: PendingTake, value: Any, call: str) -> None:
        if turn.borrower is None:
            is_delivered = self._give(turn, take, value, call)
        else:
            is_delivered = self._lend(turn, turn.borrower, take, value)
        if not is_delivered:
            self._note_missed(turn.queue)
            self._end(turn)  # Its message is used up, so the next take needs a new claim.
        elif not turn.was_continued:
            self._polled.pop(turn.queue, None)

    def _give(self, turn: _Turn, take: PendingTake, value: Any, call: str) -> bool:
        put_back = functools.partial(self._put_back, turn.queue, turn.order, call)
        undo: Callable[[Any], object] = put_back
        if take.into is not None and is_unattended(take.outcome):
            # It may be given back much later, when `into` has long had other uses.
            saved = self._copy_of(value)
            undo = lambda _: put_back(saved)  # noqa: E731
        consume = functools.partial(self._end, turn, is_taken=True)
        return try_to_deliver(take.outcome, value, undo, consume)

    def _lend(self, turn: _Turn, borrower: Borrower, take: PendingTake, value: Any) -> bool:
        """The copy is made first, since the user may change the value as soon as it is there."""
        assert turn.claim is not None
        producer, claim = turn.claim
        number = turn.number
        copy = self._copies.make(turn.queue, value)

        def give_back(_value: object) -> None:
            borrower.remove(number)
            self._tell(GiveBack(number, borrower.stamp.run))

        def consume() -> None:
            is_own = producer.address.id == self._endpoint.local.address.id
            kept = None if is_own else copy
            self._forget_claim(turn, claim)
            self._end(turn, told=Borrowed(number, kept.number if kept else None))
            # The put completes only when no one node has both copies.
            keeper = borrower.keeper if turn.is_local else None
            placed = self._copies.keep(kept, keeper) if kept else FINISHED
            placed.add_done_callback(lambda _: producer.post(Receipt(claim, True, None)))

        borrower.add(number, take.outcome, size_of(copy))
        if try_to_deliver(take.outcome, value, give_back, consume):
            return True
        borrower.remove(number)
        return False

    def _avoid(self, turn: _Turn, producer: Peer, put: int) -> None:
        """Leave this producer's values to other takers, until it is found lost or within reach."""
        producer_id = producer.address.id

        def on_verdict(problem: str | None) -> None:
            turn.avoided.discard(producer_id)
            if problem is not None:
                turn.given_up[producer_id] = problem
            if turn.number in self.turns:
                self._tell(Avoid(turn.number, frozenset(turn.avoided)))

        turn.avoided.add(producer_id)
        self._tell(Avoid(turn.number, frozenset(turn.avoided)))
        self._tell(Rematch(turn.number, producer_id, put, has_ended=False))
        self._reachability.watch(producer, on_verdict)

    def _on_take_ended(self, take: PendingTake) -> None:
        turn, take.turn = take.turn, None
        if turn is None or turn.take is not take:
            return
        turn.take = None
        if not take.outcome.cancelled():
            self._end(turn)
        elif turn.claim is None or not self._give_to_later_take(turn):
            self._pause_or_end(turn)

    def _give_to_later_take(self, turn: _Turn) -> bool:
        """A take that has begun since gets this turn's value, which is older than its own."""
        later = (
            each
            for each in self.turns.values()
            if each.take is not None and each.queue == turn.queue and not each.take.is_ending
            if each.borrower is turn.borrower and (each.claim is None or each.order > turn.order)
        )
        if (other := next(later, None)) is None:
            return False
        take, other.take = other.take, None
        assert take is not None
        if take.receiving is not None:
            take.receiving.cancel()
        self._resume(turn)
        turn.take = take
        take.turn = turn
        self._pause_or_end(other)
        self._receive(turn)
        return True

    def _pause_or_end(self, turn: _Turn) -> None:
        if turn.may_go_on:
            return self._pause(turn)
        if turn.claim is not None:
            self._note_missed(turn.queue)
        self._end(turn)

    def _resume(self, turn: _Turn) -> None:
        turn.was_continued = True
        if turn.expiry is not None:
            turn.expiry.cancel()
            turn.expiry = None
            self._paused[turn.queue].remove(turn)
            if not self._paused[turn.queue]:
                del self._paused[turn.queue]

    def _pause(self, turn: _Turn) -> None:
        def expire() -> None:
            self._polled.pop(turn.queue, None)
            self._end(turn)

        now = time.monotonic()
        seconds = min(2 * (now - self._polled.get(turn.queue, now)) + 1, _LONGEST_PAUSE)
        self._polled[turn.queue] = now
        self._paused.setdefault(turn.queue, []).append(turn)
        turn.expiry = self._endpoint.loop.call_later(seconds, expire)

    def _note_missed(self, queue: str) -> None:
        self._polled[queue] = time.monotonic()
        if len(self._polled) > _MOST_POLLED:
            del self._polled[next(iter(self._polled))]

    def _fail(self, turn: _Turn, error: BaseException) -> None:
        if turn.take is not None:
            fail(turn.take.outcome, error)
        self._end(turn)

    def _close_claim(
        self, turn: _Turn, *, is_taken: bool = False, error: RaymeshError | None = None
    ) -> None:
        if turn.claim is not None:
            peer, claim = turn.claim
            peer.post(Receipt(claim, is_taken, error))
            self._forget_claim(turn, claim)

    def _forget_claim(self, turn: _Turn, claim: PutClaim) -> None:
        turn.claim = None
        del self._claims[claim]
        if turn.take is not None and turn.take.receiving is not None:
            turn.take.receiving.cancel()
            turn.take.receiving = None
        self._endpoint.close_tag(claim)

    def _end(
        self,
        turn: _Turn,
        *,
        is_taken: bool = False,
        error: RaymeshError | None = None,
        told: Borrowed | None = None,
    ) -> None:
        if self.turns.pop(turn.number, None) is None:
            return
        self._resume(turn)
        self._close_claim(turn, is_taken=is_taken, error=error)
        self._tell(told or Dequeue(turn.number, is_taken or error is not None))
        turn.take = None
