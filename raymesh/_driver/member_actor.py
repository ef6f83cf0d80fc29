"""One member's actor, from its creation to its end, as its driver sees it."""

import asyncio
import contextlib
import functools
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, ParamSpec, TypeVar

import anyio
import ray
from ray.exceptions import RayActorError, RayError, RayTaskError, RuntimeEnvSetupError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raymesh import _messages as messages
from raymesh._driver.session import Session
from raymesh._driver.stored_call import StoredCall
from raymesh._event_loop import on_loop
from raymesh._future import Future, all_of, chain, fail, failure_in, ignore_failure, shield
from raymesh._group.roster import Roster
from raymesh._member.actor import CONTROL, MemberProcess
from raymesh._member.callee import Birth, Callee, actor_name, callee_of, declare_lost, is_lost
from raymesh._member.failure import advice, restore_error
from raymesh._member.handle import Member
from raymesh._messages import EXPLANATION_SECONDS, PROCESS_ENDED
from raymesh._messages.actor_ref import ActorRef, Method
from raymesh._messages.api import MemberApi
from raymesh._messages.commits import RunQuestion
from raymesh._messages.deaths import why_ended
from raymesh._messages.liveness import until_dead
from raymesh._redaction import without_secrets
from raymesh._scaling.scale import Scale, bundle_of
from raymesh._tasks import TaskOwner, in_thread
from raymesh.errors import ConfigError, MemberError, MemberLostError, RaymeshError, TransportError
from raymesh.transport._interface import Transport
from raymesh.transport._messaging.peer import lost_error
from raymesh.transport._messaging.protocol import Question
from raymesh.transport._net.address import Address

P = ParamSpec("P")
T = TypeVar("T")

LOSS_TIMEOUT = 2.5
"""Ray tells of a killed member or node within this time."""

_OPTIONS: Any = {"concurrency_groups": {CONTROL: messages.CONCURRENCY}}
_MemberProcess: Any = ray.remote(**_OPTIONS)(MemberProcess)


@dataclass(frozen=True)
class MemberSpec:
    """What every member of a group is made from."""

    group: str
    scale: Scale
    cls: type
    constructor: StoredCall
    runtime_env: Mapping[str, Any] | None = field(repr=False)
    backends: list[type[Transport]]


