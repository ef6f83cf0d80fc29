"""A rank's record of the values that it has taken in one entry into `mesh.run`'s function."""

import weakref
from typing import Any, NamedTuple

from raymesh._future import Future, is_kept
from raymesh._queues.protocol import Stamp
from raymesh.errors import ConfigError
from raymesh.transport._net.address import Address

MOST_BYTES = 1 << 30
MOST_VALUES = 100_000


class _Taken(NamedTuple):
    outcome: "weakref.ref[Future[Any]]"
    size: int

    def is_used(self) -> bool:
        """A value that the user hasn't asked for yet belongs to a later commit."""
        outcome = self.outcome()
        return outcome is None or is_kept(outcome)


class Borrower:
    """The loop adds to it while the user's thread reads it."""

    def __init__(self, run: str, generation: int, keeper: Address | None) -> None:
        self.stamp = Stamp(run, generation, 0)
        self.keeper = keeper
        """A client on another node, for the copy of a value whose producer is on this node."""
        self.has_begun = False
        self._taken: dict[int, _Taken] = {}
        """By the take's number."""
        self._bytes_added = 0
        self._bytes_removed = 0

    def begin_take(self, queue: str) -> None:
        self.has_begun = True
        held = self._bytes_added - self._bytes_removed
        if held < MOST_BYTES and len(self._taken) < MOST_VALUES:
            return
        sizes = [each.size for each in self._taken.copy().values() if each.is_used()]
        if sum(sizes) >= MOST_BYTES or len(sizes) >= MOST_VALUES:
            raise ConfigError(
                f"can't take from queue {queue!r}: this rank has taken {len(sizes):,} values of "
                f"{sum(sizes) >> 20:,} MiB since its last commit, and raymesh keeps copies of at "
                f"most {MOST_VALUES:,} values or {MOST_BYTES >> 20:,} MiB for going back. Commit "
                "more often, or pass replay=False"
            )

    def add(self, take: int, outcome: Future[Any], size: int) -> None:
        self._bytes_added += size
        self._taken[take] = _Taken(weakref.ref(outcome), size)

    def remove(self, take: int) -> None:
        if (taken := self._taken.pop(take, None)) is not None:
            self._bytes_removed += taken.size

    def begin_commit(self) -> list[int]:
        """The takes whose values the commit includes. Remove them once it is accepted."""
        self.stamp = self.stamp._replace(commits=self.stamp.commits + 1)
        taken = self._taken.copy().items()
        return [take for take, each in taken if each.is_used() and take in self._taken]
