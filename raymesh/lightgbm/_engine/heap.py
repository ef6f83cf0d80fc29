"""Making glibc give freed memory back. It would keep the raw rows' while the bins need more."""

from raymesh._libc import libc

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def unmap_large_blocks_when_freed() -> None:
    """Lasts for the process, so only a member calls it."""
    if hasattr(libc, "malloc_trim"):
        libc.mallopt(_TRIM_THRESHOLD, 8 << 20)
        libc.mallopt(_MMAP_THRESHOLD, 1 << 20)
