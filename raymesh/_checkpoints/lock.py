"""Keeps a second run out of a directory, with nothing but making, listing and removing files.

A run makes a file `writer-<token>-<count>.lease` and then lists the directory. Of two runs that do
so, at least one sees the other's file and steps back. The holder renews its lease by making the
next file and removing the last. A lease that isn't renewed is removed by the next run, and its
holder learns that from the missing file.

Where it works, `flock` settles the question at once. It can't replace the lease, because a mount
may keep such a lock to one machine without saying so.
"""

import contextlib
import json
import os
import random
import re
import secrets
import socket
import threading
import time
from collections.abc import Collection
from typing import Any, BinaryIO

import psutil

from raymesh._checkpoints.disk import FileFacts
from raymesh._checkpoints.folder import Folder
from raymesh._fork import keep_from_children
from raymesh._log import Log
from raymesh.errors import ConfigError

RENEWAL = 5.0
EXPIRY = 30.0
"""Both are in seconds."""
_LEASE = re.compile(r"writer-([0-9a-f]+)-[0-9]+\.lease")
_MOST_ATTEMPTS = 10


class WriterLock:
    """Raises `ConfigError` if another run has the directory, and `OSError` for all else."""

    def __init__(self, directory: Folder, log: Log) -> None:
        self._directory = directory
        self._log = log
        self._changing = threading.RLock()
        self._released = threading.Event()
        self._flocked: BinaryIO | None = None
        self._identity: dict[str, Any] = {}
        self._token = ""
        self._count = 0
        self._lost: str | None = None
        self.lapses = 0
        """How often the lease was found missing, and taken again."""
        try:
            self._acquire(wait=True)
        except BaseException:
            self.release()
            raise
        threading.Thread(target=self._keep_renewing, name="raymesh-lease", daemon=True).start()

    def confirm(self) -> list[str]:
        """Checks that the lease is still held, and returns the directory's names."""
        with self._changing:
            if self._lost:
                raise ConfigError(self._lost)
            names = self._directory.names()
            if self._name not in names:
                self._regain()
                names = self._directory.names()
            return names

    def give_up(self) -> ConfigError:
        """Stops for good, since another run has been in the directory. Returns the error."""
        self._lost = (
            f"another run has taken over checkpoint_dir {self._directory}, so this one writes "
            "no more checkpoints. Give each run its own directory."
        )
        self.release()
        return ConfigError(self._lost)

    def release(self) -> None:
        if self._released.is_set():
            return
        self._released.set()
        with self._changing:
            with contextlib.suppress(OSError):  # The lease then expires.
                if self._token:
                    self._directory.remove(self._name)
            self._unlock()

    @property
    def _name(self) -> str:
        return f"writer-{self._token}-{self._count}.lease"

    def _acquire(self, *, wait: bool) -> None:
        self._directory.make()
        self._identity = _identify(self._lock_with_flock())
        expired: set[str] = set()
        for _ in range(_MOST_ATTEMPTS):
            self._token = secrets.token_hex(8)  # With the same one, this would look like a renewal.
            self._directory.note(self._name, json.dumps(self._identity).encode())
            rivals = self._remove_dead_rivals(expired)
            if not rivals:
                return
            self._directory.remove(self._name)
            if not wait:
                break
            expired = self._watch(rivals)
        raise self._refusal()

    def _remove_dead_rivals(self, expired: Collection[str]) -> set[str]:
        """Returns the other leases that may have a holder."""
        entries = self._directory.entries()
        if self._name not in entries:
            raise OSError("a file that was just written to it isn't listed")
        # The age of a lease is taken from the storage's clock, which has just stamped ours.
        now = entries[self._name].time
        dead = [
            name
            for name in self._rivals(entries)
            if name in expired or self._is_dead(name, entries[name], now)
        ]
        for name in dead:
            self._directory.remove(name)
        # A holder that seemed dead, or whose file went just then, may have renewed its lease.
        return self._rivals(self._directory.names())

    def _rivals(self, names: Collection[str]) -> set[str]:
        return {name for name in names if _token_of(name) not in (None, self._token)}

    def _is_dead(self, name: str, facts: FileFacts, now: float) -> bool:
        if now - facts.time > EXPIRY:
            return True
        theirs = self._holder_of(name)
        if self._identity["flock"] and theirs.get("flock") == self._identity["flock"]:
            return True  # It had the kernel's lock that this process has now.
        is_visible = theirs.get("processes") == self._identity["processes"]
        return is_visible and not _is_running(theirs["pid"])

    def _holder_of(self, name: str) -> dict[str, Any]:
        try:
            return dict(self._directory.read(name, json.load))
        except (FileNotFoundError, ValueError, TypeError):
            return {}

    def _watch(self, rivals: set[str]) -> set[str]:
        """Waits until the leases are gone or expired, and returns the expired ones."""
        holder = self._holder_of(min(rivals))
        self._log.warning(
            "waiting to see whether another run still writes to checkpoint_dir",
            directory=str(self._directory),
            host=holder.get("host"),
            pid=holder.get("pid"),
            at_most_seconds=EXPIRY,
        )
        tokens = set(map(_token_of, rivals))
        deadline = time.monotonic() + EXPIRY
        while time.monotonic() < deadline:
            # The pauses differ, so that two runs that stepped back together don't meet again.
            time.sleep(RENEWAL * random.SystemRandom().uniform(0.02, 0.2))
            theirs = {name for name in self._directory.names() if _token_of(name) in tokens}
            if theirs - rivals:
                raise self._refusal()
            if not theirs:
                return set()
        return rivals

    def _refusal(self) -> ConfigError:
        return ConfigError(
            f"checkpoint_dir {self._directory} can't be used: another run is writing to it"
        )

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEWAL):
            try:
                with self._changing:
                    if not self._released.is_set():
                        self._renew()
            except OSError as error:
                self._log.warning(
                    "the lease on checkpoint_dir wasn't renewed",
                    directory=str(self._directory),
                    error=str(error),
                )
            except ConfigError as error:
                self._log.warning(str(error))

    def _renew(self) -> None:
        last = self._name
        following = f"writer-{self._token}-{self._count + 1}.lease"
        try:
            self._directory.note(following, json.dumps(self._identity).encode())
            was_held = self._directory.remove(last)
        except FileNotFoundError:
            was_held = False
        if was_held:
            self._count += 1
        else:
            self._directory.remove(following)
            self._regain()

    def _regain(self) -> None:
        self._log.warning(
            "checkpoint_dir or its lease has vanished, and is made again",
            directory=str(self._directory),
        )
        self.lapses += 1
        try:
            self._acquire(wait=False)
        except ConfigError:
            raise self.give_up() from None

    def _lock_with_flock(self) -> str | None:
        """Returns which file is locked, or `None` where there is no such lock."""
        self._unlock()
        if not self._directory.is_local:
            return None
        try:
            import fcntl  # Windows lacks it.

            self._flocked = open((self._directory / "writer.lock").path, "ab")  # noqa: SIM115
            fcntl.flock(self._flocked, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._refusal() from None
        except (ImportError, OSError):
            self._unlock()
            return None
        keep_from_children(self._flocked)
        status = os.fstat(self._flocked.fileno())
        return f"{status.st_dev} {status.st_ino}"

    def _unlock(self) -> None:
        if self._flocked is not None:
            import fcntl

            with contextlib.suppress(OSError):  # A child of a native fork may have the file too.
                fcntl.flock(self._flocked, fcntl.LOCK_UN)
            with contextlib.suppress(OSError):
                self._flocked.close()
            self._flocked = None


def _token_of(name: str) -> str | None:
    match = _LEASE.fullmatch(name)
    return match[1] if match else None


def _identify(locked_file: str | None) -> dict[str, Any]:
    """What lets a later run on this machine tell that this process has ended."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            machine = file.read().strip()
        namespace = os.readlink("/proc/self/ns/pid")
    except OSError:
        machine = f"{socket.gethostname()} {psutil.boot_time()}"
        namespace = ""
    return {
        "host": socket.gethostname(),
        "flock": None if locked_file is None else f"{machine} {locked_file}",
        "processes": f"{machine} {namespace}",
        "pid": os.getpid(),
    }


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)
