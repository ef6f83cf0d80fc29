"""The one actor per mesh that drivers and members talk to."""

import asyncio
import contextlib
import functools
import os
import pickle
import secrets
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import anyio
import ray
from ray.exceptions import RayError

from raymesh import _messages as messages
from raymesh._control.cluster import ClusterView
from raymesh._control.lease import Lease
from raymesh._control.rendezvous import RendezvousTable
from raymesh._control.scaler import Scaler
from raymesh._control.state import CoordinatorState, Mailbox, MemberRecord
from raymesh._messages.api import CoordinatorApi
from raymesh._messages.liveness import until_dead
from raymesh._status import KeyStatus, Status
from raymesh._tasks import TaskOwner
from raymesh.errors import ConfigError, RaymeshError, TransportError
from raymesh.transport._facade import (
    Directory,
    Losses,
    Negotiation,
    Route,
    lost_error,
    negotiate,
    returned_error,
)

_TICK, _BUSY_TICK = 0.5, 0.1
_DRIVER_TIMEOUT = 2.0
"""How long a driver whose presence has failed gets to show that it is alive."""
_FIRST_DRIVER_TIMEOUT = 10.0
"""A shared coordinator outlives a creator that dies before attaching. A slow one makes another."""


@dataclass
class _Driver:
    description: str
    missing_since: float | None = None


