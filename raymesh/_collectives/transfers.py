"""One rank's part in a collective, and how the values of a broadcast or a gather reach it."""

import asyncio
import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raymesh._future import Future, all_of, fail, failure_in, ignore_failure
from raymesh._group.meeting import Meeting
from raymesh._memory.devices import wait_for_events
from raymesh._publishing.service import PublishingService
from raymesh._values.copies import items_in, value_of
from raymesh._values.packed import Head, PackedValue
from raymesh._values.staging import readable
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._messaging.incoming import IntoLock, PendingRecv
from raymesh.transport._messaging.negotiation import SMALL_MESSAGE

_CARRIED_IN_ALL = 2 * 1024 * 1024
"""The most that rank 0 passes on to each rank."""
_RELAYED_FROM = 4 * 1024 * 1024
"""The bytes that relays must save the source's link, to pay for a snapshot and a plan."""


class Carried(NamedTuple):
    """A small value, which travels through rank 0."""

    head: Head
    data: bytes


class Direct(NamedTuple):
    """Stands for a value that is sent to each rank, with the meeting's id as its tag."""


class Relayed(NamedTuple):
    """Stands for a value that is published."""

    key: str


ValuePart = Carried | Direct | Relayed


@dataclass(eq=False)
class PendingCollective:
    meeting: Meeting
    outcome: Future[Any]
    source: int | None = None
    """That of a broadcast."""
    value: Any = None
    packed: PackedValue | None = None
    part: ValuePart | None = None
    into: Any = None
    target: PackedValue | None = None
    """`into`, split."""
    writing: IntoLock | None = None
    steps: list[Future[Any]] = field(default_factory=list)
    """They end with it."""
    receiving: dict[int, Future[Any]] = field(default_factory=dict)

    def step(self, future: Future[Any]) -> Future[Any]:
        self.steps.append(ignore_failure(future))
        if self.outcome.done():
            future.cancel()
        return future


class Transfers:
    def __init__(self, endpoint: Endpoint, publishing: PublishingService) -> None:
        self._endpoint, self._local, self._publishing = endpoint, endpoint.local, publishing
        self._free_keys: list[str] = []
        self._numbers = itertools.count()

    def offer(self, pending: PendingCollective, value: Any) -> None:
        """On the caller's thread: decides how this rank's value will travel."""
        packed = self._local.split(value, message=True)
        me = pending.meeting.position
        is_broadcast = pending.source is not None
        nbytes = packed.manifest.nbytes + sum(map(len, [*packed.head, *packed.buffers]))
        room = _CARRIED_IN_ALL // (1 if is_broadcast else me.size) - 64
        if packed.manifest.on_host and nbytes <= min(SMALL_MESSAGE, room):
            pending.part = Carried(packed.head, b"".join(readable(packed.carried())))
            return
        elsewhere = me.size - me.local_size
        is_relayed = is_broadcast and nbytes * (elsewhere - 1) >= _RELAYED_FROM
        pending.part = Relayed(self._publish(pending, value)) if is_relayed else Direct()
        goes_to_others = not is_relayed and me.size > 1
        if goes_to_others or not is_broadcast or pending.target is not None:
            # A snapshot, since the call may wait for long for the other ranks.
            pending.packed = self._local.freezer.freeze_on_device(packed)

    def expect(self, pending: PendingCollective, rank: int) -> Future[Any]:
        """The sooner the better: a message that comes before its `recv` is copied twice."""
        if rank not in pending.receiving:
            meeting = pending.meeting
            recv = PendingRecv(Future(), pending.target, is_promised=True)
            pending.receiving[rank] = pending.step(recv.outcome)
            self._endpoint.recv_pending(meeting.roster.addresses[rank], meeting.id, recv)
        return pending.receiving[rank]

    async def exchange(
        self, pending: PendingCollective, parts: dict[int, ValuePart], wanted: Sequence[int]
    ) -> list[Any]:
        """Sends this rank's value, and gives those of the `wanted` ranks."""
        moving = [*self._send(pending, pending.meeting.position.rank in wanted)]
        values: dict[int, Future[Any]] = {}
        if pending.target is not None:
            await wait_for_events(pending.target.events)
            pending.target.stop_unless_intact()
        for rank in wanted:
            if isinstance(part := parts[rank], Relayed) and rank != pending.meeting.position.rank:
                fetch = self._publishing.fetch(part.key, into=pending.into)
                values[rank] = pending.step(fetch)
            elif not isinstance(part, Carried):
                values[rank] = self.expect(pending, rank)
        await all_of([*moving, *values.values()])
        return [self._value_of(pending, parts[rank], values.get(rank)) for rank in wanted]

    def _value_of(
        self, pending: PendingCollective, part: ValuePart, moved: Future[Any] | None
    ) -> Any:
        if moved is None:
            return self._open(pending, part)
        is_fetched = isinstance(part, Relayed) and pending.source != pending.meeting.position.rank
        return moved.result().value if is_fetched else moved.result()

    def _open(self, pending: PendingCollective, part: ValuePart) -> Any:
        assert isinstance(part, Carried)
        arguments = part.head, items_in(*part), self._local.host.device_type
        if pending.writing is None:
            return value_of(*arguments, None)
        with pending.writing.lock:
            if pending.writing.is_closed:
                raise asyncio.CancelledError  # The call has its outcome, so this task only ends.
            return value_of(*arguments, pending.target)

    def _send(self, pending: PendingCollective, to_itself: bool) -> list[Future[Any]]:
        if pending.packed is None:
            return []
        meeting = pending.meeting
        size = meeting.position.size
        ranks = [] if isinstance(pending.part, Relayed) else [*range(1, size)]
        sends = []
        for offset in ranks + [0] * to_itself:  # From the next rank on, so that none is swamped.
            sends.append(pending.step(Future()))
            to = meeting.roster.addresses[(meeting.position.rank + offset) % size]
            self._endpoint.send_packed(to, copy.copy(pending.packed), meeting.id, sends[-1])
        return sends

    def _publish(self, pending: PendingCollective, value: Any) -> str:
        """Under a key that holds nothing else, since a fetch gets the newest version."""
        try:
            key = self._free_keys.pop()
        except IndexError:
            key = f"broadcast {next(self._numbers)} of member {self._local.address.id}"
        listed = ignore_failure(self._publishing.publish(key, value, transient=True))

        def on_listed(_: object) -> None:
            if error := failure_in(listed):
                fail(pending.outcome, error)
            pending.outcome.add_done_callback(unpublish)

        def unpublish(_: object) -> None:
            ignore_failure(self._publishing.unpublish(key)).add_done_callback(reuse)

        def reuse(freed: Future[None]) -> None:
            if failure_in(freed) is None:
                self._free_keys.append(key)

        listed.add_done_callback(on_listed)
        return key
