"""The messages between the *holder* of a snapshot and its *reader*."""

from dataclasses import dataclass
from typing import NamedTuple

from raymesh._memory.strided import View
from raymesh.transport._messaging.protocol import Question
from raymesh.transport._net.address import Address


class Holding(NamedTuple):
    """A snapshot, and where it is."""

    holder: Address
    host: str
    snapshot: str
    segment: str | None
    """Names its memory, if that is shared."""
    layout: str
    """The digest of its layout."""


class ReadChunks(NamedTuple):
    """Reader to holder. Answered on the channel, by the frames of `_publishing/streams.py`."""

    channel: str
    key: str
    snapshot: str
    selection: str
    start: int
    stop: int
    """Of the selection's chunks."""
    base: int
    """The version from which it can take deltas, or 0."""
    link_rate: float
    trial: bool
    """Whether to refuse, and not to wait, if the holder lacks any of them."""
    document: bytes
    """The selection's, where the directory doesn't have it."""


class MapSegment(NamedTuple):
    """Reader to holder. Answered on the channel by a descriptor, or by `ChannelEnded`."""

    channel: str
    segment: str


class Unmap(NamedTuple):
    """Holder to reader: this segment of shared memory is no longer used. No answer."""

    segment: str


class Unavailable(NamedTuple):
    """Why a keeper has no copy. Without a reason, the reader's facts were out of date."""

    unreachable: frozenset[str] = frozenset()
    incomplete: bool = False
    """Whether nobody holds some region any more."""


@dataclass(frozen=True)
class CopyShare(Question[Holding | Unavailable]):
    """Reader to a share's keeper on its host: copy this version. Answered once it has."""

    key: str
    number: int
    share: str
    unreachable: frozenset[str]


@dataclass(frozen=True)
class Gather(Question[bytes | None]):
    """Reader to a holder on its host, for what it can't map. `None` if the snapshot is gone."""

    snapshot: str
    views: tuple[View, ...]
