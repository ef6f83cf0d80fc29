"""What the core is told. Any event may come late, and a repeated call comes twice."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from raymesh import _messages as messages
from raymesh._publishing.requests import Request
from raymesh._scaling.nodes import NodeResources
from raymesh.errors import RaymeshError
from raymesh.transport._messaging.protocol import ToMatcher
from raymesh.transport._net.address import Address


class AgentId(NamedTuple):
    node: str
    number: int


class Pass(NamedTuple):
    """One turn of the scaling loop, at the time of the last `WakeAt` or at any other."""


# From drivers and members


class Detach(NamedTuple):
    driver: str


class HandOver(NamedTuple):
    members: Sequence[str]


class DirectoryRequest(NamedTuple):
    member: str
    request: Request[Any]


Query = (
    messages.DriverArrival
    | messages.LeaseRequest
    | messages.MemberArrival
    | messages.RendezvousArrival
    | Detach
    | HandOver
    | DirectoryRequest
)


class Queried(NamedTuple):
    """Gets one `Respond`, from this step or a later one."""

    ticket: int
    query: Query


class LeaseCancelled(NamedTuple):
    lease: str


class MemberReady(NamedTuple):
    member: str


class MemberReturned(NamedTuple):
    member: str
    generation: int


class RendezvousLeft(NamedTuple):
    ticket: str


# From Ray


class NodesRead(NamedTuple):
    """What has changed since the last reading."""

    began: float
    joined: Sequence[tuple[NodeResources, str]]
    """Each with its address."""
    died: Sequence[str]
    draining: Mapping[str, float | None]
    """With the deadline, in seconds since the epoch."""
    free: Mapping[str, float]
    """In the whole cluster."""


class BlockPlaced(NamedTuple):
    block: str
    placement_group: Any
    nodes: tuple[str, ...]
    """By bundle."""


class BlockRefused(NamedTuple):
    block: str
    problem: str


class BlockRemoved(NamedTuple):
    """On our instruction or on somebody else's."""

    block: str


class QueueRequest(NamedTuple):
    sender: Address
    message: ToMatcher


class DriverMissing(NamedTuple):
    driver: str
    attachment: int


class MemberEnded(NamedTuple):
    member: str
    reason: str = messages.PROCESS_ENDED


class ProbeAnswered(NamedTuple):
    node: str


# From agents


class HeartbeatHeard(NamedTuple):
    agent: AgentId
    beat: messages.Heartbeat


class AgentFailed(NamedTuple):
    agent: AgentId


class AgentDied(NamedTuple):
    """Ray's word on an agent that has failed. It only adds the cause to `AgentFailed`."""

    agent: AgentId
    cause: str


class PortReserved(NamedTuple):
    agent: AgentId
    ticket: str
    port: int | RaymeshError


class PortReleased(NamedTuple):
    agent: AgentId
    ticket: str


CoreEvent = (
    Pass
    | Queried
    | messages.Renewal
    | messages.Roster
    | messages.Loss
    | messages.Traffic
    | LeaseCancelled
    | MemberReady
    | MemberReturned
    | RendezvousLeft
    | QueueRequest
    | NodesRead
    | BlockPlaced
    | BlockRefused
    | BlockRemoved
    | DriverMissing
    | MemberEnded
    | ProbeAnswered
    | HeartbeatHeard
    | AgentFailed
    | AgentDied
    | PortReserved
    | PortReleased
)
