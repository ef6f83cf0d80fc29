"""Reports what a member has received to Ray's metrics."""

from collections import Counter

import anyio
from ray.util import metrics

from raymesh._client.client import Client
from raymesh._client.traffic import REPORT_SECONDS


async def report_metrics(client: Client, mesh: str) -> None:
    endpoints = client.endpoint, client.service_endpoint
    tags = {"mesh": mesh, "group": client.address.group}
    keys = (*tags, "transport")
    received = metrics.Counter("raymesh_received_bytes", "Tensor bytes received", keys)
    seconds = [10.0**power for power in range(-4, 3)]
    durations = metrics.Histogram("raymesh_transfer_seconds", "Pull durations", seconds, keys)
    timings: list[tuple[str, float]] = []
    for endpoint in endpoints:
        endpoint.local.on_transfer = lambda *timing: timings.append(timing)
    counted: Counter[str] = Counter()
    while True:
        await anyio.sleep(REPORT_SECONDS)
        total = sum((Counter(dict(each.local.received)) for each in endpoints), Counter[str]())
        for transport, nbytes in (total - counted).items():
            received.inc(nbytes, tags | {"transport": transport})
        counted = total
        while timings:
            transport, duration = timings.pop()
            durations.observe(duration, tags | {"transport": transport})
