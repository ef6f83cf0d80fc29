"""Carries out the core's instructions about agents, members and drivers, as calls through Ray."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple, assert_never

import anyio
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raymesh._control.agent import Agent
from raymesh._control.core import events, instructions
from raymesh._control.node_reader import NodeReader
from raymesh._future import FINISHED, Future
from raymesh._messages import CONCURRENCY, NAMESPACE, Heartbeat
from raymesh._messages.actor_ref import ActorRef
from raymesh._messages.api import AgentApi, MemberApi
from raymesh._messages.deaths import rays_cause, why_ended
from raymesh._messages.liveness import until_dead
from raymesh._tasks import TaskOwner
from raymesh.errors import RaymeshError
from raymesh.transport._net.address import Address
from raymesh.transport._net.handshake import dial
from raymesh.transport._net.stream import Stream

_Agent: Any = ray.remote(Agent)
_DIAL_SECONDS = 3.0
_CAUSE_SECONDS = 2.0
"""A raylet that lives tells of a worker's death, with its cause, within this time."""


class _AgentLink(NamedTuple):
    started: asyncio.Future[ActorRef[AgentApi]]
    asked: asyncio.Queue[instructions.AskHeartbeat]
    listening: Future[None]


class ActorCalls:
    def __init__(
        self,
        mesh: str,
        secret: bytes,
        tasks: TaskOwner,
        report: Callable[[events.CoreEvent], None],
        nodes: NodeReader,
    ) -> None:
        self._mesh, self._tasks, self._report = mesh, tasks, report
        self._secret = secret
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
                asked: asyncio.Queue[instructions.AskHeartbeat] = asyncio.Queue()
                listening = self._tasks.start(self._listen(agent, address, started, asked))
                self._agents[agent] = _AgentLink(started, asked, listening)
            case instructions.StopAgent(agent):
                link = self._agents.pop(agent)
                link.listening.cancel()
                # An earlier kill would become the cause that Ray gives.
                explaining = self._explaining.pop(agent, FINISHED)
                explaining.add_done_callback(lambda _: link.started.add_done_callback(self._stop))
            case instructions.AskHeartbeat(agent):
                self._agents[agent].asked.put_nowait(instruction)
            case instructions.CheckPort(member, node):
                if member.host in self._reached:  # Or a firewall's refusal would pass for a death.
                    self._tasks.start(self._check_port(member, node))
            case instructions.KillMember(actor):
                self._thread.submit(ray.kill, actor)
            case instructions.WatchMember() | instructions.WatchDriver() | instructions.Probe():
                self._tasks.start(self._watch(instruction))
            case _:
                self._tasks.start(self._call(self._agents[instruction.agent].started, instruction))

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

    async def _listen(
        self,
        agent: events.AgentId,
        address: str,
        started: asyncio.Future[ActorRef[AgentApi]],
        asked: asyncio.Queue[instructions.AskHeartbeat],
    ) -> None:
        """A heartbeat through Ray costs ten times as much, so it is only for a closed port."""
        stream = None
        try:
            actor = await asyncio.shield(started)
            with contextlib.suppress(OSError, RayTaskError):
                port = await actor.submit(AgentApi.listen, self._secret)
                with anyio.fail_after(_DIAL_SECONDS):
                    stream = await dial(address, port, self._secret)
                self._reached.add(address)
            while True:
                _, delay, pids = await asked.get()
                try:
                    beat = await _heartbeat(actor, stream, delay, pids)
                except OSError:  # It may only be a broken connection, unless a dial is refused.
                    assert stream is not None
                    stream.close()
                    stream = await dial(address, port, self._secret)
                    asked.put_nowait(instructions.AskHeartbeat(agent, 0.0, pids))
                    continue
                self._report(events.HeartbeatHeard(agent, beat))
        except (RayError, OSError):
            self._fail(agent)
        finally:
            if stream is not None:
                stream.close()

    def _fail(self, agent: events.AgentId) -> None:
        if agent in self._agents and agent not in self._explaining:
            started = self._agents[agent].started
            self._explaining[agent] = self._tasks.start(self._explain(agent, started))
        self._report(events.AgentFailed(agent))

    async def _explain(
        self, agent: events.AgentId, started: asyncio.Future[ActorRef[AgentApi]]
    ) -> None:
        """Ask Ray why an agent has failed. Its replacement doesn't wait for the answer."""
        with contextlib.suppress(OSError), anyio.move_on_after(_CAUSE_SECONDS):
            try:
                actor = await asyncio.shield(started)
                await actor.submit(AgentApi.heartbeat, 0.0, [])
            except RayError as error:
                if cause := rays_cause(error):
                    self._report(events.AgentDied(agent, cause))

    async def _call(
        self, started: asyncio.Future[ActorRef[AgentApi]], call: instructions.AgentCall
    ) -> None:
        try:
            event = await _outcome_of(await started, call)
        except RayError:
            return self._fail(call.agent)
        if event is not None:
            self._report(event)

    async def _check_port(self, member: Address, node: str) -> None:
        await anyio.sleep(0.05)  # A node's processes don't end at the same instant.
        if not await _is_refused(member.host, member.port):
            return
        # Ray's memory monitor may kill an agent and a member together. Its reason should win.
        raylet = self._nodes.raylet_ports.get(node)
        with anyio.move_on_after(_CAUSE_SECONDS):
            while raylet and not await _is_refused(member.host, raylet):
                await anyio.sleep(0.05)
        self._report(events.MemberEnded(member.id))

    async def _watch(
        self, watch: instructions.WatchMember | instructions.WatchDriver | instructions.Probe
    ) -> None:
        match watch:
            case instructions.WatchMember(arrival):
                try:
                    await until_dead(ActorRef(arrival.actor), lambda: arrival.facts.address)
                except RayError as error:
                    self._report(events.MemberEnded(arrival.facts.address.id, why_ended(error)))
            case instructions.WatchDriver(driver, attachment):
                with contextlib.suppress(RayError):
                    await driver.presence
                self._report(events.DriverMissing(driver.driver, attachment))
            case instructions.Probe(node, actor):
                with contextlib.suppress(RayError):
                    await ActorRef[MemberApi](actor).submit(MemberApi.ping)
                    self._report(events.ProbeAnswered(node))


