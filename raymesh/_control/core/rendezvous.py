"""Rendezvous: every rank brings a value or gets a port, and all leave with the list.

An agent holds each port until all ranks are there, and has released it before any rank hears of it.
"""

import math

from raymesh._control.core.events import PortReleased, PortReserved
from raymesh._control.core.instructions import ReleasePort, ReservePort
from raymesh._control.core.state import (
    CoordinatorState,
    Gathering,
    Lease,
    MemberRecord,
    NodeRecord,
    Participant,
)
from raymesh._messages import RendezvousArrival
from raymesh.errors import RaymeshError, TransportError
from raymesh.transport._messaging.peer import returned_error

_CANCELLED = "the rendezvous was cancelled"


def arrive(
    state: CoordinatorState, ticket: int, arrival: RendezvousArrival, member: MemberRecord
) -> None:
    lease = member.block.lease
    if arrival.ticket in state.left_rendezvous:
        raise RaymeshError(_CANCELLED)
    if arrival.generation < (lease.generation or 0):
        raise moved_on(lease)
    if lease.loss and arrival.generation == lease.generation:
        return state.answer(ticket, lease.loss)
    if lease.returned and lease.returned[0] == arrival.generation:
        raise returned_error(lease.returned[1], f"reach {arrival.purpose}")
    member.had_rendezvous = True
    name = arrival.gathering
    if name in lease.rendezvous and (
        twice := lease.rendezvous[name].participants.get(arrival.rank)
    ):
        _fail(state, twice, RaymeshError(f"{member.address} entered a rendezvous twice at once"))
    gathering = lease.rendezvous.setdefault(name, Gathering())
    participant = Participant(ticket, arrival, member, gathering, arrival.value, "reserving")
    gathering.participants[arrival.rank] = state.participants[arrival.ticket] = participant
    if arrival.wants_port:
        member.node.port_waits[arrival.ticket] = participant
        _ask_for_port(state, participant)
    else:
        _ready(state, participant)


def withdraw(state: CoordinatorState, ticket: str) -> None:
    state.left_rendezvous.add(ticket, _CANCELLED)  # It may have overtaken the arrival.
    if (participant := state.participants.get(ticket)) and participant.stage != "releasing":
        _fail(state, participant, RaymeshError(_CANCELLED))


def abort(
    state: CoordinatorState, lease: Lease, error: RaymeshError, before: float = math.inf
) -> None:
    for (generation, *_), gathering in list(lease.rendezvous.items()):
        for participant in list(gathering.participants.values()) if generation < before else ():
            _fail(state, participant, error)


def moved_on(lease: Lease) -> TransportError:
    return TransportError(f"group {lease.group!r} went on to generation {lease.generation}")


def on_port_reserved(state: CoordinatorState, event: PortReserved) -> None:
    node = state.nodes.get(event.agent.node)
    if node is None or node.agent != event.agent:
        return
    if (participant := _take_wait(node, event.ticket, "reserving")) is None:
        if isinstance(event.port, int):
            state.emit(ReleasePort(event.agent, event.ticket, event.port))
    elif isinstance(event.port, RaymeshError):
        _fail(state, participant, event.port)
    else:
        participant.value = participant.member.address.host, event.port
        _ready(state, participant)


def on_port_released(state: CoordinatorState, event: PortReleased) -> None:
    node = state.nodes.get(event.agent.node)
    if (
        node
        and node.agent == event.agent
        and (waiting := _take_wait(node, event.ticket, "releasing"))
    ):
        _released(state, waiting.gathering)


def on_agent_change(state: CoordinatorState, node: NodeRecord) -> None:
    """Ports end with their agent, and a new one is asked for those that are missing."""
    for ticket, participant in list(node.port_waits.items()):
        if participant.stage == "releasing":
            del node.port_waits[ticket]
            _released(state, participant.gathering)
        else:
            _ask_for_port(state, participant)


def _take_wait(node: NodeRecord, ticket: str, stage: str) -> Participant | None:
    """An agent's answer may be for an earlier arrival with the same ticket."""
    waiting = node.port_waits.get(ticket)
    return node.port_waits.pop(ticket) if waiting and waiting.stage == stage else None


def _ask_for_port(state: CoordinatorState, participant: Participant) -> None:
    node = participant.member.node
    if node.agent and node.agent_pid:
        state.emit(ReservePort(node.agent, participant.arrival.ticket))
    elif node.draining:
        problem = f"node {node.facts.id} is draining, and can't start an agent to reserve a port"
        _fail(state, participant, TransportError(problem))


def _ready(state: CoordinatorState, participant: Participant) -> None:
    arrival, gathering = participant.arrival, participant.gathering
    participant.stage = "ready"
    gathering.ready += 1
    if gathering.ready < arrival.size:
        return
    del participant.member.block.lease.rendezvous[arrival.gathering]
    gathering.releasing = 1
    for each in gathering.participants.values():
        each.stage = "releasing"
        if _release_port(state, each):
            each.member.node.port_waits[each.arrival.ticket] = each
            gathering.releasing += 1
    _released(state, gathering)


def _released(state: CoordinatorState, gathering: Gathering) -> None:
    gathering.releasing -= 1
    if not gathering.releasing:
        everybody = [each for _, each in sorted(gathering.participants.items())]
        values = [each.value for each in everybody]
        for each in everybody:
            _end(state, each, values)


def _release_port(state: CoordinatorState, participant: Participant) -> bool:
    node = participant.member.node
    if not (participant.arrival.wants_port and node.agent and node.agent_pid):
        return False
    state.emit(ReleasePort(node.agent, participant.arrival.ticket, participant.value[1]))
    return True


def _fail(state: CoordinatorState, participant: Participant, error: RaymeshError) -> None:
    arrival, gathering = participant.arrival, participant.gathering
    if participant.stage == "ready":
        gathering.ready -= 1
        _release_port(state, participant)
    participant.member.node.port_waits.pop(arrival.ticket, None)
    del gathering.participants[arrival.rank]
    if not gathering.participants:
        del participant.member.block.lease.rendezvous[arrival.gathering]
    _end(state, participant, error)


def _end(state: CoordinatorState, participant: Participant, outcome: object) -> None:
    participant.stage = "ended"
    del state.participants[participant.arrival.ticket]
    state.answer(participant.ticket, outcome)
