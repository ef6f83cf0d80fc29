"""`publish`, `fetch`, `hold` and `unpublish`. They may be called from any thread.

It runs on the service loop, so that it serves and relays while the user's code blocks the main one.
"""

import contextlib
import copy as copying
import functools
import secrets
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, ItemsView, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from raymesh._collector import collector_paused
from raymesh._event_loop import running_loop
from raymesh._future import Future, chain, fail, failure_in, ignore_failure
from raymesh._group.meeting import Meeting
from raymesh._link import Link
from raymesh._memory.threads import copying_threads
from raymesh._public_names import public
from raymesh._publishing.claim import VersionClaim
from raymesh._publishing.drawing import Drawing
from raymesh._publishing.fetch_guard import FetchGuard
from raymesh._publishing.filling import Leaves
from raymesh._publishing.held import HeldVersion
from raymesh._publishing.keeper import Keeper
from raymesh._publishing.publisher import Publisher
from raymesh._publishing.reader import Reader
from raymesh._publishing.reads import Portion, Target, VersionRead
from raymesh._publishing.requests import Release, TakeOver, Unpublish
from raymesh._publishing.server import SnapshotServer
from raymesh._publishing.state import PublishingState
from raymesh._reports import Phrase
from raymesh._values.packed import PackedValue
from raymesh.errors import ConfigError, RaymeshError
from raymesh.transport._messaging.endpoint import Endpoint

T = TypeVar("T")

