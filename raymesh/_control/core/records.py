"""The core's records. They point at each other, so that no event has to search for them.

Dictionaries with `None` values are sets that keep their order, which makes a history repeatable.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from raymesh import _messages as messages
from raymesh._control.core.events import AgentId, FoundBlock, Received
from raymesh._messages.guests import GuestArrival, InvitationTerms
from raymesh._scaling.demand import PlacementRequest
from raymesh._scaling.nodes import NodeResources
from raymesh._scaling.scale import Scale
from raymesh._status import RouteStatus
from raymesh.transport._net.address import Address

SlotId = tuple[str, int, str]
Health = Literal["idle", "alive", "silent", "lost"]


@dataclass(eq=False, slots=True)
class Timed:
    """A record that a pass looks at again once its time has come."""

    due: float = field(default=math.inf, kw_only=True)


@dataclass(eq=False, slots=True)
class NodeRecord(Timed):
    facts: NodeResources
    address: str
    health: Health = "idle"
    draining: bool = False
    deadline: float | None = None
    unused_since: float | None = None
    members: dict[str, "MemberRecord"] = field(default_factory=dict)
    blocks: dict["Block", dict[SlotId, None]] = field(default_factory=dict)
    """With their slots here."""
    reserved: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    most_reserved: dict[str, float] = field(default_factory=dict)
    """Since other people's share of the cluster last changed. Theirs can't be in that room."""
    agent: AgentId | None = None
    agent_pid: int | None = None
    """Once the agent has answered."""
    agent_requested_at: float = 0.0
    restart_at: float = 0.0
    heard_at: float | None = None
    """`None` until a node's first agent is up, which on a busy node takes long."""
    probing: bool = False
    port_waits: dict[int, tuple["PortSearch", int]] = field(default_factory=dict)
    """Maps each request for a port that the agent owes to its search and its rank."""


@dataclass(eq=False, slots=True)
class DriverRecord(Timed):
    id: str
    description: str
    address: Address | None = None
    service_port: int = 0
    attachment: int = 0
    """0 until it has attached to this life."""
    missing_since: float | None = None
    leases: dict[str, "Lease"] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Block(Timed):
    """A placement group. Ray gives it and takes it back only as a whole."""

    id: str
    lease: "Lease"
    request: PlacementRequest
    nodes: tuple[str, ...] = ()
    """By bundle. Empty while it is pending."""
    slots: dict[SlotId, messages.Slot] = field(default_factory=dict)
    usable: dict[SlotId, str] = field(default_factory=dict)
    """With the node."""
    unusable: dict[SlotId, None] = field(default_factory=dict)
    is_listed: bool = False
    """Whether its usable slots are among the lease's offered or spare ones."""
    members: dict[str, "MemberRecord"] = field(default_factory=dict)
    unadopted_since: float | None = None
    """`None` until it is offered."""


@dataclass(eq=False, slots=True)
class Lease(Timed):
    """One group's claim on the cluster."""

    id: str
    driver: DriverRecord
    group: str
    scale: Scale
    requested_at: float
    renewed_at: float
    offer: messages.SlotOffer
    adoption_seconds: float
    seniority: int
    expired: bool = False
    safe_points: int = 0
    commit: tuple[int, float] | None = None
    """The number and the time of its run's last safe commit."""
    metrics: dict[str, float | str] | None = None

    # Each block is pending, fresh or kept.
    pending: dict[PlacementRequest, dict[Block, None]] = field(default_factory=dict)
    fresh: dict[Block, None] = field(default_factory=dict)
    """Placed by Ray, which knows no priorities. `allocate` has yet to agree."""
    kept: dict[Block, None] = field(default_factory=dict)
    revoked: dict[Block, float] = field(default_factory=dict)
    """With the time of the notice."""
    broken: dict[Block, None] = field(default_factory=dict)
    """With slots that aren't usable."""
    touched: dict[Block, dict[SlotId, None]] = field(default_factory=dict)
    """The slots that the next rebalancing reviews."""
    unadopted: dict[Block, None] = field(default_factory=dict)
    """Offered, and perhaps without an admitted member."""

    held: int = 0
    """How many slots are usable."""
    slot_on: dict[str, SlotId] = field(default_factory=dict)
    """Under `strict_spread`, each node's one usable slot."""
    offered: dict[SlotId, messages.Slot] = field(default_factory=dict)
    spare: dict[SlotId, messages.Slot] = field(default_factory=dict)
    relisted: bool = False

    generation: int | None = None
    members: dict[str, "MemberRecord"] = field(default_factory=dict)
    lost_members: list["MemberRecord"] = field(default_factory=list)
    """Those of the current generation."""
    leaving: dict[str, None] = field(default_factory=dict)
    """The members that a drain has left without a slot."""
    port_searches: dict["PortSearch", None] = field(default_factory=dict)

    started_at: float | None = None
    considered_at: float = 0.0
    progress_at: float = 0.0
    queued_at: float = -math.inf
    """When Ray last answered a request that was ahead of all of this lease's."""
    waits_for_ray: bool = False
    """Whether it was owed slots at the last rebalancing, and only Ray stood in the way."""
    takes_from_others: bool = False
    size_before_loss: int = 0
    lost_at: float = -math.inf
    drained_at: float = -math.inf
    declined: bool = False
    """It left capacity unused, so it asks for no more until its next safe point."""
    paused_until: float = 0.0
    """It had to return a new block, and asking again at once would only get it the same."""
    held_back_until: float = 0.0
    times_held_back: int = 0
    as_one_from: float | None = None
    """When its `strict_spread` extras were, or will be, first shown as one request."""