class MemberActor:
    def __init__(
        self,
        session: Session,
        spec: MemberSpec,
        slot: messages.Slot,
        tasks: TaskOwner,
        on_change: Callable[[], None],
    ) -> None:
        self.slot = slot
        self.address = Address(secrets.token_hex(8), "", 0, spec.group)
        self.ready = False
        self.callee: Callee | None = None
        """From its first generation on."""
        self.planned_loss = False
        self._reason: str | None = None
        self._rays_reason = PROCESS_ENDED
        self._explained = asyncio.Event()
        self._session = session
        self._spec = spec
        self._tasks = tasks
        self._on_change = on_change
        self._requests: set[Future[Any]] = set()
        try:
            self.ref: ActorRef[MemberApi] = ActorRef(self._create())
        except (TypeError, ValueError) as error:
            raise ValueError(self._printable(error)) from None
        self.ended = tasks.start(self._watch())

    def _create(self) -> Any:
        session, spec, slot = self._session, self._spec, self.slot
        resources = bundle_of(spec.scale)
        return _MemberProcess.options(
            name=actor_name(session.settings.mesh, self.address),
            namespace=messages.NAMESPACE,
            num_cpus=resources.pop("CPU", 0),
            num_gpus=resources.pop("GPU", 0),
            memory=resources.pop("memory", None),
            resources=resources,
            runtime_env=spec.runtime_env,
            max_concurrency=messages.CONCURRENCY,
            scheduling_strategy=PlacementGroupSchedulingStrategy(slot.placement_group, slot.bundle),
        ).remote(self.address)

    def _printable(self, error: Exception) -> str:
        return without_secrets(str(error), self._spec.runtime_env)

    @property
    def lost(self) -> bool:
        return self._reason is not None or is_lost(self.address.id)

    @property
    def why_lost(self) -> str:
        return self._reason or self._rays_reason

    def error(self) -> MemberLostError:
        return lost_error(self.address, self.why_lost)

    async def open(self, lease: str) -> None:
        self.facts: messages.MemberFacts = await self.ask(
            MemberApi.open, self._session.access, lease, self.slot, self._spec.backends
        )
        self.address = self.facts.address

    async def construct(self, roster: Roster) -> None:
        self.address = next(each for each in roster.addresses if each.id == self.address.id)
        if failure := await self.ask(
            MemberApi.construct, roster, await self._spec.constructor.reference()
        ):
            raise await in_thread(functools.partial(restore_error, failure))
        self.ready = True

    def member(self, address: Address) -> Member:
        """Its handle for a generation in which it has this address."""
        self.address = address
        facts = replace(self.facts, address=address)
        self.callee = callee_of(facts, Birth(self._spec.cls, self.ref, self._session.caller))
        self.callee.move_to(facts)
        return Member(facts, self.callee)

    def ask(
        self, method: Method[MemberApi, P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        """Fails as soon as the member is known to be lost."""
        reference = self.ref.submit(method, *args, **kwargs)
        return self._tasks.launch(self._await(reference), self._new_request())

    def consult(self, question: Question[T]) -> Future[T]:
        """The same for what a run asks at every commit, which needn't go through Ray."""
        if isinstance(question, RunQuestion) and question.needs_ray:
            return self.ask(MemberApi.answer, question)
        endpoint = self._session.client.service_endpoint
        address = self.address._replace(port=self.facts.service_port)
        request: Future[T] = self._new_request()

        def on_answer(answer: Future[T]) -> None:
            if isinstance(error := failure_in(answer), MemberLostError):
                self._tasks.launch(self._explain_broken_link(error), request)
            else:
                on_loop(self._tasks.loop, chain, answer, request)

        def ask() -> None:
            try:
                endpoint.peer(address).ask(question).add_done_callback(on_answer)
            except Exception as error:
                problem = TransportError(f"a request to {address} can't be sent: {error}")
                on_loop(self._tasks.loop, fail, request, problem)

        on_loop(endpoint.loop, ask)
        return request

    def _new_request(self) -> Future[Any]:
        future: Future[Any] = ignore_failure(Future())  # Losses have their own way to the user.
        self._requests.add(future)
        future.add_done_callback(self._requests.discard)
        if self.lost:
            fail(future, self.error())
        return future

    def lose(
        self,
        reason: str,
        *,
        planned: bool = False,
        failure: RaymeshError | None = None,
        by_coordinator: bool = False,
    ) -> None:
        """The coordinator kills those that it loses. Doing so here would block this loop."""
        self.planned_loss |= planned
        if self._reason is not None:
            # The coordinator's explanation can come after the death.
            if self._reason.startswith(PROCESS_ENDED) and not reason.startswith(PROCESS_ENDED):
                self._reason = reason
            return
        self._reason = reason
        self._explained.set()
        if self.callee is not None:
            self.callee.failure = failure
        declare_lost(self.address.id, reason, planned=planned)
        if not by_coordinator:
            # The session's, since it must finish even if the group closes first.
            loss = messages.Loss({self.address.id: reason}, planned)
            self._session.tasks.start(self._kill(loss))
        for request in list(self._requests):
            fail(request, self.error())
        self._on_change()

    async def _kill(self, loss: messages.Loss) -> None:
        # The reason goes first, or the coordinator would only see a process end.
        if self._session.connected:
            with contextlib.suppress(RaymeshError), anyio.move_on_after(1):
                await self._session.link.request(loss)
        if self._session.connected:
            ray.kill(self.ref.handle)

    async def _watch(self) -> None:
        try:
            await until_dead(self.ref, lambda: self.address)
        except RayError as error:
            if _is_setup_error(error):
                problem = ConfigError(
                    f"a member of {self.address.group!r} can't start: {self._printable(error)}"
                )
                for request in list(self._requests):
                    fail(request, problem)
            await self._note_death(error)

    async def _note_death(self, error: RayError) -> None:
        if self._rays_reason == PROCESS_ENDED and not _is_setup_error(error):
            self._rays_reason = why_ended(error)
        with anyio.move_on_after(EXPLANATION_SECONDS):
            await self._explained.wait()
        self.lose(self._rays_reason)

    async def _await(self, reference: "ray.ObjectRef[T]") -> T:
        try:
            return await reference
        except RayTaskError as error:
            message = f"a member of group {self.address.group!r} couldn't be set up"
            message += advice(error)
            raise MemberError(message, *self.address[3:], str(error), error.cause) from None
        except RayError as error:
            if _is_setup_error(error):
                await shield(self.ended)  # Which explains it.
            await self._note_death(error)
            raise self.error() from None

    async def _explain_broken_link(self, error: BaseException) -> NoReturn:
        await ping_members([self], LOSS_TIMEOUT)
        if self.lost:
            raise self.error()
        raise TransportError(f"the driver has lost its connection: {error}")


async def ping_members(actors: Sequence[MemberActor], timeout: float) -> None:
    """Bring out a death that Ray hasn't told of yet. A member too busy to answer isn't lost."""
    if any(actor.lost for actor in actors):
        return
    with contextlib.suppress(RaymeshError), anyio.move_on_after(timeout):
        await ignore_failure(all_of([actor.ask(MemberApi.ping) for actor in actors]))


async def first_cause(
    error: RaymeshError, actors: Sequence[MemberActor], timeout: float
) -> RaymeshError:
    """A member's loss if there is one, since its peers' errors often arrive before the news."""
    await ping_members(actors, timeout)
    lost = [actor for actor in actors if actor.lost]
    if isinstance(error, MemberLostError):
        lost.sort(key=lambda actor: actor.address.rank != error.rank)
    return lost[0].error() if lost else error


def _is_setup_error(error: RayError) -> bool:
    return isinstance(error, RuntimeEnvSetupError) or (
        isinstance(error, RayActorError) and error.actor_init_failed
    )
