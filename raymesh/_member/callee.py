"""The caller's side of a member: its numbered calls, and their failure at its loss.

Calls travel over this process's client. Ray carries only those that hold its references, which it
must count, and those of a process that has a member's handle but no client in its mesh.
"""

import concurrent.futures
import functools
import itertools
import secrets
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray import cloudpickle
from ray.exceptions import ActorUnavailableError, RayTaskError

from raymesh import _fork
from raymesh._event_loop import forbid_blocking
from raymesh._future import Future, fail, failure_in, finish, ignore_failure
from raymesh._log import Log
from raymesh._member import payloads
from raymesh._member.call_packer import CallPacker, PackedCall
from raymesh._member.call_protocol import (
    AS_MESSAGE,
    IN_FRAME,
    PUBLISHED,
    THROUGH_RAY,
    AbandonCall,
    CallAnswer,
    CancelCall,
    RecallBatch,
    StartCall,
)
from raymesh._member.caller import Caller, callers
from raymesh._member.courier import way_for
from raymesh._member.failure import advice, restore_error
from raymesh._messages import EXPLANATION_SECONDS, NAMESPACE, PROCESS_ENDED, Failure, MemberFacts
from raymesh._messages.actor_ref import ActorRef
from raymesh._messages.api import MemberApi
from raymesh._messages.deaths import is_death, why_ended
from raymesh._messages.liveness import is_alive
from raymesh._tasks import in_thread
from raymesh.errors import ConfigError, MemberError, MemberLostError, RaymeshError, TransportError
from raymesh.transport._messaging.peer import Losses, Peer, lost_error
from raymesh.transport._net.address import Address

_callees: dict[str, "Callee"] = {}
_losses = Losses()


class Birth(NamedTuple):
    """What only a member's own driver knows of it."""

    cls: type
    actor: ActorRef[MemberApi]
    caller: Caller


