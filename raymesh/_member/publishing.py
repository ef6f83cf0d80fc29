"""`publish` and `fetch`: the coordinator's version directory over the members' snapshots."""

import secrets
from dataclasses import dataclass, replace
from typing import Any

from raymesh._future import Future
from raymesh._messages import Search, Source
from raymesh._messages.api import CoordinatorApi
from raymesh._messages.coordinator_link import CoordinatorLink
from raymesh.errors import ConfigError, MemberLostError
from raymesh.transport._facade import Endpoint, PackedValue, memory_domain


@dataclass(frozen=True)
class Published:
    """One whole version of a published value."""

    value: Any
    version: int


class Publishing:
    def __init__(self, endpoint: Endpoint, coordinator: CoordinatorLink) -> None:
        self._endpoint = endpoint
        self._snapshots = endpoint.snapshots
        self._coordinator = coordinator
        self._id = endpoint.local.address.id
        self._host = memory_domain() or endpoint.local.host.address

    def publish(self, key: str, value: Any) -> Future[int]:
        _check_key(key)
        snapshot = self._snapshots.take(key, self._endpoint.local.split(value))

        async def announce() -> int:
            return await self._coordinator.ask(CoordinatorApi.publish, self._id, key, self._host)

        future: Future[int] = Future(f"the coordinator to list {key!r}", self._endpoint.local.log)
        return self._endpoint.tasks.launch(self._snapshots.publish(snapshot, announce), future)

    def fetch(self, key: str, into: Any, min_version: int) -> Future[Published]:
        _check_key(key)
        if isinstance(min_version, bool) or not hasattr(min_version, "__index__"):
            raise ConfigError(f"min_version must be a whole number, not {min_version!r}")
        local = self._endpoint.local
        target = None if into is None else local.split(into, filling=True)
        search = Search(self._id, "", key, max(int(min_version), 1), self._host, frozenset())
        future: Future[Published] = Future(f"version {search.min_version} of {key!r}", local.log)
        if target is not None:
            target.pin(future)
        return self._endpoint.tasks.launch(self._fetch(search, target), future)

    async def _fetch(self, search: Search, into: PackedValue | None) -> Published:
        while True:
            search = replace(search, ticket=secrets.token_hex(8))
            source = None
            try:
                source = await self._locate(search)
                if found := source and await self._read(search, source, into):
                    return Published(*found)
            except MemberLostError:
                if source is None:
                    raise
                search = replace(search, unreachable=search.unreachable | {source.holder.id})

    async def _locate(self, search: Search) -> Source | None:
        try:
            return await self._coordinator.ask(CoordinatorApi.locate, search)
        except BaseException:
            self._coordinator.tell(CoordinatorApi.finish_search, search, None)
            raise

    async def _read(
        self, search: Search, source: Source, into: PackedValue | None
    ) -> tuple[Any, int] | None:
        """`None` if a newer version has replaced this one in the meantime."""
        key, version = search.key, source.version
        if source.replicate:
            copied = None
            try:
                copied = await self._snapshots.replicate(
                    self._endpoint.peer(source.holder), key, version
                )
            finally:
                self._coordinator.tell(CoordinatorApi.finish_search, search, copied)
        if source.replicate or source.holder.id == self._id:
            return await self._snapshots.read_own(key, version, into)
        return await self._snapshots.read(self._endpoint.peer(source.holder), key, version, into)


def _check_key(key: object) -> None:
    if not isinstance(key, str) or not 0 < len(key) <= 1024:
        raise ConfigError(f"a key is a short, non-empty string, not {key!r:.80}")
