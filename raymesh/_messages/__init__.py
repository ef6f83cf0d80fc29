"""What the actors say to each other. `api` has the methods that take and return it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from raymesh._accelerators import Binding
from raymesh._scaling.scale import Scale
from raymesh._status import RouteStatus
from raymesh.errors import RaymeshError
from raymesh.transport._facade import Address, Release

NAMESPACE = "raymesh"
COORDINATOR_PREFIX = "coordinator:"
CONCURRENCY = 1_000_000
"""Long polls and pending calls must never use up an actor's slots and block control messages."""
RETRIES = 3
"""How often a call is repeated whose connection broke. Ray's own retries print at each close."""
RENEW_INTERVAL = 2.0
EXPLANATION_SECONDS = 0.5
"""Ray can tell of a death before the coordinator's reason for it arrives. This long is waited."""
PROCESS_ENDED = "its process ended"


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


@dataclass(frozen=True)
class PresenceLost:
    """Asks a driver for a new `DriverArrival`: a broken connection fails its presence too."""


@dataclass(frozen=True)
class LeaseRequest:
    lease: str
    driver: str
    group: str
    scale: Scale


@dataclass(frozen=True)
class Renewal:
    driver: str
    safe_points: dict[str, int]
    """For each lease, how many chances to resize its group has had."""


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


@dataclass(frozen=True)
class Refusal:
    """The coordinator has ended a lease that it can't serve."""

    lease: str
    error: RaymeshError


@dataclass(frozen=True)
class Roster:
    """One generation of a group, in rank order."""

    lease: str
    generation: int
    addresses: tuple[Address, ...]
    node_ids: tuple[str, ...]


# Between a driver and a member


@dataclass(frozen=True)
class Commit:
    """State and metrics come from rank 0 only. The state is pickled, and the metrics packed."""

    state: bytes | None = None
    metrics: Any = None


@dataclass(frozen=True)
class CommitReply:
    resize: bool
    commit: Any
    """A reference to rank 0's `Commit`."""


AttemptReport = Commit | Literal["returned", "resizing", "raised"]
"""A commit, or how the function of a run has ended."""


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


@dataclass(frozen=True)
class MemberArrival:
    lease: str
    slot: tuple[str, int, str]
    facts: MemberFacts
    actor: Any


@dataclass(frozen=True)
class Loss:
    reasons: dict[str, str]
    """By member id."""
    planned: bool = False


@dataclass(frozen=True)
class Traffic:
    member: str
    routes: dict[str, RouteStatus]
    """By the sender's id."""


@dataclass(frozen=True)
class RendezvousArrival:
    member: str
    ticket: str
    purpose: str
    generation: int
    rank: int
    size: int
    value: Any
    wants_port: bool


# Between the coordinator and an agent


@dataclass(frozen=True)
class Heartbeat:
    pid: int
    stopped: frozenset[int]
    """The watched processes that a signal has stopped."""


Event = PresenceLost | SlotOffer | Refusal | Loss | Release
