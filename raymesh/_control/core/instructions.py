"""What the core has its shell do. A docstring names the event in which the outcome comes back."""

from collections.abc import Collection
from typing import Any, NamedTuple

from raymesh import _messages as messages
from raymesh._control.core.events import AgentId
from raymesh._scaling.demand import PlacementRequest
from raymesh.transport._messaging.protocol import FromMatcher
from raymesh.transport._net.address import Address


class Respond(NamedTuple):
    ticket: int
    outcome: Any
    """A `RaymeshError` is raised."""
    after: Collection[str] = ()
    """The recipients that must first have taken what was posted to them."""


class Post(NamedTuple):
    recipient: str
    event: messages.Event


class PostToAll(NamedTuple):
    event: messages.Event


class TellMember(NamedTuple):
    """About its puts and takes, over its own socket."""

    member: Address
    message: FromMatcher


class OpenMailbox(NamedTuple):
    recipient: str


class CloseMailbox(NamedTuple):
    recipient: str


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


class ReservePort(NamedTuple):
    """`PortReserved`."""

    agent: AgentId
    ticket: str


class ReleasePort(NamedTuple):
    """`PortReleased`."""

    agent: AgentId
    ticket: str
    port: int


BlockInstruction = CreateBlock | LocateBlock | RemoveBlock
AgentCall = WatchProcess | KillProcess | ReservePort | ReleasePort
ActorInstruction = (
    AgentCall
    | AskHeartbeat
    | StartAgent
    | StopAgent
    | WatchDriver
    | WatchMember
    | CheckPort
    | KillMember
    | Probe
)
MailInstruction = Post | PostToAll | OpenMailbox | CloseMailbox
Instruction = (
    Respond
    | TellMember
    | Record
    | WakeAt
    | ReadNodes
    | Exit
    | BlockInstruction
    | ActorInstruction
    | MailInstruction
)
