"""`raymesh.context()`: what a member knows about itself, and its ways to reach the others."""

import functools
from collections.abc import Callable
from datetime import timedelta
from numbers import Integral
from typing import TYPE_CHECKING, Any

from raymesh import _fork
from raymesh._accelerators import torch_device
from raymesh._future import Future
from raymesh._member.attempt import Attempt
from raymesh._member.call import block_on, current_call, fail_with_call, interruptible, start_in
from raymesh._member.handle import Member, address_of
from raymesh._member.publishing import Published
from raymesh._member.receives import ReceiveHandle
from raymesh._member.state import MemberState
from raymesh._public_names import public
from raymesh._publishing.service import Together
from raymesh._queues.service import queue_name
from raymesh.errors import ConfigError
from raymesh.transport._messaging.endpoint import plain_tag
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
class Context:
    """A member's view of its group. docs/api.md describes each operation."""

    def __init__(self, state: MemberState) -> None:
        self._state = state
        self._facts = state.facts
        self._group = state.facts.address.group
        self._endpoint = state.endpoint
        self._depth = _fork.depth

    @property
    def rank(self) -> int:
        return self._state.position.rank

    @property
    def size(self) -> int:
        return self._state.position.size

    @property
    def local_rank(self) -> int:
        """The rank among this group's members on this node."""
        return self._state.position.local_rank

    @property
    def generation(self) -> int:
        return self._state.position.generation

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
        """Send any picklable value. A large one is read in place until this has completed."""
        address, generation = self._resolve(to)
        call = current_call()
        message = value, address, tag, transport, generation, call.shared if call else ""
        return start_in(call, address.group == self._group, self._endpoint.send, message)

    def recv(self, source: int | Member, *, tag: int | str = 0, into: Any = None) -> Future[Any]:
        """Receive the next value with this source and tag, filling the tensors of `into`."""
        address, generation = self._resolve(source)
        call, receives = current_call(), self._state.receives
        tag = tag if type(tag) is int else plain_tag(tag)
        line = address.id, tag
        gate = receives.gate(line) if receives.timed_out else None
        terms = address, tag, into, generation, call.shared if call else "", gate
        receiving = start_in(call, address.group == self._group, self._endpoint.recv, terms)
        return ReceiveHandle(receives, receiving, line, call, fills=into is not None)

    def publish(
        self, key: str, value: Any, *, together: bool = False, dtype: "torch.dtype | None" = None
    ) -> Future[int]:
        """Copy `value` before returning, and make the copy the key's newest version.

        With `together`, every rank calls it, and their values make one version.
        """
        return self._state.publishing.publish(key, value, self._ranks("publish", together), dtype)

    def fetch(
        self,
        key: str,
        *,
        into: Any = None,
        min_version: int = 1,
        together: bool = False,
        partial: bool = False,
        cast: bool = False,
        copy: bool = True,
    ) -> Future[Published]:
        """Wait for `min_version` of the key, then get its newest version, in `into`'s layout.

        With `together`, every rank calls it, and all get the same version or all fail.
        """
        fetching = self._state.publishing.fetch(
            key,
            Published,
            functools.partial(fail_with_call, together),
            into=into,
            min_version=min_version,
            together=self._ranks("fetch", together),
            partial=partial,
            cast=cast,
            copy=copy,
        )
        if together:  # The other ranks depend on it, whether or not this one still does.
            return fetching
        receives, call = self._state.receives, current_call()
        return ReceiveHandle(receives, fetching, (key,), call, fills=True, consumes=False)

    def unpublish(self, key: str) -> Future[None]:
        """Free the key everywhere, once its readers are done."""
        _fork.refuse_in_child(self._depth)
        return self._state.publishing.unpublish(key)

    def put(self, queue: str, value: Any, *, copy: bool = True) -> Future[None]:
        """Offer a snapshot of `value` to one taker. This completes once it has been taken.

        Without `copy`, the value itself is offered, and is read until then.
        """
        _fork.refuse_in_child(self._depth)
        put, attempt, call = self._state.queues.put, self._state.attempt, current_call()
        if attempt is not None and attempt.running and call is not None and copy is True:
            return attempt.puts.follow(put(queue, value), call)
        return interruptible(False, put, queue, value, copy, _group_call())

    def take(self, queue: str, *, into: Any = None) -> Future[Any]:
        """Get the queue's oldest value, from whichever member, filling the tensors of `into`."""
        _fork.refuse_in_child(self._depth)
        queue, receives = queue_name(queue), self._state.receives
        terms = _group_call(), receives.gate(queue)
        taking = interruptible(False, self._state.queues.take, queue, into, *terms)
        return ReceiveHandle(receives, taking, queue, current_call(), fills=into is not None)

    def barrier(self) -> Future[None]:
        """Completes once every rank has called it."""
        return self._collective("barrier()", self._state.collectives.barrier)

    def broadcast(self, value: Any, source: int = 0, *, into: Any = None) -> Future[Any]:
        """Every rank gets the `value` of rank `source`, filling the tensors of `into`."""
        broadcast = self._state.collectives.broadcast
        return self._collective("broadcast()", broadcast, value, source, into)

    def all_gather(self, value: Any) -> Future[list[Any]]:
        """Every rank gets every rank's `value`, in rank order."""
        return self._collective("all_gather()", self._state.collectives.all_gather, value)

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
        exchange = self._state.rendezvous.exchange
        return _Rendezvous(lambda: exchange("a rendezvous", None, wants_port=True))

    def init_process_group(
        self, backend: str | None = None, timeout: float | timedelta | None = None
    ) -> None:
        """Set up `torch.distributed` for this generation. Every rank must call it."""
        _fork.refuse_in_child(self._depth)
        exchange = self._state.rendezvous.exchange
        self._state.process_group.start(
            self._facts.binding.device_type,
            backend,
            timeout,
            lambda value: block_on(exchange("init_process_group", value, wants_port=False)),
        )

    def commit(self, state: Any, metrics: Any = None, *, wait: bool = True) -> None:
        """Make `state` the one to go back to. Every rank must call it at the same step.

        A sharded state is merged over the ranks, and any other is rank 0's. Without `wait`, it
        returns after a local snapshot, unless the group resizes.
        """
        attempt = self._running("commit")
        attempt.puts.on_commit()  # First, since the commit may become safe even if this raises.
        attempt.commits.commit(state, metrics, wait)

    def restore(self, *, into: Any = None, partial: bool = False) -> Any:
        """The last safe commit, filling the tensors and pieces of `into`, or else `None`.

        With `partial`, the commit may have tensors that `into` lacks.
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

    def _resolve(self, peer: int | Member) -> tuple[Address, int | None]:
        roster = self._state.roster
        if type(peer) is int and 0 <= peer < len(roster.addresses):
            return roster.addresses[peer], roster.generation
        if isinstance(peer, Member):
            return address_of(peer), None
        if isinstance(peer, bool) or not isinstance(peer, Integral):
            raise ConfigError(f"a peer is a rank or a Member, not {peer!r:.80}")
        if not 0 <= (rank := int(peer)) < len(roster.addresses):
            raise ConfigError(
                f"group {self.group!r} has ranks 0 to {len(roster.addresses) - 1}, not {rank}"
            )
        return roster.addresses[rank], roster.generation

    def _ranks(self, operation: str, together: bool) -> Together | None:
        _fork.refuse_in_child(self._depth)
        if together not in (True, False):
            raise ConfigError(f"together is True or False, not {together!r:.80}")
        if not together:
            return None
        self._state.rendezvous.check_possible(f"{operation}(together=True)")
        return self._state.calls.together(self._state.position)

    def _collective(self, name: str, start: Callable[..., Future[Any]], *args: Any) -> Future[Any]:
        self._state.rendezvous.check_possible(name)
        place = self._state.calls.next_collective(self._state.roster, self._facts.address.id)
        return interruptible(True, start, place, *args)

    def _running(self, operation: str) -> Attempt:
        _fork.refuse_in_child(self._depth)
        attempt = self._state.attempt
        if attempt is None or not attempt.running:
            raise ConfigError(f"{operation}() works only in the function given to mesh.run")
        return attempt


def _group_call() -> str:
    call = current_call()
    return call.shared if call else ""


class _Rendezvous:
    def __init__(self, exchange: Callable[[], Future[list[Any]]]) -> None:
        self._exchange = exchange

    def __enter__(self) -> list[tuple[str, int]]:
        return block_on(self._exchange())

    def __exit__(self, *_error: object) -> None:
        pass

    async def __aenter__(self) -> list[tuple[str, int]]:
        return await self._exchange()

    async def __aexit__(self, *_error: object) -> None:
        pass
