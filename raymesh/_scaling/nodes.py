"""A cluster's free resources as a table, and how many members fit in it."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy

from raymesh._scaling.scale import (
    DoubledSlice,
    Scale,
    TpuSlice,
    bundle_of,
    host_resources,
    max_size,
    size_step,
    slice_resources,
    tpu_version,
)

NODE_ID = "ray.io/node-id"
SLICE_NAME = "ray.io/tpu-slice-name"
_TOPOLOGY = "ray.io/tpu-topology"
_POD_TYPE = "ray.io/tpu-pod-type"
_MOST_ON_A_NODE = 100_000  # For members that hold nothing.
_UNIT = 10_000  # Ray's resolution. Whole numbers let one CPU fit ten of 0.1.


@dataclass(frozen=True)
class NodeResources:
    id: str
    resources: Mapping[str, float]
    labels: Mapping[str, str] = field(default_factory=dict)
    foreign: Mapping[str, float] = field(default_factory=dict)
    """What other people's actors and tasks hold."""


def intact_slices(
    tpu: TpuSlice, nodes: Sequence[NodeResources]
) -> dict[tuple[str, str], list[NodeResources]]:
    """The hosts of each whole slice of this kind, by the label that selects them."""
    slices: defaultdict[tuple[str, str], list[NodeResources]] = defaultdict(list)
    whole = slice_resources(tpu)
    for node in _hosts(tpu, nodes):
        if node.resources.get("TPU", 0) >= whole:
            slices[NODE_ID, node.id].append(node)
        elif SLICE_NAME in node.labels:
            slices[SLICE_NAME, node.labels[SLICE_NAME]].append(node)
    return {
        label: hosts
        for label, hosts in slices.items()
        if sum(host.resources.get("TPU", 0) for host in hosts) == whole
    }


def counted_as_on_hosts(scale: Scale, nodes: Sequence[NodeResources]) -> Scale:
    """With a `DoubledSlice` if its hosts call for one. Raises if its sizes then don't divide."""
    if (tpu := scale.tpu) is None or isinstance(tpu, DoubledSlice):
        return scale
    if {host.resources.get("TPU") for host in _hosts(tpu, nodes)} != {2 * host_resources(tpu)}:
        return scale
    return replace(scale, tpu=DoubledSlice(tpu.accelerator_type, tpu.topology))


def members_that_fit(scale: Scale, nodes: Sequence[NodeResources]) -> int:
    table = ResourceTable(nodes, [scale])
    room = table.room(scale, table.free)
    if scale.tpu is None:
        return min(int(room.sum()), max_size(scale))
    whole = sum(room[rows].sum() >= size_step(scale) for rows in table.slices(scale.tpu))
    return min(int(whole) * size_step(scale), max_size(scale))


def shortage(scale: Scale, nodes: Sequence[NodeResources]) -> str | None:
    """Why `min` members wouldn't fit even if these nodes were idle."""
    fit = members_that_fit(
        scale, [NodeResources(node.id, node.resources, node.labels) for node in nodes]
    )
    if fit >= scale.min:
        return None
    need = f"{scale.min} members need" if scale.min > 1 else "1 member needs"
    eligible = ResourceTable(nodes, [scale]).matching(scale.labels or {})
    nodes = [node for node, matches in zip(nodes, eligible, strict=True) if matches]
    if not nodes:
        return f"{need} a node with the labels {scale.labels}; none exists"
    if scale.tpu is not None:
        kind = f"{scale.tpu.accelerator_type} {scale.tpu.topology}"
        intact = len(intact_slices(scale.tpu, nodes))
        if intact < scale.min // size_step(scale):
            return (
                f"{need} {scale.min // size_step(scale)} intact {kind} slice(s); {_exist(intact)}"
            )
    for name, amount in bundle_of(scale).items():
        total = sum(node.resources.get(name, 0) for node in nodes)
        if total < (asked := round(amount * scale.min, 4)):
            unit = name + "s" * (asked != 1) if name in ("CPU", "GPU", "TPU") else f"of {name!r}"
            return f"{need} {asked:g} {unit}; {_exist(total)}"
    apart = " on separate nodes" if scale.placement == "strict_spread" else ""
    return f"{need} {bundle_of(scale)} each{apart}; the nodes have room for {fit}"


class ResourceTable:
    """One row per node and one column per resource that somebody asks for."""

    def __init__(self, nodes: Sequence[NodeResources], scales: Sequence[Scale]) -> None:
        self._nodes = nodes
        self.row = {node.id: row for row, node in enumerate(nodes)}
        names = dict.fromkeys(name for scale in scales for name in bundle_of(scale))
        self._column = {name: column for column, name in enumerate(names)}
        amounts = [
            [node.resources.get(name, 0) - node.foreign.get(name, 0) for node in nodes]
            for name in names
        ]
        exact = numpy.rint(numpy.array(amounts, float).reshape(len(names), len(nodes)) * _UNIT)
        self.free: Any = exact.astype(numpy.int64).T
        self._labelled: dict[str, defaultdict[str | None, list[int]]] = {}
        self._slices: dict[TpuSlice, list[list[int]]] = {}

    def demand(self, scale: Scale) -> Any:
        vector = numpy.zeros(len(self._column), numpy.int64)
        for name, amount in bundle_of(scale).items():
            vector[self._column[name]] = round(amount * _UNIT)
        return vector

    def room(self, scale: Scale, free: Any, *, any_node: bool = False) -> Any:
        """How many members each row of `free` has room for. Its rows are the table's, unless
        `any_node` says that labels don't count."""
        limit = 1 if scale.placement == "strict_spread" else _MOST_ON_A_NODE
        room = numpy.full(len(free), limit)
        if scale.labels and not any_node:
            room *= self.matching(scale.labels)
        for name, amount in bundle_of(scale).items():
            numpy.minimum(room, free[:, self._column[name]] // round(amount * _UNIT), out=room)
        return numpy.maximum(room, 0, out=room)

    def matching(self, selector: Mapping[str, str]) -> Any:
        """The nodes that Ray's label selector allows: `a`, `!a`, `in(a,b)` or `!in(a,b)`."""
        allowed = numpy.ones(len(self._nodes), bool)
        for key, rule in selector.items():
            if key not in self._labelled:
                self._labelled[key] = defaultdict(list)
                for row, node in enumerate(self._nodes):
                    self._labelled[key][node.labels.get(key)].append(row)
            named = numpy.zeros_like(allowed)
            for value in rule_values(rule):
                named[self._labelled[key].get(value, [])] = True
            allowed &= ~named if rule.startswith("!") else named
        return allowed

    def slices(self, tpu: TpuSlice) -> list[list[int]]:
        if tpu not in self._slices:
            found = intact_slices(tpu, self._nodes).values()
            self._slices[tpu] = [[self.row[host.id] for host in hosts] for hosts in found]
        return self._slices[tpu]


def rule_values(rule: str) -> list[str]:
    listed = re.fullmatch(r"!?in\((.*)\)", rule)
    return [each.strip() for each in listed[1].split(",")] if listed else [rule.removeprefix("!")]


def _hosts(tpu: TpuSlice, nodes: Sequence[NodeResources]) -> list[NodeResources]:
    version = tpu_version(tpu)
    names = (version, "v5e") if version == "v5litepod" else (version,)
    return [
        node
        for node in nodes
        if node.labels.get(_TOPOLOGY) == tpu.topology
        and node.labels.get(_POD_TYPE, "").split("-")[0] in names
    ]


def _exist(amount: float) -> str:
    return f"{amount:g} exist{'s' * (amount == 1)}"
