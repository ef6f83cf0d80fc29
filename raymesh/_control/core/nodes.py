"""The nodes' health, from Ray's readings and from an agent on each."""

import math

from raymesh._control.core import blocks, members, ports
from raymesh._control.core.events import AgentId, HeartbeatHeard, NodesRead
from raymesh._control.core.instructions import (
    AskHeartbeat,
    CheckPort,
    KillProcess,
    Probe,
    StartAgent,
    StopAgent,
)
from raymesh._control.core.records import Health, NodeRecord
from raymesh._control.core.state import CoordinatorState
from raymesh._scaling.scale import max_size

HEAD = "node:__internal_head__"
_RAY_LAG = 0.7
"""How long Ray's count of free resources may take to show our own reservations."""
_RESTART_SECONDS = 0.2
_START_SECONDS = 60.0
"""An agent that hasn't answered by then is replaced."""

# As shares of `node_timeout`.
_BEAT = 0.2
_PROBE_AFTER = 0.5
_LOST_AFTER = 1 + _BEAT / 2
"""On average, a node falls silent half way between two heartbeats."""


def on_read(state: CoordinatorState, event: NodesRead) -> None:
    for facts, address in event.joined:
        node = state.nodes[facts.id] = NodeRecord(facts, address)
        if state.learning.is_waiting:  # Its agent's start would slow the reports down.
            node.restart_at = state.now + _RESTART_SECONDS
        state.record(address, "join", f"node {facts.id[:8]}")
        for name, amount in facts.resources.items():
            state.unreserved[name] += amount
    for key in event.died:
        node = state.nodes.pop(key)
        _give_up(state, node, "Ray reports it dead")
        del state.unhealthy[key]
        for name, amount in node.facts.resources.items():
            state.unreserved[name] -= amount - node.reserved[name]
            if abs(state.unreserved[name]) < 1e-5:  # Each node has a name of its own.
                del state.unreserved[name]
    for key, deadline in event.draining.items():
        _drain(state, state.nodes[key], deadline)
    for facts, _ in event.joined:
        check(state, state.nodes[facts.id])
    if event.joined or event.died:
        state.reserved_at = state.now
    if event.joined or event.died or _has_lease_since(state, state.read_at):
        state.rebalance_by(state.now)
    state.read_at = event.began
    blocks.confirm_nodes(state)
    if event.began - state.reserved_at >= _RAY_LAG and not (state.unhealthy or state.removing):
        _measure_foreign(state, event)


def is_quiet(state: CoordinatorState) -> bool:
    """Whether no group would gain from a new node, or from news of a dead one."""
    full = all(lease.held >= max_size(lease.scale) for lease in state.leases.values())
    return full and not state.unhealthy


