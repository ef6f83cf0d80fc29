"""What `mesh.status()` reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NodeStatus:
    node_id: str
    address: str
    resources: dict[str, float]
    labels: dict[str, str]
    state: str
    """`alive`, `idle` (its agent has left), `silent` (its agent doesn't answer) or `lost`."""
    agent_pid: int | None


@dataclass(frozen=True)
class MemberStatus:
    rank: int | None
    """`None` while the member is joining."""
    node_id: str
    pid: int
    devices: tuple[str, ...]
    state: str
    """`joining`, `alive` or `lost`."""


@dataclass(frozen=True)
class GroupStatus:
    name: str
    generation: int
    members: tuple[MemberStatus, ...]


@dataclass(frozen=True)
class LeaseStatus:
    group: str
    requester: str
    min: int
    max: int
    resources: dict[str, float]
    labels: dict[str, str]
    priority: int
    expires_in: float
    reserved: int
    waiting_for: str | None


@dataclass(frozen=True)
class RouteStatus:
    source: str
    """The sending member, as `group[rank]`."""
    target: str
    transport: str
    rejected: dict[str, str]
    bytes_moved: int


@dataclass(frozen=True)
class DecisionStatus:
    time: float
    """Seconds since the epoch."""
    subject: str
    """The group or node that was decided on."""
    action: str
    reason: str


@dataclass(frozen=True)
class Status:
    """A snapshot of a mesh."""

    name: str
    coordinator_pid: int
    nodes: tuple[NodeStatus, ...]
    groups: tuple[GroupStatus, ...]
    leases: tuple[LeaseStatus, ...]
    routes: tuple[RouteStatus, ...]
    decisions: tuple[DecisionStatus, ...]

    @property
    def members(self) -> tuple[MemberStatus, ...]:
        """The members of every group."""
        return tuple(member for group in self.groups for member in group.members)
