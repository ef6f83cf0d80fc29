"""Reports what a member has received: to Ray's metrics, and to the coordinator for `status`."""

from collections import Counter

import anyio
from ray.util import metrics

from raymesh._messages import Traffic
from raymesh._messages.api import CoordinatorApi
from raymesh._messages.coordinator_link import CoordinatorLink
from raymesh._status import RouteStatus
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._messaging.negotiation import Route

_REPORT_INTERVAL = 1.0


async def report_traffic(endpoints: list[Endpoint], coordinator: CoordinatorLink) -> None:
    local = endpoints[0].local
    tags = {"mesh": coordinator.mesh, "group": local.address.group}
    keys = (*tags, "transport")
    received = metrics.Counter("raymesh_received_bytes", "Tensor bytes received", keys)
    seconds = [10.0**power for power in range(-4, 3)]
    durations = metrics.Histogram("raymesh_transfer_seconds", "Pull durations", seconds, keys)
    timings: list[tuple[str, float]] = []
    for endpoint in endpoints:
        endpoint.local.on_transfer = lambda *timing: timings.append(timing)
    counted: Counter[str] = Counter()
    reported: dict[str, RouteStatus] = {}
    while True:
        await anyio.sleep(_REPORT_INTERVAL)
        total = sum((Counter(dict(each.local.received)) for each in endpoints), Counter[str]())
        for transport, nbytes in (total - counted).items():
            received.inc(nbytes, tags | {"transport": transport})
        counted = total
        while timings:
            transport, duration = timings.pop()
            durations.observe(duration, tags | {"transport": transport})
        chosen: dict[str, Route | None] = {}
        moved: Counter[str] = Counter()
        for endpoint in endpoints:
            for sender, route, nbytes in endpoint.traffic():
                chosen[sender.id] = chosen.get(sender.id) or route
                moved[sender.id] += nbytes
        routes = {
            sender: RouteStatus(
                "",
                "",
                route.transport if route else "tcp",
                route.rejected if route else {},
                moved[sender],
            )
            for sender, route in chosen.items()
        }
        if routes != reported:
            reported = routes
            coordinator.tell(CoordinatorApi.report_traffic, Traffic(local.address.id, routes))
