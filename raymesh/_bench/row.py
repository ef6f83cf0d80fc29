"""One line of a benchmark's result."""

from dataclasses import dataclass
from typing import Literal

Scope = Literal["within a node", "between nodes"]
Kind = Literal["raymesh", "ray", "limit"]


@dataclass(frozen=True)
class Row:
    """One path's rounds with one payload. A round ends when the sender knows that it arrived.

    `kind` is "raymesh", "ray" for one of Ray's own paths, or "limit" for memcpy or a plain socket.
    `throughput` is in bytes a second, and `share` is its fraction of the limit's.
    """

    scope: Scope
    payload: str
    nbytes: int
    path: str
    kind: Kind
    reason: str
    rounds: int
    median_seconds: float
    p99_seconds: float
    throughput: float
    share: float
