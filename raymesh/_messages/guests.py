"""What drivers and guests say to the coordinator about a group of guests."""

from dataclasses import dataclass
from typing import NamedTuple

from raymesh._group.roster import Roster
from raymesh.transport._messaging.protocol import Question
from raymesh.transport._net.address import Address


class InvitationTerms(NamedTuple):
    id: str
    group: str
    size: int
    heartbeat_seconds: float


@dataclass(frozen=True)
class Invite(Question[InvitationTerms]):
    """From a driver. Asking again for the same group gives the same invitation."""

    id: str
    group: str
    size: int


class Admission(NamedTuple):
    roster: Roster
    heir: Address | None
    """Of the inviting driver, which takes over the pending puts of a guest that leaves."""


@dataclass(frozen=True)
class GuestArrival(Question[Admission]):
    """Answered once every rank has arrived."""

    invitation: str
    address: Address
    service_port: int
    memory_domain: str
    """The same for guests that can share memory."""
    pid: int


@dataclass(frozen=True)
class StillHere:
    """A guest's heartbeat."""


@dataclass(frozen=True)
class GuestLeft(Question[list[int]]):
    """For a guest that is still waiting to be admitted, the answer lists the missing ranks."""
