"""A driver's tie to its coordinator's actor, through Ray and through all of that actor's lives."""

import contextlib
import os
import secrets
import socket
import time
from typing import Any

import anyio
import ray
from ray.exceptions import ActorUnavailableError, RayActorError, RayError

from raymesh import _messages as messages
from raymesh._control.coordinator import Coordinator
from raymesh._control.core.nodes import HEAD
from raymesh._future import waiting
from raymesh._link import Access, coordinator_died
from raymesh._log import Log
from raymesh._messages.actor_ref import ActorRef
from raymesh._messages.api import CoordinatorApi
from raymesh._messages.deaths import rays_cause
from raymesh._messages.liveness import keep_ray_from_children
from raymesh._redaction import without_secrets
from raymesh._tasks import in_thread
from raymesh.errors import RaymeshError
from raymesh.transport._net.handshake import is_listening

_Coordinator: Any = ray.remote(Coordinator)
_ATTACH_SECONDS = 120.0
_PAUSE = 0.2
CAUSE_SECONDS = 2.0
"""Ray says within this time why the coordinator has died."""


class Attachment:
    def __init__(self, settings: messages.Settings, driver: str, log: Log, *, shared: bool) -> None:
        """Blocks until the coordinator has started, or has been found."""
        self._settings = settings
        self._driver = driver
        self._log = log
        self._head = ray.get_runtime_context().gcs_address.rpartition(":")
        self._connection = _connection()
        self.is_head_gone = False
        self.access = self._attach(shared)
        keep_ray_from_children(self._presence)

    def attach_again(self) -> "ray.ObjectRef[Access | None]":
        return self._coordinator.submit(CoordinatorApi.attach, self._arrival(is_first=False))

    async def kill(self) -> None:
        ray.kill(self._coordinator.handle)
        with contextlib.suppress(RayError):
            await self._presence

    @property
    def is_connected(self) -> bool:
        """Calling Ray after its shutdown would start a new one."""
        return _connection() == self._connection

    async def until_dead(self) -> RaymeshError:
        """Attaches to each new life, and gives the error for the death that is final."""
        cause = ""
        while True:
            try:
                why = await self._presence
            except RayError as error:
                cause = rays_cause(error) or cause
            else:
                return self._death(f" ({why}){cause}")
            try:
                is_known = await self._until_attached()
            except RayError as error:
                return self._death(" (its host is gone)" * self.is_head_gone or rays_cause(error))
            if not is_known:  # The link, or the new presence, may give a better reason.
                with contextlib.suppress(RayError), anyio.move_on_after(CAUSE_SECONDS):
                    return self._death(f" ({await self._presence}){cause}")
                return self._death(f" (it has come back without its notes){cause}")
            if cause:
                self._log.warning(f"the coordinator has died{cause}")
                cause = ""

    async def _until_attached(self) -> bool:
        """Ray may fail one more call with the last death, although it starts the actor again."""
        deaths = 0
        while True:
            if not self.is_connected:  # The session ends by itself.
                await anyio.sleep_forever()
            try:
                return await self.attach_again() is not None
            except RayError as error:
                deaths = 0 if isinstance(error, ActorUnavailableError) else deaths + 1
                if deaths > 1:
                    raise
                await anyio.sleep(_PAUSE)
                if not await in_thread(self._is_head_there):
                    self.is_head_gone = True
                    raise

    def _is_head_there(self) -> bool:
        host, _, port = self._head
        return any(is_listening(host.strip("[]"), int(port)) for _ in range(8))

    def _death(self, cause: str) -> RaymeshError:
        return coordinator_died(self._settings.mesh, cause)

    def _attach(self, shared: bool) -> Access:
        name = self._settings.mesh
        deadline = time.monotonic() + _ATTACH_SECONDS
        last_death: RayError | None = None
        self._start(shared)
        while time.monotonic() < deadline:
            answer = self._coordinator.submit(CoordinatorApi.attach, self._arrival(is_first=True))
            try:
                with waiting(f"the coordinator of {name!r} to start", self._log):
                    access: Access | None = answer.future().result(deadline - time.monotonic())
            except TimeoutError:
                break
            except RayError as error:
                # A shared coordinator may just be ending with its last driver.
                if not isinstance(error, RayActorError if shared else ActorUnavailableError):
                    problem = without_secrets(str(error), ray.get_runtime_context().runtime_env)
                    raise RaymeshError(f"the coordinator didn't start: {problem}") from None
                access = None
                last_death = error
            if access is not None:
                return access
            time.sleep(_PAUSE)
            if shared:
                self._start(shared)
        if not shared:  # Ray would go on starting it.
            ray.kill(self._coordinator.handle)
        raise RaymeshError(
            f"the coordinator of {name!r} didn't start in {_ATTACH_SECONDS:g} s"
            + rays_cause(last_death)
        )

    def _start(self, shared: bool) -> None:
        actor = _Coordinator.options(
            name=messages.COORDINATOR_PREFIX + self._settings.mesh,
            namespace=messages.NAMESPACE,
            get_if_exists=shared,
            lifetime="detached" if shared else None,
            max_restarts=-1,
            num_cpus=0,
            resources={HEAD: 0.0001},
            max_concurrency=messages.CONCURRENCY,
            scheduling_strategy="DEFAULT",
        ).remote(self._settings, shared, secrets.token_bytes(32))
        self._coordinator = ActorRef[CoordinatorApi](actor)

    def _arrival(self, *, is_first: bool) -> messages.DriverArrival:
        self._presence = self._coordinator.submit(CoordinatorApi.hold)
        description = f"pid {os.getpid()} on {socket.gethostname()}"
        return messages.DriverArrival(self._driver, description, self._presence, is_first)


def _connection() -> tuple[str, str] | None:
    if not ray.is_initialized():
        return None
    runtime = ray.get_runtime_context()
    return runtime.get_job_id(), runtime.get_node_id()
