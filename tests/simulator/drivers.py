"""Drivers and their groups. They follow offers as `_driver/supervisor.py` does."""

from collections import Counter
from dataclasses import replace

from ray._private.label_utils import validate_label_selector
from simulator.links import Client
from simulator.processes import Process

from raymesh import RaymeshError
from raymesh import _messages as messages
from raymesh._accelerators import Binding
from raymesh._control.core import events, instructions
from raymesh._driver.lease_ledger import LeaseLedger
from raymesh._group.roster import Roster
from raymesh._scaling.scale import size_step
from raymesh.transport._net.address import Address


class Drivers:
    def __init__(self, world, ray, processes, on_clients_post=lambda _client, _event: None):
        self.world, self.ray, self.processes = world, ray, processes
        self.on_clients_post = on_clients_post
        """It is called with a member or a driver, and each post about a version or a queue."""
        self.drivers, self.members = {}, {}
        world.handlers |= {
            instructions.WatchDriver: self._watch,
            instructions.CheckPort: self._check_port,
        }

    def add(self):
        driver = SimulatedDriver(self)
        self.drivers[driver.id] = driver
        return driver

    def groups(self):
        return [g for each in self.drivers.values() if each.alive for g in each.groups.values()]

    def _check_port(self, check):
        """A host that has vanished refuses nothing."""
        if not self.members[check.member.id].process.alive and self.world.chance.random() < 0.5:
            self.world.after(0.05, self.world.tell, events.MemberEnded(check.member.id))

    def _watch(self, watch):
        missing = events.DriverMissing(watch.arrival.driver, watch.attachment)
        watch.arrival.presence.watch(self.world.step, missing)


class SimulatedDriver(Client):
    def __init__(self, models):
        self.models, self.world = models, models.world
        self.id = f"driver{next(self.world.numbers)}"
        self.groups, self.alive, self.attached = {}, True, False
        self.paused_until = 0.0
        self.address = Address(self.id, "head", 1)
        self._ledger = LeaseLedger()
        self.world.links.add(self)
        self.world.links.hearing_all[self.id] = None
        self._attach(is_first=True)
        self._renew()

    @property
    def is_running(self):
        return self.alive and self.world.now >= self.paused_until

    @property
    def has_ended(self):
        return not self.alive

    def on_answer(self, question, outcome):
        if not isinstance(outcome, RaymeshError):
            self._ledger.on_answer(question, outcome)

    def report(self):
        self.world.after(0, self._attach, not self.attached)
        return self._ledger.report([]) if self.attached else ()

    def spawn(self, scale, safe_point_interval):
        group = SimulatedMembership(self, scale, safe_point_interval)
        self.groups[group.id] = group
        return group

    def pause(self, seconds):
        self.paused_until = self.world.now + seconds
        self.world.links.pause(self.id, self.paused_until)

    def die(self):
        self.alive = False
        self.presence.end()
        self.world.links.break_link(self.id)
        for group in self.groups.values():
            group.end()

    def close(self):
        self.world.ask(self.id, messages.Detach(), lambda _: self.die())

    def _attach(self, is_first):
        self.presence = Process(self.world)
        arrival = messages.DriverArrival(self.id, self.id, self.presence, is_first)
        ticket = self.world.links.ticket_for(self.id, arrival, self._on_attached)
        if ticket in self.world.links.unanswered:
            self.world.tell(events.Attach(ticket, arrival))

    def _on_attached(self, accepted):
        if accepted and not self.attached:
            self.attached = True
            self.world.ask(self.id, messages.DriverListening(self.address))

    def _renew(self):
        if self.alive:
            if self.attached and self.world.now >= self.paused_until:
                if self.world.links.is_given_up(self.id):
                    return self.die()  # Its link says that it was given up.
                safe_points = {key: group.safe_points for key, group in self.groups.items()}
                self.world.send(self.id, messages.Renewal(safe_points))
            self.world.after(messages.RENEW_INTERVAL, self._renew)

    def on_post(self, event):
        if not self.alive:
            return
        self._ledger.on_notice(event)
        if isinstance(event, messages.Loss):
            for key in event.reasons:
                member = self.models.members.get(key)
                if member and member.group.driver is self:
                    member.lose(planned=event.planned)
        elif isinstance(event, messages.PresenceLost):
            self._attach(is_first=False)
        elif not isinstance(event, messages.SlotOffer | messages.Refusal):
            self.models.on_clients_post(self, event)
        elif group := self.groups.get(event.lease):
            if isinstance(event, messages.Refusal):
                is_invalid = validate_label_selector(group.scale.labels)
                assert is_invalid or self.world.survives_exceptions, "a valid Scale is refused"
                group.refusal = event.error
                group.close()
            else:
                group.on_offer(event)


