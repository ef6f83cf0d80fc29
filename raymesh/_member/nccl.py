"""Does the work of torch's watchdog for the user's NCCL groups, but keeps the process.

A kernel whose peer is gone spins until its group is aborted, and the thread that waits for it can't
do that. torch's watchdog still notices errors and time-outs, and is told to only record them.
"""

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from raymesh._log import Log
from raymesh._member.group_errors import broken_error, time_out_error
from raymesh.errors import TransportError
from raymesh.transport._backends.nccl import has_nccl_group

_POLL_SECONDS = 0.1
_MODE = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


def watchdog_settings(backend: str, log: Log) -> dict[str, str]:
    """The variables to set for as long as groups are made. Those that the user has set stay."""
    mode = os.environ.get(_MODE, "0")
    if mode != "0":
        if "nccl" in backend:
            log.warning(
                f"{_MODE} lets torch end the survivors of a failure, and with them the last "
                "commit. Unset it.",
                value=mode,
            )
        return {}
    settings = {
        # Modes 1 and 3 end the process. Mode 2 aborts unseen, so garbage could be committed.
        _MODE: "0",
        # After a dump, torch's monitor ends the process in any mode, 480 s later.
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    }
    if os.environ.get("TORCH_NCCL_DUMP_ON_TIMEOUT", "0") == "0":
        # The watchdog sleeps a minute for each failed collective, and freeing the group waits.
        settings["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "0"
    return {name: value for name, value in settings.items() if name not in os.environ}


class NcclWatch:
    """A thread that aborts all groups when one has failed, or at a deadline."""

    def __init__(self, before_abort: Callable[[TransportError], None], log: Log) -> None:
        """An aborted kernel ends like any other, so `before_abort` must fail what waits for one."""
        self._before_abort = before_abort
        self._log = log
        self._deadline = math.inf
        self._is_closed = False
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="raymesh-nccl", daemon=True)
        self._thread.start()

    def abort_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        self._woken.set()

    def close(self) -> None:
        """Returns once no abort is under way."""
        self._is_closed = True
        self._woken.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._is_closed:
            if has_nccl_group() and (error := self._reason_to_abort()):
                self._before_abort(error)
                self._log.warning("aborting the process group", reason=str(error))
                import torch.distributed as dist

                with contextlib.suppress(Exception):  # The user may be destroying it just now.
                    dist.distributed_c10d._abort_process_group()
                return
            self._woken.wait(_POLL_SECONDS)
            self._woken.clear()

    def _reason_to_abort(self) -> TransportError | None:
        states = set(_error_states())
        if "TIMEOUT" in states:
            return time_out_error("a collective on NCCL took longer than its group's timeout")
        if states - {"SUCCESS"}:
            return broken_error("NCCL has reported an error")
        if time.monotonic() >= self._deadline:
            return TransportError(
                "the process group was aborted after a failure, so what its collectives were "
                "writing to is undefined"
            )
        return None


def _error_states() -> Iterator[str]:
    """What the watchdog has recorded for each group on NCCL."""
    import torch

    world = sys.modules["torch.distributed.distributed_c10d"]._world
    for group, backends in list(world.pg_backend_config.items()):
        for device, _, name in (each.partition(":") for each in backends.split(",")):
            if "nccl" in name:
                with contextlib.suppress(RuntimeError):  # A back end needn't record errors.
                    backend: Any = group._get_backend(torch.device(device))
                    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
                    backend = getattr(backend, "wrapped_pg", backend)
                    if hasattr(backend, "get_error"):
                        yield backend.get_error().name
