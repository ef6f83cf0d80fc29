"""The queues in the coordinator's core: who waits to put or take. It does no I/O.

A match is only an introduction. The producer decides who gets its value, so a put that is matched
again after a loss can't be taken twice.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from raymesh._queues.lines import QueueRecord, Waiter, note_of_match
from raymesh._queues.loans import Copy, Loan, Loans, WriteNote
from raymesh._queues.protocol import (
    Avoid,
    Borrowed,
    Contested,
    Dequeue,
    DropCopies,
    Ending,
    Enqueue,
    FromLoans,
    FromMatcher,
    GiveBack,
    Inherit,
    Matched,
    Relist,
    Rematch,
    ToLoans,
    ToMatcher,
    WaitingCall,
)
from raymesh.transport._net.address import Address

_TIMES = 1 << 63
"""A life's first places go to the calls that have outlasted the last one, by their times."""


class Matcher:
    def __init__(
        self,
        tell: Callable[[str, FromMatcher | FromLoans], None],
        share_node: Callable[[Address, Address], bool],
        note: WriteNote = lambda _table, _name, _value: None,
        life: int = 0,
    ) -> None:
        self.is_paused = False
        """Nothing is matched while reports may still bring older puts or takes."""
        self._note = note
        self._unnoted: dict[Waiter, None] = {}
        self._first_order = 2 * _TIMES * life
        self._tell = tell
        self._share_node = share_node
        self._loans = Loans(tell, self._offer_copy, self._withdraw_copy, note, self._first_order)
        self._queues: dict[str, QueueRecord] = {}
        self._changed: dict[QueueRecord, None] = {}
        """They are matched when a message has had all its effects, so that the oldest go first."""
        self._waiters: dict[str, dict[int, Waiter]] = {}
        """By member and number."""
        self._orders = itertools.count(self._first_order + (_TIMES if life else 1))

    def restore(self, notes: Mapping[str, Mapping[Any, Any]]) -> None:
        """The loans, and the matches that bear on them. Call `resume` after the reports."""
        self.is_paused = True
        loans = self._loans.restore(notes)
        for taker, taken, producer, offered, has_ended, key in notes["match"].values():
            take = self._add(taker, taken)
            put = _ended_put(producer, take) if has_ended else self._add(producer, offered)
            put.number, put.order, put.stamp = offered.number, offered.order, offered.stamp
            self._pair(put, take)
            if key is not None:
                put.loan = loans.pop(key, None) or Loan(key, put.queue.name, 0, None, is_over=True)
            take.is_noted = True
        self._loans.put_in_line([loan for loan in loans.values() if loan.take is None])
        self._match_changed()

    def resume(self) -> None:
        self.is_paused = False
        self._match_changed()

    def handle(self, member: Address, message: ToMatcher) -> None:
        if isinstance(message, Relist):
            for ending in message.repeated:
                if self._is_news(member.id, ending):
                    self._handle(member, ending)
            for call in message.calls:
                self._relist(member, call)
        else:
            self._handle(member, message)
        self._match_changed()

    def _is_news(self, member: str, message: Ending) -> bool:
        """Whether it is about something that is still known. If not, the report covers it."""
        if isinstance(message, Inherit):
            return self._knows(message.producer, message.put)
        take = self._waiters.get(member, {}).get(message.number)
        return not isinstance(message, Rematch | Borrowed) or bool(take and take.partner)

    def _knows(self, member: str, number: int) -> bool:
        return number in self._waiters.get(member, ()) or self._loans.has_copy(member, number)

    def _relist(self, member: Address, call: WaitingCall) -> None:
        entry = call.entry
        if entry.is_put and self._knows(member.id, entry.number):
            return
        if entry.is_put and call.is_spoken_for:  # Its loan has ended.
            return self._loans.drop_stray((member.id, entry.number))
        if (waiter := self._waiters.get(member.id, {}).get(entry.number)) is None:
            order = entry.order or self._first_order + call.since % _TIMES
            waiter = self._add(member, entry._replace(order=order))
        elif waiter.is_put:
            raise ValueError(f"{entry} doesn't fit what its sender waits for")
        waiter.avoids = call.avoids
        if not call.is_spoken_for:
            self._part(waiter, consumed=False)  # It may not have heard of its match.
            waiter.line.add_unsorted(waiter)
        elif waiter.partner is None:  # The producer lists its put itself, if that is left.
            self._pair(_ended_put(member, waiter), waiter)
        self._changed[waiter.queue] = None

    def _handle(self, member: Address, message: Enqueue | Avoid | Ending) -> None:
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

    def handle_run(self, driver: str, message: ToLoans) -> None:
        self._loans.handle(driver, message)
        self._match_changed()

    def on_lost(self, member_id: str) -> None:
        waiters = list(self._waiters.get(member_id, {}).values())
        orphans = []
        for put in [each for each in waiters if each.is_put]:
            self._end(put)
            if put.loan is not None and not put.taker:  # Or its taker may have the value.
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

    def _enqueue(self, member: Address, enqueue: Enqueue) -> Waiter:
        waiter = self._add(member, enqueue)
        waiter.line.insert(waiter)
        return waiter

    def _add(self, member: Address, enqueue: Enqueue) -> Waiter:
        name, number, is_put, order, is_polling, stamp = enqueue
        if (queue := self._queues.get(name)) is None:
            queue = self._queues[name] = QueueRecord(name)
        order = order or next(self._orders)
        waiter = Waiter(member, number, queue, is_put, order, is_polling, stamp)
        self._waiters.setdefault(member.id, {})[number] = waiter
        waiter.line.pending += 1
        self._changed[queue] = None
        return waiter

    def _inherit(self, heir: Address, inherit: Inherit) -> None:
        is_loan = self._loans.move_copy((inherit.producer, inherit.put), heir, inherit.number)
        if put := self._waiters.get(inherit.producer, {}).pop(inherit.put, None):
            put.member = heir
            put.number = inherit.number
            self._waiters.setdefault(heir.id, {})[put.number] = put
            self._changed[put.queue] = None
            self._note_again(put.taker)
        elif not is_loan and inherit.is_copy:  # It was dropped on its way.
            self._tell(heir.id, DropCopies((inherit.number,)))
        elif not is_loan and self._first_order and inherit.call is not None:
            self._relist(heir, inherit.call)
        elif not is_loan:
            self._enqueue(heir, Enqueue(inherit.queue, inherit.number, is_put=True))

    def _lend(self, take: Waiter, copy: int | None) -> None:
        assert take.stamp is not None
        loan = self._take_out(take)
        if copy is not None:
            self._loans.add_copy(loan, take.member, copy)
        if loan.is_over:
            self._loans.end(loan)
        else:
            self._loans.lend(loan, (take.member.id, take.number), take.stamp)

    def _take_out(self, take: Waiter) -> Loan:
        """Ends a matched take and its put, whose value lives on as a loan."""
        put = take.partner
        assert put is not None
        loan, put.loan = put.loan, None
        if loan is None:
            loan = self._loans.create(put.queue.name, put.order, put.stamp)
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

    def _end_loan_of(self, put: Waiter) -> None:
        if put.loan is not None:
            self._loans.end(put.loan)

    def _rematch(self, take: Waiter, rematch: Rematch) -> None:
        put = take.partner
        # A put that an heir has taken over has only ended for its first producer.
        is_same = put is not None and (put.member.id, put.number) == (rematch.producer, rematch.put)
        is_there = put is not None and not put.has_ended  # A lost holder speaks for no other copy.
        self._part(take, consumed=rematch.has_ended and is_same and is_there)
        take.queue.takes.insert(take)
        self._changed[take.queue] = None

    def _end(self, waiter: Waiter, *, consumed: bool = False) -> None:
        """The taker of a put that ends hears of that from the producer, or of its loss."""
        waiter.has_ended = True
        del self._waiters[waiter.member.id][waiter.number]
        line = waiter.line
        line.pending -= 1
        line.pop(waiter, None)
        self._changed[waiter.queue] = None
        self._note_again(waiter.taker)
        self._part(waiter, consumed=consumed)

    def _part(self, take: Waiter, *, consumed: bool) -> None:
        put, take.partner = take.partner, None
        take.queue.keeping.pop(take, None)
        if put is None:
            return
        put.taker = None
        self._note_again(take)
        if consumed:
            if not put.has_ended:
                self._end(put)
            self._end_loan_of(put)
        elif not put.has_ended:
            take.queue.puts.insert(put)
        elif put.loan is not None:  # This copy's holder is lost.
            self._loans.put_in_line([put.loan])

    def _match_changed(self) -> None:
        while self._changed and not self.is_paused:
            self._match(self._changed.popitem()[0])
        self._loans.flush()
        while self._unnoted:
            take, _ = self._unnoted.popitem()
            take.is_noted &= take.partner is not None
            note = note_of_match(take) if take.is_noted else None
            self._note("match", (take.member.id, take.number), note)

    def _note_again(self, take: Waiter | None) -> None:
        if take is not None and take.is_noted:
            self._unnoted[take] = None

    def _pair(self, put: Waiter, take: Waiter) -> None:
        take.partner = put
        put.taker = take
        if take.is_polling:
            take.queue.keeping[take] = None

    def _is_local(self, put: Waiter, take: Waiter) -> bool:
        holders = put.loan.copies.values() if put.loan else [put.member]
        return all(self._share_node(holder, take.member) for holder in holders)

    def _match(self, queue: QueueRecord) -> None:
        queue.puts.sort()
        queue.takes.sort()
        while queue.puts and (pair := next(queue.pairs(), None)):
            put, take = pair
            del queue.puts[put], queue.takes[take]
            self._pair(put, take)
            take.is_noted = bool(take.stamp or put.loan)
            self._note_again(take)
            is_local = take.stamp is not None and self._is_local(put, take)
            matched = Matched(queue.name, take.number, put.member, put.number, put.order, is_local)
            self._tell(take.member.id, matched)
        if queue.keeping and not all(take.is_polling for take in queue.takes):
            for take in queue.keeping:
                self._tell(take.member.id, Contested(take.number))
            queue.keeping.clear()
        if not (queue.puts.pending or queue.takes.pending):
            del self._queues[queue.name]


def _ended_put(producer: Address, take: Waiter) -> Waiter:
    return Waiter(producer, -1, take.queue, True, 0, has_ended=True)
