"""The coordinator's view of the nodes, kept by reading Ray and by an agent on each."""

import asyncio
import contextlib
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ParamSpec, TypeVar

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raymesh._control.agent import Agent
from raymesh._control.state import CoordinatorState, MemberRecord
from raymesh._event_loop import Signal
from raymesh._messages import CONCURRENCY, NAMESPACE
from raymesh._messages.actor_ref import ActorRef, Method
from raymesh._messages.api import AgentApi, MemberApi
from raymesh._scaling.nodes import NodeResources
from raymesh._status import NodeStatus
from raymesh._tasks import TaskOwner
from raymesh.errors import TransportError

P = ParamSpec("P")
T = TypeVar("T")

HEAD = "node:__internal_head__"
_READ_INTERVAL = 1.0
_MIN_READ_INTERVAL = 0.05
_RAY_LAG = 0.7
"""How long Ray's count of free resources may take to show our own reservations."""

_Agent: Any = ray.remote(Agent)


@dataclass(eq=False)
class NodeRecord:
    node: NodeResources
    address: str
    needed_at: float
    state: str = "idle"
    agent: ActorRef[AgentApi] | None = None
    agent_pid: int | None = None
    agent_requested_at: float = 0.0
    heard_at: float | None = None
    """`None` until a node's first agent is up, which on a busy node takes long."""
    probing: bool = False
    members: list[MemberRecord] = field(default_factory=list)


