"""The queues in the coordinator's core: who waits to put or take. It does no I/O.

A match is only an introduction. The producer decides who gets its value, so a put that is matched
again after a loss can't be taken twice.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from raymesh._queues.loans import Copy, Loan, Loans
from raymesh._queues.protocol import (
    Avoid,
    Borrowed,
    Contested,
    Dequeue,
    DropCopies,
    Enqueue,
    FromLoans,
    FromMatcher,
    GiveBack,
    Inherit,
    Matched,
    Rematch,
    Stamp,
    ToLoans,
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
    stamp: Stamp | None = None
    loan: Loan | None = None
    """For a put that is the copy of a value which has come back."""
    is_matched: bool = False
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
    def __init__(
        self,
        tell: Callable[[str, FromMatcher | FromLoans], None],
        share_node: Callable[[Address, Address], bool],
    ) -> None:
        self._tell = tell
        self._share_node = share_node
        self._loans = Loans(tell, self._offer_copy, self._withdraw_copy)
        self._queues: dict[str, _QueueRecord] = {}
        self._changed: dict[_QueueRecord, None] = {}
        """They are matched when a message has had all its effects, so that the oldest go first."""
        self._waiters: dict[str, dict[int, _Waiter]] = {}
        """By member and number."""
        self._orders = itertools.count(1)

    def handle(self, member: Address, message: ToMatcher) -> None:
        waiter = self._waiters.get(member.id, {}).get(message.number)
        is_unmatched = isinstance(message, Rematch | Borrowed) and waiter and not waiter.partner
        if is_unmatched or (waiter and isinstance(message, Enqueue)):
            raise ValueError(f"{message} doesn't fit what its sender waits for")
        if isinstance(message, Enqueue):
            self._enqueue(member, message)
        elif isinstance(message, Inherit):
            self._inherit(member, message)
        elif isinstance(message, GiveBack):
            self._loans.give_back(message.run, (member.id, message.number))
        elif waiter is None:
            if isinstance(message, Dequeue):  # A put was cancelled just as it became a loan.
                self._loans.forget_copy((member.id, message.number))
        elif isinstance(message, Dequeue):
            self._end(waiter, consumed=message.consumed)
            self._end_loan_of(waiter)
        elif isinstance(message, Borrowed):
            self._lend(waiter, message.copy)
        elif isinstance(message, Avoid):
            waiter.avoids = message.producers
            self._changed[waiter.queue] = None
        else:
            self._rematch(waiter, message)
        self._match_changed()

    def handle_run(self, driver: str, message: ToLoans) -> None:
        self._loans.handle(driver, message)
        self._match_changed()

    def on_lost(self, member_id: str) -> None:
        waiters = list(self._waiters.get(member_id, {}).values())
        orphans = []
        for put in [each for each in waiters if each.is_put]:
            self._end(put)
            if put.loan is not None and not put.is_matched:  # Or its taker may have the value.
                orphans.append(put.loan)
        self._loans.on_lost(member_id)
        self._loans.put_in_line(orphans)
        for take in [each for each in waiters if not each.is_put]:
            if take.stamp is not None and take.partner and not take.partner.has_ended:
                self._loans.on_taker_lost(self._take_out(take), take.stamp)
            else:
                self._end(take)
        self._waiters.pop(member_id, None)
        self._match_changed()

    def has_puts(self, member_id: str) -> bool:
        waiters = self._waiters.get(member_id, {}).values()
        return self._loans.has_copies(member_id) or any(waiter.is_put for waiter in waiters)

    def report(self) -> Iterator[tuple[str, int, int]]:
        for name, queue in sorted(self._queues.items()):
            yield name, queue.puts.pending, queue.takes.pending

    def _enqueue(self, member: Address, enqueue: Enqueue) -> _Waiter:
        name, number, is_put, order, is_polling, stamp = enqueue
        if (queue := self._queues.get(name)) is None:
            queue = self._queues[name] = _QueueRecord(name)
        order = order or next(self._orders)
        waiter = _Waiter(member, number, queue, is_put, order, is_polling, stamp)
        self._waiters.setdefault(member.id, {})[number] = waiter
        _line_of(waiter).pending += 1
        _line_of(waiter).insert(waiter)
        self._changed[queue] = None
        return waiter

    def _inherit(self, heir: Address, inherit: Inherit) -> None:
        is_loan = self._loans.move_copy((inherit.producer, inherit.put), heir, inherit.number)
        if put := self._waiters.get(inherit.producer, {}).pop(inherit.put, None):
            put.member = heir
            put.number = inherit.number
            self._waiters.setdefault(heir.id, {})[put.number] = put
            self._changed[put.queue] = None
        elif not is_loan and inherit.is_copy:  # It was dropped on its way.
            self._tell(heir.id, DropCopies((inherit.number,)))
        elif not is_loan:
            self._enqueue(heir, Enqueue(inherit.queue, inherit.number, is_put=True))

    def _lend(self, take: _Waiter, copy: int | None) -> None:
        assert take.stamp is not None
        loan = self._take_out(take)
        if copy is not None:
            self._loans.add_copy(loan, take.member, copy)
        if loan.is_over:
            self._loans.end(loan)
        else:
            self._loans.lend(loan, (take.member.id, take.number), take.stamp)

    def _take_out(self, take: _Waiter) -> Loan:
        """Ends a matched take and its put, whose value lives on as a loan."""
        put = take.partner
        assert put is not None
        loan, put.loan = put.loan, None
        if loan is None:
            loan = Loan(put.queue.name, put.order, put.stamp)
            if not put.has_ended:
                self._loans.add_copy(loan, put.member, put.number)
        self._end(take, consumed=True)
        return loan

    def _offer_copy(self, loan: Loan, holder: Address, number: int) -> None:
        self._enqueue(holder, Enqueue(loan.queue, number, True, loan.order)).loan = loan

    def _withdraw_copy(self, copy: Copy) -> None:
        holder, number = copy
        if put := self._waiters.get(holder, {}).get(number):
            self._end(put)

    def _end_loan_of(self, put: _Waiter) -> None:
        if put.loan is not None:
            self._loans.end(put.loan)

    def _rematch(self, take: _Waiter, rematch: Rematch) -> None:
        put = take.partner
        # A put that an heir has taken over has only ended for its first producer.
        is_same = put is not None and (put.member.id, put.number) == (rematch.producer, rematch.put)
        is_there = put is not None and not put.has_ended  # A lost holder speaks for no other copy.
        self._part(take, consumed=rematch.has_ended and is_same and is_there)
        take.queue.takes.insert(take)
        self._changed[take.queue] = None

    def _end(self, waiter: _Waiter, *, consumed: bool = False) -> None:
        """The taker of a put that ends hears of that from the producer, or of its loss."""
        waiter.has_ended = True
        del self._waiters[waiter.member.id][waiter.number]
        line = _line_of(waiter)
        line.pending -= 1
        line.pop(waiter, None)
        self._changed[waiter.queue] = None
        self._part(waiter, consumed=consumed)

    def _part(self, take: _Waiter, *, consumed: bool) -> None:
        put, take.partner = take.partner, None
        take.queue.keeping.pop(take, None)
        if put is None:
            return
        put.is_matched = False
        if consumed:
            if not put.has_ended:
                self._end(put)
            self._end_loan_of(put)
        elif not put.has_ended:
            take.queue.puts.insert(put)
        elif put.loan is not None:  # This copy's holder is lost.
            self._loans.put_in_line([put.loan])

    def _match_changed(self) -> None:
        while self._changed:
            self._match(self._changed.popitem()[0])
        self._loans.flush()

    def _is_local(self, put: _Waiter, take: _Waiter) -> bool:
        holders = put.loan.copies.values() if put.loan else [put.member]
        return all(self._share_node(holder, take.member) for holder in holders)

    def _match(self, queue: _QueueRecord) -> None:
        while queue.puts and (pair := next(_pairs(queue), None)):
            put, take = pair
            del queue.puts[put], queue.takes[take]
            take.partner = put
            put.is_matched = True
            if take.is_polling:
                queue.keeping[take] = None
            is_local = take.stamp is not None and self._is_local(put, take)
            matched = Matched(queue.name, take.number, put.member, put.number, put.order, is_local)
            self._tell(take.member.id, matched)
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
