"""Tells the coordinator by which routes values have come here, for `status`."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import anyio

from raymesh._link import Link
from raymesh._messages import Traffic
from raymesh._status import RouteStatus
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._messaging.negotiation import Route
from raymesh.transport._net.control_socket import COUNTED_AS

REPORT_SECONDS = 1.0


async def report_routes(endpoints: Sequence[Endpoint], link: Link) -> None:
    reported: dict[str, RouteStatus] = {}
    while True:
        await anyio.sleep(REPORT_SECONDS)
        chosen: dict[str, Route | None] = {}
        moved: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for endpoint in endpoints:
            for sender, route, nbytes in endpoint.traffic():
                chosen[sender.id] = chosen.get(sender.id) or route
                moved[sender.id] += nbytes
        routes = {sender: _status(route, moved[sender]) for sender, route in chosen.items()}
        if routes != reported:
            reported = routes
            link.declare(Traffic(routes))


def _status(route: Route | None, moved: Counter[str]) -> RouteStatus:
    """The coordinator fills in the names of both ends."""
    if route is None:  # Small messages and mapped snapshots need none.
        return RouteStatus(
            "", "", max(moved, key=moved.__getitem__, default=COUNTED_AS), {}, moved.total()
        )
    return RouteStatus("", "", route.transport, route.rejected, moved.total())
