"""Moves the pending puts of a member that leaves as planned to an *heir*, which is its driver.

The leaver stops serving a put, and sends the heir its value. The heir takes the put's place at the
matcher, and says so only when the matcher knows. The value is never unpickled on the way.
"""

import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from raymesh._future import Future, all_of, fail, finish, ignore_failure, until_ended
from raymesh._queues.producer import PendingPut, Producer
from raymesh._queues.protocol import Bequest, Inherit, Inherited, WaitingCall
from raymesh.errors import RaymeshError, TransportError
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._messaging.frozen import FrozenValue
from raymesh.transport._messaging.incoming import PendingRecv
from raymesh.transport._messaging.peer import Peer, lost_error
from raymesh.transport._net.address import Address


class Inheritance:
    """Both ends' parts. `catch_up` returns once the matcher has had all that it was told."""

    def __init__(
        self,
        endpoint: Endpoint,
        producer: Producer,
        numbers: "itertools.count[int]",
        catch_up: Callable[[], Awaitable[None]],
    ) -> None:
        self._endpoint = endpoint
        self._producer = producer
        self._numbers = numbers
        self._catch_up = catch_up
        self._awaited: dict[int, tuple[Address, Future[None]]] = {}
        self._moves: set[Future[None]] = set()

    async def bequeath(self, heir: Address) -> None:
        await until_ended(list(self._moves))
        await self._catch_up()
        puts = list(self._producer.puts.values())
        await all_of([self._endpoint.tasks.launch(self._bequeath(put, heir)) for put in puts])

    def move(self, put: PendingPut, heir: Address) -> Future[None]:
        """The same for one put of a member that stays. If that fails, the put stays too."""

        async def try_to_move() -> None:
            try:
                await self._catch_up()
                await self._bequeath(put, heir)
            except RaymeshError:
                self._producer.release(put)

        moving = self._endpoint.tasks.start(try_to_move())
        self._moves.add(moving)
        moving.add_done_callback(self._moves.discard)
        return moving

    def on_bequest(self, leaver: Peer, bequest: Bequest) -> None:
        self._endpoint.open_tag(bequest)
        self._endpoint.tasks.start(self._inherit(leaver, bequest))

    def on_inherited(self, inherited: Inherited) -> None:
        if inherited.put in self._awaited:
            _, answer = self._awaited[inherited.put]
            finish(answer, None) if inherited.error is None else fail(answer, inherited.error)

    def on_lost(self, member_id: str, reason: str) -> None:
        for heir, answer in list(self._awaited.values()):
            if heir.id == member_id:
                fail(answer, lost_error(heir, reason))

    async def _bequeath(self, put: PendingPut, heir: Address) -> None:
        if not await self._producer.withhold(put) or not put.packed.is_intact():
            return
        frozen = put.packed
        if not isinstance(frozen, FrozenValue):
            frozen = self._endpoint.local.freezer.freeze(frozen)
        me = self._endpoint.local.address.id
        bequest = Bequest(put.queue, put.number, me, put.is_copy, put.order, put.stamp, put.since)
        packed = self._endpoint.local.split(
            (frozen.head, frozen.memory, frozen.buffers), message=True
        )
        answer: Future[None] = ignore_failure(Future())
        self._awaited[put.number] = heir, answer
        try:
            self._endpoint.peer(heir).post(bequest)
            sending: Future[None] = Future()
            self._endpoint.send_packed(heir, packed, bequest, sending)
            await all_of([sending, answer])
        finally:
            del self._awaited[put.number]
        self._producer.forget(put)

    async def _inherit(self, leaver: Peer, bequest: Bequest) -> None:
        receiving: Future[Any] = Future()
        try:
            recv = PendingRecv(receiving, None, is_promised=True)
            self._endpoint.recv_pending(leaver.address, bequest, recv)
            frozen = FrozenValue(*await receiving)
            queue, number, producer, is_copy, *_ = bequest
            put = PendingPut(queue, next(self._numbers), frozen, Future(), is_copy=is_copy)
            put.order, put.stamp, put.since = bequest.order, bequest.stamp, bequest.since
            call = WaitingCall(put.entry(), put.since, is_copy)
            self._producer.start(put, Inherit(queue, put.number, producer, number, is_copy, call))
            await self._catch_up()
        except RaymeshError as error:
            leaver.post(Inherited(bequest.put, TransportError(str(error))))
        else:
            leaver.post(Inherited(bequest.put, None))
        finally:
            self._endpoint.close_tag(bequest)