class SimulatedMembership:
    """A group."""

    def __init__(self, driver, scale, safe_point_interval):
        self.driver, self.world, self.scale = driver, driver.world, scale
        self.id = f"group{next(self.world.numbers)}"
        self.safe_point_interval, self.safe_points = safe_point_interval, 0
        self.offer = messages.SlotOffer(self.id, (), None)
        self.generation, self.ranks = None, []
        self.in_slots, self.refusal = {}, None
        self.is_open, self._is_moving, self._is_reconciling = True, False, False
        request = messages.LeaseRequest(self.id, self.id, scale)
        self.world.ask(driver.id, request, self._on_request)
        self.world.after(1.0, self._safe_point)

    def on_offer(self, offer):
        self.offer = offer
        if offer.tpu != self.scale.tpu and offer.tpu:
            self.scale = replace(self.scale, tpu=offer.tpu)
        self.reconcile_soon()

    def reconcile_soon(self):
        if not self._is_reconciling:
            self._is_reconciling = True
            self.world.after(0.001 + 2e-5 * len(self.in_slots), self._reconcile)

    def close(self):
        self.world.ask(self.driver.id, messages.CancelLease(self.id))
        self.driver.groups.pop(self.id, None)
        self.end()

    def end(self):
        self.is_open = False
        for member in list(self.in_slots.values()):
            member.lose(planned=True)

    def next_ranks(self):
        members = [self.in_slots.get(slot.id) for slot in self.offer.slots]
        ready = [each for each in members if each and each.is_ready]
        if self.scale.tpu:
            filled = Counter(each.slot.block for each in ready)
            ready = [each for each in ready if filled[each.slot.block] == size_step(self.scale)]
        return sorted(ready, key=lambda each: each.process.pid)

    def _on_request(self, outcome):
        if isinstance(outcome, RaymeshError):
            self.close()

    def _reconcile(self):
        self._is_reconciling = False
        if not self.is_open:
            return
        slots = {slot.id: slot for slot in (*self.offer.slots, *self.offer.standby)}
        for key, member in list(self.in_slots.items()):
            if key not in slots and not member.is_admitted:
                member.lose(planned=True)
        for key, slot in slots.items():
            if key not in self.in_slots:
                self.in_slots[key] = SimulatedMember(self, slot)
        if self.generation is None:
            members = [self.in_slots[slot.id] for slot in self.offer.slots]
            if len(members) >= self.scale.min and all(each.has_joined for each in members):
                self._enter(members)
                for member in members:
                    member.construct()

    def _safe_point(self):
        if not self.is_open:
            return
        self.world.after(self.safe_point_interval or 2.0, self._safe_point)
        is_paused = self.world.now < self.driver.paused_until
        if self.generation is None or is_paused or self._is_moving or not self.safe_point_interval:
            return
        self.safe_points += 1
        ranks = self.next_ranks()
        if not all(each.is_ready or each.is_lost for each in self.ranks):
            return
        if ranks != self.ranks and len(ranks) >= max(self.scale.min, self.offer.awaited):
            staying = set(ranks)
            leavers = [each.id for each in self.ranks if not (each.is_lost or each in staying)]
            if leavers and self.offer.draining:
                self._is_moving = True
                hand_over = messages.HandOver(leavers)
                self.world.ask(self.driver.id, hand_over, lambda _: self._advance(ranks))
            else:
                self._advance(ranks)

    def _advance(self, ranks):
        self._is_moving = False
        if self.is_open and ranks == self.next_ranks():
            staying = set(ranks)
            for member in [each for each in self.ranks if each not in staying]:
                member.lose(planned=True)
            self._enter(ranks)

    def _enter(self, ranks):
        self.generation = 0 if self.generation is None else self.generation + 1
        self.ranks = sorted(ranks, key=lambda each: each.process.pid)
        for rank, member in enumerate(self.ranks):
            member.is_admitted, member.address = True, member.address._replace(rank=rank)
        addresses = tuple(each.address for each in self.ranks)
        nodes = tuple(each.slot.node_id for each in self.ranks)
        roster = Roster(self.generation, addresses, (1,) * len(nodes), nodes)
        self.world.ask(self.driver.id, messages.NewGeneration(self.id, roster))


