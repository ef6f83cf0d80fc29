"""Rendezvous: every rank brings a value or gets a port, and all leave with the list."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from typing import Any

from raymesh._control.cluster import Cluster
from raymesh._control.state import MemberRecord, Signal
from raymesh._messages import MeetingArrival
from raymesh._tasks import background
from raymesh.errors import RaymeshError


@dataclass(eq=False)
class _Guest:
    arrival: MeetingArrival
    member: MemberRecord
    value: Any = None
    ready: bool = False
    outcome: list[Any] | RaymeshError | None = None
    released: Signal = field(default_factory=Signal)

    def release(self, outcome: list[Any] | RaymeshError) -> None:
        self.outcome = self.outcome or outcome
        self.released.fire()


class Meetings:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._open: dict[tuple[str, int, str], dict[int, _Guest]] = {}

    async def meet(self, arrival: MeetingArrival, member: MemberRecord) -> list[Any]:
        key = (member.arrival.lease, arrival.generation, arrival.purpose)
        guests = self._open.setdefault(key, {})
        if earlier := guests.get(arrival.rank):
            earlier.release(RaymeshError(f"{member.address} entered a rendezvous twice at once"))
        guest = guests[arrival.rank] = _Guest(arrival, member, arrival.value)
        try:
            if arrival.wants_port:
                port = await self._cluster.ask_agent(member.node_id, "reserve_port")
                guest.value = (member.address.host, port)
            guest.ready = True
            ranks = [guests.get(rank) for rank in range(arrival.size)]
            everybody = [each for each in ranks if each and each.ready and not each.outcome]
            if len(everybody) == arrival.size:
                del self._open[key]
                await asyncio.gather(*map(self._release_port, everybody))
                for each in everybody:
                    each.release([other.value for other in everybody])
            if guest.outcome is None:
                await guest.released.wait()
        finally:
            if guests.get(arrival.rank) is guest and self._open.get(key) is guests:
                del guests[arrival.rank]
                if not guests:
                    del self._open[key]
        if isinstance(guest.outcome, RaymeshError):
            background(self._release_port(guest))
            raise guest.outcome
        return guest.outcome or []

    def call_off(self, lease: str, error: RaymeshError, before: float = float("inf")) -> None:
        for (owner, generation, _), guests in self._open.items():
            if owner == lease and generation < before:
                for guest in guests.values():
                    guest.release(error)

    def withdraw(self, ticket: str) -> None:
        for guests in self._open.values():
            for guest in guests.values():
                if guest.arrival.ticket == ticket:
                    guest.release(RaymeshError("the rendezvous was cancelled"))

    async def _release_port(self, guest: _Guest) -> None:
        if guest.arrival.wants_port:
            with contextlib.suppress(RaymeshError):
                await self._cluster.ask_agent(guest.member.node_id, "release_port", guest.value[1])
