"""What a member's actor and its `Context` share."""

from collections.abc import Callable

from raymesh._client.call import current_scope
from raymesh._client.client import Client
from raymesh._group.membership import Scope
from raymesh._group.roster import Roster
from raymesh._member.attempt import Attempt
from raymesh._member.process_group import ProcessGroup
from raymesh._messages import MemberFacts
from raymesh.errors import ConfigError, TransportError


class MemberState:
    def __init__(
        self,
        facts: MemberFacts,
        client: Client,
        roster: Roster,
        before_abort: Callable[[TransportError], None],
        *,
        has_one_gpu: bool,
    ) -> None:
        self.facts = facts
        self.client = client
        self.attempt: Attempt | None = None
        self.has_taken_port = False
        self._is_joining = roster.generation > 0
        client.enter_generation(roster)
        position = lambda: client.membership.position  # noqa: E731
        self.process_group = ProcessGroup(
            facts.address.host, position, client.log, before_abort, has_one_gpu=has_one_gpu
        )

    def enter_generation(self, roster: Roster) -> None:
        self.client.enter_generation(roster)
        self.attempt = None
        self._is_joining = False

    def scope_for(self, what: str) -> Scope | None:
        """What a meeting that begins now is counted in."""
        if self._is_joining:
            raise ConfigError(
                f"{what} needs every rank, so a member that joins a running group can't do it "
                "in __init__. Do it in a method, and call that after spawn and after each refresh."
            )
        return current_scope()

    def may_wait_on_others(self) -> bool:
        """Whether it has connections to other ranks on which raymesh can't end a wait."""
        return self.has_taken_port or self.process_group.exists