@dataclass(eq=False, slots=True)
class MemberRecord:
    arrival: messages.MemberArrival
    address: Address
    block: Block
    node: NodeRecord
    admitted: bool = False
    ready: bool = False
    stopped_at: float | None = None
    lost: str | None = None
    had_rendezvous: bool = False
    routes: dict[str, RouteStatus] = field(default_factory=dict)
    waited_for: messages.WaitedFor | None = None

    @property
    def label(self) -> str:
        return f"{self.address.group}[{self.address.rank if self.admitted else 'joining'}]"


@dataclass(eq=False, slots=True)
class PortSearch:
    """The ports of one rendezvous."""

    ticket: int
    members: list[MemberRecord]
    ports: dict[int, int] = field(default_factory=dict)
    """By rank."""
    taken: set[tuple[str, int]] = field(default_factory=set)
    requests: list[tuple[NodeRecord, int]] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Invitation:
    """A group of guests, through all of its generations."""

    terms: InvitationTerms
    driver: DriverRecord
    generation: int = -1
    ranks: list["GuestRecord"] = field(default_factory=list)
    """The current generation, with those that are lost or have left."""
    live: int = 0
    """How many of those are still there."""
    waiting: dict[int, "GuestRecord"] = field(default_factory=dict)
    """By rank, those that have joined for the next generation."""


@dataclass(eq=False, slots=True)
class GuestRecord(Timed):
    arrival: GuestArrival
    address: Address
    invitation: Invitation
    ticket: int | None
    """Of its arrival, until that is answered."""
    heard_at: float
    lost: str | None = None
    has_left: bool = False
    routes: dict[str, RouteStatus] = field(default_factory=dict)
    waited_for: messages.WaitedFor | None = None

    @property
    def label(self) -> str:
        return f"{self.address.group}[{self.address.rank}]"


@dataclass(eq=False, slots=True)
class UnplacedMember:
    """One that an earlier life has known, and whose driver has yet to report its lease."""

    arrival: messages.MemberArrival
    address: Address
    driver: str
    had_rendezvous: bool


@dataclass(eq=False, slots=True)
class Learning(Timed):
    """What a coordinator that has come back has yet to hear. In a first life, that is nothing."""

    is_over: bool = True
    is_waiting: bool = False
    """Whether requests and scaling wait for the reports."""
    patient_until: float = math.inf
    absent: dict[str, None] = field(default_factory=dict)
    """The clients that haven't reported."""
    absent_lanes: dict[str, None] = field(default_factory=dict)
    reported_lanes: set[str] = field(default_factory=set)
    unplaced: dict[str, UnplacedMember] = field(default_factory=dict)
    group_names: dict[str, str] = field(default_factory=dict)
    """The driver of each group that has yet to be reported."""
    found: dict[str, FoundBlock] | None = None
    """The blocks that no lease has claimed, once Ray has listed them."""
    refusals: dict[str, str] = field(default_factory=dict)
    """By lease, the problem for which the last life has ended."""
    held: list[Received] = field(default_factory=list)
    has_news: bool = False
    """Whether those are worth another look."""