class Coordinator:
    def __init__(self, settings: messages.Settings, shared: bool) -> None:
        self._state = CoordinatorState(settings)
        self._shared = shared
        self._secret = secrets.token_bytes(32)
        self._drivers: dict[str, _Driver] = {}
        self._leases: dict[str, Lease] = {}
        self._losses = Losses()
        self._ended_leases = Losses()
        self._published = Directory(self._state.post, self._state.until_taken, self._state.now)
        self._running = asyncio.Event()
        self._closing = False
        self._actor = ray.get_runtime_context().current_actor
        self._tasks = TaskOwner(asyncio.get_running_loop(), self._on_task_error)
        self._cluster = ClusterView(self._state, self._tasks, self._lose)
        self._rendezvous = RendezvousTable(self._cluster, self._tasks)
        self._tasks.start(self._scale())

    def __repr__(self) -> str:
        return f"raymesh coordinator of {self._state.settings.mesh}"

    # Drivers

    async def attach(self, arrival: messages.DriverArrival) -> bytes | None:
        """The mesh's secret, or `None` if its last driver has just left."""
        await self._running.wait()
        if self._closing:
            return None
        driver = self._drivers[arrival.driver] = _Driver(arrival.description)
        self._state.mailboxes.setdefault(arrival.driver, Mailbox())
        self._tasks.start(self._watch_driver(driver, arrival))
        return self._secret

    async def hold(self) -> None:
        await asyncio.Event().wait()

    async def detach(self, driver: str) -> bool:
        """Returns whether that was the last driver."""
        self._remove_driver(driver, "its mesh was closed")
        return self._closing

    async def events(self, recipient: str, taken: int) -> list[messages.Event] | None:
        return await self._state.collect(recipient, taken)

    async def request_lease(self, request: messages.LeaseRequest) -> None:
        if request.driver not in self._drivers:
            raise RaymeshError("this driver has left the mesh, or was given up as dead")
        # Ray may repeat a call, or start it after the one that cancels it.
        if request.lease in self._leases or request.lease in self._ended_leases:
            return
        if any(lease.group == request.group for lease in self._leases.values()):
            raise ConfigError(f"this mesh already has a group named {request.group!r}")
        requester = self._drivers[request.driver].description
        self._leases[request.lease] = Lease(
            request, requester, self._state, self._cluster, self._tasks
        )
        self._cluster.expect_change()

    async def renew(self, renewal: messages.Renewal) -> None:
        for lease in [each for each in self._leases.values() if each.driver == renewal.driver]:
            if lease.id in renewal.safe_points:
                lease.renew(renewal.safe_points[lease.id], renewal.commits.get(lease.id))
            elif lease.expired:  # The call that cancelled it got lost.
                self._remove_lease(lease.id, "its driver no longer wants it")

    async def cancel_lease(self, lease: str) -> None:
        self._remove_lease(lease, "its group was closed")

    async def enter_generation(self, roster: messages.Roster) -> None:
        if (lease := self._leases.get(roster.lease)) is None:
            return
        lease.generation = roster.generation
        lease.members = {key: each for key, each in lease.members.items() if not each.lost}
        for leaver in lease.members.values():  # Its loss may come later, and must end nothing.
            leaver.admitted = False
        for address in roster.addresses:
            if member := lease.members.get(address.id):
                member.address, member.admitted = address, True
        error = TransportError(f"group {lease.group!r} went on to generation {roster.generation}")
        self._rendezvous.abort(lease.id, error, before=roster.generation)
        members = {address.id for address in roster.addresses}
        self._published.on_generation(lease.group, roster.generation, members)
        for address in roster.addresses:
            if address.id in self._losses:
                self._published.meetings.on_lost(address, self._losses[address.id])
        self._state.stale.set()

    async def member_ready(self, member_id: str) -> None:
        if member := self._state.members.get(member_id):
            member.ready_at = self._state.now()
            lease = self._leases[member.arrival.lease]
            lease.started_at = lease.started_at or member.ready_at

    async def report_loss(self, loss: messages.Loss) -> None:
        for member_id, reason in loss.reasons.items():
            if member := self._state.members.get(member_id):
                self._lose([member], reason, planned=loss.planned)

    async def status(self) -> Status:
        await self._running.wait()
        await self._cluster.agents_started(timeout=5)
        members = self._state.members
        routes = [
            replace(route, source=_label(members[sender]), target=_label(member))
            for member in members.values()
            for sender, route in member.routes.items()
            if sender in members
        ]
        return Status(
            name=self._state.settings.mesh,
            coordinator_pid=os.getpid(),
            nodes=self._cluster.status(),
            groups=tuple(each.group_status() for each in self._leases.values() if each.members),
            leases=tuple(lease.status() for lease in self._leases.values()),
            routes=tuple(routes),
            decisions=tuple(self._state.decisions),
            published=tuple(self._published_status()),
        )

    # Members

    async def join(self, arrival: messages.MemberArrival) -> messages.Loss:
        """Returns the losses so far, which the member would otherwise never hear of."""
        if arrival.lease not in self._leases:
            raise RaymeshError("the member's group was closed while it started")
        member_id = arrival.facts.address.id
        if member_id not in self._state.members:
            member = MemberRecord(arrival, arrival.facts.address)
            self._state.members[member_id] = self._leases[arrival.lease].members[member_id] = member
            self._state.mailboxes[member_id] = Mailbox()
            self._tasks.start(self._watch_member(member))
        return messages.Loss(dict(self._losses))

    async def negotiate(self, case: Negotiation) -> Route:
        return negotiate(case)

    async def report_traffic(self, traffic: messages.Traffic) -> None:
        if member := self._state.members.get(traffic.member):
            member.routes = traffic.routes

    async def rendezvous(self, arrival: messages.RendezvousArrival) -> list[Any]:
        member = self._live(arrival.member)
        lease = self._leases[member.arrival.lease]
        for other in lease.members.values():
            if other.lost and arrival.generation == lease.generation:
                raise lost_error(other.address, other.lost)
            if other.returned_in == arrival.generation:
                raise returned_error(other.address, f"reach {arrival.purpose}")
        member.had_rendezvous = True
        return await self._rendezvous.arrive(arrival, member)

    async def member_returned(self, member_id: str, generation: int) -> None:
        if member := self._state.members.get(member_id):
            member.returned_in = generation
            error = returned_error(member.address, "reach this rendezvous")
            self._rendezvous.abort(member.arrival.lease, error, before=generation + 1)
            self._published.meetings.on_returned(member.address, generation)

    async def had_rendezvous(self, member_id: str) -> bool:
        return member_id in self._state.members and self._state.members[member_id].had_rendezvous

    async def leave_rendezvous(self, ticket: str) -> None:
        self._rendezvous.withdraw(ticket)

    async def publishing(self, request: bytes) -> bytes:
        member, opened = pickle.loads(request)
        self._live(member)
        return pickle.dumps(await self._published.handle(member, opened))

    def _published_status(self) -> Iterable[KeyStatus]:
        members = self._state.members
        for key, version, nbytes, holders, readers in self._published.report():
            lag = {_label(members[each]): version - read for each, read in readers.items()}
            labels = tuple(_label(members[each]) for each in holders if each in members)
            yield KeyStatus(key, version, nbytes, labels, dict(sorted(lag.items())))

    def _on_task_error(self, error: BaseException) -> None:
        trace = "".join(traceback.format_exception(error))
        self._state.log.warning("the coordinator failed", traceback=trace)
        self._exit()

    def _exit(self) -> None:
        self._tasks.close()
        ray.kill(self._actor)  # Dying is what tells everybody who waits.

    async def _scale(self) -> None:
        scaler = Scaler(self._state, self._cluster, functools.partial(self._lose, planned=True))
        while not self._closing:
            self._state.stale.clear()
            await self._cluster.read()
            for key, driver in list(self._drivers.items()):
                leases = [lease for lease in self._leases.values() if lease.driver == key]
                since = driver.missing_since
                dead = since is not None and self._state.now() - since >= _DRIVER_TIMEOUT
                if dead and not any(lease.live_members() for lease in leases):
                    self._remove_driver(key, "its driver died")
            busy = scaler.step(list(self._leases.values()))
            for lease in [lease for lease in self._leases.values() if lease.problem]:
                self._refuse(lease)
            self._cluster.check_health()
            self._published.tick()
            self._running.set()
            if self._shared and not self._drivers and self._state.now() > _FIRST_DRIVER_TIMEOUT:
                break
            with anyio.move_on_after(_BUSY_TICK if busy else _TICK):
                await self._state.stale.wait()
        self._closing = True
        self._cluster.close()
        await anyio.sleep(1)  # Lets the answer reach the last driver.
        self._exit()

    async def _watch_driver(self, driver: _Driver, arrival: messages.DriverArrival) -> None:
        with contextlib.suppress(RayError):
            await arrival.presence
        driver.missing_since = self._state.now()
        self._state.post(arrival.driver, messages.PresenceLost())

    async def _watch_member(self, member: MemberRecord) -> None:
        with contextlib.suppress(RayError):
            await until_dead(member.actor, lambda: member.address)
        self._lose([member], messages.PROCESS_ENDED)

    def _live(self, member_id: str) -> MemberRecord:
        if member_id not in self._state.members:
            raise RaymeshError("this member was given up as lost, and has no say any more")
        return self._state.members[member_id]

    def _lose(self, members: Iterable[MemberRecord], reason: str, planned: bool = False) -> None:
        members = [member for member in members if member.lost is None]
        if not members:
            return
        for member in members:
            member.lost = reason
            self._losses.add(member.address.id, reason)
            del self._state.members[member.address.id]
            self._state.close_mailbox(member.address.id)
            lease = self._leases[member.arrival.lease]
            if member.admitted:
                self._rendezvous.abort(lease.id, lost_error(member.address, reason))
            else:
                del lease.members[member.address.id]
            if not planned:
                self._state.record(lease.group, "lose", f"{_label(member)}: {reason}")
        loss = messages.Loss({member.address.id: reason for member in members}, planned)
        for recipient in self._state.mailboxes:
            self._state.post(recipient, loss)
        for member in members:
            ray.kill(member.actor.handle)
        for member in members:
            shrinking = planned and member.arrival.lease not in self._ended_leases
            self._published.on_lost(member.address, reason, shrinking=shrinking)
        self._cluster.expect_change()

    def _refuse(self, lease: Lease) -> None:
        reason = f"its Scale can't be served: {lease.problem}"
        error = ConfigError(f"group {lease.group!r} is closed, since {reason}")
        self._state.post(lease.driver, messages.Refusal(lease.id, error))
        self._remove_lease(lease.id, reason)

    def _remove_lease(self, key: str, reason: str) -> None:
        self._ended_leases.add(key, reason)
        if lease := self._leases.get(key):
            self._lose(lease.live_members(), reason, planned=True)
            self._published.on_closed(lease.group, reason)
            del self._leases[key]
            lease.release_all()
            self._state.record(lease.group, "release", reason)
            self._state.stale.set()

    def _remove_driver(self, driver: str, reason: str) -> None:
        for key in [key for key, lease in self._leases.items() if lease.driver == driver]:
            self._remove_lease(key, reason)
        self._drivers.pop(driver, None)
        self._state.close_mailbox(driver)
        if not self._drivers:
            self._closing = True
            self._cluster.close()
            self._state.stale.set()


if TYPE_CHECKING:
    _checked: type[CoordinatorApi] = Coordinator


def _label(member: MemberRecord) -> str:
    return f"{member.address.group}[{member.address.rank if member.admitted else 'joining'}]"
