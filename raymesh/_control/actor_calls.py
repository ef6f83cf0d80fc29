"""Carries out the core's instructions about agents, members and drivers, as calls through Ray."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from concurrent import futures
from typing import Any, assert_never

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raymesh._control.agent import Agent
from raymesh._control.core import events, instructions
from raymesh._messages import CONCURRENCY, NAMESPACE
from raymesh._messages.actor_ref import ActorRef
from raymesh._messages.api import AgentApi, MemberApi
from raymesh._messages.liveness import until_dead
from raymesh._tasks import TaskOwner
from raymesh.errors import RaymeshError

_Agent: Any = ray.remote(Agent)


class ActorCalls:
    def __init__(
        self, mesh: str, tasks: TaskOwner, report: Callable[[events.CoreEvent], None]
    ) -> None:
        self._mesh, self._tasks, self._report = mesh, tasks, report
        self._thread = futures.ThreadPoolExecutor(1, "raymesh-actors")
        """For starting and killing, which wait for Ray's head."""
        self._agents: dict[events.AgentId, asyncio.Future[ActorRef[AgentApi]]] = {}

    def carry_out(self, instruction: instructions.ActorInstruction) -> None:
        match instruction:
            case instructions.StartAgent(agent, address):
                started = self._thread.submit(self._start_agent, agent.node, address)
                self._agents[agent] = asyncio.wrap_future(started)
            case instructions.StopAgent(agent):
                self._tasks.start(self._stop_agent(self._agents.pop(agent)))
            case instructions.KillMember(actor):
                self._thread.submit(ray.kill, actor)
            case instructions.WatchMember() | instructions.WatchDriver() | instructions.Probe():
                self._tasks.start(self._watch(instruction))
            case _:
                self._tasks.start(self._call_agent(self._agents[instruction.agent], instruction))

    async def until_killed(self) -> None:
        await asyncio.wrap_future(self._thread.submit(lambda: None))

    def _start_agent(self, node: str, address: str) -> ActorRef[AgentApi]:
        handle = _Agent.options(
            name=f"agent:{self._mesh}:{node[:8]}:{secrets.token_hex(2)}",
            namespace=NAMESPACE,
            num_cpus=0,
            max_concurrency=CONCURRENCY,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        ).remote(self._mesh, address)
        return ActorRef(handle)

    async def _stop_agent(self, started: asyncio.Future[ActorRef[AgentApi]]) -> None:
        with contextlib.suppress(RayError):
            self._thread.submit(ray.kill, (await started).handle)

    async def _call_agent(
        self, started: asyncio.Future[ActorRef[AgentApi]], call: instructions.AgentCall
    ) -> None:
        try:
            event = await _outcome_of(await started, call)
        except RayError:
            event = events.AgentFailed(call.agent)
        if event is not None:
            self._report(event)

    async def _watch(
        self, watch: instructions.WatchMember | instructions.WatchDriver | instructions.Probe
    ) -> None:
        match watch:
            case instructions.WatchMember(arrival):
                with contextlib.suppress(RayError):
                    await until_dead(ActorRef(arrival.actor), lambda: arrival.facts.address)
                self._report(events.MemberEnded(arrival.facts.address.id))
            case instructions.WatchDriver(driver, attachment):
                with contextlib.suppress(RayError):
                    await driver.presence
                self._report(events.DriverMissing(driver.driver, attachment))
            case instructions.Probe(node, actor):
                with contextlib.suppress(RayError):
                    await ActorRef[MemberApi](actor).submit(MemberApi.ping)
                    self._report(events.ProbeAnswered(node))


async def _outcome_of(
    actor: ActorRef[AgentApi], call: instructions.AgentCall
) -> events.CoreEvent | None:
    match call:
        case instructions.AskHeartbeat(agent, delay, pids):
            return events.HeartbeatHeard(agent, await actor.submit(AgentApi.heartbeat, delay, pids))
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
