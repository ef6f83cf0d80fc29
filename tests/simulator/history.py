"""One history for each seed: a small cluster, things that happen to it, and the checks."""

import math

from simulator import checks
from simulator.calls import Calls
from simulator.drivers import Drivers
from simulator.guests import Guests
from simulator.processes import Processes
from simulator.queues import Ledger, Queues
from simulator.ray_model import RayModel
from simulator.world import World

from raymesh import Scale, TpuSlice
from raymesh._control.core import events, instructions
from raymesh._control.core.nodes import HEAD
from raymesh._control.core.report import status_of
from raymesh._messages import Renewal
from raymesh._messages.guests import StillHere
from raymesh._scaling.nodes import SLICE_NAME

_SLICE = TpuSlice("v7x", "2x2x2")
_LONGEST_GRACE = 4.0
_QUIET_SECONDS = 7.0
_HORIZON = 900.0
_ROUTINE = (events.Pass, events.HeartbeatHeard, events.NodesRead, Renewal, StillHere)
_PERIODIC = (instructions.WakeAt, instructions.AskHeartbeat)


class HistoryFailed(AssertionError):
    pass


def run_history(seed):
    """Raises with the seed and the events. Returns how many there were."""
    history = History(seed)
    try:
        history.run()
    except Exception as error:
        told = "\n".join(history.lines())
        raise HistoryFailed(
            f"{told}\nseed {seed} failed at {history.world.now:.3f} s: {error!r}"
        ) from error
    return len(history.log)


def _is_routine(event):
    return isinstance(event.message if type(event) is events.Received else event, _ROUTINE)


