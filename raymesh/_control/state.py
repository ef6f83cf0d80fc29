"""What the parts of the coordinator share: a clock, the members, mailboxes and the decision log."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field

from ray.util.metrics import Counter

from raymesh._event_loop import Signal
from raymesh._log import Log
from raymesh._messages import Event, MemberArrival, Settings
from raymesh._messages.actor_ref import ActorRef
from raymesh._messages.api import MemberApi
from raymesh._status import DecisionStatus, RouteStatus
from raymesh.transport._facade import Address

_LONGEST_STEP = 2.0


class Clock:
    """Doesn't count a pause of this process, in which the others would all seem silent."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._elapsed = 0.0

    def __call__(self) -> float:
        previous, self._read_at = self._read_at, time.monotonic()
        self._elapsed += min(self._read_at - previous, _LONGEST_STEP)
        return self._elapsed


@dataclass(eq=False)
class MemberRecord:
    arrival: MemberArrival
    address: Address
    admitted: bool = False
    ready_at: float | None = None
    stopped_at: float | None = None
    lost: str | None = None
    had_rendezvous: bool = False
    returned_in: int | None = None
    """The generation in which its part of a run has ended."""
    routes: dict[str, RouteStatus] = field(default_factory=dict)

    @property
    def node_id(self) -> str:
        return self.arrival.facts.node_id

    @property
    def actor(self) -> ActorRef[MemberApi]:
        return ActorRef(self.arrival.actor)


@dataclass
class Mailbox:
    events: list[Event] = field(default_factory=list)
    taken: int = 0
    """How many earlier events the recipient has confirmed."""
    arrived: Signal = field(default_factory=Signal)
    confirmed: Signal = field(default_factory=Signal)


class CoordinatorState:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.now = Clock()
        self.log = Log(mesh=settings.mesh)
        self.members: dict[str, MemberRecord] = {}
        """The live ones."""
        self.decisions: deque[DecisionStatus] = deque(maxlen=100)
        self.stale = asyncio.Event()
        """Set to have the scaling loop run now."""
        self.mailboxes: dict[str, Mailbox] = {}
        self._decided = Counter("raymesh_decisions", "Scaling decisions", ("mesh", "action"))

    def record(self, subject: str, action: str, reason: str) -> None:
        self.decisions.append(DecisionStatus(time.time(), subject, action, reason))
        self._decided.inc(tags={"mesh": self.settings.mesh, "action": action})
        self.log.info(action, subject=subject, reason=reason)

    def post(self, recipient: str, event: Event) -> None:
        if mailbox := self.mailboxes.get(recipient):
            mailbox.events.append(event)
            mailbox.arrived.fire()

    async def collect(self, recipient: str, taken: int) -> list[Event] | None:
        """Wait for events. `None` says that the recipient no longer belongs to the mesh.

        Events stay until the next call counts them as taken, since an answer can be lost.
        """
        while mailbox := self.mailboxes.get(recipient):
            del mailbox.events[: max(taken - mailbox.taken, 0)]
            mailbox.taken = max(taken, mailbox.taken)
            mailbox.confirmed.fire()
            if mailbox.events:
                return list(mailbox.events)
            await mailbox.arrived.wait()
        return None

    async def until_taken(self, recipient: str) -> None:
        """Until it has dealt with the events posted so far, or is gone."""
        if mailbox := self.mailboxes.get(recipient):
            posted = mailbox.taken + len(mailbox.events)
            while recipient in self.mailboxes and mailbox.taken < posted:
                await mailbox.confirmed.wait()

    def close_mailbox(self, recipient: str) -> None:
        if mailbox := self.mailboxes.pop(recipient, None):
            mailbox.confirmed.fire()
            mailbox.arrived.fire()
