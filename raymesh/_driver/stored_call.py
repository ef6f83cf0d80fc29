"""User code and its arguments, on their way to members, through Ray's object store if large."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any

import ray

from raymesh._member import payloads
from raymesh._values.serialize import Serialized, size_of, snapshot
from raymesh.errors import ConfigError

_FRESH_SECONDS = 1.0
_LARGEST_INLINE = 32 * 1024
"""Fetching from the store would cost each member a round trip between nodes."""


def _inline_or_stored(serialized: Serialized) -> Any:
    return snapshot(serialized) if size_of(serialized) <= _LARGEST_INLINE else ray.put(serialized)


class StoredCall:
    def __init__(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> None:
        if not isinstance(args, tuple | list):
            raise ConfigError(f"args must be a tuple, not a {type(args).__name__}")
        try:
            call = target, tuple(args), dict(kwargs or {})
            self._reference = payloads.pack_with(_inline_or_stored, call)
        except Exception as error:
            raise ConfigError(f"{target!r} or its arguments can't be sent: {error}") from error
        self._handed_out_at: float | None = None
        self._renewing = asyncio.Lock()

    async def reference(self) -> Any:
        """The packed call if it is small, or else a reference that no other node has a copy of yet.

        Ray fetches from any node that has one, and waits 10 s for one that has vanished. The value
        stays packed, so renewing it runs no code of the user's.
        """
        if not isinstance(self._reference, ray.ObjectRef):
            return self._reference
        async with self._renewing:
            if self._handed_out_at is None:
                self._handed_out_at = time.monotonic()
            elif time.monotonic() - self._handed_out_at > _FRESH_SECONDS:
                self._reference = await asyncio.to_thread(lambda: ray.put(ray.get(self._reference)))
                self._handed_out_at = time.monotonic()
            return self._reference
