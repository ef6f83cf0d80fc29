"""Finds out whether a producer that a taker couldn't reach is lost, back, or cut off from it."""

import asyncio
import time
from collections.abc import Callable

from raymesh._future import Future, failure_in
from raymesh.errors import MemberLostError
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._messaging.peer import Peer
from raymesh.transport._messaging.protocol import Ping
from raymesh.transport._net.address import Address

PATIENCE_SECONDS = 15.0
"""By default, the coordinator gives a silent node up sooner than this."""
_RETRY_SECONDS = 0.5


class Reachability:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._doubted: set[Peer] = set()
        self._watches: dict[Peer, Future[str | None]] = {}

    def is_doubted(self, producer: Address) -> bool:
        """A claim on it would keep its value from other takers until the dial has timed out."""
        return bool(self._doubted) and self._endpoint.peer(producer, dial=False) in self._doubted

    def watch(self, producer: Peer, on_verdict: Callable[[str | None], None]) -> None:
        """The verdict says why a live producer stays out of reach, and is otherwise `None`."""
        self._doubted = {each for each in self._doubted if not each.closed} | {producer}
        if producer not in self._watches:
            self._watches[producer] = self._endpoint.tasks.start(self._probe(producer))

        def on_end(watch: Future[str | None]) -> None:
            if failure_in(watch) is None:
                on_verdict(watch.result())

        self._watches[producer].add_done_callback(on_end)

    async def _probe(self, producer: Peer) -> str | None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        try:
            while True:
                await asyncio.sleep(_RETRY_SECONDS)
                try:
                    await producer.ask(Ping())
                except MemberLostError:
                    if not producer.closed and time.monotonic() < deadline:
                        continue
                    if not producer.closed:
                        return producer.reason
                self._doubted.discard(producer)
                return None
        finally:
            del self._watches[producer]
