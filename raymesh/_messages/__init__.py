"""What the actors say to each other, and how an answer is awaited."""

import asyncio
import concurrent.futures
import itertools
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ray.core.generated import common_pb2
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError

from raymesh._accelerators import Binding
from raymesh._fork import keep_sockets_from_children
from raymesh._scaling.scale import Scale
from raymesh._status import RouteStatus
from raymesh._tasks import in_thread
from raymesh.errors import RaymeshError, TransportError
from raymesh.transport._facade import Address, is_listening

NAMESPACE = "raymesh"
COORDINATOR_PREFIX = "coordinator:"
CONCURRENCY = 1_000_000
"""Long polls and pending calls must never use up an actor's slots and block control messages."""
RETRIES = 3
"""How often a call is repeated whose connection broke. Ray's own retries print at each close."""
RENEW_INTERVAL = 2.0
EXPLANATION_SECONDS = 0.5
"""Ray can tell of a death before the coordinator's reason for it arrives. This long is waited."""
PROCESS_ENDED = "its process ended"


def keep_ray_from_children(owned: Any = None) -> None:
    """Ray learns of a process's death only when its connections close.

    The raylet watches its own. Whoever waits for a reference that is `owned` here has another.
    """
    messages: Any = common_pb2
    port = owned and messages.Address.FromString(owned.owner_address()).port
    keep_sockets_from_children(peer_path=r".*/(raylet|plasma_store)(\.\d+)?", own_port=port)


def is_alive(member: Address) -> bool:
    """Blocks. Ray says the same of a vanished node as of one broken connection, so this looks."""
    time.sleep(0.05)  # A dying process may close Ray's sockets a moment before its own.
    return bool(member.port) and is_listening(member.host, member.port)


async def until_dead(actor: Any, address: Callable[[], Address]) -> None:
    """Raises Ray's error for a member's death."""
    quick_failures = 0
    while True:
        began = time.monotonic()
        try:
            await actor.hold.remote()
        except ActorUnavailableError:
            quick_failures = quick_failures + 1 if time.monotonic() - began < 5 else 0
            if quick_failures > RETRIES or not await in_thread(lambda: is_alive(address())):
                raise


def coordinator_died(mesh: str) -> RaymeshError:
    return RaymeshError(
        f"the coordinator of mesh {mesh!r} has died, and its groups with it. "
        "Start a new mesh; a run resumes from its checkpoint_dir."
    )


@dataclass(frozen=True)
class CoordinatorLink:
    mesh: str
    actor: Any

    async def ask(self, method: str, *message: Any) -> Any:
        """The coordinator's methods bear being called twice."""
        for attempt in itertools.count():
            try:
                return await self.submit(method, *message)
            except RayError as error:
                if attempt == RETRIES or not isinstance(error, ActorUnavailableError):
                    raise self.explain(error) from None
            await asyncio.sleep(0.1 * attempt)

    async def events(self, recipient: str) -> AsyncIterator[list["Event"]]:
        """Ends when the recipient no longer belongs to the mesh."""
        count = 0
        while events := await self.ask("events", recipient, count):
            count += len(events)
            yield events

    def explain(self, error: BaseException, *, repeated: bool = True) -> RaymeshError:
        if isinstance(error, ActorUnavailableError) and not repeated:
            return TransportError(f"the connection to the coordinator of mesh {self.mesh!r} broke")
        if not isinstance(error, RayTaskError):
            return coordinator_died(self.mesh)
        if isinstance(error.cause, RaymeshError):
            return error.cause
        return RaymeshError(f"the coordinator failed: {error}")

    def tell(self, method: str, *message: Any, attempt: int = 0) -> None:
        def check(answer: "concurrent.futures.Future[Any]") -> None:
            if attempt < RETRIES and isinstance(answer.exception(), ActorUnavailableError):
                self.tell(method, *message, attempt=attempt + 1)

        self.submit(method, *message).future().add_done_callback(check)

    def submit(self, method: str, *message: Any) -> Any:
        """One attempt."""
        return getattr(self.actor, method).remote(*message)


@dataclass(frozen=True)
class Settings:
    mesh: str
    node_timeout: float
    agent_idle_timeout: float


# Between a driver and the coordinator


@dataclass(frozen=True)
class DriverArrival:
    driver: str
    description: str
    presence: Any
    """A reference that the driver owns and that never resolves, so it fails at its death."""


@dataclass(frozen=True)
class PresenceLost:
    """Asks a driver for a new `DriverArrival`: a broken connection fails its presence too."""


@dataclass(frozen=True)
class LeaseRequest:
    lease: str
    driver: str
    group: str
    scale: Scale


@dataclass(frozen=True)
class Renewal:
    driver: str
    safe_points: dict[str, int]
    """For each lease, how many chances to resize its group has had."""


@dataclass(frozen=True)
class Slot:
    """Room for one member."""

    placement_group: Any = field(compare=False)
    block: str
    bundle: int
    node_id: str
    node_resources: Mapping[str, float] = field(default_factory=dict, compare=False)

    @property
    def id(self) -> tuple[str, int, str]:
        return self.block, self.bundle, self.node_id


@dataclass(frozen=True)
class SlotOffer:
    """The slots that a group should have members in."""

    lease: str
    slots: tuple[Slot, ...]
    waiting_for: str | None
    standby: tuple[Slot, ...] = ()
    """Reserved for the next resize. Members start in them meanwhile, and aren't admitted yet."""


@dataclass(frozen=True)
class Refusal:
    """The coordinator has ended a lease that it can't serve."""

    lease: str
    error: RaymeshError


@dataclass(frozen=True)
class Roster:
    """One generation of a group, in rank order."""

    lease: str
    generation: int
    addresses: tuple[Address, ...]
    node_ids: tuple[str, ...]


# Between a member and the coordinator


@dataclass(frozen=True)
class MemberFacts:
    mesh: str
    address: Address
    node_id: str
    pid: int
    binding: Binding


@dataclass(frozen=True)
class MemberArrival:
    lease: str
    slot: tuple[str, int, str]
    facts: MemberFacts
    actor: Any


@dataclass(frozen=True)
class Loss:
    reasons: dict[str, str]
    """By member id."""
    planned: bool = False


@dataclass(frozen=True)
class Traffic:
    member: str
    routes: dict[str, RouteStatus]
    """By the sender's id."""


@dataclass(frozen=True)
class RendezvousArrival:
    member: str
    ticket: str
    purpose: str
    generation: int
    rank: int
    size: int
    value: Any
    wants_port: bool


@dataclass(frozen=True)
class Search:
    """A reader's question: who holds this key?"""

    member: str
    ticket: str
    key: str
    min_version: int
    host: str
    unreachable: frozenset[str]


@dataclass(frozen=True)
class Source:
    holder: Address
    version: int
    replicate: bool
    """Whether this reader is to become its host's holder."""


@dataclass(frozen=True)
class Superseded:
    key: str
    version: int


# Between the coordinator and an agent


@dataclass(frozen=True)
class Heartbeat:
    pid: int
    stopped: frozenset[int]
    """The watched processes that a signal has stopped."""


Event = PresenceLost | SlotOffer | Refusal | Loss | Superseded
