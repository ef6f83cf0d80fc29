"""The methods that each actor offers. mypy checks both the calls and the actor classes by these."""

from collections.abc import Sequence
from typing import Any, Protocol

from raymesh import _messages as messages
from raymesh._group.roster import Roster
from raymesh._group.stacks import Stacks
from raymesh._link import Access
from raymesh._messages import commits
from raymesh._status import Status
from raymesh.errors import RaymeshError
from raymesh.transport._interface import Transport
from raymesh.transport._net.address import Address


class CoordinatorApi(Protocol):
    """What a process needs before it has a link, and Ray's news of the coordinator's death."""

    async def attach(self, arrival: messages.DriverArrival) -> Access | None: ...
    async def hold(self) -> str: ...
    async def status(self) -> Status: ...
    async def members(self) -> list[messages.ListedMember]: ...


class MemberApi(Protocol):
    # From its driver
    async def open(
        self, access: Access, lease: str, slot: messages.Slot, backends: Sequence[type[Transport]]
    ) -> messages.MemberFacts: ...
    async def construct(self, roster: Roster, constructor: Any) -> messages.Failure | None: ...
    async def enter_generation(self, roster: Roster) -> None: ...
    async def may_continue(self, error: RaymeshError) -> bool: ...
    async def depart(self, heir: Address | None, whole_group: bool) -> messages.DepartureStage:
        """Repeated until it is done. Its pending puts go to the `heir`."""

    async def wait_until_free(self, error: RaymeshError) -> None: ...
    async def answer(self, question: commits.RunQuestion[Any]) -> Any: ...

    # From its driver and the coordinator
    async def ping(self) -> None: ...
    async def hold(self) -> None: ...

    # From whoever has its handle
    async def stacks(self, *, with_source: bool) -> Stacks: ...
    async def call(self, request: list[Any]) -> Any:
        """For a call that holds Ray's references, or whose caller isn't part of the mesh."""

    async def cancel(self, caller: str, number: int) -> None: ...
    async def collect(self, caller: str, number: int) -> Any:
        """Gives the result of a call, if that holds Ray's references."""


class AgentApi(Protocol):
    async def listen(self, secret: bytes) -> Address:
        """Where the coordinator can dial the agent. All else goes over that link."""

    async def ping(self) -> None:
        """Its failure gives Ray's reason for the agent's death."""
