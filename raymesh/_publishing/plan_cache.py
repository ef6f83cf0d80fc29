"""Keeps a member's layouts and plans for as long as they are used."""

import threading
import time
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from raymesh._collector import collector_paused
from raymesh._future import Future, failure_in
from raymesh._link import Link
from raymesh._publishing.requests import GetDocuments, VersionInfo
from raymesh._tasks import in_thread
from raymesh._values.catalog import Catalog, merge
from raymesh._values.documents import Document, digest_of
from raymesh._values.plan import ShareLayout

T = TypeVar("T")

_IDLE_SECONDS = 3600.0


class Outdated(Exception):
    """What a fetch was told has changed since, so it starts again."""


class Memo:
    """The results that were used last. Any thread may call it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._results: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def get(self, name: Hashable) -> Any:
        with self._lock:
            if (result := self._results.pop(name, None)) is not None:
                self._results[name] = result
        return result

    def keep(self, name: Hashable, result: T) -> T:
        with self._lock:
            self._results[name] = result
            if len(self._results) > self._size:
                del self._results[next(iter(self._results))]
        return result

    def compute(self, name: Hashable, function: Callable[[], T]) -> T:
        result: T | None = self.get(name)
        if result is not None:
            return result
        with collector_paused():
            return self.keep(name, function())

    async def compute_aside(self, name: Hashable, function: Callable[[], T]) -> T:
        """On a thread, since a plan for many tensors would keep the loop from serving."""
        result: T | None = self.get(name)
        return await in_thread(lambda: self.compute(name, function)) if result is None else result


class KeyCache:
    """What a member remembers of one key."""

    def __init__(self, key: str, directory: Link) -> None:
        self.used_at = 0.0
        self.has_succeeded = False
        """If so, the directory knows this member as a user, and says when to forget the key."""
        self.last_read = 0
        self.published = Memo(2)
        self.last_drawn: Any = None
        """Where the tensors of the last iterator that was published have gone in its snapshot."""
        self.summaries = Memo(2)
        """At rank 0, by the ranks' layouts."""
        self.own_probes: dict[str, Document | None] = {}
        """What rank 0 has last told this rank to sample, under the digest of its layout."""
        self.probes = Memo(2)
        self.targets = Memo(64)
        """The layouts of `into`s, of which a reader may have one for each layer."""
        self.quick_fills = Memo(4)
        """The plans that were last carried out in no time, by their ids and the skeletons."""
        self.selections = Memo(64)
        self.link_rate: float | None = None
        """In bytes a second, as last measured from other hosts."""
        self._key = key
        self._directory = directory
        self._catalogs = Memo(2)

    async def catalog_of(self, version: VersionInfo) -> tuple[Catalog, Memo]:
        """Gives the version's catalog, and the plans that were made from it."""
        layouts = tuple([part.holding.layout for part in version.parts])
        known: tuple[Catalog, Memo] | None = self._catalogs.get((layouts, version.together))
        if known is not None:
            return known
        documents = await self.documents(tuple(set(layouts)))
        return await self.build_catalog(layouts, documents, together=version.together)

    async def build_catalog(
        self, layouts: tuple[str, ...], documents: Iterable[Document], *, together: bool
    ) -> tuple[Catalog, Memo]:
        def build() -> tuple[Catalog, Memo]:
            opened = {document.digest: document.read() for document in documents}
            digest = digest_of(repr((layouts, together)).encode())
            return merge(digest, [opened[each] for each in layouts], together=together), Memo(1024)

        return await self._catalogs.compute_aside((layouts, together), build)

    async def share(self, plans: Memo, digest: str) -> ShareLayout:
        known: ShareLayout | None = plans.get(digest)
        if known is not None:
            return known
        (document,) = await self.documents((digest,))
        return await plans.compute_aside(digest, lambda: ShareLayout.read(document))

    async def documents(self, digests: tuple[str, ...]) -> list[Document]:
        documents = await self._directory.request(GetDocuments(self._key, digests))
        if documents is None:
            raise Outdated
        return documents


class PlanCache:
    def __init__(self, directory: Link) -> None:
        self._directory = directory
        self._keys: dict[str, KeyCache] = {}

    def __getitem__(self, key: str) -> KeyCache:
        cache = self._keys.get(key) or self._keys.setdefault(key, KeyCache(key, self._directory))
        cache.used_at = time.monotonic()
        return cache

    def in_use(self) -> dict[str, KeyCache]:
        """Those of the keys of which the directory has known this member as a user."""
        return {key: cache for key, cache in self._keys.copy().items() if cache.has_succeeded}

    def note_read(self, key: str, number: int) -> None:
        if cache := self._keys.get(key):
            cache.last_read = max(cache.last_read, number)

    def forget(self, key: str) -> None:
        self._keys.pop(key, None)

    def note_outcome(self, key: str, outcome: Future[Any]) -> None:
        if (cache := self._keys.get(key)) is None:
            return
        cache.has_succeeded |= failure_in(outcome) is None
        if not cache.has_succeeded:
            self.forget(key)

    def trim(self) -> None:
        for key, cache in list(self._keys.items()):
            if time.monotonic() - cache.used_at > _IDLE_SECONDS:
                self.forget(key)
