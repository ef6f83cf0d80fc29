"""A member's side of a rendezvous, which `_control/core/rendezvous.py` completes."""

import concurrent.futures
import secrets
from collections.abc import Callable
from typing import Any

from raymesh import _fork
from raymesh._future import Future, fail, finish
from raymesh._log import Log
from raymesh._member.call import current_call, interruptible
from raymesh._member.position import Position
from raymesh._messages import RendezvousArrival
from raymesh._messages.api import CoordinatorApi
from raymesh._messages.coordinator_link import CoordinatorLink
from raymesh.errors import ConfigError


class RendezvousClient:
    def __init__(
        self, member: str, coordinator: CoordinatorLink, log: Log, position: Callable[[], Position]
    ) -> None:
        self.joining = position().generation > 0
        self.has_taken_port = False
        self._member = member
        self._coordinator = coordinator
        self._log = log
        self._position = position
        self._depth = _fork.depth

    def exchange(self, purpose: str, value: Any, *, wants_port: bool) -> Future[list[Any]]:
        """Every rank's value, or with `wants_port` its address and a free port."""
        self.check_possible(purpose)
        self.has_taken_port |= wants_port
        return interruptible(True, self._arrive, purpose, value, wants_port)

    def check_possible(self, purpose: str) -> None:
        _fork.refuse_in_child(self._depth)
        if self.joining:
            raise ConfigError(
                f"{purpose} needs every rank, so a member that joins a running group can't do it "
                "in __init__. Do it in a method, and call that after spawn and after each refresh."
            )

    def _arrive(self, purpose: str, value: Any, wants_port: bool) -> Future[list[Any]]:
        ticket, me = secrets.token_hex(8), self._position()
        call = current_call()
        place = me.generation, me.rank, me.size
        arrival = RendezvousArrival(
            self._member, ticket, purpose, *place, value, wants_port, call.shared if call else ""
        )
        future: Future[list[Any]] = Future(f"all {me.size} ranks to reach {purpose}", self._log)

        def answered(answer: "concurrent.futures.Future[list[Any]]") -> None:
            if (error := answer.exception()) is None:
                finish(future, answer.result())
            else:
                fail(future, self._coordinator.explain(error, repeated=False))

        def leave(_: object) -> None:
            if not pending.done() or pending.exception():
                self._coordinator.tell(CoordinatorApi.leave_rendezvous, ticket)

        pending = self._coordinator.submit(CoordinatorApi.rendezvous, arrival).future()
        pending.add_done_callback(answered)
        future.add_done_callback(leave)
        return future
