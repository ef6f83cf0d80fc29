"""A driver's membership of a mesh: its coordinator, its renewals and its events."""

import contextlib
import os
import secrets
import socket
import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

import anyio
import ray
from ray.exceptions import RayActorError, RayError

from raymesh import _fork
from raymesh import _messages as messages
from raymesh._control.coordinator import Coordinator
from raymesh._control.core.nodes import HEAD
from raymesh._driver.heir import Heir
from raymesh._driver.loop import driver_tasks
from raymesh._future import Future, fail, waiting
from raymesh._log import Log
from raymesh._member.callee import declare_lost
from raymesh._messages.api import CoordinatorApi
from raymesh._messages.coordinator_link import CoordinatorLink
from raymesh._messages.deaths import rays_cause
from raymesh._messages.liveness import keep_ray_from_children
from raymesh._redaction import without_secrets
from raymesh._status import Status
from raymesh._tasks import TaskOwner
from raymesh.errors import RaymeshError

T = TypeVar("T")

_Coordinator: Any = ray.remote(Coordinator)
_ATTACH_SECONDS = 120.0
_NEWS_INTERVAL = 0.2


class LeaseHolder(Protocol):
    safe_points: int

    def last_commit(self) -> tuple[int, float] | None: ...
    def on_offer(self, offer: messages.SlotOffer) -> None: ...
    def on_loss(self, loss: messages.Loss) -> None: ...
    async def close(self, failure: RaymeshError | None = None) -> None: ...


