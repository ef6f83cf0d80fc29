"""The time that the coordinator's core takes on large simulated clusters. It needs no Ray cluster.

Each node has room for four members, and one is spare. An episode counts every step from its first
event until the groups have settled, apart from those that an idle mesh takes too. The garbage
collector is paused, since most objects are the simulator's.
"""

import sys
from pathlib import Path

from benchmarks._figures import median_of_each, report_times
from raymesh import Scale
from raymesh._collector import collector_paused
from raymesh._control.core import events
from raymesh._messages import Renewal

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from simulator.ray_model import DETECTION_SECONDS
from simulator.uniform_cluster import start_uniform_cluster
from simulator.world import World

QUICK = {"nodes": (10, 20), "runs": 1}
LAYOUTS = {
    "Two fixed groups": lambda members: [Scale(members // 2)] * 2,
    "One elastic group": lambda members: [Scale(1, members)],
    "Elastic groups of 40": lambda members: [
        Scale(10, 40, priority=number % 3) for number in range(members // 40)
    ],
}


class Timer:
    def __init__(self, world):
        self.world = world
        self.longest = 0.0
        self._rested_at = 0.0
        self.reset()
        world.observers.append(self._observe)

    def reset(self):
        self.busy = self.routine = 0.0
        self.idle_passes = []

    def _observe(self, event, instructed):
        seconds, state = self.world.step_seconds, self.world.state
        has_rebalanced, self._rested_at = state.rested_at != self._rested_at, state.rested_at
        news = event.message if isinstance(event, events.Received) else event
        is_periodic = isinstance(
            news, events.Pass | events.HeartbeatHeard | events.NodesRead | Renewal
        )
        if is_periodic and not has_rebalanced and len(instructed) <= 1:
            self.routine += seconds
            self.idle_passes += [seconds] * isinstance(event, events.Pass)
        else:
            self.busy += seconds
        self.longest = max(self.longest, seconds)


def measure(nodes, layout):
    world = World(seed=0)
    ray, driver, workers = start_uniform_cluster(world, nodes + 1)
    timer = Timer(world)

    def episode(seconds, is_over):
        timer.reset()
        world.run(seconds)
        while not is_over():
            assert world.now < 3600, "it never settles"
            world.run(1)
        return timer.busy

    def are_full():
        ranks = [each for group in groups for each in group.ranks if each.process.alive]
        return len(ranks) == 4 * nodes

    groups = [driver.spawn(scale, 1.0) for scale in LAYOUTS[layout](4 * nodes)]
    times = {"all members arrive": episode(1, are_full)}
    world.run(15)
    episode(10, are_full)
    times["the longest idle pass"] = max(timer.idle_passes)
    times["an idle second"] = (timer.routine + timer.busy) / 10
    world.kill_coordinator()
    world.run(world.downtime / 2)
    times["learning its state"] = episode(5, lambda: world.state.learning.is_over)
    assert len(world.state.members) == 4 * nodes
    world.run(15)
    ray.kill(next(node for node in workers if node.groups))
    times["one node dies"] = episode(DETECTION_SECONDS + 5, are_full)
    for node in workers[1::2]:
        ray.kill(node)
    times["half the nodes die"] = episode(DETECTION_SECONDS + 15, lambda: not world.state.unhealthy)
    assert len(world.state.members) <= 4 * sum(node.listed for node in workers)
    times["the longest step"] = timer.longest
    return times


def run(*, nodes=(1000, 10_000), runs=3):
    for layout in LAYOUTS:
        results = {size: [] for size in nodes}
        for size in nodes * runs:
            with collector_paused():
                results[size].append(measure(size, layout))
        columns = {f"{size:,} nodes": median_of_each(each) for size, each in results.items()}
        smallest = f"{min(nodes):,} nodes"
        for figure in columns[smallest]:
            times = {name: column[figure] for name, column in columns.items()}
            report_times(f"{layout}, {figure}", times, against=smallest)
