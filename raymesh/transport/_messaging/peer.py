"""The conversation with one other endpoint: messages, questions, and its loss.

It outlives its connections. Messages are counted, and kept until the other end has acknowledged
them. A new connection starts with those, and the reader skips the ones that it has had.
"""

import asyncio
import inspect
import itertools
import pickle
import traceback
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any

from raymesh._future import FINISHED, Future, fail, finish, ignore_failure
from raymesh._tasks import background
from raymesh.errors import ConfigError, MemberLostError, RaymeshError, TransportError
from raymesh.transport._messaging.flow_control import CREDIT, FIRST_CREDIT
from raymesh.transport._messaging.push_ring import PushRing
from raymesh.transport._messaging.state import LocalState
from raymesh.transport._net.address import Address
from raymesh.transport._net.control_socket import ControlSocket
from raymesh.transport._net.frames import frame
from raymesh.transport._net.handshake import dial
from raymesh.transport._net.stream import Wire

Handlers = Mapping[str, Callable[..., Any]]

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


class Losses(dict[str, str]):
    """Why each of the most recently lost members was lost, by id."""

    def add(self, member_id: str, reason: str) -> None:
        self.setdefault(member_id, reason)
        if len(self) > 4096:
            del self[next(iter(self))]


class Peer:
    """Messages are tuples. The first element names a handler, which gets the peer and the rest."""

    def __init__(self, local: LocalState, address: Address, handlers: Handlers) -> None:
        self.address = address
        self.lost: str | None = None
        """Set for good once the peer is closed, and otherwise only while its calls are failed."""
        self.closed = False
        self.losses = 0
        self.returned_in: int | None = None
        """The generation in which its part of a run has ended."""
        self.in_their_inbox = CREDIT - FIRST_CREDIT
        """Bytes of small messages that we sent and the peer hasn't reported as taken."""
        self.taken = 0
        """The same for the peer's messages, taken here and not yet reported."""
        self.outgoing_tray: PushRing | None = None
        self.incoming_tray: memoryview | None = None
        self.moved: Counter[str] = Counter()
        self._local = local
        self._handlers = handlers
        self._reason = ""
        # If both ends dial at once there are two links. Each writes to its newest.
        self._links: list[ControlSocket] = []
        self.writing: ControlSocket | None = None
        self._backlog: list[tuple[Any, Future[None]]] = []
        self._unacknowledged: deque[bytes] = deque()
        self._acknowledged = 0
        self._unflushed: set[Future[None]] = set()
        self._received = 0
        self._to_acknowledge = 0
        self._dialling: asyncio.Task[None] | None = None
        self._questions: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()

    def connect(self) -> None:
        if self.writing is None and self._dialling is None and self.lost is None:
            self._dialling = background(self._dial_link())

    def post(self, message: tuple[Any, ...]) -> Future[None]:
        """Finishes once the message is on its way. Cancelling drops a letter that isn't."""
        if self.writing is not None:
            data, self._to_acknowledge = frame((self._received, message)), 0
            self._unacknowledged.append(data)
            flushed = self.writing.send(data)
            return flushed if flushed is FINISHED else self._follow(flushed, _unwatched())
        sent = _unwatched()
        if self.closed:
            fail(sent, self.error())
        else:
            self._backlog.append((message, sent))
            self.connect()
        return sent

    def post_when_connected(self, message: tuple[Any, ...]) -> None:
        """The same without dialling, for what only matters to a peer that is heard from."""
        if self.writing is not None:
            self.post(message)
        elif not self.closed:
            self._backlog.append((message, _unwatched()))

    async def ask(self, *question: Any) -> Any:
        """The result of a handler at the peer."""
        if self.lost is not None:
            raise self.error()
        number = next(self._numbers)
        answer = self._questions[number] = asyncio.get_running_loop().create_future()
        try:
            self.post(("question", number, question))
            return await answer
        finally:
            del self._questions[number]

    async def dial(self, *purpose: Any) -> Wire:
        wire = await dial(self.address.host, self.address.port, self._local.secret)
        try:
            await wire.send((self._local.address, self.address.id, purpose))
            if refusal := await wire.recv():
                raise ConnectionRefusedError(refusal)
        except BaseException:
            wire._close()
            raise
        return wire

    def adopt(self, wire: Wire) -> None:
        link = self.writing = ControlSocket(
            wire._detach(), self._local.busy_poll, self._on_frame, self._drop
        )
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

    def lose(self, reason: str) -> None:
        """Fail the calls in flight. Later ones dial again, unless the peer is closed."""
        if self.lost is not None:
            return
        links, self._links, self.writing = self._links, [], None
        for link in links:
            link.close()
        self.lost = self._reason = reason
        self.losses += 1
        if self._dialling is not None:
            self._dialling.cancel()
            self._dialling = None
        self._handlers["lost"](self)
        for sent in [*self._unflushed, *(sent for _, sent in self._backlog)]:
            fail(sent, self.error())
        self._forget_ended()
        self.fail_questions(self.error())
        if not self.closed:
            self.lost = None

    def close(self, reason: str) -> None:
        self.closed = True
        self.lose(reason)
        self.outgoing_tray = self.incoming_tray = None
        self._backlog.clear()
        self._unacknowledged.clear()

    def error(self) -> MemberLostError:
        return lost_error(self.address, self._reason)

    def acknowledge(self) -> None:
        """Every message does. Alone it isn't worth one, unless the peer is keeping much."""
        if self._to_acknowledge > 8 * _FRAME_OVERHEAD and self.writing is not None:
            self.post(("acknowledged",))

    def _follow(self, flushed: Future[None], sent: Future[None]) -> Future[None]:
        self._unflushed.add(sent)
        sent.add_done_callback(self._unflushed.discard)
        flushed.add_done_callback(lambda _: flushed.cancelled() or finish(sent, None))
        return sent

    def _forget_ended(self) -> None:
        kept = []
        for message, sent in self._backlog:
            if message[0] == "letter" and sent.done():
                self.taken += message[-2]
                self.in_their_inbox -= message[-1]
            elif message[0] != "question" or not sent.done():
                kept.append((message, sent))
        self._backlog = kept

    async def _dial_link(self) -> None:
        try:
            wire = await self.dial()
        except OSError as error:
            self._dialling = None
            if self.writing is None:
                self.lose(f"it can't be reached ({str(error) or 'no answer'})")
        else:
            self._dialling = None
            self.adopt(wire)

    def _drop(self, link: ControlSocket) -> None:
        """Only dialling again tells a broken connection from a dead peer."""
        self._links.remove(link)
        if link is self.writing:
            self.writing = None
        link.close()
        self.connect()

    def _on_frame(self, link: ControlSocket, body: bytes) -> None:
        if link.position is None:
            link.position = pickle.loads(body)
            return
        link.position += 1
        if link.position <= self._received:
            return
        self._received += 1
        self._to_acknowledge += len(body) + _FRAME_OVERHEAD
        try:
            acknowledged, message = pickle.loads(body)
            while self._acknowledged < acknowledged:
                self._acknowledged += 1
                self._unacknowledged.popleft()
            if handler := self._handlers.get(message[0]):
                handler(self, *message[1:])
            else:
                self._handle_own(message)
        except Exception as error:
            self._local.log.warning(
                "a message was lost", peer=str(self.address), traceback=traceback.format_exc()
            )
            problem = f"{self._local.address} lost a message from {self.address}: {error!r}"
            self._handlers["garbled"](self, problem)
            self.post(("garbled", problem))
        if self._to_acknowledge >= _ACKNOWLEDGE_AT:
            self.acknowledge()

    def fail_questions(self, error: RaymeshError) -> None:
        for answer in self._questions.values():
            if not answer.done():
                answer.set_exception(error)

    def _handle_own(self, message: tuple[Any, ...]) -> None:
        if message[0] == "question":
            background(self._answer(*message[1:]))
        elif message[0] == "answer":
            _, number, result, error = message
            answer = self._questions.get(number)
            if answer is None or answer.done():
                return
            if error is None:
                answer.set_result(result)
            else:
                answer.set_exception(error)

    async def _answer(self, number: int, question: tuple[Any, ...]) -> None:
        try:
            result = self._handlers[question[0]](self, *question[1:])
            if inspect.isawaitable(result):
                result = await result
            self.post(("answer", number, result, None))
        except Exception as error:
            known = error if isinstance(error, RaymeshError) else TransportError(repr(error))
            self.post(("answer", number, None, known))


def _unwatched() -> Future[None]:
    future: Future[None] = Future()
    ignore_failure(future)
    return future