class Session:
    def __init__(self, settings: messages.Settings, *, shared: bool) -> None:
        self.settings = settings
        self.id = secrets.token_hex(8)
        self.log = Log(mesh=settings.mesh)
        self.loop = driver_tasks().loop
        self.tasks = TaskOwner(self.loop, self.log.task_failed)
        """The renewals, the long poll, and clean-up, which `close` waits for."""
        self._operations = TaskOwner(self.loop, self.log.task_failed)
        """What the user waits for. It fails as soon as the mesh ends."""
        self.lease_holders: dict[str, LeaseHolder] = {}
        self.failure: RaymeshError | None = None
        self.depth = _fork.depth
        self._is_shared = shared
        self._is_closing = False
        self._heir: Heir | None = None
        self._renewed_at = 0.0
        self._connection = _connection()
        self._attach(shared)
        keep_ray_from_children(self._presence)
        self._polling = self.tasks.start(self._poll())

    @property
    def connected(self) -> bool:
        """Calling Ray after its shutdown would start a new one."""
        return _connection() == self._connection

    @property
    def has_receivers(self) -> bool:
        """Whether any member may outlast a group that is closed now, and so want its values."""
        others_go_on = self._is_shared and self._is_closing
        return self.connected and (self.failure is None or others_go_on)

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the driver, and so must leave the mesh alone."""
        return self.depth != _fork.depth

    def launch(
        self,
        work: Coroutine[Any, Any, T],
        waiting_for: str | None = None,
        undo: Callable[[T], object] | None = None,
    ) -> Future[T]:
        """Start an operation that fails when the mesh ends."""
        if self.is_inherited:
            work.close()
            _fork.refuse_in_child(self.depth)
        future: Future[T] = Future(waiting_for, self.log)
        if self.failure is not None:
            work.close()
            fail(future, self.failure)
            return future
        return self._operations.launch(work, future, undo)

    def heir(self) -> Heir:
        """Call this on the loop. Most drivers never need one, and so listen on no port."""
        self._heir = self._heir or Heir(self.id, self.coordinator, self.secret, self.log)
        return self._heir

    def renew(self) -> None:
        self._renewed_at = time.monotonic()
        self.coordinator.tell(CoordinatorApi.renew, self._renewal())

    def renew_soon(self) -> None:
        """For news that `status` shows. A run of quick commits leaves most to the next renewal."""
        if time.monotonic() - self._renewed_at > _NEWS_INTERVAL:
            self.renew()

    async def status(self) -> Status:
        if (renewal := self._renewal()).commits:
            await self.coordinator.ask(CoordinatorApi.renew, renewal)
        return await self.coordinator.ask(CoordinatorApi.status)

    async def close(self) -> None:
        self._is_closing = self.failure is None
        self._polling.cancel()
        await self._end(RaymeshError(f"mesh {self.settings.mesh!r} is closed"))
        await self.tasks.wait_until_idle()
        self.tasks.close()
        if not self.connected:
            return
        with contextlib.suppress(RaymeshError, RayError), anyio.move_on_after(10):
            if await self.coordinator.ask(CoordinatorApi.detach, self.id):
                ray.kill(self.coordinator.handle)
                await self._presence

    def _renewal(self) -> messages.Renewal:
        holders = self.lease_holders.items()
        safe_points = {lease: holder.safe_points for lease, holder in holders}
        commits = {lease: last for lease, holder in holders if (last := holder.last_commit())}
        return messages.Renewal(self.id, safe_points, commits)

    def _attach(self, shared: bool) -> None:
        name = self.settings.mesh
        deadline = time.monotonic() + _ATTACH_SECONDS
        last_death: RayError | None = None
        while time.monotonic() < deadline:
            actor = _Coordinator.options(
                name=messages.COORDINATOR_PREFIX + name,
                namespace=messages.NAMESPACE,
                get_if_exists=shared,
                lifetime="detached" if shared else None,
                num_cpus=0,
                resources={HEAD: 0.0001},
                max_concurrency=messages.CONCURRENCY,
                scheduling_strategy="DEFAULT",
            ).remote(self.settings, shared)
            self.coordinator = CoordinatorLink(actor, name)
            answer = self.coordinator.submit(CoordinatorApi.attach, self._arrival(is_first=True))
            try:
                with waiting(f"the coordinator of {name!r} to start", self.log):
                    secret = answer.future().result(deadline - time.monotonic())
            except TimeoutError:
                break
            except RayError as error:
                # A shared coordinator may just be ending with its last driver.
                if not (shared and isinstance(error, RayActorError)):
                    problem = without_secrets(str(error), ray.get_runtime_context().runtime_env)
                    raise RaymeshError(f"the coordinator didn't start: {problem}") from None
                secret = None
                last_death = error
            if secret is not None:
                self.secret: bytes = secret
                return
            time.sleep(0.2)
        raise RaymeshError(
            f"the coordinator of {name!r} didn't start in {_ATTACH_SECONDS:g} s"
            + rays_cause(last_death)
        )

    def _arrival(self, *, is_first: bool) -> messages.DriverArrival:
        self._presence = self.coordinator.submit(CoordinatorApi.hold)
        description = f"pid {os.getpid()} on {socket.gethostname()}"
        return messages.DriverArrival(self.id, description, self._presence, is_first)

    async def _poll(self) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._keep_renewing)
                failure = await self._follow_events()
                tasks.cancel_scope.cancel()
        except ExceptionGroup as errors:  # Without these two, every wait would hang.
            self.log.task_failed(errors)
            failure = RaymeshError(f"the driver lost track of its mesh: {errors.exceptions[0]!r}")
        await self._end(failure)

    async def _follow_events(self) -> RaymeshError:
        try:
            async for events in self.coordinator.events(self.id):
                self._note(events)
        except RaymeshError as error:
            return error
        return RaymeshError("the coordinator has given this driver up as dead")

    async def _keep_renewing(self) -> None:
        while self.connected:
            self.renew()
            await anyio.sleep(messages.RENEW_INTERVAL)
        await self._end(RaymeshError("Ray was shut down before this mesh was closed"))

    def _note(self, events: list[messages.Event]) -> None:
        for event in events:
            if isinstance(event, messages.SlotOffer) and event.lease in self.lease_holders:
                self.lease_holders[event.lease].on_offer(event)
            elif isinstance(event, messages.PresenceLost):
                self.coordinator.tell(CoordinatorApi.attach, self._arrival(is_first=False))
            elif isinstance(event, messages.Refusal) and event.lease in self.lease_holders:
                self.tasks.start(self.lease_holders[event.lease].close(event.error))
            elif isinstance(event, messages.Loss):
                for holder in self.lease_holders.values():
                    holder.on_loss(event)
                if self._heir is not None:
                    self._heir.on_loss(event)
                for member_id, reason in event.reasons.items():
                    declare_lost(member_id, reason, planned=event.planned)

    async def _end(self, failure: RaymeshError) -> None:
        self.failure = self.failure or failure
        self._operations.close(self.failure)
        async with anyio.create_task_group() as closing:
            for holder in list(self.lease_holders.values()):
                closing.start_soon(holder.close, self.failure)
        if self._heir is not None:
            if self.has_receivers and self._heir.has_values():
                self.log.warning("queued values of this driver's groups end with its mesh")
            self._heir.close()


def _connection() -> tuple[str, str] | None:
    if not ray.is_initialized():
        return None
    runtime = ray.get_runtime_context()
    return runtime.get_job_id(), runtime.get_node_id()
