"""One group's claim on the cluster, and the placement groups that back it."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from anyio import CancelScope
from ray.exceptions import RayError

from raymesh._control.cluster import ClusterView
from raymesh._control.state import CoordinatorState, MemberRecord
from raymesh._messages import LeaseRequest, Slot, SlotOffer
from raymesh._scaling.demand import PlacementRequest
from raymesh._scaling.scale import bundle_of, max_size
from raymesh._status import CommitStatus, GroupStatus, LeaseStatus, MemberStatus
from raymesh._tasks import TaskOwner

LEASE_SECONDS = 15.0
_PLACEHOLDER = {"memory": 1.0}  # Ray refuses an empty bundle.


@dataclass(eq=False)
class Block:
    """A placement group. Ray gives it and takes it back only as a whole."""

    request: PlacementRequest
    placement_group: Any
    watch: CancelScope = field(default_factory=CancelScope)
    slots: list[Slot] = field(default_factory=list)
    """Empty while it is pending."""
    usable: list[Slot] = field(default_factory=list)
    kept: bool = False
    """Whether `allocate` has agreed with Ray's giving it to this lease."""
    revoked_at: float | None = None
    offered_at: float | None = None
    located_at: float = 0.0


class Lease:
    def __init__(
        self,
        request: LeaseRequest,
        requester: str,
        state: CoordinatorState,
        cluster: ClusterView,
        tasks: TaskOwner,
    ) -> None:
        self.id, self.driver = request.lease, request.driver
        self.group, self.scale = request.group, request.scale
        self.requester = requester
        self.blocks: list[Block] = []
        self.offer = SlotOffer(self.id, (), None)
        self.members: dict[str, MemberRecord] = {}
        """The live ones, and the lost ones of the current generation."""
        self.generation: int | None = None
        self.requested_at = state.now()
        self.renewed_at = self.considered_at = self.progress_at = self.requested_at
        self.started_at: float | None = None
        self.size_before_loss = 0
        self.safe_points = 0
        self.declined = False
        """It left capacity unused, so it asks for no more until its next safe point."""
        self.adoption_seconds = max(self.scale.grace, 2.0)
        self.held_back_until = 0.0
        self.no_extras_until = 0.0
        """It had to return a new block, and asking again at once would only get it the same."""
        self.problem: str | None = None
        """Why it can't be served."""
        self._commit: tuple[int, float] | None = None
        """The number and the time of its run's last safe commit."""
        self._state, self._cluster, self._tasks = state, cluster, tasks

    @property
    def expired(self) -> bool:
        """Members die with their driver, so live ones show that it is only paused."""
        return self._state.now() - self.renewed_at > LEASE_SECONDS and not self.live_members()

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """What goes wrong for this lease ends it, and not the coordinator."""
        try:
            yield
        except Exception as error:
            self.problem = self.problem or f"{type(error).__name__}: {error}"
            self._state.stale.set()

    def live_members(self, block: Block | None = None) -> list[MemberRecord]:
        name = block and block.placement_group.id.hex()
        return [
            member
            for member in self.members.values()
            if member.lost is None and name in (None, member.arrival.slot[0])
        ]

    def placed(self) -> list[Block]:
        return [block for block in self.blocks if block.slots]

    def renew(self, safe_points: int, commit: tuple[int, float] | None) -> None:
        self._commit = commit and (commit[0], self._state.now() - commit[1])
        if self.expired or (self.declined and safe_points > self.safe_points):
            self.declined = False
            self._state.stale.set()
        self.renewed_at, self.safe_points = self._state.now(), safe_points

    def ask_for(self, requests: list[PlacementRequest]) -> None:
        """Make the pending placement groups these."""
        wanted = Counter(requests)
        for block in [block for block in self.blocks if not block.slots]:
            wanted[block.request] -= 1
            if wanted[block.request] < 0:
                self.release(block)
        for request in wanted.elements():
            strategy = self.scale.placement.upper() if self.scale.tpu is None else "PACK"
            selectors = [dict(request.selector)] * request.members if request.selector else []
            placement_group = ray.util.placement_group(
                [bundle_of(self.scale) or _PLACEHOLDER] * request.members,
                strategy,
                bundle_label_selector=selectors or None,
            )
            self.blocks.append(Block(request, placement_group))
            self._tasks.start(self._await_placement(self.blocks[-1]))

    def release(self, block: Block) -> None:
        self.blocks.remove(block)
        block.watch.cancel()
        ray.util.remove_placement_group(block.placement_group)

    def release_all(self) -> None:
        for block in list(self.blocks):
            self.release(block)

    def update_usable_slots(self) -> None:
        """Work out which slots can hold a member, and give back the blocks that have none."""
        occupied = {member.arrival.slot for member in self.live_members()}
        for block in self.placed():
            if len(block.usable) < len(block.slots) and self._state.now() - block.located_at > 1:
                self._locate(block)  # Ray moves the bundles of a dead node when it can.
            block.usable = [
                replace(slot, node_resources=self._cluster.records[slot.node_id].node.resources)
                for slot in block.slots
                if self._cluster.health(slot.node_id) in ("alive", "idle")
                or (self._cluster.health(slot.node_id) == "silent" and slot.id in occupied)
            ]
            broken = len(block.usable) < len(block.slots)
            # A block of several stays while it has members, since they would die with it.
            if (broken and not self.live_members(block)) or block.request.signal_only:
                self.release(block)
            elif broken and self.scale.tpu is not None:
                block.usable = []
        if self.scale.placement == "strict_spread":
            self._keep_apart(occupied)

    def _keep_apart(self, occupied: set[tuple[str, int, str]]) -> None:
        taken = {slot[2] for slot in occupied}
        for block in self.placed():
            usable = []
            for slot in block.usable:
                if slot.id in occupied or slot.node_id not in taken:
                    usable.append(slot)
                    taken.add(slot.node_id)
            block.usable = usable
            if not usable and not self.live_members(block):
                self.release(block)

    async def _await_placement(self, block: Block) -> None:
        with block.watch, self.isolated(), contextlib.suppress(RayError):
            await block.placement_group.ready()
            nodes = ray.util.placement_group_table(block.placement_group)["bundles_to_node_id"]
            if any(node_id not in self._cluster.records for node_id in nodes.values()):
                await self._cluster.read(force=True)  # An unknown node would pass for a dead one.
            self._locate(block)
            self.progress_at = self._state.now()
            self._state.stale.set()

    def _locate(self, block: Block) -> None:
        group = block.placement_group
        nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
        block.slots = [Slot(group, group.id.hex(), index, nodes[index]) for index in sorted(nodes)]
        block.located_at = self._state.now()

    def status(self) -> LeaseStatus:
        scale = self.scale
        return LeaseStatus(
            group=self.group,
            requester=self.requester,
            min=scale.min,
            max=max_size(scale),
            resources=bundle_of(scale),
            labels=dict(scale.labels or {}),
            priority=scale.priority,
            expires_in=max(self.renewed_at + LEASE_SECONDS - self._state.now(), 0),
            reserved=sum(len(block.usable) for block in self.blocks),
            waiting_for=self.offer.waiting_for,
        )

    def group_status(self) -> GroupStatus:
        members = sorted(self.members.values(), key=lambda m: (not m.admitted, m.address.rank))
        commit = self._commit and CommitStatus(self._commit[0], self._state.now() - self._commit[1])
        return GroupStatus(
            self.group, self.generation or 0, tuple(map(_member_status, members)), commit
        )


def _member_status(member: MemberRecord) -> MemberStatus:
    facts = member.arrival.facts
    rank, state = (member.address.rank, "alive") if member.admitted else (None, "joining")
    state = "lost" if member.lost else state
    return MemberStatus(rank, facts.node_id, facts.pid, facts.binding.ids, state)
