"""The coordinator's end of every link. It turns messages into events, and posts the core's."""

import functools
import itertools
import pickle
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

from raymesh._control.core import events, instructions
from raymesh._future import Future, fail, finish, until_ended
from raymesh._link import QUEUE_LANE, Notice
from raymesh._messages import PROCESS_ENDED
from raymesh._messages.screening import conforms, load_screened
from raymesh._queues.protocol import FromMatcher
from raymesh.errors import RaymeshError
from raymesh.transport._messaging.peer import Peer
from raymesh.transport._messaging.protocol import Hello, Ping, Question
from raymesh.transport._messaging.state import LocalState
from raymesh.transport._messaging.switchboard import Switchboard
from raymesh.transport._net.address import Address

_KILL_SECONDS = 5.0
"""A lost member keeps its link until Ray has killed it, or its last act would be to report that."""
_DIALS_AT_ONCE = 32
_DIAL_PAUSE = 0.01


class Links(Switchboard):
    """What comes from a guest, or from a process that has yet to arrive, is screened."""

    def __init__(self, local: LocalState, report: Callable[[events.CoreEvent], None]) -> None:
        local.loads = load_screened
        super().__init__(local, local.address.port)
        self._undialled: deque[Peer] = deque()
        self._report = report
        self._open: dict[str, Peer] = {}
        self._tickets = itertools.count()
        self._answers: dict[int, Future[Any]] = {}
        self.handle(Notice, self._on_notice)
        self.answer(Question, self._on_question)

    def ask_core(self, make_event: Callable[[int], events.CoreEvent]) -> Future[Any]:
        """`make_event` is given the ticket under which the core will respond."""
        ticket = next(self._tickets)
        answer = self._answers[ticket] = Future()
        try:
            self._report(make_event(ticket))
        except Exception:
            self._answers.pop(ticket, None)
            raise
        return answer

    def respond(self, ticket: int, outcome: Any) -> None:
        if (answer := self._answers.pop(ticket, None)) is None:
            return
        if isinstance(outcome, RaymeshError):
            fail(answer, outcome)
        else:
            finish(answer, outcome)

    def trust(self, peer: Peer) -> Peer:
        peer.loads = pickle.loads
        return peer

    async def until_taken(self, recipients: Collection[str]) -> None:
        """Until each has dealt with what was posted to it so far, or is gone."""
        peers = filter(None, map(self._open.get, recipients))
        await until_ended([peer.ask(Ping()) for peer in peers])

    def carry_out(self, instruction: instructions.LinkInstruction) -> None:
        match instruction:
            case instructions.Post(recipient, event):
                peer = self._open.get(recipient)
                if peer is not None and isinstance(event, FromMatcher):
                    lane = recipient + QUEUE_LANE
                    peer = self.find(lane) or self.peer(Address(lane, "", 0), dial=False)
                if peer is not None:
                    peer.post_when_connected(Notice(event))
            case instructions.PostToAll(event):
                for peer in list(self._open.values()):
                    peer.post_when_connected(Notice(event))
            case instructions.OpenLink(recipient, is_guest, address):
                # A driver attaches through Ray, and gives its address when it dials.
                known = address or Address(recipient, "", 0)
                peer = self.find(recipient) or self.peer(known, dial=False)
                self._open[recipient] = peer if is_guest else self.trust(peer)
                if address is not None and address.port:
                    self._undialled.append(peer)
                    if len(self._undialled) == 1:
                        self.loop.call_soon(self._dial_some)
            case instructions.CloseLink(recipient, reason):
                closing = self._open.pop(recipient, None)
                delay = 0.0
                if closing is not None and _is_trusted(closing):
                    delay = _KILL_SECONDS
                    closing.fail_questions(RaymeshError(reason))
                # Never at once, since the answer to its last question has yet to be posted.
                self.loop.call_later(delay, self._close_both_lanes, recipient, reason)

    def _dial_some(self) -> None:
        """That brings the living back at once, and shows the dead."""
        for _ in range(min(_DIALS_AT_ONCE, len(self._undialled))):
            self._undialled.popleft().connect()
        if self._undialled:
            self.loop.call_later(_DIAL_PAUSE, self._dial_some)

    def _close_both_lanes(self, owner: str, reason: str) -> None:
        self.declare_dead(owner, reason)
        if self.find(owner + QUEUE_LANE):
            self.declare_dead(owner + QUEUE_LANE, reason)

    def _on_new_peer(self, peer: Peer) -> None:
        owner = _owner(peer)
        if owner in self.dead:
            self.declare_dead(peer.address.id, self.dead[owner])
        elif owner in self._open:
            peer.loads = self._open[owner].loads

    def _on_notice(self, peer: Peer, notice: Notice) -> None:
        self._report(events.Received(_owner(peer), _screened(peer, notice.message)))

    def _on_question(self, peer: Peer, question: Question[Any]) -> Future[Any]:
        return self.ask_core(
            functools.partial(events.Received, _owner(peer), _screened(peer, question))
        )

    def _check_hello(self, hello: Any) -> bool:
        if not conforms(hello, Hello) or hello.channel is not None:
            return False
        # Ids are no secret, and a caller with another's id would take over its link.
        caller = hello.caller
        known = peer.address if (peer := self.find(caller.id)) else caller
        return not known.host or (known.host, known.port) == (caller.host, caller.port)

    def _on_lost(self, peer: Peer) -> None:
        is_spare_lane = peer.address.id != _owner(peer) and _owner(peer) in self._open
        if not (peer.closed or is_spare_lane):
            self._break_soon(peer, f"{PROCESS_ENDED}, or {peer.reason}")

    def _on_message_lost(self, peer: Peer, problem: str) -> None:
        super()._on_message_lost(peer, problem)
        if not _is_trusted(peer):
            self._break_soon(peer, f"it sent what the coordinator can't read: {problem!s:.300}")

    def _break_soon(self, peer: Peer, reason: str) -> None:
        """The core may be in the middle of a step."""
        self.loop.call_soon(self._report, events.LinkBroken(_owner(peer), reason))


def _owner(peer: Peer) -> str:
    return peer.address.id.removesuffix(QUEUE_LANE)


def _is_trusted(peer: Peer) -> bool:
    return peer.loads is pickle.loads


def _screened(peer: Peer, message: Any) -> Any:
    if not (_is_trusted(peer) or conforms(message, type(message))):
        raise TypeError(f"a {type(message).__name__} has fields of the wrong types")
    return message
