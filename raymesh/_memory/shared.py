"""Memory that processes on one host can share."""

import os
from pathlib import Path

from raymesh._libc import last_error, libc

SHM_DIRECTORY = Path("/dev/shm")
_CLOSE_ON_EXEC = 1
_PROBES = 8
"""More descriptors than making and mapping a snapshot needs at once."""


def memory_domain() -> str | None:
    """The same for processes that see one `/dev/shm` on one kernel as one user."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        place = SHM_DIRECTORY.stat()
    except OSError:
        return None
    return f"{boot}:{place.st_dev}:{place.st_ino}:{os.geteuid()}"


def has_spare_descriptors() -> bool:
    """Whether a snapshot may take descriptors. The last quarter is left for sockets and files."""
    import resource  # Windows lacks it.

    # The kernel gives out the lowest free numbers, so a few of them show how many are taken.
    probes: list[int] = []
    try:
        while len(probes) < _PROBES:
            probes.append(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return False
    finally:
        for probe in probes:
            os.close(probe)
    return 4 * max(probes) < 3 * resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def reserve(size: int, *, allocate: bool = True) -> int:
    """A descriptor of `size` shared bytes. Until they are allocated, touching them can SIGBUS."""
    # Conda's Pythons are built without os.memfd_create.
    descriptor: int = libc.memfd_create(b"raymesh", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise last_error()
    try:
        os.fchmod(descriptor, 0o600)
        if allocate:
            os.posix_fallocate(descriptor, 0, size)
        else:
            os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
