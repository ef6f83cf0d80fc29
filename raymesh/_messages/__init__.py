"""What the actors say to each other. `api` has the methods that take and return it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from raymesh._accelerators import Binding
from raymesh._commits import orders
from raymesh._publishing.requests import Release, TakeOver
from raymesh._scaling.scale import Scale, TpuSlice
from raymesh._status import RouteStatus
from raymesh.errors import ConfigError, RaymeshError
from raymesh.transport._messaging.protocol import Holding
from raymesh.transport._net.address import Address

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
    commits: dict[str, tuple[int, float]] = field(default_factory=dict)
    """For the lease of a run, its last safe commit's number and age."""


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
class Roster:
    """One generation of a group, in rank order."""

    lease: str
    generation: int
    addresses: tuple[Address, ...]
    node_ids: tuple[str, ...]


# Between a driver and a member


@dataclass(frozen=True)
class Commit:
    """A rank's report of a commit. By reference, it is also what members restore from."""

    wait: bool = True
    state: Any = None
    """Rank 0's `StoredState`, or a reference to a large one, unless it has a piece."""
    metrics: Any = None
    """Rank 0's, packed."""
    part: orders.CommitPart | None = None
    """From a rank whose state may be sharded, or that was told to describe it."""
    problem: str | None = None
    directory_problem: str | None = None
    """It counts only if the state is sharded."""
    may_be_unsharded: bool = False
    """Whether the state that has the `problem` is rank 0's, and has no piece."""


@dataclass(frozen=True)
class Accepted:
    """The commit becomes safe in the background, and a `SafeCommit` follows."""

    commit: int
    take: bool
    """Whether this rank's snapshot is needed."""
    resize: bool


@dataclass(frozen=True)
class TakenPart:
    holding: Holding
    waited: float
    """The seconds for which the disk held the snapshot up."""


@dataclass(frozen=True)
class SafeCommit:
    generation: int
    commit: Any
    """A reference to a `Commit` with the state."""
    keep: orders.KeepOnly
    resize: bool


AttemptReport = Commit | Literal["asking", "returned", "resizing", "raised"]
"""A commit, a call of `resize_pending`, or how the function of a run has ended."""
AttemptReply = Accepted | SafeCommit | ConfigError | Literal["describe"] | bool
"""With `describe`, the ranks report the commit again, each with its `part`."""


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
    call: str = ""
    """The group call that it is made in. The arrivals of a failed one must not meet its retry's."""

    @property
    def gathering(self) -> tuple[int, str, str]:
        return self.generation, self.call, self.purpose


# Between the coordinator and an agent


@dataclass(frozen=True)
class Heartbeat:
    pid: int
    stopped: frozenset[int]
    """The watched processes that a signal has stopped."""


Event = PresenceLost | SlotOffer | Refusal | Loss | Release | TakeOver
