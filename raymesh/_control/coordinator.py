"""The one actor per mesh that every client talks to: the shell around `core/`.

Each message becomes an event for the core. What the core instructs is started at once, off the loop
if it blocks, and its outcome becomes the next event.
"""

import asyncio
import math
import os
import secrets
import time
import traceback
from collections import deque
from typing import TYPE_CHECKING

import anyio
import ray
from ray.util.metrics import Counter

from raymesh import _messages as messages
from raymesh._control.actor_calls import ActorCalls
from raymesh._control.core import events, instructions
from raymesh._control.core.events import CoreEvent
from raymesh._control.core.nodes import is_quiet
from raymesh._control.core.report import members_of, status_of
from raymesh._control.core.state import CoordinatorState
from raymesh._control.core.step import step
from raymesh._control.links import Links
from raymesh._control.node_reader import NodeReader
from raymesh._control.placement_groups import PlacementGroups
from raymesh._event_loop import Signal
from raymesh._link import Access
from raymesh._log import Log
from raymesh._messages.api import CoordinatorApi
from raymesh._status import DecisionStatus, Status
from raymesh._tasks import TaskOwner
from raymesh.errors import RaymeshError
from raymesh.transport._interface import Host
from raymesh.transport._messaging.peer import Peer
from raymesh.transport._messaging.state import LocalState
from raymesh.transport._net.address import Address
from raymesh.transport._net.busy_poll import BusyPoll

_LONGEST_STEP = 2.0
_AGENT_START_SECONDS = 5.0
"""A node that has just died is still listed, and its agent will never start."""


class Clock:
    """Doesn't count a pause of this process, in which the others would all seem silent."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._elapsed = 0.0

    def __call__(self) -> float:
        previous, self._read_at = self._read_at, time.monotonic()
        self._elapsed += min(self._read_at - previous, _LONGEST_STEP)
        return self._elapsed


class Coordinator:
    def __init__(self, settings: messages.Settings, shared: bool) -> None:
        self._state = CoordinatorState(settings, shared=shared)
        self._now = Clock()
        self._log = Log(mesh=settings.mesh)
        host = ray.util.get_node_ip_address()
        secret = secrets.token_bytes(32)
        address = Address(secrets.token_hex(8), host, 0)
        local = LocalState(address, Host(host), secret, self._log, busy_poll=BusyPoll(0.0))
        self._links = Links(local, self._step)
        self._links.answer(messages.GetStatus, self._on_get_status)
        self._access = Access(settings.mesh, local.address, secret)
        self._actor = ray.get_runtime_context().current_actor
        self._tasks = TaskOwner(asyncio.get_running_loop(), self._on_task_error)
        self._decisions: deque[DecisionStatus] = deque(maxlen=100)
        self._decided = Counter("raymesh_decisions", "Scaling decisions", ("mesh", "action"))
        self._rescheduled = Signal()
        self._groups = PlacementGroups(self._tasks, self._step)
        self._reader = NodeReader(self._log)
        self._actors = ActorCalls(settings.mesh, self._links, self._tasks, self._step, self._reader)
        self._tasks.start(self._reader.run(self._now, lambda: is_quiet(self._state), self._step))
        self._tasks.start(self._scale())

    def __repr__(self) -> str:
        return f"raymesh coordinator of {self._state.settings.mesh}"

    async def attach(self, arrival: messages.DriverArrival) -> Access | None:
        """Gives `None` if the mesh's last driver has just left, or if this one is lost."""
        is_accepted = await self._links.ask_core(lambda ticket: events.Attach(ticket, arrival))
        return self._access if is_accepted else None

    async def hold(self) -> None:
        """Never returns, so that its failure tells of the coordinator's death."""
        await asyncio.Event().wait()

    async def status(self) -> Status:
        if self._state.read_at < (recently := self._now() - 1):
            self._reader.wanted.set()
        while self._state.read_at < recently or any(
            node.health == "alive"
            and not node.agent_pid
            and self._now() - node.agent_requested_at < _AGENT_START_SECONDS
            for node in self._state.nodes.values()
        ):
            await anyio.sleep(0.05)
        return status_of(self._state, self._now(), os.getpid(), self._decisions)

    async def members(self) -> list[messages.ListedMember]:
        return members_of(self._state)

    async def _on_get_status(self, peer: Peer, _question: messages.GetStatus) -> Status:
        if peer.address.id not in self._state.drivers:
            raise RaymeshError("only a driver of this mesh may ask for its status")
        return await self.status()

    async def _scale(self) -> None:
        """The scaling loop. The core says when it next has something to decide."""
        while True:
            while (delay := self._state.wake_at - self._now()) > 0:
                await self._rescheduled.wait(None if delay == math.inf else delay)
            self._step(events.Pass())
            await asyncio.sleep(0)

    def _step(self, event: CoreEvent) -> None:
        for instruction in step(self._state, event, self._now()):
            self._carry_out(instruction)

    def _carry_out(self, instruction: instructions.Instruction) -> None:
        match instruction:
            case instructions.Respond(after=(), after_clean_up=False):
                self._links.respond(instruction.ticket, instruction.outcome)
            case instructions.Respond():
                self._tasks.start(self._respond_later(instruction))
            case _ if isinstance(instruction, instructions.LinkInstruction):
                self._links.carry_out(instruction)
            case instructions.WakeAt():
                self._rescheduled.fire()
            case instructions.ReadNodes():
                self._reader.wanted.set()
            case instructions.Record(subject, action, reason):
                self._decisions.append(DecisionStatus(time.time(), subject, action, reason))
                self._decided.inc(tags={"mesh": self._state.settings.mesh, "action": action})
                self._log.info(action, subject=subject, reason=reason)
            case instructions.Exit():
                self._tasks.start(self._exit_soon())
            case _ if isinstance(instruction, instructions.BlockInstruction):
                self._groups.carry_out(instruction)
            case _:
                self._actors.carry_out(instruction)

    async def _respond_later(self, respond: instructions.Respond) -> None:
        await self._links.until_taken(respond.after)
        if respond.after_clean_up:
            await self._until_cleaned_up()
        self._links.respond(respond.ticket, respond.outcome)

    async def _until_cleaned_up(self) -> None:
        await self._groups.until_removed()
        await self._actors.until_killed()

    async def _exit_soon(self) -> None:
        await self._until_cleaned_up()
        await anyio.sleep(1)  # Lets the answer reach the last driver.
        self._exit()

    def _on_task_error(self, error: BaseException) -> None:
        trace = "".join(traceback.format_exception(error))
        self._log.warning("the coordinator failed", traceback=trace)
        self._exit()

    def _exit(self) -> None:
        self._tasks.close()
        ray.kill(self._actor)  # Dying is what tells everybody who waits.


if TYPE_CHECKING:
    _checked: type[CoordinatorApi] = Coordinator
