"""Finds a free port for each rank of a rendezvous, by asking the agent on its node.

The ranks have all met by then, and use their ports at once. So no agent needs to hold one.
"""

from raymesh._control.core.events import PortFound
from raymesh._control.core.instructions import FindPort
from raymesh._control.core.records import Lease, NodeRecord, PortSearch
from raymesh._control.core.state import CoordinatorState
from raymesh.errors import RaymeshError, TransportError

_ALL_DISTINCT_UP_TO = 1000
"""Two addresses may be one machine's, so a group of this size gets no port twice."""


def find(state: CoordinatorState, ticket: int, lease: Lease, keys: list[str]) -> None:
    if not lease.members.keys() >= set(keys):
        raise TransportError(f"group {lease.group!r} has lost a member during a rendezvous")
    search = PortSearch(ticket, [lease.members[key] for key in keys])
    lease.port_searches[search] = None
    for rank in range(len(keys)):
        if search in lease.port_searches:
            _request(state, search, rank)


def abort(state: CoordinatorState, lease: Lease, member: str, error: RaymeshError) -> None:
    """End the searches that this member is in."""
    for search in list(lease.port_searches):
        if any(each.address.id == member for each in search.members):
            _end(state, search, error)


def on_found(state: CoordinatorState, event: PortFound) -> None:
    node = state.nodes.get(event.agent.node)
    if node is None or node.agent != event.agent or event.request not in node.port_waits:
        return
    search, rank = node.port_waits.pop(event.request)
    if isinstance(event.port, RaymeshError):
        return _end(state, search, event.port)
    size = len(search.members)
    place = node.address if size > _ALL_DISTINCT_UP_TO else "", event.port
    if place in search.taken:
        return _request(state, search, rank)
    search.taken.add(place)
    search.ports[rank] = event.port
    if len(search.ports) == size:
        _end(state, search, [search.ports[each] for each in range(size)])


def on_agent_change(state: CoordinatorState, node: NodeRecord) -> None:
    """A new agent is asked for the ports that the last one owed."""
    for request in list(node.port_waits):
        if request in node.port_waits:
            _ask_agent(state, node, request)


def _request(state: CoordinatorState, search: PortSearch, rank: int) -> None:
    node = search.members[rank].node
    request = next(state.numbers)
    node.port_waits[request] = search, rank
    search.requests.append((node, request))
    _ask_agent(state, node, request)


def _ask_agent(state: CoordinatorState, node: NodeRecord, request: int) -> None:
    if node.agent and node.agent_pid:
        state.emit(FindPort(node.agent, request))
    elif node.draining:
        search, _ = node.port_waits[request]
        problem = f"node {node.facts.id} is draining, and can't start an agent to find a port"
        _end(state, search, TransportError(problem))


def _end(state: CoordinatorState, search: PortSearch, outcome: object) -> None:
    del search.members[0].block.lease.port_searches[search]
    for node, request in search.requests:
        node.port_waits.pop(request, None)
    state.answer(search.ticket, outcome)