class Callee:
    """This process's calls to one member: it numbers them and knows the pending ones."""

    def __init__(self, facts: MemberFacts, birth: Birth | None) -> None:
        self.move_to(facts)
        self.id = secrets.token_hex(8)
        """The member knows this caller by it."""
        self.caller = birth.caller if birth else callers.get(facts.mesh)
        self.pending: dict[int, Future[Any]] = {}
        self.failure: RaymeshError | None = None
        """What calls raise instead of a plain loss."""
        self.arrived: set[int] = set()
        """The pending calls whose answers are being unpickled."""
        self._batches: set[int] = set()
        """The pending calls whose answers stay packed."""
        self._mesh = facts.mesh
        self._packer = CallPacker(birth.cls if birth else None)
        self._actor = birth.actor if birth else None
        self._numbers = itertools.count()
        self._depth = self.caller.depth if self.caller else _fork.depth
        self._loss_timer: threading.Timer | None = None
        self._log = Log(mesh=facts.mesh, group=facts.address.group)

    def move_to(self, facts: MemberFacts) -> None:
        """Its rank may change from one generation to the next."""
        self.address = facts.address
        self._service_address = facts.address._replace(port=facts.service_port)

    def pack(
        self,
        fn: Callable[..., Any] | str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        shared: str = "",
        *,
        is_for_map: bool = False,
        elsewhere: int = 0,
    ) -> PackedCall:
        """`elsewhere` is how many members on other hosts are going to get it."""
        _fork.refuse_in_child(self._depth)
        freeze = None
        if self.caller is not None and not is_for_map:
            freeze = functools.partial(self.caller.courier.freeze, elsewhere=elsewhere)
        return self._packer.pack(fn, args, kwargs, shared, freeze)

    def call(self, packed: PackedCall, watched: bool = True) -> tuple[Future[Any], int]:
        name, payload, shared, items, map_id = packed
        phrase = "{} on {}", name or "a call", self.address
        future: Future[Any] = Future(phrase if watched else None, self._log)
        parts = [payload, *(items or ())]
        way = way_for(parts) if self.caller else THROUGH_RAY
        number = self._expect(future, is_batch=items is not None)
        try:
            start = StartCall(self.id, number, shared, map_id, way, parts if map_id else payload)
            if not future.done():
                self._start(start, future)
        except BaseException as error:
            future.cancel()  # Or later calls would wait for this one's turn.
            if not isinstance(error, Exception):
                raise
            why = error.__cause__ or error  # Ray's own message buries it.
            raise ConfigError(f"{name}() or its arguments can't be sent: {why}") from error
        return future, number

    def abandon(self, number: int, shared: str, error: RaymeshError | None) -> None:
        """Its group call has failed, or with no `error` it was cancelled."""
        if (future := self.pending.get(number)) is not None:
            ignore_failure(future)  # Its failure would only be an echo of `error`.
        pickled = cloudpickle.dumps(error) if error else None
        self._tell(AbandonCall(self.id, next(self._numbers), shared, pickled))

    def recall(self, batch: int) -> Future[Any]:
        """What `ItemBatch.recall` gives, or `None` if that call isn't there."""
        future: Future[Any] = Future()
        self._tell(RecallBatch(self.id, self._expect(future, is_batch=True), batch))
        return future

    def error(self) -> RaymeshError:
        return self.failure or lost_error(self.address, _losses.get(self.address.id, ""))

    def open(self, result: Any) -> Any:
        if isinstance(result, Failure):
            raise restore_error(result)
        try:
            return payloads.unpack(result)
        except (Exception, SystemExit) as error:
            message = f"the result of a call on {self.address} can't be unpickled here: {error!r}"
            raise MemberError(message, *self.address[3:], cause=error) from error

    def on_answer(self, peer: Peer, answer: CallAnswer) -> None:
        caller, number, way, payload = answer
        if caller != self.id:
            return
        if way == IN_FRAME:
            self._finish(number, payload)
        elif (future := self.pending.get(number)) is None:
            self._cancel(number)  # The member may be keeping the result.
        elif way == THROUGH_RAY:
            in_thread(lambda: self._ask_ray(number, MemberApi.collect, self.id, number))
        elif self.caller is not None:
            receiving = self.caller.courier.receive(peer, answer)
            future.add_done_callback(lambda _: receiving.cancel())
            receiving.add_done_callback(functools.partial(self._on_received, number))

    def on_disconnected(self, peer: Peer) -> None:
        if self.pending and peer.closed:
            self._declare_lost_soon(peer.reason)
        elif self.pending:
            problem = f"the connection to {self.address} broke during a call, which may have run"
            check = functools.partial(self._check_connection, list(self.pending), problem)
            in_thread(check)

    def give_up_all(self, error: RaymeshError) -> None:
        for number in list(self.pending):
            self._give_up(number, error)

    def start_afresh(self, error: RaymeshError) -> None:
        """Its caller has closed, and may have lost numbers that the member would wait for."""
        for future in list(self.pending.values()):
            fail(future, error)
        self.caller = None
        self.id = secrets.token_hex(8)
        self._numbers = itertools.count()

    def _expect(self, future: Future[Any], *, is_batch: bool) -> int:
        number = next(self._numbers)
        self.pending[number] = future
        future.add_done_callback(functools.partial(self._ended, number))
        if is_batch:
            self._batches.add(number)
        if is_lost(self.address.id):
            fail(future, self.error())
        return number

    def _start(self, start: StartCall, future: Future[Any]) -> None:
        if start.way == IN_FRAME:
            self._tell(start)
        elif start.way == AS_MESSAGE and self.caller is not None:
            on_failure = functools.partial(self._on_transfer_failed, start.number)
            sending = self.caller.courier.send_apart(self._service_address, start, on_failure)
            future.add_done_callback(lambda _: sending.cancel())
        elif start.way == PUBLISHED:
            arguments = start.payload
            kept_published = [arguments]
            future.add_done_callback(lambda _: kept_published.clear())
            arguments.listed.add_done_callback(functools.partial(self._on_listed, start.number))
            self._tell(start._replace(payload=arguments.key))
        else:
            # As one list: Ray serializes each argument apart, and lists without pickling.
            self._ask_ray(start.number, MemberApi.call, list(start))

    def _tell(self, record: tuple[Any, ...]) -> None:
        if self.caller is not None and not is_lost(self.address.id):
            self.caller.courier.send(self._service_address, record)

    def _ended(self, number: int, future: Future[Any]) -> None:
        self.arrived.discard(number)
        self._batches.discard(number)
        del self.pending[number]
        if future.cancelled():
            self._cancel(number)

    def _cancel(self, number: int) -> None:
        if self.caller is not None:
            self._tell(CancelCall(self.id, number))
        elif self._actor is not None:
            self._actor.submit(MemberApi.cancel, self.id, number)

    def _give_up(self, number: int, error: BaseException) -> None:
        if (future := self.pending.get(number)) is not None and number not in self.arrived:
            self._cancel(number)  # It may never have reached its turn.
            fail(future, error)

    def _finish(self, number: int, result: Any) -> None:
        if (future := self.pending.get(number)) is None:
            return
        if number in self._batches and type(result) is list:
            finish(future, result)
        elif isinstance(result, Failure) or payloads.may_run_code(result):
            # Unpickling may block, and this thread delivers every answer of every member.
            self.arrived.add(number)
            in_thread(functools.partial(self.open, result), future)
        else:
            finish(future, payloads.unpack(result))

    def _on_received(self, number: int, receiving: Future[Any]) -> None:
        if (error := failure_in(receiving)) is None:
            self._finish(number, receiving.result())
        elif not receiving.cancelled():
            self._on_transfer_failed(number, error)

    def _on_listed(self, number: int, listed: Future[int]) -> None:
        if error := failure_in(listed):
            self._give_up(number, error)

    def _on_transfer_failed(self, number: int, error: BaseException) -> None:
        if not isinstance(error, MemberLostError):  # `on_disconnected` finds out what that was.
            self._give_up(number, error)

    def _ask_ray(self, number: int, method: Any, *args: Any) -> None:
        """Ray's answer is that of the call."""
        if self._actor is None:
            try:
                name = actor_name(self._mesh, self.address)
                self._actor = ActorRef(ray.get_actor(name, NAMESPACE))
            except ValueError:
                return self._declare_lost_soon()
        answered = functools.partial(self._on_rays_answer, number, threading.get_ident())
        self._actor.submit(method, *args).future().add_done_callback(answered)

    def _on_rays_answer(
        self, number: int, caller: int, answer: "concurrent.futures.Future[Any]"
    ) -> None:
        if threading.get_ident() != caller:
            forbid_blocking()  # Ray's thread, which delivers every answer, runs the callbacks.
        error = answer.exception()
        if error is None:
            self._finish(number, answer.result())
        elif isinstance(error, ActorUnavailableError):
            problem = f"Ray's connection to {self.address} broke during a call, which may have run"
            in_thread(functools.partial(self._check_connection, [number], problem))
        elif is_death(error):
            self._declare_lost_soon(why_ended(error))
        else:
            cause = error.cause if isinstance(error, RayTaskError) else error
            message = f"a call's arguments or result didn't get through on {self.address}"
            message += advice(error)
            self._give_up(number, MemberError(message, *self.address[3:], str(error), cause))

    def _check_connection(self, numbers: list[int], problem: str) -> None:
        if not is_alive(self.address):
            return self._declare_lost_soon()
        forbid_blocking()
        for number in numbers:
            self._give_up(number, TransportError(problem))

    def _declare_lost_soon(self, reason: str = PROCESS_ENDED) -> None:
        if self._loss_timer is None and not is_lost(self.address.id):
            declare = functools.partial(declare_lost, self.address.id, reason)
            self._loss_timer = threading.Timer(EXPLANATION_SECONDS, declare)
            self._loss_timer.daemon = True
            self._loss_timer.start()


def actor_name(mesh: str, address: Address) -> str:
    return f"member:{mesh}:{address.group}:{address.id[:6]}"


def callee_of(facts: MemberFacts, birth: Birth | None = None) -> Callee:
    """All of a process's handles on a member share one, so that their calls keep their order."""
    if callee := _callees.get(facts.address.id):
        return callee
    callee = Callee(facts, birth)
    if not is_lost(facts.address.id):
        callee = _callees.setdefault(facts.address.id, callee)
    if callee.caller is not None:
        callee.caller.callees[facts.address.id] = callee
    return callee


def declare_lost(member_id: str, reason: str, *, planned: bool = False) -> None:
    """Fail this process's calls to a member. Ray would take a minute for a frozen node."""
    _losses.add(member_id, reason)
    if (callee := _callees.pop(member_id, None)) is not None:
        for number, future in list(callee.pending.items()):
            if planned or number not in callee.arrived:
                fail(future, callee.error())


def is_lost(member_id: str) -> bool:
    return member_id in _losses
