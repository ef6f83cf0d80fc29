"""What members ask of the directory, and what it answers. It sees no tensor and opens no layout."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from raymesh._values.catalog import Samples, Summary
from raymesh._values.documents import Document
from raymesh.errors import RaymeshError
from raymesh.transport._messaging.protocol import Holding
from raymesh.transport._net.address import Address

T = TypeVar("T")


class Round(NamedTuple):
    """One rank's share in a call that its ranks make together. A call alone is a round of one."""

    group: str
    generation: int
    call: str
    """Names the `group.call` or the run that it is made in."""
    operation: str
    key: str
    number: int
    """How many such calls this rank has made before."""
    rank: int
    size: int


class Part(NamedTuple):
    """What one rank has published of a version."""

    holding: Holding
    skeleton: str
    """The digest of the value without its tensors, which starts the snapshot."""
    skeleton_size: int
    size: int


class HasSkeleton(Protocol):
    @property
    def skeleton(self) -> str: ...
    @property
    def skeleton_size(self) -> int: ...


def distinct_skeletons(parts: Sequence[HasSkeleton]) -> dict[int, int]:
    """The size of each, by the lowest rank that has it."""
    lowest: dict[str, int] = {}
    for rank, part in enumerate(parts):
        lowest.setdefault(part.skeleton, rank)
    return {rank: parts[rank].skeleton_size for rank in lowest.values()}


class Proposed(NamedTuple):
    are_new: bool
    """Whether the layouts have yet to be checked, which every rank awaits with `Settle`."""
    layouts: tuple[str, ...]
    """Their digests, for rank 0, which checks them."""
    probes: Document | None
    """This rank's, from the summary of layouts that aren't new."""


class Version(NamedTuple):
    number: int
    together: bool
    parts: tuple[Part, ...]
    missing: frozenset[int]
    """The parts whose holders are lost, or can't be reached by whoever asked."""
    copies: tuple[Holding, ...]
    """If any is missing, the complete copies that may stand in."""


class Share(NamedTuple):
    """Regions that a host wants. One member there, the keeper, copies them for all its readers."""

    layout: str
    keeper: Address
    held: bool
    """Whether it has this version, or is getting it."""


class Located(NamedTuple):
    version: Version
    shares: tuple[Share, ...]
    """Those of the reader's host."""
    revision: int


class Selection(NamedTuple):
    """The bytes that a copy takes from one origin. Whoever pulls the same ones can relay them."""

    document: Document
    origin: Holding
    nbytes: int
    chunk_size: int


@dataclass(frozen=True)
class Release:
    """To a holder: no reader will be sent to these snapshots any more."""

    key: str
    snapshots: tuple[str, ...]
    unpublished: bool = False


@dataclass(frozen=True)
class TakeOver:
    """To a member: copy this part, whose holder is about to leave."""

    key: str
    number: int
    rank: int
    part: Part


@dataclass(frozen=True)
class Request(Generic[T]):
    """Answered by a `T`."""

    key: str


@dataclass(frozen=True)
class Propose(Request[Proposed]):
    """Waits for every rank's."""

    round: Round
    layout: Document


@dataclass(frozen=True)
class Settle(Request[Document | None]):
    """Waits for every rank's, and gives this rank's probes from the summary that rank 0 brings."""

    round: Round
    summary: Summary | None


@dataclass(frozen=True)
class Announce(Request[tuple[int, tuple[str, ...]]]):
    """Waits for every rank's. Gives the new version, and this member's snapshots that it frees."""

    round: Round
    part: Part
    summary: Summary | None
    layout: Document | None
    """From a member that publishes alone, which has proposed nothing."""
    transient: bool = False
    """Whether the key is to be unpublished and forgotten when its publisher goes."""
    samples: Samples = field(default_factory=dict)


@dataclass(frozen=True)
class Locate(Request[Located]):
    """Waits for every rank's and for a version, whose parts then stay until the ranks leave."""

    round: Round
    step: int
    host: str
    min_version: int
    incomplete: int
    """A version of which this rank has found a piece missing, or 0."""
    unreachable: frozenset[str]


@dataclass(frozen=True)
class Agree(Request[bool]):
    """Waits for every rank's, and tells whether all are ready."""

    round: Round
    step: int
    ready: bool


@dataclass(frozen=True)
class Leave(Request[None]):
    """Ends a fetch, once every rank's has ended, or any call that has failed, on all ranks."""

    round: Round
    outcome: int | RaymeshError
    """The version that was read."""


@dataclass(frozen=True)
class Describe(Request[Located | None]):
    """A version that a reader has located, as it stands now."""

    number: int
    host: str
    unreachable: frozenset[str]


@dataclass(frozen=True)
class GetDocuments(Request[list[Document] | None]):
    """`None` if one of them is no longer in use."""

    digests: tuple[str, ...]


@dataclass(frozen=True)
class AddShares(Request[bool]):
    """Makes this member their keeper, unless a neighbour has changed the host's shares first."""

    number: int
    host: str
    revision: int
    keeper: Address
    shares: tuple[Document, ...]
    replaced: tuple[str, ...]


@dataclass(frozen=True)
class BeginCopy(Request[list[list[Holding]] | None]):
    """Gives each selection's sources, the best first. `None` if the version or share is gone."""

    number: int
    holding: Holding
    share: Document
    selections: tuple[Selection, ...]
    base: int
    """The earlier version from which this member would take deltas, or 0."""
    unreachable: frozenset[str]


@dataclass(frozen=True)
class EndCopy(Request[None]):
    number: int
    snapshot: str
    complete: bool
    wants_deltas: bool
    """Whether its link is slow enough for this version to be worth keeping as a base."""
    sparse: bool | None
    """Whether deltas saved most of the bytes, if it asked for them."""
    slow: tuple[str, ...]
    """The members that it left for a faster source."""


@dataclass(frozen=True)
class EndTakeover(Request[bool]):
    """Tells whether readers are now sent to the copy."""

    number: int
    rank: int
    holding: Holding | None
    """`None` if the copy has failed."""


@dataclass(frozen=True)
class Unpublish(Request[None]):
    pass


class DirectoryLink(Protocol):
    """A member's way to the directory. A request may arrive twice, or overtake an earlier one."""

    async def ask(self, request: Request[T]) -> T: ...

    def tell(self, request: Request[Any]) -> None:
        """From any thread, with nobody waiting for the answer."""
