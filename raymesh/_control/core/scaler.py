"""Rebalancing: divides the cluster among the leases, and carries that out.

It is the one step whose cost grows with the cluster, so it runs only after a change or at a
deadline, takes many changes at once, and rests in proportion.
"""

import math

from raymesh._control.core import blocks, leases, members, offers
from raymesh._control.core.blocks import APART_SECONDS, AS_ONE_SECONDS
from raymesh._control.core.capacity import Capacity
from raymesh._control.core.records import Block, Lease
from raymesh._control.core.state import CoordinatorState
from raymesh._scaling.allocate import Claim, Grant, allocate, misplaced
from raymesh._scaling.demand import Shortfall, pending_limit, requests, slice_requests
from raymesh._scaling.nodes import counted_as_on_hosts
from raymesh._scaling.scale import max_size
from raymesh.errors import ConfigError

_OWED_TIMEOUT = 10.0
"""A lease that Ray doesn't give what should fit steps back, so that it can't block the others."""
_HOLD_BACK_SECONDS = (30.0, 60.0, 120.0, 240.0)
_PAUSE_SECONDS = 2.0
_REST_SECONDS = 0.005
_REST_PER_LEASE, _REST_PER_ITEM = 1e-3, 25e-6
"""For each lease, and for each node and slot. That is about twenty times what they cost."""


def rebalance(state: CoordinatorState) -> None:
    capacity = Capacity(state)
    for lease in state.suspecting(state.leases.values()):
        while lease.touched:
            blocks.review(state, *lease.touched.popitem())
    state.rebalance_at = math.inf
    for lease in state.suspecting(state.leases.values()):
        offers.give_back_unadopted(state, lease)
        _release_surplus(state, lease)
    without_slices = [each for each in state.leases.values() if each.scale.tpu and not each.held]
    for lease in state.suspecting(without_slices):
        try:
            lease.scale = counted_as_on_hosts(lease.scale, [n.facts for n in state.nodes.values()])
        except ConfigError as error:
            leases.refuse(state, lease, f"its hosts count two TPUs to a chip, and so {error}")
    # A group starts with all that fits, so it waits for a reading of the nodes.
    active = [e for e in state.leases.values() if e.requested_at <= state.read_at and not e.expired]
    grants = _divide(state, active, capacity)
    contested = any(grant.owed for grant in grants)
    limit = pending_limit(sum(lease.held < max_size(lease.scale) for lease in active))
    # Withdrawals come first, since Ray gives a freed slot to the newest pending request.
    for lease, grant in sorted(zip(active, grants, strict=True), key=lambda pair: pair[1].owed > 0):
        state.suspect = lease.id
        _ask(state, lease, grant, capacity, contested, limit)
        offers.update(state, lease, grant, capacity)
    state.suspect = None
    items = len(state.nodes) + sum(lease.held for lease in active)
    rest = _REST_SECONDS + _REST_PER_LEASE * len(active) + _REST_PER_ITEM * items
    state.rested_at = state.now + rest


def _divide(state: CoordinatorState, active: list[Lease], capacity: Capacity) -> list[Grant]:
    if all(
        each.held >= max_size(each.scale) and not (each.fresh or each.revoked) for each in active
    ):
        for lease in active:
            lease.waits_for_ray, lease.takes_from_others, lease.times_held_back = False, False, 0
        return [Grant(lease.held) for lease in active]
    claims = [_claim(state, lease) for lease in state.suspecting(active)]
    try:
        grants = allocate(capacity.nodes, claims)
    except Exception:
        for count, _ in enumerate(state.suspecting(active), 1):  # Which is the first that fails?
            allocate(capacity.nodes, claims[:count])
        raise
    agreed = list(map(_agreed, active, grants))
    refused = set()
    if any(agreed) and sum(grant.owed > 0 for grant in grants) > 1:
        placed = [[block.usable.values() for block in each] for each in agreed]
        refused = misplaced(capacity.nodes, claims, [grant.size for grant in grants], placed)
    takers = {taker for grant in grants for taker in grant.revoked.values()}
    for index, (lease, grant) in enumerate(zip(state.suspecting(active), grants, strict=True)):
        # Other people's actors are guessed to be where we aren't, so what was taken may not help.
        if state.foreign and lease.takes_from_others and not grant.owed:
            _hold_back(state, lease)
        if grant.revoked or lease.revoked:
            _revoke(state, lease, grant)
        for block in () if index in refused else agreed[index]:
            grant.owed -= len(block.usable)
            blocks.keep(block)
        for block in list(lease.fresh):
            blocks.release(state, block)
            lease.paused_until = state.now + _PAUSE_SECONDS
        lease.takes_from_others = lease.group in takers
        _watch_progress(state, lease, grant, revoking=bool(takers))
        if 0 < lease.held < lease.scale.min and not (lease.members or grant.owed):
            # Part of a minimum is of no use, and may be what another lacks.
            blocks.release_all(state, lease)
    return grants


