"""`raymesh.join`: a process that raymesh didn't start takes part in a mesh."""

import atexit
import contextlib
import importlib
import math
import os
import secrets
import sys
import threading
import weakref
from numbers import Integral, Real
from typing import Any, NoReturn

import anyio

from raymesh import _fork
from raymesh._client.call import Call
from raymesh._client.client import Client
from raymesh._client.departure import Departure, is_settled
from raymesh._client.operations import Operations
from raymesh._client.ticket import Ticket
from raymesh._event_loop import on_loop, running_loop, start_loop, stop_when_idle
from raymesh._future import (
    Future,
    block_anywhere,
    failure_in,
    ignore_failure,
    until_ended,
    waiting,
)
from raymesh._libc import require_linux
from raymesh._log import Log
from raymesh._memory.devices import adopt_current_device
from raymesh._messages.guests import Admission, GuestArrival, GuestLeft, StillHere
from raymesh._public_names import prints_as_its_base, public
from raymesh._tasks import TaskOwner
from raymesh.errors import CapacityError, ConfigError, RaymeshError, TransportError
from raymesh.transport._interface import Host
from raymesh.transport._messaging.protocol import Ping
from raymesh.transport._net.address import Address, address_towards
from raymesh.transport._net.tcp_state import SILENCE_SECONDS
from raymesh.transport._net.tls import CertificateRefused

_FAREWELL_SECONDS = 5.0
"""A coordinator that doesn't answer in this time will find the guest gone by itself."""

_stays: "weakref.WeakValueDictionary[tuple[str, int], Stay]" = weakref.WeakValueDictionary()
"""This process's latest, by invitation and rank."""


@prints_as_its_base
class _JoinTimeout(CapacityError, TimeoutError):
    pass


def join(ticket: str, *, rank: int = 0, timeout: float = 300) -> "Guest":
    """Become rank `rank` of the ticket's group. This blocks until every rank has joined."""
    require_linux()
    read = Ticket.read(ticket)
    terms = read.terms
    if isinstance(rank, bool) or not isinstance(rank, Integral) or not 0 <= int(rank) < terms.size:
        raise ConfigError(
            f"group {terms.group!r} has ranks 0 to {terms.size - 1}, not {rank!r:.80}"
        )
    if timeout is not None and not (isinstance(timeout, Real) and float(timeout) > 0):
        raise ConfigError(f"timeout must be a positive number of seconds, not {timeout!r:.80}")
    earlier = _stays.get((terms.id, int(rank)))
    if earlier is not None and earlier.has_lost_a_rank():
        earlier.leave()  # The next generation would end it too, but without handing its puts over.
    stay = Stay(read, int(rank))
    try:
        client = block_anywhere(stay.begin(math.inf if timeout is None else timeout))
    except BaseException:
        stay.leave()
        raise
    _stays[terms.id, int(rank)] = stay
    return Guest(stay, client)


@public
class Guest(Operations):
    """A process's place in a group that `mesh.invite` has made. docs/guests.md describes it."""

    def __init__(self, stay: "Stay", client: Client) -> None:
        super().__init__(client, stay.running_call)
        self._stay = stay

    def leave(self) -> None:
        """Deliver what this guest has sent and put, and free all that it holds."""
        self._stay.leave()

    def __enter__(self) -> "Guest":
        return self

    def __exit__(self, *_error: object) -> None:
        self.leave()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Guest can't be sent: pass the ticket, and join in the other process")

    def __repr__(self) -> str:
        return (
            f"<Guest: rank {self.rank} of {self.size} in group {self.group!r}, "
            f"generation {self.generation}>"
        )


