"""A process's one link to the coordinator: a pair socket, like those between members.

It delivers each message once and in order, and outlives a broken connection. It also outlives the
coordinator: it tells the next life what this process has, and asks its open questions again.

The link runs on the service loop. A process that uses queues opens a second *lane* of it from the
main loop, since passing each message between the two loops makes a small put a third slower.
"""

import asyncio
import dataclasses
import errno
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from raymesh._event_loop import Signal, on_loop
from raymesh._future import Future, chain, fail, ignore_failure
from raymesh.errors import MemberLostError, RaymeshError, TransportError
from raymesh.transport._messaging.peer import Dismissed, Peer, describe_failed_dial
from raymesh.transport._messaging.protocol import Ask, Question
from raymesh.transport._messaging.switchboard import Switchboard
from raymesh.transport._net.address import Address
from raymesh.transport._net.handshake import is_refused
from raymesh.transport._net.stream import Stream
from raymesh.transport._net.tcp_state import SILENCE_SECONDS

T = TypeVar("T")

QUEUE_LANE = "/queues"
"""The second lane greets the coordinator with this after its process's id."""
RETURN_SECONDS = 60.0
"""A coordinator that Ray hasn't started again by then counts as gone."""
_REDIAL_SECONDS = 0.5


class Access(NamedTuple):
    """What a process needs to reach a mesh."""

    mesh: str
    coordinator: Address
    secret: bytes
    uses_tls: bool = False
    inviter: Address | None = None
    """For a guest: its driver. While that listens, a coordinator that doesn't may come back."""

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


class Ledger:
    """What a service must tell the coordinator's next life. The link's loop calls each method."""

    def on_answer(self, question: Question[Any], result: Any) -> None:
        """The coordinator has granted the request, even if its caller no longer waits."""

    def report(self, unread: Sequence[Any]) -> Iterable[Any]:
        """`unread` has the notices that the last life may have missed. The link repeats none."""
        return ()

    def is_moot(self, question: Question[Any]) -> bool:
        """Whether an open question is not to be asked again."""
        return False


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
        self._is_lane = bool(lane)
        self._inviter = access.inviter
        self.ledgers: list[Ledger] = []
        self.first_life: int | None = None
        """That of the coordinator which it has first reached."""
        self.life = 0
        self.on_new_life: Callable[[], Iterable[Any]] = tuple
        """Gives the notices that end a report."""
        self._declared: dict[type, Any] = {}
        self._worth_dialling = Signal()
        self._listeners: dict[type, Callable[[Any], object]] = {}
        switchboard.handle(Notice, self._on_notice)
        switchboard.add(self)

    @property
    def was_connected(self) -> bool:
        """For a second lane, the first has shown that the address is right."""
        return self._is_lane or self.first_life is not None

    @property
    def is_down(self) -> bool:
        """Whether a request would have to wait for a connection."""
        return self.writing is None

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

    def declare(self, message: object) -> None:
        """The same for a fact that lasts. Each later life is told the last one of its kind."""
        on_loop(self.loop, self._declare, message)

    def dial_now(self) -> None:
        """The coordinator is known to be back."""
        on_loop(self.loop, self._worth_dialling.fire)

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

    def _declare(self, message: object) -> None:
        self._declared[type(message)] = message
        self.post(Notice(message))

    def _on_answer(self, number: int, result: object, error: RaymeshError | None) -> None:
        if error is None and number in self._questions:
            for ledger in self.ledgers:
                ledger.on_answer(self._questions[number][0], result)
        super()._on_answer(number, result, error)

    def _on_notice(self, _peer: Peer, notice: Notice) -> None:
        try:
            self._listeners[type(notice.message)](notice.message)
        except Exception as error:  # It may have been the news of a loss, so waits could hang.
            self._lose_track(error)

    def adopt(self, stream: Stream, life: int) -> None:
        if life < self.life:  # That life has dialled just before its end.
            stream.close()
            return self.connect()
        # A lane that is new has said nothing that could be lost.
        is_news = life > self.life and not (self._is_lane and self.first_life is None)
        self.life = life
        self.first_life = life if self.first_life is None else self.first_life
        if not is_news:
            return super().adopt(stream, life)
        unread = [fields[0] for name, fields in self._start_over() if name == Notice.__name__]
        super().adopt(stream, life)
        try:
            self._report(unread)
        except Exception as error:  # The coordinator would wait for it in vain.
            self._lose_track(error)

    def _report(self, unread: list[Any]) -> None:
        reports = [each for ledger in self.ledgers for each in ledger.report(unread)]
        for message in (*reports, *self._declared.values(), *self.on_new_life()):
            self.post(Notice(message))
        for number, (question, answer) in list(self._questions.items()):
            if any(ledger.is_moot(question) for ledger in self.ledgers):
                answer.cancel()
            else:
                self.post(Ask(number, question))

    def _lose_track(self, error: Exception) -> None:
        self._local.log.task_failed(error)
        self.end(RaymeshError(f"this process lost track of its mesh: {error!r}"))

    async def _dial_link(self) -> None:
        dialled = None
        try:
            dialled = await self._dial_patiently()
        except Exception as error:
            if self.writing is None:
                self.end(await self._explain(error))
        self._dialling = None
        if dialled is not None:
            self.adopt(*dialled)

    async def _dial_patiently(self) -> tuple[Stream, int] | None:
        """Gives `None` if the coordinator has dialled first."""
        refusals = 0
        while self.writing is None:
            try:
                return await self.dial()
            except (ConnectionRefusedError, PermissionError) as error:
                refusals += 1
                if error.errno != errno.ECONNREFUSED or not await self._may_return(refusals):
                    raise
            except OSError as error:
                # A coordinator that thousands dial at once may hang up on some of them.
                is_there = self.was_connected or isinstance(error, ConnectionResetError)
                if self._is_guest or not is_there:
                    raise
            await self._worth_dialling.wait(_REDIAL_SECONDS)
        return None

    async def _may_return(self, refusals: int) -> bool:
        if self._is_lane:  # It ends with the first lane.
            return True
        if refusals * _REDIAL_SECONDS > (RETURN_SECONDS if self.was_connected else SILENCE_SECONDS):
            return False
        if not self._is_guest:  # Ray tells its driver of a death that is final.
            return True
        return self._inviter is not None and not await is_refused(*self._inviter[1:3])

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
            seen = describe_failed_dial(error)
            ended = RaymeshError(f"{where} has ended ({seen}). Its driver's error says why.")
            ended.__cause__ = error
            return ended
        if self._is_guest:
            problem = f"{me} is cut off from {where} ({describe_failed_dial(error)})"
            return MemberLostError(problem, me.group, me.rank)
        await asyncio.sleep(self._local.explanation_seconds)  # Ray may say why it has died.
        return coordinator_died(
            self._mesh,
            f" (it didn't come back in {RETURN_SECONDS:g} s. Ray tells the cause only to its logs. "
            "One possible cause is that the head node is low on memory)",
        )
