"""What the core is told. Any event may come late, but those of one link keep their order."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from raymesh import _messages as messages
from raymesh._scaling.demand import PlacementRequest
from raymesh._scaling.nodes import NodeResources
from raymesh.errors import RaymeshError


class AgentId(NamedTuple):
    node: str
    number: int


class Pass(NamedTuple):
    """One turn of the scaling loop, at the time of the last `WakeAt` or at any other."""


class NotesRead(NamedTuple):
    """The first event of each life but the first."""

    notes: Mapping[str, Mapping[Any, Any]]
    """By table and name, what the earlier lives have noted. Any table may be looked up."""


# From drivers, members and guests


class Attach(NamedTuple):
    """A driver's call through Ray. It gets one `Respond`, which says whether it is accepted."""

    ticket: int
    arrival: messages.DriverArrival


class Received(NamedTuple):
    """A message on a link. With a ticket, it gets one `Respond`, from this step or a later one."""

    sender: str
    message: Any
    ticket: int | None = None


class LinkBroken(NamedTuple):
    """Its other end refuses a new connection, or has sent what can't be read."""

    sender: str
    reason: str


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


class FoundBlock(NamedTuple):
    driver: str
    placed: BlockPlaced
    request: PlacementRequest


class BlocksFound(NamedTuple):
    """The placement groups that the earlier lives have left."""

    blocks: Sequence[FoundBlock]


class BlockRefused(NamedTuple):
    block: str
    problem: str


class BlockRemoved(NamedTuple):
    """On our instruction or on somebody else's."""

    block: str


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


class PortFound(NamedTuple):
    agent: AgentId
    request: int
    port: int | RaymeshError


CoreEvent = (
    Pass
    | NotesRead
    | Attach
    | Received
    | LinkBroken
    | NodesRead
    | BlockPlaced
    | BlocksFound
    | BlockRefused
    | BlockRemoved
    | DriverMissing
    | MemberEnded
    | ProbeAnswered
    | HeartbeatHeard
    | AgentFailed
    | AgentDied
    | PortFound
)
