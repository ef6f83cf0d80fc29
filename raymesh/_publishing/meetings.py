"""The directory's side of calls that ranks make together: each step waits for them all."""

import copy
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raymesh._publishing.requests import Request, Round
from raymesh.errors import ConfigError, RaymeshError, TransportError
from raymesh.transport._messaging.peer import lost_error, returned_error
from raymesh.transport._net.address import Address

MISMATCH_SECONDS = 5.0
"""Ranks may be in different calls for this long, as when their tasks run in different orders."""
_REMEMBERED = 1024


class NotYet(Exception):
    """A request must wait. It is tried again when its meeting is woken."""


class Asked(NamedTuple):
    ticket: int
    member: str
    request: Request[Any]
    meeting: "Meeting"


@dataclass(eq=False)
class Meeting:
    call: Round
    woken: deque[Asked]
    """The table's."""
    steps: defaultdict[int, dict[int, Any]] = field(default_factory=lambda: defaultdict(dict))
    results: dict[int, Any] = field(default_factory=dict)
    """By step, what the first rank to go on has decided for all."""
    error: RaymeshError | None = None
    parked: list[Asked] = field(default_factory=list)
    stuck_since: float | None = None
    _complete: dict[int, list[Any]] = field(default_factory=dict)

    def gather(self, rank: int, step: int, value: Any) -> list[Any]:
        """Every rank's value. Raises `NotYet` while one is missing."""
        if self.error is not None:
            raise copy.copy(self.error)  # A traceback would keep the frames of all who raise it.
        if step not in self._complete:
            arrived = self.steps[step]
            arrived[rank] = value
            if len(arrived) < self.call.size:
                raise NotYet
            self._complete[step] = [arrived[each] for each in sorted(arrived)]
            self.wake()
        return self._complete[step]

    def wake(self) -> None:
        self.woken.extend(self.parked)
        self.parked.clear()


@dataclass
class _Ranks:
    generation: int
    members: set[str]
    loss: RaymeshError | None = None
    returned: list[Address] = field(default_factory=list)


class MeetingTable:
    def __init__(self) -> None:
        self.open: dict[str, dict[tuple[Any, ...], Meeting]] = {}
        """By group, or by member for its calls alone."""
        self.woken: deque[Asked] = deque()
        self._failed: dict[tuple[Any, ...], RaymeshError] = {}
        """For the ranks that come late, and for a request that its cancellation has overtaken."""
        self._groups: dict[str, _Ranks] = {}

    def join(self, call: Round) -> Meeting:
        name = call[:-2]
        if name not in self._failed:
            meetings = self.open.setdefault(call.group, {})
            meeting = meetings.get(name) or meetings.setdefault(name, Meeting(call, self.woken))
            self._check_ranks(meeting)
        if name in self._failed:
            return Meeting(call, self.woken, error=self._failed[name])
        return meeting

    def has_ended_well(self, call: Round) -> bool:
        return call[:-2] not in self.open.get(call.group, ()) and call[:-2] not in self._failed

    def is_open(self, meeting: Meeting) -> bool:
        return self.open.get(meeting.call.group, {}).get(meeting.call[:-2]) is meeting

    def end(self, meeting: Meeting, error: RaymeshError | None = None) -> None:
        if not self.is_open(meeting):
            return
        name, meetings = meeting.call[:-2], self.open[meeting.call.group]
        del meetings[name]
        if not meetings:
            del self.open[meeting.call.group]
        if error is not None:
            meeting.error = self._failed[name] = copy.copy(error)
            if len(self._failed) > _REMEMBERED:
                del self._failed[next(iter(self._failed))]
            meeting.wake()

    def on_generation(self, group: str, generation: int, members: set[str]) -> None:
        if group not in self._groups or self._groups[group].generation < generation:
            self._groups[group] = _Ranks(generation, members)
            self._check_group(group)

    def on_lost(self, member: Address, reason: str) -> None:
        for meeting in self._of(member.id):
            self.end(meeting, lost_error(member, reason))
        ranks = self._groups.get(member.group)
        if ranks and member.id in ranks.members and ranks.loss is None:
            ranks.loss = lost_error(member, reason)
            self._check_group(member.group)
        for meeting in self._of(member.group):  # Its call may have overtaken its roster.
            if any(asked.member == member.id for asked in meeting.parked):
                self.end(meeting, lost_error(member, reason))

    def on_returned(self, member: Address, generation: int) -> None:
        if (ranks := self._groups.get(member.group)) and ranks.generation == generation:
            ranks.returned.append(member)
            self._check_group(member.group)

    def on_closed(self, group: str) -> None:
        """Another group may take its name."""
        self._groups.pop(group, None)
        for meeting in self._of(group):
            self.end(meeting, RaymeshError(f"group {group!r} was closed"))
        self._failed = {name: error for name, error in self._failed.items() if name[0] != group}

    def end_mismatched(self, now: float) -> bool:
        """Fails the calls that wait for ranks which all wait in other calls.

        Returns whether any call waits for a rank.
        """
        by_group = defaultdict(list)
        for group in self._groups:
            for meeting in self._of(group):
                if 0 < len(meeting.steps[0]) < meeting.call.size:
                    by_group[meeting.call[:2]].append(meeting)
        for meetings in by_group.values():
            calls = {rank: each.call for each in meetings for rank in each.steps[0]}
            for meeting in meetings:
                bad_key = self._failed.get((*meeting.call[:4], "", 0))
                if len(calls) < meeting.call.size and bad_key is None:
                    meeting.stuck_since = None
                elif meeting.stuck_since is None:
                    meeting.stuck_since = now
                elif now - meeting.stuck_since >= MISMATCH_SECONDS:
                    self.end(meeting, bad_key or _mismatch(calls))
        return bool(by_group)

    def _of(self, group: str) -> list[Meeting]:
        return list(self.open.get(group, {}).values())

    def _check_group(self, group: str) -> None:
        for meeting in self._of(group):
            self._check_ranks(meeting)

    def _check_ranks(self, meeting: Meeting) -> None:
        call = meeting.call
        if (ranks := self._groups.get(call.group)) is None or call.generation > ranks.generation:
            return
        if call.generation < ranks.generation:
            moved = f"group {call.group!r} went on to generation {ranks.generation}"
            self.end(meeting, TransportError(moved))
        elif ranks.loss is not None:
            self.end(meeting, ranks.loss)
        for member in ranks.returned:
            if member.rank not in meeting.steps[0]:
                self.end(meeting, returned_error(member, f"{call.operation} {call.key!r}"))


def _mismatch(calls: dict[int, Round]) -> ConfigError:
    described = {
        call[:-2]: f"rank {rank} in {call.operation}({call.key!r})" for rank, call in calls.items()
    }
    return ConfigError(
        f"the ranks wait in different calls with together=True: {', '.join(described.values())}. "
        "Every rank must make the same ones, within the same group.call or run."
    )
