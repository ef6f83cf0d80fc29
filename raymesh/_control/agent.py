"""The actor on each node: its heartbeat, its ports and its clean-up."""

import asyncio
import contextlib
import os
import random
import socket
import time
from collections import deque

import psutil

from raymesh._messages import Heartbeat
from raymesh.errors import CapacityError
from raymesh.transport._shm import sweep

# Above Ray's worker ports, and below those that Linux gives to outgoing connections, which could
# take one between its release and its use.
_PORTS = range(20_000, 32_768)
_SWEEP_INTERVAL = 60.0


class Agent:
    def __init__(self, mesh: str, address: str) -> None:
        self._title = f"raymesh agent of {mesh} on {address}"
        self._family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._ports = deque(random.sample(_PORTS, len(_PORTS)))
        self._held: dict[int, socket.socket] = {}
        self._watched: dict[int, psutil.Process] = {}
        self._swept_at = -_SWEEP_INTERVAL

    def __repr__(self) -> str:
        return self._title

    async def heartbeat(self, delay: float, pids: list[int]) -> Heartbeat:
        """Answers after `delay`. The call is nearly always pending, so a death shows at once."""
        await asyncio.sleep(delay)
        if time.monotonic() - self._swept_at >= _SWEEP_INTERVAL:
            self._swept_at = time.monotonic()
            sweep()
        known, self._watched = self._watched, {}
        stopped = set()
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                process = self._watched[pid] = known.get(pid) or psutil.Process(pid)
                if process.status() == psutil.STATUS_STOPPED:
                    stopped.add(pid)
        return Heartbeat(os.getpid(), frozenset(stopped))

    async def kill(self, pid: int) -> None:
        """End a stopped member, which can't act on Ray's request to exit."""
        with contextlib.suppress(psutil.Error, KeyError):
            self._watched[pid].kill()

    async def reserve_port(self) -> int:
        for _ in _PORTS:
            self._ports.rotate()  # In turn, so that a port is as fresh as it can be.
            port = self._ports[0]
            holder = socket.socket(self._family)
            try:
                holder.bind(("", port))  # It never listens; its user may bind every interface.
            except OSError:
                holder.close()
            else:
                self._held[port] = holder
                return port
        raise CapacityError(f"no port from {_PORTS[0]} to {_PORTS[-1]} is free for {self._title}")

    async def release_port(self, port: int) -> None:
        if holder := self._held.pop(port, None):
            holder.close()
