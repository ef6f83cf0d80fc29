"""The core's one entry: an event goes in, and instructions come out."""

import heapq
import math
from typing import assert_never

from raymesh._control.core import (
    blocks,
    dispatch,
    events,
    guests,
    leases,
    members,
    nodes,
    ports,
    scaler,
)
from raymesh._control.core.instructions import Instruction, WakeAt
from raymesh._control.core.state import (
    Block,
    CoordinatorState,
    DriverRecord,
    GuestRecord,
    Lease,
    NodeRecord,
)

_DIRECTORY_INTERVAL = 0.25


def step(state: CoordinatorState, event: events.CoreEvent, now: float) -> list[Instruction]:
    """Changes `state` and nothing else. The same events and times give the same instructions."""
    state.now = now
    _handle(state, event)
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
    return instructions


def _handle(state: CoordinatorState, event: events.CoreEvent) -> None:
    match event:
        case events.HeartbeatHeard():
            nodes.on_heartbeat(state, event)
        case events.Received():
            dispatch.on_received(state, event)
        case events.Pass():
            _run_pass(state)
        case events.NodesRead():
            nodes.on_read(state, event)
            if state.shared and state.now >= leases.FIRST_DRIVER_SECONDS:
                leases.close_if_unused(state)
        case events.BlockPlaced():
            blocks.on_placed(state, event)
        case events.BlockRemoved(block):
            blocks.on_removed(state, block)
        case events.BlockRefused(block, problem):
            if block in state.blocks:
                leases.refuse(state, state.blocks[block].lease, problem)
        case events.MemberEnded(member, reason):
            if member in state.members:
                members.lose(state, [state.members[member]], reason)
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


def _run_pass(state: CoordinatorState) -> None:
    now, timers = state.now, state.timers
    state.wake_at = math.inf
    while timers and timers[0][0] <= now:
        due, _, record = heapq.heappop(timers)
        if record.due != due:  # An earlier time has replaced it.
            continue
        record.due = math.inf
        match record:
            case NodeRecord():
                nodes.check(state, record)
            case Lease():
                leases.check(state, record)
            case Block():
                blocks.check(state, record)
            case DriverRecord():
                leases.check_driver(state, record)
            case GuestRecord():
                guests.check(state, record)
    if now >= max(state.rebalance_at, state.rested_at):
        scaler.rebalance(state)
    if now >= state.directory_at:
        state.directory_at = math.inf
        state.directory.tick()
