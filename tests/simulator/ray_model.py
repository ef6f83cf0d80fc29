"""Ray's nodes and placement groups, with the behaviour that makes them hard to build on.

A dead node is listed for another 14 s, and draws placements that fail. Free resources are known
only for the whole cluster, and late. A freed slot goes to the newest pending group, on any node
that fits. A dead node's bundles are placed again without a word.
"""

from collections import Counter

from ray._private.label_utils import validate_label_selector

from raymesh._control.core import events, instructions
from raymesh._control.core.nodes import is_quiet
from raymesh._scaling.nodes import NODE_ID, NodeResources, rule_values

DETECTION_SECONDS = 14.0
_LAG = 0.4
_PLACING_SECONDS = 0.001
_RETRY_SECONDS = 1.0


class SimulatedNode:
    def __init__(self, key, resources, labels):
        self.id, self.resources, self.labels = key, resources, {**labels, NODE_ID: key}
        self.free = dict(resources)
        self.condition = "running"
        """Or `frozen`, or `killed`."""
        self.listed = True
        self.draining = self.was_disturbed = False
        self.processes = {}
        self.groups = {}
        self.deferred = []
        """What happens once it thaws."""

    def room(self, bundle, free=None):
        free = self.free if free is None else free
        return int(min((free.get(name, 0) + 1e-9) // amount for name, amount in bundle))

    def matches(self, selector):
        return all(
            (self.labels.get(key) in rule_values(rule)) != rule.startswith("!")
            for key, rule in selector
        )


class SimulatedGroup:
    """A placement group."""

    def __init__(self, key, request, driver):
        self.id, self.request, self.driver = key, request, driver
        self.nodes = [None] * request.members
        self.actors = {}
        self.was_placed = self.has_lost_a_node = False


class RayModel:
    def __init__(self, world, *, shuffles=True):
        self.world, self.shuffles = world, shuffles
        self.nodes, self.groups, self.strangers = {}, {}, []
        self.removed, self._pending, self._with_room = {}, {}, {}
        self._free = Counter()
        self._joined, self._died, self._drained = [], [], {}
        self._known = set()
        self.thread_free_at = self._placer_free_at = 0.0
        self._scheduling = self._reading = self._wants_read = False
        self._read_number = 0
        world.handlers |= {
            instructions.CreateBlock: lambda each: self._in_turn(self._create, each),
            instructions.RemoveBlock: lambda each: self._in_turn(self.remove, each.block),
            instructions.FindBlocks: lambda _: self._in_turn(self._find, None),
            instructions.LocateBlock: self._locate,
            instructions.ReadNodes: self._read_soon,
        }
        world.on_return.append(self._read_anew)
        world.after(0, self._read, 0)

    # What happens to the cluster

    def add_node(self, resources, labels=None):
        resources = {"memory": 1e6, **resources}
        node = SimulatedNode(f"node{len(self.nodes)}", resources, labels or {})
        self.nodes[node.id] = self._with_room[node.id] = node
        self._joined.append(node)
        self._free.update(resources)
        self._schedule_soon()
        return node

    def kill(self, node):
        if node.condition != "killed":
            node.condition, node.was_disturbed = "killed", True
            for process in list(node.processes):
                process.end(self.world.chance.uniform(0.03, 2))
            self.world.after(DETECTION_SECONDS, self._unlist, node)

    def freeze(self, node, seconds):
        if node.condition == "running":
            node.condition, node.was_disturbed = "frozen", True
            self.world.after(seconds, self._thaw, node)

    def drain(self, node, seconds):
        if not node.draining:
            node.draining = node.was_disturbed = True
            self._drained[node.id] = seconds and self.world.now + seconds
            if seconds:
                self.world.after(seconds, self.kill, node)

    def add_stranger(self, node, bundle):
        if node.condition == "running" and node.room(bundle):
            self.strangers.append((node, bundle))
            self._reserve(node, bundle, 1)

    def remove_stranger(self, index):
        self._reserve(*self.strangers.pop(index), -1)

    def once_running(self, node, function, *args):
        if node.condition == "running":
            function(*args)
        elif node.condition == "frozen":
            node.deferred.append((function, args))

    def _thaw(self, node):
        if node.condition == "frozen":
            node.condition, deferred, node.deferred = "running", node.deferred, []
            for function, args in deferred:
                function(*args)

    def _unlist(self, node):
        node.listed = False
        self._died.append(node.id)
        self._with_room.pop(node.id, None)
        self._free.subtract(node.free)
        for process in list(node.processes):  # Those that were sent there after its death.
            process.end(0)
        for group in node.groups:
            if group.id in self.groups:
                group.nodes = [None if each is node else each for each in group.nodes]
                group.has_lost_a_node, self._pending[group] = True, None
        self._schedule_soon()

    # Placement groups

    def _in_turn(self, function, argument):
        start = max(self.thread_free_at, self.world.now)
        self.thread_free_at = start + (self.world.latency() if self.shuffles else _PLACING_SECONDS)
        self.world.after(
            self.thread_free_at - self.world.now, self.world.in_this_life(function), argument
        )

    def _create(self, create):
        if problem := validate_label_selector(dict(create.request.selector)):
            return self.world.tell(events.BlockRefused(create.block, problem))
        group = self.groups[create.block] = SimulatedGroup(*create)
        self._pending[group] = None
        self._schedule_soon()

    def remove(self, key, is_ours=True):
        if group := self.groups.pop(key, None):
            self.removed[key] = group
            self._pending.pop(group, None)
            for actor in list(group.actors.values()):
                actor.end(0.03)
            for node in filter(None, group.nodes):
                node.groups.pop(group, None)
                self._reserve(node, group.request.bundle, -1)
        # Only those who wait for a pending group hear that somebody else has removed it.
        if is_ours or not (group and group.was_placed):
            self.world.tell(events.BlockRemoved(key))

    def _reserve(self, node, bundle, sign):
        if not node.listed:
            return
        for name, amount in bundle:
            node.free[name] -= sign * amount
        self.world.after(_LAG, self._free.subtract, {name: sign * each for name, each in bundle})
        if sign < 0:
            self._with_room[node.id] = node
            self._schedule_soon()
        elif not (self.shuffles or node.free["CPU"]):
            del self._with_room[node.id]

    def _schedule_soon(self, delay=0.002):
        if not self._scheduling:
            self._scheduling = True
            self.world.after(delay if self.shuffles else 10 * delay, self._schedule)

    def _schedule(self):
        self._scheduling, failed, retry = False, set(), False
        for group in reversed(list(self._pending)):
            if group.request in failed and not group.was_placed:
                continue
            chosen = self._choose(group)
            if chosen is None or any(node.condition != "running" for node in chosen):
                retry |= chosen is not None
                failed.update([] if group.was_placed else [group.request])
                continue
            for bundle in [index for index, node in enumerate(group.nodes) if node is None]:
                node = group.nodes[bundle] = chosen.pop()
                node.groups[group] = None
                self._reserve(node, group.request.bundle, 1)
            del self._pending[group]
            if not group.was_placed:
                group.was_placed = True
                self._placer_free_at = max(self._placer_free_at, self.world.now) + _PLACING_SECONDS
                self.world.after(self._placer_free_at - self.world.now, self._report, group)
        if retry:
            self.world.after(_RETRY_SECONDS, self._schedule_soon)

    def _choose(self, group):
        request, chosen, wanted = group.request, [], group.nodes.count(None)
        nodes = self._with_room.values()
        if self.shuffles:
            nodes = self.world.chance.sample([*nodes], len(nodes))
        for node in nodes:
            if not node.draining and (room := node.room(request.bundle)):
                if request.strategy == "STRICT_SPREAD":
                    room = node not in group.nodes
                if node.matches(request.selector):
                    chosen += [node] * min(room, wanted - len(chosen))
                if len(chosen) == wanted:
                    return chosen
        return None

    def _locate(self, locate):
        if locate.block in self.groups:
            self._report(self.groups[locate.block])
        else:
            self.world.tell(events.BlockRemoved(locate.block))

    def _find(self, _):
        groups = self.groups.values()
        found = [events.FoundBlock(each.driver, _placing(each), each.request) for each in groups]
        self.world.tell(events.BlocksFound(found))

    def _report(self, group):
        self.world.tell(_placing(group))

    # Readings, one at a time

    def _read_anew(self):
        self._joined, self._died, self._known = [*self.nodes.values()], [], set()
        self._drained = {key: None for key, node in self.nodes.items() if node.draining}
        self._read_number += 1
        self._reading = False
        self.world.after(0, self._read, self._read_number)

    def _read_soon(self, _):
        self._wants_read = True
        if not self._reading:
            self.world.after(0.01, self._read, self._read_number)

    def _read(self, number):
        if number != self._read_number or self.world.has_exited or self.world.is_down:
            return
        self._read_number += 1
        self._reading, self._wants_read = True, False
        joined = [
            (NodeResources(n.id, n.resources, n.labels), n.id) for n in self._joined if n.listed
        ]
        self._known.update(facts.id for facts, _ in joined)
        died = [key for key in self._died if key in self._known]
        draining = {key: at for key, at in self._drained.items() if self.nodes[key].listed}
        self._joined, self._died, self._drained = [], [], {}
        event = events.NodesRead(self.world.now, joined, died, draining, dict(self._free))
        self.world.after(self.world.latency(), self.world.in_this_life(self._deliver), event)

    def _deliver(self, event):
        self.world.step(event)
        self._reading = False
        interval = 1.9 if is_quiet(self.world.state) else 1.0
        self.world.after(0.05 if self._wants_read else interval, self._read, self._read_number)


def _placing(group):
    nodes = tuple(node.id if node else "" for node in group.nodes)
    return events.BlockPlaced(group.id, group.id, nodes)
