"""The conversation with one other endpoint: messages, questions, and its loss.

It outlives its connections. Messages are counted, and kept until the other end has acknowledged
them. A new connection starts with those, and the reader skips the ones that it has had.
"""

import asyncio
import itertools
import pickle
import traceback
from collections import Counter, deque
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

from raymesh._future import FINISHED, Future, fail, failure_in, finish, ignore_failure
from raymesh._tasks import TaskOwner
from raymesh.errors import ConfigError, MemberLostError, RaymeshError, TransportError
from raymesh.transport._messaging.flow_control import CreditBalance
from raymesh.transport._messaging.negotiation import SMALL_MESSAGE
from raymesh.transport._messaging.protocol import (
    Acknowledge,
    Answer,
    Ask,
    ChannelRequest,
    Dismissal,
    Hello,
    MessageLost,
    Push,
    Question,
)
from raymesh.transport._messaging.push_ring import MappedMemory, PushRing
from raymesh.transport._messaging.state import LocalState
from raymesh.transport._net.address import Address
from raymesh.transport._net.control_socket import ControlSocket
from raymesh.transport._net.frames import LENGTH, MAX_CONTROL_FRAME, frame
from raymesh.transport._net.handshake import dial
from raymesh.transport._net.stream import Stream

T = TypeVar("T")

Message = tuple[Any, ...]

_ACKNOWLEDGE_AT = 256 * 1024
_FRAME_OVERHEAD = 128


def lost_error(address: Address, reason: str) -> MemberLostError:
    return MemberLostError(
        f"{address} at {address.host} is lost: {reason}. "
        "mesh.run replaces lost members itself, a spawned group does at refresh(), and guests "
        "join again.",
        address.group,
        address.rank,
    )


def returned_error(address: Address, action: str) -> ConfigError:
    return ConfigError(
        f"{address} has returned from the function given to mesh.run, so it will never {action}. "
        "Keep it in the function until the other ranks are done with it."
    )


class Losses(dict[str, str]):
    """Why each of the most recently lost members was lost, by id."""

    MOST = 4096

    def add(self, member_id: str, reason: str) -> None:
        self.setdefault(member_id, reason)
        if len(self) > self.MOST:
            del self[next(iter(self))]


class Handlers(NamedTuple):
    messages: dict[str, tuple[Any, Callable[["Peer", Any], object]]]
    """Maps the name of each kind of message to its class and its handler."""
    questions: dict[type, Callable[["Peer", Any], object]]
    on_lost: Callable[["Peer"], None]
    on_message_lost: Callable[["Peer", str], None]


