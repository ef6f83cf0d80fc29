"""Finds out where the ranks are that a meeting has long waited for."""

import asyncio
from collections.abc import Callable, Sequence

import anyio

from raymesh._future import Future, ignore_failure, shield, until_ended
from raymesh._group import stacks
from raymesh._group.meeting import Meeting, MeetingPlace
from raymesh._group.protocol import FindLateRanks, GetStacks, MeetingId
from raymesh._group.roster import Roster
from raymesh.transport._messaging.endpoint import Endpoint

ANSWER_SECONDS = 2.0
_ASKED_RANKS = 8


class Latecomers:
    """It runs on the service loop, and only when a wait is about to be reported."""

    def __init__(
        self,
        endpoint: Endpoint,
        places: Sequence[MeetingPlace],
        roster: Callable[[], Roster],
        main_loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._endpoint = endpoint
        self._places = places
        self._roster = roster
        self._main_loop = main_loop
        self._searches: dict[MeetingId, Future[str]] = {}
        endpoint.answer(GetStacks, lambda _, _asked: self._own_stacks())
        endpoint.answer(FindLateRanks, lambda _, asked: shield(self._search(asked.id)))

    def describe(self, meeting: Meeting) -> Future[str]:
        """Runs on any thread. The text is empty if no rank is late."""
        return ignore_failure(self._endpoint.tasks.launch(self._ask_rank_0(meeting)))

    async def _ask_rank_0(self, meeting: Meeting) -> str:
        if meeting.has_everybody:
            return ""
        if meeting.position.rank == 0:
            return await shield(self._search(meeting.id))
        leader = self._endpoint.peer(meeting.roster.service_address(0))
        with anyio.move_on_after(2 * ANSWER_SECONDS):
            return await leader.ask(FindLateRanks(meeting.id))
        return f"rank 0 {stacks.NO_ANSWER}"

    def _search(self, name: MeetingId) -> Future[str]:
        """The waiting ranks ask at about the same time, and share one search."""
        if name not in self._searches:
            search = self._searches[name] = self._endpoint.tasks.launch(self._ask_late_ranks(name))
            later = self._endpoint.loop.call_later
            search.add_done_callback(lambda _: later(ANSWER_SECONDS, self._searches.pop, name))
        return ignore_failure(self._searches[name])

    async def _ask_late_ranks(self, name: MeetingId) -> str:
        roster = self._roster()
        generation, _, _, _ = name
        if roster.generation != generation:
            return ""
        # No table has heard of the meeting if rank 0's code blocks the loop that would tell it.
        tables = [place.table for place in self._places if name in place.table.open]
        late = tables[0].missing(name)[:_ASKED_RANKS] if tables else [0]
        asked = {
            rank: self._endpoint.peer(roster.service_address(rank)).ask(GetStacks())
            for rank in late
            if rank
        }
        with anyio.move_on_after(ANSWER_SECONDS):
            await until_ended(asked.values())
        found = {rank: None if each.cancel() else each.result() for rank, each in asked.items()}
        if 0 in late:
            found[0] = self._own_stacks()
        return stacks.ranks_by_place({rank: stacks.in_one_line(found[rank]) for rank in late})

    def _own_stacks(self) -> stacks.Stacks:
        return stacks.capture(self._main_loop, with_source=False)
