"""Members: their arrival, their generations and their loss."""

from collections.abc import Iterable

from raymesh import _messages as messages
from raymesh._control.core import rendezvous
from raymesh._control.core.instructions import (
    CloseMailbox,
    KillMember,
    OpenMailbox,
    PostToAll,
    WatchMember,
    WatchProcess,
)
from raymesh._control.core.state import Block, CoordinatorState, MemberRecord
from raymesh.errors import RaymeshError
from raymesh.transport._messaging.peer import lost_error, returned_error


def join(state: CoordinatorState, arrival: messages.MemberArrival) -> None:
    if (lease := state.leases.get(arrival.lease)) is None:
        raise RaymeshError("the member's group was closed while it started")
    key, block = arrival.facts.address.id, state.blocks.get(arrival.slot[0])
    if key in state.members or key in state.losses:
        return
    node = state.nodes.get(arrival.slot[2])
    if block is None or node is None or node.health == "lost" or arrival.slot not in block.usable:
        state.losses.add(key, reason := "its resources were taken back")
        state.post(lease.driver.id, messages.Loss({key: reason}, planned=True))
        return state.emit(KillMember(arrival.actor))
    member = MemberRecord(arrival, arrival.facts.address, block, node)
    state.members[key] = lease.members[key] = block.members[key] = node.members[key] = member
    state.emit(OpenMailbox(key))
    state.emit(WatchMember(arrival))
    if node.agent and node.agent_pid:
        state.emit(WatchProcess(node.agent, arrival.facts.pid))


def live(state: CoordinatorState, key: str) -> MemberRecord:
    if key not in state.members:
        raise RaymeshError("this member was given up as lost, and has no say any more")
    return state.members[key]


def on_ready(state: CoordinatorState, key: str) -> None:
    if member := state.members.get(key):
        member.ready, lease = True, member.block.lease
        if lease.started_at is None:
            lease.started_at = state.now
            state.rebalance_by(state.now)
        if not member.admitted:
            _await_adoption(state, member.block)


def enter_generation(state: CoordinatorState, roster: messages.Roster) -> None:
    lease = state.leases.get(roster.lease)
    if lease is None or (lease.generation is not None and roster.generation <= lease.generation):
        return
    lease.generation, lease.lost_members, lease.loss = roster.generation, [], None
    addresses = {address.id: address for address in roster.addresses}
    for key, member in lease.members.items():
        if member.admitted and key not in addresses:
            _await_adoption(state, member.block)
        # A leaver's loss may come later, and must end nothing.
        member.address, member.admitted = addresses.get(key, member.address), key in addresses
    rendezvous.abort(state, lease, rendezvous.moved_on(lease), before=roster.generation)
    state.directory.on_generation(lease.group, roster.generation, roster.addresses)
    for key, address in addresses.items():
        if key not in lease.members:
            reason = state.losses.get(key, messages.PROCESS_ENDED)
            lease.loss = lease.loss or lost_error(address, reason)
            rendezvous.abort(state, lease, lease.loss)
            state.directory.on_lost(address, reason, shrinking=False)


def on_returned(state: CoordinatorState, key: str, generation: int) -> None:
    if member := state.members.get(key):
        lease = member.block.lease
        if lease.returned is None or lease.returned[0] < generation:
            lease.returned = generation, member.address
        error = returned_error(member.address, "reach this rendezvous")
        rendezvous.abort(state, lease, error, before=generation + 1)
        state.directory.on_returned(member.address, generation)


def lose(
    state: CoordinatorState, members: Iterable[MemberRecord], cause: str, *, planned: bool = False
) -> None:
    if not (members := list(members)):
        return
    reasons = {}
    for member in members:
        key, block, lease = member.address.id, member.block, member.block.lease
        is_overdue = key in lease.leaving and not planned
        reason = cause + " before its group had left the draining node at a safe point" * is_overdue
        member.lost = reasons[key] = reason
        state.losses.add(key, reason)
        del state.members[key], lease.members[key], block.members[key], member.node.members[key]
        lease.leaving.pop(key, None)
        state.emit(CloseMailbox(key))
        state.touch(block, {member.arrival.slot: None})
        _await_adoption(state, block)
        if member.admitted:
            lease.lost_members.append(member)
            lease.loss = lease.loss or lost_error(member.address, reason)
            rendezvous.abort(state, lease, lease.loss)
        if not planned:
            state.check_by(block, state.now + 1)  # Somebody may have removed it.
            state.record(lease.group, "lose", f"{member.label}: {reason}")
    state.emit(PostToAll(messages.Loss(reasons, planned)))
    for member in members:
        state.emit(KillMember(member.arrival.actor))
        state.queues.on_lost(member.address.id)
        shrinking = planned and member.arrival.lease not in state.ended_leases
        state.directory.on_lost(member.address, reasons[member.address.id], shrinking=shrinking)


def _await_adoption(state: CoordinatorState, block: Block) -> None:
    if block.unadopted_since is not None:
        block.unadopted_since, block.lease.unadopted[block] = state.now, None
        state.rebalance_by(state.now + block.lease.adoption_seconds)
