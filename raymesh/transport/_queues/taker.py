"""A member's pending takes. Each claims the value that it is matched with from its producer."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raymesh._event_loop import on_loop
from raymesh._future import Future, fail, failure_in, ignore_failure, try_to_deliver
from raymesh.errors import ConfigError, MemberLostError, RaymeshError, TransportError
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._messaging.peer import Peer
from raymesh.transport._messaging.protocol import (
    ClaimClosed,
    Dequeue,
    Enqueue,
    Matched,
    PutClaim,
    Receipt,
    Rematch,
    ToMatcher,
)
from raymesh.transport._values.packed import PackedValue
from raymesh.transport._values.pieces import RegionError


@dataclass(eq=False, slots=True)
class PendingTake:
    queue: str
    number: int
    into: PackedValue | None
    outcome: Future[Any]
    put_back: Callable[[Any], object]
    """For a value whose `await` is cancelled just after it has been taken."""
    claim: tuple[Peer, PutClaim] | None = None
    receiving: Future[Any] | None = None


class Taker:
    def __init__(self, endpoint: Endpoint, tell: Callable[[ToMatcher], None]) -> None:
        self._endpoint, self._tell = endpoint, tell
        self.takes: dict[int, PendingTake] = {}

    def start(self, take: PendingTake) -> None:
        """From any thread."""

        def on_end(_: object) -> None:
            if (receiving := take.receiving) is not None:
                receiving.cancel()  # Now, so that nothing is written to `into` afterwards.
            on_loop(self._endpoint.loop, self._end, take)

        take.outcome.add_done_callback(on_end)
        on_loop(self._endpoint.loop, self._begin, take)

    def on_matched(self, matched: Matched) -> None:
        if (take := self.takes.get(matched.take)) is None:
            return
        receiving: Future[Any] = ignore_failure(Future())
        take.receiving = receiving
        if take.outcome.done():
            return
        peer, claim = self._endpoint.peer(matched.producer), PutClaim(matched.put, matched.take)
        take.claim = peer, claim
        receiving.add_done_callback(functools.partial(self._on_received, take))
        peer.post(claim)
        self._endpoint.recv_packed(peer.address, claim, take.into, receiving)

    def on_claim_closed(self, peer: Peer, closed: ClaimClosed) -> None:
        take, claim = self.takes.get(closed.take), PutClaim(*closed)
        if take is not None and take.claim == (peer, claim):
            self._rematch(take, TransportError("the put has ended"))
        self._endpoint.discard(peer, claim)

    def fail_all(self, error: RaymeshError) -> None:
        for take in list(self.takes.values()):
            fail(take.outcome, error)

    def _begin(self, take: PendingTake) -> None:
        if not take.outcome.done():
            self.takes[take.number] = take
            self._tell(Enqueue(take.queue, take.number, False, False))

    def _on_received(self, take: PendingTake, receiving: Future[Any]) -> None:
        if receiving.cancelled():
            return
        error = failure_in(receiving)
        if error is None:
            consume = functools.partial(self._end, take, is_taken=True)
            try_to_deliver(take.outcome, receiving.result(), take.put_back, consume)
        elif isinstance(error, MemberLostError):
            where = self._endpoint.local.address
            text = f"{where} was to take a value of queue {take.queue!r}, but found that {error}"
            self._rematch(take, MemberLostError(text, where.group, where.rank))
        else:
            # What no take can ever get must not block the queue, so its put fails too.
            is_config = isinstance(error, ConfigError)
            if not (is_config and (take.into is not None or isinstance(error, RegionError))):
                text = f"{self._endpoint.local.address} couldn't take the value: {error}"
                self._end(take, error=(ConfigError if is_config else TransportError)(text))
            fail(take.outcome, error)

    def _rematch(self, take: PendingTake, error: RaymeshError) -> None:
        self._give_receipt(take, False, None)
        self._tell(Rematch(take.number, error))

    def _give_receipt(self, take: PendingTake, is_taken: bool, error: RaymeshError | None) -> None:
        if take.claim is not None and take.receiving is not None:
            (peer, claim), take.claim = take.claim, None
            take.receiving.cancel()
            peer.post(Receipt(*claim, is_taken, error))
            self._endpoint.discard(peer, claim)

    def _end(
        self, take: PendingTake, *, is_taken: bool = False, error: RaymeshError | None = None
    ) -> None:
        if self.takes.pop(take.number, None) is not None:
            self._give_receipt(take, is_taken, error)
            self._tell(Dequeue(take.number, is_taken or error is not None))
            take.receiving = None
