"""The checks that `raymesh doctor` runs on a cluster."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import ray

from raymesh._accelerators import count_intel_gpus, read_binding
from raymesh._driver.group import Group
from raymesh._driver.mesh import Mesh
from raymesh._member.context import context
from raymesh._scaling.scale import Scale
from raymesh.errors import RaymeshError, TransportError
from raymesh.transport._interface import Host
from raymesh.transport._registry import available, lookup

_PAYLOAD_BYTES = 4 << 20


@dataclass(frozen=True)
class GpuProbe:
    """What a member that holds a GPU says about itself."""

    node_id: str
    address: str
    worker_id: str
    ids: tuple[str, ...]
    variable: str
    mask: str | None


@dataclass(frozen=True)
class Check:
    name: str
    outcome: Literal["passed", "skipped", "failed"]
    detail: str
    probes: tuple[GpuProbe, ...] = ()


class _SkipCheckError(Exception):
    """The cluster lacks what a check needs."""


_Finding = tuple[str, list[GpuProbe]]


class ClusterChecks:
    def __init__(self, mesh: Mesh, timeout: float) -> None:
        self._mesh = mesh
        self._timeout = timeout
        nodes = [node for node in ray.nodes() if node["Alive"]]
        self._resources = {node["NodeID"]: node["Resources"] for node in nodes}
        self._gpus = {node: int(held.get("GPU", 0)) for node, held in self._resources.items()}
        self._free_gpus = int(ray.available_resources().get("GPU", 0))
        self._everywhere: Group | None = None

    def run(self) -> Iterator[Check]:
        steps: dict[str, Callable[[], _Finding]] = {
            "nodes": self._nodes,
            "one-gpu": self._one_gpu,
            "distinct-gpus": self._distinct_gpus,
            "gpu-spread": self._gpu_spread,
            **{f"transport-{name}": partial(self._transport, name) for name in available()},
            "transport-nccl": partial(self._gpu_transport, "nccl"),
            "transport-nixl-gpu": partial(self._gpu_transport, "nixl"),
        }
        for name, step in steps.items():
            try:
                detail, probes = step()
                yield Check(name, "passed", detail, tuple(probes))
            except _SkipCheckError as missing:
                yield Check(name, "skipped", str(missing))
            except TimeoutError:
                yield Check(name, "failed", f"no answer within {self._timeout:g} s")
                self._discard_group()
            except RaymeshError as error:
                yield Check(name, "failed", str(error.args[0]))
                self._discard_group()
        self._discard_group()

    def _nodes(self) -> _Finding:
        counts = self._on_every_node().call(_count_intel).result(self._timeout)
        notes = [
            f"; dpctl counts {count} Intel GPU(s) on node {node[:8]}, Ray has {self._gpus[node]}"
            for node, count in counts
            if count and node in self._gpus
        ]
        return f"a member runs on each of {len(counts)} node(s){''.join(notes)}", []

    def _one_gpu(self) -> _Finding:
        return "a member is bound to its GPU", self._probe(1)

    def _distinct_gpus(self) -> _Finding:
        probes = self._probe(max(self._free_gpus, 2))
        return f"{len(probes)} members are bound to distinct GPUs", probes

    def _gpu_spread(self) -> _Finding:
        probes = self._probe(self._gpu_nodes(), placement="strict_spread")
        if len({probe.node_id for probe in probes}) < len(probes):
            raise RaymeshError(f"spread members share a node: {probes}")
        return f"members on {len(probes)} distinct nodes hold a GPU each", probes

    def _transport(self, name: str) -> _Finding:
        if name == "shm":  # hosts don't share memory, so this one is proved within a node
            with self._spawn(Scale(2, cpus=0, labels=self._one_node())) as pair:
                self._check_ring(pair, name, on_gpu=False)
            return "carried a tensor both ways within a node", []
        _need(2, len(self._resources), "node")
        group = self._on_every_node()
        self._check_ring(group, name, on_gpu=False)
        return f"carried a tensor around a ring of {len(group)} nodes", []

    def _gpu_transport(self, name: str) -> _Finding:
        """Every free GPU takes part, so that links within nodes and between them are tried."""
        _need(2, sum(self._gpus.values()), "GPU")
        _need(2, self._free_gpus, "free GPU")
        with self._spawn(Scale(self._free_gpus, cpus=0, gpus=1)) as group:
            self._check_ring(group, name, on_gpu=True)
            nodes = len({member.node_id for member in group})
            return f"carried a tensor around a ring of {len(group)} GPUs on {nodes} node(s)", []

    def _check_ring(self, group: Group, name: str, *, on_gpu: bool) -> None:
        reasons = group.call(_unavailable, name, on_gpu).result(self._timeout)
        for member, reason in zip(group, reasons, strict=True):
            if reason:
                raise _SkipCheckError(f"on node {member.node_id[:8]}: {reason}")
        group.call(_send_around_ring, name, on_gpu).result(self._timeout)

    def _probe(self, count: int, **options: Any) -> list[GpuProbe]:
        """Spawning is the test: it refuses a group whose bindings are wrong."""
        _need(count, sum(self._gpus.values()), "GPU")
        _need(count, self._free_gpus, "free GPU")
        with self._spawn(Scale(count, cpus=0, gpus=1, **options)) as group:
            return list(group.call(_describe, self._resources).result(self._timeout))

    def _gpu_nodes(self) -> int:
        count = sum(map(bool, self._gpus.values()))
        _need(2, count, "GPU node")
        # Ray doesn't say on which nodes the busy GPUs are, so count on the worst case.
        busy = sum(self._gpus.values()) - self._free_gpus
        for gpus in sorted(filter(None, self._gpus.values())):
            busy -= gpus
            count -= busy >= 0
        _need(2, count, "GPU node", " certain to have a free GPU")
        return count

    def _one_node(self) -> dict[str, str]:
        return {"ray.io/node-id": next(iter(self._resources))}

    def _on_every_node(self) -> Group:
        if self._everywhere is None:
            scale = Scale(len(self._resources), cpus=0, placement="strict_spread")
            self._everywhere = self._spawn(scale)
        return self._everywhere

    def _discard_group(self) -> None:
        """A failed check may leave members waiting, which must not fail the next."""
        if self._everywhere is not None:
            self._everywhere.close()
            self._everywhere = None

    def _spawn(self, scale: Scale) -> Group:
        pending = self._mesh.spawn(_CheckMember, scale=replace(scale, timeout=self._timeout))
        try:
            return pending.result(2 * self._timeout)  # for the capacity, then for the processes
        finally:
            pending.cancel()


def _need(count: int, found: int, thing: str, condition: str = "") -> None:
    if found < count:
        raise _SkipCheckError(f"needs {count} {thing}{'s' * (count > 1)}{condition}, found {found}")


class _CheckMember:
    """Holds nothing: the checks are plain functions."""


def _count_intel(_: _CheckMember) -> tuple[str, int]:
    return context().node_id, count_intel_gpus()


def _unavailable(_: _CheckMember, name: str, on_gpu: bool) -> str | None:
    if name not in available():
        return "not registered there"
    if not on_gpu:
        return available()[name]
    import torch

    me, backend = context(), lookup(name)
    if me.device.type not in backend.devices:
        return f"{name} doesn't carry {me.device.type} tensors"
    if not torch.get_device_module(me.device).is_available():
        return f"torch {torch.__version__} can't use {me.device.type}"
    return backend.probe(Host(me.address, me.device.type)).problem


def _describe(_: _CheckMember, resources: dict[str, dict[str, float]]) -> GpuProbe:
    me = context()
    ids = {"GPU": me.devices}
    binding = read_binding(ids, os.environ, resources.get(me.node_id, {}))
    worker_id = ray.get_runtime_context().get_worker_id()
    return GpuProbe(me.node_id, me.address, worker_id, binding.ids, binding.variable, binding.mask)


def _send_around_ring(_: _CheckMember, name: str, on_gpu: bool) -> None:
    import torch

    me = context()

    def payload(rank: int) -> torch.Tensor:
        data = np.random.default_rng(rank).integers(256, size=_PAYLOAD_BYTES, dtype=np.uint8)
        return torch.from_numpy(data).to(me.device if on_gpu else "cpu")

    source = (me.rank - 1) % me.size
    arriving = me.recv(source, tag=name)
    me.send(payload(me.rank), (me.rank + 1) % me.size, tag=name, transport=name).result()
    if not torch.equal(arriving.result(), payload(source)):
        raise TransportError(f"{name} delivered wrong bytes to node {me.node_id}")
