"""A member's `publish`, `fetch` and `unpublish`. They may be called from any thread.

It has an endpoint, a loop and a thread of its own, so that it serves and relays while the user's
code blocks the member's loop.
"""

import asyncio
import copy as copying
import dataclasses
import itertools
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from raymesh._collector import collector_paused
from raymesh._event_loop import run_forever, running_loop
from raymesh._future import Future, chain, fail, failure_in, finish, ignore_failure
from raymesh._memory.threads import copying_threads
from raymesh._publishing.fetch_guard import FetchGuard
from raymesh._publishing.keeper import Keeper
from raymesh._publishing.publisher import Publisher
from raymesh._publishing.reader import Fetch, Reader
from raymesh._publishing.requests import (
    DirectoryLink,
    Leave,
    Release,
    Round,
    TakeOver,
    Unpublish,
)
from raymesh._publishing.server import SnapshotServer
from raymesh._publishing.state import PublishingState
from raymesh._values.packed import PackedValue
from raymesh.errors import ConfigError, RaymeshError
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._messaging.peer import error_for_others
from raymesh.transport._messaging.state import LocalState
from raymesh.transport._net.busy_poll import BusyPoll

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Together:
    """A rank's place among those that make a call together."""

    generation: int
    size: int
    local_size: int
    call: str
    counts: dict[tuple[str, str], "itertools.count[int]"]
    """This rank's calls so far within that `call` and generation, by operation and key."""
    watch: Callable[[Future[Any]], object] = lambda _future: None
    """Is given each call's future, to fail it if another rank's code does."""


class PublishingService:
    """Create it with `start`."""

    def __init__(
        self, local: LocalState, split_pieces: Callable[..., PackedValue], directory: DirectoryLink
    ) -> None:
        self.endpoint = Endpoint(local)
        self.state = PublishingState(self.endpoint, directory)
        keeper = Keeper(self.state)
        local.snapshots = SnapshotServer(self.state, keeper)
        self._split_pieces = split_pieces
        self._publisher = Publisher(self.state)
        self._reader = Reader(self.state, keeper)
        self._numbers = itertools.count()

    @staticmethod
    def start(
        like: LocalState, split_pieces: Callable[..., PackedValue], directory: DirectoryLink
    ) -> Future["PublishingService"]:
        """`like` is the member's other endpoint's, and `split_pieces` numbers a value's pieces."""
        loop, started = asyncio.new_event_loop(), Future[PublishingService]()

        def create() -> None:
            try:
                identity = like.address, like.host, like.secret, like.log, like.split
                local = LocalState(*identity, busy_poll=BusyPoll(0.0))  # It would take the GIL.
                finish(started, PublishingService(local, split_pieces, directory))
            except Exception as error:
                fail(started, error)

        loop.call_soon(create)
        name = "raymesh-publishing"
        threading.Thread(target=run_forever, args=(loop,), name=name, daemon=True).start()
        return started

    def publish(
        self,
        key: str,
        value: Any,
        together: Together | None = None,
        dtype: Any = None,
        *,
        transient: bool = False,
    ) -> Future[int]:
        """A `transient` key is unpublished when its publisher goes, and leaves no record."""

        def begin(call: Round) -> Future[int]:
            _check_dtype(dtype)
            packed = (self._split_pieces if together else self.endpoint.local.split)(value)
            return self._publisher.publish(
                call,
                packed,
                dtype,
                _threads(together),
                together=bool(together),
                transient=transient,
            )

        call, outcome = self._begin("publish", key, together, begin)
        if together:
            outcome.add_done_callback(lambda _: self._report_failure(call, outcome))
            together.watch(outcome)
        return outcome

    def fetch(
        self,
        key: str,
        result: Callable[[Any, int], T],
        watch: Callable[[Future[Any]], object],
        *,
        into: Any = None,
        min_version: int = 1,
        together: Together | None = None,
        partial: bool = False,
        cast: bool = False,
        copy: bool = True,
    ) -> Future[T]:
        """`result` is given the value and its version. `watch` may fail the future that it gets."""
        guard = FetchGuard()

        async def run(fetch: Fetch) -> T:
            return result(*await self._reader.fetch(fetch))

        def begin(call: Round) -> Future[T]:
            if isinstance(min_version, bool) or not hasattr(min_version, "__index__"):
                raise ConfigError(f"min_version must be a whole number, not {min_version!r}")
            _check_options(into, partial=partial, cast=cast, copy=copy)
            target = None if into is None else self._split_pieces(into, filling=True)
            options = max(int(min_version), 1), partial, cast, copy
            fetch = Fetch(call, target, *options, guard, _threads(together))
            self._reader.describe(fetch)
            fetching: Future[T] = Future()
            fetching.add_done_callback(lambda _: guard.stop())
            fetching.add_done_callback(lambda _: self._report_failure(call, fetching))
            if target is not None:
                target.pin(fetching)
            watch(fetching)
            return self.state.tasks.launch(run(fetch), fetching)

        call, fetching = self._begin("fetch", key, together, begin)
        ranks = f", with all {call.size} ranks" if together else ""
        waiting_for = f"version {max(int(min_version), 1)} of {key!r}{ranks}"
        outcome: Future[T] = Future(waiting_for, self.endpoint.local.log)

        def finish_writing(_: object) -> None:
            if outcome.cancelled() and running_loop() is not self.endpoint.loop:
                guard.stop_after_promise(lambda: self._report_failure(call, outcome))

        if into is not None:
            outcome.add_done_callback(finish_writing)
            fetching.add_done_callback(lambda _: _explain(fetching, outcome, guard))
        chain(fetching, outcome)
        return outcome

    def unpublish(self, key: str) -> Future[None]:
        _check_key(key)
        outcome: Future[None] = Future(f"the readers of {key!r} to finish", self.endpoint.local.log)
        return self.state.tasks.launch(self.state.directory.ask(Unpublish(key)), outcome)

    def on_event(self, event: Release | TakeOver) -> None:
        if isinstance(event, TakeOver):
            self.state.tasks.start(self._publisher.take_over(event))
            return
        self.state.store.release(event.snapshots)
        if event.unpublished:
            self.state.store.drop_spares(event.key)
            self.state.plans.forget(event.key)

    def _begin(
        self,
        operation: str,
        key: str,
        together: Together | None,
        begin: Callable[[Round], Future[T]],
    ) -> tuple[Round, Future[T]]:
        """A call that can't even begin still counts, and fails on the other ranks."""
        me = self.endpoint.local.address
        name = key if _is_key(key) else ""
        if together is None:
            call = Round(me.id, 0, "", operation, name, next(self._numbers), 0, 1)
        else:
            number = next(together.counts.setdefault((operation, name), itertools.count()))
            scope = me.group, together.generation, together.call
            call = Round(*scope, operation, name, number, me.rank, together.size)
        try:
            _check_key(key)
            try:
                with collector_paused():
                    return call, begin(call)
            except ConfigError as error:
                raise ConfigError(f"can't {operation} {key!r}: {error}") from error.__cause__
        except BaseException as error:
            if together is not None:
                self.state.directory.tell(Leave(name, call, _for_the_others(call, error)))
            raise

    def _report_failure(self, call: Round, ended: Future[Any]) -> None:
        if (error := failure_in(ended)) is not None:
            self.state.directory.tell(Leave(call.key, call, _for_the_others(call, error)))


