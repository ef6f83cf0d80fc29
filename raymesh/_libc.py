"""This process's C library, for calls that Python has no wrapper for."""

import ctypes
import os

libc = ctypes.CDLL(None, use_errno=True)


def last_error() -> OSError:
    """What this thread's last call into `libc` failed with."""
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
