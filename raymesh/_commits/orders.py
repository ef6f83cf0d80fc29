"""What a run's driver knows of a sharded commit, and what it has members do. No tensor is in it."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from raymesh._publishing.protocol import Holding
from raymesh._values.documents import Document
from raymesh._values.tiles import Tile

T = TypeVar("T")

OwnedTiles = dict[int, list[Tile]]
"""By leaf, the tiles of a part that no lower part has."""


class CommitPart(NamedTuple):
    """One rank's state. Each copy of it is its snapshot, byte for byte."""

    layout: Document
    """Holds a `PartLayout`."""
    skeleton: str
    """The digest of the state without its tensors, which starts the snapshot."""
    skeleton_size: int
    size: int
    absent: frozenset[int] = frozenset()
    """For a part from a file, the leaves that it has no bytes of. Lower parts should have them."""


class ShardedState(NamedTuple):
    parts: list[CommitPart]
    holdings: list[list[Holding]]
    """By part."""


class PartFile(NamedTuple):
    """Enough to find a file's index, and to trust it."""

    name: str
    size: int
    index_offset: int
    index_digest: str


class Damage(NamedTuple):
    why: str


class Order(Generic[T]):
    """Answered by a `T`. Its `commit` counts all that the run has begun, safe or not."""


@dataclass(frozen=True)
class CopyPart(Order[Holding]):
    commit: int
    size: int
    sources: list[Holding]


@dataclass(frozen=True)
class KeepOnly:
    """Frees the other commits up to `latest`."""

    commit: int | None
    latest: int


@dataclass(frozen=True)
class WritePart(Order[tuple[PartFile, Document]]):
    """Also gives the part's entries for `WriteMetadata`."""

    path: str
    snapshot: str
    part: CommitPart
    owned: OwnedTiles
    with_values: bool
    """Whether it is the first with its skeleton, and so writes what isn't a tensor."""


@dataclass(frozen=True)
class WriteMetadata(Order[str]):
    """Gives the file's digest."""

    path: str
    entries: dict[str, Document]
    """By the name of the part's file, the lowest first."""


@dataclass(frozen=True)
class LoadPart(Order[tuple[CommitPart, Holding] | Damage]):
    commit: int
    directory: str
    file: PartFile
