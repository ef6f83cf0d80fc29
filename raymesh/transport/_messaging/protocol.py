"""Every message between two endpoints, with who sends it and what answers it.

The *sender* has a value and the *receiver* wants it; for a published value they are the *holder*
and the *reader*. Each endpoint plays all of these parts. `Endpoint._on_message` and `_on_question`
say where each message is handled, and mypy checks that they leave none out.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar, get_args

from raymesh.errors import RaymeshError
from raymesh.transport._messaging.negotiation import Abilities, Route
from raymesh.transport._net.address import Address
from raymesh.transport._values.packed import Head

T = TypeVar("T")

HeadOrSizes = Head | tuple[int, int]
"""A head that is too long for a frame is named by its sizes, and pulled like a tensor."""

HEAD, WHOLE, SEGMENT, RING = "head", "whole", "segment", "ring"
"""The parts that a `Pull` can ask for, besides the leaves of one device type."""


# Opening a connection.


class ChannelRequest(NamedTuple):
    """The part of a `Hello` that names a new channel."""

    id: str
    transport: str
    device: str


class Hello(NamedTuple):
    """Dialler to listener, after the handshake. Answered by `None`, or a reason for refusing."""

    caller: Address
    callee: str
    """The id that the caller expects here, since another member may have taken over the port."""
    channel: ChannelRequest | None
    """From a receiver that opens a channel. Without it, this is the pair's control socket."""


# A small value is pushed.


class Push(NamedTuple):
    """Sender to receiver: a whole value. Answered in time by `Credit`, or by a `Push`'s credit."""

    tag: Hashable
    generation: int | None
    head: Head
    data: bytes | int
    """The tensors' bytes, or their offset in the push ring."""
    credit: int
    """For the pushes in the other direction."""
    cost: int


class Credit(NamedTuple):
    """Receiver to sender: push this many bytes more. Also the first grant. No answer."""

    nbytes: int


class RingMapped(NamedTuple):
    """Receiver to sender, after pulling `RING`: pushes may use it. `RingClosed` if it is gone."""


class RingClosed(NamedTuple):
    """Sender to receiver: unmap the push ring. No answer."""


# Any other is offered and pulled.


class Offer(NamedTuple):
    """Sender to receiver: a value to pull. Answered by any number of `Pull`s, and then `Done`."""

    tag: Hashable
    generation: int | None
    head: HeadOrSizes
    number: int
    forced: str | None
    """The transport that the user named."""


class Pull(NamedTuple):
    """Receiver to sender. Answered on the channel, or by `ChannelEnded`.

    `RING` and `SEGMENT` get a descriptor to map. Any other part gets its bytes, and then `Sent`.
    """

    channel: str
    offer: int
    part: str


class Sent(NamedTuple):
    """Sender to receiver: the offer stood until the last byte was read. Not for few bytes."""

    channel: str


class Done(NamedTuple):
    """Receiver to sender, or reader to holder: the offer is over. No answer."""

    offer: int
    error: RaymeshError | None


class Withdraw(NamedTuple):
    """Sender to receiver: the offer ended early. Answered by `Done`, unless it was a loan."""

    offer: int


class CloseChannel(NamedTuple):
    """Receiver to sender. Answered by `ChannelEnded`, if that end was still open."""

    channel: str


class ChannelEnded(NamedTuple):
    """Sender to receiver: its end is closed. Answered by `CloseChannel`, if the other wasn't."""

    channel: str
    problem: str | None
    """`None` if the transport isn't at fault."""


class DropTransport(NamedTuple):
    """Receiver to sender: it has failed, so avoid it in the other direction too. No answer."""

    name: str
    reason: str


# A published value is borrowed, and then pulled like an offer.


class ReturnLoans(NamedTuple):
    """Reader to holder, once it can reach it again after an outage. Each loan gets a `Withdraw`."""


class Unmap(NamedTuple):
    """Holder to reader: this segment of shared memory is no longer used. No answer."""

    segment: str


# Either end to the other.


class RankReturned(NamedTuple):
    """Its part of a run has ended, so it will send and take nothing more. No answer."""

    generation: int


class MessageLost(NamedTuple):
    """A message couldn't be handled, so the calls that wait on this pair fail. No answer."""

    problem: str


class Question(Generic[T]):
    """Travels in an `Ask`, and is answered by a `T`."""


class Loan(NamedTuple):
    """An offer of a snapshot, which its holder keeps unchanged until the reader says `Done`."""

    offer: int
    head: HeadOrSizes
    segment: str | None
    """Names the shared memory that holds the value, if there is any."""
    version: int


@dataclass(frozen=True)
class Borrow(Question[Loan | None]):
    """Reader to holder: this version or a newer one. Answered by `None` if it holds neither."""

    key: str
    version: int


@dataclass(frozen=True)
class GetRoute(Question[Route]):
    """Sender to receiver, which chooses the route and proves it."""

    device: str


class GetAbilities(Question[Abilities]):
    """Receiver to sender, before it negotiates a route."""


class Ping(Question[None]):
    """Receiver to sender: tells a failing transport from a busy or dead peer."""


AnyQuestion = Borrow | GetRoute | GetAbilities | Ping


class Ask(NamedTuple):
    """Carries a `Question`. Answered by an `Answer` of the same number."""

    number: int
    question: Any


class Answer(NamedTuple):
    """To whoever sent the `Ask`. No answer."""

    number: int
    result: Any
    error: RaymeshError | None


class Acknowledge(NamedTuple):
    """Says only what every frame does: how many messages have arrived. No answer."""


Message = (
    Push
    | Credit
    | RingMapped
    | RingClosed
    | Offer
    | Pull
    | Sent
    | Done
    | Withdraw
    | CloseChannel
    | ChannelEnded
    | DropTransport
    | ReturnLoans
    | Unmap
    | RankReturned
    | MessageLost
)
PeerMessage = Ask | Answer | Acknowledge
"""Those that a `Peer` handles itself."""

TYPES: tuple[type[Message | PeerMessage], ...] = get_args(Message | PeerMessage)
CODES = {kind: code for code, kind in enumerate(TYPES)}
"""A frame holds a message's code and its fields, since pickling a class costs microseconds."""
