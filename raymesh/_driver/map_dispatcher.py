"""Gives the items of a `group.map` to free members, and a lost member's to others.

A round trip would take longer than a quick item. So a member gets several in one *batch*, and has
its next batch waiting. What it hasn't started is recalled if an item turns out to be slow.
"""

import asyncio
import contextlib
import copy
import functools
import heapq
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raymesh._driver.member_actor import MemberActor
from raymesh._driver.supervisor import GroupSupervisor
from raymesh._future import Future, failure_in, ignore_failure
from raymesh._member import payloads
from raymesh._member.call_packer import PackedCall
from raymesh._member.callee import Callee
from raymesh._member.item_batch import BATCH_SECONDS
from raymesh._messages import Failure
from raymesh.errors import MemberError, MemberLostError, RaymeshError, TransportError

LARGEST_BATCH = 16
_BATCH_BYTES = 64 * 1024
_RECALL_SECONDS = 3 * BATCH_SECONDS
_SLOW_SECONDS = 0.25
"""Next to items that take this long, a round trip is nothing."""


@dataclass(order=True, slots=True)
class MapItem:
    index: int
    payload: Any = field(compare=False)
    size: int = field(compare=False)
    failures: int = field(default=0, compare=False)


class MapOutcome(NamedTuple):
    index: int  # type: ignore[assignment]
    result: Any
    """Packed, or a `Failure`, or an error."""
    size: int
    callee: Callee | None


@dataclass(eq=False)
class _Batch:
    actor: MemberActor
    callee: Callee
    items: dict[int, MapItem]
    """By place in the call, those that have neither a result nor another member yet."""
    call: Future[Any]
    number: int
    sent_at: float
    timer: asyncio.TimerHandle | None = None
    is_recalled: bool = False


