"""The matcher's record of one queue: the puts and the takes that wait in it."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from raymesh._queues.loans import Loan
from raymesh._queues.protocol import Enqueue, Stamp
from raymesh.transport._net.address import Address


@dataclass(eq=False, slots=True)
class Waiter:
    member: Address
    number: int
    queue: "QueueRecord"
    is_put: bool
    order: int
    is_polling: bool = False
    stamp: Stamp | None = None
    loan: Loan | None = None
    """For a put that is the copy of a value which has come back."""
    taker: "Waiter | None" = None
    """The take that a put has been matched with."""
    avoids: frozenset[str] = frozenset()
    """The producers that a take can't reach."""
    partner: "Waiter | None" = None
    """The put that a take has been matched with."""
    has_ended: bool = False
    is_noted: bool = False
    """Whether a take's match bears on a loan."""

    @property
    def line(self) -> "Line":
        return self.queue.puts if self.is_put else self.queue.takes

    def entry(self) -> Enqueue:
        name = self.queue.name
        return Enqueue(name, self.number, self.is_put, self.order, self.is_polling, self.stamp)


class Line(OrderedDict[Waiter, None]):
    """The unmatched puts or takes of a queue, oldest first."""

    pending = 0
    """With those that are being handed over."""
    is_sorted = True

    def add_unsorted(self, waiter: Waiter) -> None:
        """For the many that a report brings. `sort` must follow."""
        self[waiter] = None
        self.is_sorted = False

    def sort(self) -> None:
        if not self.is_sorted:
            self.is_sorted = True
            for waiter in sorted(self, key=lambda each: each.order):
                self.move_to_end(waiter)

    def insert(self, waiter: Waiter) -> None:
        is_newest = not self or next(reversed(self)).order < waiter.order
        self[waiter] = None
        if not is_newest:  # It has come back, so few are older.
            older = itertools.takewhile(lambda each: each.order < waiter.order, self)
            for each in reversed([*older, waiter]):
                self.move_to_end(each, last=False)


@dataclass(eq=False, slots=True)
class QueueRecord:
    name: str
    puts: Line = field(default_factory=Line)
    takes: Line = field(default_factory=Line)
    keeping: dict[Waiter, None] = field(default_factory=dict)
    """The polling takes that have a partner, and may keep its value while they are cancelled."""

    def pairs(self) -> Iterator[tuple[Waiter, Waiter]]:
        """The puts and takes that can meet, oldest first."""
        for take in self.takes:
            for put in self.puts:
                if put.member.id not in take.avoids:
                    yield put, take


class MatchNote(NamedTuple):
    """A match that bears on a loan, for the coordinator's next life."""

    taker: Address
    take: Enqueue
    producer: Address
    put: Enqueue
    has_put_ended: bool
    loan: int | None


def note_of_match(take: Waiter) -> MatchNote | None:
    if (put := take.partner) is None:
        return None
    loan = put.loan.id if put.loan else None
    return MatchNote(take.member, take.entry(), put.member, put.entry(), put.has_ended, loan)
