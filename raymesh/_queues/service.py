"""A member's `put` and `take`. They may be called from any thread."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from raymesh._event_loop import on_loop
from raymesh._future import FINISHED, Future, before_wait, fail
from raymesh._link import Ledger, Link
from raymesh._queues import protocol
from raymesh._queues.borrower import Borrower
from raymesh._queues.inheritance import Inheritance
from raymesh._queues.producer import PendingPut, Producer
from raymesh._queues.taker import PendingTake, Taker
from raymesh._queues.takers_copies import TakersCopies
from raymesh._values.copies import copy_of
from raymesh.errors import ConfigError, RaymeshError
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._messaging.protocol import Ping
from raymesh.transport._messaging.switchboard import Service
from raymesh.transport._net.address import Address


class QueueService(Service, Ledger):
    def __init__(self, endpoint: Endpoint, link: Link) -> None:
        self._endpoint = endpoint
        self._local = endpoint.local
        self._link = link
        self._numbers = itertools.count()
        producer = self._producer = Producer(endpoint, link.tell)
        catch_up = functools.partial(link.request, Ping())
        inheritance = self._inheritance = Inheritance(endpoint, producer, self._numbers, catch_up)
        copies = TakersCopies(self._local, self._numbers, producer, inheritance)
        taker = self._taker = Taker(
            endpoint, link.tell, self._numbers, self._put_back, self._copy_of, copies
        )
        endpoint.services.append(self)
        endpoint.handle(protocol.PutClaim, producer.on_claim)
        endpoint.handle(protocol.Receipt, producer.on_receipt)
        endpoint.handle(protocol.ClaimClosed, taker.on_claim_closed)
        endpoint.handle(protocol.Bequest, inheritance.on_bequest)
        endpoint.handle(protocol.Inherited, lambda _, told: inheritance.on_inherited(told))
        link.ledgers.append(self)
        link.listen(protocol.Matched, taker.on_matched)
        link.listen(protocol.Contested, taker.on_contested)
        link.listen(protocol.DropCopies, producer.on_drop)
        link.ended.add_done_callback(lambda _: self.fail_all(link.error()))

    def put(
        self,
        queue: str,
        value: Any,
        copy: bool = True,
        call: str = "",
        borrower: Borrower | None = None,
        *,
        order: int = 0,
    ) -> Future[None]:
        """`call` is the group call that makes it, whose retry must not get this value."""
        if copy not in (True, False):
            raise ConfigError(f"copy is True or False, not {copy!r:.80}")
        queue = queue_name(queue)
        packed = self._local.split(value, message=True)
        if copy:
            packed = self._local.freezer.freeze(packed)
        outcome: Future[None] = Future(("a taker from queue {!r}", queue), self._local.log)
        packed.pin(outcome)
        stamp = borrower.stamp if borrower else None
        put = PendingPut(
            queue, next(self._numbers), packed, outcome, call, bool(order), order, stamp
        )
        self._producer.start(put, put.entry())
        return self._unless_ended(outcome)

    def take(
        self,
        queue: str,
        into: Any = None,
        call: str = "",
        after: Future[None] | None = None,
        borrower: Borrower | None = None,
    ) -> Future[Any]:
        """It begins once `after` has ended."""
        queue = queue_name(queue)
        if borrower is not None:
            borrower.begin_take(queue)
        target = None if into is None else self._local.split(into, filling=True)
        outcome: Future[Any] = Future(("a value from queue {!r}", queue), self._local.log)
        if target is not None:
            target.pin(outcome)
        self._taker.start(PendingTake(queue, target, outcome, call, borrower), after or FINISHED)
        before_wait(outcome, self._local.busy_poll.spin)
        return self._unless_ended(outcome)

    def catch_up(self, ended: Borrower | None = None) -> Future[None]:
        """Completes once the coordinator knows of every loan so far. `ended` takes no more."""
        if ended is not None:
            on_loop(self._endpoint.loop, self._taker.end_turns_of, ended)
        return self._link.request(Ping())

    def has_puts(self) -> bool:
        """Runs on any thread, as does `has_takes`."""
        return bool(self._producer.unfinished)

    def has_takes(self) -> bool:
        return bool(self._taker.turns)

    def stop_taking(self) -> None:
        self._taker.close()

    def seal(self) -> bool:
        """Begin no more puts. Returns whether there are any to bequeath."""
        self._producer.is_sealed = True
        return bool(self._producer.puts)

    def cancel_puts(self) -> None:
        for put in list(self._producer.unfinished):
            if not put.is_copy:
                put.outcome.cancel()

    async def bequeath(self, heir: Address) -> None:
        await self._inheritance.bequeath(heir)

    def report(self, unread: Sequence[Any]) -> list[protocol.ToMatcher]:
        calls = (*self._producer.relist(), *self._taker.relist())
        return [protocol.Relist(self._local.address.rank, calls, protocol.endings_in(unread))]

    def on_lost(self, member_id: str, reason: str) -> None:
        self._producer.on_lost(member_id, reason)
        self._inheritance.on_lost(member_id, reason)

    def on_abandoned(self, call: str) -> None:
        self._producer.on_abandoned(call)

    def _unless_ended(self, outcome: Future[Any]) -> Future[Any]:
        if self._link.ended.done():
            fail(outcome, self._link.error())
        return outcome

    def _put_back(self, queue: str, order: int, call: str, value: Any) -> None:
        self.put(queue, value, call=call, order=order)

    def _copy_of(self, value: Any) -> Any:
        return copy_of(self._local.split(value), self._local.host.device_type)

    def fail_all(self, error: RaymeshError) -> None:
        self._producer.fail_all(error)
        self._taker.fail_all(error)


def queue_name(queue: object) -> str:
    if not (isinstance(queue, str) and 0 < len(queue) <= 1024):
        raise ConfigError(f"a queue's name is a string of 1 to 1,024 characters, not {queue!r:.40}")
    return str.__str__(queue)
