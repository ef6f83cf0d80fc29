"""Trainers fit a small transformer with DDP, while rollout workers sample from each new version.

    python examples/weight_sync.py

The task is counting: after each token comes the next. The rollouts get better as versions arrive.
"""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import raymesh

VOCABULARY, LENGTH, WIDTH = 32, 12, 32
VERSIONS, STEPS_PER_VERSION = 8, 6


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        return self.head(self.block(self.embed(tokens), mask, is_causal=True))


class Trainer:
    def __init__(self):
        self.policy = Policy().to(raymesh.context().device)

    def train(self):
        me = raymesh.context()
        me.init_process_group()
        model = DistributedDataParallel(self.policy)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        torch.manual_seed(me.rank)
        for _ in range(VERSIONS):
            for _ in range(STEPS_PER_VERSION):
                first = torch.randint(VOCABULARY, (16, 1))
                tokens = ((first + torch.arange(LENGTH + 1)) % VOCABULARY).to(me.device)
                loss = nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            if me.rank == 0:
                # This takes a snapshot, so training goes on while the readers copy it.
                me.publish("policy", self.policy.state_dict()).result()


class Rollout:
    def __init__(self):
        self.policy = Policy().to(raymesh.context().device)

    def follow(self):
        """Samples from the newest version until the last. Returns the score of each one seen."""
        me = raymesh.context()
        scores, version = {}, 0
        while version < VERSIONS:
            newest = me.fetch("policy", into=self.policy.state_dict(), min_version=version + 1)
            version = newest.result().version
            scores[version] = self.sample(me.device)
        return scores

    @torch.no_grad()
    def sample(self, device):
        tokens = torch.randint(VOCABULARY, (64, 1), device=device)
        for _ in range(LENGTH):
            odds = self.policy(tokens)[:, -1].softmax(-1)
            tokens = torch.cat([tokens, odds.multinomial(1)], dim=1)
        return (tokens.diff() % VOCABULARY == 1).float().mean().item()


def main():
    scale = raymesh.Scale(2, cpus=0.25)  # add gpus=1 on a cluster that has them
    with raymesh.start() as mesh:
        starting = mesh.spawn(Trainer, scale=scale, name="trainers")
        rollouts = mesh.spawn(Rollout, scale=scale, name="rollouts").result()
        trainers = starting.result()

        following = rollouts.call(Rollout.follow)
        trainers.call(Trainer.train).result()
        for rank, scores in enumerate(following.result()):
            for version, score in scores.items():
                print(f"rollout {rank}, version {version}: {score:.0%} of the tokens are right")


if __name__ == "__main__":
    main()
