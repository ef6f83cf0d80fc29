"""Carries out the core's instructions about agents, members and drivers."""

import asyncio
import contextlib
import pickle
import secrets
from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple, assert_never

import anyio
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raymesh import _messages as messages
from raymesh._control.agent import Agent
from raymesh._control.core import events, instructions
from raymesh._control.links import Links
from raymesh._control.node_reader import NodeReader
from raymesh._future import FINISHED, Future, ignore_failure, shield
from raymesh._messages import CONCURRENCY, NAMESPACE
from raymesh._messages.actor_ref import ActorRef
from raymesh._messages.api import AgentApi, MemberApi
from raymesh._messages.deaths import rays_cause, why_ended
from raymesh._messages.liveness import until_dead
from raymesh._tasks import TaskOwner
from raymesh.errors import CapacityError, RaymeshError
from raymesh.transport._messaging.peer import Peer
from raymesh.transport._net.address import Address
from raymesh.transport._net.handshake import is_refused

_Agent: Any = ray.remote(Agent)
_CAUSE_SECONDS = 2.0
"""A raylet that lives tells of a worker's death, with its cause, within this time."""
_FIRST_PAUSE = 0.005
"""A node's processes don't end at the same instant."""
_LONGEST_PAUSE = 0.1


class _AgentLink(NamedTuple):
    started: asyncio.Future[ActorRef[AgentApi]]
    peer: Future[Peer]


