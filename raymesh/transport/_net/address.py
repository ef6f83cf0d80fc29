"""Where an endpoint listens."""

import socket
from typing import NamedTuple


class Address(NamedTuple):
    """How to reach an endpoint, and what to call it."""

    id: str
    host: str
    port: int
    group: str = ""
    rank: int = -1

    def __str__(self) -> str:
        if not self.group:
            return f"raymesh's process on port {self.port}"
        return f"rank {self.rank} of group {self.group!r}"


def address_towards(host: str) -> str:
    """This host's own IP address on its route to `host`. No packet is sent."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return str(probe.getsockname()[0])


def interface_of(address: str) -> str | None:
    """The network interface that has this address."""
    import psutil

    for name, assigned in psutil.net_if_addrs().items():
        if any(entry.address.split("%")[0] == address for entry in assigned):
            return name
    return None
