"""The messages by which ranks meet at rank 0.

A *meeting* is one call that every rank makes. It has one or more *steps*, and each step waits for
every rank.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from raymesh._group.stacks import Stacks
from raymesh.errors import RaymeshError
from raymesh.transport._messaging.protocol import Question

MeetingId = tuple[int, str, str, int]
"""The generation, the group call, the series, and how many meetings that series has had before.

Meetings of one *series* must come in the same order on every rank. All collectives are one series,
and the publishes of each key are another.
"""


class Arrive(NamedTuple):
    """A rank to rank 0: it has reached the next step. Answered by a `Verdict`."""

    id: MeetingId
    step: int
    rank: int
    size: int
    what: str
    """The call, as errors name it."""
    value: Any
    wants_more: bool
    """Another step follows if any rank wants one."""
    is_led: bool
    """Whether rank 0 works out each rank's answer. Otherwise all get all of the values."""
    error: RaymeshError | None
    """From a rank whose call has failed before its first step."""


class Verdict(NamedTuple):
    """Rank 0 to each rank: how a step has ended. An error may also come between two steps."""

    id: MeetingId
    answer: Any
    is_last: bool
    error: RaymeshError | None


class Abandon(NamedTuple):
    """A rank that has arrived to rank 0. Unless the meeting has ended, all get this error."""

    id: MeetingId
    error: RaymeshError


class Whereabouts(NamedTuple):
    """What one rank is doing within a group call."""

    counts: dict[str, int]
    """How many meetings of each series it has begun."""
    stalled: dict[MeetingId, str]
    """The meetings that its code has long waited for, each with the call's name."""
    has_returned: bool


@dataclass(frozen=True)
class GetWhereabouts(Question[Whereabouts]):
    """Rank 0 to each rank."""

    generation: int
    call: str


@dataclass(frozen=True)
class CheckMeeting(Question[bool]):
    """A rank that has waited long to rank 0, which answers whether every rank has begun it."""

    id: MeetingId
    what: str


@dataclass(frozen=True)
class FindLateRanks(Question[str]):
    """A rank that reports a long wait to rank 0, which answers where the missing ranks are."""

    id: MeetingId


@dataclass(frozen=True)
class GetStacks(Question[Stacks]):
    """Rank 0 to a rank that is late."""


class GiveUp(NamedTuple):
    """Rank 0 to each rank: these meetings can never be complete. No answer."""

    ids: frozenset[MeetingId]
    error: RaymeshError
