"""A driver's membership of a mesh: its coordinator, its client and its renewals."""

import contextlib
import functools
import secrets
import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

import anyio
import ray
from ray.exceptions import RayError

from raymesh import _fork
from raymesh import _messages as messages
from raymesh._client.client import Client
from raymesh._client.ticket import Ticket
from raymesh._control.group_names import remove_groups
from raymesh._driver.attachment import CAUSE_SECONDS, Attachment
from raymesh._driver.lease_ledger import LeaseLedger
from raymesh._driver.loop import driver_tasks
from raymesh._event_loop import on_loop
from raymesh._future import Future, block_anywhere, fail, until_ended, waiting
from raymesh._log import Log
from raymesh._member.callee import declare_lost
from raymesh._member.caller import Caller
from raymesh._member.courier import Courier
from raymesh._messages.guests import Invite
from raymesh._queues.protocol import ValuesLost
from raymesh._status import Status
from raymesh._tasks import TaskOwner, in_thread
from raymesh.errors import RaymeshError
from raymesh.transport._interface import Host
from raymesh.transport._net.address import Address

T = TypeVar("T")

_NEWS_INTERVAL = 0.2
_CLEAN_UP_SECONDS = 10.0


class LeaseHolder(Protocol):
    safe_points: int

    def last_commit(self) -> tuple[int, float] | None: ...
    def last_metrics(self) -> dict[str, float | str]: ...
    def on_offer(self, offer: messages.SlotOffer) -> None: ...
    def on_loss(self, loss: messages.Loss) -> None: ...
    async def close(self, failure: RaymeshError | None = None) -> None: ...