class MapDispatcher:
    """It runs on the driver's loop. The consumer's thread only uses the public attributes."""

    def __init__(
        self,
        supervisor: GroupSupervisor,
        call: PackedCall,
        max_failures: int,
        on_news: Callable[[], None],
    ) -> None:
        self.drawn: deque[MapItem] = deque()
        self.outcomes: deque[MapOutcome] = deque()
        self.wants_items = True
        """Then `dispatch` must be called for what is drawn."""
        self.batch_size = 1
        self._supervisor, self._loop = supervisor, supervisor.session.loop
        self._call, self._max_failures, self._on_news = call, max_failures, on_news
        self._returned: list[MapItem] = []
        self._batches: dict[MemberActor, list[_Batch]] = {}
        self._item_seconds = math.inf
        """A recent mean."""
        self._closed = False

    def members(self) -> list[MemberActor]:
        return [actor for actor in self._supervisor.current.actors if not actor.lost]

    @property
    def is_idle(self) -> bool:
        return not self._batches

    def dispatch(self) -> None:
        if self._closed:
            return
        self._supervisor.followers.add(self._follow)
        free = deque(actor for actor in self.members() if actor not in self._batches)
        self.wants_items = bool(free)  # Before looking, so that no item is overlooked.
        while free and (waiting := len(self._returned) + len(self.drawn)):
            count = min(self.batch_size, math.ceil(waiting / len(free)))
            self._start(free.popleft(), self._next_items(count))
        self.wants_items = bool(free)
        for actor, (running, *following) in list(self._batches.items()):
            if following and free and following[0].items:
                self._recall(following[0])
                free.pop()
            elif not following and self._may_follow(running):
                self._start(actor, self._next_items(self.batch_size))

    def close(self) -> None:
        self._closed = True
        self._supervisor.followers.discard(self._follow)
        for batches in list(self._batches.values()):
            for batch in reversed(batches):
                batch.call.cancel()

    def _follow(self) -> None:
        self.dispatch()
        self._on_news()

    @property
    def _patience(self) -> float:
        return max(_RECALL_SECONDS, 4 * min(self._item_seconds, _SLOW_SECONDS))

    def _may_follow(self, running: _Batch) -> bool:
        """Whether the next items should wait at this batch's member."""
        return (
            self._item_seconds < _SLOW_SECONDS
            and self.batch_size < LARGEST_BATCH
            and len(self.drawn) > len(self._batches) // 2
            and not (self._returned or running.actor.lost or running.is_recalled)
            and not any(item.failures for item in running.items.values())
            and self._loop.time() - running.sent_at < self._patience
        )

    def _next_items(self, count: int) -> list[MapItem]:
        """One that has been with a lost member goes alone, in case it was the cause."""
        items: list[MapItem] = []
        size = 0
        while len(items) < count and (self._returned or self.drawn):
            item = self._returned[0] if self._returned else self.drawn[0]
            size += item.size
            if items and (size > _BATCH_BYTES or item.failures or items[0].failures):
                break
            items.append(heapq.heappop(self._returned) if self._returned else self.drawn.popleft())
        return items

    def _start(self, actor: MemberActor, items: list[MapItem]) -> None:
        callee = actor.callee
        assert callee is not None
        try:
            call, number = callee.call(self._call._replace(items=[each.payload for each in items]))
        except RaymeshError as error:
            self.outcomes.extend(MapOutcome(item.index, error, 0, None) for item in items)
            self._loop.call_soon(self._follow)
            return
        batch = _Batch(actor, callee, dict(enumerate(items)), call, number, self._loop.time())
        (batches := self._batches.setdefault(actor, [])).append(batch)
        if len(items) > 1 or len(batches) > 1:
            batch.timer = self._loop.call_later(self._patience, self._recall, batch)
        # Never at once, which would be in the middle of `dispatch`.
        on_end = functools.partial(self._loop.call_soon_threadsafe, self._on_end, batch)
        ignore_failure(call).add_done_callback(lambda _: on_end())

    def _on_end(self, batch: _Batch) -> None:
        self._batches[batch.actor].remove(batch)
        if not self._batches[batch.actor]:
            del self._batches[batch.actor]
        for following in self._batches.get(batch.actor, ()):
            following.sent_at = self._loop.time()
            if following.timer is not None and len(following.items) == 1:
                following.timer.cancel()
        if batch.timer is not None:
            batch.timer.cancel()
        if self._closed:
            return
        if (error := failure_in(batch.call)) is None:
            results, started, seconds = batch.call.result()
            self._take_in(batch, results, started)
            if started:
                self._learn(max(seconds / started, 1e-9))
        else:
            while batch.items:
                self._on_failure(batch, batch.items.popitem()[1], error)
        self._follow()

    def _learn(self, seconds: float) -> None:
        mean = seconds if self._item_seconds == math.inf else self._item_seconds
        self._item_seconds = 0.8 * mean + 0.2 * seconds
        fitting = int(BATCH_SECONDS / 2 / self._item_seconds)
        self.batch_size = max(min(fitting, 2 * self.batch_size, LARGEST_BATCH), 1)

    def _take_in(self, batch: _Batch, results: list[Any], started: int) -> None:
        for place in list(batch.items):
            if place >= started:
                heapq.heappush(self._returned, batch.items.pop(place))
            elif place < len(results):
                item, result = batch.items.pop(place), results[place]
                if isinstance(result, Failure) and isinstance(result.error, MemberLostError):
                    self._on_failure(batch, item, result.error)
                else:
                    size = payloads.size_of(result)
                    self.outcomes.append(MapOutcome(item.index, result, size, batch.callee))

    def _on_failure(self, batch: _Batch, item: MapItem, error: BaseException) -> None:
        is_loss = isinstance(error, MemberLostError | TransportError)
        if is_loss and not isinstance(error, MemberError):
            item.failures += not batch.actor.planned_loss
            if item.failures <= self._max_failures:
                return heapq.heappush(self._returned, item)
            error = copy.copy(error)  # The other items of its batch have it too.
            limit = self._max_failures
            error.add_note(f"That is failure {item.failures}, and max_failures is {limit}.")
        self.outcomes.append(MapOutcome(item.index, error, 0, None))

    def _recall(self, batch: _Batch) -> None:
        """A slow item must hold up neither the results before it nor the items behind it."""

        async def recall() -> None:
            answer = None
            with contextlib.suppress(RaymeshError):  # Its call tells of that too.
                answer = await batch.callee.recall(batch.number)
            if self._closed or batch.call.done():
                return
            if answer is None:  # This has overtaken the call.
                batch.is_recalled = False
                batch.timer = self._loop.call_later(self._patience, self._recall, batch)
            else:
                self._take_in(batch, *answer[:2])
                self._follow()

        if not (batch.is_recalled or batch.call.done()):
            batch.is_recalled = True
            self._supervisor.session.tasks.start(recall())
