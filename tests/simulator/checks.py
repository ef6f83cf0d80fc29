"""What must hold after each event, and once a history has settled."""

from collections import Counter

from raymesh._control.core import events, instructions
from raymesh._messages import HeldLeases, LeaseRequest, SlotOffer
from raymesh._scaling.nodes import SLICE_NAME
from raymesh._scaling.scale import bundle_of, size_step


class Checks:
    """Judges the core by its instructions, and by what it has been told."""

    def __init__(self, world, ray, members):
        self.world, self.ray, self.members = world, ray, members
        self.changed_at = 0.0
        """When a group last gained or lost something."""
        self._offers, self._owners, self._shrunk_at = {}, {}, {}
        self._closed_nodes, self._released = set(), set()

    def observe(self, event, instructed):
        if type(event) is events.NodesRead:
            self._closed_nodes.update(event.died, event.draining)
        elif type(event) is events.BlockPlaced and event.block in self.world.state.blocks:
            self._owners[event.block] = self.world.state.blocks[event.block].lease.id
        elif type(event) is events.Received and type(event.message) is HeldLeases:
            for held in event.message.leases:  # A later offer may have been lost.
                slots = [slot.id for slot in held.offer.slots if slot.block not in self._released]
                self._offers[held.offer.lease] = slots
        elif type(event) is events.Received and type(event.message) is LeaseRequest:
            self._offers.pop(event.message.lease, None)  # Its first answer may have been lost.
        for instruction in instructed:
            kind = type(instruction)
            if kind is instructions.Post and type(instruction.event) is SlotOffer:
                self._offer(instruction.event)
            elif kind is instructions.Record and instruction.action == "shrink":
                self._shrink(instruction.subject, instruction.reason.split()[0])
            elif kind is instructions.Record and instruction.action == "lose":
                node = self.ray.nodes.get(instruction.subject)
                assert node is None or node.was_disturbed, "a healthy node is given up"
            elif kind is instructions.PostToAll:
                self._loss(instruction.event)
            elif kind is instructions.RemoveBlock and instruction.block in self._owners:
                self.changed_at = self.world.now
                self._released.add(instruction.block)
        if type(event) is events.BlockPlaced and instructed and event.block in self._owners:
            self.changed_at = self.world.now

    def _offer(self, offer):
        self.changed_at = self.world.now
        lease = self.world.state.leases[offer.lease]
        scale, before = lease.scale, self._offers.get(offer.lease, [])
        slots = self._offers[offer.lease] = [slot.id for slot in (*offer.slots, *offer.standby)]
        assert len({slot[:2] for slot in slots}) == len(slots), "a slot is given twice"
        assert len(slots) <= scale.max, "a group is offered more than its maximum"
        for block, _, node in slots:
            assert self._owners[block] == offer.lease, "a slot is given twice"
            assert block in self.world.state.blocks, "a slot is given after its release"
            assert node not in self._closed_nodes or lease.touched, "a slot is on a closed node"
            assert self.ray.nodes[node].matches((scale.labels or {}).items()), "wrong labels"
        if scale.placement == "strict_spread":
            assert len({slot[2] for slot in slots}) == len(slots), "two members share a node"
        if scale.tpu:
            assert len(offer.slots) % size_step(scale) == 0, "part of a slice is offered"
        if len(slots) < scale.min and lease.members and not lease.expired:
            shaken = {each[0] for each in before if self._was_disturbed(each)}  # They go whole.
            taken = [each for each in before if each not in slots and each[0] not in shaken]
            assert not taken, "a minimum was taken"

    def _was_disturbed(self, slot):
        nodes = [slot[2]]
        if group := self.ray.groups.get(slot[0]) or self.ray.removed.get(slot[0]):
            if group.has_lost_a_node and group.request.strategy == "STRICT_SPREAD":
                return True  # Ray may have moved that bundle next to one of the group's extras.
            nodes += [node and node.id for node in group.nodes]
        return any(node is None or self.ray.nodes[node].was_disturbed for node in nodes)

    def _shrink(self, victim, taker):
        self._shrunk_at.setdefault(victim, self.world.now)
        ours, theirs = (self.world.state.groups[name] for name in (victim, taker))
        # Its offer doesn't yet show what this step has brought.
        lacks_minimum = len(self._offers.get(taker, ())) < theirs.scale.min or any(
            map(self._was_disturbed, self._offers[taker])
        )
        comes_first = theirs.scale.priority > ours.scale.priority
        assert lacks_minimum or comes_first, "a group takes from one of no lower priority"

    def _loss(self, loss):
        self.changed_at = self.world.now
        for member, reason in loss.reasons.items():
            if reason.startswith(("its placement group was removed", "its node is gone")):
                slot = self.members[member].slot.id
                assert self._was_disturbed(slot), "a healthy member is replaced"
            elif reason == "its group was closed" and member in self.members:
                assert not self.members[member].group.is_open, "a healthy member is replaced"
            elif "after the grace period" in reason:
                group = self.members[member].group
                waited = self.world.now - self._shrunk_at[group.id]
                assert waited >= group.scale.grace - 1e-9, "members are taken without their grace"


