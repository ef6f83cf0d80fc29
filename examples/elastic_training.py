"""DDP training that loses a node, gains another, and ends with the weights of an undisturbed run.

    python examples/elastic_training.py

`train` is the part to copy. The rest plays a three-node cluster on this machine.
"""

import time

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import raymesh
from raymesh.testing import Cluster

ROWS, GLOBAL_BATCH, STEPS = 960, 48, 120


def dataset():
    features = torch.randn(ROWS, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return features, features[:, :1].sin() + features[:, 1:2] * features[:, 2:3]


def train(pause_by_size):
    """Entered on every member at the start, and again after each resize or loss."""
    me = raymesh.context()
    me.init_process_group()
    features, targets = dataset()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).double()
    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    state = raymesh.State(model=parallel, optimizer=optimizer, step=0)
    me.restore(into=state)
    batches = raymesh.Batches(ROWS, GLOBAL_BATCH)
    while state.step < STEPS:
        rows = batches[state.step]
        loss = (parallel(features[rows]) - targets[rows]).square().mean()
        optimizer.zero_grad()
        # DDP averages over the ranks. This makes that the mean over the batch, however it splits.
        (loss * batches.weight(state.step)).backward()
        optimizer.step()
        state.step += 1
        me.commit(state, metrics={"step": state.step, "size": me.size})
        time.sleep(pause_by_size.get(me.size, 0))
    with torch.no_grad():
        return model.state_dict(), (model(features) - targets).square().mean().item()


class Weather:
    """Watches the commits: kills a node early on, and adds one once the group has shrunk."""

    def __init__(self, cluster, victim):
        self.cluster, self.victim = cluster, victim
        self.size, self.killed, self.added = None, False, False

    def __call__(self, metrics):
        if metrics["size"] != self.size:
            self.size = metrics["size"]
            print(f"step {metrics['step']} ran on {self.size} members")
        if not self.killed and self.size == 3 and metrics["step"] >= 10:
            print("killing a node")
            self.cluster.kill_node(self.victim)
            self.killed = True
        elif self.killed and not self.added and self.size == 2:
            print("adding a node")
            self.cluster.add_node(num_cpus=1)
            self.added = True


def main():
    with Cluster(num_cpus=1) as cluster:
        nodes = [cluster.add_node(num_cpus=1) for _ in range(2)]
        with raymesh.start(cluster.address) as mesh:
            expected, _ = mesh.run(train, scale=1, args=({},)).result()[0]
            weights, loss = mesh.run(
                train,
                scale=raymesh.Scale(2, 3, resize_interval=1),
                args=({3: 0.03, 2: 1.0},),  # so small a model would be done before a node starts
                on_commit=Weather(cluster, nodes[0]),
            ).result()[0]
    difference = max((weights[name] - expected[name]).abs().max().item() for name in expected)
    print(f"final loss: {loss:.3f}")
    print(f"largest difference from the undisturbed weights: {difference:.1e}")


if __name__ == "__main__":
    main()
