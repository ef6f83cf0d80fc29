"""The one actor per mesh that drivers and members talk to: the shell around `core/`.

Each call becomes an event for the core. What the core instructs is started at once, off the loop
if it blocks, and its outcome becomes the next event.
"""

import asyncio
import copy
import itertools
import math
import os
import pickle
import secrets
import time
import traceback
from collections import deque
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import anyio
import ray
from ray.util.metrics import Counter

from raymesh import _messages as messages
from raymesh._control.actor_calls import ActorCalls
from raymesh._control.core import events, instructions
from raymesh._control.core.events import CoreEvent, Query
from raymesh._control.core.nodes import is_quiet
from raymesh._control.core.report import status_of
from raymesh._control.core.state import CoordinatorState
from raymesh._control.core.step import step
from raymesh._control.mailboxes import Mailboxes
from raymesh._control.node_reader import NodeReader
from raymesh._control.placement_groups import PlacementGroups
from raymesh._control.queue_endpoint import QueueEndpoint
from raymesh._event_loop import Signal
from raymesh._log import Log
from raymesh._messages.api import CoordinatorApi
from raymesh._status import DecisionStatus, Status
from raymesh._tasks import TaskOwner
from raymesh.errors import RaymeshError
from raymesh.transport._messaging.negotiation import Negotiation, Route, negotiate
from raymesh.transport._net.address import Address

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
        self._secret = secrets.token_bytes(32)
        self._actor = ray.get_runtime_context().current_actor
        self._tasks = TaskOwner(asyncio.get_running_loop(), self._on_task_error)
        self._tickets = itertools.count()
        self._answers: dict[int, asyncio.Future[tuple[Any, Collection[str]]]] = {}
        self._decisions: deque[DecisionStatus] = deque(maxlen=100)
        self._decided = Counter("raymesh_decisions", "Scaling decisions", ("mesh", "action"))
        self._rescheduled = Signal()
        self._mailboxes = Mailboxes()
        self._groups = PlacementGroups(self._tasks, self._step)
        self._reader = NodeReader(self._log)
        self._actors = ActorCalls(
            settings.mesh, self._secret, self._tasks, self._step, self._reader
        )
        self._queues: QueueEndpoint | None = None
        self._tasks.start(self._reader.run(self._now, lambda: is_quiet(self._state), self._step))
        self._tasks.start(self._scale())

    def __repr__(self) -> str:
        return f"raymesh coordinator of {self._state.settings.mesh}"

    # Drivers

    async def attach(self, arrival: messages.DriverArrival) -> bytes | None:
        """The mesh's secret, or `None` if its last driver has just left or this one is lost."""
        return self._secret if await self._ask(arrival) else None

    async def hold(self) -> None:
        await asyncio.Event().wait()

    async def detach(self, driver: str) -> bool:
        """Returns whether that was the last driver."""
        was_last: bool = await self._ask(events.Detach(driver))
        await self._until_cleaned_up()
        return was_last

    async def events(self, recipient: str, taken: int) -> list[messages.Event] | None:
        return await self._mailboxes.collect(recipient, taken)

    async def request_lease(self, request: messages.LeaseRequest) -> None:
        await self._ask(request)

    async def renew(self, renewal: messages.Renewal) -> None:
        self._step(renewal)

    async def cancel_lease(self, lease: str) -> None:
        self._step(events.LeaseCancelled(lease))
        await self._until_cleaned_up()

    async def enter_generation(self, roster: messages.Roster) -> None:
        self._step(roster)

    async def report_loss(self, loss: messages.Loss) -> None:
        self._step(loss)

    async def hand_over(self, members: list[str]) -> None:
        await self._ask(events.HandOver(members))

    async def had_rendezvous(self, member_id: str) -> bool:
        return member_id in self._state.members and self._state.members[member_id].had_rendezvous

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

    # Members

    async def join(self, arrival: messages.MemberArrival) -> messages.Loss:
        """Returns the losses so far, which the member would otherwise never hear of."""
        await self._ask(arrival)
        return messages.Loss(dict(self._state.losses))

    async def member_ready(self, member_id: str) -> None:
        self._step(events.MemberReady(member_id))

    async def member_returned(self, member_id: str, generation: int) -> None:
        self._step(events.MemberReturned(member_id, generation))

    async def negotiate(self, case: Negotiation) -> Route:
        return negotiate(case)

    async def report_traffic(self, traffic: messages.Traffic) -> None:
        self._step(traffic)

    async def rendezvous(self, arrival: messages.RendezvousArrival) -> list[Any]:
        values: list[Any] = await self._ask(arrival)
        return values

    async def leave_rendezvous(self, ticket: str) -> None:
        self._step(events.RendezvousLeft(ticket))

    async def has_puts(self, member_id: str) -> bool:
        return self._state.queues.has_puts(member_id)

    async def queue_address(self) -> Address:
        self._queues = self._queues or QueueEndpoint(self._secret, self._log, self._step)
        return self._queues.address

    async def publishing(self, request: bytes) -> bytes:
        return pickle.dumps(await self._ask(events.DirectoryRequest(*pickle.loads(request))))

    async def _scale(self) -> None:
        """The scaling loop. The core says when it next has something to decide."""
        while True:
            while (delay := self._state.wake_at - self._now()) > 0:
                await self._rescheduled.wait(None if delay == math.inf else delay)
            self._step(events.Pass())
            await asyncio.sleep(0)

    async def _ask(self, query: Query) -> Any:
        ticket = next(self._tickets)
        answer = self._answers[ticket] = self._tasks.loop.create_future()
        try:
            self._step(events.Queried(ticket, query))
            outcome, recipients = await answer
        finally:
            del self._answers[ticket]
        for recipient in recipients:
            await self._mailboxes.until_taken(recipient)
        if isinstance(outcome, RaymeshError):
            raise copy.copy(outcome)  # Many calls may fail with one error.
        return outcome

    def _step(self, event: CoreEvent) -> None:
        for instruction in step(self._state, event, self._now()):
            self._carry_out(instruction)

    def _carry_out(self, instruction: instructions.Instruction) -> None:
        match instruction:
            case instructions.Respond(ticket, outcome, after):
                if (answer := self._answers.get(ticket)) and not answer.done():
                    answer.set_result((outcome, after))
            case instructions.TellMember():
                assert self._queues is not None
                self._queues.tell(instruction)
            case instructions.PostToAll(messages.Loss() as loss) if self._queues:
                self._queues.forget(loss)
                self._mailboxes.carry_out(instruction)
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
            case _ if isinstance(instruction, instructions.MailInstruction):
                self._mailboxes.carry_out(instruction)
            case _ if isinstance(instruction, instructions.BlockInstruction):
                self._groups.carry_out(instruction)
            case _:
                self._actors.carry_out(instruction)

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