def check_indexes(state):
    """The core's running counts and indexes, against the same worked out anew."""
    reserved = Counter()
    for lease in state.leases.values():
        blocks = [*lease.kept, *lease.fresh]
        assert lease.held == sum(len(block.usable) for block in blocks)
        listed = {key for block in lease.kept if block not in lease.revoked for key in block.usable}
        assert listed == {*lease.offered, *lease.spare}
        assert len(listed) == len(lease.offered) + len(lease.spare)
        assert {*lease.broken} == {
            block for block in blocks if block.usable != {k: k[2] for k in block.slots}
        }
        assert lease.members.keys() == {key for block in blocks for key in block.members}
        reserved.update((node, block) for block in blocks for node in {*block.nodes})
    held = {(key, block) for key, node in state.nodes.items() for block in node.blocks}
    assert held == {each for each in reserved if each[0] in state.nodes}


def check_settled(world, ray, groups):
    """Every group has what it is due, by Ray's real state, and has members in it."""
    state = world.state
    waiting = [question for _, question in world.links.unanswered.values()]
    assert not waiting, f"nobody answers {waiting[0]}"
    assert state.learning.is_over, "a report is awaited for ever"
    assert state.leases.keys() == {group.id for group in groups}, "a lease outlives its group"
    for group in groups:
        lease, scale = state.leases[group.id], group.scale
        if lease.held >= scale.min:
            assert len(group.ranks) == min(lease.held, scale.max), "a group hasn't its size"
            for member in group.ranks:
                node = member.process.node
                assert member.process.alive and not member.process.stopped, "a rank is dead"
                assert node.condition == "running" and not node.draining, "a rank's node is going"
        if lease.held < scale.max and not ray.strangers:
            needed = max(scale.min - lease.held, size_step(scale))
            due = "minimum" if lease.held < scale.min else "priority"
            assert _room_for(state, ray, lease) < needed, f"a group is denied its {due}"


def _room_for(state, ray, lease):
    scale = lease.scale
    nodes = [n for n in ray.nodes.values() if n.condition == "running" and not n.draining]
    free = {node.id: Counter(node.free) for node in nodes}
    for other in state.leases.values():
        if other is lease or (lease.held >= scale.min and other.scale.priority >= scale.priority):
            continue
        guaranteed = 0
        for block in other.kept:
            for node in block.usable.values() if guaranteed >= other.scale.min else ():
                free[node].update(bundle_of(other.scale))
            guaranteed += len(block.usable)
    bundle = [*bundle_of(scale).items()] or [("memory", 1)]
    nodes = [node for node in nodes if node.matches((scale.labels or {}).items())]
    rooms = {node: node.room(bundle, free[node.id]) for node in nodes}
    if scale.tpu:
        slices = Counter()
        for node, room in rooms.items():
            slices[node.labels.get(SLICE_NAME)] += room
        return sum(size_step(scale) for room in slices.values() if room >= size_step(scale))
    if scale.placement == "strict_spread":
        return sum(room > 0 and node.id not in lease.slot_on for node, room in rooms.items())
    return sum(rooms.values())


def check_nothing_left(world, ray, processes):
    state = world.state
    assert world.has_exited, "the coordinator outlives its last driver"
    assert not ray.groups, "a placement group is leaked"
    assert not [each for node in ray.nodes.values() for each in node.processes], (
        "an actor is leaked"
    )
    assert not (world.links.open or processes.agents), "a link or an agent is leaked"
    assert not world.links.unanswered, "a question is never answered"
    lasting = {"loss", "key", "granted", "closing"}
    assert {name for name, table in world.notes.items() if table} <= lasting, "a note is leaked"
    records = state.leases, state.groups, state.blocks, state.members, state.unconfirmed
    records += state.removing, state.invitations, state.guests, state.queues._waiters
    assert not any((*records, *state.queues.report())), "a record is leaked"
    for key in state.directory._keys.values():
        assert not (key.versions or key.reads or key.waiting or key.users), "a version is leaked"
    for node in state.nodes.values():
        assert not (node.members or node.blocks or node.port_waits), "a record is leaked"
        assert not any(round(amount, 6) for amount in node.reserved.values())
