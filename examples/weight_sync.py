"""FSDP2 trainers fit a small model, while a tensor-parallel engine samples from each new version.

    python examples/weight_sync.py

The task is counting: after each token comes the next. The rollouts get better as versions arrive.
The trainers cut every weight by rows, and the engine cuts some by columns and keeps others whole.
"""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import raymesh

VOCABULARY, LENGTH, WIDTH = 32, 12, 32
VERSIONS, STEPS_PER_VERSION = 8, 4


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        return self.head(hidden + self.down(self.up(hidden).relu()))


def device_mesh():
    me = raymesh.context()
    me.init_process_group()
    return init_device_mesh(me.device.type, (me.size,))


class Trainer:
    def train(self):
        me = raymesh.context()
        policy = fully_shard(Policy(), mesh=device_mesh())
        optimizer = torch.optim.Adam(policy.parameters(), lr=0.005)
        torch.manual_seed(me.rank)
        for _ in range(VERSIONS):
            for _ in range(STEPS_PER_VERSION):
                first = torch.randint(VOCABULARY, (16, 1))
                tokens = ((first + torch.arange(LENGTH + 1)) % VOCABULARY).to(me.device)
                loss = nn.functional.cross_entropy(policy(tokens[:, :-1]).mT, tokens[:, 1:])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            # Each rank takes a snapshot of its shards, so training goes on while the engine reads.
            me.publish("policy", policy.state_dict(), together=True, dtype=torch.bfloat16).result()


class Engine:
    def follow(self):
        """Samples from the newest version until the last. Returns the score of each one seen."""
        me = raymesh.context()
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        policy = parallelize_module(Policy().to(me.device, torch.bfloat16), device_mesh(), plan)
        torch.manual_seed(0)  # The ranks of one engine sample the same tokens.
        scores, version = {}, 0
        while version < VERSIONS:
            into = policy.state_dict()
            newest = me.fetch("policy", into=into, min_version=version + 1, together=True)
            version = newest.result().version
            scores[version] = sample(policy, me.device)
        return scores


@torch.no_grad()
def sample(policy, device):
    tokens = torch.randint(VOCABULARY, (64, 1), device=device)
    for _ in range(LENGTH):
        odds = policy(tokens[:, -1]).float().softmax(-1)
        tokens = torch.cat([tokens, odds.multinomial(1)], dim=1)
    return (tokens.diff() % VOCABULARY == 1).float().mean().item()


def main():
    scale = raymesh.Scale(2, cpus=0.25)  # add gpus=1 on a cluster that has them
    with raymesh.start() as mesh:
        starting = mesh.spawn(Trainer, scale=scale, name="trainers")
        engine = mesh.spawn(Engine, scale=scale, name="engine").result()
        trainers = starting.result()

        following = engine.call(Engine.follow)
        trainers.call(Trainer.train).result()
        for rank, scores in enumerate(following.result()):
            for version, score in scores.items():
                print(f"rollout {rank}, version {version}: {score:.0%} of the tokens are right")


if __name__ == "__main__":
    main()
