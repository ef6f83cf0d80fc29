"""Which of a lease's slots its group should have members in, and when."""

from itertools import islice

from raymesh._control.core import blocks, members
from raymesh._control.core.capacity import Capacity
from raymesh._control.core.records import Block, Lease
from raymesh._control.core.state import CoordinatorState
from raymesh._messages import SlotOffer
from raymesh._scaling.allocate import Grant
from raymesh._scaling.policy import RunningGroup, decide
from raymesh._scaling.scale import max_size

_PLACING_SECONDS = 3.0
"""How long a group waits for the next slot that should fit. Ray retries with a back-off."""


def update(state: CoordinatorState, lease: Lease, grant: Grant, capacity: Capacity) -> None:
    scale, offered, spare = lease.scale, lease.offered, lease.spare
    if state.now >= lease.lost_at + scale.resize_interval and not lease.leaving:
        lease.size_before_loss = 0
    if len(offered) < len(lease.offer.slots) and not (grant.revoked or lease.declined):
        lease.size_before_loss = max(lease.size_before_loss, len(lease.offer.slots))
        lease.lost_at = state.now
    usable = len(offered) + len(spare)
    if min(usable, max_size(scale)) > len(offered):
        _consider_growing(state, lease, grant, usable)
    is_short = usable < scale.min and not grant.owed
    waiting_for = capacity.shortage(scale) if is_short else None
    if waiting_for and waiting_for != lease.offer.waiting_for:
        state.record(lease.group, "wait", waiting_for)
    slots = tuple(offered.values()) if lease.relisted else lease.offer.slots
    standing_by = 0 if lease.started_at is None else min(len(spare), max_size(scale) - len(offered))
    standby = tuple(islice(spare.values(), standing_by))
    awaited = _size_after_drain(state, lease, grant)
    offer = SlotOffer(
        lease.id, slots, waiting_for, standby, bool(lease.leaving), awaited, scale.tpu
    )
    lease.relisted = False
    if offer != lease.offer:
        lease.offer = offer
        state.post(lease.driver.id, offer)


def restore(block: Block) -> None:
    """Of a block that needn't be given up after all, members that are still there stay."""
    lease = block.lease
    blocks.set_listed(block, True)
    fits = len(lease.offered) + len(block.usable) <= max_size(lease.scale)
    if fits and any(member.admitted for member in block.members.values()):
        lease.offered |= {key: lease.spare.pop(key) for key in block.usable}


def give_back_unadopted(state: CoordinatorState, lease: Lease) -> None:
    if lease.started_at is None or lease.leaving:
        return
    seconds = lease.adoption_seconds
    for block in list(reversed(lease.unadopted)):
        if any(member.admitted or not member.ready for member in block.members.values()):
            del lease.unadopted[block]  # Until one of them is ready, leaves or is lost.
        elif state.now < (deadline := (block.unadopted_since or 0) + seconds):
            state.rebalance_by(deadline)
        elif len(lease.offered) - len(block.usable) >= lease.scale.min and _is_offered(block):
            reason = f"it didn't adopt {len(block.usable)} in {seconds:g} s"
            state.record(lease.group, "give back", reason)
            members.lose(state, block.members.values(), reason, planned=True)
            blocks.release(state, block)
            # Its safe points may simply be far apart.
            lease.declined, lease.adoption_seconds = True, 2 * seconds


def _is_offered(block: Block) -> bool:
    return any(key in block.lease.offered for key in block.usable)


def _consider_growing(state: CoordinatorState, lease: Lease, grant: Grant, usable: int) -> None:
    scale, size, running = lease.scale, len(lease.offered), None
    if lease.started_at is not None:
        after_loss = size < max(lease.size_before_loss, scale.min)
        running = RunningGroup(size, lease.started_at, lease.considered_at, after_loss)
    elif size >= scale.min or _awaits_extras(state, lease, grant, usable):
        return
    decision = decide(scale, running, usable, state.now)
    if decision.action == "none":
        if running and not decision.considered:
            since = max(running.started_at, running.considered_at)
            state.rebalance_by(since + scale.resize_interval)
        return
    if decision.considered:
        lease.considered_at = state.now
    state.record(lease.group, decision.action, decision.reason)
    for key in list(islice(lease.spare, decision.size - size)):
        lease.offered[key], block = lease.spare.pop(key), state.blocks[key[0]]
        block.unadopted_since, lease.unadopted[block] = state.now, None
    lease.relisted = True
    state.rebalance_by(state.now + lease.adoption_seconds)


def _awaits_extras(state: CoordinatorState, lease: Lease, grant: Grant, usable: int) -> bool:
    """A group starts with all that fits, and so waits a moment for what should, or might."""
    if lease.offer.slots:
        return False
    # Other people's share was last measured before the request, and may be free by now.
    may_have_room = usable < max_size(lease.scale) and state.foreign_read_at < lease.requested_at
    since = lease.progress_at if grant.owed else lease.requested_at
    return bool(grant.owed or may_have_room) and _is_before(state, since + _PLACING_SECONDS)


def _size_after_drain(state: CoordinatorState, lease: Lease, grant: Grant) -> int:
    if not (lease.leaving and _is_before(state, lease.drained_at + lease.scale.grace)):
        return 0
    has_room = grant.owed and not lease.takes_from_others
    is_coming = has_room and _is_before(state, lease.progress_at + _PLACING_SECONDS)
    return min(lease.size_before_loss, len(lease.offered) + (grant.owed if is_coming else 0))


def _is_before(state: CoordinatorState, deadline: float) -> bool:
    if state.now < deadline:
        state.rebalance_by(deadline)
    return state.now < deadline
