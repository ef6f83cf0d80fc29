"""Calling the coordinator: repeats after a broken connection, and errors that say what happened."""

import asyncio
import concurrent.futures
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

from ray.exceptions import ActorUnavailableError, RayError, RayTaskError

from raymesh._messages import RETRIES, Event
from raymesh._messages.actor_ref import ActorRef, Method
from raymesh._messages.api import CoordinatorApi
from raymesh._messages.deaths import rays_cause
from raymesh.errors import RaymeshError, TransportError

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class CoordinatorLink(ActorRef[CoordinatorApi]):
    mesh: str

    async def ask(
        self, method: Method[CoordinatorApi, P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        attempt = 0
        while True:
            try:
                return await self.submit(method, *args, **kwargs)
            except RayError as error:
                if attempt == RETRIES or not isinstance(error, ActorUnavailableError):
                    raise self.explain(error) from None
            await asyncio.sleep(0.1 * attempt)
            attempt += 1

    def tell(
        self, method: Method[CoordinatorApi, P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """From any thread, with nobody waiting for the answer."""
        self._tell(lambda: self.submit(method, *args, **kwargs).future(), attempt=0)

    async def events(self, recipient: str) -> AsyncIterator[list[Event]]:
        """Ends when the recipient no longer belongs to the mesh."""
        count = 0
        while events := await self.ask(CoordinatorApi.events, recipient, count):
            count += len(events)
            yield events

    def explain(self, error: BaseException, *, repeated: bool = True) -> RaymeshError:
        if isinstance(error, ActorUnavailableError) and not repeated:
            return TransportError(f"the connection to the coordinator of mesh {self.mesh!r} broke")
        if not isinstance(error, RayTaskError):
            return RaymeshError(
                f"the coordinator of mesh {self.mesh!r} has died, and its groups with it"
                f"{rays_cause(error)}. Start a new mesh; a run resumes from its checkpoint_dir."
            )
        if isinstance(error.cause, RaymeshError):
            return error.cause
        return RaymeshError(f"the coordinator failed: {error}")

    def _tell(self, submit: Callable[[], "concurrent.futures.Future[T]"], attempt: int) -> None:
        def check(answer: "concurrent.futures.Future[T]") -> None:
            if attempt < RETRIES and isinstance(answer.exception(), ActorUnavailableError):
                self._tell(submit, attempt + 1)

        submit().add_done_callback(check)
