"""Tells the coordinator what becomes of the values that a run has taken from queues."""

import contextlib
import secrets

import anyio

from raymesh._driver.session import Session
from raymesh._messages.commits import Commit
from raymesh._queues.protocol import EndLoans, GoBack, Settle, Stamp
from raymesh.errors import RaymeshError

_PATIENCE_SECONDS = 5.0


class RunLoans:
    def __init__(self, session: Session) -> None:
        self.run = secrets.token_hex(8)
        self.has_returned = False
        self._session = session
        self._safe: Stamp | None = None

    async def go_back(self, generation: int) -> None:
        """Before each attempt. Whatever no safe commit includes is first in its queue again."""
        await self._session.link.request(GoBack(self.run, self._safe, generation))

    def on_safe(self, report: Commit) -> None:
        self._safe = report.stamp
        if report.taken:
            self._session.link.tell(Settle(self.run, self._safe, report.taken))

    async def end(self) -> None:
        """If this doesn't get through, the coordinator gives the values back when we are gone."""
        ending = self._session.link.request(EndLoans(self.run, self._safe, self.has_returned))
        if self._session.has_receivers:
            with contextlib.suppress(RaymeshError), anyio.move_on_after(_PATIENCE_SECONDS):
                await ending
