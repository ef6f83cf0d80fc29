"""What a run's driver and its ranks say to each other about commits."""

from dataclasses import dataclass
from typing import Any, Literal

from raymesh._commits import orders
from raymesh._publishing.protocol import Holding
from raymesh.errors import ConfigError


@dataclass(frozen=True)
class AttemptSetup:
    keep: orders.KeepOnly
    directory: str | None
    """A member can see this directory only if it shares `checkpoint_dir`."""


@dataclass(frozen=True)
class Commit:
    """A rank's report of a commit. By reference, it is also what members restore from."""

    wait: bool = True
    state: Any = None
    """Rank 0's `StoredState`, or a reference to a large one, unless it has a piece."""
    metrics: Any = None
    """Rank 0's, packed."""
    part: orders.CommitPart | None = None
    """From a rank whose state may be sharded, or that was told to describe it."""
    problem: str | None = None
    directory_problem: str | None = None
    """It counts only if the state is sharded."""
    may_be_unsharded: bool = False
    """Whether the state that has the `problem` is rank 0's, and has no piece."""


@dataclass(frozen=True)
class Accepted:
    """The commit becomes safe in the background, and a `SafeCommit` follows."""

    commit: int
    take: bool
    """Whether this rank's snapshot is needed."""
    resize: bool


@dataclass(frozen=True)
class TakenPart:
    holding: Holding
    waited: float
    """The seconds for which the disk held the snapshot up."""


@dataclass(frozen=True)
class SafeCommit:
    generation: int
    commit: Any
    """A reference to a `Commit` with the state."""
    keep: orders.KeepOnly
    resize: bool


AttemptReport = Commit | Literal["asking", "returned", "resizing", "raised"]
"""A commit, a call of `resize_pending`, or how the function of a run has ended."""
AttemptReply = Accepted | SafeCommit | ConfigError | Literal["describe"] | bool
"""With `describe`, the ranks report the commit again, each with its `part`."""
