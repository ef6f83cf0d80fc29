"""The queues in the coordinator's core: who waits to put or take. It does no I/O.

A match is only an introduction. The producer decides who gets its value, so a put that is matched
again after a loss can't be taken twice.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from raymesh.transport._messaging.protocol import (
    Enqueue,
    FromMatcher,
    Matched,
    PutFailed,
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


class Matcher:
    def __init__(self, tell: Callable[[Address, FromMatcher], None]) -> None:
        self._tell = tell
        self._queues: dict[str, _QueueRecord] = {}
        self._waiters: dict[str, dict[int, _Waiter]] = {}
        """By member and number."""
        self._orders = itertools.count(1)

    def handle(self, member: Address, message: ToMatcher) -> None:
        waiters = self._waiters.setdefault(member.id, {})
        if isinstance(message, Enqueue):
            name, number, is_put, first = message
            if (queue := self._queues.get(name)) is None:
                queue = self._queues[name] = _QueueRecord(name)
            order = next(self._orders) * (-1 if first else 1)
            waiter = waiters[number] = _Waiter(member, number, queue, is_put, order)
            _line_of(waiter).pending += 1
            _line_of(waiter).insert(waiter)
        elif (found := waiters.get(message.number)) is None:
            return
        elif isinstance(message, Rematch):
            waiter, put = found, found.partner
            if put is not None and not put.has_ended:
                self._tell(put.member, PutFailed(put.number, message.error))
                self._end(put)
            waiter.partner = None
            waiter.queue.takes.insert(waiter)
        else:
            self._end(waiter := found, consumed=message.consumed)
        self._match(waiter.queue)

    def on_lost(self, member_id: str) -> None:
        waiters = list(self._waiters.get(member_id, {}).values())
        for waiter in waiters:
            self._end(waiter)
        self._waiters.pop(member_id, None)
        for queue in dict.fromkeys(waiter.queue for waiter in waiters):
            self._match(queue)

    def report(self) -> Iterator[tuple[str, int, int]]:
        for name, queue in sorted(self._queues.items()):
            yield name, queue.puts.pending, queue.takes.pending

    def _end(self, waiter: _Waiter, *, consumed: bool = False) -> None:
        """The taker of a put that ends hears of that from the producer, or of its loss."""
        waiter.has_ended, line = True, _line_of(waiter)
        del self._waiters[waiter.member.id][waiter.number]
        line.pending -= 1
        line.pop(waiter, None)
        put, waiter.partner = waiter.partner, None
        if put is not None and not put.has_ended:
            if consumed:
                self._end(put)
            else:
                waiter.queue.puts.insert(put)

    def _match(self, queue: _QueueRecord) -> None:
        while queue.puts and queue.takes:
            put, take = queue.puts.popitem(last=False)[0], queue.takes.popitem(last=False)[0]
            take.partner = put
            self._tell(take.member, Matched(take.number, put.member, put.number))
        if not (queue.puts.pending or queue.takes.pending):
            del self._queues[queue.name]


def _line_of(waiter: _Waiter) -> _Line:
    return waiter.queue.puts if waiter.is_put else waiter.queue.takes