def check(state: CoordinatorState, node: NodeRecord) -> None:
    """Start or stop its agent, and act on its silence."""
    if state.closing or state.nodes.get(node.facts.id) is not node:
        return
    now, timeout = state.now, state.settings.node_timeout
    if node.blocks or HEAD in node.facts.resources:
        node.unused_since, leave_at = None, math.inf
    else:
        node.unused_since = now if node.unused_since is None else node.unused_since
        leave_at = node.unused_since + (0 if node.draining else state.settings.agent_idle_timeout)
    if now >= leave_at and (node.draining or (node.health == "alive" and node.agent_pid)):
        if node.agent is not None:
            state.record(node.address, "leave", f"node {node.facts.id[:8]} has no member")
        node.heard_at = None
        _stop_agent(state, node)
        return _set_health(state, node, "idle")
    if node.health == "idle":
        if now >= leave_at or node.draining:  # Ray starts no actor on a draining node.
            return
        _set_health(state, node, "alive")
    times = [leave_at]
    if node.heard_at is not None and node.health != "lost":
        probe_at, lost_at = (node.heard_at + timeout * each for each in (_PROBE_AFTER, _LOST_AFTER))
        if now >= lost_at:
            _give_up(state, node, f"it was silent for {now - node.heard_at:.0f} s")
        elif now >= probe_at and not node.probing:
            node.probing = True
            for member in node.members.values():
                state.emit(Probe(node.facts.id, member.arrival.actor))
        times += probe_at, lost_at
    if node.agent and not node.agent_pid and now >= node.agent_requested_at + _START_SECONDS:
        on_agent_failed(state, node.agent)
    if node.agent is None and not node.draining and now >= node.restart_at:
        node.agent, node.agent_requested_at = AgentId(node.facts.id, next(state.numbers)), now
        state.emit(StartAgent(node.agent, node.address))
        _ask_heartbeat(state, node, 0.0)
    if node.agent and not node.agent_pid:
        times.append(node.agent_requested_at + _START_SECONDS)
    if coming := [time for time in (*times, node.restart_at) if now < time < math.inf]:
        # Early, on a whole second, so that the nodes of an idle mesh share one pass.
        state.check_by(node, second if (second := min(coming) // 1) > now else min(coming))


def expect_life(state: CoordinatorState, node: NodeRecord) -> None:
    """It has had members, so its silence counts before its new agent is up."""
    if node.heard_at is None:
        node.heard_at = state.now
        _set_health(state, node, "alive" if node.health == "idle" else node.health)
        state.check_by(node, state.now)


def on_heartbeat(state: CoordinatorState, event: HeartbeatHeard) -> None:
    if (node := state.nodes.get(event.agent.node)) is None or node.agent != event.agent:
        return
    now, timeout = state.now, state.settings.node_timeout
    node.heard_at, node.probing, delay = now, False, timeout * _BEAT
    if node.agent_pid is None:
        node.agent_pid, node.unused_since = event.beat.pid, None
        _set_health(state, node, "alive")
        ports.on_agent_change(state, node)
        check(state, node)
    for member in list(node.members.values()):
        if (pid := member.arrival.facts.pid) not in event.beat.stopped:
            member.stopped_at = None
            continue
        member.stopped_at = now if member.stopped_at is None else member.stopped_at
        if now - member.stopped_at < timeout:
            delay = min(delay, member.stopped_at + timeout - now)
        else:
            state.emit(KillProcess(event.agent, pid))
            members.lose(state, [member], f"its process was stopped for {timeout:g} s")
    _ask_heartbeat(state, node, delay)


def on_agent_failed(state: CoordinatorState, agent: AgentId) -> None:
    if (node := state.nodes.get(agent.node)) and node.agent == agent:
        _stop_agent(state, node)
        if node.health == "alive":
            reason = f"the agent of node {agent.node[:8]} stopped answering"
            state.record(node.address, "silent" if node.draining else "restart", reason)
            _set_health(state, node, "silent")
            for member in node.members.values():
                state.emit(CheckPort(member.address, agent.node))


def on_agent_died(state: CoordinatorState, agent: AgentId, cause: str) -> None:
    if node := state.nodes.get(agent.node):
        state.record(node.address, "lose", f"the agent of node {agent.node[:8]} died{cause}")


def on_probe_answered(state: CoordinatorState, key: str) -> None:
    """A member's answer shows that the silence is the agent's and not the node's."""
    if (node := state.nodes.get(key)) and node.probing and node.health in ("alive", "silent"):
        node.heard_at, node.probing = state.now, False
        # A draining node gets no new agent, so a slow one stays until a rendezvous waits for it.
        if node.agent_pid is not None and (node.port_waits or not node.draining):
            _stop_agent(state, node)
        check(state, node)


def stop_agents(state: CoordinatorState) -> None:
    for node in state.nodes.values():
        _stop_agent(state, node)


def _drain(state: CoordinatorState, node: NodeRecord, deadline: float | None) -> None:
    node.deadline = deadline
    if not node.draining:
        node.draining = True
        state.record(node.address, "drain", f"Ray has given notice for node {node.facts.id[:8]}")
        if node.agent_pid is None:
            _stop_agent(state, node)
        _touch(state, node)
        state.check_by(node, state.now)


def _measure_foreign(state: CoordinatorState, event: NodesRead) -> None:
    used = {n: round(state.unreserved[n] - event.free.get(n, 0), 4) for n in state.asked_for}
    foreign = {name: amount for name, amount in used.items() if amount > 0}
    if foreign != state.foreign or _has_lease_since(state, state.foreign_read_at):
        state.rebalance_by(state.now)
    for node in state.nodes.values() if foreign != state.foreign else ():
        node.most_reserved = dict(node.reserved)
    state.foreign, state.foreign_read_at = foreign, event.began


def _has_lease_since(state: CoordinatorState, time: float) -> bool:
    return bool(state.leases) and next(reversed(state.leases.values())).requested_at >= time


def _give_up(state: CoordinatorState, node: NodeRecord, reason: str) -> None:
    if node.health != "lost":
        state.record(node.address, "lose", f"node {node.facts.id[:8]}: {reason}")
    _set_health(state, node, "lost")
    members.lose(state, node.members.values(), f"its node is gone ({reason})")
    _touch(state, node)
    _stop_agent(state, node)  # If the node comes back, a new agent says so.


def _set_health(state: CoordinatorState, node: NodeRecord, health: Health) -> None:
    before, node.health = node.health, health
    if health in ("silent", "lost"):
        state.unhealthy[node.facts.id] = None
    else:
        state.unhealthy.pop(node.facts.id, None)
    if before != health and {before, health} != {"idle", "alive"}:
        _touch(state, node)


def _touch(state: CoordinatorState, node: NodeRecord) -> None:
    state.rebalance_by(state.now)
    for block, slots in node.blocks.items():
        state.touch(block, slots)


def _ask_heartbeat(state: CoordinatorState, node: NodeRecord, delay: float) -> None:
    if node.agent is not None:
        pids = [member.arrival.facts.pid for member in node.members.values()]
        state.emit(AskHeartbeat(node.agent, delay, pids))


def _stop_agent(state: CoordinatorState, node: NodeRecord) -> None:
    if node.agent is not None:
        state.emit(StopAgent(node.agent))
        node.agent = node.agent_pid = None
        node.restart_at = state.now + _RESTART_SECONDS
        state.check_by(node, node.restart_at)
    ports.on_agent_change(state, node)
