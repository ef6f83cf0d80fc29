"""The conversation with one other endpoint: messages, questions, and its loss."""

import asyncio
import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from raymesh._future import Future, background, chain
from raymesh.errors import MemberLostError, RaymeshError, TransportError
from raymesh.transport._gate import dial
from raymesh.transport._link import Link
from raymesh.transport._local import Address, Local
from raymesh.transport._tray import Tray
from raymesh.transport._wire import Wire

Handlers = Mapping[str, Callable[..., Any]]


def lost_error(address: Address, reason: str) -> MemberLostError:
    return MemberLostError(
        f"{address} at {address.host} is lost: {reason}. "
        "mesh.run replaces lost members itself, and a spawned group does at refresh().",
        address.group,
        address.rank,
    )


class Losses(dict[str, str]):
    """Why each of the most recently lost members was lost, by id."""

    def add(self, member_id: str, reason: str) -> None:
        self.setdefault(member_id, reason)
        if len(self) > 4096:
            del self[next(iter(self))]


class Peer:
    """Messages are tuples. The first element names a handler, which gets the peer and the rest."""

    def __init__(self, local: Local, address: Address, handlers: Handlers) -> None:
        self.address = address
        self.lost: str | None = None
        self.in_their_inbox = 0
        """Bytes of small messages that we sent and the peer hasn't reported as taken."""
        self.taken = 0
        """The same for the peer's messages, taken here and not yet reported."""
        self.outgoing_tray: Tray | None = None
        self.incoming_tray: memoryview | None = None
        self.moved: Counter[str] = Counter()
        self._local = local
        self._handlers = handlers
        # If both ends dial at once there are two links. Each writes to one only, keeping order.
        self._links: list[Link] = []
        self._backlog: list[tuple[Any, Future[None]]] = []
        self._dialling: asyncio.Task[None] | None = None
        self._questions: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()

    def connect(self) -> None:
        if not self._links and self._dialling is None and self.lost is None:
            self._dialling = background(self._dial_link())

    def post(self, message: tuple[Any, ...]) -> Future[None]:
        """Finishes once the message is on its way. Cancelling drops it if the link isn't up yet."""
        if self._links and self.lost is None:
            return self._links[0].send(message)
        sent: Future[None] = Future()
        sent._retrieved = True
        if self.lost is None:
            self._backlog.append((message, sent))
            self.connect()
        else:
            sent._fail(self.error())
        return sent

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
        self._links.append(Link(wire._detach(), self._local.vigil, self._dispatch, self.lose))
        backlog, self._backlog = self._backlog, []
        for message, sent in backlog:
            if not sent.done():
                chain(self.post(message), sent)
            elif message[0] == "letter":
                self.in_their_inbox -= message[-1]

    def lose(self, reason: str) -> None:
        if self.lost is not None:
            return
        for link in self._links:
            link.drain()
        self.lost = reason
        if self._dialling is not None:
            self._dialling.cancel()
        unsent = [sent for _, sent in self._backlog]
        for link in self._links:
            unsent += link.close()
        self.outgoing_tray = self.incoming_tray = None
        self._handlers["lost"](self)
        for sent in unsent:
            sent._fail(self.error())
        for answer in self._questions.values():
            if not answer.done():
                answer.set_exception(self.error())

    def error(self) -> MemberLostError:
        return lost_error(self.address, self.lost or "")

    async def _dial_link(self) -> None:
        try:
            self.adopt(await self.dial())
        except OSError as error:
            self.lose(f"it can't be reached ({error})")

    def _dispatch(self, message: tuple[Any, ...]) -> None:
        kind = message[0]
        if handler := self._handlers.get(kind):
            handler(self, *message[1:])
        elif kind == "question":
            background(self._answer(*message[1:]))
        else:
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
