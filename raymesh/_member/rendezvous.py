"""Meetings after which the ranks open sockets of their own, for a library that wants to."""

import threading
from collections.abc import Callable
from typing import Any

from raymesh._client.call import block_on, interruptible
from raymesh._client.client import Client
from raymesh._future import Future, fail
from raymesh._group.meeting import Meeting
from raymesh._group.membership import Scope
from raymesh._member.group_errors import time_out_error
from raymesh._messages import EnteredRendezvous, FindPorts

HostPort = tuple[str, int]


class Rendezvous:
    """Entering it gives a free address and port for each rank."""

    def __init__(self, begin: Callable[[], Future[list[HostPort]]]) -> None:
        self._begin = begin

    def __enter__(self) -> list[HostPort]:
        return block_on(self._begin())

    def __exit__(self, *_error: object) -> None:
        pass

    async def __aenter__(self) -> list[HostPort]:
        return await self._begin()

    async def __aexit__(self, *_error: object) -> None:
        pass


def find_ports(client: Client, scope: Scope | None) -> Future[list[HostPort]]:
    membership = client.membership

    async def find(meeting: Meeting) -> list[HostPort]:
        addresses = meeting.roster.addresses

        async def ask_coordinator(_values: list[None]) -> list[list[int]]:
            request = client.link.request(FindPorts([each.id for each in addresses]))
            return [await meeting.unless_failed(request)] * len(addresses)

        ports = await meeting.decide(None, ask_coordinator)
        return [(address.host, port) for address, port in zip(addresses, ports, strict=True)]

    def begin() -> Future[list[HostPort]]:
        client.link.declare(EnteredRendezvous())
        meeting = membership.begin(membership.service, scope, "rendezvous", "rendezvous()")
        outcome: Future[list[HostPort]] = Future(("{}", meeting), client.log)
        meeting.end_with(outcome)
        return client.service_endpoint.tasks.launch(find(meeting), outcome)

    return interruptible(True, begin)


def share_store(client: Client, scope: Scope | None, store: HostPort | None, seconds: float) -> Any:
    """Blocks, and gives every rank the address of the store that rank 0 has opened."""
    client.link.declare(EnteredRendezvous())
    what = "init_process_group()"
    stores = interruptible(True, client.membership.exchange, scope, what, what, store)
    error = time_out_error(f"not every rank has called {what} within {seconds:g} s")
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), fail, [stores, error])
    timer.daemon = True
    timer.start()
    try:
        return block_on(stores)[0]
    finally:
        timer.cancel()
