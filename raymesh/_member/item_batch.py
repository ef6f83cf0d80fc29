"""A member's side of `group.map`: several quick items in one call, run one after another."""

import asyncio
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from raymesh import _fork
from raymesh._client.call import current_call
from raymesh._member import payloads
from raymesh._member.call_runner import is_to_be_awaited, pack_result
from raymesh._member.failure import failure_of
from raymesh.transport._net.address import Address

BATCH_SECONDS = 0.01
"""No item is started after this long. The driver gives the rest to whoever is free."""

_turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
"""By map, whose async items run one at a time too."""


class ItemBatch:
    """Its answer is a list: the packed results, how many items were started, and their seconds.

    An item that has raised has a `Failure` for its result, and is the last.
    """

    def __init__(
        self, function: Callable[[Any], Any], items: list[Any], map_id: str, address: Address
    ) -> None:
        self._turn = _turns.setdefault(map_id, asyncio.Lock())
        self._function, self._items, self._address = function, items, address
        self._results: list[Any] = []
        self._started = 0
        self._began = 0.0
        self._is_open = True
        self._depth = _fork.depth
        self._lock = threading.Lock()

    def run(self) -> list[Any] | Awaitable[list[Any]]:
        try:
            for item in self._start_items():
                if is_to_be_awaited(result := self._function(item)):
                    self._is_open = False  # The next item would start on the loop.
                    return self.run_async(result)
                self._keep(result)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            self._keep_failure(error)
        return self._answer()

    async def run_async(self, pending: Awaitable[Any] | None = None) -> list[Any]:
        try:
            async with self._turn:
                if pending is not None:
                    self._keep(await pending)
                for item in self._start_items():
                    self._keep(await self._function(item))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            self._keep_failure(error)
        return self._answer()

    def recall(self) -> list[Any]:
        """From any thread: start no more, and answer with what there is so far."""
        with self._lock:
            self._is_open = False
            return self._answer()

    def _start_items(self) -> Iterator[Any]:
        call, self._began = current_call(), self._began or time.monotonic()
        for item in self._items:
            if self._depth != _fork.depth:  # A child that has left the function must end.
                return
            is_late = self._started and time.monotonic() - self._began > BATCH_SECONDS
            with self._lock:
                if not self._is_open or is_late or (call and call.cancelled):
                    return
                self._started += 1
            yield payloads.unpack(item)

    def _keep(self, result: Any) -> None:
        self._results.append(pack_result(result))

    def _keep_failure(self, error: BaseException) -> None:
        if self._depth != _fork.depth:
            raise error
        if call := current_call():
            call.end_receiving()
        self._results.append(failure_of(error, self._address))

    def _answer(self) -> list[Any]:
        return [list(self._results), self._started, time.monotonic() - self._began]
