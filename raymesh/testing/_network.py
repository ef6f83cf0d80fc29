"""Test hosts: network namespaces on a bridge that has no way out."""

import ipaddress
import json
import os
import random
import shutil
import subprocess
import uuid
from pathlib import Path

from raymesh.errors import ConfigError

_RESERVED_FOR_BENCHMARKS = ipaddress.IPv4Network("198.18.0.0/15")

UNSHARE = ["unshare", "--net", "--mount", "--ipc"]
HOST_DEVICE = "eth0"
_BURST_SECONDS = 0.002
_LARGEST_PACKET = 72 * 1024  # Before the kernel cuts it up.
_QUEUE = "20ms"


def _run(command: str, *paths: str | Path) -> str:
    if not shutil.which(command.split()[0]):
        raise ConfigError(f"test hosts need `{command}`: install iproute2 and util-linux")
    done = subprocess.run([*command.split(), *paths], capture_output=True, text=True)
    if done.returncode:
        raise ConfigError(f"test hosts need `{command}`, which failed: {done.stderr.strip()}")
    return done.stdout


class HostNetwork:
    """A bridge in the caller's namespace. The head is host 1, and stays in that namespace."""

    def __init__(self) -> None:
        if os.geteuid() != 0:
            raise ConfigError("test hosts are network namespaces, which need root on Linux")
        if missing := [tool for tool in ("ip", "unshare", "mount") if not shutil.which(tool)]:
            raise ConfigError(f"test hosts need {missing}: install iproute2 and util-linux")
        routes = json.loads(_run("ip -json -4 route show table all") or "[]")
        taken = [ipaddress.IPv4Network(r["dst"]) for r in routes if r["dst"] != "default"]
        free = [
            subnet
            for subnet in _RESERVED_FOR_BENCHMARKS.subnets(new_prefix=24)
            if not any(subnet.overlaps(route) for route in taken if route.prefixlen >= 15)
        ]
        if not free:
            raise ConfigError(f"test hosts need a free subnet of {_RESERVED_FOR_BENCHMARKS}")
        self._subnet = random.SystemRandom().choice(free)
        self.bridge = f"raymesh{self._subnet.network_address.packed[1:3].hex()}"

    def create(self) -> None:
        _run(f"ip link add {self.bridge} arp off type bridge")
        _run(f"ip link set {self.bridge} up")
        # The head gets a cable like any other host, because UCX won't use a bridge's own address.
        _run(f"ip link add {self.port(1)} type veth peer name {self.port(0)}")
        _run(f"ip address add {self.address(1)}/24 dev {self.port(0)}")
        _run(f"ip link set {self.port(0)} up")
        self.connect(1)

    def address(self, host: int) -> str:
        if host > 254:
            raise ConfigError("a cluster has room for 254 test hosts, killed ones included")
        return str(self._subnet[host])

    def port(self, host: int) -> str:
        return f"{self.bridge}-{host}"

    def links(self, hosts: int) -> list[str]:
        return [*map(self.port, range(1, hosts + 1)), self.bridge]

    def connect(self, host: int) -> None:
        _run(f"ip link set {self.port(host)} master {self.bridge} up")

    def cut(self, host: int) -> None:
        # The host's own link stays up, so that packets vanish without an error.
        _run(f"ip link set {self.port(host)} nomaster")

    def limit(self, host: int, pid: int, bits_per_second: float | None) -> None:
        """A queue only slows what leaves through it, so each end of the cable gets one."""
        inside = f"nsenter --net --target {pid} tc" if host > 1 else "tc"
        own_device = HOST_DEVICE if host > 1 else self.port(0)
        for tc, device in (("tc", self.port(host)), (inside, own_device)):
            queue = "pfifo_fast"
            if bits_per_second is not None:
                burst = max(round(bits_per_second / 8 * _BURST_SECONDS), _LARGEST_PACKET)
                queue = f"tbf rate {round(bits_per_second)}bit burst {burst} latency {_QUEUE}"
            _run(f"{tc} qdisc replace dev {device} root {queue}")

    def plug(self, host: int, pid: int) -> None:
        """Give the namespace of `pid` a cable to the bridge."""
        _run(f"ip link add {self.port(host)} type veth peer name {HOST_DEVICE} netns {pid}")
        self.connect(host)


def remove_links(names: list[str]) -> None:
    for name in names:
        subprocess.run(["ip", "link", "delete", name], capture_output=True)


def become_host(address: str, scratch: Path) -> None:
    """Set up this process's fresh namespaces like a machine of its own."""
    _run(f"ip address add {address}/24 dev {HOST_DEVICE}")
    _run(f"ip link set {HOST_DEVICE} up")
    _run("ip link set lo up")
    _run("mount -t tmpfs tmpfs /dev/shm")

    # UCX lists network devices from /sys, and Ray reads its limits from the cgroups under it.
    cgroups = scratch / "cgroups"
    cgroups.mkdir()
    _run("mount --rbind /sys/fs/cgroup", cgroups)
    _run("mount -t sysfs sysfs /sys")
    _run("mount --move", cgroups, "/sys/fs/cgroup")

    # UCX goes around the network to any process that has the same boot id.
    boot_id = scratch / "boot_id"
    boot_id.write_text(f"{uuid.uuid4()}\n")
    _run("mount --bind", boot_id, "/proc/sys/kernel/random/boot_id")
