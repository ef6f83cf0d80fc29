"""A rank's side of `commit`, `restore` and `resize_pending`, for one attempt."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any, TypeVar

import ray
from ray.cloudpickle import CloudPickler

from raymesh._client.call import current_scope, fail_with_call, interruptible
from raymesh._commits.service import CommitService, DescribedState
from raymesh._event_loop import refuse_to_block
from raymesh._future import FINISHED, Future, chain, finish
from raymesh._group.membership import Membership
from raymesh._log import Log
from raymesh._member import payloads
from raymesh._messages.commits import (
    Accepted,
    AttemptReply,
    AttemptReport,
    AttemptSetup,
    Commit,
    SafeCommit,
    TakenPart,
)
from raymesh._values.contents import holds_pieces
from raymesh._values.stored_state import dump_state
from raymesh.errors import ConfigError, RaymeshError, TransportError

T = TypeVar("T")

_INLINE = 64 * 1024
"""A state up to this size travels in its report."""
_UNPICKLABLE = "unpicklable"
_SHARDED = "sharded"


class Resize(BaseException):
    """Unwinds the function at a safe point, past its `except Exception` clauses."""


class Committer:
    def __init__(
        self,
        service: CommitService,
        membership: Membership,
        setup: AttemptSetup,
        ask_driver: Callable[[AttemptReport], Future[AttemptReply]],
        log: Log,
    ) -> None:
        self.last_commit: Any = None
        self.taken: Future[TakenPart | RaymeshError] = Future()
        """This rank's part of the commit that it has reported last."""
        self._service = service
        self._membership = membership
        self._me = membership.position
        self._unchecked_directory = setup.directory
        self._ask_driver = ask_driver
        self._log = log
        self._safe: Future[Any] = FINISHED

    def commit(self, state: Any, metrics: Any, wait: bool) -> None:
        refuse_to_block("commit() blocks, so it can't be called from async code")
        if wait not in (True, False):
            raise ConfigError(f"wait is True or False, not {wait!r:.80}")
        self._wait(self._safe, "the last commit to be safe")
        report, described = self._report(state, metrics, bool(wait))
        self._meet_to_commit(report)
        safe: Future[SafeCommit] = Future()
        self._safe, self.taken = safe, Future()
        try:
            if (reply := self._ask_driver(report).result()) == "describe":
                if described is None:
                    report, described = self._described(report, state)
                reply = self._ask_driver(report).result()
            if isinstance(reply, ConfigError):
                raise reply
            if isinstance(reply, SafeCommit):
                self.on_safe(reply)
            else:
                assert isinstance(reply, Accepted)
                if reply.take:
                    assert described is not None
                    self._take(reply.commit, described)
            if (wait or reply.resize) and self._wait(safe, "the commit to be safe").resize:
                raise Resize
        except BaseException as error:
            self._safe = FINISHED
            finish(self.taken, self._not_taken(error))
            raise

    def on_safe(self, safe: SafeCommit) -> None:
        self._service.keep_only(safe.keep)
        self.last_commit = safe.commit
        finish(self._safe, safe)

    def resize_pending(self) -> bool:
        refuse_to_block("resize_pending() blocks, so it can't be called from async code")
        self._meet("resize_pending()")
        return self._ask_driver("asking").result() is True

    def restore(self, into: Any, partial: bool) -> Any:
        refuse_to_block("restore() blocks, so it can't be called from async code")
        if partial and into is None:
            raise ConfigError("partial=True needs `into`, which says what to restore")
        self._wait(self._safe, "the last commit to be safe")
        if self._unchecked_directory is not None and into is not None and holds_pieces(into):
            try:
                self._check_directory()
            except ConfigError as error:  # The first commit may be hours away.
                self._log.warning("a sharded commit will fail", reason=str(error))
        if self.last_commit is None:
            return None
        state = get(self.last_commit).state
        state = get(state) if isinstance(state, ray.ObjectRef) else state
        return self._service.restore(state, into, partial, self._me.local_size, fail_with_call)

    def _meet_to_commit(self, report: Commit) -> None:
        """If only rank 0's state counts and it can't be pickled, only rank 0 has to try again."""
        note = None
        if report.problem is not None or report.part is not None:
            note = _UNPICKLABLE if report.may_be_unsharded else _SHARDED
        while self._meet("commit()", note) == {0: _UNPICKLABLE}:
            if self._me.rank == 0:
                raise ConfigError(str(report.problem))

    def _meet(self, what: str, note: str | None = None) -> dict[int, str]:
        """The ranks meet before they report, so the driver only hears of calls that all make."""
        if self._me.size == 1:
            return {} if note is None else {0: note}
        exchange = self._membership.exchange
        notes: dict[int, str] = interruptible(
            True, exchange, current_scope(), "commits", what, note
        ).result()
        return notes

    def _report(self, state: Any, metrics: Any, wait: bool) -> tuple[Commit, DescribedState | None]:
        first, stored, described = self._me.rank == 0, None, None
        try:
            stored = dump_state(state, CloudPickler) if first else None
            if stored is None:
                described = self._service.describe(state, only_pieces=not first)
            report = Commit(wait, metrics=payloads.pack(metrics) if first else None)
        except Exception as error:
            problem = str(error)
            if not isinstance(error, ConfigError):
                problem = f"the state or the metrics can't be pickled: {error}"
            if (pieces := holds_pieces(state)) or first:
                return Commit(wait, problem=problem, may_be_unsharded=not pieces), None
            return Commit(wait), None  # It counts only if the state turns out to be sharded.
        if stored is not None:
            kept = stored.copied() if stored.nbytes <= _INLINE else ray.put(stored)
            return dataclasses.replace(report, state=kept), None
        return (report if described is None else self._with_part(report, described)), described

    def _described(self, report: Commit, state: Any) -> tuple[Commit, DescribedState | None]:
        try:
            described = self._service.describe(state)
        except ConfigError as error:
            return dataclasses.replace(report, problem=str(error)), None
        assert described is not None
        return self._with_part(report, described), described

    def _with_part(self, report: Commit, described: DescribedState) -> Commit:
        try:
            self._check_directory()
        except ConfigError as error:
            report = dataclasses.replace(report, directory_problem=str(error))
        return dataclasses.replace(report, part=described.part)

    def _check_directory(self) -> None:
        if self._unchecked_directory is not None:
            self._service.check_directory(self._unchecked_directory)
            self._unchecked_directory = None

    def _take(self, commit: int, described: DescribedState) -> None:
        began = time.monotonic()
        self._wait(self._service.spares_written(), "the disk to take an earlier commit")
        waited = time.monotonic() - began
        holding = self._service.take(commit, described, self._me.local_size)
        finish(self.taken, TakenPart(holding, waited))

    def _not_taken(self, error: BaseException) -> RaymeshError:
        kind = TransportError if isinstance(error, RaymeshError) else RaymeshError
        return kind(f"rank {self._me.rank} couldn't take its snapshot for a commit: {error!r}")

    def _wait(self, future: Future[T], waiting_for: str) -> T:
        if not future.done():
            outcome: Future[T] = interruptible(True, Future, waiting_for, self._log)
            chain(future, outcome, cancel=False)
            future = outcome
        return future.result()


def get(reference: Any) -> Any:
    # `ray.get` would warn of blocking an async actor, although this isn't its loop's thread.
    return reference.future().result()
