"""Rebuilds a driver's leases from its report, with their blocks and their members."""

from collections import defaultdict
from dataclasses import replace

from raymesh import _messages as messages
from raymesh._control.core import blocks, leases, members, nodes
from raymesh._control.core.records import Block, DriverRecord, Lease, UnplacedMember
from raymesh._control.core.state import CoordinatorState
from raymesh.errors import ConfigError, RaymeshError


def adopt(state: CoordinatorState, driver: DriverRecord, report: messages.HeldLeases) -> None:
    theirs: defaultdict[str, list[UnplacedMember]] = defaultdict(list)
    for member in state.learning.unplaced.values():
        theirs[member.arrival.lease].append(member)
    leases.free_names(state, driver)
    for held in report.leases:
        state.suspect = held.request.lease
        try:
            lease = leases.request(state, driver, held.request)
        except ConfigError as error:  # The last life has ended it, and given its name away.
            state.post(driver.id, messages.Refusal(held.request.lease, error))
            continue
        lease.seniority = held.seniority
        if not refuse_if_blamed(state, lease):
            _restore(state, lease, held, theirs[lease.id])
    state.suspect = None
    state.leases = dict(sorted(state.leases.items(), key=lambda each: each[1].seniority))
    state.foreign = {}  # Its blocks have passed for somebody else's.
    state.rebalance_by(state.now)
    leases.drop_unclaimed(state, driver, "its group was closed")


def refuse_if_blamed(state: CoordinatorState, lease: Lease) -> bool:
    """Closes the lease if the last life has ended in an exception over it."""
    if (problem := state.learning.refusals.pop(lease.id, None)) is None:
        return False
    state.note("refusal", lease.id, None)
    leases.close(state, lease, problem, RaymeshError)
    return True


def _restore(
    state: CoordinatorState, lease: Lease, held: messages.HeldLease, own: list[UnplacedMember]
) -> None:
    offer = lease.offer = held.offer
    lease.requested_at = state.read_at
    if offer.tpu is not None:
        lease.scale = replace(lease.scale, tpu=offer.tpu)
    # Any other block is given back, since the driver has never heard of it, or has been told so.
    named = [slot.block for slot in (*offer.slots, *offer.standby)]
    for key in dict.fromkeys([*named, *(each.arrival.slot[0] for each in own)]):
        _claim(state, lease, key)
    for member in own:
        _place(state, member)
    if held.roster is not None:
        members.admit(state, lease, held.roster)
        lease.started_at = state.now
    touched, lease.touched = lease.touched, {}
    for block, slots in touched.items():
        blocks.review(state, block, slots)
    for slot in offer.slots:
        if slot.id in lease.spare:
            lease.offered[slot.id], block = lease.spare.pop(slot.id), state.blocks[slot.block]
            block.unadopted_since, lease.unadopted[block] = state.now, None
    lease.relisted = True


def _claim(state: CoordinatorState, lease: Lease, key: str) -> None:
    assert state.learning.found is not None
    if (found := state.learning.found.pop(key, None)) is not None:
        block = state.blocks[key] = Block(key, lease, found.request)
        lease.pending.setdefault(found.request, {})[block] = None
        blocks.on_placed(state, found.placed, confirmed=True)
        blocks.keep(block)


def _place(state: CoordinatorState, unplaced: UnplacedMember) -> None:
    arrival = unplaced.arrival
    block, node = state.blocks.get(arrival.slot[0]), state.nodes.get(arrival.slot[2])
    if node is None or node.health == "lost":
        return members.lose_unplaced(state, [unplaced], "its node is gone", planned=False)
    if block is None or arrival.slot not in block.slots:
        reason = "its placement group was removed"
        return members.lose_unplaced(state, [unplaced], reason, planned=False)
    del state.learning.unplaced[unplaced.address.id]
    members.place(state, arrival, block, node).had_rendezvous = unplaced.had_rendezvous
    nodes.expect_life(state, node)
