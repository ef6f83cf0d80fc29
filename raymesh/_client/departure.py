"""A member's or a guest's last steps before a planned end, so that no value goes with it."""

import asyncio
import time

import anyio

from raymesh._client.client import Client
from raymesh._future import Future, ignore_failure, until_ended
from raymesh._messages import DepartureStage
from raymesh.transport._net.address import Address

_ANSWER_SECONDS = 1.0
"""The driver gets an answer this often, which tells it that the member hasn't frozen."""
_BRIEF_SECONDS = 2.0
_PATIENCE_SECONDS = 60.0
"""The user's code may block the loop. It is waited for this long if it holds values."""


class Departure:
    """Run it on another loop than the main one, which the user's code may block."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._tasks = client.endpoint.tasks
        self._sealing = ignore_failure(self._tasks.launch(self._seal()))
        self._bequeathing: Future[None] | None = None
        self._turn = self._sealing
        self._turn_asked_at = time.monotonic()

    async def advance(self, heir: Address | None, *, whole_group: bool) -> DepartureStage:
        """Raises if the puts can't be handed over."""
        with anyio.move_on_after(_ANSWER_SECONDS):
            if self._uses_queues() and not self._is_loop_stuck():
                await until_ended([self._sealing])
                if self._sealing.result() and heir is None:
                    return "needs an heir"
                if heir is not None:
                    await self._bequeath(heir)
            while self._client.has_undelivered(in_group=not whole_group):
                await asyncio.sleep(0.002)
            return "stuck" if self._is_loop_stuck() and self._has_values() else "done"
        return "under way"

    async def _seal(self) -> bool:
        self._client.queues.stop_taking()
        self._client.receives.give_back_all()
        return self._client.queues.seal()

    async def _bequeath(self, heir: Address) -> None:
        if self._bequeathing is None:
            self._bequeathing = self._tasks.launch(self._client.queues.bequeath(heir))
        await until_ended([self._bequeathing])
        if (error := self._bequeathing.exception()) is not None:
            raise error

    def _has_values(self) -> bool:
        return self._client.queues.has_puts() or bool(self._client.receives.takes)

    def _uses_queues(self) -> bool:
        return self._sealing.done() or self._has_values() or self._client.queues.has_takes()

    def _is_loop_stuck(self) -> bool:
        now = time.monotonic()
        if self._turn.done():
            self._turn = ignore_failure(self._tasks.launch(asyncio.sleep(0, False)))
            self._turn_asked_at = now
        limit = _PATIENCE_SECONDS if self._has_values() else _BRIEF_SECONDS
        return now - self._turn_asked_at > limit


def is_settled(client: Client) -> bool:
    """Whether nothing would be lost if this process ended now."""
    uses_queues = client.queues.has_puts() or client.queues.has_takes() or client.receives.takes
    return not (uses_queues or client.receives.timed_out or client.has_undelivered(in_group=True))
