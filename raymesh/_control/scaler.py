"""One pass of the scaling loop: gather facts, call the pure decisions, carry them out."""

from collections.abc import Callable, Sequence

from raymesh._control.cluster import ClusterView
from raymesh._control.lease import Block, Lease
from raymesh._control.state import CoordinatorState, MemberRecord
from raymesh._messages import SlotOffer
from raymesh._scaling.allocate import Claim, Grant, allocate
from raymesh._scaling.demand import requests
from raymesh._scaling.nodes import NodeResources, shortage
from raymesh._scaling.policy import RunningGroup, decide
from raymesh._scaling.scale import bundle_of, max_size

_START_TIMEOUT = 3.0
"""How long a start waits for the next extra that should fit. Ray retries with a back-off."""
_OWED_TIMEOUT, _HOLD_BACK = 10.0, 30.0
"""A lease that Ray doesn't give what should fit steps back, so that it can't block the others."""
_NO_EXTRAS_SECONDS = 2.0


class Scaler:
    def __init__(
        self,
        state: CoordinatorState,
        cluster: ClusterView,
        take: Callable[[list[MemberRecord], str], None],
    ) -> None:
        self._state = state
        self._cluster = cluster
        self._take = take

    def step(self, leases: Sequence[Lease]) -> bool:
        """Returns whether capacity is on its way to somebody."""
        for lease in leases:
            if lease.blocks and lease.expired:
                self._state.record(lease.group, "expire", "its driver stopped renewing the lease")
                lease.release_all()
                self._publish(lease, SlotOffer(lease.id, (), "its driver"))
            with lease.isolated():
                lease.update_usable_slots()
                self._give_back_unused(lease)
        leases = [lease for lease in leases if not (lease.expired or lease.problem)]
        self._note_reserved(leases)
        if not leases:
            return False
        nodes = self._cluster.nodes()
        kept = [
            [block for block in lease.blocks if block.kept and block.usable] for lease in leases
        ]
        grants = allocate(nodes, list(map(self._claim, leases, kept)))
        revoking = any(grant.revoked for grant in grants)
        for lease, blocks, grant in zip(leases, kept, grants, strict=True):
            self._revoke(lease, blocks, grant)
            self._keep_granted(lease, grant, revoking)
        self._note_reserved(leases)
        contested = any(grant.owed for grant in grants)
        chips_reserved = {
            slot.node_id
            for lease in leases
            if lease.scale.tpu
            for block in lease.blocks
            for slot in block.slots
        }
        # Withdrawals come first, since Ray gives a freed slot to the newest pending request.
        for lease, grant in sorted(zip(leases, grants, strict=True), key=lambda pair: pair[1].owed):
            held = [slot.node_id for block in lease.blocks for slot in block.usable]
            size = lease.scale.min if lease.declined else max_size(lease.scale)
            now = self._state.now()
            if now < lease.no_extras_until or (contested and now > lease.held_back_until):
                size = len(held) + grant.owed
            unhealthy = self._cluster.unhealthy()
            with lease.isolated():
                lease.ask_for(requests(lease.scale, held, size, nodes, unhealthy, chips_reserved))
                self._offer(lease, grant, nodes)
        return contested

    def _note_reserved(self, leases: Sequence[Lease]) -> None:
        self._cluster.note_reserved(
            (slot.node_id, bundle_of(lease.scale))
            for lease in leases
            for block in lease.blocks
            for slot in block.slots
        )

    def _claim(self, lease: Lease, kept: list[Block]) -> Claim:
        held = [[slot.node_id for slot in block.usable] for block in kept]
        satisfied = lease.declined and sum(map(len, held)) >= lease.scale.min
        fresh = any(block.usable and not block.kept for block in lease.blocks)
        held_back = self._state.now() < lease.held_back_until and not fresh
        return Claim(lease.group, lease.scale, held, growing=not (satisfied or held_back))

    def _revoke(self, lease: Lease, blocks: list[Block], grant: Grant) -> None:
        now = self._state.now()
        surplus = sum(len(block.usable) for block in blocks) - max_size(lease.scale)
        for index, block in reversed(list(enumerate(blocks))):
            members = lease.live_members(block)
            if index not in grant.revoked:
                block.revoked_at = None
                if not members and len(block.usable) <= surplus:
                    surplus -= len(block.usable)
                    lease.release(block)
                continue
            taker = grant.revoked[index]
            if block.revoked_at is None:
                block.revoked_at = now
                self._state.record(lease.group, "shrink", f"{taker} takes {len(block.usable)}")
            if members and now - block.revoked_at >= lease.scale.grace:
                self._take(members, f"group {taker!r} took its resources after the grace period")
            elif members:
                continue
            lease.release(block)
            self._state.stale.set()

    def _keep_granted(self, lease: Lease, grant: Grant, revoking: bool) -> None:
        """Ray knows no priorities, so a new block stays only if `allocate` agrees."""
        now = self._state.now()
        fresh = [block for block in lease.blocks if block.usable and not block.kept]
        for block in fresh:
            if len(block.usable) <= grant.owed:
                grant.owed -= len(block.usable)
                block.kept = True
            else:
                lease.release(block)
                lease.no_extras_until = now + _NO_EXTRAS_SECONDS
        if not grant.owed or revoking:
            lease.progress_at = now
        elif now - lease.progress_at > _OWED_TIMEOUT:
            lease.held_back_until = now + _HOLD_BACK
        held = sum(len(block.usable) for block in lease.blocks)
        if 0 < held < lease.scale.min and not lease.live_members() and not grant.owed:
            lease.release_all()  # Part of a minimum is of no use, and may be what another lacks.

    def _give_back_unused(self, lease: Lease) -> None:
        if lease.started_at is None:
            return
        held = sum(len(block.usable) for block in lease.blocks)
        for block in lease.placed()[::-1]:
            members = lease.live_members(block)
            if block.offered_at is None or held - len(block.usable) < lease.scale.min:
                continue
            if any(member.admitted or member.ready_at is None for member in members):
                block.offered_at = self._state.now()
            elif self._state.now() - block.offered_at > lease.adoption_seconds:
                reason = f"it didn't adopt {len(block.usable)} in {lease.adoption_seconds:g} s"
                self._state.record(lease.group, "give back", reason)
                self._take(members, reason)
                lease.release(block)
                held -= len(block.usable)
                lease.declined = True
        if lease.declined and len(lease.offer.slots) > held:
            lease.adoption_seconds *= 2  # Its safe points may simply be far apart.

    def _offer(self, lease: Lease, grant: Grant, nodes: Sequence[NodeResources]) -> None:
        scale, now = lease.scale, self._state.now()
        blocks = [block for block in lease.blocks if block.kept and block.revoked_at is None]
        usable = [slot for block in blocks for slot in block.usable]
        before = {slot.id for slot in lease.offer.slots}
        occupied = {member.arrival.slot for member in lease.live_members() if member.admitted}
        staying = before | occupied
        slots = [slot for slot in usable if slot.id in staying]
        if len(slots) < len(before) and not (grant.revoked or lease.declined):
            lease.size_before_loss = max(lease.size_before_loss, len(before))
        running = None
        if lease.started_at is not None:
            after_loss = len(slots) < max(lease.size_before_loss, scale.min)
            running = RunningGroup(len(slots), lease.started_at, lease.considered_at, after_loss)
        decision = decide(scale, running, len(usable), now)
        if decision.considered:
            lease.considered_at, lease.size_before_loss = now, 0
        starting = running is None and (
            len(slots) >= scale.min or self._awaits_extras(lease, grant, len(usable))
        )
        candidates = slots + [slot for slot in usable if slot.id not in staying]
        if decision.action != "none" and not starting:
            self._state.record(lease.group, decision.action, decision.reason)
            slots = candidates[: decision.size]
        standby = candidates[len(slots) : max_size(scale)] if running else []
        for block in blocks:
            if block.offered_at is None and any(slot in slots for slot in block.usable):
                block.offered_at = now
        waiting_for = None
        if len(usable) < scale.min and not grant.owed:
            waiting_for = shortage(scale, nodes) or (
                f"it needs {scale.min} x {bundle_of(scale)}, and others hold what is missing"
            )
        self._publish(lease, SlotOffer(lease.id, tuple(slots), waiting_for, tuple(standby)))

    def _awaits_extras(self, lease: Lease, grant: Grant, usable: int) -> bool:
        """A group starts with all that fits, and so waits a moment for what should, or might."""
        if lease.offer.slots:
            return False
        if grant.owed:
            return self._state.now() - lease.progress_at < _START_TIMEOUT
        return (
            usable < max_size(lease.scale)
            and self._cluster.may_have_more_room(since=lease.requested_at)
            and self._state.now() - lease.requested_at < _START_TIMEOUT
        )

    def _publish(self, lease: Lease, offer: SlotOffer) -> None:
        if offer.waiting_for and offer.waiting_for != lease.offer.waiting_for:
            self._state.record(lease.group, "wait", offer.waiting_for)
        if offer != lease.offer:
            lease.offer = offer
            self._state.post(lease.driver, offer)
