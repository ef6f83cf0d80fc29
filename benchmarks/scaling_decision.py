"""The time of one scaling decision on a simulated cluster, and how it grows."""

import random
import statistics
import time

from _harness import report

from raymesh import Scale
from raymesh._scaling.allocate import Claim, allocate
from raymesh._scaling.demand import requests
from raymesh._scaling.nodes import NodeResources
from raymesh._scaling.policy import RunningGroup, decide


def cluster(size):
    """Ten nodes per lease. Running leases fill every GPU, so the others have to take from them."""
    chance = random.Random(0)
    nodes = [
        NodeResources(f"n{n}", {"CPU": 32, "GPU": 4}, {"zone": f"z{n % 3}"})
        for n in range(10 * size)
    ]
    places = [node.id for node in nodes for _ in range(4)]
    claims = []
    for number in range(size):
        running = number < 0.8 * size
        scale = Scale(
            chance.randint(2, 8),
            64,
            cpus=chance.choice([2, 4, 8]),
            gpus=1,
            priority=chance.randint(0, 3),
            labels=None if running else {"zone": f"z{number % 3}"},
        )
        held = [places.pop() for _ in range(50 * running)]
        blocks = [held[: scale.min], *([node] for node in held[scale.min :])] * running
        claims.append(Claim(f"lease {number}", scale, blocks))
    return nodes, claims


def one_decision(nodes, claims):
    start = time.perf_counter()
    for claim, grant in zip(claims, allocate(nodes, claims), strict=True):
        held = [node for block in claim.held for node in block]
        requests(claim.scale, held, grant.size, nodes, [], [])
        decide(claim.scale, RunningGroup(len(held), 0, 0) if held else None, grant.size, now=60)
    return time.perf_counter() - start


if __name__ == "__main__":
    clusters = [cluster(100), cluster(1000)]
    rounds = [[one_decision(*each) for each in clusters] for _ in range(5)]
    small, large = map(statistics.median, zip(*rounds, strict=True))
    report("1,000 nodes and 100 leases", 1e3 * small, "ms")
    report("ten times both", large / small, "x", detail=f"{1e3 * large:.0f} ms")
