"""Finds the meetings that can never be complete, by asking every rank what it is doing.

A meeting is hopeless if a rank has returned from its call without beginning it, or if every rank
waits in a meeting that some other rank hasn't begun. Nobody asks until a wait has lasted a while.
"""

import contextlib
import copy
import math
import time
from collections.abc import Callable, Sequence

from raymesh._event_loop import on_loop
from raymesh._future import Future, all_of, ignore_failure, is_awaited, shield
from raymesh._group.meeting import Meeting, MeetingPlace
from raymesh._group.protocol import CheckMeeting, GetWhereabouts, GiveUp, MeetingId, Whereabouts
from raymesh._group.roster import Roster
from raymesh._group.table import mismatch_error
from raymesh.errors import ConfigError, MemberLostError, RaymeshError
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._net.address import Address

STALL_SECONDS = 5.0
"""Ranks may wait in different calls for this long, as when their tasks run in different orders."""
TICK_SECONDS = 0.5
_LONGEST_PAUSE = 5.0

DescribeCall = Callable[[int, str], tuple[dict[str, int], bool]]
"""Gives this rank's counts in a generation and a group call, and whether that call has returned."""


class StallWatch:
    """It runs on the service loop, since the user's code may block the main one."""

    def __init__(
        self,
        endpoint: Endpoint,
        places: Sequence[MeetingPlace],
        roster: Callable[[], Roster],
        describe_call: DescribeCall,
    ) -> None:
        self._endpoint = endpoint
        self._places = places
        self._roster = roster
        self._describe_call = describe_call
        self._due: dict[Meeting, float] = {}
        """Maps each meeting that was asked about to when it is next asked about."""
        self._surveys: dict[tuple[int, str], Future[list[Whereabouts]]] = {}
        endpoint.answer(GetWhereabouts, lambda _, asked: self._whereabouts(asked))
        endpoint.answer(CheckMeeting, lambda _, asked: self._check(asked))
        endpoint.handle(GiveUp, lambda _, give_up: self._give_up(give_up))

    def tick(self) -> None:
        now = time.monotonic()
        due = {}
        for place in self._places:
            for meeting in place.pending.copy().values():
                if meeting.has_everybody:
                    continue
                due[meeting] = self._due.get(meeting, meeting.began_at + TICK_SECONDS)
                if due[meeting] <= now:
                    due[meeting] = math.inf
                    self._endpoint.tasks.start(self._inquire(meeting))
        self._due = due

    async def _inquire(self, meeting: Meeting) -> None:
        check = CheckMeeting(meeting.id, meeting.what)
        with contextlib.suppress(RaymeshError):  # The meeting hears of a loss by itself.
            if meeting.position.rank:
                leader = self._endpoint.peer(meeting.roster.service_address(0))
                meeting.has_everybody |= await leader.ask(check)
            else:
                meeting.has_everybody |= await self._check(check)
        now = time.monotonic()
        self._due[meeting] = now + min((now - meeting.began_at) / 4, _LONGEST_PAUSE)

    def _give_up(self, give_up: GiveUp) -> None:
        for place in self._places:
            for meeting in filter(None, map(place.pending.get, give_up.ids)):
                on_loop(place.endpoint.loop, meeting.fail, copy.copy(give_up.error))

    def _whereabouts(self, asked: GetWhereabouts) -> Whereabouts:
        counts, has_returned = self._describe_call(asked.generation, asked.call)
        long_ago = time.monotonic() - STALL_SECONDS
        stalled = {
            name: meeting.what
            for place in self._places
            for name, meeting in place.pending.copy().items()
            if name[:2] == (asked.generation, asked.call) and meeting.began_at <= long_ago
            if meeting.outcome is not None and is_awaited(meeting.outcome)
        }
        return Whereabouts(counts, stalled, has_returned)

    async def _check(self, asked: CheckMeeting) -> bool:
        generation, call, _, _ = asked.id
        roster = self._roster()
        if roster.generation != generation:
            return False
        try:
            ranks = await shield(self._survey(roster, call))
        except MemberLostError as error:
            give_up: GiveUp | None = GiveUp(frozenset([asked.id]), error)
        else:
            if not _absent_from(asked.id, ranks):
                return True
            give_up = _judge(asked, ranks, roster.addresses)
        if give_up is not None:
            for rank in range(1, len(roster.addresses)):
                self._endpoint.peer(roster.service_address(rank)).post(give_up)
            self._give_up(give_up)
        return False

    def _survey(self, roster: Roster, call: str) -> Future[list[Whereabouts]]:
        """All who ask within a tick share one, or the messages would grow as the ranks' square."""
        name = roster.generation, call
        if name not in self._surveys:
            survey = self._surveys[name] = self._endpoint.tasks.launch(self._ask_all(roster, call))
            later = self._endpoint.loop.call_later
            survey.add_done_callback(lambda _: later(TICK_SECONDS, self._surveys.pop, name))
        return ignore_failure(self._surveys[name])

    async def _ask_all(self, roster: Roster, call: str) -> list[Whereabouts]:
        question = GetWhereabouts(roster.generation, call)
        others = [roster.service_address(rank) for rank in range(1, len(roster.addresses))]
        answers = [self._endpoint.peer(address).ask(question) for address in others]
        await all_of(answers)
        return [self._whereabouts(question), *(each.result() for each in answers)]


def _judge(
    asked: CheckMeeting, ranks: Sequence[Whereabouts], addresses: Sequence[Address]
) -> GiveUp | None:
    for rank in _absent_from(asked.id, ranks):
        if ranks[rank].has_returned:
            error = ConfigError(
                f"{addresses[rank]} has returned from its call, so it will never call "
                f"{asked.what}, as other ranks have. Every rank must make the same calls."
            )
            return GiveUp(frozenset([asked.id]), error)
    stalled = {name for each in ranks for name in each.stalled}
    incomplete = frozenset(name for name in stalled if _absent_from(name, ranks))
    calls = {}
    for rank, whereabouts in enumerate(ranks):
        waits = [what for name, what in whereabouts.stalled.items() if name in incomplete]
        if not waits:
            return None
        calls[rank] = waits[0]
    return GiveUp(incomplete, mismatch_error(calls))


def _absent_from(name: MeetingId, ranks: Sequence[Whereabouts]) -> list[int]:
    _, _, series, number = name
    return [rank for rank, each in enumerate(ranks) if each.counts.get(series, 0) <= number]
