"""The one actor per mesh that every client talks to: the shell around `core/`.

Each message becomes an event for the core. What the core instructs is started at once, off the loop
if it blocks, and its outcome becomes the next event. Ray starts the actor again when it dies.
"""

import asyncio
import contextlib
import math
import os
import time
import traceback
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import anyio
import ray
from ray.exceptions import RayError
from ray.util.metrics import Counter

from raymesh import _messages as messages
from raymesh._control.actor_calls import ActorCalls
from raymesh._control.core import events, instructions
from raymesh._control.core.events import CoreEvent
from raymesh._control.core.nodes import is_quiet
from raymesh._control.core.report import members_of, status_of
from raymesh._control.core.state import CoordinatorState
from raymesh._control.core.step import last_words, step
from raymesh._control.group_names import remove_groups
from raymesh._control.links import Links
from raymesh._control.lives import SHORT_SECONDS, Life, begin_life
from raymesh._control.node_reader import NodeReader
from raymesh._control.notebook import Notebook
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
from raymesh.transport._net import tls
from raymesh.transport._net.address import Address
from raymesh.transport._net.busy_poll import BusyPoll

_LONGEST_STEP = 2.0
_AGENT_START_SECONDS = 5.0
"""A node that has just died is still listed, and its agent will never start."""
_LAST_SECONDS = 2.0
"""A coordinator that gives up stays this long, to tell its drivers why."""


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
    def __init__(self, settings: messages.Settings, shared: bool, secret: bytes) -> None:
        runtime = ray.get_runtime_context()
        self._settings = settings
        self._now = Clock()
        self._log = Log(mesh=settings.mesh)
        self._actor = runtime.current_actor
        self._tasks = TaskOwner(asyncio.get_running_loop(), self._fail)
        folder = Path(runtime.get_temp_dir(), runtime.get_session_name())
        path = folder / f"raymesh-coordinator-{runtime.get_actor_id()}.notes"
        self._notebook = Notebook(path, self._warn_of_lost_notes)
        self._given_up: str | None = None
        last, host = self._notebook.tables["life"].get(""), ray.util.get_node_ip_address()
        try:
            self._life, self._links = begin_life(
                last, host, lambda life: self._listen(life, secret)
            )
        except RaymeshError as error:
            if last is None:
                self._notebook.discard()
                raise
            self._given_up = str(error)
            self._tasks.start(self._give_up())
            return
        self._note_life(self._life.short_lives)
        self._state = CoordinatorState(settings, shared=shared, life=self._life.number)
        local = self._links.local
        self._access = Access(settings.mesh, local.address, secret, local.uses_tls)
        self._decisions: deque[DecisionStatus] = deque(maxlen=100)
        self._decided = Counter("raymesh_decisions", "Scaling decisions", ("mesh", "action"))
        self._rescheduled = Signal()
        self._groups = PlacementGroups(self._access, shared, self._tasks, self._step)
        self._reader = NodeReader(self._log)
        self._actors = ActorCalls(settings.mesh, self._links, self._tasks, self._step, self._reader)
        if last is not None:
            self._log.warning("the coordinator has died, and Ray has started it again")
            self._step(events.NotesRead(self._notebook.tables))
        elif shared:
            self._groups.remove_leftovers()
        self._tasks.start(self._reader.run(self._now, lambda: is_quiet(self._state), self._step))
        self._tasks.start(self._scale())
        self._tasks.loop.call_later(SHORT_SECONDS, self._note_life, 0)

    def __repr__(self) -> str:
        return f"raymesh coordinator of {self._settings.mesh}"

    async def attach(self, arrival: messages.DriverArrival) -> Access | None:
        """Gives `None` if the mesh is ending, or if this driver is lost."""
        if self._given_up:
            return None
        is_accepted = await self._links.ask_core(lambda ticket: events.Attach(ticket, arrival))
        return self._access if is_accepted else None

    async def hold(self) -> str:
        """Its failure tells of the coordinator's death. It returns why that was the last one."""
        return self._given_up or await asyncio.Future[str]()

    async def status(self) -> Status:
        await self._until_learned()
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
        await self._until_learned()
        return members_of(self._state)

    async def _until_learned(self) -> None:
        while self._given_up or self._state.learning.is_waiting:
            await anyio.sleep(0.02)

    def _listen(self, life: Life, secret: bytes) -> Links:
        address = Address(life.id, life.host, life.port)
        local = LocalState(address, Host(life.host), secret, self._log, life=life.number)
        local.busy_poll, local.uses_tls = BusyPoll(0.0), tls.is_on_in_ray()
        links = Links(local, self._step)
        links.answer(messages.GetStatus, self._on_get_status)
        return links

    def _note_life(self, short_lives: int) -> None:
        self._life = self._life._replace(short_lives=short_lives)
        self._notebook.write({("life", ""): self._life})

    def _warn_of_lost_notes(self, error: OSError) -> None:
        self._log.warning("the mesh won't outlive its coordinator's death", reason=str(error))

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
        try:
            instructed = step(self._state, event, self._now())
        except Exception as error:
            self._fail(error, last_words(self._state, error))
        for instruction in instructed:
            self._carry_out(instruction)

    def _carry_out(self, instruction: instructions.Instruction) -> None:
        match instruction:
            case instructions.Note(changes):
                self._notebook.write(changes)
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
        if self._state.closing:
            self._notebook.discard()

    async def _exit_soon(self) -> None:
        await self._until_cleaned_up()
        await anyio.sleep(1)  # Lets the answer reach the last driver.
        self._exit()

    async def _give_up(self) -> None:
        self._log.warning("the coordinator gives up", reason=self._given_up)
        await anyio.sleep(_LAST_SECONDS)
        with contextlib.suppress(RayError):
            await asyncio.to_thread(remove_groups, self._settings.mesh)
        self._notebook.discard()
        self._exit()

    def _fail(
        self, error: BaseException, words: Sequence[instructions.Instruction] = ()
    ) -> NoReturn:
        """Ends this life at once, since the links mustn't acknowledge what is never acted on."""
        try:
            trace = "".join(traceback.format_exception(error))
            self._log.warning("the coordinator failed, and starts again", traceback=trace)
            if words:  # The next life won't meet the same.
                self._note_life(max(self._life.short_lives - 1, 0))
            for instruction in words:
                self._carry_out(instruction)
        finally:
            os._exit(1)

    def _exit(self) -> None:
        self._tasks.close()
        ray.kill(self._actor)  # Dying is what tells everybody who waits.


if TYPE_CHECKING:
    _checked: type[CoordinatorApi] = Coordinator
