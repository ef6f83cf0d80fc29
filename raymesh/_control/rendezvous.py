"""Rendezvous: every rank brings a value or gets a port, and all leave with the list."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from raymesh._control.cluster import ClusterView
from raymesh._control.state import MemberRecord
from raymesh._event_loop import Signal
from raymesh._future import all_of
from raymesh._messages import RendezvousArrival
from raymesh._messages.api import AgentApi
from raymesh._tasks import TaskOwner
from raymesh.errors import RaymeshError


@dataclass(eq=False)
class _Participant:
    arrival: RendezvousArrival
    member: MemberRecord
    value: Any = None
    ready: bool = False
    outcome: list[Any] | RaymeshError | None = None
    released: Signal = field(default_factory=Signal)

    def release(self, outcome: list[Any] | RaymeshError) -> None:
        self.outcome = self.outcome or outcome
        self.released.fire()


class RendezvousTable:
    def __init__(self, cluster: ClusterView, tasks: TaskOwner) -> None:
        self._tasks = tasks
        self._cluster = cluster
        self._open: dict[tuple[str, int, str], dict[int, _Participant]] = {}

    async def arrive(self, arrival: RendezvousArrival, member: MemberRecord) -> list[Any]:
        key = (member.arrival.lease, arrival.generation, arrival.purpose)
        participants = self._open.setdefault(key, {})
        if earlier := participants.get(arrival.rank):
            earlier.release(RaymeshError(f"{member.address} entered a rendezvous twice at once"))
        participant = participants[arrival.rank] = _Participant(arrival, member, arrival.value)
        try:
            if arrival.wants_port:
                port = await self._cluster.ask_agent(member.node_id, AgentApi.reserve_port)
                participant.value = (member.address.host, port)
            participant.ready = True
            ranks = [participants.get(rank) for rank in range(arrival.size)]
            everybody = [each for each in ranks if each and each.ready and not each.outcome]
            if len(everybody) == arrival.size:
                del self._open[key]
                await all_of([self._tasks.launch(self._release_port(each)) for each in everybody])
                for each in everybody:
                    each.release([other.value for other in everybody])
            if participant.outcome is None:
                await participant.released.wait()
        finally:
            if (
                participants.get(arrival.rank) is participant
                and self._open.get(key) is participants
            ):
                del participants[arrival.rank]
                if not participants:
                    del self._open[key]
        if isinstance(participant.outcome, RaymeshError):
            self._tasks.start(self._release_port(participant))
            raise participant.outcome
        return participant.outcome or []

    def abort(self, lease: str, error: RaymeshError, before: float = float("inf")) -> None:
        for (owner, generation, _), participants in self._open.items():
            if owner == lease and generation < before:
                for participant in participants.values():
                    participant.release(error)

    def withdraw(self, ticket: str) -> None:
        for participants in self._open.values():
            for participant in participants.values():
                if participant.arrival.ticket == ticket:
                    participant.release(RaymeshError("the rendezvous was cancelled"))

    async def _release_port(self, participant: _Participant) -> None:
        if participant.arrival.wants_port:
            with contextlib.suppress(RaymeshError):
                await self._cluster.ask_agent(
                    participant.member.node_id, AgentApi.release_port, participant.value[1]
                )
