"""One process's end of every conversation. Its operations may be called from any thread."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from numbers import Integral
from typing import Any

from raymesh import _fork
from raymesh._event_loop import on_loop, running_loop
from raymesh._future import FINISHED, Future, before_wait, chain, fail, watch
from raymesh._values.packed import PackedValue
from raymesh.errors import ConfigError, RaymeshError, TransportError
from raymesh.transport import _registry
from raymesh.transport._messaging import protocol
from raymesh.transport._messaging.inbox import Inbox
from raymesh.transport._messaging.incoming import PendingRecv
from raymesh.transport._messaging.negotiation import Route
from raymesh.transport._messaging.outbox import ChannelHandler, Outbox, frozen_if_small
from raymesh.transport._messaging.peer import Message, Peer
from raymesh.transport._messaging.puller import Puller
from raymesh.transport._messaging.state import LocalState
from raymesh.transport._messaging.switchboard import Switchboard
from raymesh.transport._net.address import Address
from raymesh.transport._net.stream import Stream


class Endpoint(Switchboard):
    """A switchboard that also sends and receives values."""

    def __init__(self, local: LocalState) -> None:
        super().__init__(local)
        self._pullers: dict[Peer, Puller] = {}
        self._depth = _fork.depth
        self._generation = 0
        self._returned = False
        self._abandoned: deque[str] = deque(maxlen=16)
        """The latest abandoned calls, which a new peer may still be running."""
        self._outbox = outbox = Outbox(local)
        self._inbox = Inbox(local, self.puller, outbox.is_sending_to)
        self._register()

    def serve_on_channel(self, kind: type[Any], handler: ChannelHandler) -> None:
        """For a service's message whose `channel` field names the channel for its answer."""
        self._outbox.channel_handlers[kind] = handler
        self.handle(kind, self._outbox.on_pull)

    def send(
        self,
        value: Any,
        to: Address,
        tag: Hashable = 0,
        transport: str | None = None,
        generation: int | None = None,
        call: str = "",
    ) -> Future[None]:
        """A message of a group `call` is dropped if that call is abandoned before it is taken."""
        if type(tag) is not int:
            tag = plain_tag(tag)
        packed = self.local.split(value, message=True)
        if transport is not None:
            carried = _registry.lookup(transport).devices
            for device in packed.manifest.by_device.keys() - carried:
                raise ConfigError(
                    f"{transport} carries {' and '.join(sorted(carried))} tensors, not {device}. "
                    "Leave out transport= to get one that does."
                )

        if running_loop() is self.loop:
            outcome = self._begin_send(to, packed, tag, generation, call, transport, None)
            if outcome is FINISHED:
                return outcome
        else:
            outcome = Future()
            packed = frozen_if_small(self.local, packed)
            packed.pin(outcome)
            message = to, packed, tag, generation, call, transport
            self._later(outcome, self._send_for, outcome, *message)
        return watch(outcome, ("{} to take a message (tag {!r})", to, tag), self.local.log)

    def recv(
        self,
        source: Address,
        tag: Hashable = 0,
        into: Any = None,
        generation: int | None = None,
        call: str = "",
        after: Future[None] | None = None,
    ) -> Future[Any]:
        """It begins once `after` has ended."""
        if type(tag) is not int:
            tag = plain_tag(tag)
        target = None if into is None else self.local.split(into, filling=True)
        outcome: Future[Any] = Future(("a message from {} (tag {!r})", source, tag), self.local.log)
        recv = PendingRecv(outcome, target, generation, call)
        if target is not None:
            target.pin(outcome)
        if after is not None:
            _fork.refuse_in_child(self._depth)
            after.add_done_callback(lambda _: self.recv_pending(source, tag, recv))
        elif running_loop() is self.loop:
            self._begin_recv(source, tag, recv)
            before_wait(outcome, self.local.busy_poll.spin)
        else:
            self.recv_pending(source, tag, recv)
        return outcome

    def send_packed(
        self, to: Address, packed: PackedValue, tag: Hashable, outcome: Future[None], call: str = ""
    ) -> None:
        """A `Service` calls this on the endpoint's loop, with the value pinned."""
        self._later(outcome, self._send_for, outcome, to, packed, tag, None, call, None)

    def recv_pending(self, source: Address, tag: Hashable, recv: PendingRecv) -> None:
        self._later(recv.outcome, self._begin_recv, source, tag, recv)

    def open_tag(self, tag: tuple[Any, ...]) -> None:
        """A service's tags are tuples. Messages with one are only kept while it is open."""
        self._inbox.open_tag(tag)

    def close_tag(self, tag: tuple[Any, ...]) -> None:
        self._inbox.close_tag(tag)

    def abandon_call(self, call: str) -> None:
        """Call this on the loop when a group call has failed. Its messages reach no retry."""
        self._inbox.abandon_call(call)
        for service in self.services:
            service.on_abandoned(call)
        if call not in self._abandoned:
            self._abandoned.append(call)
            for peer in self._peers.values():
                self._tell_group(peer, protocol.CallAbandoned(call))

    def is_abandoned(self, call: str) -> bool:
        return self._inbox.is_abandoned(call)

    def route(self, to: Address, device: str = "cpu") -> Future[Route]:
        _fork.refuse_in_child(self._depth)

        async def ask() -> Route:
            return await self.peer(to).ask(protocol.GetRoute(device))

        return self.tasks.launch(ask(), Future(f"a route to {to}", self.local.log))

    def puller(self, peer: Peer) -> Puller:
        puller = self._pullers.get(peer) or Puller(self.local, peer)
        if not peer.closed:
            self._pullers[peer] = puller
        return puller

    def enter_generation(self, generation: int) -> None:
        self._generation, self._returned = generation, False
        self._outbox.enter_generation(generation, outdated_error(generation))
        self._inbox.enter_generation(generation, outdated_error(generation))

    def announce_return(self, generation: int) -> None:
        """This rank's part of a run has ended, so the others must not wait for it."""
        if generation == self._generation:
            self._returned = True
            self._inbox.stop_receiving()
            for peer in self._peers.values():
                self._tell_group(peer, protocol.RankReturned(generation))

    def traffic(self) -> Iterator[tuple[Address, Route | None, Counter[str]]]:
        """For each live sender: its host route, if negotiated, and its bytes by transport.

        It works on copies, so that another loop may call it.
        """
        for peer in self.peers():
            routes = dict(puller.routes) if (puller := self._pullers.get(peer)) else {}
            route = routes.get(("cpu", None)) or next(iter(routes.values()), None)
            if route or peer.moved:
                yield peer.address, route, Counter(dict(peer.moved))

    def close(self, error: RaymeshError | None = None) -> None:
        super().close(error)
        self._inbox.close()

    def _begin_send(
        self,
        to: Address,
        packed: PackedValue,
        tag: Hashable,
        generation: int | None,
        call: str,
        forced: str | None,
        caller: Future[None] | None,
    ) -> Future[None]:
        if generation is not None and generation < self._generation:
            return _failed(outdated_error(self._generation))
        if (peer := self.peer(to)).lost is not None:  # No later loss would end an offer.
            return _failed(peer.error())
        if call and to.group != self.local.address.group:
            call = ""  # Another group doesn't repeat the call with us, so what it was sent stays.
        return self._outbox.send(peer, packed, tag, generation, call, forced, caller)

    def _send_for(self, caller: Future[None], *message: Any) -> None:
        if (begun := self._begin_send(*message, caller=caller)) is not caller:  # type: ignore[misc]
            chain(begun, caller)

    def _begin_recv(self, source: Address, tag: Hashable, recv: PendingRecv) -> None:
        # Another thread may have read the generation just before it changed.
        if recv.generation is not None and recv.generation < self._generation:
            fail(recv.outcome, outdated_error(self._generation))
        else:
            self._inbox.recv(self.peer(source), tag, recv)

    def _tell_group(self, peer: Peer, message: Message) -> None:
        if peer.address.group == self.local.address.group:
            peer.post_when_connected(message)

    def _later(self, outcome: Future[Any], begin: Callable[..., None], *args: Any) -> None:
        if self._depth != _fork.depth:  # asyncio tells a forked child that it has no running loop.
            outcome.cancel()
            _fork.refuse_in_child(self._depth)

        def guarded() -> None:
            try:
                if not outcome.done():
                    begin(*args)
            except Exception as error:
                fail(outcome, error)

        on_loop(self.loop, guarded)

    def _register(self) -> None:
        inbox = self._inbox
        outbox = self._outbox
        self.handle(protocol.Push, inbox.on_push)
        self.handle(protocol.Offer, inbox.on_offer)
        self.handle(protocol.Withdraw, inbox.on_withdraw)
        self.handle(protocol.RankReturned, inbox.on_returned)
        self.handle(protocol.CallAbandoned, lambda _, failed: inbox.abandon_call(failed.call))
        self.handle(protocol.Pull, outbox.on_pull)
        self.handle(protocol.Done, outbox.on_done)
        self.handle(protocol.RingMapped, outbox.on_ring_mapped)
        self.handle(protocol.CloseChannel, outbox.on_close_channel)
        self.handle(protocol.Credit, self._on_credit)
        self.handle(protocol.RingClosed, self._on_ring_closed)
        self.handle(protocol.ChannelEnded, self._on_channel_ended)
        self.handle(protocol.Sent, lambda peer, sent: self.puller(peer).on_sent(sent))
        self.handle(protocol.DropTransport, lambda peer, drop: self.puller(peer).drop(*drop))
        self.answer(protocol.GetRoute, lambda peer, asked: self.puller(peer).route(asked.device))
        self.answer(protocol.WhenReady, lambda _, asked: outbox.until_ready(asked.offer))
        self.answer(
            protocol.GetAbilities, lambda _, asked: self.local.abilities(asked.device, asked.forced)
        )

    def _on_credit(self, peer: Peer, credit: protocol.Credit) -> None:
        peer.credit.outstanding -= credit.nbytes

    def _on_ring_closed(self, peer: Peer, _closed: protocol.RingClosed) -> None:
        peer.incoming_ring = None

    def _on_channel_ended(self, peer: Peer, ended: protocol.ChannelEnded) -> None:
        if puller := self._pullers.get(peer):
            puller.on_channel_ended(ended)

    def _on_new_peer(self, peer: Peer) -> None:
        self._inbox.on_new_peer(peer)
        for call in self._abandoned:
            self._tell_group(peer, protocol.CallAbandoned(call))
        if self._returned:
            self._tell_group(peer, protocol.RankReturned(self._generation))

    async def _serve_channel(
        self, peer: Peer, stream: Stream, request: protocol.ChannelRequest
    ) -> None:
        if not request.is_extra:
            await self._outbox.serve(peer, stream, request)
        elif not await self._outbox.widen(stream, request):
            stream.close()

    def _on_lost(self, peer: Peer) -> None:
        if puller := self._pullers.get(peer):
            puller.on_lost()
        if peer.closed:
            self._pullers.pop(peer, None)
        self._outbox.on_lost(peer)
        self._inbox.on_lost(peer)
        super()._on_lost(peer)

    def _on_message_lost(self, peer: Peer, problem: str) -> None:
        self._outbox.fail(peer, TransportError(problem))
        self._inbox.fail(peer, TransportError(problem))
        super()._on_message_lost(peer, problem)

    def _tick(self) -> None:
        super()._tick()
        self.local.pool.trim()
        self.local.freezer.trim()
        self.local.maps.trim()
        self._inbox.sweep()
        for puller in self._pullers.values():
            puller.tick()
        for peer in self.peers():
            self._outbox.trim(peer)


def plain_tag(tag: object) -> int | str:
    """Not of a subclass, such as an enum, which the receiver might be unable to unpickle."""
    if isinstance(tag, str) and len(tag) <= 1024:
        return tag if type(tag) is str else str.__str__(tag)
    if isinstance(tag, Integral):
        return int(tag)
    raise ConfigError(f"a tag is an int or a short string, not {tag!r:.80}")


def outdated_error(generation: int) -> TransportError:
    return TransportError(
        f"the group went on to generation {generation}, and ranks don't carry over. "
        "Address a Member to reach it across generations."
    )


def _failed(error: Exception) -> Future[None]:
    future: Future[None] = Future()
    fail(future, error)
    return future
