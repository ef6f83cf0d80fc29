"""Reports what a member has received: to Ray's metrics, and to the coordinator for `status`."""

from collections import Counter

import anyio
from ray.util import metrics

from raymesh._messages import Traffic
from raymesh._messages.api import CoordinatorApi
from raymesh._messages.coordinator_link import CoordinatorLink
from raymesh._status import RouteStatus
from raymesh.transport._facade import Endpoint

_REPORT_INTERVAL = 1.0


async def report_traffic(endpoint: Endpoint, coordinator: CoordinatorLink) -> None:
    local = endpoint.local
    tags = {"mesh": coordinator.mesh, "group": local.address.group}
    keys = (*tags, "transport")
    received = metrics.Counter("raymesh_received_bytes", "Tensor bytes received", keys)
    seconds = [10.0**power for power in range(-4, 3)]
    durations = metrics.Histogram("raymesh_transfer_seconds", "Pull durations", seconds, keys)
    timings: list[tuple[str, float]] = []
    local.on_transfer = lambda *timing: timings.append(timing)
    counted: Counter[str] = Counter()
    reported: dict[str, RouteStatus] = {}
    while True:
        await anyio.sleep(_REPORT_INTERVAL)
        for transport, nbytes in (local.received - counted).items():
            received.inc(nbytes, tags | {"transport": transport})
        counted = local.received.copy()
        while timings:
            transport, duration = timings.pop()
            durations.observe(duration, tags | {"transport": transport})
        routes = {
            sender.id: RouteStatus(
                "",
                "",
                route.transport if route else "tcp",
                route.rejected if route else {},
                moved,
            )
            for sender, route, moved in endpoint.traffic()
        }
        if routes != reported:
            reported = routes
            coordinator.tell(CoordinatorApi.report_traffic, Traffic(local.address.id, routes))
