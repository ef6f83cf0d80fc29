"""What the core knows, and what the step under way has decided."""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from raymesh import _messages as messages
from raymesh._control.core.instructions import Instruction, Post, Record, Respond
from raymesh._control.core.records import (
    Block,
    DriverRecord,
    GuestRecord,
    Invitation,
    Learning,
    Lease,
    MemberRecord,
    NodeRecord,
    SlotId,
    Timed,
)
from raymesh._publishing.directory import Directory
from raymesh._queues.matcher import Matcher
from raymesh.errors import RaymeshError
from raymesh.transport._messaging.peer import Losses, lost_error
from raymesh.transport._net.address import Address

_NUMBERS_PER_LIFE = 10**12


class CoordinatorState:
    def __init__(self, settings: messages.Settings, *, shared: bool = False, life: int = 0) -> None:
        self.settings, self.shared, self.life = settings, shared, life
        self.now = 0.0
        self.instructions: list[Instruction] = []
        """Those of the step under way."""
        self.notes: dict[tuple[str, Any], Any] = {}
        """Likewise."""
        self.suspect: str | None = None
        """The lease that the step is working on, and that an exception is held against."""
        self.suspect_ticket: int | None = None
        self.numbers = itertools.count(life * _NUMBERS_PER_LIFE + 1)
        self.learning = Learning()
        self.closing = False

        self.drivers: dict[str, DriverRecord] = {}
        self.leases: dict[str, Lease] = {}
        """The oldest first."""
        self.groups: dict[str, Lease] = {}
        self.blocks: dict[str, Block] = {}
        self.members: dict[str, MemberRecord] = {}
        """The live ones."""
        self.invitations: dict[str, Invitation] = {}
        """By group."""
        self.guests: dict[str, GuestRecord] = {}
        """The live ones."""
        self.departed: dict[str, str] = {}
        """Why each guest has left that not everybody has been told of yet."""
        self.directory = Directory(self)
        self.queues = Matcher(self.post, self.share_node, self.note, life)
        self.losses = Losses()
        self.planned_losses = Losses()

        self.nodes: dict[str, NodeRecord] = {}
        self.unhealthy: dict[str, None] = {}
        self.read_at = -math.inf
        """When the last reading of the nodes began."""
        self.unconfirmed: dict[Block, tuple[Any, tuple[str, ...], float]] = {}
        """Blocks that lie on a node which no reading has listed yet."""
        self.removing: set[str] = set()
        self.last_answer = (0, -math.inf)
        """The number of the block that Ray has last placed or removed, and when."""

        self.asked_for = Counter(("CPU", "GPU", "TPU"))
        """The names of resources."""
        self.unreserved: defaultdict[str, float] = defaultdict(float)
        self.reserved_at = -math.inf
        self.foreign: dict[str, float] = {}
        """What other people's actors and tasks hold, in the whole cluster."""
        self.foreign_read_at = -math.inf

        self.timers: list[tuple[float, int, Timed]] = []
        self.wake_at = self.rebalance_at = self.directory_at = math.inf
        self.rested_at = 0.0
        """No rebalancing comes before then."""

    def emit(self, instruction: Instruction) -> None:
        self.instructions.append(instruction)

    def record(self, subject: str, action: str, reason: str) -> None:
        self.instructions.append(Record(subject, action, reason))

    def post(self, recipient: str, event: object) -> None:
        self.instructions.append(Post(recipient, event))

    def answer(self, ticket: int, outcome: Any, after: Collection[str] = ()) -> None:
        self.instructions.append(Respond(ticket, outcome, after))

    def note(self, table: str, name: Any, value: Any) -> None:
        self.notes[table, name] = value

    def note_loss(self, client: str, reason: str, *, planned: bool) -> None:
        if client not in self.losses:
            if len(self.losses) == self.losses.MOST:
                self.note("loss", next(iter(self.losses)), None)
            self.losses.add(client, reason)
            self.note("loss", client, (reason, planned))
            if planned:
                self.planned_losses.add(client, reason)
        self.stop_expecting(client)

    def stop_expecting(self, client: str) -> None:
        self.learning.absent.pop(client, None)
        self.learning.absent_lanes.pop(client, None)

    def suspecting(self, leases: Iterable[Lease]) -> Iterator[Lease]:
        for lease in leases:
            self.suspect = lease.id
            yield lease
        self.suspect = None

    def has_group(self, name: str) -> bool:
        """Of members."""
        return name in self.groups or name in self.learning.group_names

    def is_live(self, member: str) -> bool:
        known = self.members, self.guests, self.drivers, self.learning.unplaced
        return any(member in each for each in known)

    def share_node(self, first: Address, second: Address) -> bool:
        """A guest or a driver has no node here, so its address decides."""
        if first.id in self.members and second.id in self.members:
            return self.members[first.id].node is self.members[second.id].node
        return first.host == second.host

    def loss_of(self, member: Address) -> RaymeshError:
        return lost_error(member, self.losses.get(member.id, "it has left the mesh"))

    def staying(self, group: str) -> list[str]:
        if (lease := self.groups.get(group)) is None:
            return []
        return [key for key, each in lease.members.items() if each.arrival.slot in lease.offered]

    def check_by(self, record: Timed, time: float) -> None:
        if time < record.due:
            record.due = time
            heapq.heappush(self.timers, (time, next(self.numbers), record))

    def rebalance_by(self, time: float) -> None:
        self.rebalance_at = min(self.rebalance_at, time)

    def touch(self, block: Block, slots: Mapping[SlotId, None]) -> None:
        block.lease.touched.setdefault(block, {}).update(slots)
        self.rebalance_by(self.now)
