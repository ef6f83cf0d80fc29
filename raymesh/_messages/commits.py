"""What a run's driver and its ranks say to each other about commits."""

from dataclasses import dataclass, field
from typing import Any, Literal

from raymesh._checkpoints.marker import Marker
from raymesh._commits import orders
from raymesh._publishing.protocol import Holding
from raymesh.errors import ConfigError


@dataclass(frozen=True)
class AttemptSetup:
    keep: orders.KeepOnly
    marker: Marker | None
    """A member can see it only if it shares `checkpoint_dir`."""


@dataclass(frozen=True)
class Commit:
    """A rank's report of a commit. It has either a `part` or a `problem`."""

    wait: bool
    problem: str | None = None
    part: orders.CommitPart | None = None
    snapshot: bytes | None = None
    """That of a small part."""
    samples: bytes = b""
    has_sampled_pieces: bool = False
    metrics: Any = None
    """Rank 0's, packed."""
    summary: dict[str, float | str] = field(default_factory=dict)
    """What `status` shows of those."""


@dataclass(frozen=True)
class Accepted:
    """The commit becomes safe in the background, and a `SafeCommit` follows."""

    commit: int
    absent: frozenset[int] | None
    """The leaves that this rank's snapshot leaves out. `None` if no snapshot is needed."""
    copiers: int
    """How many ranks on its node take a large one."""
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
    """A `HeldCommit`, or a reference to a large one."""
    keep: orders.KeepOnly
    resize: bool


AttemptReport = Commit | Literal["asking", "returned", "resizing", "raised"]
"""A commit, a call of `resize_pending`, or how the function of a run has ended."""
AttemptReply = Accepted | SafeCommit | ConfigError | Literal["sample"] | bool
"""With `sample`, the ranks report the commit again, with samples of their pieces too."""
