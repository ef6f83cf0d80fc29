"""A member's `put` and `take`. They may be called from any thread."""

import functools
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from raymesh._future import FINISHED, Future, before_wait, undo_if_dropped
from raymesh.errors import ConfigError, MemberLostError, RaymeshError, TransportError
from raymesh.transport._messaging import protocol
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._messaging.peer import Peer
from raymesh.transport._messaging.state import Service
from raymesh.transport._net.address import Address
from raymesh.transport._queues.producer import PendingPut, Producer
from raymesh.transport._queues.taker import PendingTake, Taker
from raymesh.transport._values.copies import copy_of


class QueueService(Service):
    def __init__(self, endpoint: Endpoint, find_matcher: Callable[[], Awaitable[Address]]) -> None:
        self._endpoint, self._local, self._find_matcher = endpoint, endpoint.local, find_matcher
        self._producer, self._taker = Producer(endpoint, self._tell), Taker(endpoint, self._tell)
        self._numbers = itertools.count()
        self._matcher: Peer | None = None
        self._checking: Future[None] = FINISHED
        self._untold: list[protocol.ToMatcher] = []
        endpoint.local.services.append(self)

    def put(self, queue: str, value: Any, *, first: bool = False) -> Future[None]:
        queue, packed = _plain_name(queue), self._local.split(value, message=True)
        outcome: Future[None] = Future(("a taker from queue {!r}", queue), self._local.log)
        packed.pin(outcome)
        self._producer.start(PendingPut(queue, next(self._numbers), packed, outcome), first=first)
        return outcome

    def take(self, queue: str, into: Any = None) -> Future[Any]:
        queue = _plain_name(queue)
        target = None if into is None else self._local.split(into, filling=True)
        outcome: Future[Any] = Future(("a value from queue {!r}", queue), self._local.log)
        if target is None:
            undo_if_dropped(outcome, self._endpoint.loop)
        else:
            target.pin(outcome)
        put_back = functools.partial(self._put_back, queue, target is not None)
        self._taker.start(PendingTake(queue, next(self._numbers), target, outcome, put_back))
        before_wait(outcome, self._local.busy_poll.spin)
        return outcome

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
            case protocol.PutFailed():
                self._producer.on_failed(message)

    def on_lost(self, member_id: str, reason: str) -> None:
        if self._matcher is not None and member_id == self._matcher.address.id:
            if self._checking.done() and (self._producer.puts or self._taker.takes):
                self._checking = self._endpoint.tasks.start(self._check(self._matcher, reason))
        else:
            self._producer.on_lost(member_id, reason)

    def _put_back(self, queue: str, is_in_into: bool, value: Any) -> None:
        if is_in_into:
            value = copy_of(self._local.split(value), self._local.host.device_type)
        self.put(queue, value, first=True)

    def _tell(self, message: protocol.ToMatcher) -> None:
        if self._matcher is not None:
            self._matcher.post(message)
            return
        self._untold.append(message)
        if len(self._untold) == 1:
            self._endpoint.tasks.start(self._connect())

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


def _plain_name(queue: object) -> str:
    if not (isinstance(queue, str) and 0 < len(queue) <= 1024):
        raise ConfigError(f"a queue's name is a string of 1 to 1,024 characters, not {queue!r:.40}")
    return str.__str__(queue)
