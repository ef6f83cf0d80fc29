"""`raymesh.context()`: what a member knows about itself, and its ways to reach the others."""

import concurrent.futures
import secrets
from collections.abc import Callable
from datetime import timedelta
from numbers import Integral
from typing import TYPE_CHECKING, Any

from raymesh import _fork
from raymesh._accelerators import torch_device
from raymesh._future import Future, fail, finish, ignore_failure
from raymesh._member.attempt import Attempt
from raymesh._member.call_runner import block_on, interruptible
from raymesh._member.handle import Member
from raymesh._member.process_group import ProcessGroup
from raymesh._member.publishing import Published, Publishing
from raymesh._messages import MemberFacts, RendezvousArrival, Roster
from raymesh._messages.api import CoordinatorApi
from raymesh._messages.coordinator_link import CoordinatorLink
from raymesh.errors import ConfigError
from raymesh.transport._facade import Address, Endpoint, Route

if TYPE_CHECKING:
    import torch

current: "Context | None" = None


def context() -> "Context":
    """The context of the member that runs this code."""
    if current is None:
        raise ConfigError(
            "raymesh.context() works only in a member: in a class given to mesh.spawn, or in a "
            "function given to mesh.run or group.call"
        )
    return current


class Context:
    """A member's view of its group. docs/api.md describes each operation."""

    def __init__(
        self, facts: MemberFacts, roster: Roster, endpoint: Endpoint, coordinator: CoordinatorLink
    ) -> None:
        self._facts = facts
        self._group = facts.address.group
        self._endpoint = endpoint
        self._coordinator = coordinator
        self._publishing = Publishing(endpoint, coordinator)
        self._attempt: Attempt | None = None
        self._joining = roster.generation > 0
        self._depth = _fork.depth
        self._had_rendezvous = False
        self._enter(roster)
        self._process_group = ProcessGroup(self)

    @property
    def rank(self) -> int:
        return self._endpoint.local.address.rank

    @property
    def size(self) -> int:
        return len(self._roster.addresses)

    @property
    def local_rank(self) -> int:
        """The rank among this group's members on this node."""
        return self._roster.node_ids[: self.rank].count(self.node_id)

    @property
    def generation(self) -> int:
        return self._roster.generation

    @property
    def group(self) -> str:
        """The group's name."""
        return self._group

    @property
    def node_id(self) -> str:
        return self._facts.node_id

    @property
    def address(self) -> str:
        """The node's IP address."""
        return self._facts.address.host

    @property
    def devices(self) -> list[str]:
        """The ids of the accelerators that this member holds."""
        return list(self._facts.binding.ids)

    @property
    def device(self) -> "torch.device":
        return torch_device(self._facts.binding)

    def send(
        self, value: Any, to: int | Member, *, tag: int | str = 0, transport: str | None = None
    ) -> Future[None]:
        """Send any picklable value. It may be changed again once this has completed."""
        address, generation = self._resolve(to)
        in_group, send = address.group == self._group, self._endpoint.send
        return interruptible(in_group, send, value, address, tag, transport, generation)

    def recv(self, source: int | Member, *, tag: int | str = 0, into: Any = None) -> Future[Any]:
        """Receive the next value with this source and tag, filling the tensors of `into`."""
        address, generation = self._resolve(source)
        in_group, recv = address.group == self._group, self._endpoint.recv
        return interruptible(in_group, recv, address, tag, into, generation)

    def publish(self, key: str, value: Any) -> Future[int]:
        """Copy `value` before returning, and make the copy the key's newest version."""
        _fork.refuse_in_child(self._depth)
        return self._publishing.publish(key, value)

    def fetch(self, key: str, *, into: Any = None, min_version: int = 1) -> Future[Published]:
        """Wait for `min_version` of the key, then get its newest version."""
        _fork.refuse_in_child(self._depth)
        return interruptible(False, self._publishing.fetch, key, into, min_version)

    def route(self, to: int | Member, device: "str | torch.device" = "cpu") -> Future[Route]:
        """How large tensors on `device` would travel to `to`, and why."""
        if device != "cpu":
            import torch

            try:
                device = torch.device(device).type
            except (RuntimeError, TypeError):
                raise ConfigError(f"{device!r} isn't a torch device, such as 'cuda'") from None
        return self._endpoint.route(self._resolve(to)[0], str(device))

    def rendezvous(self) -> "_Rendezvous":
        """A context manager that gives a free `(address, port)` for each rank, in rank order."""
        return _Rendezvous(lambda: self._meet("a rendezvous", None, wants_port=True))

    def init_process_group(
        self, backend: str | None = None, timeout: float | timedelta | None = None
    ) -> None:
        """Set up `torch.distributed` for this generation. Every rank must call it."""
        _fork.refuse_in_child(self._depth)
        self._process_group.start(
            self._facts.binding.device_type,
            backend,
            timeout,
            lambda value: block_on(self._meet("init_process_group", value, wants_port=False)),
        )

    def commit(self, state: Any, metrics: Any = None) -> None:
        """Store rank 0's state in the driver. Every rank must call it at the same step."""
        self._running("commit").commit(self.rank, state, metrics)

    def restore(self) -> Any:
        """The last committed state, or `None`."""
        return self._running("restore").restore()

    def __repr__(self) -> str:
        return (
            f"<Context: rank {self.rank} of {self.size} in group {self.group!r}, "
            f"generation {self.generation}>"
        )

    def _broken(self) -> Future[None]:
        """Fails when another rank's failure ends this call. Cancel it once it isn't needed."""
        future: Future[None] = interruptible(True, Future)
        ignore_failure(future)
        return future

    def _may_wait_on_others(self) -> bool:
        """Whether it has connections to other ranks on which raymesh can't end a wait."""
        return self._had_rendezvous or self._process_group.exists

    def _enter(self, roster: Roster) -> None:
        local = self._endpoint.local
        self._roster = roster
        local.address = next(each for each in roster.addresses if each.id == local.address.id)
        local.log.context.update(rank=self.rank, generation=roster.generation)
        self._endpoint.enter_generation(roster.generation)

    def _resolve(self, peer: int | Member) -> tuple[Address, int | None]:
        roster = self._roster
        if type(peer) is int and 0 <= peer < len(roster.addresses):
            return roster.addresses[peer], roster.generation
        if isinstance(peer, Member):
            return peer._facts.address, None
        if isinstance(peer, bool) or not isinstance(peer, Integral):
            raise ConfigError(f"a peer is a rank or a Member, not {peer!r:.80}")
        if not 0 <= (rank := int(peer)) < len(roster.addresses):
            raise ConfigError(
                f"group {self.group!r} has ranks 0 to {len(roster.addresses) - 1}, not {rank}"
            )
        return roster.addresses[rank], roster.generation

    def _running(self, operation: str) -> Attempt:
        _fork.refuse_in_child(self._depth)
        if self._attempt is None or not self._attempt.running:
            raise ConfigError(f"{operation}() works only in the function given to mesh.run")
        return self._attempt

    def _meet(self, purpose: str, value: Any, *, wants_port: bool) -> Future[list[Any]]:
        _fork.refuse_in_child(self._depth)
        if self._joining:
            raise ConfigError(
                f"{purpose} needs every rank, so a member that joins a running group can't do it "
                "in __init__. Do it in a method, and call that after spawn and after each refresh."
            )
        self._had_rendezvous |= wants_port
        return interruptible(True, self._arrive, purpose, value, wants_port)

    def _arrive(self, purpose: str, value: Any, wants_port: bool) -> Future[list[Any]]:
        ticket = secrets.token_hex(8)
        place = (self.generation, self.rank, self.size)
        arrival = RendezvousArrival(
            self._facts.address.id, ticket, purpose, *place, value, wants_port
        )
        future: Future[list[Any]] = Future(
            f"all {self.size} ranks to reach {purpose}", self._endpoint.local.log
        )

        def answered(answer: "concurrent.futures.Future[list[Any]]") -> None:
            if (error := answer.exception()) is None:
                finish(future, answer.result())
            else:
                fail(future, self._coordinator.explain(error, repeated=False))

        def leave(_: object) -> None:
            if not pending.done() or pending.exception():
                self._coordinator.tell(CoordinatorApi.leave_rendezvous, ticket)

        pending = self._coordinator.submit(CoordinatorApi.rendezvous, arrival).future()
        pending.add_done_callback(answered)
        future.add_done_callback(leave)
        return future


class _Rendezvous:
    def __init__(self, meet: Callable[[], Future[list[Any]]]) -> None:
        self._meet = meet

    def __enter__(self) -> list[tuple[str, int]]:
        return block_on(self._meet())

    def __exit__(self, *_error: object) -> None:
        pass

    async def __aenter__(self) -> list[tuple[str, int]]:
        return await self._meet()

    async def __aexit__(self, *_error: object) -> None:
        pass
