"""The matcher's record of values that a run has taken and not yet committed. It does no I/O.

Such a value is a *loan*. Its producer and its taker each keep a copy, which is a put that isn't in
line. A safe commit drops the copies, and going back puts one of them in line again.

No client knows which copies belong together, so the coordinator notes them for its next life.
"""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raymesh._queues.protocol import (
    DropCopies,
    EndLoans,
    FromLoans,
    GoBack,
    Settle,
    Stamp,
    ToLoans,
    ValuesLost,
)
from raymesh.transport._net.address import Address

_REMEMBERED_DROPS = 1024

Copy = tuple[str, int]
"""A holder's id, and the number of its put."""
WriteNote = Callable[[str, Any, Any], None]
"""Takes a table, a name, and a value or `None`."""


class _LoanNote(NamedTuple):
    queue: str
    order: int
    origin: Stamp | None
    copies: dict[Copy, Address]
    run: str | None
    take: tuple[str, int] | None


@dataclass(eq=False, slots=True)
class _RunRecord:
    name: str
    driver: str
    generation: int
    safe: Stamp | None
    """Its last safe commit."""
    lent: dict[tuple[str, int], "Loan"] = field(default_factory=dict)
    """By the taker's id and the take's number."""
    in_line: dict["Loan", None] = field(default_factory=dict)
    """Those that have come back, and that nobody has taken again."""


@dataclass(eq=False, slots=True)
class Loan:
    id: int
    queue: str
    order: int
    origin: Stamp | None
    """Where its put was made, if in a run."""
    copies: dict[Copy, Address] = field(default_factory=dict)
    """The newest comes last."""
    run: _RunRecord | None = None
    take: tuple[str, int] | None = None
    """While it is lent."""
    has_come_back: bool = False
    is_over: bool = False


