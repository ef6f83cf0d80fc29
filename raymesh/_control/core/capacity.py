"""The nodes that leases can use, as one rebalancing sees them."""

import functools
from collections import defaultdict
from collections.abc import Hashable

from raymesh._control.core.state import CoordinatorState
from raymesh._scaling.nodes import NodeResources, shortage
from raymesh._scaling.scale import Scale, bundle_of, shape_of


class Capacity:
    def __init__(self, state: CoordinatorState) -> None:
        self._state = state
        self._shortages: dict[Hashable, str] = {}

    @functools.cached_property
    def nodes(self) -> list[NodeResources]:
        """Those that are neither lost nor draining. Nobody can reserve more on a silent one.

        Ray only tells what is free in the whole cluster, so other people's share is spread over
        the room that we haven't had. If it moved back into what we give up, leases would take turns
        at being owed, and none would be served.
        """
        unplaced, unusable, nodes = dict(self._state.foreign), self._unusable(), []
        for key, node in self._state.nodes.items():
            if node.health == "lost" or node.draining:
                continue
            facts, is_silent = node.facts, node.health == "silent"
            if unplaced or is_silent or key in unusable:
                foreign, ours = unusable[key], node.reserved if is_silent else node.most_reserved
                for name in facts.resources if is_silent else list(unplaced):
                    share = max(facts.resources.get(name, 0) - ours.get(name, 0), 0)
                    if not is_silent:
                        share = min(share, unplaced[name])
                        if (left := unplaced.pop(name) - share) > 0:
                            unplaced[name] = left
                    foreign[name] += share
                facts = NodeResources(key, facts.resources, facts.labels, foreign)
            nodes.append(facts)
        return nodes

    @functools.cached_property
    def without_chips(self) -> set[str]:
        """The nodes that are unhealthy, or on which a lease holds TPUs."""
        holders = [lease for lease in self._state.leases.values() if lease.scale.tpu]
        blocks = [block for lease in holders for block in (*lease.kept, *lease.fresh)]
        # Ray gives a bundle that waits for a new node an empty id, which no selector may name.
        held = (node for block in blocks for node in block.nodes if node)
        return {*self._state.unhealthy, *held}

    def shortage(self, scale: Scale) -> str:
        if (name := (shape_of(scale), scale.min)) not in self._shortages:
            reason = shortage(scale, self.nodes) or (
                f"it needs {scale.min} x {bundle_of(scale)}, and others hold what is missing"
            )
            if any(node.draining for node in self._state.nodes.values()):
                reason += ", apart from draining nodes"
            self._shortages[name] = reason
        return self._shortages[name]

    def _unusable(self) -> defaultdict[str, defaultdict[str, float]]:
        """By node, what is reserved in slots that can hold no member."""
        amounts: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        for lease in self._state.leases.values():
            for block in lease.broken:
                for *_, node in block.unusable:
                    for name, amount in block.request.bundle:
                        amounts[node][name] += amount
        return amounts
