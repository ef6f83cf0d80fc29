"""A member's `put` and `take`. They may be called from any thread."""

import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from raymesh._future import FINISHED, Future, before_wait, shield
from raymesh._queues.inheritance import Inheritance
from raymesh._queues.producer import PendingPut, Producer
from raymesh._queues.taker import PendingTake, Taker
from raymesh._values.copies import copy_of
from raymesh.errors import ConfigError, MemberLostError, RaymeshError, TransportError
from raymesh.transport._messaging import protocol
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._messaging.peer import Peer
from raymesh.transport._messaging.state import Service
from raymesh.transport._net.address import Address


class QueueService(Service):
    def __init__(self, endpoint: Endpoint, find_matcher: Callable[[], Awaitable[Address]]) -> None:
        self._endpoint = endpoint
        self._local = endpoint.local
        self._find_matcher = find_matcher
        self._numbers = itertools.count()
        self._producer = Producer(endpoint, self._tell)
        self._taker = Taker(endpoint, self._tell, self._numbers, self._put_back, self._copy_of)
        self._inheritance = Inheritance(endpoint, self._producer, self._numbers, self._catch_up)
        self._matcher: Peer | None = None
        self._connecting: Future[None] = FINISHED
        self._checking: Future[None] = FINISHED
        self._untold: list[protocol.ToMatcher] = []
        endpoint.local.services.append(self)

    def put(
        self, queue: str, value: Any, copy: bool = True, call: str = "", *, order: int = 0
    ) -> Future[None]:
        """`call` is the group call that makes it, whose retry must not get this value."""
        if copy not in (True, False):
            raise ConfigError(f"copy is True or False, not {copy!r:.80}")
        queue = queue_name(queue)
        packed = self._local.split(value, message=True)
        if copy:
            packed = self._local.freezer.freeze(packed)
        outcome: Future[None] = Future(("a taker from queue {!r}", queue), self._local.log)
        packed.pin(outcome)
        put = PendingPut(queue, next(self._numbers), packed, outcome, call, bool(order))
        self._producer.start(put, protocol.Enqueue(queue, put.number, True, order))
        return outcome

    def take(
        self, queue: str, into: Any = None, call: str = "", after: Future[None] | None = None
    ) -> Future[Any]:
        """It begins once `after` has ended."""
        queue = queue_name(queue)
        target = None if into is None else self._local.split(into, filling=True)
        outcome: Future[Any] = Future(("a value from queue {!r}", queue), self._local.log)
        if target is not None:
            target.pin(outcome)
        self._taker.start(PendingTake(queue, target, outcome, call), after or FINISHED)
        before_wait(outcome, self._local.busy_poll.spin)
        return outcome

    def has_puts(self) -> bool:
        """Runs on any thread, as does `has_takes`."""
        return bool(self._producer.unfinished)

    def has_takes(self) -> bool:
        return bool(self._taker.turns)

    def stop_taking(self) -> None:
        self._taker.close()

    def seal(self) -> bool:
        """Begin no more puts. Returns whether there are any to bequeath."""
        self._producer.is_sealed = True
        return bool(self._producer.puts)

    def cancel_puts(self) -> None:
        for put in list(self._producer.unfinished):
            put.outcome.cancel()

    async def bequeath(self, heir: Address) -> None:
        await self._inheritance.bequeath(heir)

    def on_message(self, peer: Any, message: protocol.ServiceMessage) -> None:
        match message:
            case protocol.Matched():
                self._taker.on_matched(message)
            case protocol.PutClaim():
                self._producer.on_claim(peer, message)
            case protocol.Receipt():
                self._producer.on_receipt(peer, message)
            case protocol.ClaimClosed():
                self._taker.on_claim_closed(peer, message)
            case protocol.Contested():
                self._taker.on_contested(message)
            case protocol.Bequest():
                self._inheritance.on_bequest(peer, message)
            case protocol.Inherited():
                self._inheritance.on_inherited(message)

    def on_lost(self, member_id: str, reason: str) -> None:
        if self._matcher is not None and member_id == self._matcher.address.id:
            if self._checking.done() and (self._producer.puts or self._taker.turns):
                self._checking = self._endpoint.tasks.start(self._check(self._matcher, reason))
        else:
            self._producer.on_lost(member_id, reason)
            self._inheritance.on_lost(member_id, reason)

    def on_abandoned(self, call: str) -> None:
        self._producer.on_abandoned(call)

    def _put_back(self, queue: str, order: int, call: str, value: Any) -> None:
        self.put(queue, value, call=call, order=order)

    def _copy_of(self, value: Any) -> Any:
        return copy_of(self._local.split(value), self._local.host.device_type)

    async def _catch_up(self) -> None:
        await shield(self._connecting)
        if self._matcher is None:
            raise TransportError("the coordinator's port for queues can't be found")
        await self._matcher.ask(protocol.Ping())

    def _tell(self, message: protocol.ToMatcher) -> None:
        if self._matcher is not None:
            self._matcher.post(message)
            return
        self._untold.append(message)
        if len(self._untold) == 1:
            self._connecting = self._endpoint.tasks.start(self._connect())

    async def _connect(self) -> None:
        try:
            self._matcher = self._endpoint.peer(await self._find_matcher())
            for message in self._untold:
                self._matcher.post(message)
        except RaymeshError as error:
            self._fail_all(error)
        self._untold.clear()

    async def _check(self, matcher: Peer, reason: str) -> None:
        """Ray tells a dead coordinator from a paused one, and from a port that is blocked."""
        try:
            await self._find_matcher()
            await matcher.ask(protocol.Ping())
        except MemberLostError:
            where = f"port {matcher.address.port} of the coordinator at {matcher.address.host}"
            self._fail_all(TransportError(f"queues need {where}, but {reason}"))
        except RaymeshError as error:
            self._fail_all(error)

    def _fail_all(self, error: RaymeshError) -> None:
        self._producer.fail_all(error)
        self._taker.fail_all(error)


def queue_name(queue: object) -> str:
    if not (isinstance(queue, str) and 0 < len(queue) <= 1024):
        raise ConfigError(f"a queue's name is a string of 1 to 1,024 characters, not {queue!r:.40}")
    return str.__str__(queue)
