"""What a run's driver knows of a commit, and what it has the holders do. No tensor is in it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from raymesh._checkpoints.folder import Folder
from raymesh._checkpoints.index import PartFile
from raymesh._checkpoints.marker import Marker
from raymesh._publishing.protocol import Holding
from raymesh._values.documents import Document
from raymesh._values.tiles import Tile
from raymesh.errors import RaymeshError
from raymesh.transport._messaging.protocol import Question

T = TypeVar("T")

OwnedTiles = dict[int, list[Tile]]
"""By leaf, the tiles of a part that no lower part has."""


class CommitPart(NamedTuple):
    """What one rank adds to a commit. Each copy of it is its snapshot, byte for byte."""

    layout: Document
    """Holds a `PartLayout`."""
    skeleton: str
    """The digest of the state without its tensors, which starts the snapshot."""
    skeleton_size: int
    size: int
    absent: frozenset[int] = frozenset()
    """The leaves that it has no bytes of, since lower parts have them."""
    ranks: tuple[int, ...] = ()
    """The rank that gave it, and then those that had the same. Format 3 doesn't say."""
    own: Mapping[int, int] = {}
    """Maps each leaf whose tensor differs between ranks to the lowest rank with its variant."""


class HeldCommit(NamedTuple):
    parts: list[CommitPart]
    holdings: list[list[Holding]]
    """By part."""


class Damage(NamedTuple):
    why: str


class Order(Question[T | RaymeshError], Generic[T]):
    """Its `commit` counts all that the driver has begun, safe or not."""


@dataclass(frozen=True)
class CopyPart(Order[Holding]):
    commit: int
    size: int
    sources: list[Holding]


@dataclass(frozen=True)
class HoldPart(Order[Holding]):
    """For the driver. It keeps the memory of a source on its host, and copies any other."""

    commit: int
    size: int
    sources: list[Holding]


@dataclass(frozen=True)
class BringPart(Order[Holding | None]):
    """Makes a copy for the members of a host, unless one of `holdings` is there already."""

    commit: int
    size: int
    holdings: list[Holding]


@dataclass(frozen=True)
class KeepOnly:
    """Frees the other commits up to `latest`."""

    commit: int | None
    latest: int


@dataclass(frozen=True)
class PrepareToWrite(Order[None]):
    """Fails unless the member shares `checkpoint_dir`. The ranks wait in a commit meanwhile."""

    marker: Marker


@dataclass(frozen=True)
class WritePart(Order[tuple[PartFile, Document]]):
    """Also gives the part's entries for `WriteMetadata`."""

    folder: Folder
    name: str
    snapshot: str
    part: CommitPart
    owned: OwnedTiles
    with_values: bool
    """Whether it is the first with its skeleton, and so writes what isn't a tensor."""


@dataclass(frozen=True)
class WriteMetadata(Order[str]):
    """Gives the file's digest."""

    folder: Folder
    entries: dict[str, Document]
    """By the name of the part's file, the lowest first."""


@dataclass(frozen=True)
class LoadPart(Order[tuple[CommitPart, Holding] | Damage]):
    commit: int
    folder: Folder
    file: PartFile
