"""The messages of queues. A value is claimed from its producer, and then travels as a message."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from raymesh.errors import RaymeshError
from raymesh.transport._messaging.protocol import Question
from raymesh.transport._net.address import Address

_BOOTED_AT = time.time_ns() - time.monotonic_ns()


def time_of_day() -> int:
    """In nanoseconds. It never goes back, and orders the calls that outlast a coordinator."""
    return _BOOTED_AT + time.monotonic_ns()


class Stamp(NamedTuple):
    """A point in a run. Those of one run compare in the order of time."""

    run: str
    generation: int
    commits: int
    """How often a rank has called `commit` in that generation."""


class Enqueue(NamedTuple):
    """Member to coordinator: a put or a take waits. A take is answered in time by `Matched`."""

    queue: str
    number: int
    is_put: bool
    order: int = 0
    """For a value that goes back: the place that its `Matched` gave."""
    is_polling: bool = False
    """Whether the take may keep its place and its value when it is cancelled, until `Contested`."""
    stamp: Stamp | None = None
    """For a put in a run, and for a take whose value is only lent until the run commits."""


class Dequeue(NamedTuple):
    """Member to coordinator: it has ended. Not for a put that was taken. No answer."""

    number: int
    consumed: bool
    """Whether the put that this take was matched with has ended too."""


class Borrowed(NamedTuple):
    """Taker to coordinator, in place of `Dequeue`: the take has its value as a loan. No answer."""

    number: int
    copy: int | None
    """The number of the taker's own copy."""


class GiveBack(NamedTuple):
    """Taker to coordinator: nobody has asked for this take's loan. No answer."""

    number: int
    run: str


class Rematch(NamedTuple):
    """Taker to coordinator: the take didn't get this put's value. Answered by `Matched`."""

    number: int
    producer: str
    put: int
    has_ended: bool
    """Whether the producer has said that the put is over. Otherwise it goes back in line."""


class Avoid(NamedTuple):
    """Taker to coordinator: the take can't reach these producers, and no others. No answer."""

    number: int
    producers: frozenset[str]


class Inherit(NamedTuple):
    """Heir to coordinator: its put takes the place of a leaving member's. No answer."""

    queue: str
    number: int
    producer: str
    put: int
    is_copy: bool = False
    call: "WaitingCall | None" = None
    """The put's place, for a coordinator that has come back while the put was on its way."""


Ending = Dequeue | Borrowed | GiveBack | Rematch | Inherit
"""The messages that may bear on a loan, so that a list of waiting calls can't stand in for them."""


class WaitingCall(NamedTuple):
    entry: Enqueue
    since: int
    """By `time_of_day`."""
    is_spoken_for: bool
    """For a put, whether it is a loan's copy. For a take, whether it has claimed a value."""
    avoids: frozenset[str] = frozenset()


class Relist(NamedTuple):
    """Member to a coordinator that has come back: these puts and takes wait. No answer."""

    rank: int
    calls: tuple[WaitingCall, ...]
    repeated: tuple[Ending, ...] = ()
    """What it has told the last life, which may have missed it."""


def endings_in(unread: Iterable[object]) -> tuple[Ending, ...]:
    nested = [each.repeated if isinstance(each, Relist) else (each,) for each in unread]
    return tuple(each for messages in nested for each in messages if isinstance(each, Ending))


class Matched(NamedTuple):
    """Coordinator to taker. Answered by `Dequeue` or `Rematch`."""

    queue: str
    take: int
    producer: Address
    put: int
    order: int
    is_local: bool = False
    """Whether the value is nowhere but on the taker's node."""


class Contested(NamedTuple):
    """Coordinator to a polling taker: another take waits for this take's value. No answer."""

    take: int


class PutClaim(NamedTuple):
    """Taker to producer. Answered by the value, with this as its tag, or by `ClaimClosed`."""

    put: int
    number: int
    """No two claims of a taker have the same."""
    is_loan: bool = False
    """Whether the producer keeps a copy of the value, until `DropCopies`."""


class Receipt(NamedTuple):
    """Taker to producer: how its claim has ended. No answer."""

    claim: PutClaim
    is_taken: bool
    error: RaymeshError | None
    """If the value can't be taken at all."""


class ClaimClosed(NamedTuple):
    """Producer to taker: this claim won't get the value. No answer."""

    claim: PutClaim
    has_ended: bool
    """Whether the put is over."""


class Bequest(NamedTuple):
    """Leaving producer to heir, ahead of the value, which has this as its tag.

    Answered by `Inherited`.
    """

    queue: str
    put: int
    producer: str
    is_copy: bool
    order: int
    stamp: Stamp | None
    since: int


class Inherited(NamedTuple):
    """Heir to leaving producer: the coordinator knows of the heir's put. No answer."""

    put: int
    error: RaymeshError | None


class DropCopies(NamedTuple):
    """Coordinator to a holder of loans' copies. No answer."""

    numbers: tuple[int, ...]


class ValuesLost(NamedTuple):
    """Coordinator to a run's driver: these loans should have come again, and had no copy left."""

    queue: str
    values: int


@dataclass(frozen=True)
class ToLoans(Question[None]):
    """A run's driver to the coordinator."""

    run: str
    safe: Stamp | None
    """The run's last safe commit."""


@dataclass(frozen=True)
class Settle(ToLoans):
    """That commit includes the values of these takes, each by its taker's id and its number."""

    takes: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class GoBack(ToLoans):
    """An attempt begins, the first one too. The loans of earlier ones go back in line."""

    generation: int


@dataclass(frozen=True)
class EndLoans(ToLoans):
    has_returned: bool
    """Whether the run has a result. Otherwise its loans go back in line."""


ToMatcher = Enqueue | Avoid | Ending | Relist
FromMatcher = Matched | Contested | DropCopies
FromLoans = DropCopies | ValuesLost
