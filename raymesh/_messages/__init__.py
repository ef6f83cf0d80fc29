"""What the processes of a mesh say to each other, apart from the services' own messages.

What goes to or from the coordinator travels on the link. A `Question` gets an answer. What goes
between a driver and its members is passed to the methods in `api`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from raymesh._accelerators import Binding
from raymesh._group.roster import Roster
from raymesh._scaling.scale import Scale, TpuSlice
from raymesh._status import RouteStatus, Status
from raymesh.errors import RaymeshError
from raymesh.transport._messaging.negotiation import Negotiation, Route
from raymesh.transport._messaging.protocol import Question
from raymesh.transport._net.address import Address

NAMESPACE = "raymesh"
COORDINATOR_PREFIX = "coordinator:"
CONCURRENCY = 1_000_000
"""Pending calls must never use up an actor's slots and block control messages."""
RETRIES = 3
"""How often a call is repeated whose connection broke. Ray's own retries print at each close."""
RENEW_INTERVAL = 2.0
EXPLANATION_SECONDS = 0.5
"""Ray can tell of a death before the coordinator's reason for it arrives. This long is waited."""
PROCESS_ENDED = "its process ended"

DepartureStage = Literal["under way", "needs an heir", "stuck", "done"]
"""How far a member is with delivering its values before a planned end."""


@dataclass(frozen=True)
class Settings:
    mesh: str
    node_timeout: float
    agent_idle_timeout: float


# Between a driver and the coordinator


@dataclass(frozen=True)
class DriverArrival:
    driver: str
    description: str
    presence: Any
    """A reference that the driver owns and that never resolves, so it fails at its death."""
    is_first: bool


@dataclass(frozen=True)
class PresenceLost:
    """Asks a driver for a new `DriverArrival`: a broken connection fails its presence too."""


@dataclass(frozen=True)
class DriverListening(Question[None]):
    """Where members and guests that leave can hand the driver their pending puts."""

    address: Address
    service_port: int = 0


@dataclass(frozen=True)
class Detach(Question[bool]):
    """Answered once its groups are cleaned up, with whether it was the last driver."""


@dataclass(frozen=True)
class GetStatus(Question[Status]):
    pass


@dataclass(frozen=True)
class LeaseRequest(Question[int]):
    """Answered by the lease's seniority. An older lease has a lower number."""

    lease: str
    group: str
    scale: Scale


@dataclass(frozen=True)
class CancelLease(Question[None]):
    """Answered once Ray has been told to end the group's members and placement groups."""

    lease: str


@dataclass(frozen=True)
class Renewal:
    safe_points: dict[str, int]
    """For each lease, how many chances to resize its group has had."""
    commits: dict[str, tuple[int, float]] = field(default_factory=dict)
    """For the lease of a run, its last safe commit's number and age."""
    metrics: dict[str, dict[str, float | str]] = field(default_factory=dict)
    """For the lease of a run, that commit's metrics."""


@dataclass(frozen=True)
class Slot:
    """Room for one member."""

    placement_group: Any = field(compare=False)
    block: str
    bundle: int
    node_id: str
    node_resources: Mapping[str, float] = field(default_factory=dict, compare=False)

    @property
    def id(self) -> tuple[str, int, str]:
        return self.block, self.bundle, self.node_id


@dataclass(frozen=True)
class SlotOffer:
    """The slots that a group should have members in."""

    lease: str
    slots: tuple[Slot, ...]
    waiting_for: str | None
    standby: tuple[Slot, ...] = ()
    """Reserved for the next resize. Members start in them meanwhile, and aren't admitted yet."""
    draining: bool = False
    """Whether a member's slot was withdrawn because its node is about to go."""
    awaited: int = 0
    """The size for which the next generation waits, since there is room for replacements."""
    tpu: TpuSlice | None = None
    """The scale's, counted as its hosts count it."""


@dataclass(frozen=True)
class Refusal:
    """The coordinator has ended a lease that it can't serve."""

    lease: str
    error: RaymeshError


@dataclass(frozen=True)
class NewGeneration(Question[None]):
    lease: str
    roster: Roster


class HeldLease(NamedTuple):
    request: LeaseRequest
    seniority: int
    offer: SlotOffer
    roster: Roster | None


@dataclass(frozen=True)
class HeldLeases:
    """A driver's report to a coordinator that has come back."""

    leases: tuple[HeldLease, ...]


@dataclass(frozen=True)
class HandOver(Question[None]):
    """Answered once what these members have published is with others too, as far as it can be."""

    members: list[str]


class MemberActivity(NamedTuple):
    had_rendezvous: bool
    has_puts: bool


@dataclass(frozen=True)
class GetActivity(Question[MemberActivity]):
    """About a member that can't answer for itself, since its code holds the GIL."""

    member: str


# Between a driver and a member


@dataclass(frozen=True)
class Failure:
    """Stands in for the result of a call that raised."""

    error: RaymeshError
    pickled_cause: bytes | None = None


# Between a member and the coordinator


@dataclass(frozen=True)
class MemberFacts:
    mesh: str
    address: Address
    node_id: str
    pid: int
    binding: Binding
    service_port: int = 0


@dataclass(frozen=True)
class Loss(Question[None]):
    """From a driver about its own members, and from the coordinator to everybody."""

    reasons: dict[str, str]
    """By member id."""
    planned: bool = False


@dataclass(frozen=True)
class MemberArrival(Question[Loss]):
    """Answered by the losses so far, which the member would otherwise never hear of."""

    lease: str
    slot: tuple[str, int, str]
    facts: MemberFacts
    actor: Any
    """Its pickled handle."""


@dataclass(frozen=True)
class MemberReady:
    """Its `__init__` has returned."""


@dataclass(frozen=True)
class EnteredRendezvous:
    """From now on, it may wait for other ranks on sockets that raymesh can't close."""


@dataclass(frozen=True)
class FindPorts(Question[list[int]]):
    """From rank 0, once every rank is in a rendezvous: a free port on each member's node."""

    members: list[str]


# From any client to the coordinator


@dataclass(frozen=True)
class Returned:
    """Ends a client's report to a coordinator that has come back."""

    rank: int
    uses_queues: bool
    """Whether a report on the link's second lane is due too."""


@dataclass(frozen=True)
class Negotiate(Question[Route]):
    case: Negotiation


@dataclass(frozen=True)
class Traffic:
    routes: dict[str, RouteStatus]
    """By the sender's id."""


@dataclass(frozen=True)
class WaitedFor:
    """From rank 0: the rank that has lately held its group's meetings up for longest, if any."""

    generation: int
    rank: int | None
    milliseconds: int


# From the coordinator to a command


class ListedMember(NamedTuple):
    lease: str
    group: str
    rank: int | None
    """`None` while it is joining."""
    host: str
    pid: int
    actor: bytes
    """Its pickled handle."""


# Between the coordinator and an agent


@dataclass(frozen=True)
class Heartbeat:
    pid: int
    stopped: frozenset[int]
    """The watched processes that a signal has stopped."""


@dataclass(frozen=True)
class GetHeartbeat(Question[Heartbeat]):
    """Answered after `delay`, or once a watched process is stopped or goes on.

    One is nearly always pending, so an agent's death shows at once.
    """

    delay: float
    pids: list[int]


@dataclass(frozen=True)
class GetPort(Question[int]):
    """Answered by a port that is free just now, and that the agent has long not given out."""


@dataclass(frozen=True)
class Watch(Question[None]):
    pid: int


@dataclass(frozen=True)
class Kill(Question[None]):
    """For a stopped member, which can't act on Ray's request to exit."""

    pid: int