class Stay:
    """One guest's time in a mesh, from `join` until it leaves or is lost."""

    def __init__(self, ticket: Ticket, rank: int) -> None:
        self._ticket = ticket
        self._rank = rank
        self._depth = _fork.depth
        self._call = Call()
        self._client: Client | None = None
        self._admission: Admission | None = None
        self._has_left = False
        self._lock = threading.RLock()
        self._stopped = threading.Event()
        self._loop = start_loop("raymesh-guest", self._stopped.set)
        self._tasks = TaskOwner(self._loop, Log(mesh=ticket.access.mesh).task_failed)

    def begin(self, timeout: float) -> Future[Client]:
        device_type = adopt_current_device()  # Each thread has its own current device.
        atexit.register(self.leave)
        return self._tasks.launch(self._join(device_type, timeout))

    def running_call(self) -> Call:
        _fork.refuse_in_child(self._depth)
        if self._has_left:
            raise ConfigError("this guest has left its group. Call raymesh.join() again.")
        return self._call

    def has_lost_a_rank(self) -> bool:
        client = self._client
        if client is None or self._has_left or self._depth != _fork.depth:
            return False
        with contextlib.suppress(RaymeshError):
            block_anywhere(client.link.request(Ping()))  # The news of a loss comes before this.
        dead = client.service_endpoint.dead
        return any(address.id in dead for address in client.membership.roster.addresses)

    def leave(self) -> None:
        if self._depth != _fork.depth:  # A child's clean-up must leave its parent's stay alone.
            return
        client = self._client
        if running_loop() in (self._loop, client.link.loop if client else self._loop):
            raise ConfigError("leave() blocks, so it can't be called from a done callback")
        with self._lock:
            is_first = not self._has_left
            self._has_left = True
        if is_first:
            on_loop(self._loop, self._depart)
        self._stopped.wait()
        if self._client is not None:
            self._client.closed.wait()

    async def _join(self, device_type: str, timeout: float) -> Client:
        access, terms = self._ticket
        deadline = anyio.current_time() + timeout
        try:
            host = address_towards(access.coordinator.host)
        except OSError as error:
            where = f"mesh {access.mesh!r} at {access.coordinator.host}"
            raise TransportError(f"this host has no route to {where}: {error}") from None
        address = Address(secrets.token_hex(8), host, 0, terms.group, self._rank)
        opening = Client.open(access, address, Host(host, device_type), _pickler(), is_guest=True)
        client = self._client = await opening
        client.service_endpoint.tasks.start(self._keep_beating(client))
        service_port = client.service_endpoint.local.address.port
        domain = client.publishing.state.host
        arrival = GuestArrival(terms.id, client.address, service_port, domain, os.getpid())
        admitting = client.link.request(arrival)
        awaited = f"all {terms.size} ranks of group {terms.group!r} to join"
        with waiting(awaited, client.log):
            await self._reach(client, admitting, min(timeout, SILENCE_SECONDS))
            with anyio.CancelScope(deadline=deadline):
                await until_ended([admitting])
        self._admission = admitting.result() if admitting.done() else None
        if self._admission is None:
            missing = await self._say_farewell(client)
            who = f"ranks {missing}" if missing else "its other ranks"
            raise _JoinTimeout(
                f"group {terms.group!r} has {terms.size} ranks, and {who} didn't join in "
                f"{timeout:g} s. After a loss, every rank must join again."
            )
        client.enter_generation(self._admission.roster)
        client.link.ended.add_done_callback(lambda _: on_loop(self._loop, self._on_lost, client))
        return client

    async def _reach(self, client: Client, admitting: Future[Admission], timeout: float) -> None:
        """Raises an error that says what is wrong with the ticket or the network, if anything."""
        mesh, coordinator, *_ = self._ticket.access
        with anyio.move_on_after(timeout):
            await until_ended([admitting])
        error = failure_in(admitting)
        if error is not None and isinstance(error.__cause__, CertificateRefused):
            raise ConfigError(
                f"TLS with mesh {mesh!r} has failed, since {error.__cause__}. Set the RAY_TLS_ "
                "variables as on a node of its cluster."
            )
        # A mesh that is closing may still take the connection, and end before it answers.
        if error is not None and isinstance(error.__cause__, ConnectionError | PermissionError):
            raise ConfigError(
                "the ticket has expired, since its mesh has closed, or this host is not on that "
                f"mesh's network: {error}"
            )
        if client.link.was_connected:
            return
        if error is None:
            error = TransportError(
                f"the coordinator of mesh {mesh!r} at {coordinator.host}:{coordinator.port} didn't "
                f"answer in {timeout:g} s. A firewall may block it, or its host may be gone."
            )
            on_loop(client.link.loop, client.link.end, error)
        raise error

    async def _keep_beating(self, client: Client) -> None:
        while True:
            await anyio.sleep(self._ticket.terms.heartbeat_seconds)
            client.link.tell(StillHere())

    def _on_lost(self, client: Client) -> None:
        if not self._has_left:
            self._end(client.link.error())

    def _depart(self) -> None:
        left = RaymeshError("this guest has left its group")
        self._tasks.start(self._hand_over()).add_done_callback(lambda _: self._end(left))

    async def _hand_over(self) -> None:
        client = self._client
        if client is None or client.link.ended.done():
            return
        if self._admission is not None and not is_settled(client):
            has_values = client.queues.has_puts() or bool(client.receives.takes)
            departure = Departure(client)
            try:
                with waiting("this guest to deliver what it has sent and put", client.log):
                    while not client.link.ended.done():
                        stage = await departure.advance(self._admission.heir, whole_group=False)
                        if stage != "under way":
                            break
            except RaymeshError as error:
                if has_values:
                    client.log.warning("a guest's queued values are lost", reason=str(error))
        await self._say_farewell(client)

    async def _say_farewell(self, client: Client) -> list[int]:
        with contextlib.suppress(RaymeshError), anyio.move_on_after(_FAREWELL_SECONDS):
            return await client.link.request(GuestLeft())
        return []

    def _end(self, error: RaymeshError) -> None:
        if self._tasks.closed:
            return
        atexit.unregister(self.leave)
        if self._has_left:  # Nobody needs to hear that what was pending has ended.
            for operation in self._call.waits.copy():
                ignore_failure(operation)
        self._call.interrupt(error)
        self._tasks.close(error)
        if self._client is not None:
            self._client.close(error)
        stop_when_idle(self._loop)


def _pickler() -> Any:
    """Ray's knows its references, and the classes that a driver has sent here by value."""
    module = "ray.cloudpickle" if "ray" in sys.modules else "cloudpickle"
    return importlib.import_module(module).CloudPickler
