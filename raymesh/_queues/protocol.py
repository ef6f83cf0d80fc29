"""The messages of queues. A value is claimed from its producer, and then travels as a message."""

from typing import NamedTuple

from raymesh.errors import RaymeshError
from raymesh.transport._net.address import Address


class Enqueue(NamedTuple):
    """Member to coordinator: a put or a take waits. A take is answered in time by `Matched`."""

    queue: str
    number: int
    is_put: bool
    order: int = 0
    """For a value that goes back: the place that its `Matched` gave."""
    is_polling: bool = False
    """Whether the take may keep its place and its value when it is cancelled, until `Contested`."""


class Dequeue(NamedTuple):
    """Member to coordinator: it has ended. Not for a put that was taken. No answer."""

    number: int
    consumed: bool
    """Whether the put that this take was matched with has ended too."""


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


class Matched(NamedTuple):
    """Coordinator to taker. Answered by `Dequeue` or `Rematch`."""

    queue: str
    take: int
    producer: Address
    put: int
    order: int


class Contested(NamedTuple):
    """Coordinator to a polling taker: another take waits for this take's value. No answer."""

    take: int


class PutClaim(NamedTuple):
    """Taker to producer. Answered by the value, with this as its tag, or by `ClaimClosed`."""

    put: int
    number: int
    """No two claims of a taker have the same."""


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


class Inherited(NamedTuple):
    """Heir to leaving producer: the coordinator knows of the heir's put. No answer."""

    put: int
    error: RaymeshError | None


ToMatcher = Enqueue | Dequeue | Rematch | Avoid | Inherit
FromMatcher = Matched | Contested