Watch = Callable[[Future[Any]], object]
"""Is given an operation as it starts, and may fail it."""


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
        with _beginning("publish", key, meeting) as key, contextlib.ExitStack() as until:
            _check_dtype(dtype)
            drawing = None
            if isinstance(value, ItemsView):
                value = dict(value)
            elif isinstance(value, AsyncIterator):
                raise ConfigError("it takes a plain iterator of pairs, and not an async one")
            elif isinstance(value, Iterator):
                drawing = until.enter_context(Drawing(self.state, key, dtype))
                value = drawing.draw(value)
            with collector_paused():
                packed = (self._split_pieces if meeting else self.endpoint.local.split)(value)
                return self._publisher.publish(
                    key, packed, dtype, _threads(meeting), meeting, drawing, transient=transient
                )

    def fetch(
        self,
        key: str,
        watch: Watch | None = None,
        meeting: Meeting | None = None,
        *,
        into: Any = None,
        min_version: int = 1,
        partial: bool = False,
        cast: bool = False,
        copy: bool = True,
    ) -> Future[Published]:
        with _beginning("fetch", key, meeting) as key:
            least = least_version(min_version)
            read = self._describe(key, into, meeting, partial=partial, cast=cast, copy=copy)
        claim = VersionClaim(self.state, key, least, meeting, lasts=False)

        async def fetch() -> Published:
            try:
                return Published(await self._reader.read(claim, read), claim.version.number)
            finally:
                claim.close(has_read=claim.is_settled)

        return self._start(fetch(), key, read, _waiting_for(least, key, meeting), watch, meeting)

    def hold(
        self,
        key: str,
        watch: Watch,
        meeting: Meeting | None,
        min_version: int,
        present: Callable[[HeldVersion], T],
    ) -> Future[T]:
        """`present` makes the result, which must close the version once it is dropped."""
        with _beginning("hold", key, meeting) as key:
            least = least_version(min_version)
        claim = VersionClaim(self.state, key, least, meeting, lasts=True)
        read = VersionRead(Portion.STRUCTURE, is_private=True)

        async def hold() -> T:
            try:
                leaves: Leaves = await self._reader.read(claim, read)
            except BaseException:
                claim.close(has_read=False)
                raise
            return present(
                HeldVersion(self.state, self._reader, claim, leaves.skeletons, _threads(meeting))
            )

        return self._start(hold(), key, read, _waiting_for(least, key, meeting), watch, meeting)

    def prefetch(
        self,
        held: HeldVersion,
        watch: Watch,
        *,
        into: Any = None,
        partial: bool = False,
        paths: tuple[str, ...] | None = None,
    ) -> Future[None]:
        with _beginning("prefetch", held.claim.key, None) as key:
            read = self._describe(key, into, None, partial=partial, cast=True, copy=True)
        if into is None:
            read.wanted = Portion.ALL_COPIES if paths is None else paths
        prefetching: Future[None] = Future(_regions_of(held), self.endpoint.local.log)
        held.stay_for(prefetching, outlasts_close=False)
        watch(prefetching)
        return self.state.tasks.launch(held.prefetch(read), prefetching)

    def read(
        self,
        held: HeldVersion,
        watch: Watch,
        *,
        into: Any,
        partial: bool,
        cast: bool,
        copy: bool,
        is_private: bool = False,
    ) -> Future[Any]:
        with _beginning("read", held.claim.key, None) as key:
            read = self._describe(key, into, None, partial=partial, cast=cast, copy=copy)
        read.is_private = is_private
        return self._read_held(held, read, watch)

    def read_whole(
        self, held: HeldVersion, watch: Watch, paths: tuple[str, ...], *, copy: bool
    ) -> Future[Leaves]:
        """Keeps nothing on this host but the tensors that it gives."""
        read = VersionRead(paths, copy=copy, is_private=True)
        return self._read_held(held, read, watch)

    def target_of(self, key: str, into: Any) -> Target:
        """The result may stand for `into` in any later read, while its tensors stay as they are."""
        if isinstance(into, Target):
            return into
        with collector_paused():
            return Target.of(self._split_pieces(into, filling=True), self.state.plans[key])

    def unpublish(self, key: str) -> Future[None]:
        key = plain_key(key)
        outcome: Future[None] = Future(f"the readers of {key!r} to finish", self.endpoint.local.log)
        chain(self.state.directory.request(Unpublish(key, secrets.token_hex(8))), outcome)
        return outcome

    def close(self) -> None:
        """Free the snapshots now, since the garbage collector may take long to."""
        self.state.store.close()

    def _describe(
        self, key: str, into: Any, meeting: Meeting | None, *, partial: bool, cast: bool, copy: bool
    ) -> VersionRead:
        _check_options(into, partial=partial, cast=cast, copy=copy)
        wanted = Portion.VALUE if into is None else self.target_of(key, into)
        device_type = self.endpoint.local.host.device_type if copy else "cpu"
        return VersionRead(wanted, _threads(meeting), device_type, partial, cast, copy)

    def _read_held(self, held: HeldVersion, read: VersionRead, watch: Watch) -> Future[Any]:
        def stay_and_watch(reading: Future[Any]) -> None:
            held.stay_for(reading, outlasts_close=True)
            watch(reading)

        read.threads = held.threads
        work = held.read(read)
        return self._start(work, held.claim.key, read, _regions_of(held), stay_and_watch, None)

    def _start(
        self,
        work: Coroutine[Any, Any, T],
        key: str,
        read: VersionRead,
        waiting_for: Phrase,
        watch: Watch | None,
        meeting: Meeting | None,
    ) -> Future[T]:
        """Runs a read. Its future ends only once nothing more is written to `into`."""
        guard = read.guard
        outcome: Future[T] = Future(waiting_for, self.endpoint.local.log)
        reading: Future[T] = Future()
        reading.add_done_callback(lambda _: guard.stop())
        reading.add_done_callback(functools.partial(self.state.plans.note_outcome, key))
        if meeting is not None:
            meeting.outcome = outcome
            meeting.end_with(reading)

        def withdraw() -> None:
            if meeting is not None:
                meeting.report(failure_in(outcome))

        def finish_writing(_: object) -> None:
            if outcome.cancelled() and running_loop() is not self.endpoint.loop:
                guard.stop_after_promise(withdraw)

        if read.into is not None:
            read.into.pin(reading)
            outcome.add_done_callback(finish_writing)
            reading.add_done_callback(lambda _: _explain(reading, outcome, guard))
        chain(reading, outcome)
        if watch is not None:
            watch(reading)
        self.state.tasks.launch(work, reading)
        return outcome

    def _release(self, release: Release) -> None:
        self.state.store.release(release.snapshots)
        if release.unpublished:
            self.state.store.drop_spares(release.key)
            self.state.plans.forget(release.key)


@contextlib.contextmanager
def _beginning(operation: str, key: str, meeting: Meeting | None) -> Iterator[str]:
    """Gives the key as plain text. A call that fails within this fails on the other ranks too."""
    try:
        key = plain_key(key)
        try:
            yield key
        except ConfigError as error:
            raise ConfigError(f"can't {operation} {key!r}: {error}") from error.__cause__
    except BaseException as error:
        if meeting is not None:
            meeting.end(error)
        raise


def least_version(min_version: int) -> int:
    if isinstance(min_version, bool) or not hasattr(min_version, "__index__"):
        raise ConfigError(f"min_version must be a whole number, not {min_version!r}")
    return max(int(min_version), 1)


def _waiting_for(least: int, key: str, meeting: Meeting | None) -> Phrase:
    if meeting is None:
        return "version {} of {!r}", least, key
    return "version {} of {!r}, with {}", least, key, meeting


def _regions_of(held: HeldVersion) -> Phrase:
    return "the tensors of version {} of {!r}", held.claim.version.number, held.claim.key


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


def plain_key(key: Any) -> str:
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
