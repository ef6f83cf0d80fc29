"""A benchmark run: find or start a cluster, place the pairs, and measure every payload."""

import importlib.metadata
import math
import os
import platform
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Protocol

import ray

from raymesh._bench.members import AUTO, BenchMember, MemberPair
from raymesh._bench.payloads import DEFAULT_SIZES, Payload, parse_payload
from raymesh._bench.result import BenchResult
from raymesh._bench.row import Row, Scope
from raymesh._bench.timing import PeerFailed, TransferPath, take_turns
from raymesh._connection import joined
from raymesh._driver.mesh import Mesh, start
from raymesh._libc import require_linux
from raymesh._scaling.scale import Scale
from raymesh.errors import ConfigError, TransportError
from raymesh.testing import Cluster
from raymesh.transport._registry import available, lookup

_CPUS = 0.01  # Two members fit on a node with one CPU.
_NIXL_HINT = "nixl isn't installed on the members: pip install 'raymesh[nixl]'"


def bench(
    address: str | None = None,
    *,
    transports: Sequence[str] | str | None = None,
    sizes: Sequence[str | int] | str | None = None,
    peers: bool = False,
    hosts: bool = False,
    seconds: float = 0.25,
    progress: Callable[[str, float], object] | None = None,
) -> BenchResult:
    """Measure tensor transfers within a node and, where there are two, between nodes. Blocks.

    Uses the running Ray, else `address` or `RAY_ADDRESS`, else a local one that stays on loopback.
    With `hosts`, which needs root, it measures between two network namespaces instead.

    `transports` names back ends to force, and "auto" for the negotiated route; by default, all.
    `sizes` are like 4096, "64MiB", "1000x4KiB" or "gpt2". `peers` adds Ray's own paths. Each row
    is timed for about `seconds`. `progress(step, fraction_done)` is called as each step starts.
    """
    require_linux()
    payloads = [parse_payload(size) for size in _items(sizes, DEFAULT_SIZES, "sizes")]
    known = [AUTO, *available()]
    for_host_tensors = [name for name in known if name == AUTO or "cpu" in lookup(name).devices]
    names = _items(transports, for_host_tensors, "transports")
    if unknown := [name for name in names if name not in known]:
        raise ConfigError(f"there is no transport {unknown[0]!r}; choose from {', '.join(known)}")
    if not 0 < seconds < math.inf:
        raise ConfigError(f"seconds must be a positive number, not {seconds!r}")

    run = _BenchRun(payloads, names, peers, seconds, progress or (lambda *_: None))
    run.progress("starting Ray", 0)
    with _cluster(address, hosts, payloads, peers), start() as mesh:
        scales = _scales(hosts)
        if len(scales) == 1 and not hosts:
            run.notes.append("There is one node. To measure between two, use --address or --hosts.")
        run.steps = len(scales) * len(payloads) * (1 + peers)
        for scope, scale in scales.items():
            run.measure_scope(mesh, scope, scale)
    return BenchResult(tuple(run.rows), tuple(dict.fromkeys(run.notes)), _machine())


def _items(given: Sequence[str | int] | str | None, default: Sequence[str], what: str) -> list[str]:
    given = default if given is None else given
    items = str(given).split(",") if isinstance(given, str | int) else map(str, given)
    if unique := list(dict.fromkeys(item.strip() for item in items if item.strip())):
        return unique
    raise ConfigError(f"{what} is empty; the default is {','.join(default)}")


@contextmanager
def _cluster(
    address: str | None, hosts: bool, payloads: Sequence[Payload], peers: bool
) -> Iterator[None]:
    address = address or (None if hosts else os.environ.get("RAY_ADDRESS"))
    with ExitStack() as stack:
        if ray.is_initialized() or address not in (None, "", "local"):
            if hosts:
                raise ConfigError("hosts starts a cluster of its own, so it can't use another Ray")
        else:
            # Room for three copies, or Ray's paths would wait for it to free the last one.
            store = 2**28 + peers * 3 * max(payload.nbytes for payload in payloads)
            env = {"RAY_worker_maximum_startup_concurrency": "16"}  # Or Ray warns of many actors.
            cluster = stack.enter_context(
                Cluster(hosts=hosts, num_cpus=0 if hosts else 1, env=env, object_store_memory=store)
            )
            for _ in range(2 * hosts):
                cluster.add_node(env=env, object_store_memory=store)
            address = cluster.address
        with joined(address):
            yield


