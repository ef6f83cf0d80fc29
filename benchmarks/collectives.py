"""`barrier`, a small `all_gather` and a small `broadcast`, from async and from plain methods.

They take turns with Gloo's barrier. A figure is the time of one among --batch in a row.
`relays` has a large broadcast between hosts.
"""

import raymesh
from benchmarks._figures import medians, report, timed

QUICK = {"members": 2, "batch": 5, "seconds": 0.01}
OPERATIONS = {
    # Each gives its future, and the result that it must have.
    "barrier": lambda me: (me.barrier(), None),
    "all_gather": lambda me: (me.all_gather(me.rank), list(range(me.size))),
    "broadcast": lambda me: (me.broadcast("small" if me.rank == 0 else None), "small"),
}


class Rank:
    def __init__(self):
        raymesh.context().init_process_group()

    def plain(self, operation, count):
        for _ in range(count):
            future, expected = operation(raymesh.context())
            assert future.result() == expected

    async def awaiting(self, operation, count):
        for _ in range(count):
            future, expected = operation(raymesh.context())
            assert await future == expected

    def gloo_barriers(self, count):
        import torch.distributed as dist

        for _ in range(count):
            dist.barrier()


def run(mesh, *, members=8, batch=200, seconds=3.0):
    def call(*args):
        group.call(*args, batch).result()

    ways = {"Gloo's barrier": timed(call, Rank.gloo_barriers)}
    for name, operation in OPERATIONS.items():
        ways[f"{name}, plain"] = timed(call, Rank.plain, operation)
        ways[f"{name}, async"] = timed(call, Rank.awaiting, operation)
    with mesh.spawn(Rank, scale=members).result() as group:
        for name, median in medians(ways, seconds).items():
            report(name, 1e3 * median / batch, "ms")
