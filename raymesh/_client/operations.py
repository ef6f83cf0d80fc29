"""The operations that a member's `Context` and a `Guest` share. docs/api.md describes each."""

from collections.abc import Callable
from numbers import Integral
from typing import TYPE_CHECKING, Any

from raymesh import _fork
from raymesh._client.call import Call, start_in
from raymesh._client.client import Client
from raymesh._client.receives import ReceiveHandle
from raymesh._client.version import Version, watch_in
from raymesh._future import Future, ignore_failure, shield
from raymesh._group.meeting import Meeting
from raymesh._group.membership import Scope
from raymesh._publishing.service import Published, is_key
from raymesh._queues.borrower import Borrower
from raymesh._queues.service import queue_name
from raymesh.errors import ConfigError
from raymesh.transport._messaging.endpoint import plain_tag
from raymesh.transport._net.address import Address

if TYPE_CHECKING:
    import torch

    from raymesh._member.handle import Member


class Operations:
    _peers_are = "a rank"

    def __init__(self, client: Client, running_call: Callable[[], Call | None]) -> None:
        """An operation ends with the call that `running_call` gives as it begins."""
        self._client = client
        self._endpoint = client.endpoint
        self._membership = client.membership
        self._group = client.address.group
        self._running_call = running_call
        self._depth = _fork.depth

    @property
    def rank(self) -> int:
        return self._membership.position.rank

    @property
    def size(self) -> int:
        return self._membership.position.size

    @property
    def generation(self) -> int:
        return self._membership.position.generation

    @property
    def group(self) -> str:
        """The group's name."""
        return self._group

    def send(
        self, value: Any, to: "int | Member", *, tag: int | str = 0, transport: str | None = None
    ) -> Future[None]:
        """Send any picklable value. A large one is read in place until this has completed."""
        address, generation = self._resolve(to)
        call = self._running_call()
        message = value, address, tag, transport, generation, call.shared if call else ""
        return start_in(call, address.group == self._group, self._endpoint.send, message)

    def recv(self, source: "int | Member", *, tag: int | str = 0, into: Any = None) -> Future[Any]:
        """Receive the next value with this source and tag, filling the tensors of `into`."""
        address, generation = self._resolve(source)
        call = self._running_call()
        receives = self._client.receives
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

        An iterator of `(name, tensor)` is published as that dictionary. With `together`, every
        rank calls it, and their values make one version.
        """
        call = self._call()
        meeting = self._meeting("publish", key, together)
        listing = self._client.publishing.publish(key, value, meeting, dtype)
        if together and call is not None:
            call.watch(True, listing)
        return listing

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
        call = self._call()
        fetching = self._client.publishing.fetch(
            key,
            watch_in(call, in_group=together),
            self._meeting("fetch", key, together),
            into=into,
            min_version=min_version,
            partial=partial,
            cast=cast,
            copy=copy,
        )
        if together:  # The other ranks depend on it, whether or not this one still does.
            return fetching
        receives = self._client.receives
        return ReceiveHandle(receives, fetching, (key,), call, fills=True, consumes=False)

    def hold(self, key: str, *, min_version: int = 1, together: bool = False) -> Future[Version]:
        """Wait for `min_version` of the key, then keep its newest version in place for reading.

        With `together`, every rank calls it, and all get the same version or all fail.
        """
        call = self._call()
        holding = self._client.publishing.hold(
            key,
            watch_in(call, in_group=together),
            self._meeting("hold", key, together),
            min_version,
            lambda held: Version(held, self._client, self._call),
        )
        if together:
            return holding
        receives = self._client.receives
        return ReceiveHandle(receives, holding, (key,), call, fills=True, consumes=False)

    def unpublish(self, key: str) -> Future[None]:
        """Free the key everywhere, once its readers are done."""
        self._call()
        return self._client.publishing.unpublish(key)

    def put(self, queue: str, value: Any, *, copy: bool = True) -> Future[None]:
        """Offer a snapshot of `value` to one taker. This completes once it has been taken.

        Without `copy`, the value itself is offered, and is read until then.
        """
        call = self._call()
        terms = queue, value, copy, call.shared if call else "", self._borrower()
        return start_in(call, False, self._client.queues.put, terms)

    def take(self, queue: str, *, into: Any = None, replay: bool = True) -> Future[Any]:
        """Get the queue's oldest value, from whichever member, filling the tensors of `into`.

        With `replay`, the value comes again if `mesh.run` goes back to a commit from before it.
        """
        if replay not in (True, False):
            raise ConfigError(f"replay is True or False, not {replay!r:.80}")
        call = self._call()
        queue = queue_name(queue)
        receives = self._client.receives
        gate = receives.gate(queue) if receives.timed_out else None
        terms = queue, into, call.shared if call else "", gate, self._borrower() if replay else None
        taking = start_in(call, False, self._client.queues.take, terms)
        return ReceiveHandle(receives, taking, queue, call, fills=into is not None)

    def barrier(self) -> Future[None]:
        """Completes once every rank has called it."""
        terms = (self._scope("barrier()"),)
        return start_in(self._call(), True, self._client.collectives.barrier, terms)

    def broadcast(self, value: Any, source: int = 0, *, into: Any = None) -> Future[Any]:
        """Every rank gets the `value` of rank `source`, filling the tensors of `into`."""
        terms = self._scope("broadcast()"), value, source, into
        return start_in(self._call(), True, self._client.collectives.broadcast, terms)

    def all_gather(self, value: Any) -> Future[list[Any]]:
        """Every rank gets every rank's `value`, in rank order."""
        terms = self._scope("all_gather()"), value
        return start_in(self._call(), True, self._client.collectives.all_gather, terms)

    def _borrower(self) -> Borrower | None:
        """There is one only in the function given to `mesh.run`."""
        return None

    def _call(self) -> Call | None:
        _fork.refuse_in_child(self._depth)
        return self._running_call()

    def _scope(self, what: str) -> Scope | None:
        """What a meeting that begins now is counted in. Raises if none can begin."""
        return None

    def _resolve(self, peer: object) -> tuple[Address, int | None]:
        """The peer's address, and the generation in which a rank stands for it."""
        roster = self._membership.roster
        if type(peer) is not int:
            return self._resolve_other(peer)
        if not 0 <= peer < len(roster.addresses):
            last = len(roster.addresses) - 1
            raise ConfigError(f"group {self.group!r} has ranks 0 to {last}, not {peer}")
        return roster.addresses[peer], roster.generation

    def _resolve_other(self, peer: object) -> tuple[Address, int | None]:
        if isinstance(peer, bool) or not isinstance(peer, Integral):
            raise ConfigError(f"a peer is {self._peers_are}, not {peer!r:.80}")
        return self._resolve(int(peer))

    def _meeting(self, operation: str, key: str, together: bool) -> Meeting | None:
        if together not in (True, False):
            raise ConfigError(f"together is True or False, not {together!r:.80}")
        if not together:
            return None
        membership = self._membership
        name = str.__repr__(key) if is_key(key) else "a bad key"
        what = f"{operation}({name}, together=True)"
        scope = self._scope(what)
        if is_key(key):
            return membership.begin(membership.service, scope, what, what)
        # The call is about to fail here. Nobody can tell which key it meant, so it stays behind
        # as a wait, which the ranks that wait for a real key are then told of.
        stray = membership.exchange(scope, what, what, None)
        ignore_failure(membership.service.endpoint.tasks.launch(shield(stray)))
        return None
