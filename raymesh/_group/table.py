"""The table at rank 0. It waits for every rank at each step, and gives all the same outcome."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from raymesh._group.protocol import Abandon, Arrive, MeetingId, Verdict
from raymesh.errors import ConfigError, RaymeshError

Reply = Callable[[Verdict], object]

_NAMED_RANKS = 8


@dataclass(slots=True)
class _OpenMeeting:
    size: int
    replies: dict[int, Reply] = field(default_factory=dict)
    """For each rank that has come at all."""
    arrivals: dict[int, Arrive] = field(default_factory=dict)
    """Those of the current step."""
    is_last_step: bool = False
    is_sealed: bool = False
    """Whether rank 0 is doing what can't be undone, so that no rank may fail the meeting."""
    opened_at: float = field(default_factory=time.monotonic)


@dataclass(slots=True)
class _FailedMeeting:
    error: RaymeshError
    late: int
    """How many ranks have yet to come and hear of it."""


class MeetingTable:
    """It does no I/O, and one loop calls it."""

    def __init__(self) -> None:
        self.open: dict[MeetingId, _OpenMeeting] = {}
        self.failed: dict[tuple[int, str], dict[MeetingId, _FailedMeeting]] = {}
        """By generation and group call."""
        self._waited: defaultdict[tuple[int, int], float] = defaultdict(float)
        """By generation and rank, how long the meetings took to fill in which it came last."""

    def arrive(self, arrive: Arrive, reply: Reply) -> None:
        meeting = self.open.get(arrive.id)
        if meeting is None:
            # A later step may cross the verdict that has failed its meeting.
            if arrive.step or self._tell_late_rank(arrive.id, reply):
                return
            meeting = self.open[arrive.id] = _OpenMeeting(arrive.size)
        meeting.replies[arrive.rank] = reply
        meeting.arrivals[arrive.rank] = arrive
        if arrive.error is not None:
            self.abandon(Abandon(arrive.id, arrive.error))
        elif len(meeting.arrivals) == meeting.size:
            if not arrive.step:
                self._waited[arrive.id[0], arrive.rank] += time.monotonic() - meeting.opened_at
            self._complete_step(arrive.id, meeting)

    def conclude(self, name: MeetingId, answers: Sequence[Any]) -> None:
        """Ends a led step, with an answer for each rank. Rank 0 has its own already."""
        if (meeting := self.open.get(name)) is None:
            return
        if meeting.is_last_step:
            del self.open[name]
        for rank, reply in meeting.replies.items():
            if rank:
                reply(Verdict(name, answers[rank], meeting.is_last_step, None))

    def abandon(self, abandon: Abandon) -> None:
        name, error = abandon
        meeting = self.open.get(name)
        if meeting is None or meeting.is_sealed:
            return
        del self.open[name]
        if late := meeting.size - len(meeting.replies):
            generation, call, _, _ = name
            self.failed.setdefault((generation, call), {})[name] = _FailedMeeting(error, late)
        _tell_all(meeting, Verdict(name, None, True, error))

    def missing(self, name: MeetingId) -> list[int]:
        """The ranks that have yet to come. Any thread may call this."""
        meeting = self.open.get(name)
        return [r for r in range(meeting.size) if r not in meeting.replies] if meeting else []

    def waits(self, generation: int) -> dict[int, float]:
        """For how many seconds the others have waited for each rank. Any thread may call this.

        The oldest meeting that is still open counts for its lowest missing rank.
        """
        waits: defaultdict[int, float] = defaultdict(float)
        for (of_generation, rank), seconds in self._waited.copy().items():
            if of_generation == generation:
                waits[rank] = seconds
            elif of_generation < generation:
                self._waited.pop((of_generation, rank), None)
        for name, meeting in self.open.copy().items():
            if name[0] == generation and (missing := self.missing(name)):
                waits[missing[0]] += time.monotonic() - meeting.opened_at
                break
        return waits

    def forget(self, generation: int, is_abandoned: Callable[[str], bool]) -> None:
        """Drops the records that no rank needs, since it has been told in another way."""
        for name in [each for each in self.open if each[0] < generation]:
            del self.open[name]
        for earlier, call in list(self.failed):
            if earlier < generation or is_abandoned(call):
                del self.failed[earlier, call]

    def _tell_late_rank(self, name: MeetingId, reply: Reply) -> bool:
        generation, call, _, _ = name
        failed = self.failed.get((generation, call))
        if failed is None or name not in failed:
            return False
        meeting = failed[name]
        meeting.late -= 1
        if not meeting.late:
            del failed[name]
        if not failed:
            del self.failed[generation, call]
        reply(Verdict(name, None, True, meeting.error))
        return True

    def _complete_step(self, name: MeetingId, meeting: _OpenMeeting) -> None:
        arrivals = meeting.arrivals
        meeting.arrivals = {}
        first = arrivals[0]
        values = {}
        wants_more = False
        for rank, arrive in arrivals.items():
            if arrive.what != first.what:
                calls = {rank: each.what for rank, each in arrivals.items()}
                return self.abandon(Abandon(name, mismatch_error(calls)))
            if arrive.value is not None:
                values[rank] = arrive.value
            wants_more |= arrive.wants_more
        meeting.is_last_step = not wants_more
        verdict = Verdict(name, values, meeting.is_last_step, None)
        if first.is_led:
            meeting.replies[0](verdict)
            return
        if meeting.is_last_step:
            del self.open[name]
        _tell_all(meeting, verdict)


def mismatch_error(calls: Mapping[int, str]) -> ConfigError:
    """`calls` maps each rank to what it has called."""
    callers: defaultdict[str, list[int]] = defaultdict(list)
    for rank in sorted(calls):
        callers[calls[rank]].append(rank)
    described = []
    for call, ranks in callers.items():
        named = ", ".join(f"rank {rank}" for rank in ranks[:_NAMED_RANKS])
        if len(ranks) > _NAMED_RANKS:
            named += f" and {len(ranks) - _NAMED_RANKS} more"
        described.append(f"{named} called {call}")
    return ConfigError(
        f"the ranks wait in different calls: {'; '.join(described)}. "
        "Every rank must make the same calls, in the same order."
    )


def _tell_all(meeting: _OpenMeeting, verdict: Verdict) -> None:
    """Rank 0 comes last, since its code may go on to block the loop."""
    for rank, reply in meeting.replies.items():
        if rank:
            reply(verdict)
    if 0 in meeting.replies:
        meeting.replies[0](verdict)
