"""What a member's actor and its `Context` share."""

from raymesh._collectives.service import CollectiveService
from raymesh._member.attempt import Attempt
from raymesh._member.position import Position
from raymesh._member.process_group import ProcessGroup
from raymesh._member.publishing import CallCounter
from raymesh._member.receives import Receives
from raymesh._member.rendezvous import RendezvousClient
from raymesh._messages import MemberFacts, Roster
from raymesh._messages.api import CoordinatorApi
from raymesh._messages.coordinator_link import CoordinatorLink
from raymesh._publishing.service import PublishingService
from raymesh._queues.service import QueueService
from raymesh.transport._messaging.endpoint import Endpoint


class MemberState:
    def __init__(
        self,
        facts: MemberFacts,
        roster: Roster,
        endpoint: Endpoint,
        publishing: PublishingService,
        collectives: CollectiveService,
        coordinator: CoordinatorLink,
    ) -> None:
        self.facts = facts
        self.endpoint = endpoint
        self.publishing = publishing
        self.calls = CallCounter()
        self.receives = Receives(endpoint)
        self.queues = QueueService(endpoint, lambda: coordinator.ask(CoordinatorApi.queue_address))
        self.collectives = collectives
        self.attempt: Attempt | None = None
        self._apply(roster)
        self.process_group = ProcessGroup(
            facts.address.host, lambda: self.position, endpoint.local.log
        )
        self.rendezvous = RendezvousClient(
            facts.address.id, coordinator, endpoint.local.log, lambda: self.position
        )

    def enter_generation(self, roster: Roster) -> None:
        self._apply(roster)
        self.attempt, self.rendezvous.joining = None, False

    def may_wait_on_others(self) -> bool:
        """Whether it has connections to other ranks on which raymesh can't end a wait."""
        return self.rendezvous.has_taken_port or self.process_group.exists

    def _apply(self, roster: Roster) -> None:
        local = self.endpoint.local
        self.roster, self.position = roster, Position.of(self.facts, roster)
        local.address = roster.addresses[self.position.rank]
        other = self.publishing.endpoint.local
        other.address = local.address._replace(port=other.address.port)
        local.log.context.update(rank=self.position.rank, generation=roster.generation)
        self.endpoint.enter_generation(roster.generation)
