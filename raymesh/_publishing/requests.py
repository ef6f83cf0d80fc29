"""What members ask of the directory, and what it answers. It sees no tensor and opens no layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from raymesh._publishing.protocol import Holding
from raymesh._values.documents import Document
from raymesh.transport._messaging.protocol import Question
from raymesh.transport._net.address import Address

T = TypeVar("T")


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


class VersionInfo(NamedTuple):
    """Where a version's parts are, from one viewpoint."""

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
    version: VersionInfo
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
class Request(Question[T]):
    """Answered by a `T`."""

    key: str


class Listed(NamedTuple):
    """What the holder of one part learns of a new version."""

    number: int
    released: tuple[str, ...]
    """Its snapshots that the new version frees."""


@dataclass(frozen=True)
class Announce(Request[list[Listed]]):
    """Makes a new version of these parts. Of ranks that publish together, rank 0 sends it."""

    parts: tuple[Part, ...]
    layouts: tuple[Document, ...]
    together: bool
    nbytes: int
    owners: frozenset[int]
    """The ranks that are the lowest to hold some element."""
    transient: bool
    """Whether the key is to be unpublished and forgotten when its publisher goes."""


@dataclass(frozen=True)
class Retract(Request[Listed | None]):
    """From a rank that has given its part to rank 0, and whose call has then failed.

    Either the part is listed already, or it never will be.
    """

    snapshot: str


class Viewpoint(NamedTuple):
    """Where a reader is, and which holders it can't reach."""

    host: str
    unreachable: frozenset[str]


@dataclass(frozen=True)
class Locate(Request[list[Located]]):
    """Waits for a version, and describes it from each viewpoint. Its parts stay until `EndRead`."""

    read: int
    """Tells the sender's reads apart. Locating again gives up the version that a read had."""
    readers: tuple[str, ...]
    viewpoints: tuple[Viewpoint, ...]
    min_version: int
    incomplete: int
    """A version of which a reader has found a piece missing, or 0."""
    number: int = 0
    """The one version to keep in place, which another rank has located. With 0, the newest."""


@dataclass(frozen=True)
class EndRead(Request[None]):
    read: int
    number: int
    """The version that was read, or 0 after a failure."""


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
    id: str
    """If it is asked again, it leaves the versions alone that have come since."""


class HeldRead(NamedTuple):
    request: Locate
    number: int
    """The version that it keeps in place."""


class HeldCopy(NamedTuple):
    request: BeginCopy
    complete: bool
    wants_deltas: bool


@dataclass(frozen=True)
class KeyHoldings(Request[None]):
    """What a user of the key has of it, for a coordinator that has come back."""

    parts: tuple[str, ...]
    """The snapshots that were listed, and that it hasn't been told to release."""
    copies: tuple[HeldCopy, ...]
    reads: tuple[HeldRead, ...]
    last_read: int
