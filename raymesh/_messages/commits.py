"""What a run's driver and its ranks say to each other about commits."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from raymesh._checkpoints.marker import Marker
from raymesh._commits import orders
from raymesh._publishing.protocol import Holding
from raymesh._queues.protocol import Stamp
from raymesh.errors import ConfigError, RaymeshError
from raymesh.transport._messaging.protocol import Question
from raymesh.transport._net.address import Address

T = TypeVar("T")


@dataclass(frozen=True)
class AttemptSetup:
    keep: orders.KeepOnly
    marker: Marker | None
    """A member can see it only if it shares `checkpoint_dir`."""
    run: str
    driver: Address
    driver_node: str


@dataclass(frozen=True)
class Commit:
    """A rank's report of a commit. It has either a `part` or a `problem`."""

    wait: bool
    problem: str | None = None
    has_restored: bool = False
    """Whether it has called `restore` in this attempt."""
    part: orders.CommitPart | None = None
    snapshot: bytes | None = None
    """That of a small part."""
    samples: bytes = b""
    has_sampled_pieces: bool = False
    metrics: Any = None
    """Rank 0's, packed."""
    has_bulky_metrics: bool = False
    """Those that are large or hold Ray's references wait for `GetMetrics`."""
    summary: dict[str, float | str] = field(default_factory=dict)
    """What `status` shows of those."""
    stamp: Stamp | None = None
    taken: tuple[tuple[str, int], ...] = ()
    """The takes whose values the commit includes, each by its taker's id and its number."""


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
    commit: Any
    """A `HeldCommit`, or a reference to a large one."""
    keep: orders.KeepOnly
    resize: bool

    @property
    def is_by_reference(self) -> bool:
        return not isinstance(self.commit, orders.HeldCommit)


AttemptReport = Commit | Literal["asking", "returned", "resizing", "raised"]
"""A commit, a call of `resize_pending`, or how the function of a run has ended."""
AttemptReply = Accepted | SafeCommit | ConfigError | Literal["sample"] | bool
"""With `sample`, the ranks report the commit again, with samples of their pieces too."""


@dataclass(frozen=True)
class RunQuestion(Question[T]):
    """The driver to a rank."""

    generation: int

    @property
    def needs_ray(self) -> bool:
        """Whether it or its answer may hold references, which only Ray can count."""
        return False


@dataclass(frozen=True)
class BeginAttempt(RunQuestion[None]):
    setup: AttemptSetup


@dataclass(frozen=True)
class GetReport(RunQuestion[AttemptReport]):
    reply: AttemptReply | None
    """To the last report."""

    @property
    def needs_ray(self) -> bool:
        return isinstance(self.reply, SafeCommit) and self.reply.is_by_reference


@dataclass(frozen=True)
class GetMetrics(RunQuestion[Any]):
    @property
    def needs_ray(self) -> bool:
        return True


@dataclass(frozen=True)
class GetTakenPart(RunQuestion[TakenPart | RaymeshError]):
    pass


@dataclass(frozen=True)
class TellSafe(RunQuestion[None]):
    safe: SafeCommit

    @property
    def needs_ray(self) -> bool:
        return self.safe.is_by_reference
