"""The directory's side of calls that ranks make together: each step waits for them all."""

import copy
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from raymesh._event_loop import Signal
from raymesh.errors import ConfigError, RaymeshError, TransportError
from raymesh.transport._messaging.peer import lost_error, returned_error
from raymesh.transport._net.address import Address
from raymesh.transport._publishing.requests import Round

MISMATCH_SECONDS = 5.0
"""Ranks may be in different calls for this long, as when their tasks run in different orders."""
_REMEMBERED = 1024


@dataclass(eq=False)
class Meeting:
    call: Round
    steps: defaultdict[int, dict[int, Any]] = field(default_factory=lambda: defaultdict(dict))
    results: dict[int, Any] = field(default_factory=dict)
    """By step, what the first rank to go on has decided for all."""
    error: RaymeshError | None = None
    changed: Signal = field(default_factory=Signal)
    stuck_since: float | None = None

    def arrive(self, rank: int, step: int, value: Any) -> list[Any] | None:
        """Every rank's value, if this one was the last."""
        self.check()
        self.steps[step][rank] = value
        if (values := self._values(step)) is not None:
            self.changed.fire()
        return values

    async def gather(self, rank: int, step: int, value: Any) -> list[Any]:
        values = self.arrive(rank, step, value)
        while values is None:
            self.check()
            await self.changed.wait()
            values = self._values(step)
        return values

    def check(self) -> None:
        if self.error is not None:
            raise copy.copy(self.error)  # A traceback would keep the frames of all who raise it.

    def _values(self, step: int) -> list[Any] | None:
        arrived = self.steps[step]
        return [arrived[r] for r in sorted(arrived)] if len(arrived) == self.call.size else None


@dataclass
class _Ranks:
    generation: int
    members: set[str]
    loss: RaymeshError | None = None
    returned: list[Address] = field(default_factory=list)


class MeetingTable:
    def __init__(self) -> None:
        self.open: dict[tuple[Any, ...], Meeting] = {}
        self._failed: dict[tuple[Any, ...], RaymeshError] = {}
        """For the ranks that come late, and for a request that its cancellation has overtaken."""
        self._groups: dict[str, _Ranks] = {}

    def join(self, call: Round) -> Meeting:
        name = call[:-2]
        if name not in self._failed:
            meeting = self.open.get(name) or self.open.setdefault(name, Meeting(call))
            self._check_ranks(meeting)
        if name in self._failed:
            return Meeting(call, error=self._failed[name])
        return meeting

    def find(self, call: Round) -> Meeting | None:
        """`None` if it has ended well."""
        return self.join(call) if call[:-2] in self.open or call[:-2] in self._failed else None

    def end(self, meeting: Meeting, error: RaymeshError | None = None) -> None:
        if self.open.pop(meeting.call[:-2], None) and error is not None:
            meeting.error = self._failed[meeting.call[:-2]] = copy.copy(error)
            if len(self._failed) > _REMEMBERED:
                del self._failed[next(iter(self._failed))]
            meeting.changed.fire()

    def on_generation(self, group: str, generation: int, members: set[str]) -> None:
        if group not in self._groups or self._groups[group].generation < generation:
            self._groups[group] = _Ranks(generation, members)
            self._check_all()

    def on_lost(self, member: Address, reason: str) -> None:
        error = lost_error(member, reason)
        if (ranks := self._groups.get(member.group)) and member.id in ranks.members:
            ranks.loss = ranks.loss or error
        for meeting in list(self.open.values()):
            if meeting.call.group == member.id:
                self.end(meeting, error)
        self._check_all()

    def on_returned(self, member: Address, generation: int) -> None:
        if (ranks := self._groups.get(member.group)) and ranks.generation == generation:
            ranks.returned.append(member)
            self._check_all()

    def on_closed(self, group: str) -> None:
        """Another group may take its name."""
        self._groups.pop(group, None)
        for meeting in [each for each in self.open.values() if each.call.group == group]:
            self.end(meeting, RaymeshError(f"group {group!r} was closed"))
        self._failed = {name: error for name, error in self._failed.items() if name[0] != group}

    def end_mismatched(self, now: float) -> None:
        """Fails the calls that wait for ranks which all wait in other calls."""
        by_group = defaultdict(list)
        for meeting in self.open.values():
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

    def _check_all(self) -> None:
        for meeting in list(self.open.values()):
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
