"""What a task costs in a `TaskOwner`'s group, against a bare one of asyncio's. Needs no Ray."""

import asyncio
import contextvars
import statistics
import time

from raymesh._tasks import TaskOwner

TASKS, RUNS = 2000, 15


async def microseconds(start):
    began = time.perf_counter()
    for _ in range(TASKS):
        await start(asyncio.sleep(0))
    return (time.perf_counter() - began) / TASKS * 1e6


async def main():
    loop = asyncio.get_running_loop()
    owner = TaskOwner(loop, print)
    owner.start(asyncio.Event().wait())  # Keeps its group open, as an endpoint's is.
    ways = {
        "bare": lambda work: loop.create_task(work, context=contextvars.Context()),
        "in a group": owner.launch,
    }
    runs = [[await microseconds(start) for start in ways.values()] for _ in range(RUNS)]
    for name, times in zip(ways, zip(*runs, strict=True), strict=True):
        print(f"{name}: {statistics.median(times):.0f} µs")
    owner.close()
    await owner.wait_until_idle()


if __name__ == "__main__":
    asyncio.run(main())
