"""Tells the coordinator by which routes values have come here, for `status`."""

from collections import Counter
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
        moved: Counter[str] = Counter()
        for endpoint in endpoints:
            for sender, route, nbytes in endpoint.traffic():
                chosen[sender.id] = chosen.get(sender.id) or route
                moved[sender.id] += nbytes
        routes = {sender: _status(route, moved[sender]) for sender, route in chosen.items()}
        if routes != reported:
            reported = routes
            link.tell(Traffic(routes))


def _status(route: Route | None, nbytes: int) -> RouteStatus:
    """The coordinator fills in the names of both ends."""
    if route is None:
        return RouteStatus("", "", COUNTED_AS, {}, nbytes)
    return RouteStatus("", "", route.transport, route.rejected, nbytes)