async def _is_refused(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), anyio.move_on_after(_DIAL_SECONDS):
        try:
            _, writer = await asyncio.open_connection(host, port)
            writer.close()
        except ConnectionRefusedError:
            return True
    return False


async def _heartbeat(
    actor: ActorRef[AgentApi], stream: Stream | None, delay: float, pids: list[int]
) -> Heartbeat:
    if stream is None:
        return await actor.submit(AgentApi.heartbeat, delay, pids)
    await stream.send((delay, pids))
    beat: Heartbeat = await stream.recv()
    return beat


async def _outcome_of(
    actor: ActorRef[AgentApi], call: instructions.AgentCall
) -> events.CoreEvent | None:
    match call:
        case instructions.ReservePort(agent, ticket):
            try:
                return events.PortReserved(agent, ticket, await actor.submit(AgentApi.reserve_port))
            except RayTaskError as error:
                if isinstance(error.cause, RaymeshError):
                    return events.PortReserved(agent, ticket, error.cause)
                problem = RaymeshError(f"a node's agent couldn't reserve a port: {error.cause}")
                return events.PortReserved(agent, ticket, problem)
        case instructions.ReleasePort(agent, ticket, port):
            await actor.submit(AgentApi.release_port, port)
            return events.PortReleased(agent, ticket)
        case instructions.WatchProcess(_, pid):
            await actor.submit(AgentApi.watch, pid)
        case instructions.KillProcess(_, pid):
            await actor.submit(AgentApi.kill, pid)
        case _:
            assert_never(call)
    return None
