"""The test cluster, as its creator sees it."""

import ipaddress
import json
import os
import selectors
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from raymesh._libc import require_linux
from raymesh.errors import ConfigError, RaymeshError
from raymesh.testing import _network, _processes
from raymesh.testing._environment import head_environment, node_environment
from raymesh.transport._net import tls

_START_TIMEOUT = 180.0


@dataclass(frozen=True)
class Node:
    """A node of a test cluster: Ray's id for it, and its IP address."""

    node_id: str
    address: str


class Cluster:
    """A Ray cluster on this machine that contacts nothing outside and leaves nothing behind.

    The head starts at once, with the options of `add_node`, and `address` is what to pass to
    `raymesh.start`. With `hosts=True`, which needs root, each added node has its own network
    namespace and /dev/shm; the head shares the caller's. Process ids are the same everywhere.

    Nodes send no DNS query unless their `env` resets `RES_OPTIONS`, and the head's processes have a
    temporary home directory. If this process has no Ray token, one is put in `RAY_AUTH_TOKEN`.
    """

    def __init__(self, *, hosts: bool = False, **head_node_options: Any) -> None:
        require_linux()
        self._network = _network.HostNetwork() if hosts else None
        self._supervisors: list[subprocess.Popen[bytes]] = []
        self._hosts: dict[Node, int] = {}
        self._head_address = ""
        self._closed = False
        self._lock = threading.Lock()  # Nodes that start together pick the same socket names.
        if self._network:
            self._network.create()
        # Ray's socket paths have room for a short prefix only, which $TMPDIR may not be.
        self._directory = Path(tempfile.mkdtemp(prefix="raymesh-", dir="/tmp"))
        defaults: dict[str, Any] = {
            "include_dashboard": False,
            "dashboard_port": 0,
            "no_monitor": True,
        }
        env = head_environment(self._directory) | dict(head_node_options.pop("env", None) or {})
        try:
            self.head = self.add_node(env=env, **defaults | head_node_options)
            # A driver's Ray would swap a plain 127.0.0.1 for the address of the default route.
            self.address = self._head_address.replace("127.0.0.1", "[::ffff:127.0.0.1]")
            if tls.is_on_in_ray():
                _check_certificate(self.address)
        except BaseException:
            self.close()
            raise

    def add_node(
        self,
        num_cpus: int = 1,
        num_gpus: int = 0,
        resources: Mapping[str, float] | None = None,
        labels: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        **ray_options: Any,
    ) -> Node:
        """Start a node, and return once Ray knows it.

        `env` holds for all its processes, from before Ray is imported. `ray_options`, such as
        `object_store_memory`, go to `ray.cluster_utils.Cluster.add_node`.
        """
        resources = {"TPU": 0} | dict(resources or {})  # A detected TPU makes Ray ask for metadata.
        with self._lock:
            if self._closed:
                raise ConfigError("this cluster is closed")
            host = len(self._supervisors) + 1
            address = self._network.address(host) if self._network else "127.0.0.1"
            options = {
                "num_cpus": num_cpus,
                "num_gpus": num_gpus,
                "resources": resources,
                "labels": dict(labels or {}),
                "node_ip_address": address,
                "dashboard_agent_listen_port": 0,
                **ray_options,
            }
            environment = node_environment(self._directory, env or {}, tpu=bool(resources["TPU"]))
            answer = self._start(host, options, environment)
            self._head_address = answer["head"]
            node = Node(answer["node_id"], address)
            self._hosts[node] = host
            return node

    def kill_node(self, node: Node) -> None:
        """SIGKILL every process of the node, workers included."""
        _processes.kill(self._supervisor(node))

    def freeze_node(self, node: Node) -> None:
        """SIGSTOP every process of the node. Its sockets stay open."""
        _processes.freeze(self._supervisor(node))

    def thaw_node(self, node: Node) -> None:
        _processes.thaw(self._supervisor(node))

    def cut_node(self, node: Node) -> None:
        """Drop every packet to and from the node. Needs `hosts=True`."""
        self._network_of(node).cut(self._host(node))

    def reconnect_node(self, node: Node) -> None:
        self._network_of(node).connect(self._host(node))

    def limit_bandwidth(self, node: Node, bits_per_second: float | None) -> None:
        """Slow the node's link in each direction, or with `None` stop that. Needs `hosts=True`."""
        if self._network is None:
            raise ConfigError("only the nodes of a Cluster(hosts=True) have links to limit")
        rate = bits_per_second
        if rate is not None and not (isinstance(rate, int | float) and 8000 <= rate <= 1e12):
            raise ConfigError(f"bits_per_second is from 8e3 to 1e12, such as 200e6, not {rate!r}")
        self._network.limit(self._host(node), self._supervisor(node), rate)

    def close(self) -> None:
        """End every node, after disconnecting this process from them. May be repeated."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        try:
            self._disconnect()
        finally:
            for supervisor in self._supervisors:
                _processes.kill(supervisor.pid)
            if self._network:
                _network.remove_links(self._network.links(max(1, len(self._supervisors))))
            for supervisor in self._supervisors:
                supervisor.terminate()
            for supervisor in self._supervisors:
                supervisor.communicate()
            shutil.rmtree(self._directory, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, host: int, options: dict[str, Any], env: dict[str, str]) -> dict[str, str]:
        own_host = self._network is not None and host > 1
        request = json.dumps({"head": self._head_address, "own_host": own_host, "options": options})
        links = self._network.links(1) if self._network and host == 1 else []
        if own_host:  # A socket with unsent data keeps a dead host's namespace, and so its link.
            links = [_network.HOST_DEVICE]
        command = [sys.executable, "-m", "raymesh.testing._supervisor", str(os.getpid())]
        log_path = self._directory / f"node-{host}.log"
        with log_path.open("w") as log:
            supervisor = subprocess.Popen(
                [*(_network.UNSHARE if own_host else []), *command, self._directory, *links],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=env,
                start_new_session=True,
            )
        self._supervisors.append(supervisor)
        answer: dict[str, str] = {"error": f"it died, or took over {_START_TIMEOUT:.0f} s"}
        try:
            if _read_line(supervisor):  # By now it is in its own namespace.
                if self._network and own_host:
                    self._network.plug(host, supervisor.pid)
                assert supervisor.stdin
                with suppress(BrokenPipeError):
                    os.write(supervisor.stdin.fileno(), f"{request}\n".encode())
                answer = json.loads(_read_line(supervisor) or "null") or answer
        finally:
            if "error" in answer:
                _processes.kill(supervisor.pid)
        if "error" in answer:
            raise RaymeshError(f"a test node didn't start: {answer['error']}{_tail(log_path)}")
        return answer

    def _disconnect(self) -> None:
        """Ray ends a driver whose cluster has gone."""
        ray = sys.modules.get("ray")
        if ray and ray.is_initialized():
            connected_to = ray.get_runtime_context().gcs_address
            if connected_to in (self._head_address, getattr(self, "address", "")):
                ray.shutdown()

    def _host(self, node: Node) -> int:
        if self._closed or node not in self._hosts:
            raise ConfigError(f"{node!r} isn't a node of this cluster, or the cluster is closed")
        return self._hosts[node]

    def _supervisor(self, node: Node) -> int:
        return self._supervisors[self._host(node) - 1].pid

    def _network_of(self, node: Node) -> _network.HostNetwork:
        if self._network is None:
            raise ConfigError("only the nodes of a Cluster(hosts=True) have links to cut")
        if node == self.head:
            raise ConfigError("the head shares the caller's network; cut the other nodes instead")
        return self._network


def _read_line(supervisor: subprocess.Popen[bytes]) -> bytes:
    assert supervisor.stdout
    with selectors.DefaultSelector() as selector:
        selector.register(supervisor.stdout, selectors.EVENT_READ)
        return supervisor.stdout.readline() if selector.select(_START_TIMEOUT) else b""


def _tail(log: Path) -> str:
    return f"\n{log.read_text(errors='replace')[-2000:]}".rstrip()


def _check_certificate(address: str) -> None:
    """A driver's Ray would try for minutes, and never say that a name is missing."""
    host, _, port = address.replace("[", "").replace("]", "").rpartition(":")
    with (
        socket.create_connection((host.removeprefix("::ffff:"), int(port))) as plain,
        tls.context(is_listener=False).wrap_socket(plain) as secured,
    ):
        names: Any = (secured.getpeercert() or {}).get("subjectAltName", ())
    named = {ipaddress.ip_address(value) for kind, value in names if kind == "IP Address"}
    if ipaddress.ip_address(host) not in named:
        raise ConfigError(
            f"Ray's certificate must also name IP:{host}, this test cluster's address"
        )
