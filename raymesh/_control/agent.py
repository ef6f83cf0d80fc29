"""The actor on each node: its heartbeat, its ports and its clean-up."""

import asyncio
import contextlib
import os
import random
import secrets
import signal
import socket
import time
from collections import deque
from typing import TYPE_CHECKING

import psutil

from raymesh import _messages as messages
from raymesh._log import Log
from raymesh._messages import Heartbeat
from raymesh._messages.api import AgentApi
from raymesh.errors import CapacityError
from raymesh.transport._backends.shm import sweep_socket_paths
from raymesh.transport._interface import Host
from raymesh.transport._messaging.state import LocalState
from raymesh.transport._messaging.switchboard import Switchboard
from raymesh.transport._net import tls
from raymesh.transport._net.address import Address
from raymesh.transport._net.busy_poll import BusyPoll

# Above Ray's worker ports. Below Kubernetes' NodePorts, and those that Linux gives to outgoing
# connections, which could take one before it is used.
PORTS = range(20_000, 30_000)
_LOOK_INTERVAL = 1.0
_SWEEP_INTERVAL = 60.0


class Agent:
    def __init__(self, mesh: str, address: str) -> None:
        self._title = f"raymesh agent of {mesh} on {address}"
        self._address = address
        self._family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._ports = deque(random.sample(PORTS, len(PORTS)))
        self._watched: dict[int, psutil.Process] = {}
        self._leaders: set[int] = set()
        """The watched processes that have a process group of their own."""
        self._stopped: frozenset[int] = frozenset()
        self._swept_at = -_SWEEP_INTERVAL

    def __repr__(self) -> str:
        return self._title

    async def listen(self, secret: bytes) -> Address:
        address = Address(secrets.token_hex(8), self._address, 0)
        log = Log(agent=self._address)
        local = LocalState(address, Host(self._address), secret, log, busy_poll=BusyPoll(0.0))
        local.uses_tls = tls.is_on_in_ray()
        link = self._switchboard = Switchboard(local)
        link.answer(messages.GetHeartbeat, lambda _, asked: self._beat(asked.delay, asked.pids))
        link.answer(messages.GetPort, lambda _peer, _asked: self.find_port())
        link.answer(messages.Watch, lambda _, asked: self._watch(asked.pid))
        link.answer(messages.Kill, lambda _, asked: self._kill(asked.pid))
        return local.address

    async def ping(self) -> None:
        pass

    async def _beat(self, delay: float, pids: list[int]) -> Heartbeat:
        for pid in pids:
            self._watch(pid)
        deadline, before = time.monotonic() + delay, self._stopped
        while True:
            await asyncio.sleep(min(deadline - time.monotonic(), _LOOK_INTERVAL))
            self._look()
            if self._stopped != before or time.monotonic() >= deadline:
                return Heartbeat(os.getpid(), self._stopped)

    def _watch(self, pid: int) -> None:
        if pid in self._watched:
            return
        if not psutil.pid_exists(pid):  # It has died while its node had no agent.
            self._leaders.add(pid)
            return self._end_orphans(pid)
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

    def _kill(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error, KeyError):
            self._watched[pid].kill()

    def find_port(self) -> int:
        for _ in PORTS:
            self._ports.rotate()  # In turn, so that a port is as fresh as it can be.
            port = self._ports[0]
            with contextlib.suppress(OSError), socket.socket(self._family) as trial:
                trial.bind(("", port))  # Its user may bind every interface.
                return port
        raise CapacityError(f"no port from {PORTS[0]} to {PORTS[-1]} is free for {self._title}")


if TYPE_CHECKING:
    _checked: type[AgentApi] = Agent
