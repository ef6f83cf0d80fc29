"""A member's `publish`, `fetch` and `unpublish`. They may be called from any thread.

It runs on the service loop, so that it serves and relays while the user's code blocks the main one.
"""

import contextlib
import copy as copying
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from raymesh._collector import collector_paused
from raymesh._event_loop import running_loop
from raymesh._future import Future, chain, fail, failure_in, ignore_failure
from raymesh._group.meeting import Meeting
from raymesh._link import Link
from raymesh._memory.threads import copying_threads
from raymesh._public_names import public
from raymesh._publishing.fetch_guard import FetchGuard
from raymesh._publishing.keeper import Keeper
from raymesh._publishing.publisher import Publisher
from raymesh._publishing.reader import Fetch, Reader
from raymesh._publishing.requests import Release, TakeOver, Unpublish
from raymesh._publishing.server import SnapshotServer
from raymesh._publishing.state import PublishingState
from raymesh._reports import Phrase
from raymesh._values.packed import PackedValue
from raymesh.errors import ConfigError, RaymeshError
from raymesh.transport._messaging.endpoint import Endpoint


@public
@dataclass(frozen=True)
class Published:
    """One whole version of a published value."""

    value: Any
    version: int


class PublishingService:
    def __init__(
        self, endpoint: Endpoint, split_pieces: Callable[..., PackedValue], link: Link
    ) -> None:
        """Create it on the service loop. `split_pieces` numbers a value's pieces."""
        self.endpoint = endpoint
        self.state = PublishingState(endpoint, link)
        keeper = Keeper(self.state)
        SnapshotServer(self.state, keeper)
        self._split_pieces = split_pieces
        self._publisher = Publisher(self.state)
        self._reader = Reader(self.state, keeper)
        link.listen(Release, self._release)
        link.listen(TakeOver, lambda order: endpoint.tasks.start(self._publisher.take_over(order)))

    def publish(
        self,
        key: str,
        value: Any,
        meeting: Meeting | None = None,
        dtype: Any = None,
        *,
        transient: bool = False,
    ) -> Future[int]:
        """A `transient` key is unpublished when its publisher goes, and leaves no record."""
        with _beginning("publish", key, meeting) as key:
            _check_dtype(dtype)
            packed = (self._split_pieces if meeting else self.endpoint.local.split)(value)
            threads = _threads(meeting)
            return self._publisher.publish(
                key, packed, dtype, threads, meeting, transient=transient
            )

    def fetch(
        self,
        key: str,
        watch: Callable[[Future[Any]], object] | None = None,
        meeting: Meeting | None = None,
        *,
        into: Any = None,
        min_version: int = 1,
        partial: bool = False,
        cast: bool = False,
        copy: bool = True,
    ) -> Future[Published]:
        """`watch` may fail the future that it gets."""
        guard = FetchGuard()
        with _beginning("fetch", key, meeting) as key:
            if isinstance(min_version, bool) or not hasattr(min_version, "__index__"):
                raise ConfigError(f"min_version must be a whole number, not {min_version!r}")
            _check_options(into, partial=partial, cast=cast, copy=copy)
            target = None if into is None else self._split_pieces(into, filling=True)
            least = max(int(min_version), 1)
            fetch = Fetch(
                key, meeting, target, least, partial, cast, copy, guard, _threads(meeting)
            )
            self._reader.describe(fetch)
        waiting_for: Phrase = ("version {} of {!r}", least, key)
        if meeting is not None:
            waiting_for = ("version {} of {!r}, with {}", least, key, meeting)
        outcome: Future[Published] = Future(waiting_for, self.endpoint.local.log)
        fetching: Future[Published] = Future()
        fetching.add_done_callback(lambda _: guard.stop())
        fetching.add_done_callback(functools.partial(self.state.plans.note_outcome, key))
        if meeting is not None:
            meeting.outcome = outcome
            meeting.end_with(fetching)

        def withdraw() -> None:
            if meeting is not None:
                meeting.report(failure_in(outcome))

        def finish_writing(_: object) -> None:
            if outcome.cancelled() and running_loop() is not self.endpoint.loop:
                guard.stop_after_promise(withdraw)

        if target is not None:
            target.pin(fetching)
            outcome.add_done_callback(finish_writing)
            fetching.add_done_callback(lambda _: _explain(fetching, outcome, guard))
        chain(fetching, outcome)
        if watch is not None:
            watch(fetching)
        self.state.tasks.launch(self._fetch(fetch), fetching)
        return outcome

    def unpublish(self, key: str) -> Future[None]:
        key = _plain_key(key)
        outcome: Future[None] = Future(f"the readers of {key!r} to finish", self.endpoint.local.log)
        chain(self.state.directory.request(Unpublish(key)), outcome)
        return outcome

    def close(self) -> None:
        """Free the snapshots now, since the garbage collector may take long to."""
        self.state.store.close()

    async def _fetch(self, fetch: Fetch) -> Published:
        return Published(*await self._reader.fetch(fetch))

    def _release(self, release: Release) -> None:
        self.state.store.release(release.snapshots)
        if release.unpublished:
            self.state.store.drop_spares(release.key)
            self.state.plans.forget(release.key)


@contextlib.contextmanager
def _beginning(operation: str, key: str, meeting: Meeting | None) -> Iterator[str]:
    """Gives the key as plain text. A call that fails within this fails on the other ranks too."""
    try:
        key = _plain_key(key)
        try:
            with collector_paused():
                yield key
        except ConfigError as error:
            raise ConfigError(f"can't {operation} {key!r}: {error}") from error.__cause__
    except BaseException as error:
        if meeting is not None:
            meeting.end(error)
        raise


def _threads(meeting: Meeting | None) -> int:
    return copying_threads(meeting.position.local_size if meeting else 1)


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


def is_key(key: object) -> bool:
    return isinstance(key, str) and 0 < len(key) <= 1024


def _plain_key(key: Any) -> str:
    if not is_key(key):
        raise ConfigError(f"a key is a short, non-empty string, not {key!r:.80}")
    return str.__str__(key)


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
