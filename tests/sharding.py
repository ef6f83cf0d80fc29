"""One process plays each rank in turn, on torch's process group without a network."""

import contextlib

import torch
import torch.distributed as dist
from torch.distributed.tensor import distribute_tensor, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from raymesh._member import torch_state


@contextlib.contextmanager
def as_rank(rank, *shape):
    dist.init_process_group(
        "fake", rank=rank, world_size=torch.Size(shape).numel(), store=FakeStore()
    )
    try:
        yield init_device_mesh("cpu", shape)
    finally:
        dist.destroy_process_group()
        torch_state.forget_groups()


def piece(whole, mesh, *placements):
    return distribute_tensor(whole.clone(), mesh, placements, src_data_rank=None)