class SimulatedMember(Client):
    def __init__(self, group, slot):
        self.group, self.slot, self.world, self.models = (
            group,
            slot,
            group.world,
            group.driver.models,
        )
        self.process = Process(self.world)
        self.id = f"member{self.process.pid}"
        self.address = Address(self.id, slot.node_id, 1, group.id)
        self.has_joined = self.is_ready = self.is_admitted = self.is_lost = False
        self.models.members[self.id] = self
        self.world.links.add(self)
        self.process.watch(self.lose)
        self.world.after(self.world.latency(), self._place)

    @property
    def is_running(self):
        process = self.process
        is_there = process.node is None or process.node.condition == "running"
        return process.alive and not (process.stopped and self.has_joined) and is_there

    @property
    def has_ended(self):
        return not self.process.alive

    def construct(self):
        self._later(self.world.chance.uniform(0.01, 0.5), self._be_ready)

    def lose(self, planned=False):
        if not self.is_lost:
            self.is_lost = True
            del self.group.in_slots[self.slot.id]
            loss = messages.Loss({self.id: "its driver said so"}, planned)
            self.world.ask(self.group.driver.id, loss)
            self.world.after(self.world.latency(), self.models.processes.kill, self.process)
            self.group.reconcile_soon()

    def on_post(self, event):
        self.models.on_clients_post(self, event)

    def _place(self):
        """It runs wherever its bundle is by now, once that is free."""
        placement_group, process = self.models.ray.groups.get(self.slot.block), self.process
        if placement_group is None or not process.alive:
            return process.end()
        node = placement_group.nodes[self.slot.bundle]
        earlier = placement_group.actors.get(self.slot.bundle)
        if node is None or node.draining or (earlier and earlier.alive):
            return self.world.after(0.5, self._place)
        placement_group.actors[self.slot.bundle] = process
        process.node, node.processes[process] = node, None
        self._later(self.world.chance.uniform(0.2, 1.0), self._join)

    def _later(self, delay, function):
        self.world.after(delay, self.models.ray.once_running, self.process.node, function)

    def _join(self):
        if self.process.alive:
            facts = messages.MemberFacts(
                "mesh", self.address, self.slot.node_id, self.process.pid, Binding()
            )
            arrival = messages.MemberArrival(self.group.id, self.slot.id, facts, self.process)
            self.world.ask(self.id, arrival, self._on_joined)

    def _on_joined(self, outcome):
        if isinstance(outcome, RaymeshError):
            return self.lose(planned=True)
        self.has_joined = True
        if self.group.generation is None:
            self.group.reconcile_soon()
        else:
            self.construct()

    def _be_ready(self):
        if self.process.alive:
            self.is_ready = True
            self.world.links.declare(self.id, messages.MemberReady())