class History:
    def __init__(self, seed):
        world = self.world = World(seed)
        self.chance, self.log = world.chance, []
        self.ray = RayModel(world)
        self.processes = Processes(world, self.ray)
        self.calls = Calls(world, self.processes)
        self.queues = Queues(world)
        self.guests = Guests(world, self.queues, self._on_post)
        self.drivers = Drivers(world, self.ray, self.processes, self._on_post)
        self.checks = checks.Checks(world, self.ray, self.drivers.members)
        judges = self.checks, self.calls, self.guests, Ledger(world)
        world.on_death.append(self._on_death)
        world.observers += self._observe, *(each.observe for each in judges)
        self._has_guests = seed % 2 == 1
        """Every other history is mostly about guests, queues and versions."""
        self._has_tpus = self.chance.random() < 0.15
        self._per_chip = self.chance.choice((1, 2))
        self._has_restarts = seed % 3 > 0
        self._calm_at = 0.0
        """When the effects of every fault so far have begun to show."""

    def run(self):
        world, chance = self.world, self.chance
        self.head = self.ray.add_node({"CPU": chance.choice((0, 2, 4)), HEAD: 1}, {"zone": "a"})
        for _ in range(chance.randint(1, 3)):
            self.add_node()
        self.first_driver = self.drivers.add()
        world.run(0.1)
        world.lateness = chance.choice((0.0, 0.03, 0.2))
        self._act(self.spawn)
        if self._has_guests:
            self._act(self.invite)
            world.run(2)
        actions, weights = zip(*self._actions().items(), strict=True)
        for action in chance.choices(actions, weights, k=chance.randint(5, 20)):
            world.run(chance.choice((0.002, 0.05, 1.0, 3.0)) * chance.random())
            if self._has_restarts and chance.random() < 0.2:
                self._act(self.doom_coordinator)
            self._act(action)
        self._settle()
        checks.check_settled(world, self.ray, self.drivers.groups())
        self.guests.check_settled()
        self.queues.check_settled()
        self.calls.check_settled()
        for driver in self.drivers.drivers.values():
            driver.close() if chance.random() < 0.8 else driver.die()
        if self._has_restarts and chance.random() < 0.2:
            self._act(self.doom_coordinator)
        world.run(6)
        while not world.has_exited and world.now < _HORIZON:
            world.run(1)
        world.run(3)
        checks.check_nothing_left(world, self.ray, self.processes)

    def lines(self):
        for time, event, instructed in self.log:
            if isinstance(event, str):
                yield f"{time:8.3f} == {event} {instructed or ''}"
            elif shown := [each for each in instructed if not isinstance(each, _PERIODIC)]:
                yield f"{time:8.3f} {event}" + "".join(f"\n{'':12}-> {each}" for each in shown)
            elif not _is_routine(event):
                yield f"{time:8.3f} {event}"

    def _act(self, action):
        self.log.append((self.world.now, action.__name__, action()))

    def _observe(self, event, instructed):
        self.log.append((self.world.now, event, instructed))
        if type(event) is events.Pass and len(instructed) > 1:
            checks.check_indexes(self.world.state)
        if self._has_guests and (len(instructed) > 1 or not _is_routine(event)):
            status_of(self.world.state, self.world.now, 0, ())

    def _on_death(self):
        self.log.append((self.world.now, "the coordinator dies", None))
        self._disturb(self.world.downtime + 13)

    def _on_post(self, client, event):
        self.calls.on_post(client, event)
        self.queues.on_post(client, event)

    def _settle(self):
        world = self.world
        world.run(0.1)
        world.lateness, world.steps_left = 0.0, math.inf
        for node in self.ray.nodes.values() if self._has_restarts else ():
            # A draining node gets no new agent, so only its end tells of a stopped member.
            if node.draining and any(each.stopped for each in node.processes):
                self.ray.kill(node)
                self._disturb(11)
        self._disturb(self.ray.thread_free_at - world.now)
        while self.ray.strangers and self.chance.random() < 0.9:
            self.ray.remove_stranger(0)
        for group in self.drivers.groups():
            group.safe_point_interval = group.safe_point_interval or 1.0
        self._disturb(2)
        while True:
            holds = [each.held_back_until for each in world.state.leases.values()]
            since = max(
                self.checks.changed_at, self._calm_at, *([] if self.ray.strangers else holds)
            )
            if world.now >= since + _QUIET_SECONDS:
                return
            assert world.now < _HORIZON, "it never settles"
            world.run(since + _QUIET_SECONDS - world.now + 0.01)

    def _actions(self):
        on_the_cluster = {
            self.spawn: 7,
            self.close_group: 2,
            self.add_node: 3,
            self.kill_node: 2,
            self.freeze_node: 1,
            self.drain_node: 3,
            self.kill_actor: 2,
            self.stop_actor: 0.7,
            self.remove_placement_group: 0.3,
            self.add_stranger: 1.5,
            self.remove_stranger: 0.5,
            self.add_driver: 1,
            self.disturb_driver: 1,
            self.rendezvous: 2,
            self.publish: 2,
            self.fetch: 1,
        }
        with_guests = {
            self.spawn: 3,
            self.disturb_driver: 3,
            self.rendezvous: 6,
            self.publish: 10,
            self.fetch: 10,
            self.unpublish: 2,
            self.invite: 5,
            self.join_again: 8,
            self.join_alone: 4,
            self.disturb_guest: 12,
            self.use_queue: 20,
            self.bequeath: 3,
        }
        return on_the_cluster | with_guests if self._has_guests else on_the_cluster

    def _disturb(self, seconds):
        self._calm_at = max(self._calm_at, self.world.now + seconds)

    def _any(self, choices):
        return self.chance.choice(choices) if choices else None

    def _worker(self):
        nodes = self.ray.nodes.values()
        return self._any([n for n in nodes if n is not self.head and n.condition != "killed"])

    def _driver(self):
        return self._any([d for d in self.drivers.drivers.values() if d.alive and d.attached])

    def _running_group(self):
        return self._any([group for group in self.drivers.groups() if group.ranks])

    def _ranks(self):
        """Those of a group of members or guests, whose first rank can still ask."""
        groups = [*self.drivers.groups(), *self.guests.groups.values()]
        return self._any([each.ranks for each in groups if each.ranks and each.ranks[0].is_running])

    def _clients(self):
        members = [each for group in self.drivers.groups() for each in group.ranks]
        guests = [each for each in self.guests.running() if each.is_admitted]
        return [each for each in members if each.is_running] + guests

    # Each action returns what the log shows of it.

    def doom_coordinator(self):
        """It dies within one of its next steps, which may be those in which it learns its state."""
        world = self.world
        world.steps_left = self.chance.choice((1, 3, 10, 40)) * self.chance.random()
        world.downtime = self.chance.choice((0.01, 1, 4))
        return world.steps_left, world.downtime

    def spawn(self):
        chance = self.chance
        least, more = chance.randint(1, 3), chance.choice((0, 1, 2, 5))
        options = {
            "cpus": chance.choice((0.5, 1, 1, 1, 2)),
            "gpus": chance.choice((0, 0, 0, 1)),
            "labels": chance.choices(
                (None, {"zone": "a"}, {"zone": "!a"}, {"a b": "c"}), (40, 6, 6, 1)
            )[0],
            "placement": chance.choice(("pack", "pack", "spread", "strict_spread")),
        }
        if self._has_tpus and chance.random() < 0.6:
            least, more, options = (
                2,
                2 * min(more, 2),
                {"cpus": chance.choice((0, 1)), "tpu": _SLICE},
            )
        times = {
            "resize_interval": chance.choice((0, 2)),
            "grace": chance.choice((0, 1, _LONGEST_GRACE)),
        }
        scale = Scale(least, least + more, priority=chance.randint(0, 2), **times, **options)
        if driver := self._driver():
            return driver.spawn(scale, chance.choice((0.5, 1.5, None))).id, scale

    def close_group(self):
        if group := self._any(self.drivers.groups()):
            group.close()
            return group.id

    def add_node(self):
        chance = self.chance
        if self._has_tpus and chance.random() < 0.6:
            labels = {"ray.io/tpu-topology": "2x2x2", "ray.io/tpu-pod-type": "v7x-16"}
            labels[SLICE_NAME] = f"slice{next(self.world.numbers)}"
            resources = {"CPU": 1, "TPU": 4 * self._per_chip}
            self.ray.add_node(resources | {"TPU-v7x-16-head": 1}, labels)
            self.world.after(chance.random(), self.ray.add_node, resources, labels)
            return labels
        resources = {"CPU": chance.choice((1, 2, 4)), "GPU": chance.choice((0, 0, 1, 2))}
        node = self.ray.add_node(resources, {"zone": chance.choice("ab")})
        return node.labels, resources

    def kill_node(self):
        if node := self._worker():
            self.ray.kill(node)
            self._disturb(11)
            return node.id

    def freeze_node(self):
        if node := self._worker():
            seconds = self.chance.choice((3, 13, 20))
            self.ray.freeze(node, seconds)
            self._disturb(seconds + 16 * any(each.stopped for each in node.processes))
            return node.id, seconds

    def drain_node(self):
        if node := self._worker():
            seconds = self.chance.choice((None, None, 1, 6))
            self.ray.drain(node, seconds)
            self._disturb(seconds + 11 if seconds else 0)
            return node.id, seconds

    def kill_actor(self):
        """An agent or a member."""
        if (node := self._worker()) and (process := self._any([*node.processes])):
            node.was_disturbed = True
            process.end()
            return node.id, process.pid

    def stop_actor(self):
        """With a signal."""
        if (node := self._worker()) and (process := self._any([*node.processes])):
            process.stopped = node.was_disturbed = True
            is_starting = process in self.processes.agents.values() and not process.has_answered
            self._disturb((78 if is_starting else 16) + 20 * (node.condition == "frozen"))
            return node.id, process.pid

    def remove_placement_group(self):
        """As somebody else might."""
        blocks = [each for each in self.world.state.blocks.values() if each.id in self.ray.groups]
        in_use = [each.id for each in blocks if any(m.admitted for m in each.members.values())]
        if key := self._any(
            [*in_use, *(k for k, g in self.ray.groups.items() if not g.was_placed)]
        ):
            for node in filter(None, self.ray.groups[key].nodes):
                node.was_disturbed = True
            self.ray.remove(key, is_ours=False)
            return key

    def add_stranger(self):
        node, cpus = self._worker() or self.head, self.chance.choice((1, 2))
        self.ray.add_stranger(node, [("CPU", cpus)])
        return node.id, cpus

    def remove_stranger(self):
        if self.ray.strangers:
            self.ray.remove_stranger(self.chance.randrange(len(self.ray.strangers)))

    def add_driver(self):
        return self.drivers.add().id

    def disturb_driver(self):
        driver, fault = self._driver(), self.chance.choice(("die", "close", "pause", "reset"))
        if fault == "pause":
            driver.pause(18)
            self._disturb(18 + 16 * self._has_restarts)  # Its members' nodes may lose their agents.
        elif fault == "reset" and self.world.lateness < 0.1 and driver is not self.first_driver:
            driver.presence.end()
        elif driver is not self.first_driver:
            driver.die() if fault == "die" else driver.close()
        return driver.id, fault

    def rendezvous(self):
        if group := self._running_group():
            self.calls.rendezvous(group.ranks)
            return group.id

    def publish(self):
        if ranks := self._ranks():
            self.calls.publish(ranks)
            return ranks[0].id

    def fetch(self):
        if ranks := self._ranks():
            self.calls.fetch(self.chance.choice((ranks, ranks[:1])))
            return ranks[0].id

    def unpublish(self):
        if client := self._any(self._clients()):
            self.calls.unpublish(client)
            return client.id

    def invite(self):
        """The name may be taken, by guests or by members."""
        name = self._any(["guests", "visitors", *(g.id for g in self.drivers.groups()[:1])])
        size = self.chance.randint(1, 3)
        if driver := self._driver():
            self.guests.invite(driver, name, size)
            self._disturb(6)
            return driver.id, name, size

    def join_again(self):
        if group := self._any([*self.guests.groups.values()]):
            self.guests.join_all(group)
            self._disturb(3)
            return group.terms

    def join_alone(self):
        """The rank may be taken, or too high."""
        if group := self._any([*self.guests.groups.values()]):
            rank = self.chance.randint(0, group.terms.size)
            self.guests.join(group, rank)
            self._disturb(2)
            return group.terms, rank

    def disturb_guest(self):
        fault = self.chance.choice(("leave", "leave", "kill", "kill", "vanish", "nap", "freeze"))
        if guest := self._any(self.guests.running()):
            if fault == "leave":
                guest.leave()
            elif fault in ("kill", "vanish"):
                guest.end(is_noticed=fault == "kill")
            else:
                guest.freeze(3 if fault == "nap" else 14)
            self._disturb(12 * (fault in ("vanish", "freeze")))
            return guest.id, fault

    def use_queue(self):
        """A few calls in quick succession."""
        chance = self.chance
        queue = chance.choice(("jobs", "jobs", "results"))
        clients = self._clients()
        for _ in range(chance.randint(1, 6) if clients else 0):
            call = chance.choice((self.queues.put, self.queues.take))
            call(chance.choice(clients), queue)
            if chance.random() < 0.25:
                self.world.after(0.3 * chance.random(), self.queues.cancel_any)
        return queue

    def bequeath(self):
        """As before a planned end."""
        if client := self._any(self._clients()):
            self.queues.bequeath(client, client.group.driver)
            return client.id
