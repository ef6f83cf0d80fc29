"""Where an endpoint listens."""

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


def interface_of(address: str) -> str | None:
    """The network interface that has this address."""
    import psutil

    for name, assigned in psutil.net_if_addrs().items():
        if any(entry.address.split("%")[0] == address for entry in assigned):
            return name
    return None
