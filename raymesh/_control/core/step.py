"""The core's one entry: an event goes in, and instructions come out."""

import heapq
import math
from typing import assert_never

from raymesh import _messages as messages
from raymesh._control.core import blocks, events, leases, members, nodes, rendezvous, scaler
from raymesh._control.core.instructions import Instruction, WakeAt
from raymesh._control.core.state import Block, CoordinatorState, DriverRecord, Lease, NodeRecord
from raymesh.errors import RaymeshError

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
        case events.QueueRequest(sender, message):
            if sender.id in state.members:
                state.queues.handle(state.members[sender.id].address, message)
            elif sender.id in state.drivers:  # It has the puts of members that have left.
                state.queues.handle(sender, message)
        case events.Queried(ticket, query):
            try:
                _answer(state, ticket, query)
            except RaymeshError as error:
                state.answer(ticket, error.with_traceback(None))
        case events.Pass():
            _run_pass(state)
        case events.NodesRead():
            nodes.on_read(state, event)
            if state.shared and state.now >= leases.FIRST_DRIVER_SECONDS:
                leases.close_if_unused(state)
        case messages.Renewal():
            leases.renew(state, event)
        case events.BlockPlaced():
            blocks.on_placed(state, event)
        case events.BlockRemoved(block):
            blocks.on_removed(state, block)
        case events.BlockRefused(block, problem):
            if block in state.blocks:
                leases.refuse(state, state.blocks[block].lease, problem)
        case events.MemberReady(member):
            members.on_ready(state, member)
        case events.MemberEnded(member, reason):
            if member in state.members:
                members.lose(state, [state.members[member]], reason)
        case messages.Loss(reasons, planned):
            for member in [each for each in reasons if each in state.members]:
                members.lose(state, [state.members[member]], reasons[member], planned=planned)
        case messages.Roster():
            members.enter_generation(state, event)
        case events.MemberReturned(member, generation):
            members.on_returned(state, member, generation)
        case messages.Traffic(member, routes):
            if member in state.members:
                state.members[member].routes = routes
        case events.LeaseCancelled(lease):
            leases.remove(state, lease, "its group was closed")
        case events.DriverMissing():
            leases.on_driver_missing(state, event)
        case events.AgentFailed(agent):
            nodes.on_agent_failed(state, agent)
        case events.AgentDied(agent, cause):
            nodes.on_agent_died(state, agent, cause)
        case events.ProbeAnswered(node):
            nodes.on_probe_answered(state, node)
        case events.PortReserved():
            rendezvous.on_port_reserved(state, event)
        case events.PortReleased():
            rendezvous.on_port_released(state, event)
        case events.RendezvousLeft(name):
            rendezvous.withdraw(state, name)
        case _:
            assert_never(event)


def _answer(state: CoordinatorState, ticket: int, query: events.Query) -> None:
    match query:
        case events.DirectoryRequest(member, request):
            members.live(state, member)
            state.directory.handle(ticket, member, request)
        case messages.MemberArrival():
            members.join(state, query)
            state.answer(ticket, None)
        case messages.RendezvousArrival():
            rendezvous.arrive(state, ticket, query, members.live(state, query.member))
        case messages.LeaseRequest():
            leases.request(state, query)
            state.answer(ticket, None)
        case events.HandOver(leavers):
            state.directory.evacuate([each for each in leavers if each in state.members], ticket)
        case messages.DriverArrival():
            state.answer(ticket, leases.attach(state, query))
        case events.Detach(driver):
            leases.remove_driver(state, driver, "its mesh was closed")
            state.answer(ticket, state.closing)
        case _:
            assert_never(query)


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
    if now >= max(state.rebalance_at, state.rested_at):
        scaler.rebalance(state)
    if now >= state.directory_at:
        state.directory_at = math.inf
        state.directory.tick()
