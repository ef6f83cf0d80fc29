"""The conversation with one other endpoint: messages, questions, and its loss.

It outlives its connections. Messages are counted, and kept until the other end has acknowledged
them. A new connection starts with those, and the reader skips the ones that it has had.
"""

import asyncio
import itertools
import pickle
import traceback
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

from raymesh._future import FINISHED, Future, fail, finish, ignore_failure
from raymesh._tasks import TaskOwner
from raymesh.errors import ConfigError, MemberLostError, RaymeshError, TransportError
from raymesh.transport._messaging.flow_control import CreditBalance
from raymesh.transport._messaging.protocol import (
    CODES,
    TYPES,
    Acknowledge,
    Answer,
    AnyQuestion,
    Ask,
    ChannelRequest,
    Hello,
    Message,
    MessageLost,
    PeerMessage,
    Push,
    Question,
)
from raymesh.transport._messaging.push_ring import MappedMemory, PushRing
from raymesh.transport._messaging.state import LocalState
from raymesh.transport._net.address import Address
from raymesh.transport._net.control_socket import ControlSocket
from raymesh.transport._net.frames import frame
from raymesh.transport._net.handshake import dial
from raymesh.transport._net.stream import Stream
from raymesh.transport._net.tcp_state import SILENCE_SECONDS, limit_retransmission

T = TypeVar("T")

_ACKNOWLEDGE_AT = 256 * 1024
_FRAME_OVERHEAD = 128


def lost_error(address: Address, reason: str) -> MemberLostError:
    return MemberLostError(
        f"{address} at {address.host} is lost: {reason}. "
        "mesh.run replaces lost members itself, and a spawned group does at refresh().",
        address.group,
        address.rank,
    )


def returned_error(address: Address, action: str) -> ConfigError:
    return ConfigError(
        f"{address} has returned from the function given to mesh.run, so it will never {action}. "
        "Keep it in the function until the other ranks are done with it."
    )


def error_for_others(operation: str, rank: int, error: BaseException) -> RaymeshError:
    """For a call that ranks make together. Of a plain class, which any process can unpickle."""
    if isinstance(error, MemberLostError):
        return MemberLostError(str(error), error.group, error.rank)
    text = str(error.args[0]) if isinstance(error, RaymeshError) else f"it raised {error!r}"
    if isinstance(error, asyncio.CancelledError):
        text = "it was cancelled"
    kind = next((k for k in (ConfigError, TransportError) if isinstance(error, k)), RaymeshError)
    return kind(f"the {operation} of rank {rank} failed: {text}")


class Losses(dict[str, str]):
    """Why each of the most recently lost members was lost, by id."""

    def add(self, member_id: str, reason: str) -> None:
        self.setdefault(member_id, reason)
        if len(self) > 4096:
            del self[next(iter(self))]


class Handlers(NamedTuple):
    on_message: Callable[["Peer", Message], None]
    on_question: Callable[["Peer", AnyQuestion], Awaitable[object]]
    on_lost: Callable[["Peer"], None]