class Dismissed(ConnectionRefusedError):
    """The other end lives, and has given this process up as lost."""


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
        self.largest_push = SMALL_MESSAGE
        """The most tensors' bytes that ride the control socket."""
        self.outgoing_ring: PushRing | None = None
        self.incoming_ring: MappedMemory | None = None
        self.moved: Counter[str] = Counter()
        self.loads = local.loads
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
        self._backlog: list[tuple[Message, Future[None]]] = []
        self._unacknowledged: deque[bytes] = deque()
        self._acknowledged = 0
        self._unflushed: set[Future[None]] = set()
        self.received = 0
        """How many messages have arrived."""
        self._to_acknowledge = 0
        self._dialling: Future[None] | None = None
        self._questions: dict[int, tuple[Question[Any], Future[Any]]] = {}
        self._numbers = itertools.count()

    def connect(self) -> None:
        if self.writing is None and self._dialling is None and self.lost is None:
            self._dialling = self.tasks.start(self._dial_link())

    def post(self, message: Message) -> Future[None]:
        """Finishes once the message is on its way. Cancelling drops a `Push` that isn't."""
        if self.writing is not None:
            data = frame((self.received, type(message).__name__, message[:]), MAX_CONTROL_FRAME)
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

    def post_all(self, messages: list[Message]) -> None:
        """With one system call, for messages whose departure nobody waits for."""
        if self.writing is None:
            for message in messages:
                self.post(message)
            return
        frames = [
            frame((self.received, type(message).__name__, message[:]), MAX_CONTROL_FRAME)
            for message in messages
        ]
        self._to_acknowledge = 0
        self._unacknowledged += frames
        self.writing.send(b"".join(frames))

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
        self._questions[number] = question, answer
        answer.add_done_callback(lambda _: self._questions.pop(number))
        self.post(Ask(number, question))
        return answer

    async def dial(self, channel: ChannelRequest | None = None) -> tuple[Stream, int]:
        """Gives the connection, and the life of the other end."""
        local = self._local
        hello = Hello(local.address, self.address.id, channel, local.life)
        stream, reply = await dial(*self.address[1:3], local.credentials, hello, self.loads)
        if isinstance(reply, Dismissal | str):
            stream.close()
            raise ConnectionRefusedError(reply) if isinstance(reply, str) else Dismissed(*reply)
        return stream, reply or 0

    def adopt(self, stream: Stream, life: int) -> None:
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

    def error(self) -> RaymeshError:
        return lost_error(self.address, self.reason)

    def fail_questions(self, error: RaymeshError) -> None:
        for _, answer in list(self._questions.values()):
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

    def _start_over(self) -> list[tuple[str, Message]]:
        """For another life of the other end, which knows nothing of this conversation.

        Returns the name and the fields of each message that the last life may not have read.
        """
        links, self._links, self.writing = self._links, [], None
        for link in links:
            link.close()
        unread = [pickle.loads(data[LENGTH.size :])[1:] for data in self._unacknowledged]
        unread += [(type(message).__name__, message) for message, _ in self._backlog]
        self._unacknowledged.clear()
        self._backlog = []
        self._reading = None
        self.received = self._acknowledged = self._to_acknowledge = 0
        return unread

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
            stream, life = await self.dial()
        except Exception as error:
            if isinstance(error, ConnectionRefusedError) and self.address.group:
                await asyncio.sleep(self._local.explanation_seconds)  # The news cancels this task.
            self._dialling = None
            if self.writing is None:
                self.lose(f"it can't be reached ({describe_failed_dial(error)})")
        else:
            self._dialling = None
            self.adopt(stream, life)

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
        try:
            if link.position is None:
                link.position = int(self.loads(body))
                return
            link.position += 1
            self._reading = link
            if link.position <= self.received:
                return
            self.received += 1
            self._to_acknowledge += len(body) + _FRAME_OVERHEAD
            acknowledged, name, fields = self.loads(body)
            while self._acknowledged < acknowledged:
                self._unacknowledged.popleft()
                self._acknowledged += 1
            if name == "Answer":
                self._on_answer(*fields)
            elif name == "Ask":
                self._on_ask(*fields)
            elif name != "Acknowledge":
                kind, handler = self._handlers.messages[name]
                handler(self, tuple.__new__(kind, fields))
        except Exception as error:
            self._on_error(error)
        if self._to_acknowledge >= _ACKNOWLEDGE_AT:
            self.acknowledge()

    def _on_error(self, error: BaseException) -> None:
        trace = "".join(traceback.format_exception(error))
        self._local.log.warning("a message was lost", peer=str(self.address), traceback=trace)
        lost = MessageLost(f"{self._local.address} lost a message from {self.address}: {error!r}")
        self._handlers.on_message_lost(self, lost.problem)
        self.post(lost)

    def _on_answer(self, number: int, result: object, error: RaymeshError | None) -> None:
        if number not in self._questions:
            return
        _, answer = self._questions[number]
        if error is None:
            finish(answer, result)
        else:
            fail(answer, error)

    def _on_ask(self, number: int, question: object) -> None:
        handlers = self._handlers.questions
        handler = handlers.get(type(question)) or handlers[Question]
        outcome = handler(self, question)
        if not isinstance(outcome, Coroutine):
            self.post(Answer(number, outcome, None))
            return
        if not isinstance(outcome, Future):
            outcome = self.tasks.launch(outcome)
        ignore_failure(outcome).add_done_callback(lambda ended: self._reply(number, ended))

    def _reply(self, number: int, outcome: Future[Any]) -> None:
        error = failure_in(outcome)
        if error is None:
            try:
                self.post(Answer(number, outcome.result(), None))
                return
            except Exception as unsent:
                error = unsent
        known = error if isinstance(error, RaymeshError) else TransportError(repr(error))
        self.post(Answer(number, None, known))


def describe_failed_dial(error: Exception) -> str:
    if isinstance(error, Dismissed):
        return "it has given this process up as lost"
    return str(error) or "no answer"


def _unwatched() -> Future[None]:
    return ignore_failure(Future())
