"""`Version`: what `hold` gives. docs/weights.md describes it."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from raymesh import _fork
from raymesh._client.call import Call, block_on
from raymesh._client.client import Client
from raymesh._client.receives import ReceiveHandle
from raymesh._event_loop import running_loop
from raymesh._future import Future, failure_in
from raymesh._public_names import public
from raymesh._publishing.held import HeldVersion
from raymesh._publishing.service import Watch
from raymesh.errors import ConfigError

_ITEM_BYTES = 256 << 20


@public
class Version:
    """One version of a key, which stays in place until `close`, or until nothing refers to it."""

    def __init__(
        self, held: HeldVersion, client: Client, running_call: Callable[[], Call | None]
    ) -> None:
        self._held = held
        self._client = client
        self._running_call = running_call
        self._depth = _fork.depth
        self._is_closed = False

    @property
    def number(self) -> int:
        return self._held.claim.version.number

    @property
    def manifest(self) -> Any:
        """The value, with a meta tensor in place of each whole tensor."""
        return self._held.manifest

    def prefetch(self, into: Any = None, *, partial: bool = False) -> Future[None]:
        """Bring the regions of `into`, or all, to this host. Nothing is written."""
        watch = watch_in(self._call())
        prefetching = self._client.publishing.prefetch(
            self._held, watch, into=into, partial=partial
        )
        prefetching.add_done_callback(lambda _: self)  # Dropping this version would end it.
        return prefetching

    def read(
        self, into: Any = None, *, partial: bool = False, cast: bool = False, copy: bool = True
    ) -> Future[Any]:
        """Get the value, as `fetch` does."""
        call = self._call()
        reading = self._client.publishing.read(
            self._held, watch_in(call), into=into, partial=partial, cast=cast, copy=copy
        )
        line = (self._held.claim.key,)
        return ReceiveHandle(self._client.receives, reading, line, call, fills=True, consumes=False)

    def items(self, *, max_bytes: int = _ITEM_BYTES) -> Iterator[tuple[str, Any]]:
        """Yield each name of a flat dictionary with its whole tensor. Each step may block."""
        self._call()
        if isinstance(max_bytes, bool) or not hasattr(max_bytes, "__index__") or max_bytes < 0:
            raise ConfigError(f"max_bytes is a whole number from 0 up, not {max_bytes!r:.80}")
        return items_named(self, self._held.paths_by_name, operator.index(max_bytes))

    def close(self) -> None:
        """Let the version go, once the reads under way have ended. This doesn't block."""
        if not self._is_closed and self._depth == _fork.depth:
            self._is_closed = True
            self._held.close()

    def __enter__(self) -> "Version":
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    async def __aenter__(self) -> "Version":
        return self

    async def __aexit__(self, *_error: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Version can't be sent: hold the key in the other process")

    def __repr__(self) -> str:
        closed = ", closed" if self._is_closed else ""
        return f"<Version {self.number} of {self._held.claim.key!r}{closed}>"

    def _call(self) -> Call | None:
        call = self._running_call()
        if self._is_closed:
            raise ConfigError(f"version {self.number} of {self._held.claim.key!r} has been closed")
        return call


def watch_in(call: Call | None, *, in_group: bool = False) -> Watch:
    return (lambda _operation: None) if call is None else functools.partial(call.watch, in_group)


def loss_of_link(version: Version) -> BaseException | None:
    """Why no read can succeed any more, if the holder has left the mesh or been lost to it."""
    return failure_in(version._client.link.ended)


def layout_name(version: Version) -> str:
    """The same for versions whose tensors have the same names, shapes, dtypes and owners."""
    return version._held.claim.catalog.digest


def described(version: Version, into: Any) -> object:
    """It stands for `into` in the reads of any version, which then do little but copy.

    They give no value, and the caller must keep the memory of `into`'s tensors as it is.
    """
    target = version._client.publishing.target_of(version._held.claim.key, into)
    target.wants_value = False
    target.packed.wrappers = None
    return target


def names_of(version: Version) -> list[str]:
    """The names that `items` gives."""
    return list(version._held.paths_by_name)


def are_tied(version: Version, one: str, other: str) -> bool:
    """Whether the two names stand for one tensor at the publishers."""
    held = version._held
    listings = held.claim.catalog.listings
    return listings[held.paths_by_name[one]].tensor == listings[held.paths_by_name[other]].tensor


def read_privately(version: Version, into: Any) -> Future[Any]:
    """A partial read that casts, and leaves the host's shares as they are."""
    watch = watch_in(version._call())
    options = {"partial": True, "cast": True, "copy": True, "is_private": True}
    return version._client.publishing.read(version._held, watch, into=into, **options)


def prefetch_named(version: Version, names: Iterable[str]) -> Future[None]:
    """`prefetch` for `items_named`."""
    held = version._held
    paths = tuple([held.paths_by_name[name] for name in names])
    return version._client.publishing.prefetch(held, watch_in(version._call()), paths=paths)


def items_named(
    version: Version, names: Iterable[str], max_bytes: int = _ITEM_BYTES
) -> Iterator[tuple[str, Any]]:
    """`items`, for some of the names."""
    held = version._held
    publishing = version._client.publishing
    # What comes from another host is in memory twice: as it has arrived, and as tensors.
    # The allocator may keep as much again of the last batch.
    limit = max_bytes // 4
    for batch, nbytes in held.batches(names, limit):
        if running_loop() is publishing.endpoint.loop:
            raise ConfigError("items() blocks, so it can't be used in a done callback")
        paths = tuple([held.paths_by_name[name] for name in batch])
        watch = watch_in(version._call())
        tensors = block_on(publishing.read_whole(held, watch, paths, copy=nbytes <= limit)).by_path
        for name, path in zip(batch, paths, strict=True):
            yield name, tensors.pop(path)
