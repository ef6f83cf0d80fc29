"""The actors on simulated nodes, as far as the coordinator has to do with them."""

from raymesh import CapacityError
from raymesh._control.core import events, instructions
from raymesh._messages import Heartbeat

_PORTS = 12
"""So few that the agents of one rendezvous often find the same."""


class Process:
    def __init__(self, world, node=None):
        self.world, self.node, self.pid = world, node, next(world.numbers)
        self.alive, self.stopped, self.has_answered = True, False, False
        self._watchers = []
        if node:
            node.processes[self] = None

    def watch(self, function, *args):
        if self.alive:
            self._watchers.append((function, args))
        else:
            self.world.after(self.world.latency(), function, *args)

    def end(self, noticed_after=0.03):
        if self.alive:
            self.alive = False
            if self.node:
                del self.node.processes[self]
            for function, args in self._watchers:
                self.world.after(noticed_after + self.world.latency(), function, *args)


class Processes:
    def __init__(self, world, ray):
        self.world, self.ray = world, ray
        self.agents = {}
        self.found_ports = set()
        """Each with the node on which it was free."""
        world.on_death.append(self._end_agents)
        world.handlers |= {
            instructions.StartAgent: self._start_agent,
            instructions.StopAgent: self._stop_agent,
            instructions.AskHeartbeat: lambda ask: self._call(ask, ask.delay, self._beat),
            instructions.FindPort: lambda ask: self._call(ask, world.latency(), self._find_port),
            instructions.KillProcess: lambda ask: self._call(ask, 0, self._kill),
            instructions.WatchProcess: lambda _: None,
            instructions.WatchMember: self._watch_member,
            instructions.KillMember: lambda kill: world.after(
                world.latency(), world.in_this_life(self.kill), kill.actor
            ),
            instructions.Probe: self._probe,
        }

    def kill(self, process):
        if process.node is None:
            process.end()
        elif process.stopped:  # Ray falls back on a signal.
            self.world.after(2, self.ray.once_running, process.node, process.end)
        else:
            self.ray.once_running(process.node, process.end)

    def _end_agents(self):
        """They die with their owner."""
        while self.agents:
            self.kill(self.agents.popitem()[1])

    def _start_agent(self, start):
        node = self.ray.nodes[start.agent.node]
        agent = self.agents[start.agent] = Process(self.world, node)
        agent.ready_at = self.world.now + self.world.chance.uniform(0.3, 1.5)
        agent.watch(self.world.step, events.AgentFailed(start.agent))
        if node.draining or not node.listed:
            agent.end()

    def _stop_agent(self, stop):
        self.kill(self.agents.pop(stop.agent))

    def _call(self, call, delay, method):
        agent = self.agents[call.agent]
        delay += max(agent.ready_at - self.world.now, 0)
        self.world.after(delay, self.ray.once_running, agent.node, self._run, agent, method, call)

    def _run(self, agent, method, call):
        if agent.alive and not agent.stopped:
            method(agent, call)

    def _beat(self, agent, ask):
        agent.has_answered = True
        stopped = frozenset([each.pid for each in agent.node.processes if each.stopped])
        self.world.tell(events.HeartbeatHeard(ask.agent, Heartbeat(agent.pid, stopped)))

    def _find_port(self, agent, ask):
        chance = self.world.chance
        port = CapacityError("no port") if chance.random() < 0.02 else chance.randrange(_PORTS)
        self.found_ports.add((agent.node.id, port))
        self.world.tell(events.PortFound(ask.agent, ask.request, port))

    def _kill(self, agent, ask):
        for process in [each for each in agent.node.processes if each.pid == ask.pid]:
            process.end()

    def _watch_member(self, watch):
        ended = events.MemberEnded(watch.arrival.facts.address.id)
        watch.arrival.actor.watch(self.world.step, ended)

    def _probe(self, probe):
        if probe.actor.alive and not probe.actor.stopped:
            answered = events.ProbeAnswered(probe.node)
            self.ray.once_running(probe.actor.node, self.world.tell, answered)
