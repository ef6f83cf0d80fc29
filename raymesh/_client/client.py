"""The client: a process's endpoints, its link to the coordinator, and the services on them.

It has two loops. The *main loop* carries messages, queues and collectives, and a member's async
code runs on it. The *service loop* carries the link and published values, since others depend on
those whatever this process's code is doing.
"""

import dataclasses
import functools
import pickle
import threading
from collections.abc import Callable
from typing import Any

from raymesh import _messages as messages
from raymesh._client.receives import Receives
from raymesh._client.traffic import report_routes
from raymesh._client.waits import report_waits
from raymesh._collectives.service import CollectiveService
from raymesh._event_loop import on_loop, start_loop, stop_when_idle
from raymesh._future import Future, fail, finish
from raymesh._group.meeting import MeetingPlace
from raymesh._group.membership import Membership
from raymesh._group.roster import Roster
from raymesh._link import QUEUE_LANE, Access, Link
from raymesh._log import Log
from raymesh._publishing.service import PublishingService
from raymesh._queues.service import QueueService
from raymesh._values.split import splitter
from raymesh.errors import RaymeshError
from raymesh.transport._interface import Host
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._messaging.negotiation import Negotiation, Route, negotiate
from raymesh.transport._messaging.state import LocalState
from raymesh.transport._net.address import Address
from raymesh.transport._net.busy_poll import BusyPoll


class Client:
    """Create it with `open`, on the loop that is to be its main loop."""

    link: Link
    membership: Membership
    publishing: PublishingService
    collectives: CollectiveService
    queues: QueueService

    def __init__(self, local: LocalState) -> None:
        self.endpoint = Endpoint(local)
        self.receives = Receives(self.endpoint)
        self.log = local.log
        self.on_loss: Callable[[messages.Loss], None] = lambda _loss: None
        """The main loop calls this with the news of each loss in the mesh."""
        self.closed = threading.Event()
        """It is set when the service loop has ended."""
        self._service_loop = start_loop("raymesh-service", self.closed.set)

    @classmethod
    async def open(
        cls,
        access: Access,
        address: Address,
        host: Host,
        pickler: Any = pickle.Pickler,
        *,
        is_guest: bool = False,
    ) -> "Client":
        """The link is dialled when it is first used."""
        log = Log(mesh=access.mesh, **({"group": address.group} if address.group else {}))
        local = LocalState(address, host, access.secret, log, splitter(pickler))
        local.uses_tls = access.uses_tls
        local.explanation_seconds = messages.EXPLANATION_SECONDS
        client = cls(local)
        main = MeetingPlace(client.endpoint)
        opened: Future[None] = Future()

        def open_services() -> None:
            try:
                client._open_services(access, main, pickler, is_guest)
            except Exception as error:
                fail(opened, error)
                stop_when_idle(client._service_loop)
            finish(opened, None)

        on_loop(client._service_loop, open_services)
        try:
            await opened
        except Exception:
            client.endpoint.close()
            raise
        client.collectives = CollectiveService(client.membership, client.publishing)
        lane = Link(client.endpoint, access, is_guest=is_guest, lane=QUEUE_LANE)
        client.link.ended.add_done_callback(
            lambda _: on_loop(lane.loop, lane.end, client.link.error())
        )
        client.queues = QueueService(client.endpoint, lane)
        client.link.on_new_life = functools.partial(client._end_report, lane)
        return client

    @property
    def address(self) -> Address:
        return self.endpoint.local.address

    @property
    def service_endpoint(self) -> Endpoint:
        return self.publishing.endpoint

    def enter_generation(self, roster: Roster) -> None:
        """Call this on the main loop."""
        if not self.membership.roster.addresses:
            endpoints = self.endpoint, self.service_endpoint
            self.service_endpoint.tasks.start(report_routes(endpoints, self.link))
            self.service_endpoint.tasks.start(report_waits(self.membership, self.link))
        self.membership.enter_generation(roster)
        rank = self.membership.position.rank
        self.endpoint.local.address = roster.addresses[rank]
        self.service_endpoint.local.address = roster.service_address(rank)
        self.log.context.update(rank=rank, generation=roster.generation)
        self.endpoint.enter_generation(roster.generation)

    def has_undelivered(self, *, in_group: bool) -> bool:
        """Whether a message to another client would be lost with this process. On any thread."""
        peers = self.endpoint.peers() + self.service_endpoint.peers()
        pending = [peer for peer in peers if not isinstance(peer, Link) and peer.has_undelivered()]
        return any(in_group or peer.address.group != self.address.group for peer in pending)

    def note_loss(self, loss: messages.Loss) -> None:
        """Runs on any thread."""
        on_loop(self._service_loop, _declare_dead, self.service_endpoint, loss)
        on_loop(self.endpoint.loop, self._note_loss_on_main_loop, loss)

    def close(self, error: RaymeshError) -> None:
        """Call this on the main loop, which goes on. What is pending fails with `error`."""
        self.queues.fail_all(error)
        self.endpoint.close(error)
        on_loop(self._service_loop, self._close_services, error)

    def _open_services(
        self, access: Access, main: MeetingPlace, pickler: Any, is_guest: bool
    ) -> None:
        local = self.endpoint.local
        if not is_guest:  # The coordinator wouldn't unpickle what a guest's own back end reports.
            local.negotiator = self._negotiate
        # Polling would take the GIL from the user's code. A back end serves only one loop.
        own = dataclasses.replace(local, busy_poll=BusyPoll(0.0))
        endpoint = Endpoint(own)
        self.link = Link(endpoint, access, is_guest=is_guest)
        self.link.listen(messages.Loss, self.note_loss)
        self.membership = Membership(main, endpoint)
        self.publishing = PublishingService(endpoint, splitter(pickler, numbered=True), self.link)

    async def _negotiate(self, case: Negotiation) -> Route:
        """The choice is the same wherever it is made, so a message needn't wait for a restart."""
        if self.link.is_down:
            return negotiate(case)
        return await self.link.request(messages.Negotiate(case))

    def _end_report(self, lane: Link) -> list[messages.Returned]:
        lane.dial_now()
        uses_queues = lane.first_life is not None and lane.first_life < self.link.life
        return [messages.Returned(self.address.rank, uses_queues)]

    def _close_services(self, error: RaymeshError) -> None:
        self.link.end(error)
        self.service_endpoint.close(error)
        self.publishing.close()
        stop_when_idle(self._service_loop)

    def _note_loss_on_main_loop(self, loss: messages.Loss) -> None:
        _declare_dead(self.endpoint, loss)
        self.on_loss(loss)


def _declare_dead(endpoint: Endpoint, loss: messages.Loss) -> None:
    for member_id, reason in loss.reasons.items():
        if member_id not in endpoint.dead:  # A coordinator that has come back repeats them all.
            endpoint.declare_dead(member_id, reason)
