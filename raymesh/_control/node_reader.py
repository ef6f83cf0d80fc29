"""Reads Ray's nodes, free resources and drain notices, and tells the core what has changed."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import anyio
import ray

from raymesh._control.core.events import NodesRead
from raymesh._log import Log
from raymesh._scaling.nodes import NodeResources

_MIN_INTERVAL, _INTERVAL, _QUIET_INTERVAL = 0.05, 1.0, 1.9
_REST = 10
"""Listing the nodes of a large cluster takes at most one part in this many of the time."""


def drain_notices() -> dict[str, float | None]:
    """Each draining node's deadline, in seconds since the epoch. Ray has no public call for it."""
    from ray._private.state import state

    return {node: at / 1000 or None for node, at in state.get_draining_nodes().items()}


class NodeReader:
    def __init__(self, log: Log) -> None:
        self.wanted = asyncio.Event()
        """Set to have it read now."""
        self.raylet_ports: dict[str, int] = {}
        """For each node that was alive at the last reading."""
        self._log = log
        self._draining: dict[str, float | None] = {}
        self._has_warned = False

    async def run(
        self,
        now: Callable[[], float],
        is_quiet: Callable[[], bool],
        report: Callable[[NodesRead], None],
    ) -> None:
        while True:
            self.wanted.clear()
            event, cost = await asyncio.to_thread(self._read, now())
            report(event)
            rested_at = anyio.current_time() + max(_MIN_INTERVAL, _REST * cost)
            with anyio.move_on_after(_QUIET_INTERVAL if is_quiet() else _INTERVAL):
                await self.wanted.wait()
            await anyio.sleep_until(rested_at)

    def _read(self, began: float) -> tuple[NodesRead, float]:
        """With the CPU time that it took."""
        used = time.thread_time()
        alive: dict[str, Any] = {each["NodeID"]: each for each in ray.nodes() if each["Alive"]}
        joined = [
            (
                NodeResources(key, each["Resources"], each.get("Labels", {})),
                each["NodeManagerAddress"],
            )
            for key, each in alive.items()
            if key not in self.raylet_ports
        ]
        died = list(self.raylet_ports.keys() - alive.keys())
        self.raylet_ports = {key: each["NodeManagerPort"] for key, each in alive.items()}
        before, self._draining = self._draining, self._notices()
        draining = {
            key: deadline
            for key, deadline in self._draining.items()
            if key in alive and (key, deadline) not in before.items()
        }
        self._draining = {key: at for key, at in self._draining.items() if key in alive}
        event = NodesRead(began, joined, died, draining, ray.available_resources())
        return event, time.thread_time() - used

    def _notices(self) -> dict[str, float | None]:
        try:
            return drain_notices()
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                self._log.warning(
                    "can't read Ray's drain notices, so a node that goes will count as a failure",
                    ray=ray.__version__,
                    error=repr(error),
                )
            return self._draining
