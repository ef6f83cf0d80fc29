"""A member's pending puts. Each value goes to one claimant at a time, until one has taken it."""

import copy
import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from raymesh._event_loop import Signal, on_loop
from raymesh._future import Future, fail, failure_in, finish, ignore_failure
from raymesh._queues.protocol import (
    ClaimClosed,
    Dequeue,
    DropCopies,
    Enqueue,
    PutClaim,
    Receipt,
    Relist,
    Stamp,
    ToMatcher,
    WaitingCall,
    time_of_day,
)
from raymesh._values.packed import PackedValue
from raymesh.errors import MemberLostError, RaymeshError
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._messaging.frozen import FrozenValue
from raymesh.transport._messaging.peer import Peer, lost_error


@dataclass(eq=False, slots=True)
class PendingPut:
    queue: str
    number: int
    packed: PackedValue
    outcome: Future[None]
    call: str = ""
    """The group call that made it. The value is dropped if that call is abandoned."""
    is_given_back: bool = False
    order: int = 0
    stamp: Stamp | None = None
    since: int = field(default_factory=time_of_day)
    claims: deque[tuple[Peer, PutClaim]] = field(default_factory=deque)
    """The first is being served. A later one has overtaken the first one's `Receipt`."""
    sending: Future[None] | None = None
    is_taken: bool = False
    is_copy: bool = False
    """Whether it only keeps a value that a run has taken, in case the run goes back."""
    is_moving: bool = False
    """Whether an heir is getting the value, so that no claim may be served here."""
    is_unlisted: bool = False
    """Whether a coordinator that has come back has yet to hear of it."""
    is_relisted: bool = False

    def entry(self) -> Enqueue:
        return Enqueue(self.queue, self.number, True, self.order, stamp=self.stamp)


