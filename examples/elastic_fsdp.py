"""FSDP2 training that commits its shards, and goes on at whatever size the cluster allows.

    python examples/elastic_fsdp.py [--steps 100] [--checkpoint-dir DIR] [--output FILE]

It uses the cluster in RAY_ADDRESS, or else this machine. Kill a member or a node, add one, or kill
the script and run it again with the same directory: it ends with the same weights, to rounding.
"""

import argparse

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import raymesh

GLOBAL_BATCH, COMMIT_EVERY = 48, 5


def new_model():
    torch.manual_seed(0)
    layers = nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
    return nn.Sequential(*layers).double()


def new_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995)


def take_step(model, optimizer, scheduler, step, rank=0, size=1, device="cpu"):
    """The global batch depends on the step alone, never on the group's size."""
    generator = torch.Generator().manual_seed(step)
    batch = torch.randn(GLOBAL_BATCH, 8, dtype=torch.float64, generator=generator)
    features = batch[rank::size].to(device)
    targets = features[:, :1].sin() + features[:, 1:2] * features[:, 2:3]
    squares = (model(features) - targets).square()
    # FSDP averages over the ranks. This makes that the mean over the batch, however it splits.
    (squares.sum() * size / GLOBAL_BATCH).backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    return squares.mean().item()


def train(steps):
    """Entered on every member at the start, and again after each resize or loss."""
    me = raymesh.context()
    me.init_process_group()
    model = fully_shard(new_model(), mesh=init_device_mesh(me.device.type, (me.size,)))
    optimizer, scheduler = new_optimizer(model)
    state = raymesh.State(model=model, optimizer=optimizer, scheduler=scheduler, step=0)
    me.restore(into=state)
    while state.step < steps:
        loss = take_step(model, optimizer, scheduler, state.step, me.rank, me.size, me.device)
        state.step += 1
        if state.step % COMMIT_EVERY == 0 or me.resize_pending():
            me.commit(state, (state.step, me.size, loss), wait=False)
    return {name: weight.full_tensor().cpu() for name, weight in model.state_dict().items()}


def show(metrics):
    print("step {} is safe, on {} members: loss {:.3f}".format(*metrics), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoint-dir", help="one that all nodes share")
    parser.add_argument("--output", help="a file for the final weights")
    options = parser.parse_args()
    with raymesh.start(name="elastic-fsdp") as mesh:
        weights = mesh.run(
            train,
            # Spread, since only a commit on two nodes outlives one of them.
            scale=raymesh.Scale(2, 3, placement="spread", resize_interval=1),
            args=(options.steps,),
            checkpoint_dir=options.checkpoint_dir,
            on_commit=show,
        ).result()[0]
    if options.output:
        torch.save(weights, options.output)


if __name__ == "__main__":
    main()
