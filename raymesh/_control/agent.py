"""The actor on each node: its heartbeat, its ports and its clean-up."""

import asyncio
import contextlib
import os
import random
import signal
import socket
import time
from collections import deque
from typing import TYPE_CHECKING

import psutil

from raymesh._log import Log
from raymesh._messages import Heartbeat
from raymesh._messages.api import AgentApi
from raymesh._tasks import TaskOwner
from raymesh.errors import CapacityError
from raymesh.transport._backends.shm import sweep_socket_paths
from raymesh.transport._net.handshake import Listener
from raymesh.transport._net.stream import Stream

# Above Ray's worker ports. Below Kubernetes' NodePorts, and those that Linux gives to outgoing
# connections, which could take one between its release and its use.
_PORTS = range(20_000, 30_000)
_LOOK_INTERVAL = 1.0
_SWEEP_INTERVAL = 60.0


class Agent:
    def __init__(self, mesh: str, address: str) -> None:
        self._title = f"raymesh agent of {mesh} on {address}"
        self._address = address
        self._family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._ports = deque(random.sample(_PORTS, len(_PORTS)))
        self._held: dict[int, socket.socket] = {}
        self._watched: dict[int, psutil.Process] = {}
        self._leaders: set[int] = set()
        """The watched processes that have a process group of their own."""
        self._stopped: frozenset[int] = frozenset()
        self._swept_at = -_SWEEP_INTERVAL

    def __repr__(self) -> str:
        return self._title

    async def heartbeat(self, delay: float, pids: list[int]) -> Heartbeat:
        """Answers after `delay`, or once a process is stopped or goes on.

        One is nearly always pending, so a death shows at once.
        """
        for pid in pids:
            await self.watch(pid)
        deadline, before = time.monotonic() + delay, self._stopped
        while True:
            await asyncio.sleep(min(deadline - time.monotonic(), _LOOK_INTERVAL))
            self._look()
            if self._stopped != before or time.monotonic() >= deadline:
                return Heartbeat(os.getpid(), self._stopped)

    async def listen(self, secret: bytes) -> int:
        async def serve(stream: Stream) -> None:
            while True:
                await stream.send(await self.heartbeat(*await stream.recv()))

        tasks = TaskOwner(asyncio.get_running_loop(), Log(agent=self._address).task_failed)
        self._listener = Listener(self._address, secret, serve, tasks)
        return self._listener.port

    async def watch(self, pid: int) -> None:
        if pid not in self._watched:
            with contextlib.suppress(psutil.Error, OSError):
                self._watched[pid] = psutil.Process(pid)
                if os.getpgid(pid) == pid:
                    self._leaders.add(pid)

    def _look(self) -> None:
        statuses = {}
        for pid, process in list(self._watched.items()):
            with contextlib.suppress(psutil.Error):
                statuses[pid] = process.status()
            if statuses.get(pid, psutil.STATUS_ZOMBIE) == psutil.STATUS_ZOMBIE:
                del self._watched[pid]
                self._end_orphans(pid)
        self._stopped = frozenset(p for p in statuses if statuses[p] == psutil.STATUS_STOPPED)
        if time.monotonic() - self._swept_at >= _SWEEP_INTERVAL:
            self._swept_at = time.monotonic()
            sweep_socket_paths()

    def _end_orphans(self, pid: int) -> None:
        """Ray ends a dead worker's process group, but can't see the death while a child that was
        forked by native code holds the worker's sockets."""
        if pid in self._leaders:
            self._leaders.remove(pid)
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)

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


if TYPE_CHECKING:
    _checked: type[AgentApi] = Agent
