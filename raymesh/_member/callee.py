"""The caller's side of a member: its numbered calls, and their failure at its loss."""

import concurrent.futures
import functools
import inspect
import secrets
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from ray.exceptions import ActorUnavailableError, RayTaskError

from raymesh import _fork
from raymesh._event_loop import forbid_blocking
from raymesh._future import Future, fail, finish, ignore_failure
from raymesh._log import Log
from raymesh._member import payloads
from raymesh._member.call_runner import check_method, refuse_generator
from raymesh._member.failure import advice, restore_error
from raymesh._messages import EXPLANATION_SECONDS, PROCESS_ENDED, Failure, MemberFacts
from raymesh._messages.actor_ref import ActorRef
from raymesh._messages.api import MemberApi
from raymesh._messages.deaths import is_death, why_ended
from raymesh._messages.liveness import is_alive
from raymesh._tasks import in_thread
from raymesh.errors import ConfigError, MemberError, RaymeshError, TransportError
from raymesh.transport._messaging.peer import Losses, lost_error

_CALLER = secrets.token_hex(8)
_callees: dict[str, "Callee"] = {}
_losses = Losses()


class PackedCall(NamedTuple):
    """A call, packed once for however many members."""

    name: str
    payload: Any
    shared: str = ""
    """Tells a call to a whole group from that group's others."""
    items: list[Any] | None = None
    """For `map`, each packed. The answer is then an `ItemBatch`'s, which stays packed."""
    map_id: str = ""