class Peer:
    def __init__(self, local: LocalState, address: Address, handlers: Handlers) -> None:
        self.address = address
        self.lost: str | None = None
        """Set for good once the peer is closed, and otherwise only while its calls are failed."""
        self.closed = False
        self.losses = 0
        self.returned_in: int | None = None
        """The generation in which its part of a run has ended."""
        self.tasks = TaskOwner(asyncio.get_running_loop(), self._on_error)
        self.credit = CreditBalance()
        self.outgoing_ring: PushRing | None = None
        self.incoming_ring: MappedMemory | None = None
        self.moved: Counter[str] = Counter()
        self._local = local
        self._handlers = handlers
        self.reason = ""
        """Why it was last lost."""
        # If both ends dial at once there are two links. Each writes to its newest.
        self._links: list[ControlSocket] = []
        self.writing: ControlSocket | None = None
        self._reading: ControlSocket | None = None
        """The one on which the other end wrote last."""
        self._carrier: ControlSocket | None = None
        """The link that has been given every unacknowledged message."""
        self._is_redialling = False
        self._backlog: list[tuple[Message | PeerMessage, Future[None]]] = []
        self._unacknowledged: deque[bytes] = deque()
        self._acknowledged = 0
        self._unflushed: set[Future[None]] = set()
        self.received = 0
        """How many messages have arrived."""
        self._to_acknowledge = 0
        self._dialling: Future[None] | None = None
        self._questions: dict[int, Future[Any]] = {}
        self._numbers = itertools.count()

    def connect(self) -> None:
        if self.writing is None and self._dialling is None and self.lost is None:
            self._dialling = self.tasks.start(self._dial_link())

    def post(self, message: Message | PeerMessage) -> Future[None]:
        """Finishes once the message is on its way. Cancelling drops a `Push` that isn't."""
        if self.writing is not None:
            data = frame((self.received, CODES[type(message)], message[:]))
            self._to_acknowledge = 0
            self._unacknowledged.append(data)
            flushed = self.writing.send(data)
            self._local.busy_poll.extend((self._reading or self.writing).read)
            return flushed if flushed is FINISHED else self._follow(flushed, _unwatched())
        sent = _unwatched()
        if self.closed:
            fail(sent, self.error())
        else:
            self._backlog.append((message, sent))
            self.connect()
        return sent

    def post_when_connected(self, message: Message) -> None:
        """The same without dialling, for what only matters to a peer that is heard from."""
        if self.writing is not None:
            self.post(message)
        elif not self.closed:
            self._backlog.append((message, _unwatched()))

    def ask(self, question: Question[T]) -> Future[T]:
        answer: Future[T] = ignore_failure(Future())
        if self.lost is not None:
            fail(answer, self.error())
            return answer
        number = next(self._numbers)
        self._questions[number] = answer
        answer.add_done_callback(lambda _: self._questions.pop(number))
        self.post(Ask(number, question))
        return answer

    async def dial(self, channel: ChannelRequest | None = None) -> Stream:
        stream = await dial(self.address.host, self.address.port, self._local.secret)
        try:
            limit_retransmission(stream.connection, SILENCE_SECONDS)
            await stream.send(Hello(self._local.address, self.address.id, channel))
            if refusal := await stream.recv():
                raise ConnectionRefusedError(refusal)
            limit_retransmission(stream.connection, 0)
        except BaseException:
            stream.close()
            raise
        return stream

    def adopt(self, stream: Stream) -> None:
        link = self.writing = ControlSocket(stream.detach(), self._on_frame, self._drop)
        self._links.append(link)
        flushed = link.send(frame(self._acknowledged))
        for data in self._unacknowledged:
            flushed = link.send(data)
        for sent in list(self._unflushed):
            self._follow(flushed, sent)
        self._forget_ended()
        backlog, self._backlog = self._backlog, []
        for message, sent in backlog:
            self._follow(self.post(message), sent)
        self._carrier = link
        self._is_redialling = False

    def lose(self, reason: str) -> None:
        """Fail the calls in flight. Later ones dial again, unless the peer is closed."""
        if self.lost is not None:
            return
        links, self._links, self.writing = self._links, [], None
        self._carrier = None
        self._is_redialling = False
        for link in links:
            link.close()
        self.lost = self.reason = reason
        self.losses += 1
        if self._dialling is not None:
            self._dialling.cancel()
            self._dialling = None
        self._handlers.on_lost(self)
        for sent in [*self._unflushed, *(sent for _, sent in self._backlog)]:
            fail(sent, self.error())
        self._forget_ended()
        self.fail_questions(self.error())
        if not self.closed:
            self.lost = None

    def close(self, reason: str) -> None:
        self.closed = True
        self.lose(reason)
        self.tasks.close()
        self.outgoing_ring = self.incoming_ring = None
        self._backlog.clear()
        self._unacknowledged.clear()

    def count(self, transport: str, nbytes: int) -> None:
        self.moved[transport] += nbytes
        self._local.received[transport] += nbytes

    def error(self) -> MemberLostError:
        return lost_error(self.address, self.reason)

    def fail_questions(self, error: RaymeshError) -> None:
        for answer in list(self._questions.values()):
            fail(answer, error)

    def acknowledge(self) -> None:
        """Every message carries an ack. Send a bare one only when over 1 KiB is unacknowledged."""
        if self._to_acknowledge > 8 * _FRAME_OVERHEAD and self.writing is not None:
            self.post(Acknowledge())

    def tick(self) -> None:
        self.acknowledge()
        # TCP takes a quarter of an hour to give up a cut link that has bytes in flight. Dialling
        # again tells such a link from a peer that is merely too busy to read.
        if self.writing is not None and self.writing.is_stuck():
            self._drop(self.writing)

    def has_undelivered(self) -> bool:
        """Whether the other host may lack a message that counts as sent. Runs on any thread."""
        link = self._carrier
        is_under_way = self._is_redialling or (link is not None and link.has_undelivered())
        # A link that was replaced meanwhile has said nothing.
        return bool(self._unacknowledged) and (is_under_way or link is not self._carrier)

    def _follow(self, flushed: Future[None], sent: Future[None]) -> Future[None]:
        self._unflushed.add(sent)
        sent.add_done_callback(self._unflushed.discard)
        flushed.add_done_callback(lambda _: flushed.cancelled() or finish(sent, None))
        return sent

    def _forget_ended(self) -> None:
        kept = []
        for message, sent in self._backlog:
            if isinstance(message, Push) and sent.done():
                self.credit.refund(message.cost, message.credit)
            elif not (isinstance(message, Ask) and sent.done()):
                kept.append((message, sent))
        self._backlog = kept

    async def _dial_link(self) -> None:
        try:
            stream = await self.dial()
        except Exception as error:
            if isinstance(error, ConnectionRefusedError) and self.address.group:
                await asyncio.sleep(self._local.explanation_seconds)  # The news cancels this task.
            self._dialling = None
            if self.writing is None:
                self.lose(f"it can't be reached ({str(error) or 'no answer'})")
        else:
            self._dialling = None
            self.adopt(stream)

    def _drop(self, link: ControlSocket) -> None:
        """Only dialling again tells a broken connection from a dead peer."""
        self._links.remove(link)
        if link is self.writing:
            self._is_redialling = True
            self._carrier = None
            self.writing = None
        link.close()
        self.connect()

    def _on_frame(self, link: ControlSocket, body: bytes) -> None:
        if link.position is None:
            link.position = pickle.loads(body)
            return
        link.position += 1
        self._reading = link
        if link.position <= self.received:
            return
        self.received += 1
        self._to_acknowledge += len(body) + _FRAME_OVERHEAD
        try:
            acknowledged, code, fields = pickle.loads(body)
            while self._acknowledged < acknowledged:
                self._acknowledged += 1
                self._unacknowledged.popleft()
            message = tuple.__new__(TYPES[code], fields)
            if isinstance(message, PeerMessage):
                self._on_own_message(message)
            else:
                self._handlers.on_message(self, message)
        except Exception as error:
            self._on_error(error)
        if self._to_acknowledge >= _ACKNOWLEDGE_AT:
            self.acknowledge()

    def _on_error(self, error: BaseException) -> None:
        trace = "".join(traceback.format_exception(error))
        self._local.log.warning("a message was lost", peer=str(self.address), traceback=trace)
        lost = MessageLost(f"{self._local.address} lost a message from {self.address}: {error!r}")
        self._handlers.on_message(self, lost)
        self.post(lost)

    def _on_own_message(self, message: PeerMessage) -> None:
        if isinstance(message, Ask):
            self.tasks.start(self._answer(message))
        elif isinstance(message, Answer) and (answer := self._questions.get(message.number)):
            if message.error is None:
                finish(answer, message.result)
            else:
                fail(answer, message.error)

    async def _answer(self, ask: Ask) -> None:
        try:
            result = await self._handlers.on_question(self, ask.question)
            self.post(Answer(ask.number, result, None))
        except Exception as error:
            known = error if isinstance(error, RaymeshError) else TransportError(repr(error))
            self.post(Answer(ask.number, None, known))


def _unwatched() -> Future[None]:
    return ignore_failure(Future())
