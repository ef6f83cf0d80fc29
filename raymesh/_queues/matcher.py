"""The queues in the coordinator's core: who waits to put or take. It does no I/O.

A match is only an introduction. The producer decides who gets its value, so a put that is matched
again after a loss can't be taken twice.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from raymesh._queues.protocol import (
    Avoid,
    Contested,
    Dequeue,
    Enqueue,
    FromMatcher,
    Inherit,
    Matched,
    Rematch,
    ToMatcher,
)
from raymesh.transport._net.address import Address


@dataclass(eq=False, slots=True)
class _Waiter:
    member: Address
    number: int
    queue: "_QueueRecord"
    is_put: bool
    order: int
    is_polling: bool = False
    avoids: frozenset[str] = frozenset()
    """The producers that a take can't reach."""
    partner: "_Waiter | None" = None
    """The put that a take has been matched with."""
    has_ended: bool = False


class _Line(OrderedDict[_Waiter, None]):
    """The unmatched puts or takes of a queue, oldest first."""

    pending = 0
    """With those that are being handed over."""

    def insert(self, waiter: _Waiter) -> None:
        is_newest = not self or next(reversed(self)).order < waiter.order
        self[waiter] = None
        if not is_newest:  # It has come back, so few are older.
            older = itertools.takewhile(lambda each: each.order < waiter.order, self)
            for each in reversed([*older, waiter]):
                self.move_to_end(each, last=False)


@dataclass(eq=False, slots=True)
class _QueueRecord:
    name: str
    puts: _Line = field(default_factory=_Line)
    takes: _Line = field(default_factory=_Line)
    keeping: dict[_Waiter, None] = field(default_factory=dict)
    """The polling takes that have a partner, and may keep its value while they are cancelled."""


class Matcher:
    def __init__(self, tell: Callable[[str, FromMatcher], None]) -> None:
        self._tell = tell
        self._queues: dict[str, _QueueRecord] = {}
        self._waiters: dict[str, dict[int, _Waiter]] = {}
        """By member and number."""
        self._orders = itertools.count(1)

    def handle(self, member: Address, message: ToMatcher) -> None:
        waiter: _Waiter | None
        known = self._waiters.get(member.id, {}).get(message.number)
        is_unmatched = isinstance(message, Rematch) and known and not known.partner
        if is_unmatched or (known and isinstance(message, Enqueue)):
            raise ValueError(f"{message} doesn't fit what its sender waits for")
        if isinstance(message, Enqueue):
            waiter = self._enqueue(member, message)
        elif isinstance(message, Inherit):
            waiter = self._inherit(member, message)
        elif (waiter := known) is None:
            return
        elif isinstance(message, Dequeue):
            self._end(waiter, consumed=message.consumed)
        elif isinstance(message, Avoid):
            waiter.avoids = message.producers
        else:
            self._rematch(waiter, message)
        self._match(waiter.queue)

    def on_lost(self, member_id: str) -> None:
        waiters = list(self._waiters.get(member_id, {}).values())
        for waiter in waiters:
            self._end(waiter)
        self._waiters.pop(member_id, None)
        for queue in dict.fromkeys(waiter.queue for waiter in waiters):
            self._match(queue)

    def has_puts(self, member_id: str) -> bool:
        return any(waiter.is_put for waiter in self._waiters.get(member_id, {}).values())

    def report(self) -> Iterator[tuple[str, int, int]]:
        for name, queue in sorted(self._queues.items()):
            yield name, queue.puts.pending, queue.takes.pending

    def _enqueue(self, member: Address, enqueue: Enqueue) -> _Waiter:
        name, number, is_put, order, is_polling = enqueue
        if (queue := self._queues.get(name)) is None:
            queue = self._queues[name] = _QueueRecord(name)
        waiter = _Waiter(member, number, queue, is_put, order or next(self._orders), is_polling)
        self._waiters.setdefault(member.id, {})[number] = waiter
        _line_of(waiter).pending += 1
        _line_of(waiter).insert(waiter)
        return waiter

    def _inherit(self, heir: Address, inherit: Inherit) -> _Waiter:
        put = self._waiters.get(inherit.producer, {}).pop(inherit.put, None)
        if put is None:
            return self._enqueue(heir, Enqueue(inherit.queue, inherit.number, is_put=True))
        put.member = heir
        put.number = inherit.number
        self._waiters.setdefault(heir.id, {})[put.number] = put
        return put

    def _rematch(self, take: _Waiter, rematch: Rematch) -> None:
        put = take.partner
        # A put that an heir has taken over has only ended for its first producer.
        is_same = put is not None and (put.member.id, put.number) == (rematch.producer, rematch.put)
        self._part(take, consumed=rematch.has_ended and is_same)
        take.queue.takes.insert(take)

    def _end(self, waiter: _Waiter, *, consumed: bool = False) -> None:
        """The taker of a put that ends hears of that from the producer, or of its loss."""
        waiter.has_ended = True
        del self._waiters[waiter.member.id][waiter.number]
        line = _line_of(waiter)
        line.pending -= 1
        line.pop(waiter, None)
        self._part(waiter, consumed=consumed)

    def _part(self, take: _Waiter, *, consumed: bool) -> None:
        put, take.partner = take.partner, None
        take.queue.keeping.pop(take, None)
        if put is not None and not put.has_ended:
            if consumed:
                self._end(put)
            else:
                take.queue.puts.insert(put)

    def _match(self, queue: _QueueRecord) -> None:
        while queue.puts and (pair := next(_pairs(queue), None)):
            put, take = pair
            del queue.puts[put], queue.takes[take]
            take.partner = put
            if take.is_polling:
                queue.keeping[take] = None
            self._tell(
                take.member.id, Matched(queue.name, take.number, put.member, put.number, put.order)
            )
        if queue.keeping and not all(take.is_polling for take in queue.takes):
            for take in queue.keeping:
                self._tell(take.member.id, Contested(take.number))
            queue.keeping.clear()
        if not (queue.puts.pending or queue.takes.pending):
            del self._queues[queue.name]


def _pairs(queue: _QueueRecord) -> Iterator[tuple[_Waiter, _Waiter]]:
    """The puts and takes that can meet, oldest first."""
    for take in queue.takes:
        for put in queue.puts:
            if put.member.id not in take.avoids:
                yield put, take


def _line_of(waiter: _Waiter) -> _Line:
    return waiter.queue.puts if waiter.is_put else waiter.queue.takes
