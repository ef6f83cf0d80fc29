"""The messages by which two endpoints pass a value, with who sends each and what answers it.

The *sender* has the value and the *receiver* wants it. A service defines its own messages, and
registers them with `Switchboard.handle`. A message is a named tuple that travels as its class's
name and its fields, since pickling a class costs microseconds.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from raymesh._values.packed import Head
from raymesh.errors import RaymeshError
from raymesh.transport._messaging.frozen import SharedPlace
from raymesh.transport._messaging.negotiation import Abilities, Route
from raymesh.transport._messaging.open_offers import OpenOffer
from raymesh.transport._net.address import Address

T = TypeVar("T")

HEAD, RING = "head", "ring"
"""The parts that a `Pull` can ask for, besides the leaves of one device type."""


# Opening a connection.


class ChannelRequest(NamedTuple):
    """The part of a `Hello` that names a new channel."""

    id: str
    transport: str
    device: str
    is_extra: bool = False
    """Whether it is one more connection for an open channel. The dialler answers the answer."""


class Hello(NamedTuple):
    """Dialler to listener, after the handshake. Answered by its life, or by why it is refused."""

    caller: Address
    callee: str
    """The id that the caller expects here, since another member may have taken over the port."""
    channel: ChannelRequest | None
    """From a receiver that opens a channel. Without it, this is the pair's control socket."""
    life: int = 0


class Dismissal(NamedTuple):
    """Refuses a `Hello` from a process that the listener has given up as lost."""

    reason: str


# A small value is pushed.


class Push(NamedTuple):
    """Sender to receiver: a whole value. Answered in time by `Credit`, or by a `Push`'s credit."""

    tag: Hashable
    generation: int | None
    call: str
    """The group call that sends it, if its receiver is part of that call too."""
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


class HeadSizes(NamedTuple):
    """Stands for a head that is too long for a frame, or has large buffers. They are pulled."""

    parts: list[tuple[int, bool]]
    """The size of the skeleton, the manifest and each buffer, and whether it is read-only."""
    nbytes: int
    """Of the value's tensors."""


class Terms(NamedTuple):
    """What a receiver must know of an offer to pull it."""

    number: int
    forced: str | None
    """The transport that the user named."""
    staged: bool
    """Whether the sender has to copy some of the value before a channel can take it."""
    pending: bool
    """Whether the sender's device is still computing the value. `WhenReady` waits for that."""
    only_if_named: list[str]
    """The transports that a route for its device may no longer take."""
    shared: SharedPlace | None
    """Where a receiver on the same host can map the value, instead of pulling it."""
    ring_size: int
    """That of a push ring which would have taken the value, or 0."""
    opened: OpenOffer | None
    """Where a receiver on the same host can read the value without a `Pull`."""


class Offer(NamedTuple):
    """Sender to receiver: a value to pull. Answered by any number of `Pull`s, and then `Done`."""

    tag: Hashable
    generation: int | None
    call: str
    head: Head | HeadSizes
    terms: Terms


class Pull(NamedTuple):
    """Receiver to sender. Answered on the channel in the order asked, or by `ChannelEnded`.

    `RING` gets a descriptor to map, and any other part its bytes. One whose offer has ended gets
    nothing, and nor do those behind it. Its `Withdraw` makes the receiver close the channel.
    """

    channel: str
    offer: int
    part: str
    size: int
    """The most bytes in one call of the channel, or the size of the ring."""
    needs_word: bool = False
    """Whether `Sent` follows the bytes. Otherwise they are few, and are sent from a copy."""
    number: int = 0


class Sent(NamedTuple):
    """Sender to receiver: the offer stood until the last byte of that `Pull` was read."""

    channel: str
    number: int


class Done(NamedTuple):
    """Receiver to sender: the offer is over. No answer."""

    offer: int
    error: RaymeshError | None


class Withdraw(NamedTuple):
    """Sender to receiver: the offer ended early. Answered by `Done`."""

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


# Either end to the other.


class RankReturned(NamedTuple):
    """Its part of a run has ended, so it will send and take nothing more. No answer."""

    generation: int


class CallAbandoned(NamedTuple):
    """This group call has failed. It comes ahead of the messages of any retry. No answer."""

    call: str


class MessageLost(NamedTuple):
    """A message couldn't be handled, so the calls that wait on this pair fail. No answer."""

    problem: str


class Question(Generic[T]):
    """Travels in an `Ask`, and is answered by a `T`."""


@dataclass(frozen=True)
class GetRoute(Question[Route]):
    """Sender to receiver, which chooses the route and proves it."""

    device: str


@dataclass(frozen=True)
class WhenReady(Question[None]):
    """Receiver to sender. Answered once the offer's value has been computed, or it is over."""

    offer: int


@dataclass(frozen=True)
class GetAbilities(Question[Abilities]):
    """Receiver to sender, before it negotiates a route."""

    device: str
    forced: str | None


@dataclass(frozen=True)
class Ping(Question[None]):
    """Its answer shows that the other end lives, and has handled every earlier message."""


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
