"""Every message between two endpoints, with who sends it and what answers it.

The *sender* has a value and the *receiver* wants it; for a published value they are the *holder*
and the *reader*. Each endpoint plays all of these parts. `Endpoint._on_message` and `_on_question`
say where each message is handled, and mypy checks that they leave none out.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar, get_args

from raymesh._memory.strided import View
from raymesh._values.packed import Head
from raymesh.errors import RaymeshError
from raymesh.transport._messaging.frozen import SharedPlace
from raymesh.transport._messaging.negotiation import Abilities, Route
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


class Offer(NamedTuple):
    """Sender to receiver: a value to pull. Answered by any number of `Pull`s, and then `Done`."""

    tag: Hashable
    generation: int | None
    call: str
    head: Head | HeadSizes
    terms: Terms


class Pull(NamedTuple):
    """Receiver to sender. Answered on the channel, or by `ChannelEnded`.

    `RING` gets a descriptor to map. Any other part gets its bytes, and then `Sent`.
    """

    channel: str
    offer: int
    part: str
    window: int = 0
    """The most bytes in one call of the channel."""


class Sent(NamedTuple):
    """Sender to receiver: the offer stood until the last byte was read. Not for few bytes."""

    channel: str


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


# A published value is read from a snapshot.


class Holding(NamedTuple):
    """A snapshot, and where it is."""

    holder: Address
    host: str
    snapshot: str
    segment: str | None
    """Names its memory, if that is shared."""
    layout: str
    """The digest of its layout."""


class ReadChunks(NamedTuple):
    """Reader to holder. Answered on the channel, by the frames of `_publishing/streams.py`."""

    channel: str
    key: str
    snapshot: str
    selection: str
    start: int
    stop: int
    """Of the selection's chunks."""
    base: int
    """The version from which it can take deltas, or 0."""
    link_rate: float
    trial: bool
    """Whether to refuse, and not to wait, if the holder lacks any of them."""
    document: bytes
    """The selection's, where the directory doesn't have it."""


class MapSegment(NamedTuple):
    """Reader to holder. Answered on the channel by a descriptor, or by `ChannelEnded`."""

    channel: str
    segment: str


class Unmap(NamedTuple):
    """Holder to reader: this segment of shared memory is no longer used. No answer."""

    segment: str


# A queue's value is claimed from its producer, and then travels as a message.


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


# A collective is agreed through rank 0.

CollectiveId = tuple[int, str, int]
"""The generation, the `group.call` or run, and how many the ranks have called in that before."""


class Carried(NamedTuple):
    """A small value, which travels through rank 0."""

    head: Head
    data: bytes


class Direct(NamedTuple):
    """Stands for a value that is sent to each rank, with the collective's id as its tag."""


class Relayed(NamedTuple):
    """Stands for a value that is published."""

    key: str


ValuePart = Carried | Direct | Relayed


class Arrive(NamedTuple):
    """A rank to rank 0. Answered by a `Verdict`, once all have arrived or one has failed."""

    id: CollectiveId
    rank: int
    size: int
    call: str
    part: ValuePart | None
    error: RaymeshError | None


class Verdict(NamedTuple):
    """Rank 0 to each rank. Answered by `Finished`, unless all parts are `Carried`."""

    id: CollectiveId
    parts: dict[int, ValuePart]
    error: RaymeshError | None


class Finished(NamedTuple):
    """A rank to rank 0: it has sent and got its values. Answered by a last `Verdict`."""

    id: CollectiveId


class Abandon(NamedTuple):
    """A rank that has arrived to rank 0. Unless it has ended, all get this error as `Verdict`."""

    id: CollectiveId
    error: RaymeshError


ServiceMessage = (
    ToMatcher
    | FromMatcher
    | PutClaim
    | Receipt
    | ClaimClosed
    | Bequest
    | Inherited
    | Arrive
    | Verdict
    | Finished
    | Abandon
)
"""Those that an endpoint passes on to its `Service`s."""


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


class Unavailable(NamedTuple):
    """Why a keeper has no copy. Without a reason, the reader's facts were out of date."""

    unreachable: frozenset[str] = frozenset()
    incomplete: bool = False
    """Whether nobody holds some region any more."""


@dataclass(frozen=True)
class Hold(Question[Holding | Unavailable]):
    """Reader to a share's keeper on its host: copy this version. Answered once it has."""

    key: str
    number: int
    share: str
    unreachable: frozenset[str]


@dataclass(frozen=True)
class Gather(Question[bytes | None]):
    """Reader to a holder on its host, for what it can't map. `None` if the snapshot is gone."""

    snapshot: str
    views: tuple[View, ...]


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


class Ping(Question[None]):
    """Receiver to sender: tells a failing transport from a busy or dead peer."""


AnyQuestion = Hold | Gather | GetRoute | WhenReady | GetAbilities | Ping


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
    | ReadChunks
    | MapSegment
    | Unmap
    | RankReturned
    | CallAbandoned
    | MessageLost
    | ServiceMessage
)
PeerMessage = Ask | Answer | Acknowledge
"""Those that a `Peer` handles itself."""

TYPES: tuple[type[Message | PeerMessage], ...] = get_args(Message | PeerMessage)
CODES = {kind: code for code, kind in enumerate(TYPES)}
"""A frame holds a message's code and its fields, since pickling a class costs microseconds."""