class ClusterView:
    def __init__(
        self,
        state: CoordinatorState,
        tasks: TaskOwner,
        lose: Callable[[Iterable[MemberRecord], str], None],
    ) -> None:
        self.records: dict[str, NodeRecord] = {}
        self._state = state
        self._tasks = tasks
        self._lose = lose
        self._changed = Signal()
        self._read_at = -_READ_INTERVAL
        self._outdated = False
        self._reading = asyncio.Lock()
        self._ours: dict[str, Counter[str]] = {}
        self._ours_changed_at = -_RAY_LAG
        self._foreign: dict[str, float] = {}
        self._foreign_read_at = 0.0

    def health(self, node_id: str) -> str:
        return self.records[node_id].state if node_id in self.records else "lost"

    def unhealthy(self) -> list[str]:
        return [key for key, each in self.records.items() if each.state in ("silent", "lost")]

    def nodes(self) -> list[NodeResources]:
        """The nodes that aren't lost. Nobody can reserve more on a silent one.

        Ray only tells what is free in the whole cluster, so other people's share is spread over
        the room that we haven't reserved.
        """
        unplaced = dict(self._foreign)
        nodes = []
        for record in self.records.values():
            ours = self._ours.get(record.node.id, Counter())
            foreign = {}
            for name, total in record.node.resources.items():
                room = max(total - ours[name], 0)
                share = min(room, unplaced.get(name, 0))
                if record.state in ("silent", "lost"):
                    foreign[name] = room
                elif share:
                    foreign[name] = share
                    unplaced[name] -= share
            if record.state != "lost":
                nodes.append(replace(record.node, foreign=foreign))
        return nodes

    def may_have_more_room(self, since: float) -> bool:
        """Whether other people's share was last measured before then, and so may be free by now."""
        return any(self._foreign.values()) and self._foreign_read_at < since

    def note_reserved(self, holdings: Iterable[tuple[str, Mapping[str, float]]]) -> None:
        ours: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for node_id, bundle in holdings:
            ours[node_id].update(bundle)
        if ours != self._ours:
            self._ours, self._ours_changed_at = ours, self._state.now()

    def expect_change(self) -> None:
        self._outdated = True
        self._state.stale.set()

    async def read(self, *, force: bool = False) -> None:
        """Ask Ray, unless that was done a moment ago and no change is expected."""
        self._outdated |= force
        async with self._reading:
            age = self._state.now() - self._read_at
            if age >= _READ_INTERVAL or self._outdated:
                await asyncio.sleep(max(_MIN_READ_INTERVAL - age, 0))
                self._outdated = False
                await self._read()

    async def _read(self) -> None:
        began = self._state.now()
        listed, free = await asyncio.to_thread(lambda: (ray.nodes(), ray.available_resources()))
        now = self._read_at = self._state.now()
        alive = {entry["NodeID"]: entry for entry in listed if entry["Alive"]}
        for node_id in self.records.keys() - alive.keys():
            self._give_up(self.records.pop(node_id), "Ray reports it dead")
        for node_id, entry in alive.items():
            if node_id not in self.records:
                node = NodeResources(node_id, entry["Resources"], entry.get("Labels", {}))
                self.records[node_id] = NodeRecord(node, entry["NodeManagerAddress"], now)
                self._state.record(entry["NodeManagerAddress"], "join", f"node {node_id[:8]}")
                self._ours_changed_at = now
        if now - self._ours_changed_at >= _RAY_LAG and not self.unhealthy():
            used: Counter[str] = Counter()
            for node_id, record in self.records.items():
                used.update(record.node.resources)
                used.subtract(self._ours.get(node_id, {}))
            used.subtract(free)
            self._foreign = {name: round(amount, 4) for name, amount in (+used).items()}
            self._foreign_read_at = began

    def check_health(self) -> None:
        now, settings = self._state.now(), self._state.settings
        for record in self.records.values():
            record.members = []
        for member in self._state.members.values():
            if member.node_id in self.records:
                self.records[member.node_id].members.append(member)
        for node_id, record in self.records.items():
            if record.members or node_id in self._ours or HEAD in record.node.resources:
                record.needed_at = now
            needed = now - record.needed_at < settings.agent_idle_timeout or record.needed_at == now
            if needed and record.state == "idle":
                record.state, record.agent_requested_at = "alive", now
                self._tasks.start(self._keep_agent(record))
            elif not needed and record.state == "alive" and record.agent_pid is not None:
                self._state.record(record.address, "leave", "it has had no member for a while")
                record.state, record.heard_at = "idle", None
                self._stop_agent(record)
            elif record.heard_at is not None and record.state != "lost":
                silence = now - record.heard_at
                if silence >= settings.node_timeout:
                    self._give_up(record, f"it was silent for {silence:.0f} s")
                elif silence >= settings.node_timeout / 2 and not record.probing:
                    record.probing = True
                    for member in record.members:
                        self._tasks.start(self._probe(record, member))

    async def ask_agent(
        self, node_id: str, method: Method[AgentApi, P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call a node's agent, waiting through its start or restart."""
        while self.health(node_id) != "lost":
            record = self.records[node_id]
            if record.agent is None or record.agent_pid is None:
                await self._changed.wait(1)
                continue
            try:
                return await record.agent.submit(method, *args, **kwargs)
            except ray.exceptions.RayActorError:
                await self._changed.wait(0.2)
        raise TransportError(f"node {node_id} was lost during a rendezvous")

    async def agents_started(self, timeout: float) -> None:
        """A node that has just died is still listed, and its agent will never start."""
        while any(
            each.state == "alive"
            and not each.agent_pid
            and self._state.now() - each.agent_requested_at < timeout
            for each in self.records.values()
        ):
            await self._changed.wait(0.2)

    def status(self) -> tuple[NodeStatus, ...]:
        return tuple(
            NodeStatus(
                key, r.address, dict(r.node.resources), dict(r.node.labels), r.state, r.agent_pid
            )
            for key, r in self.records.items()
        )

    def close(self) -> None:
        records, self.records = self.records, {}
        for record in records.values():
            self._stop_agent(record)

    async def _keep_agent(self, record: NodeRecord) -> None:
        mesh, node_id = self._state.settings.mesh, record.node.id
        while self.records.get(node_id) is record and record.state != "idle" and not record.agent:
            handle = _Agent.options(
                name=f"agent:{mesh}:{node_id[:8]}:{secrets.token_hex(2)}",
                namespace=NAMESPACE,
                num_cpus=0,
                max_concurrency=CONCURRENCY,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
            ).remote(mesh, record.address)
            agent = record.agent = ActorRef(handle)
            with contextlib.suppress(RayError):
                await self._listen(record, agent)
            if record.agent is agent:
                self._stop_agent(record)
                if record.state == "alive":
                    record.state = "silent"
                    self._state.record(record.address, "restart", "its agent stopped answering")
                self.expect_change()
            await asyncio.sleep(0.2)

    async def _listen(self, record: NodeRecord, agent: ActorRef[AgentApi]) -> None:
        timeout = self._state.settings.node_timeout
        delay = 0.0
        while True:
            members = record.members
            pids = [each.arrival.facts.pid for each in members]
            beat = await agent.submit(AgentApi.heartbeat, delay, pids)
            if record.agent is not agent:
                return
            delay = min(timeout / 5, 1.0)
            now = record.heard_at = self._state.now()
            record.probing = False
            if record.state != "alive" or record.agent_pid is None:
                record.state, record.agent_pid, record.needed_at = "alive", beat.pid, now
                self._changed.fire()
                self._state.stale.set()
            for member in members:
                pid = member.arrival.facts.pid
                member.stopped_at = (member.stopped_at or now) if pid in beat.stopped else None
                if member.stopped_at and now - member.stopped_at >= timeout:
                    agent.submit(AgentApi.kill, pid)
                    self._lose([member], f"its process was stopped for {timeout:g} s")

    async def _probe(self, record: NodeRecord, member: MemberRecord) -> None:
        """A member's answer shows that the silence is the agent's and not the node's."""
        with contextlib.suppress(RayError):
            await member.actor.submit(MemberApi.ping)
            if record.probing and record.state in ("alive", "silent"):
                record.heard_at, record.probing = self._state.now(), False
                if record.agent_pid is not None:
                    self._stop_agent(record)

    def _give_up(self, record: NodeRecord, reason: str) -> None:
        if record.state != "lost":
            record.state = "lost"
            self._state.record(record.address, "lose", f"node {record.node.id[:8]}: {reason}")
        members = [each for each in self._state.members.values() if each.node_id == record.node.id]
        self._lose(members, f"its node is gone ({reason})")
        self._stop_agent(record)  # If the node comes back, a new agent says so.
        self._changed.fire()
        self.expect_change()

    def _stop_agent(self, record: NodeRecord) -> None:
        if record.agent is not None:
            ray.kill(record.agent.handle)
        record.agent = record.agent_pid = None