class Callee:
    """This process's calls to one member: it numbers them and knows the pending ones."""

    def __init__(self, actor: Any, facts: MemberFacts, cls: type | None) -> None:
        self.actor: ActorRef[MemberApi] = ActorRef(actor)
        self.address = facts.address
        self.cls = cls
        self.pending: dict[int, Future[Any]] = {}
        self.failure: RaymeshError | None = None
        """What calls raise instead of a plain loss."""
        self.arrived: set[int] = set()
        """The pending calls whose answers are being unpickled."""
        self._abandoned: dict[str, RaymeshError | None] = {}
        """The abandoned group calls that the member may not have heard of. Calls carry them."""
        self._count = 0
        self._depth = _fork.depth
        self._loss_timer: threading.Timer | None = None
        self._submitting = threading.RLock()
        self._log = Log(mesh=facts.mesh, group=facts.address.group)

    def pack(
        self, fn: Callable[..., Any] | str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> PackedCall:
        _fork.refuse_in_child(self._depth)
        target: Callable[..., Any] | str
        if isinstance(fn, str):
            name = target = str.__str__(fn)
            if self.cls is not None:
                check_method(self.cls, name)
        elif callable(fn):
            refuse_generator(fn)
            name = getattr(fn, "__name__", "")
            # A method goes by name. One from a script would be pickled anew for each call.
            is_own = inspect.getattr_static(self.cls, name, None) is fn
            target = name if is_own and hasattr(type(fn), "__get__") else fn
        else:
            raise ConfigError(
                f"call takes a method such as Worker.step, its name or a function, not {fn!r}"
            )
        try:
            return PackedCall(name, payloads.pack((target, args, kwargs)))
        except Exception as error:
            raise ConfigError(f"{name}() or its arguments can't be sent: {error}") from error

    def call(self, packed: PackedCall, watched: bool = True) -> tuple[Future[Any], int]:
        name, is_batch = packed.name, packed.items is not None
        future: Future[Any] = Future(
            f"{name or 'a call'} on {self.address}" if watched else None, self._log
        )
        with self._submitting:
            number = self._count
            if is_lost(self.address.id):
                fail(future, self.error())
                return future, number
            try:
                # As one list: Ray serializes each argument apart, and lists without pickling.
                request = [_CALLER, number, *packed[1:], list(self._abandoned.copy().items())]
                answer = self.actor.submit(MemberApi.call, request)
            except Exception as error:
                future.cancel()
                why = error.__cause__ or error  # Ray's own message buries it.
                raise ConfigError(f"{name}() or its arguments can't be sent: {why}") from error
            self._count += 1
            self.pending[number] = future
        future.add_done_callback(lambda _: self._ended(number))
        answered = functools.partial(self._answered, number, threading.get_ident(), is_batch)
        answer.future().add_done_callback(answered)
        if is_lost(self.address.id):  # Since the first look.
            fail(future, self.error())
        return future, number

    def abandon(self, number: int, shared: str, error: RaymeshError | None) -> None:
        """Its group call has failed, or with no `error` it was cancelled."""
        if (future := self.pending.get(number)) is not None:
            ignore_failure(future)  # Its failure would only be an echo of `error`.
        if not is_lost(self.address.id):
            self._abandoned[shared] = error
            heard = self.actor.submit(MemberApi.abandon, shared, error).future()
            heard.add_done_callback(lambda _: heard.exception() or self._abandoned.pop(shared))

    def recall(self, number: int) -> Any:
        """A reference to what `ItemBatch.recall` gives, or to `None` if that call isn't there."""
        return self.actor.submit(MemberApi.recall, _CALLER, number)

    def error(self) -> RaymeshError:
        return self.failure or lost_error(self.address, _losses.get(self.address.id, ""))

    def _ended(self, number: int) -> None:
        self.arrived.discard(number)
        if self.pending.pop(number).cancelled():
            self.actor.submit(MemberApi.cancel, _CALLER, number)

    def _answered(
        self, number: int, caller: int, is_batch: bool, answer: "concurrent.futures.Future[Any]"
    ) -> None:
        if threading.get_ident() != caller:
            forbid_blocking()  # Ray's thread, which delivers every answer, runs the callbacks.
        future, error = self.pending.get(number), answer.exception()
        if isinstance(error, ActorUnavailableError):
            in_thread(functools.partial(self._check_connection, number))
        elif is_death(error):
            self._declare_lost_soon(why_ended(error))
        elif future is None:
            pass
        elif error is not None:
            self.actor.submit(
                MemberApi.cancel, _CALLER, number
            )  # It may never have reached its turn.
            cause = error.cause if isinstance(error, RayTaskError) else error
            message = f"a call's arguments or result didn't get through on {self.address}"
            fail(future, MemberError(message + advice(error), *self.address[3:], str(error), cause))
        elif is_batch and type(answer.result()) is list:
            finish(future, answer.result())
        elif isinstance(result := answer.result(), Failure) or payloads.may_run_code(result):
            # Unpickling may block, and this thread delivers every answer of every member.
            self.arrived.add(number)
            in_thread(functools.partial(self.open, result), future)
        else:
            finish(future, payloads.unpack(result))

    def open(self, result: Any) -> Any:
        if isinstance(result, Failure):
            raise restore_error(result)
        try:
            return payloads.unpack(result)
        except (Exception, SystemExit) as error:
            message = f"the result of a call on {self.address} can't be unpickled here: {error!r}"
            raise MemberError(message, *self.address[3:], cause=error) from error

    def _check_connection(self, number: int) -> None:
        if not is_alive(self.address):
            self._declare_lost_soon()
        elif (future := self.pending.get(number)) is not None:
            self.actor.submit(MemberApi.cancel, _CALLER, number)
            forbid_blocking()
            problem = f"Ray's connection to {self.address} broke during a call, which may have run"
            fail(future, TransportError(problem))

    def _declare_lost_soon(self, reason: str = PROCESS_ENDED) -> None:
        if self._loss_timer is None and not is_lost(self.address.id):
            declare = functools.partial(declare_lost, self.address.id, reason)
            self._loss_timer = threading.Timer(EXPLANATION_SECONDS, declare)
            self._loss_timer.daemon = True
            self._loss_timer.start()


def callee_of(actor: Any, facts: MemberFacts, cls: type | None = None) -> Callee:
    """All of a process's handles on a member share one, or their calls' numbers would clash."""
    callee = Callee(actor, facts, cls)
    return callee if is_lost(facts.address.id) else _callees.setdefault(facts.address.id, callee)


def declare_lost(member_id: str, reason: str, *, planned: bool = False) -> None:
    """Fail this process's calls to a member. Ray would take a minute for a frozen node."""
    _losses.add(member_id, reason)
    if (callee := _callees.pop(member_id, None)) is not None:
        for number, future in list(callee.pending.items()):
            if planned or number not in callee.arrived:
                fail(future, callee.error())


def is_lost(member_id: str) -> bool:
    return member_id in _losses