class Session:
    def __init__(self, settings: messages.Settings, *, shared: bool) -> None:
        self.settings = settings
        self.id = secrets.token_hex(8)
        self.log = Log(mesh=settings.mesh)
        self.loop = driver_tasks().loop
        self.tasks = TaskOwner(self.loop, self.log.task_failed)
        """The renewals and clean-up, which `close` waits for."""
        self._operations = TaskOwner(self.loop, self.log.task_failed)
        """What the user waits for. It fails as soon as the mesh ends."""
        self.lease_holders: dict[str, LeaseHolder] = {}
        self.failure: RaymeshError | None = None
        self.depth = _fork.depth
        self._is_shared = shared
        self._is_closing = False
        self._renewed_at = 0.0
        self.node_id: str = ray.get_runtime_context().get_node_id()
        self._attachment = Attachment(settings, self.id, self.log, shared=shared)
        self.access = self._attachment.access
        self._is_client_closed = False
        try:
            block_anywhere(self.tasks.launch(self._open_client()))
        except BaseException:
            driver_tasks().start(self._detach())
            raise
        self._following = self.tasks.start(self._follow())

    @property
    def connected(self) -> bool:
        return self._attachment.is_connected

    @property
    def _can_call_ray(self) -> bool:
        return self.connected and not self._attachment.is_head_gone

    @property
    def has_receivers(self) -> bool:
        """Whether any member may outlast a group that is closed now, and so want its values."""
        others_go_on = self._is_shared and self._is_closing
        return self.connected and (self.failure is None or others_go_on)

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the driver, and so must leave the mesh alone."""
        return self.depth != _fork.depth

    def launch(
        self,
        work: Coroutine[Any, Any, T],
        waiting_for: str | None = None,
        undo: Callable[[T], object] | None = None,
    ) -> Future[T]:
        """Start an operation that fails when the mesh ends."""
        if self.is_inherited:
            work.close()
            _fork.refuse_in_child(self.depth)
        future: Future[T] = Future(waiting_for, self.log)
        if self.failure is not None:
            work.close()
            fail(future, self.failure)
            return future
        return self._operations.launch(work, future, undo)

    def invite(self, group: str, size: int) -> str:
        access = self.access._replace(inviter=self.client.address)
        asked = Invite(secrets.token_hex(8), group, size)
        with waiting("the coordinator to make a ticket", self.log):
            return Ticket(access, block_anywhere(self.link.request(asked))).write()

    def renew(self) -> None:
        self._renewed_at = time.monotonic()
        self.link.tell(self._renewal())

    def renew_soon(self) -> None:
        """For news that `status` shows. A run of quick commits leaves most to the next renewal."""
        if time.monotonic() - self._renewed_at > _NEWS_INTERVAL:
            self.renew()

    async def status(self) -> Status:
        self.renew()
        return await self.link.request(messages.GetStatus())

    async def close(self) -> None:
        self._is_closing = self.failure is None
        self._following.cancel()
        await self._end(RaymeshError(f"mesh {self.settings.mesh!r} is closed"))
        await self.tasks.wait_until_idle()
        self.tasks.close()
        await self._detach()

    def _renewal(self) -> messages.Renewal:
        holders = self.lease_holders.items()
        safe_points = {lease: holder.safe_points for lease, holder in holders}
        commits = {lease: last for lease, holder in holders if (last := holder.last_commit())}
        metrics = {lease: self.lease_holders[lease].last_metrics() for lease in commits}
        return messages.Renewal(safe_points, commits, metrics)

    async def _open_client(self) -> None:
        host = ray.util.get_node_ip_address()
        self.client = await Client.open(self.access, Address(self.id, host, 0), Host(host))
        self.caller = Caller(
            self.settings.mesh, Courier(self.client.service_endpoint, self.client.publishing)
        )
        self.link = self.client.link
        self.client.service_endpoint.local.explanation_seconds = CAUSE_SECONDS
        self.client.on_loss = self._note
        self._ledger = LeaseLedger()
        self.link.ledgers.append(self._ledger)
        for kind in (messages.SlotOffer, messages.Refusal, messages.PresenceLost):
            self.link.listen(kind, self._on_notice)
        self.link.listen(ValuesLost, self._warn_of_lost_values)
        port = self.client.service_endpoint.local.address.port
        await self.link.request(messages.DriverListening(self.client.address, port))

    def _on_notice(self, notice: object) -> None:
        self._ledger.on_notice(notice)
        on_loop(self.loop, self._note, notice)

    def _warn_of_lost_values(self, lost: ValuesLost) -> None:
        self.log.warning(
            "values taken since the last commit can't come again",
            queue=lost.queue,
            values=lost.values,
            reason="both their producers and their takers are lost",
        )

    async def _detach(self) -> None:
        if not hasattr(self, "link"):
            return
        is_last = None
        with contextlib.suppress(RaymeshError), anyio.move_on_after(_CLEAN_UP_SECONDS):
            if self.connected:
                is_last = await self.link.request(messages.Detach())
        if self._can_call_ray and (is_last or not self._is_shared):
            with anyio.move_on_after(_CLEAN_UP_SECONDS):
                await self._attachment.kill()
        if is_last is None:
            await self._remove_groups()
        self._close_client(RaymeshError(f"mesh {self.settings.mesh!r} is closed"))

    async def _remove_groups(self) -> None:
        """Ray keeps the placement groups of a coordinator that is dead for good."""
        if self._can_call_ray:
            with contextlib.suppress(RayError), anyio.move_on_after(_CLEAN_UP_SECONDS):
                await in_thread(functools.partial(remove_groups, self.settings.mesh, self.id))

    def _close_client(self, error: RaymeshError) -> None:
        if not self._is_client_closed:
            self._is_client_closed = True
            self.caller.close(error)
            self.client.close(error)

    async def _follow(self) -> None:
        """Ends the mesh here once the link has ended."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_renewing)
            tasks.start_soon(self._watch_coordinator)
            await until_ended([self.link.ended])
            tasks.cancel_scope.cancel()
        shut_down = RaymeshError("Ray was shut down before this mesh was closed")
        failure = self.link.error() if self.connected else shut_down
        await self._end(failure)
        self._close_client(failure)  # That tells its guests that no coordinator will come back.
        await self._remove_groups()

    async def _watch_coordinator(self) -> None:
        """Ray knows why it has died, and whether its host is gone."""
        self._end_link(await self._attachment.until_dead())

    async def _keep_renewing(self) -> None:
        while self.connected:
            self.renew()
            await anyio.sleep(messages.RENEW_INTERVAL)
        self._end_link(RaymeshError("Ray was shut down before this mesh was closed"))

    def _end_link(self, error: RaymeshError) -> None:
        on_loop(self.link.loop, self.link.end, error)

    def _note(self, event: object) -> None:
        try:
            self._act_on(event)
        except Exception as error:  # Whatever waits for that news would hang.
            self.log.task_failed(error)
            self._end_link(RaymeshError(f"the driver lost track of its mesh: {error!r}"))

    def _act_on(self, event: object) -> None:
        match event:
            case _ if self.failure is not None and not isinstance(event, messages.Loss):
                pass
            case messages.SlotOffer(lease) if lease in self.lease_holders:
                self.lease_holders[lease].on_offer(event)
            case messages.Refusal(lease, error) if lease in self.lease_holders:
                self.tasks.start(self.lease_holders[lease].close(error))
            case messages.PresenceLost() if self.connected:
                self._attachment.attach_again()
            case messages.Loss(reasons, planned):
                for holder in self.lease_holders.values():
                    holder.on_loss(event)
                for member_id, reason in reasons.items():
                    declare_lost(member_id, reason, planned=planned)

    async def _end(self, failure: RaymeshError) -> None:
        self.failure = self.failure or failure
        self._operations.close(self.failure)
        async with anyio.create_task_group() as closing:
            for holder in list(self.lease_holders.values()):
                closing.start_soon(holder.close, self.failure)
        if self.has_receivers and self.client.queues.has_puts():
            self.log.warning("queued values of this driver's groups end with its mesh")
        self.client.queues.cancel_puts()