def _threads(together: Together | None) -> int:
    return copying_threads(together.local_size if together else 1)


def _explain(fetching: Future[Any], outcome: Future[Any], guard: FetchGuard) -> None:
    error = failure_in(ignore_failure(fetching))
    if error is None or fetching.cancelled():
        return
    if isinstance(error, RaymeshError):
        explained = copying.copy(error)  # Several calls may fail with one error.
        explained.args = (f"{str(error.args[0]).rstrip('.')}. {guard.describe()}", *error.args[1:])
    else:
        explained = RaymeshError(f"the fetch failed with {error!r}. {guard.describe()}")
        explained.__cause__ = error
    fail(outcome, explained)


def _for_the_others(call: Round, error: BaseException) -> RaymeshError:
    return error_for_others(call.operation, call.rank, error)


def _is_key(key: object) -> bool:
    return isinstance(key, str) and 0 < len(key) <= 1024


def _check_key(key: object) -> None:
    if not _is_key(key):
        raise ConfigError(f"a key is a short, non-empty string, not {key!r:.80}")


def _check_dtype(dtype: Any) -> None:
    is_torch = isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ()))
    if dtype is not None and not (is_torch and dtype.is_floating_point):
        raise ConfigError(f"dtype is a floating-point torch dtype, not {dtype!r:.80}")
    if dtype is not None and dtype.itemsize < 2:
        raise ConfigError(
            f"dtype={dtype} would round small weights to zero, since it applies no scale. "
            "Quantize them first, and publish them with their scales"
        )


def _check_options(into: Any, **flags: bool) -> None:
    for name, flag in flags.items():
        if flag not in (True, False):
            raise ConfigError(f"{name} is True or False, not {flag!r:.80}")
    if into is not None and not flags["copy"]:
        raise ConfigError("copy=False gives tensors over the host's copy, so it takes no `into`")
