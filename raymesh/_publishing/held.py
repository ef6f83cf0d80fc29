"""A version that stays in place for any number of reads, with what has been prefetched of it."""

import contextlib
import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

from raymesh._event_loop import on_loop
from raymesh._future import Future, fail, ignore_failure
from raymesh._memory.segments import MappedSegment
from raymesh._publishing.claim import VersionClaim
from raymesh._publishing.filling import Leaves, join_parts
from raymesh._publishing.reader import Reader
from raymesh._publishing.reads import VersionRead, exact_listing
from raymesh._publishing.sources import Sources
from raymesh._publishing.state import PublishingState
from raymesh._tasks import in_thread
from raymesh._values.packed import parts_around_own
from raymesh._values.tensors import Spec
from raymesh._values.tiles import byte_range
from raymesh.errors import ConfigError, RaymeshError


class HeldVersion:
    """Its coroutines run on the service loop. Any thread may call the rest."""

    def __init__(
        self,
        state: PublishingState,
        reader: Reader,
        claim: VersionClaim,
        skeletons: dict[int, bytes],
        threads: int,
    ) -> None:
        self.claim = claim
        self.threads = threads
        """For each read. Ranks that hold together are taken to read at the same time."""
        self._loop = state.endpoint.loop
        self._reader = reader
        self._skeletons = skeletons
        self._prefetched: dict[Hashable, Sources] = {}
        self._until = contextlib.ExitStack()
        self._pending: dict[Future[Any], bool] = {}
        """Maps each pending operation to True if `close` lets it finish."""
        self._is_closed = False
        self._has_read = False

    @functools.cached_property
    def manifest(self) -> Any:
        catalog = self.claim.catalog
        by_path: dict[str, Any] = {}
        for path, listing in catalog.listings.items():
            by_path[path] = _without_elements(catalog.whole_listing(listing).spec)
        return join_parts(catalog, Leaves(by_path, self._skeletons), parts_around_own)

    @functools.cached_property
    def paths_by_name(self) -> dict[Any, str]:
        """Those of the tensors, if the value is a flat dictionary."""
        listings = self.claim.catalog.listings
        problem = f"a flat dictionary of tensors is needed, but {self.claim.key!r}"
        if not isinstance(self.manifest, Mapping):
            raise ConfigError(f"{problem} is a {type(self.manifest).__name__}")
        paths = {name: f"value[{name!r}]" for name in self.manifest}
        flat = set(paths.values())
        for path, listing in listings.items():
            if path not in flat and not listing.in_attribute:
                raise ConfigError(f"{problem} has a tensor at {path}")
        return {name: path for name, path in paths.items() if path in listings}

    def batches(self, names: Iterable[Any], limit: int) -> Iterator[tuple[list[Any], int]]:
        """Runs of names with at most `limit` bytes, or else of one name, each with its size."""
        batch: list[Any] = []
        total = 0
        for name in names:
            nbytes = exact_listing(self.claim.catalog, self.paths_by_name[name]).spec.nbytes
            if batch and total + nbytes > limit:
                yield batch, total
                batch = []
                total = 0
            batch.append(name)
            total += nbytes
        if batch:
            yield batch, total

    async def read(self, read: VersionRead) -> Any:
        value = await self._reader.read(self.claim, read, dict(self._prefetched))
        self._has_read = True
        return value

    async def prefetch(self, read: VersionRead) -> None:
        with contextlib.ExitStack() as until:
            _, sources = await self._reader.open(self.claim, read, until)
            if sources.name not in self._prefetched:
                self._prefetched[sources.name] = sources
                self._until.push(until.pop_all())
        for holder, (memory, _) in sources.opened.items():
            if isinstance(memory, MappedSegment):
                find = functools.partial(byte_range, sources.plan.taken[holder])
                span = self.claim.plans.compute((sources.name, holder, "range"), find)
                if not memory.is_ready(*span):
                    await in_thread(functools.partial(memory.make_ready, *span))

    def stay_for(self, operation: Future[Any], *, outlasts_close: bool) -> None:
        """Call this before the operation starts, and after giving it its own done callbacks."""
        on_loop(self._loop, self._begin, operation, outlasts_close)

    def close(self) -> None:
        """This takes no lock, since the garbage collector may call it at any point."""
        try:
            self._loop.call_soon_threadsafe(self._close)
        except RuntimeError:  # The client has ended, and the directory knows.
            self._prefetched.clear()
            self._until = contextlib.ExitStack()

    def _begin(self, operation: Future[Any], outlasts_close: bool) -> None:
        if self._is_closed:
            fail(operation, ConfigError("this version has been closed"))
            return
        self._pending[operation] = outlasts_close
        operation.add_done_callback(functools.partial(on_loop, self._loop, self._end))

    def _end(self, operation: Future[Any]) -> None:
        del self._pending[operation]
        if self._is_closed and not self._pending:
            self._release()

    def _close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        if not self._pending:
            self._release()
        for operation in [each for each, outlasts in self._pending.items() if not outlasts]:
            fail(ignore_failure(operation), RaymeshError("the version was closed meanwhile"))

    def _release(self) -> None:
        self._prefetched.clear()
        self._until.close()
        self.claim.close(has_read=self._has_read)


def _without_elements(spec: Spec) -> Any:
    if spec.kind == "array":
        import numpy

        return numpy.broadcast_to(numpy.zeros((), spec.dtype), spec.shape)
    import torch

    return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device="meta")
