"""Find and signal the processes of one node, which all stem from its supervisor."""

import os
import signal
import time
from contextlib import suppress

import psutil


def _alive(supervisor: int) -> set[psutil.Process]:
    """The supervisor's session and descendants: an orphan leaves the one, a daemon the other."""
    found = set()
    with suppress(psutil.NoSuchProcess):
        found.update(psutil.Process(supervisor).children(recursive=True))
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid not in (0, supervisor) and os.getsid(pid) == supervisor:
                found.add(psutil.Process(pid))
    return {process for process in found if _is_running(process)}


def _is_running(process: psutil.Process) -> bool:
    try:
        # A killed process shows as a zombie while its other threads still hold its sockets.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def _send(processes: set[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def freeze(supervisor: int) -> None:
    stopped: set[psutil.Process] = set()
    while running := _alive(supervisor) - stopped:  # One may have forked since the last look.
        _send(running, signal.SIGSTOP)
        stopped |= running


def thaw(supervisor: int) -> None:
    _send(_alive(supervisor), signal.SIGCONT)


def kill(supervisor: int) -> None:
    freeze(supervisor)  # As in a power cut, no process gets to report the death of another.
    deadline = time.monotonic() + 30
    while running := _alive(supervisor):
        if time.monotonic() > deadline:
            raise TimeoutError(f"processes {sorted(p.pid for p in running)} outlive SIGKILL")
        _send(running, signal.SIGKILL)
        time.sleep(0.01)
