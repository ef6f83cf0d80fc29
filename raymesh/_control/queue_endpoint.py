"""The coordinator's end of the sockets over which members enqueue puts and takes."""

import secrets
from collections.abc import Callable
from typing import Any

import ray

from raymesh._control.core.events import QueueRequest
from raymesh._control.core.instructions import TellMember
from raymesh._log import Log
from raymesh._messages import Loss
from raymesh.transport._interface import Host
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._messaging.protocol import ToMatcher
from raymesh.transport._messaging.state import LocalState, Service
from raymesh.transport._net.address import Address
from raymesh.transport._net.busy_poll import BusyPoll

_KILL_SECONDS = 5.0


class QueueEndpoint(Service):
    def __init__(self, secret: bytes, log: Log, report: Callable[[QueueRequest], None]) -> None:
        host = ray.util.get_node_ip_address()
        address = Address(secrets.token_hex(8), host, 0)
        self._local = LocalState(address, Host(host), secret, log, busy_poll=BusyPoll(0.0))
        self._local.services.append(self)
        self._endpoint = Endpoint(self._local)
        self._report = report

    @property
    def address(self) -> Address:
        return self._local.address

    def on_message(self, peer: Any, message: object) -> None:
        if isinstance(message, ToMatcher):
            self._report(QueueRequest(peer.address, message))

    def tell(self, instruction: TellMember) -> None:
        self._endpoint.peer(instruction.member).post(instruction.message)

    def forget(self, loss: Loss) -> None:
        """Once they have been killed, or their last act would be to report a broken connection."""
        for lost in loss.reasons.items():
            self._endpoint.loop.call_later(_KILL_SECONDS, self._endpoint.declare_dead, *lost)
