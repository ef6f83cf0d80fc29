"""What the core has its shell do. A docstring names the event in which the outcome comes back."""

from collections.abc import Collection
from typing import Any, NamedTuple

from raymesh import _messages as messages
from raymesh._control.core.events import AgentId
from raymesh._scaling.demand import PlacementRequest
from raymesh.transport._net.address import Address


class Note(NamedTuple):
    """For the next life. It comes first in its step, so nothing is said that isn't noted."""

    changes: dict[tuple[str, Any], Any]
    """By table and name. `None` erases a note."""


class Respond(NamedTuple):
    ticket: int
    outcome: Any
    """A `RaymeshError` is raised."""
    after: Collection[str] = ()
    """The recipients that must first have taken what was posted to them."""
    after_clean_up: bool = False
    """Whether Ray must first have been told of every removal and kill so far."""


class Post(NamedTuple):
    recipient: str
    event: Any


class PostToAll(NamedTuple):
    event: Any


class OpenLink(NamedTuple):
    """The process belongs to the mesh from now on, and gets what is posted to all."""

    recipient: str
    is_guest: bool = False
    address: Address | None = None
    """Where to dial a process that an earlier life has known."""


class CloseLink(NamedTuple):
    recipient: str
    reason: str


class Record(NamedTuple):
    """A decision, for the log and for `status`."""

    subject: str
    action: str
    reason: str


class WakeAt(NamedTuple):
    """`Pass`. It replaces the last one."""

    time: float


class ReadNodes(NamedTuple):
    """`NodesRead`, sooner than it would come anyway."""


class Exit(NamedTuple):
    pass


class CreateBlock(NamedTuple):
    """`BlockPlaced`, `BlockRefused` or `BlockRemoved`. Blocks' instructions keep their order."""

    block: str
    request: PlacementRequest
    driver: str


class FindBlocks(NamedTuple):
    """`BlocksFound`."""


class LocateBlock(NamedTuple):
    """`BlockPlaced`."""

    block: str


class RemoveBlock(NamedTuple):
    """`BlockRemoved`."""

    block: str


class WatchDriver(NamedTuple):
    """`DriverMissing`."""

    arrival: messages.DriverArrival
    attachment: int


class WatchMember(NamedTuple):
    """`MemberEnded`."""

    arrival: messages.MemberArrival


class CheckPort(NamedTuple):
    """`MemberEnded`, if its host refuses a connection. Ray takes a second longer to tell."""

    member: Address
    node: str


class KillMember(NamedTuple):
    actor: Any


class Probe(NamedTuple):
    """`ProbeAnswered`, if the member does."""

    node: str
    actor: Any


class StartAgent(NamedTuple):
    agent: AgentId
    address: str


class StopAgent(NamedTuple):
    agent: AgentId


class AskHeartbeat(NamedTuple):
    """`HeartbeatHeard`. Any call to an agent may give `AgentFailed` instead."""

    agent: AgentId
    delay: float
    pids: list[int]


class WatchProcess(NamedTuple):
    agent: AgentId
    pid: int


class KillProcess(NamedTuple):
    agent: AgentId
    pid: int


class FindPort(NamedTuple):
    """`PortFound`."""

    agent: AgentId
    request: int


BlockInstruction = CreateBlock | FindBlocks | LocateBlock | RemoveBlock
AgentCall = AskHeartbeat | WatchProcess | KillProcess | FindPort
ActorInstruction = (
    AgentCall | StartAgent | StopAgent | WatchDriver | WatchMember | CheckPort | KillMember | Probe
)
LinkInstruction = Post | PostToAll | OpenLink | CloseLink
Instruction = (
    Note
    | Respond
    | Record
    | WakeAt
    | ReadNodes
    | Exit
    | BlockInstruction
    | ActorInstruction
    | LinkInstruction
)
