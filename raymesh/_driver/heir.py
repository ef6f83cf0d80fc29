"""The driver as the producer of the values that departed members had put in queues."""

import ray

from raymesh._log import Log
from raymesh._messages import Loss
from raymesh._messages.api import CoordinatorApi
from raymesh._messages.coordinator_link import CoordinatorLink
from raymesh._queues.service import QueueService
from raymesh.transport._interface import Host
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._messaging.state import LocalState
from raymesh.transport._net.address import Address
from raymesh.transport._net.busy_poll import BusyPoll


class Heir:
    """Create it on the driver's loop. The coordinator knows it by its driver's id."""

    def __init__(self, driver: str, coordinator: CoordinatorLink, secret: bytes, log: Log) -> None:
        host = ray.util.get_node_ip_address()
        local = LocalState(Address(driver, host, 0), Host(host), secret, log)
        local.busy_poll = BusyPoll(0.0)
        self._endpoint = Endpoint(local)
        self._queues = QueueService(
            self._endpoint, lambda: coordinator.ask(CoordinatorApi.queue_address)
        )

    @property
    def address(self) -> Address:
        return self._endpoint.local.address

    def on_loss(self, loss: Loss) -> None:
        for member_id, reason in loss.reasons.items():
            self._endpoint.declare_dead(member_id, reason)

    def has_values(self) -> bool:
        return self._queues.has_puts()

    def close(self) -> None:
        self._queues.cancel_puts()
        self._endpoint.close()
