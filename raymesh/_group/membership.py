"""A process's membership of a group. Every call that ranks make together begins here."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import anyio

from raymesh._event_loop import on_loop
from raymesh._future import Future, chain
from raymesh._group import stalls
from raymesh._group.latecomers import Latecomers
from raymesh._group.meeting import Meeting, MeetingPlace
from raymesh._group.roster import Position, Roster
from raymesh.transport._messaging.endpoint import Endpoint


class Scope:
    """What meetings are counted in: one group call, or else all that happens outside of those.

    A rank whose code has raised begins fewer meetings than the rest. Since each group call counts
    anew, their next meetings still pair up.
    """

    def __init__(self, call: str = "") -> None:
        self.call = call
        self.counts: defaultdict[int, Counter[str]] = defaultdict(Counter)
        """By generation, how many meetings of each series this rank has begun."""


FindScope = Callable[[str], tuple[Scope | None, bool]]
"""Gives a group call's scope if the call has come here, and whether it has returned."""


class Membership:
    def __init__(self, main: MeetingPlace, service: Endpoint) -> None:
        """Create it on the service loop."""
        self.roster = Roster(-1, (), (), ())
        self.position = Position(-1, rank=-1, size=0, local_rank=-1, local_size=0)
        self.main = main
        self.service = MeetingPlace(service)
        self.outside_calls = Scope()
        self.find_scope: FindScope = lambda _call: (None, False)
        self._lock = threading.RLock()
        places = [self.main, self.service]
        self._stalls = stalls.StallWatch(service, places, lambda: self.roster, self._describe_call)
        latecomers = Latecomers(service, places, lambda: self.roster, main.endpoint.loop)
        for place in places:
            place.describe_late = latecomers.describe

    def enter_generation(self, roster: Roster) -> None:
        position = Position.of(self.main.endpoint.local.address.id, roster)
        with self._lock:
            is_first = not self.roster.addresses
            self.roster = roster
            self.position = position
            for earlier in [each for each in self.outside_calls.counts if each < roster.generation]:
                del self.outside_calls.counts[earlier]
        for place in (self.main, self.service):
            on_loop(place.endpoint.loop, place.enter_generation, roster.generation)
        if is_first:
            self.service.endpoint.tasks.start(self._keep_watch())

    def begin(self, place: MeetingPlace, scope: Scope | None, series: str, what: str) -> Meeting:
        """Count this rank's next meeting. Runs on any thread. The caller must end the meeting."""
        scope = scope or self.outside_calls
        with self._lock:
            roster = self.roster
            counts = scope.counts[roster.generation]
            name = roster.generation, scope.call, series, counts[series]
            counts[series] += 1
            position = self.position
        leader = roster.service_address(0) if place is self.service else roster.addresses[0]
        return Meeting(place, name, what, roster, position, leader)

    def exchange(self, scope: Scope | None, series: str, what: str, value: Any) -> Future[Any]:
        """A meeting of one step. It gives the value of each rank that has brought one."""
        meeting = self.begin(self.service, scope, series, what)
        outcome: Future[dict[int, Any]] = Future(("{}", meeting), self.service.endpoint.local.log)
        on_loop(self.service.endpoint.loop, lambda: chain(meeting.gather(value), outcome))
        meeting.end_with(outcome)
        return outcome

    def _describe_call(self, generation: int, call: str) -> tuple[dict[str, int], bool]:
        # Whether it has returned is read first, since the counts can't change after that.
        scope, has_returned = self.find_scope(call) if call else (self.outside_calls, False)
        with self._lock:
            return dict(scope.counts.get(generation, {})) if scope else {}, has_returned

    async def _keep_watch(self) -> None:
        while True:
            await anyio.sleep(stalls.TICK_SECONDS)
            self._stalls.tick()
            for place in (self.main, self.service):
                if place.table.failed or place.table.open:
                    forgetting = place.generation, self.main.endpoint.is_abandoned
                    on_loop(place.endpoint.loop, place.table.forget, *forgetting)
