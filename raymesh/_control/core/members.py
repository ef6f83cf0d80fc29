"""Members: their arrival, their generations and their loss."""

from collections.abc import Iterable

from raymesh import _messages as messages
from raymesh._control.core import ports
from raymesh._control.core.instructions import (
    CloseLink,
    KillMember,
    OpenLink,
    PostToAll,
    WatchMember,
    WatchProcess,
)
from raymesh._control.core.records import Block, Lease, MemberRecord, NodeRecord, UnplacedMember
from raymesh._control.core.state import CoordinatorState
from raymesh._group.roster import Roster
from raymesh.errors import RaymeshError
from raymesh.transport._messaging.peer import lost_error
from raymesh.transport._net.address import Address


def join(state: CoordinatorState, arrival: messages.MemberArrival) -> None:
    if (lease := state.leases.get(arrival.lease)) is None:
        raise RaymeshError("the member's group was closed while it started")
    key, block = arrival.facts.address.id, state.blocks.get(arrival.slot[0])
    node = state.nodes.get(arrival.slot[2])
    if (
        key in state.losses
        or (node is None or node.health == "lost")
        or (block is None or arrival.slot not in block.usable)
    ):
        state.note_loss(key, reason := "its resources were taken back", planned=True)
        state.post(lease.driver.id, messages.Loss({key: reason}, planned=True))
        return state.emit(KillMember(arrival.actor))
    state.emit(OpenLink(key))
    note(state, place(state, arrival, block, node))


def place(
    state: CoordinatorState, arrival: messages.MemberArrival, block: Block, node: NodeRecord
) -> MemberRecord:
    key = arrival.facts.address.id
    member = MemberRecord(arrival, arrival.facts.address, block, node)
    state.members[key] = block.lease.members[key] = member
    block.members[key] = node.members[key] = member
    state.emit(WatchMember(arrival))
    if node.agent and node.agent_pid:
        state.emit(WatchProcess(node.agent, arrival.facts.pid))
    return member


def note(state: CoordinatorState, member: MemberRecord) -> None:
    """So that the next life expects its report, even if it never answers again."""
    noted = member.arrival, member.block.lease.driver.id, member.had_rendezvous
    state.note("member", member.address.id, noted)


def on_ready(state: CoordinatorState, member: MemberRecord) -> None:
    member.ready = True
    lease = member.block.lease
    if lease.started_at is None:
        lease.started_at = state.now
        state.rebalance_by(state.now)
    if not member.admitted:
        _await_adoption(state, member.block)


def enter_generation(state: CoordinatorState, news: messages.NewGeneration) -> None:
    if (lease := state.leases.get(news.lease)) is None:
        return
    admit(state, lease, news.roster)
    state.directory.on_generation(lease.group, news.roster.addresses)


def admit(state: CoordinatorState, lease: Lease, roster: Roster) -> None:
    lease.generation = roster.generation
    lease.lost_members = []
    addresses = {address.id: address for address in roster.addresses}
    for key, member in lease.members.items():
        if member.admitted and key not in addresses:
            _await_adoption(state, member.block)
        member.address = addresses.get(key, member.address)
        member.admitted = key in addresses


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
        state.note_loss(key, reason, planned=planned)
        del state.members[key], lease.members[key], block.members[key], member.node.members[key]
        lease.leaving.pop(key, None)
        state.emit(CloseLink(key, reason))
        state.touch(block, {member.arrival.slot: None})
        _await_adoption(state, block)
        if member.admitted:
            lease.lost_members.append(member)
        ports.abort(state, lease, key, lost_error(member.address, reason))
        if not planned:
            state.check_by(block, state.now + 1)  # Somebody may have removed it.
            state.record(lease.group, "lose", f"{member.label}: {reason}")
    state.emit(PostToAll(messages.Loss(reasons, planned)))
    for member in members:
        shrinking = planned and member.arrival.lease in state.leases
        _end(state, member.arrival, member.address, reasons[member.address.id], shrinking)


def lose_unplaced(
    state: CoordinatorState, members: list[UnplacedMember], reason: str, *, planned: bool
) -> None:
    for member in members:
        key = member.address.id
        del state.learning.unplaced[key]
        state.note_loss(key, reason, planned=planned)
        state.emit(CloseLink(key, reason))
        state.emit(WatchMember(member.arrival))
        if not planned:
            state.record(member.address.group, "lose", f"a member: {reason}")
    if members:
        state.emit(PostToAll(messages.Loss({each.address.id: reason for each in members}, planned)))
    for member in members:
        _end(state, member.arrival, member.address, reason, False)


def on_ended(state: CoordinatorState, key: str, reason: str) -> None:
    if key in state.members:
        lose(state, [state.members[key]], reason)
    state.note("ending", key, None)


def _end(
    state: CoordinatorState,
    arrival: messages.MemberArrival,
    address: Address,
    reason: str,
    shrinking: bool,
) -> None:
    state.note("member", address.id, None)
    state.note("ending", address.id, arrival)  # This life may end before Ray has been told.
    state.emit(KillMember(arrival.actor))
    state.queues.on_lost(address.id)
    state.directory.on_lost(address, reason, shrinking=shrinking)


def _await_adoption(state: CoordinatorState, block: Block) -> None:
    if block.unadopted_since is not None:
        block.unadopted_since, block.lease.unadopted[block] = state.now, None
        state.rebalance_by(state.now + block.lease.adoption_seconds)