class Loans:
    def __init__(
        self,
        tell: Callable[[str, FromLoans], None],
        offer: Callable[[Loan, Address, int], None],
        withdraw: Callable[[Copy], None],
        note: WriteNote,
        first_id: int,
    ) -> None:
        """`offer` puts a copy in line, and `withdraw` takes it out if it is there."""
        self._tell = tell
        self._offer = offer
        self._withdraw = withdraw
        self._runs: dict[str, _RunRecord] = {}
        self._held: dict[str, dict[int, Loan]] = {}
        """By holder and number."""
        self._dropped: defaultdict[str, list[int]] = defaultdict(list)
        self._lost: Counter[tuple[str, str]] = Counter()
        """By driver and queue."""
        self._note = note
        self._ids = itertools.count(first_id)
        self._unnoted: dict[Loan, None] = {}
        self._last_dropped: deque[Copy] = deque(maxlen=_REMEMBERED_DROPS)
        """Of loans that had come back. A producer whose taker was lost may not know that its put
        has become a copy, and would list it again if it missed the word to drop it."""

    def restore(self, notes: Mapping[str, Mapping[Any, Any]]) -> dict[int, Loan]:
        """Those that aren't lent are in no line as yet."""
        self._runs = {name: _RunRecord(name, *note) for name, note in notes["run"].items()}
        loans = {}
        for key, (queue, order, origin, copies, run, take) in notes["loan"].items():
            loan = Loan(key, queue, order, origin, dict(copies), self._runs.get(run), take)
            loan.has_come_back = True
            loans[key] = loan
            for holder, number in copies:
                self._held.setdefault(holder, {})[number] = loan
            if loan.run is not None and take is not None:
                loan.run.lent[take] = loan
            elif loan.run is not None:
                loan.run.in_line[loan] = None
        self._last_dropped.extend(notes["dropped"].get("", ()))
        for copy in self._last_dropped:
            self.drop_stray(copy)
        return loans

    def create(self, queue: str, order: int, origin: Stamp | None) -> Loan:
        return Loan(next(self._ids), queue, order, origin)

    def handle(self, driver: str, message: ToLoans) -> None:
        run = self._runs.get(message.run)
        if isinstance(message, GoBack) and run is None:
            run = self._runs[message.run] = _RunRecord(message.run, driver, 0, None)
        if run is None:
            return
        run.safe = message.safe
        match message:
            case Settle(takes=takes):
                for take in takes:
                    if loan := run.lent.pop(take, None):
                        self.end(loan)
            case GoBack(generation=generation):
                run.generation = generation
                self._go_back(run)
            case EndLoans(has_returned=has_returned):
                while has_returned and run.lent:
                    self.end(run.lent.popitem()[1])
                self._go_back(self._runs.pop(run.name), is_redone=not has_returned)
        is_running = run.name in self._runs
        self._note("run", run.name, (driver, run.generation, run.safe) if is_running else None)

    def add_copy(self, loan: Loan, holder: Address, number: int) -> None:
        for copy in [each for each in loan.copies if each[0] == holder.id]:
            self._drop(loan, copy)
        loan.copies[holder.id, number] = holder
        self._held.setdefault(holder.id, {})[number] = loan
        self._unnoted[loan] = None

    def lend(self, loan: Loan, take: tuple[str, int], stamp: Stamp) -> None:
        run = self._assign(loan, stamp)
        if run is not None and run.generation == stamp.generation:
            run.lent[take] = loan
            loan.take = take
        else:
            self.put_in_line([loan])

    def on_taker_lost(self, loan: Loan, stamp: Stamp) -> None:
        """It was being handed over, so it is in no commit, and needn't wait for the run."""
        self._assign(loan, stamp)
        self.put_in_line([loan])

    def give_back(self, run_name: str, take: tuple[str, int]) -> None:
        if (run := self._runs.get(run_name)) and (loan := run.lent.pop(take, None)):
            self.put_in_line([loan])

    def put_in_line(self, loans: Iterable[Loan]) -> None:
        """The newest first, since each then goes straight to the front."""
        for loan in sorted(loans, key=lambda each: -each.order):
            if loan.is_over:
                continue
            loan.take = self._unnoted[loan] = None
            loan.has_come_back = True
            if loan.copies:
                # A taker that has outlived a loss is known to be there, and a producer isn't.
                (_, number), holder = next(reversed(loan.copies.items()))
                self._offer(loan, holder, number)
                if loan.run is not None:
                    loan.run.in_line[loan] = None
            else:
                if loan.run is not None:
                    self._lost[loan.run.driver, loan.queue] += 1
                self.end(loan)

    def end(self, loan: Loan) -> None:
        loan.is_over = True
        self._unnoted[loan] = None
        if loan.run is not None:
            loan.run.in_line.pop(loan, None)
        if loan.has_come_back:
            self._last_dropped.extend(loan.copies)
        for copy in list(loan.copies):
            self._drop(loan, copy)

    def forget_copy(self, copy: Copy) -> Loan | None:
        holder, number = copy
        held = self._held.get(holder, {})
        if (loan := held.pop(number, None)) is not None:
            del loan.copies[copy]
            self._unnoted[loan] = None
            if not held:
                del self._held[holder]
        return loan

    def move_copy(self, copy: Copy, heir: Address, number: int) -> bool:
        """Returns whether it is a loan's."""
        if (loan := self.forget_copy(copy)) is not None:
            loan.copies[heir.id, number] = heir
            self._held.setdefault(heir.id, {})[number] = loan
        return loan is not None

    def drop_stray(self, copy: Copy) -> None:
        self._dropped[copy[0]].append(copy[1])

    def has_copy(self, holder: str, number: int) -> bool:
        return number in self._held.get(holder, ())

    def has_copies(self, holder: str) -> bool:
        return holder in self._held

    def on_lost(self, client: str) -> None:
        for number in list(self._held.get(client, ())):
            self.forget_copy((client, number))
        for run in [each for each in self._runs.values() if each.driver == client]:
            self._go_back(self._runs.pop(run.name))
            self._note("run", run.name, None)

    def flush(self) -> None:
        """Sends what the last changes have to tell, in one message to each."""
        for loan in self._unnoted:
            self._note("loan", loan.id, None if loan.is_over else _note_of(loan))
        if any(loan.has_come_back and loan.is_over for loan in self._unnoted):
            self._note("dropped", "", tuple(self._last_dropped))
        self._unnoted.clear()
        while self._dropped:
            holder, numbers = self._dropped.popitem()
            self._tell(holder, DropCopies(tuple(numbers)))
        while self._lost:
            (driver, queue), count = self._lost.popitem()
            self._tell(driver, ValuesLost(queue, count))

    def _assign(self, loan: Loan, stamp: Stamp) -> _RunRecord | None:
        if loan.run is not None:
            loan.run.in_line.pop(loan, None)
        loan.run = self._runs.get(stamp.run)
        self._unnoted[loan] = None
        return loan.run

    def _go_back(self, run: _RunRecord, *, is_redone: bool = True) -> None:
        """What the run itself has put since its last safe commit, it will put again."""
        lent, run.lent = list(run.lent.values()), {}
        for loan in [*lent, *run.in_line] if is_redone else ():
            is_own = loan.origin is not None and loan.origin.run == run.name
            if is_own and loan.origin is not None and (run.safe is None or loan.origin >= run.safe):
                self.end(loan)
        self.put_in_line(lent)

    def _drop(self, loan: Loan, copy: Copy) -> None:
        self.forget_copy(copy)
        self._withdraw(copy)
        self.drop_stray(copy)


def _note_of(loan: Loan) -> _LoanNote:
    run = loan.run.name if loan.run else None
    return _LoanNote(loan.queue, loan.order, loan.origin, dict(loan.copies), run, loan.take)
