"""A rank's side of `commit`, `restore` and `resize_pending`, for one attempt."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar

import ray

from raymesh._checkpoints.marker import Marker
from raymesh._client.call import current_call, current_scope, fail_with_call, interruptible
from raymesh._client.client import Client
from raymesh._commits.describing import Described
from raymesh._commits.restoring import check_partial
from raymesh._commits.service import CommitService, refuse_unless_shared
from raymesh._event_loop import refuse_to_block
from raymesh._future import FINISHED, Future, chain, fail, failure_in, finish, ignore_failure
from raymesh._member import payloads
from raymesh._member.metrics_summary import summarize_metrics
from raymesh._messages.commits import (
    Accepted,
    AttemptReply,
    AttemptReport,
    AttemptSetup,
    Commit,
    SafeCommit,
    TakenPart,
)
from raymesh._queues.borrower import Borrower
from raymesh._values.contents import holds_pieces
from raymesh.errors import ConfigError, RaymeshError, TransportError

T = TypeVar("T")

_BULKY = 1 << 20
_DRIVER_TO_ANSWER = "the driver to answer a commit or resize_pending()"


class Resize(BaseException):
    """Unwinds the function at a safe point, past its `except Exception` clauses."""


class Committer:
    def __init__(
        self,
        service: CommitService,
        client: Client,
        borrower: Borrower,
        setup: AttemptSetup,
        tell_driver: Callable[[AttemptReport, Future[AttemptReply]], None],
    ) -> None:
        self.last_commit: Any = None
        self.taken: Future[TakenPart | RaymeshError] = Future()
        """This rank's part of the commit that it has reported last."""
        self.bulky_metrics: Any = None
        self._service = service
        self._client = client
        self._borrower = borrower
        self._membership = client.membership
        self._me = client.membership.position
        self._unchecked_marker = setup.marker
        self._samples_pieces = False
        self._has_restored = False
        self._last_taken: tuple[str, Accepted] | None = None
        """The digest of the last commit's layout, and what that commit needed of this rank."""
        self._tell_driver = tell_driver
        self._log = client.log
        self._safe: Future[Any] = FINISHED

    def commit(self, state: Any, metrics: Any, wait: bool) -> None:
        refuse_to_block("commit() blocks, so it can't be called from async code")
        if wait not in (True, False):
            raise ConfigError(f"wait is True or False, not {wait!r:.80}")
        self._wait(self._safe, "the last commit to be safe")
        report, described = self._report(state, metrics, bool(wait))
        report = self._with_loans(report)
        safe: Future[SafeCommit] = Future()
        self._safe, self.taken = safe, Future()
        met = self._meet("commit()")
        try:
            reply = self._agree_and_take(met, report, described)
            for _, take in report.taken:
                self._borrower.remove(take)
            if isinstance(reply, SafeCommit):
                self.on_safe(reply)
            if (wait or reply.resize) and self._wait(safe, "the commit to be safe").resize:
                raise Resize
        except BaseException as error:
            self._safe = FINISHED
            fail(ignore_failure(met), error)
            finish(self.taken, self._not_taken(error))
            raise

    def on_safe(self, safe: SafeCommit) -> None:
        self._service.keep_only(safe.keep)
        self.last_commit = safe.commit
        finish(self._safe, safe)

    def resize_pending(self) -> bool:
        refuse_to_block("resize_pending() blocks, so it can't be called from async code")
        self._meet("resize_pending()").result()
        return self._ask("asking") is True

    def restore(self, into: Any, partial: bool) -> Any:
        refuse_to_block("restore() blocks, so it can't be called from async code")
        check_partial(into, partial)
        self._has_restored = True
        self._wait(self._safe, "the last commit to be safe")
        if self._unchecked_marker is not None and into is not None:
            self._warn_unless_shared(self._unchecked_marker, into)
        commit = self.last_commit
        if commit is None:
            return None
        commit = get(commit) if isinstance(commit, ray.ObjectRef) else commit
        return self._service.restore(commit, into, partial, self._me, fail_with_call)

    def _warn_unless_shared(self, marker: Marker, into: Any) -> None:
        """The first commit may be hours away."""
        self._unchecked_marker = None
        if self._me.generation == 0 and holds_pieces(into):
            try:
                refuse_unless_shared(marker)
            except ConfigError as error:
                if (call := current_call()) and call.group_error:
                    return  # A run that has failed takes its marker away.
                self._log.warning("a sharded commit will fail", reason=str(error))

    def _meet(self, what: str) -> Future[Any]:
        """The ranks meet before they report, so the driver only hears of calls that all make."""
        if self._me.size > 1:
            exchange = self._membership.exchange
            return interruptible(True, exchange, current_scope(), "commits", what, None)
        met: Future[None] = interruptible(True, Future)
        finish(met, None)
        return met

    def _ask(self, report: AttemptReport) -> AttemptReply:
        reply: Future[AttemptReply] = Future()
        self._tell_driver(report, reply)
        return self._wait(reply, _DRIVER_TO_ANSWER)

    def _agree_and_take(
        self, met: Future[Any], report: Commit, described: Described | None
    ) -> Accepted | SafeCommit:
        """Takes the snapshot that the last commit needed while the ranks agree on this one."""
        first: Future[AttemptReply] = Future()
        met.add_done_callback(lambda _: failure_in(met) or self._tell_driver(report, first))

        @functools.cache
        def agreed() -> Accepted | SafeCommit:
            met.result()
            reply = self._wait(first, _DRIVER_TO_ANSWER)
            if reply == "sample":
                assert described is not None
                self._samples_pieces = True
                reply = self._ask(self._with_samples(report, described))
            if isinstance(reply, ConfigError):
                raise reply
            assert isinstance(reply, Accepted | SafeCommit)
            return reply

        if described is not None:
            layout = described.part.layout.digest
            last, self._last_taken = self._last_taken, None
            if last is not None and last[0] == layout:
                self._take(last[1], described, agreed)
            if isinstance(reply := agreed(), Accepted) and reply.absent is not None:
                self._last_taken = layout, reply
                if not self.taken.done():
                    self._take(reply, described, agreed)
        return agreed()

    def _report(self, state: Any, metrics: Any, wait: bool) -> tuple[Commit, Described | None]:
        """A problem goes to the driver too, so that every rank's commit is refused."""
        metrics = metrics if self._me.rank == 0 else None
        try:
            packed_metrics = payloads.pack(metrics)
        except Exception as error:
            return Commit(wait, problem=f"the metrics can't be pickled: {error}"), None
        try:
            described = self._service.describe(state)
        except ConfigError as error:
            return Commit(wait, problem=str(error)), None
        is_bulky = payloads.has_references(packed_metrics)
        is_bulky |= payloads.size_of(packed_metrics) > _BULKY
        self.bulky_metrics = packed_metrics if is_bulky else None
        report = Commit(
            wait,
            has_restored=self._has_restored,
            part=described.part,
            snapshot=described.small_snapshot(),
            metrics=None if is_bulky else packed_metrics,
            has_bulky_metrics=is_bulky,
            summary=summarize_metrics(metrics),
        )
        return self._with_samples(report, described), described

    def _with_loans(self, report: Commit) -> Commit:
        taken = tuple((self._client.address.id, take) for take in self._borrower.begin_commit())
        if taken:
            self._wait(self._client.queues.catch_up(), "the coordinator to hear of the takes")
        return dataclasses.replace(report, stamp=self._borrower.stamp, taken=taken)

    def _with_samples(self, report: Commit, described: Described) -> Commit:
        if self._me.size == 1:
            return report
        samples = described.samples(of_pieces=self._samples_pieces)
        return dataclasses.replace(report, samples=samples, has_sampled_pieces=self._samples_pieces)

    def _take(
        self, like: Accepted, described: Described, agreed: Callable[[], Accepted | SafeCommit]
    ) -> None:
        """The snapshot is dropped unless the driver asks for the same leaves as in `like`."""

        def commit() -> int | None:
            reply = agreed()
            if isinstance(reply, Accepted) and reply.absent == like.absent:
                return reply.commit
            return None

        assert like.absent is not None
        began = time.monotonic()
        self._wait(self._service.spares_written(), "the disk to take an earlier commit")
        waited = time.monotonic() - began
        if holding := self._service.take(described, like.absent, like.copiers, commit):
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
