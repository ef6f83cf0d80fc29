"""Whether RDMA works in this process. An active port alone doesn't say so.

A container sees its host's ports without their device files, and a library may lack the driver for
a card, in which case it silently uses TCP.
"""

import contextlib
import os
from pathlib import Path

_CARDS = Path("/sys/class/infiniband")
_DEVICES = Path("/dev/infiniband")


def has_usable_port() -> bool:
    """One that is active, on a card whose device this process may open."""
    for state in _CARDS.glob("*/ports/*/state"):
        with contextlib.suppress(OSError):
            if state.read_text().split()[-1:] == ["ACTIVE"]:
                verbs = state.parents[2].glob("device/infiniband_verbs/uverbs*")
                if any(os.access(_DEVICES / each.name, os.R_OK | os.W_OK) for each in verbs):
                    return True
    return False


def open_devices() -> set[str]:
    """This process's descriptors of RDMA devices. A library that uses one keeps it open."""
    found = set()
    for descriptor in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            if str(descriptor.readlink()).startswith(str(_DEVICES / "uverbs")):
                found.add(descriptor.name)
    return found
