"""A member's pending puts. Each value goes to one claimant at a time, until one has taken it."""

import copy
import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from raymesh._event_loop import on_loop
from raymesh._future import Future, fail, failure_in, finish, ignore_failure
from raymesh.errors import MemberLostError, RaymeshError
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._messaging.peer import Peer, lost_error
from raymesh.transport._messaging.protocol import (
    ClaimClosed,
    Dequeue,
    Enqueue,
    PutClaim,
    PutFailed,
    Receipt,
    ToMatcher,
)
from raymesh.transport._values.packed import PackedValue


@dataclass(eq=False, slots=True)
class PendingPut:
    queue: str
    number: int
    packed: PackedValue
    outcome: Future[None]
    claims: deque[tuple[Peer, PutClaim]] = field(default_factory=deque)
    """The first is being served. A later one has overtaken the first one's `Receipt`."""
    sending: Future[None] | None = None
    is_taken: bool = False


class Producer:
    def __init__(self, endpoint: Endpoint, tell: Callable[[ToMatcher], None]) -> None:
        self._endpoint, self._tell = endpoint, tell
        self.puts: dict[int, PendingPut] = {}

    def start(self, put: PendingPut, *, first: bool) -> None:
        """From any thread."""

        def on_end(_: object) -> None:
            if (sending := put.sending) is not None:
                sending.cancel()  # Now, since the value may be changed next.
            on_loop(self._endpoint.loop, self._end, put)

        put.outcome.add_done_callback(on_end)
        on_loop(self._endpoint.loop, self._begin, put, first)

    def on_claim(self, peer: Peer, claim: PutClaim) -> None:
        if (put := self.puts.get(claim.put)) is None:
            peer.post(ClaimClosed(*claim))
            return
        put.claims.append((peer, claim))
        if len(put.claims) == 1:
            self._serve(put)

    def on_receipt(self, peer: Peer, receipt: Receipt) -> None:
        claim, put = PutClaim(receipt.put, receipt.take), self.puts.get(receipt.put)
        if put is None or (peer, claim) not in put.claims:
            return
        if receipt.error is not None:
            fail(put.outcome, receipt.error)
        elif receipt.is_taken:
            put.claims.remove((peer, claim))
            put.is_taken, put.packed.buffers = True, ()  # Viewed, a `bytearray` can't be resized.
            finish(put.outcome, None)
        else:
            self._close_claim(put, peer, claim)

    def on_failed(self, failed: PutFailed) -> None:
        if put := self.puts.get(failed.put):
            fail(put.outcome, failed.error)

    def on_lost(self, member_id: str, reason: str) -> None:
        for put in [each for each in self.puts.values() if each.claims]:
            for place, (peer, claim) in enumerate(list(put.claims)):
                if peer.address.id == member_id and place:
                    self._close_claim(put, peer, claim)
                elif peer.address.id == member_id:
                    self._fail(put, lost_error(peer.address, reason))
                    break

    def fail_all(self, error: RaymeshError) -> None:
        for put in list(self.puts.values()):
            fail(put.outcome, error)

    def _begin(self, put: PendingPut, first: bool) -> None:
        if not put.outcome.done():
            self.puts[put.number] = put
            self._tell(Enqueue(put.queue, put.number, True, first))

    def _serve(self, put: PendingPut) -> None:
        peer, claim = put.claims[0]
        sending: Future[None] = ignore_failure(Future())
        put.sending = sending
        sending.add_done_callback(functools.partial(self._on_sent, put))
        if not put.outcome.done():
            # A copy, since the outbox lets go of its buffers, and there may be another claimant.
            self._endpoint.send_packed(peer.address, copy.copy(put.packed), claim, sending)

    def _on_sent(self, put: PendingPut, sending: Future[Any]) -> None:
        if not sending.cancelled() and (error := failure_in(sending)):
            self._fail(put, error)

    def _fail(self, put: PendingPut, error: BaseException) -> None:
        if isinstance(error, MemberLostError):
            text = f"a value of queue {put.queue!r} may or may not have been taken, since {error}"
            error = MemberLostError(text, error.group, error.rank)
        fail(put.outcome, error)

    def _close_claim(self, put: PendingPut, peer: Peer, claim: PutClaim) -> None:
        is_served = put.claims[0] == (peer, claim)
        put.claims.remove((peer, claim))
        if is_served and put.sending is not None:
            put.sending.cancel()
        peer.post(ClaimClosed(*claim))
        if is_served and put.claims:
            self._serve(put)

    def _end(self, put: PendingPut) -> None:
        if self.puts.pop(put.number, None) is None:
            return
        if put.sending is not None:
            put.sending.cancel()
        while put.claims:
            peer, claim = put.claims.popleft()
            peer.post(ClaimClosed(*claim))
        if not put.is_taken:
            self._tell(Dequeue(put.number, False))