def _scales(only_between: bool) -> dict[Scope, Scale]:
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"]]
    if not nodes:
        raise ConfigError("the benchmark needs a node with a CPU, and this cluster has none")
    scales: dict[Scope, Scale] = {}
    if not only_between:
        labels = {"ray.io/node-id": nodes[0]}
        scales["within a node"] = Scale(2, cpus=_CPUS, labels=labels, timeout=60)
    if len(nodes) > 1:
        scales["between nodes"] = Scale(2, cpus=_CPUS, placement="strict_spread", timeout=60)
    return scales


class _MeasuredPair(Protocol):
    def load(self, payload: Payload) -> list[TransferPath]: ...


@dataclass
class _BenchRun:
    payloads: list[Payload]
    transports: list[str]
    peers: bool
    seconds: float
    progress: Callable[[str, float], object]
    steps: int = 1
    steps_done: int = 0
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def measure_scope(self, mesh: Mesh, scope: Scope, scale: Scale) -> None:
        self.progress(f"{scope}: starting members", self.steps_done / self.steps)
        with ExitStack() as stack:
            group = stack.enter_context(closing(mesh.spawn(BenchMember, scale=scale).result()))
            members = MemberPair(group, self.transports)
            for name, problem in members.unusable.items():
                missing = name == "nixl" and not members.has_nixl
                self.notes.append(_NIXL_HINT if missing else f"No {name} {scope}: {problem}")
            pairs: list[_MeasuredPair] = [members]
            if self.peers:
                from raymesh._bench.peers import PEERS, PeerPair

                quiet = [name for name in PEERS if name != "ray-nixl"]
                pairs += [stack.enter_context(closing(PeerPair(n, members.nodes))) for n in quiet]
            self._measure(scope, pairs)

        if self.peers and members.has_nixl:  # Alone, because its actors spin even while idle.
            with closing(PeerPair("ray-nixl", members.nodes)) as pair:
                self._measure(scope, [pair])
        elif self.peers:
            self.notes.append(_NIXL_HINT)
        order = [payload.name for payload in self.payloads]
        self.rows.sort(key=lambda row: (row.scope != "within a node", order.index(row.payload)))

    def _measure(self, scope: Scope, pairs: list[_MeasuredPair]) -> None:
        for payload in self.payloads:
            self.progress(f"{scope}: {payload.name}", self.steps_done / self.steps)
            while True:
                try:
                    paths = [path for pair in pairs for path in pair.load(payload)]
                    times = take_turns([path.run for path in paths], self.seconds)
                    changed = [p.name for p in paths if p.arrives_intact and not p.arrives_intact()]
                    break
                except PeerFailed as failure:
                    pair, why = failure.args
                    pairs.remove(pair)
                    self.notes.append(f"With {payload.name} {scope}, {why}")
            if changed:
                raise TransportError(f"{changed[0]} changed the bytes of {payload.name} {scope}")
            for path, of_path in zip(paths, times, strict=True):
                self.rows.append(self._row(scope, payload, path, of_path))
            self.steps_done += 1

    def _row(self, scope: Scope, payload: Payload, path: TransferPath, times: list[float]) -> Row:
        median = statistics.median(times)
        limits = (
            row.median_seconds
            for row in self.rows
            if (row.scope, row.payload, row.kind) == (scope, payload.name, "limit")
        )
        return Row(
            scope=scope,
            payload=payload.name,
            nbytes=payload.nbytes,
            path=path.name,
            kind=path.kind,
            reason=path.reason,
            rounds=len(times),
            median_seconds=median,
            p99_seconds=sorted(times)[math.ceil(0.99 * len(times)) - 1],
            throughput=payload.nbytes / median,
            share=next(limits, median) / median,
        )


def _machine() -> dict[str, str]:
    return {
        "platform": platform.platform(),
        "cpus": str(os.cpu_count()),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in ("raymesh", "ray", "torch")},
    }