def _claim(state: CoordinatorState, lease: Lease) -> Claim:
    kept = lease.held - sum(len(block.usable) for block in lease.fresh)
    satisfied = lease.declined and kept >= lease.scale.min
    held_back = state.now < lease.held_back_until and not lease.fresh
    held = [block.usable.values() for block in lease.kept]
    return Claim(lease.group, lease.scale, held, growing=not (satisfied or held_back))


def _agreed(lease: Lease, grant: Grant) -> list[Block]:
    agreed, left = [], grant.owed
    for block in lease.fresh:
        if len(block.usable) <= left:
            agreed.append(block)
            left -= len(block.usable)
    return agreed


def _revoke(state: CoordinatorState, lease: Lease, grant: Grant) -> None:
    kept = list(lease.kept)
    takers = {kept[index]: taker for index, taker in grant.revoked.items()}
    for block in [block for block in lease.revoked if block not in takers]:
        del lease.revoked[block]
        offers.restore(block)
    for block, taker in takers.items():
        if block not in lease.revoked:
            lease.revoked[block] = state.now
            state.record(lease.group, "shrink", f"{taker} takes {len(block.usable)}")
            blocks.set_listed(block, False)
        if block.members and state.now < (deadline := lease.revoked[block] + lease.scale.grace):
            state.rebalance_by(deadline)
        else:
            reason = f"group {taker!r} took its resources after the grace period"
            members.lose(state, block.members.values(), reason, planned=True)
            blocks.release(state, block)


def _release_surplus(state: CoordinatorState, lease: Lease) -> None:
    """There is one when Ray has moved a dead node's bundle that was replaced meanwhile."""
    surplus = lease.held - sum(len(block.usable) for block in lease.fresh) - max_size(lease.scale)
    for block in list(reversed(lease.kept)) if surplus > 0 else ():
        if not block.members and len(block.usable) <= surplus:
            surplus -= len(block.usable)
            blocks.release(state, block)


def _watch_progress(state: CoordinatorState, lease: Lease, grant: Grant, revoking: bool) -> None:
    now = state.now
    waited, excused = lease.waits_for_ray, revoking or now < lease.paused_until
    lease.waits_for_ray = grant.owed > 0 and not excused and now >= lease.held_back_until
    if not (waited and lease.waits_for_ray):
        lease.progress_at = now
    if now < lease.held_back_until:
        state.rebalance_by(lease.held_back_until)
    elif not grant.owed:
        lease.times_held_back = 0
    elif now < (deadline := _waiting_since(state, lease) + _OWED_TIMEOUT):
        state.rebalance_by(deadline)
    else:
        _hold_back(state, lease)


def _waiting_since(state: CoordinatorState, lease: Lease) -> float:
    """Time in Ray's queue doesn't count: withdrawing and asking again would only lengthen it."""
    number, answered_at = state.last_answer
    if blocks.is_queued_behind(lease, number):
        lease.queued_at = answered_at
    return max(lease.progress_at, lease.queued_at)


def _hold_back(state: CoordinatorState, lease: Lease) -> None:
    lease.held_back_until = state.now + _HOLD_BACK_SECONDS[lease.times_held_back]
    lease.times_held_back = min(lease.times_held_back + 1, len(_HOLD_BACK_SECONDS) - 1)
    state.rebalance_by(state.now)


def _ask(
    state: CoordinatorState,
    lease: Lease,
    grant: Grant,
    capacity: Capacity,
    contested: bool,
    limit: int,
) -> None:
    scale, now = lease.scale, state.now
    missing = (scale.min if lease.declined else max_size(scale)) - lease.held
    if now < lease.paused_until:
        missing = 0
        state.rebalance_by(lease.paused_until)
    elif contested and now >= lease.held_back_until:
        missing = grant.owed
    as_one = _shows_extras_as_one(state, lease, 0 if grant.owed else missing)
    shortfall = Shortfall(lease.held, missing, grant.owed, lease.slot_on, as_one, limit)
    if missing <= 0:
        wanted = {}
    elif scale.tpu is None:
        wanted = requests(scale, shortfall, state.unhealthy)
    else:
        wanted = slice_requests(scale, scale.tpu, shortfall, capacity.nodes, capacity.without_chips)
    blocks.ask_for(state, lease, wanted)


def _shows_extras_as_one(state: CoordinatorState, lease: Lease, missing: int) -> bool:
    if lease.scale.placement != "strict_spread" or missing < 2 or lease.held < lease.scale.min:
        lease.as_one_from = None
        return False
    if lease.as_one_from is None:
        lease.as_one_from = state.now
    elif state.now >= lease.as_one_from + AS_ONE_SECONDS:
        lease.as_one_from = state.now + APART_SECONDS
    as_one = state.now >= lease.as_one_from
    state.rebalance_by(lease.as_one_from + (AS_ONE_SECONDS if as_one else 0))
    return as_one
