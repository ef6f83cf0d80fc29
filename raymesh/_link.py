"""A process's one link to the coordinator: a pair socket, like those between members.

It delivers each message once and in order, and outlives a broken connection.

The link runs on the service loop. A process that uses queues opens a second *lane* of it from the
main loop, since passing each message between the two loops makes a small put a third slower.
"""

import asyncio
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from raymesh._event_loop import on_loop
from raymesh._future import Future, chain, fail, ignore_failure
from raymesh.errors import MemberLostError, RaymeshError, TransportError
from raymesh.transport._messaging.peer import Dismissed, Peer, describe_failed_dial
from raymesh.transport._messaging.protocol import Question
from raymesh.transport._messaging.switchboard import Switchboard
from raymesh.transport._net.address import Address
from raymesh.transport._net.stream import Stream

T = TypeVar("T")

QUEUE_LANE = "/queues"
"""The second lane greets the coordinator with this after its process's id."""
_REDIAL_SECONDS = 1.0


class Access(NamedTuple):
    """What a process needs to reach a mesh."""

    mesh: str
    coordinator: Address
    secret: bytes

    def __repr__(self) -> str:
        return f"<Access to mesh {self.mesh!r}>"


class Notice(NamedTuple):
    """Carries a message that gets no answer, to the coordinator or from it."""

    message: Any


def coordinator_died(mesh: str, cause: str = "") -> RaymeshError:
    return RaymeshError(
        f"the coordinator of mesh {mesh!r} has died, and its groups with it{cause}. "
        "Start a new mesh; a run resumes from its checkpoint_dir."
    )


class Link(Peer):
    """Create it on the switchboard's loop. `request` and `tell` may be called from any thread.

    A guest's link ends when the coordinator's host stays silent. Any other keeps dialling, since
    Ray decides whether that host is gone.
    """

    def __init__(
        self, switchboard: Switchboard, access: Access, *, is_guest: bool = False, lane: str = ""
    ) -> None:
        local = switchboard.local
        if lane:  # Without a port, since only this end dials it again.
            address = local.address._replace(id=local.address.id + lane, port=0)
            local = dataclasses.replace(local, address=address)
        super().__init__(local, access.coordinator, switchboard.handlers)
        self.loop = switchboard.loop
        self.ended: Future[None] = ignore_failure(Future())
        """Fails with the reason when the link has ended for good."""
        self._failure: RaymeshError | None = None
        self._mesh = access.mesh
        self._is_guest = is_guest
        self.was_connected = bool(lane)  # The first lane has shown that the address is right.
        self._listeners: dict[type, Callable[[Any], object]] = {}
        switchboard.handle(Notice, self._on_notice)
        switchboard.add(self)

    def listen(self, kind: type[T], listener: Callable[[T], object]) -> None:
        """Have `listener` called on the link's loop with each such message of the coordinator."""
        self._listeners[kind] = listener

    def request(self, question: Question[T]) -> Future[T]:
        """The coordinator acts on the question even if the future is cancelled."""
        answer: Future[T] = ignore_failure(Future())
        if self._failure is None:
            on_loop(self.loop, self._request, question, answer)
        else:
            fail(answer, self.error())
        return answer

    def tell(self, message: object) -> None:
        on_loop(self.loop, self.post, Notice(message))

    def end(self, error: RaymeshError) -> None:
        """Call this on the link's loop. Every request fails with `error` from now on."""
        if self._failure is None:
            self._failure = error
            self.close(str(error))

    def close(self, reason: str) -> None:
        self._failure = self._failure or RaymeshError("the link to the coordinator was closed")
        fail(self.ended, self._failure)
        super().close(reason)

    def error(self) -> RaymeshError:
        assert self._failure is not None
        return self._failure

    def _request(self, question: Question[T], answer: Future[T]) -> None:
        try:
            chain(self.ask(question), answer, cancel=False)
        except Exception as error:
            fail(answer, RaymeshError(f"a request to the coordinator can't be sent: {error}"))

    def _on_notice(self, _peer: Peer, notice: Notice) -> None:
        try:
            self._listeners[type(notice.message)](notice.message)
        except Exception as error:  # It may have been the news of a loss, so waits could hang.
            self._local.log.task_failed(error)
            self.end(RaymeshError(f"this process lost track of its mesh: {error!r}"))

    async def _dial_link(self) -> None:
        try:
            stream = await self._dial_patiently()
        except Exception as error:
            if self.writing is None:
                self.end(await self._explain(error))
            self._dialling = None
        else:
            self._dialling = None
            self.adopt(stream)

    def adopt(self, stream: Stream) -> None:
        self.was_connected = True
        super().adopt(stream)

    async def _dial_patiently(self) -> Stream:
        while True:
            try:
                return await self.dial()
            except (ConnectionRefusedError, PermissionError):
                raise
            except OSError as error:
                # A coordinator that thousands dial at once may hang up on some of them.
                is_there = self.was_connected or isinstance(error, ConnectionResetError)
                if self._is_guest or not is_there:
                    raise
            await asyncio.sleep(_REDIAL_SECONDS)

    async def _explain(self, error: Exception) -> RaymeshError:
        me = self._local.address
        where = f"the coordinator of mesh {self._mesh!r} at {self.address.host}:{self.address.port}"
        if isinstance(error, Dismissed):
            who = str(me) if me.group else "this driver"
            return MemberLostError(f"{who} was given up as lost: {error}", me.group, me.rank)
        if not self.was_connected:
            unreached = TransportError(f"{where} can't be reached ({describe_failed_dial(error)})")
            unreached.__cause__ = error
            return unreached
        if self._is_guest and isinstance(error, ConnectionError | PermissionError):
            ended = RaymeshError(f"{where} has ended ({describe_failed_dial(error)})")
            ended.__cause__ = error
            return ended
        if self._is_guest:
            problem = f"{me} is cut off from {where} ({describe_failed_dial(error)})"
            return MemberLostError(problem, me.group, me.rank)
        await asyncio.sleep(self._local.explanation_seconds)  # Ray may say why it has died.
        return coordinator_died(self._mesh)
