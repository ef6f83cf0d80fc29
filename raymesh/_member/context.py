"""`raymesh.context()`: what a member knows about itself, and its ways to reach the others."""

import functools
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from raymesh import _fork
from raymesh._accelerators import torch_device
from raymesh._client.call import current_call
from raymesh._client.operations import Operations
from raymesh._future import Future
from raymesh._group.membership import Scope
from raymesh._member.attempt import Attempt
from raymesh._member.handle import Member, address_of
from raymesh._member.rendezvous import Rendezvous, find_ports, share_store
from raymesh._member.state import MemberState
from raymesh._public_names import public
from raymesh._queues.borrower import Borrower
from raymesh.errors import ConfigError
from raymesh.transport._messaging.negotiation import Route
from raymesh.transport._net.address import Address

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


@public
class Context(Operations):
    """A member's view of its group. docs/api.md describes each operation."""

    _peers_are = "a rank or a Member"

    def __init__(self, state: MemberState) -> None:
        super().__init__(state.client, current_call)
        self._state = state
        self._facts = state.facts

    @property
    def local_rank(self) -> int:
        """The rank among this group's members on this node."""
        return self._membership.position.local_rank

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

    def put(self, queue: str, value: Any, *, copy: bool = True) -> Future[None]:
        """Offer a snapshot of `value` to one taker. This completes once it has been taken.

        Without `copy`, the value itself is offered, and is read until then.
        """
        attempt = self._state.attempt
        call = self._call()
        if attempt is not None and attempt.running and call is not None and copy is True:
            put = self._client.queues.put(queue, value, borrower=attempt.borrower)
            return attempt.puts.follow(put, call)
        return super().put(queue, value, copy=copy)

    def route(self, to: int | Member, device: "str | torch.device" = "cpu") -> Future[Route]:
        """How large tensors on `device` would travel to `to`, and why."""
        if device != "cpu":
            import torch

            try:
                device = torch.device(device).type
            except (RuntimeError, TypeError):
                raise ConfigError(f"{device!r} isn't a torch device, such as 'cuda'") from None
        return self._endpoint.route(self._resolve(to)[0], str(device))

    def rendezvous(self) -> Rendezvous:
        """A context manager that gives a free `(address, port)` for each rank, in rank order."""

        def begin() -> Future[list[tuple[str, int]]]:
            _fork.refuse_in_child(self._depth)
            scope = self._scope("a rendezvous")
            self._state.has_taken_port = True
            return find_ports(self._client, scope)

        return Rendezvous(begin)

    def init_process_group(
        self, backend: str | None = None, timeout: float | timedelta | None = None
    ) -> None:
        """Set up `torch.distributed` for this generation. Every rank must call it."""
        _fork.refuse_in_child(self._depth)
        share = functools.partial(share_store, self._client, self._scope("init_process_group"))
        self._state.process_group.start(self._facts.binding.device_type, backend, timeout, share)

    def commit(self, state: Any, metrics: Any = None, *, wait: bool = True) -> None:
        """Make `state` the one to go back to. Every rank must call it at the same step.

        The commit keeps what every rank gives it. Without `wait`, it returns after a local
        snapshot, unless the group resizes.
        """
        attempt = self._running("commit")
        attempt.puts.on_commit()  # First, since the commit may become safe even if this raises.
        attempt.commits.commit(state, metrics, wait)

    def restore(self, *, into: Any = None, partial: bool = False) -> Any:
        """The last safe commit, filling the tensors and pieces of `into`, or else `None`.

        A `State` is updated in place. With `partial`, `into` may lack some of the commit's tensors.
        """
        return self._running("restore").commits.restore(into, partial)

    def resize_pending(self) -> bool:
        """Whether a commit now would resize the group. Every rank must call it at the same step."""
        return self._running("resize_pending").commits.resize_pending()

    def __repr__(self) -> str:
        return (
            f"<Context: rank {self.rank} of {self.size} in group {self.group!r}, "
            f"generation {self.generation}>"
        )

    def _borrower(self) -> Borrower | None:
        attempt = self._state.attempt
        return attempt.borrower if attempt is not None and attempt.running else None

    def _scope(self, what: str) -> Scope | None:
        return self._state.scope_for(what)

    def _resolve_other(self, peer: object) -> tuple[Address, int | None]:
        if isinstance(peer, Member):
            return address_of(peer), None
        return super()._resolve_other(peer)

    def _running(self, operation: str) -> Attempt:
        _fork.refuse_in_child(self._depth)
        attempt = self._state.attempt
        if attempt is None or not attempt.running:
            raise ConfigError(f"{operation}() works only in the function given to mesh.run")
        return attempt
