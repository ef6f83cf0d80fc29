"""The failures of a process group after which a run goes on.

torch has no classes for most of them, and meetings pass errors on as text. So the text decides.
"""

import re

from raymesh.errors import RaymeshError, TransportError

_TIMED_OUT = "the process group timed out"
_BROKE = "a connection of the process group broke"

_TORCHS_TIME_OUTS = re.compile(
    r"gloo/transport/.*([Tt]imed out|Connect timeout|Application timeout)"
    r"|(timed out in|failed to pass) monitoredBarrier"
    r"|Operation timed out!"  # From `work.wait(timeout)`.
    r"|wait timeout after \d+ms, keys"  # From the store, while a group is made.
    r"|Timed out initializing process group"
    r"|Watchdog caught collective operation timeout"
    r"|NCCL timeout in"
)
_TORCHS_BREAKS = re.compile(r"gloo/transport/.*(Connection (closed|reset)|Broken pipe)")


def time_out_error(detail: object) -> TransportError:
    return TransportError(f"{_TIMED_OUT}: {detail}")


def broken_error(detail: object) -> TransportError:
    return TransportError(f"{_BROKE}: {detail}")


def group_error_of(error: RuntimeError) -> TransportError | None:
    """Ours for an error of torch's, if that tells of another rank's absence."""
    if _TORCHS_TIME_OUTS.search(str(error)):
        return time_out_error(error)
    return broken_error(error) if _TORCHS_BREAKS.search(str(error)) else None


def is_time_out(error: BaseException | None) -> bool:
    return isinstance(error, TransportError) and _TIMED_OUT in error.args[0]


def is_group_error(error: RaymeshError) -> bool:
    """Outside a run, a time-out reaches the driver as torch has raised it."""
    text = str(error.args[0])
    if isinstance(error, TransportError):
        return _TIMED_OUT in text or _BROKE in text
    return bool(_TORCHS_TIME_OUTS.search(text))
