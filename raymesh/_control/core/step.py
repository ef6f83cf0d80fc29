"""The core's one entry: an event goes in, and instructions come out."""

import heapq
import math
from typing import assert_never

from raymesh._control.core import (
    blocks,
    dispatch,
    events,
    guests,
    learning,
    leases,
    members,
    nodes,
    ports,
    scaler,
)
from raymesh._control.core.instructions import Instruction, Note, Respond, WakeAt
from raymesh._control.core.records import Block, DriverRecord, GuestRecord, Lease, NodeRecord
from raymesh._control.core.state import CoordinatorState
from raymesh.errors import RaymeshError

_DIRECTORY_INTERVAL = 0.25


def step(state: CoordinatorState, event: events.CoreEvent, now: float) -> list[Instruction]:
    """Changes `state` and nothing else. The same events and times give the same instructions."""
    state.now = now
    state.suspect = state.suspect_ticket = None
    _handle(state, event)
    if not state.learning.is_over:
        learning.advance(state)
    state.directory.notes.write()
    if state.directory.needs_tick and state.directory_at == math.inf:
        state.directory_at = now + _DIRECTORY_INTERVAL
    wake_at = min(
        max(state.rebalance_at, state.rested_at),
        state.directory_at,
        state.timers[0][0] if state.timers else math.inf,
    )
    if wake_at < state.wake_at:
        state.wake_at = wake_at
        state.emit(WakeAt(wake_at))
    instructions, state.instructions = state.instructions, []
    if state.notes:
        instructions.insert(0, Note(state.notes))
        state.notes = {}
    return instructions


def last_words(state: CoordinatorState, error: Exception) -> list[Instruction]:
    """After an exception in `step`, which may have left the state in any shape.

    The coordinator carries these out and ends, and its next life learns the state anew. They fail
    the lease and the request that the exception was about. Without any, nobody is to blame.
    """
    problem = f"the coordinator failed over it, with {error!r:.300}"
    words: list[Instruction] = []
    if state.suspect is not None:
        words.append(Note({("refusal", state.suspect): problem}))
    if state.suspect_ticket is not None:
        words.append(
            Respond(state.suspect_ticket, RaymeshError(f"a request has failed: {problem}"))
        )
    return words


def _handle(state: CoordinatorState, event: events.CoreEvent) -> None:
    match event:
        case events.HeartbeatHeard():
            nodes.on_heartbeat(state, event)
        case events.Received() if state.learning.is_over:
            dispatch.on_received(state, event)
        case events.Received():
            learning.on_received(state, event)
        case events.NotesRead(notes):
            learning.begin(state, notes)
        case events.BlocksFound():
            learning.on_found(state, event)
        case events.Pass():
            _run_pass(state)
        case events.NodesRead():
            state.learning.has_news |= state.read_at == -math.inf
            nodes.on_read(state, event)
            if state.shared and state.now >= leases.FIRST_DRIVER_SECONDS:
                leases.close_if_unused(state)
        case events.BlockPlaced():
            _suspect_owner(state, state.blocks.get(event.block))
            blocks.on_placed(state, event)
        case events.BlockRemoved(block):
            _suspect_owner(state, state.blocks.get(block))
            blocks.on_removed(state, block)
        case events.BlockRefused(block, problem):
            if block in state.blocks:
                leases.refuse(state, state.blocks[block].lease, problem)
        case events.MemberEnded(member, reason):
            _suspect_owner(state, state.members[member].block if member in state.members else None)
            members.on_ended(state, member, reason)
        case events.LinkBroken(sender, reason):
            dispatch.on_link_broken(state, sender, reason)
        case events.Attach(ticket, arrival):
            state.answer(ticket, leases.attach(state, arrival))
        case events.DriverMissing():
            leases.on_driver_missing(state, event)
        case events.AgentFailed(agent):
            nodes.on_agent_failed(state, agent)
        case events.AgentDied(agent, cause):
            nodes.on_agent_died(state, agent, cause)
        case events.ProbeAnswered(node):
            nodes.on_probe_answered(state, node)
        case events.PortFound():
            ports.on_found(state, event)
        case _:
            assert_never(event)


def _suspect_owner(state: CoordinatorState, block: Block | None) -> None:
    state.suspect = block.lease.id if block else None


def _run_pass(state: CoordinatorState) -> None:
    now, timers = state.now, state.timers
    state.wake_at = math.inf
    while timers and timers[0][0] <= now:
        due, _, record = heapq.heappop(timers)
        if record.due != due:  # An earlier time has replaced it.
            continue
        record.due = math.inf
        state.suspect = record.id if isinstance(record, Lease) else None
        match record:
            case NodeRecord():
                nodes.check(state, record)
            case Lease():
                leases.check(state, record)
            case Block():
                _suspect_owner(state, record)
                blocks.check(state, record)
            case DriverRecord():
                leases.check_driver(state, record)
            case GuestRecord():
                guests.check(state, record)
    state.suspect = None
    if now >= max(state.rebalance_at, state.rested_at):
        scaler.rebalance(state)
    if now >= state.directory_at:
        state.directory_at = math.inf
        state.directory.tick()
