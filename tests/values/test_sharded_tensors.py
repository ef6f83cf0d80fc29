"""torch's `ShardedTensor`s are pieces, with any number of shards on a rank."""

import pytest
import torch
from local_mesh import publish_together
from sharding import as_rank
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from waiting import WAIT

from raymesh import ConfigError, Slices

pytestmark = pytest.mark.filterwarnings("ignore:.*ShardedTensor")

WHOLE = torch.arange(28.0).view(7, 4)


def shards_of(whole, rank, owners, axis=0):
    """`owners` has the rank that holds each chunk."""
    with as_rank(rank, 3):
        spec = ChunkShardingSpec(axis, [f"rank:{owner}/cpu" for owner in owners])
        tensor = sharded_tensor.zeros(spec, whole.shape)
    for shard in tensor.local_shards():
        start = shard.metadata.shard_offsets[axis]
        shard.tensor.copy_(whole.narrow(axis, start, shard.tensor.shape[axis]))
    return tensor


def local(tensor):
    return [shard.tensor.tolist() for shard in tensor.local_shards()]


@pytest.mark.parametrize("owners", [[1, 0], [0, 1, 0], [1, 2]], ids=["one", "two", "none"])
def test_its_shards_are_filled_whichever_way_the_value_comes(deliver, owners):
    tensor = shards_of(torch.zeros_like(WHOLE), 0, owners)
    value = deliver({"w": WHOLE, "step": 2}, {"w": tensor, "step": 0})
    assert value["w"] is tensor and value["step"] == 2
    assert local(tensor) == local(shards_of(WHOLE, 0, owners))


@pytest.mark.parametrize("make", [dict, iter], ids=["dictionary", "iterator"])
def test_the_ranks_shards_make_a_whole_that_can_be_cut_in_another_way(local_mesh, make):
    ranks = local_mesh.group("a", "a", "a")
    values = [make([("w", shards_of(WHOLE, rank, [0, 2, 0]))]) for rank in range(3)]
    publish_together(ranks, "w", values)
    assert torch.equal(ranks[1].fetch("w").result(WAIT).value["w"], WHOLE)
    columns = shards_of(torch.zeros_like(WHOLE), 1, [0, 1], axis=1)
    ranks[1].fetch("w", into={"w": columns}).result(WAIT)
    assert local(columns) == [WHOLE[:, 2:].tolist()]


def test_a_message_has_its_slices_and_fills_only_their_regions(ends):
    ends.send(shards_of(WHOLE, 1, [0, 1]))
    with pytest.raises(ConfigError, match="only filled from the same region"):
        ends.recv(into=shards_of(WHOLE, 0, [0, 1])).result(WAIT)
    got = ends.recv().result(WAIT)
    assert isinstance(got, Slices) and [each.offsets for each in got.slices] == [(4, 0)]
    assert torch.equal(got.slices[0].tensor, WHOLE[4:])
