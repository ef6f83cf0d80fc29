"""Carries the records of calls over the service loop, which the user's code can't block."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from raymesh._event_loop import Mailbox, on_loop
from raymesh._future import Future, failure_in, has_failed, ignore_failure
from raymesh._member import payloads
from raymesh._member.call_protocol import AS_MESSAGE, IN_FRAME, PUBLISHED, THROUGH_RAY, tag_of
from raymesh._member.published_arguments import PublishedArguments, is_worth_publishing
from raymesh._publishing.service import PublishingService
from raymesh._values.packed import PackedValue
from raymesh._values.serialize import SMALL, Serialized
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._messaging.incoming import PendingRecv
from raymesh.transport._messaging.peer import Message, Peer
from raymesh.transport._net.address import Address


class _Parcel(NamedTuple):
    """A payload that follows its record as a message."""

    packed: PackedValue
    sent: Future[None]


def way_for(parts: Sequence[Any]) -> int:
    """For a record that has these payloads."""
    way = IN_FRAME
    for part in parts:
        if payloads.has_references(part):
            return THROUGH_RAY
        if isinstance(part, PublishedArguments):
            return PUBLISHED
        if isinstance(part, PackedValue) or payloads.size_of(part) > SMALL:
            way = AS_MESSAGE
    return way


class Courier:
    """Records that pile up while the loop wakes go out together, with one write for each peer."""

    def __init__(self, endpoint: Endpoint, publishing: PublishingService) -> None:
        self.endpoint = endpoint
        self._publishing = publishing
        self.on_unreachable: Callable[[Peer], None] = lambda _peer: None
        """The loop calls this after a record for a peer that is known to be dead."""
        self._outgoing: Mailbox[tuple[Address, Message, _Parcel | None]]
        self._outgoing = Mailbox(endpoint.loop, self._post)

    def freeze(self, serialized: Serialized, elsewhere: int = 0) -> Any:
        """One copy, for every receiver on this host to map, and for that many `elsewhere`."""
        # A call mustn't wait for a coordinator that Ray is starting again.
        if (
            is_worth_publishing(serialized, elsewhere)
            and not self._publishing.state.directory.is_down
        ):
            return PublishedArguments(self._publishing, serialized)
        local = self.endpoint.local
        return local.freezer.freeze(local.split(serialized, message=True))

    def send(self, to: Address, record: Message) -> None:
        """Runs on any thread."""
        self._outgoing.put((to, record, None))

    def send_apart(
        self, to: Address, record: Any, on_failure: Callable[[BaseException], object]
    ) -> Future[None]:
        """The same for a record whose payload goes as a message. Cancelling withdraws that."""
        packed = record.payload
        if not isinstance(packed, PackedValue):
            packed = self.endpoint.local.split(packed, message=True)
        # A copy, since the outbox lets go of its buffers, and there may be other receivers.
        parcel = _Parcel(copy.copy(packed), ignore_failure(Future()))

        def on_end(sent: Future[None]) -> None:
            if has_failed(sent) and (error := failure_in(sent)):
                on_failure(error)

        parcel.sent.add_done_callback(on_end)
        self._outgoing.put((to, record._replace(payload=None), parcel))
        return parcel.sent

    def receive(self, peer: Peer, record: Any) -> Future[Any]:
        """Call this as the record arrives, or the message with its payload is dropped."""
        if record.way == PUBLISHED:
            return ignore_failure(self._publishing.fetch(record.payload, copy=False))
        tag = tag_of(record)
        recv = PendingRecv(ignore_failure(Future()), None, is_promised=True)
        endpoint = self.endpoint
        endpoint.open_tag(tag)
        endpoint.recv_pending(peer.address, tag, recv)

        def close(_: object) -> None:  # Not at once, since the inbox may be using the tag's queue.
            on_loop(endpoint.loop, endpoint.loop.call_soon, endpoint.close_tag, tag)

        recv.outcome.add_done_callback(close)
        return recv.outcome

    def _post(self, outgoing: list[tuple[Address, Any, _Parcel | None]]) -> None:
        if self.endpoint.tasks.closed:
            return
        records: dict[Peer, list[Message]] = {}
        for to, record, _ in outgoing:
            records.setdefault(self.endpoint.peer(to), []).append(record)
        for peer, batch in records.items():
            peer.post_all(batch)
            if peer.closed:
                self.on_unreachable(peer)
        for to, record, parcel in outgoing:
            if parcel is not None:
                self.endpoint.send_packed(to, parcel.packed, tag_of(record), parcel.sent)