class ActorCalls:
    def __init__(
        self,
        mesh: str,
        links: Links,
        tasks: TaskOwner,
        report: Callable[[events.CoreEvent], None],
        nodes: NodeReader,
    ) -> None:
        self._mesh, self._tasks, self._report = mesh, tasks, report
        self._links = links
        self._nodes = nodes
        self._reached: set[str] = set()
        self._thread = futures.ThreadPoolExecutor(1, "raymesh-actors")
        """For starting and killing, which wait for Ray's head."""
        self._agents: dict[events.AgentId, _AgentLink] = {}
        self._explaining: dict[events.AgentId, Future[None]] = {}

    def carry_out(self, instruction: instructions.ActorInstruction) -> None:
        match instruction:
            case instructions.StartAgent(agent, address):
                started = asyncio.wrap_future(self._thread.submit(self._start, agent.node, address))
                peer = ignore_failure(self._tasks.launch(self._connect(started)))
                self._agents[agent] = _AgentLink(started, peer)
            case instructions.StopAgent(agent):
                link = self._agents.pop(agent)
                if not link.peer.cancel() and link.peer.exception() is None:
                    self._links.declare_dead(link.peer.result().address.id, "it was stopped")
                # An earlier kill would become the cause that Ray gives.
                explaining = self._explaining.pop(agent, FINISHED)
                explaining.add_done_callback(lambda _: link.started.add_done_callback(self._stop))
            case instructions.CheckPort(member, node):
                if member.host in self._reached:  # Or a firewall's refusal would pass for a death.
                    self._tasks.start(self._check_port(member, node))
            case instructions.KillMember(actor):
                self._thread.submit(ray.kill, pickle.loads(actor))
            case instructions.WatchMember() | instructions.WatchDriver() | instructions.Probe():
                self._tasks.start(self._watch(instruction))
            case _:
                self._tasks.start(self._call(self._agents[instruction.agent].peer, instruction))

    async def until_killed(self) -> None:
        await asyncio.wrap_future(self._thread.submit(lambda: None))

    def _start(self, node: str, address: str) -> ActorRef[AgentApi]:
        handle = _Agent.options(
            name=f"agent:{self._mesh}:{node[:8]}:{secrets.token_hex(2)}",
            namespace=NAMESPACE,
            num_cpus=0,
            max_concurrency=CONCURRENCY,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        ).remote(self._mesh, address)
        return ActorRef(handle)

    def _stop(self, started: asyncio.Future[ActorRef[AgentApi]]) -> None:
        if started.exception() is None:
            self._thread.submit(ray.kill, started.result().handle)

    async def _connect(self, started: asyncio.Future[ActorRef[AgentApi]]) -> Peer:
        actor = await asyncio.shield(started)
        address = await actor.submit(AgentApi.listen, self._links.local.secret)
        return self._links.trust(self._links.peer(address))

    def _fail(self, agent: events.AgentId, error: Exception) -> None:
        if agent in self._agents and agent not in self._explaining:
            started = self._agents[agent].started
            self._explaining[agent] = self._tasks.start(self._explain(agent, started, error))
        self._report(events.AgentFailed(agent))

    async def _explain(
        self, agent: events.AgentId, started: asyncio.Future[ActorRef[AgentApi]], seen: Exception
    ) -> None:
        """Ask Ray why an agent has failed. Its replacement doesn't wait for the answer."""
        with contextlib.suppress(OSError), anyio.move_on_after(_CAUSE_SECONDS):
            try:
                actor = await asyncio.shield(started)
                await actor.submit(AgentApi.ping)
            except RayError as error:
                if cause := rays_cause(error):
                    self._report(events.AgentDied(agent, cause))
            else:
                self._links.local.log.warning(
                    "an agent lives, but its port can't be reached: open all ports between nodes",
                    error=str(seen),
                )

    async def _call(self, connected: Future[Peer], call: instructions.AgentCall) -> None:
        try:
            peer = await shield(connected)
            event = await _outcome_of(peer, call)
        except (RayError, RaymeshError) as error:
            return self._fail(call.agent, error)
        self._reached.add(peer.address.host)
        if event is not None:
            self._report(event)

    async def _check_port(self, member: Address, node: str) -> None:
        """A dying process may close its port well after its link, or after its agent's."""
        # Ray's memory monitor may kill an agent and a member together. Its reason should win.
        raylet = self._nodes.raylet_ports.get(node)
        is_closed = await is_refused(member.host, member.port)
        pause = _FIRST_PAUSE
        with anyio.move_on_after(_CAUSE_SECONDS):
            while not is_closed or (raylet and not await is_refused(member.host, raylet)):
                await anyio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
                is_closed = is_closed or await is_refused(member.host, member.port)
        if is_closed:
            self._report(events.MemberEnded(member.id))

    async def _watch(
        self, watch: instructions.WatchMember | instructions.WatchDriver | instructions.Probe
    ) -> None:
        match watch:
            case instructions.WatchMember(arrival):
                try:
                    await until_dead(
                        ActorRef(pickle.loads(arrival.actor)), lambda: arrival.facts.address
                    )
                except RayError as error:
                    self._report(events.MemberEnded(arrival.facts.address.id, why_ended(error)))
            case instructions.WatchDriver(driver, attachment):
                with contextlib.suppress(RayError):
                    await driver.presence
                self._report(events.DriverMissing(driver.driver, attachment))
            case instructions.Probe(node, actor):
                with contextlib.suppress(RayError):
                    await ActorRef[MemberApi](pickle.loads(actor)).submit(MemberApi.ping)
                    self._report(events.ProbeAnswered(node))


async def _outcome_of(peer: Peer, call: instructions.AgentCall) -> events.CoreEvent | None:
    match call:
        case instructions.AskHeartbeat(agent, delay, pids):
            return events.HeartbeatHeard(agent, await peer.ask(messages.GetHeartbeat(delay, pids)))
        case instructions.FindPort(agent, request):
            try:
                return events.PortFound(agent, request, await peer.ask(messages.GetPort()))
            except CapacityError as error:
                return events.PortFound(agent, request, error)
        case instructions.WatchProcess(_, pid):
            await peer.ask(messages.Watch(pid))
        case instructions.KillProcess(_, pid):
            await peer.ask(messages.Kill(pid))
        case _:
            assert_never(call)
    return None