class Producer:
    def __init__(self, endpoint: Endpoint, tell: Callable[[ToMatcher], None]) -> None:
        self._endpoint = endpoint
        self._tell = tell
        self.puts: dict[int, PendingPut] = {}
        self.unfinished: set[PendingPut] = set()
        """With those that have yet to reach the loop. Any thread may read it."""
        self.is_sealed = False
        """The member is leaving, so a later put never begins."""
        self._changed = Signal()

    def start(self, put: PendingPut, announcement: ToMatcher | None) -> None:
        """Runs on any thread."""
        self.unfinished.add(put)
        self._follow(put)
        on_loop(self._endpoint.loop, self._begin, put, announcement)

    def relist(self) -> list[WaitingCall]:
        """A put that may be about to become a loan, or an heir's, follows if it stays as it is."""
        for put in self.puts.values():
            put.is_unlisted = _is_in_doubt(put)
        return [_relisted(put) for put in self.puts.values() if not put.is_unlisted]

    def on_drop(self, drop: DropCopies) -> None:
        for put in filter(None, map(self.puts.get, drop.numbers)):
            put.is_taken = True
            finish(put.outcome, None)

    def on_claim(self, peer: Peer, claim: PutClaim) -> None:
        if (put := self.puts.get(claim.put)) is None:
            peer.post(ClaimClosed(claim, has_ended=True))
            return
        put.claims.append((peer, claim))
        if len(put.claims) == 1:
            self._serve(put)

    def on_receipt(self, peer: Peer, receipt: Receipt) -> None:
        claim = receipt.claim
        put = self.puts.get(claim.put)
        if put is None or (peer, claim) not in put.claims:
            return
        if receipt.error is not None:
            fail(put.outcome, receipt.error)
        elif receipt.is_taken and claim.is_loan:
            self._keep_copy(put)
            self._drop_claim(put, peer, claim)
        elif receipt.is_taken:
            put.claims.remove((peer, claim))
            put.is_taken = True
            put.packed.buffers = ()  # While it is viewed, a `bytearray` can't be resized.
            finish(put.outcome, None)
        else:
            self._drop_claim(put, peer, claim)

    def on_lost(self, member_id: str, reason: str) -> None:
        for put in [each for each in self.puts.values() if each.claims]:
            for peer, claim in list(put.claims):
                if peer.address.id == member_id:
                    self._on_claimant_lost(put, peer, claim, lost_error(peer.address, reason))

    def on_abandoned(self, call: str) -> None:
        """The call's own puts end with it. Those that were given back here belong to no call."""
        for put in [each for each in self.puts.values() if each.is_given_back]:
            if put.call == call:
                put.outcome.cancel()

    async def withhold(self, put: PendingPut) -> bool:
        """Serve no more claims, and wait for the one under way. Returns whether the put is left."""
        put.is_moving = True
        while put.sending is not None and put.number in self.puts:
            await self._changed.wait()
        return put.number in self.puts

    def release(self, put: PendingPut) -> None:
        """The put stays here after all."""
        put.is_moving = False
        if put.claims and put.sending is None:
            self._serve(put)
        self._list_if_due(put)

    def forget(self, put: PendingPut) -> None:
        """An heir has the put. Its future stays pending, or the caller would go on putting."""
        self._end(put)

    def fail_all(self, error: RaymeshError) -> None:
        for put in list(self.puts.values()):
            if put.is_copy:  # Nobody is told, or that would end the value's other copies too.
                put.is_taken = True
                put.claims.clear()
            fail(put.outcome, error)

    def _follow(self, put: PendingPut) -> None:
        def on_end(outcome: Future[None]) -> None:
            if outcome is not put.outcome:
                return
            if (sending := put.sending) is not None:
                sending.cancel()  # Now, since a value that wasn't copied may be changed next.
            on_loop(self._endpoint.loop, self._end, put)

        put.outcome.add_done_callback(on_end)

    def _keep_copy(self, put: PendingPut) -> None:
        """The user's put completes, and its value stays."""
        if put.is_copy or put.outcome.done() or not put.packed.is_intact():
            return
        if not isinstance(put.packed, FrozenValue):
            own, put.packed = put.packed, self._endpoint.local.freezer.freeze(put.packed)
            own.buffers = ()  # While it is viewed, a `bytearray` can't be resized.
        put.is_copy = True
        put.is_given_back = False
        put.call = ""
        users, put.outcome = put.outcome, ignore_failure(Future())
        self._follow(put)
        if not finish(users, None):  # It was cancelled meanwhile, and may have changed.
            put.outcome.cancel()

    def _begin(self, put: PendingPut, announcement: ToMatcher | None) -> None:
        if put.is_given_back and self._endpoint.is_abandoned(put.call):
            put.outcome.cancel()
        if not (put.outcome.done() or self.is_sealed):
            self.puts[put.number] = put
            if announcement is not None:
                self._tell(announcement)

    def _serve(self, put: PendingPut) -> None:
        if put.is_moving:
            return
        peer, claim = put.claims[0]
        sending: Future[None] = ignore_failure(Future())
        put.sending = sending
        sending.add_done_callback(functools.partial(self._on_sent, put, peer, claim))
        if not put.outcome.done():
            # A copy, since the outbox lets go of its buffers, and there may be another claimant.
            packed = copy.copy(put.packed)
            self._endpoint.send_packed(peer.address, packed, claim, sending, put.call)

    def _on_sent(self, put: PendingPut, peer: Peer, claim: PutClaim, sending: Future[Any]) -> None:
        """The taker hears of any other failure too, and its receipt leaves the value for others."""
        if isinstance(error := failure_in(sending), MemberLostError):
            self._on_claimant_lost(put, peer, claim, error)

    def _on_claimant_lost(
        self, put: PendingPut, peer: Peer, claim: PutClaim, error: MemberLostError
    ) -> None:
        """A lost borrower's run goes back, so the value may be given again even if it came."""
        if (peer, claim) not in put.claims:
            return
        if put.claims[0] == (peer, claim) and put.sending is not None and not claim.is_loan:
            text = f"a value of queue {put.queue!r} may or may not have been taken, since {error}"
            fail(put.outcome, MemberLostError(text, error.group, error.rank))
        else:
            self._drop_claim(put, peer, claim)
            peer.post_when_connected(ClaimClosed(claim, has_ended=False))

    def _drop_claim(self, put: PendingPut, peer: Peer, claim: PutClaim) -> None:
        is_first = put.claims[0] == (peer, claim)
        put.claims.remove((peer, claim))
        if is_first:
            self._stop_sending(put)
            if put.claims:
                self._serve(put)
        self._list_if_due(put)

    def _list_if_due(self, put: PendingPut) -> None:
        if put.is_unlisted and not _is_in_doubt(put):
            put.is_unlisted = False
            self._tell(Relist(self._endpoint.local.address.rank, (_relisted(put),)))

    def _stop_sending(self, put: PendingPut) -> None:
        sending, put.sending = put.sending, None
        if sending is not None:
            sending.cancel()
        self._changed.fire()

    def _end(self, put: PendingPut) -> None:
        self.unfinished.discard(put)
        if self.puts.pop(put.number, None) is None:
            return
        self._stop_sending(put)
        while put.claims:
            peer, claim = put.claims.popleft()
            peer.post(ClaimClosed(claim, has_ended=True))
        # The taker of a put that was listed again may have been matched by an earlier life.
        if not put.is_taken or (put.is_relisted and not put.is_copy):
            self._tell(Dequeue(put.number, False))


def _is_in_doubt(put: PendingPut) -> bool:
    return put.is_moving or (bool(put.claims) and not put.is_copy)


def _relisted(put: PendingPut) -> WaitingCall:
    put.is_relisted = True
    return WaitingCall(put.entry(), put.since, put.is_copy)
