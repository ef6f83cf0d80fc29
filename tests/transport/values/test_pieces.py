"""DTensors. One process plays each rank in turn, on torch's process group without a network."""

import contextlib
import pickle
import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore
from waiting import WAIT

from raymesh import ConfigError
from raymesh._member import torch_state
from raymesh.transport._values.pieces import region_of
from raymesh.transport._values.serialize import deserialize, serialize
from raymesh.transport._values.stored_state import dump_state, load_state

WHOLE = torch.arange(24.0).view(8, 3)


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


@pytest.mark.parametrize("seed", range(25))
def test_a_region_names_the_elements_that_torch_puts_there(seed):
    chance = random.Random(seed)
    shape = [chance.randint(1, 3) for _ in range(chance.randint(1, 3))]
    whole = torch.rand(chance.randint(1, 9), chance.randint(1, 9))
    choices = [Replicate(), Shard(0), Shard(1), _StridedShard(0, split_factor=2)]
    placements = [chance.choice(choices) for _ in shape]
    with as_rank(chance.randrange(torch.Size(shape).numel()), *shape) as mesh:
        tensor = piece(whole, mesh, *placements)
        region = region_of(tensor)
    expected = whole
    for axis, runs in enumerate(region.runs if region else ()):
        indices = [index for run in runs for index in range(*run)]
        expected = expected.index_select(axis, torch.tensor(indices, dtype=torch.long))
    assert torch.equal(tensor._local_tensor, expected)


def test_only_the_same_region_is_filled_and_nothing_else_is_consumed(ends):
    with as_rank(1, 4) as mesh:
        ends.send({"w": piece(WHOLE, mesh, Shard(0))}).result(WAIT)
        others = [piece(torch.zeros(9, 3), mesh, Shard(0)), torch.zeros(2, 3)]
        others.append(DTensor.from_local(torch.zeros(2, 3), mesh, [Partial()]))
    with pytest.raises(ConfigError, match=r"\[2:4, 0:3\] of \[8, 3\]"):
        ends.recv().result(WAIT)
    with as_rank(2, 2, 2) as mesh:
        others.append(piece(0 * WHOLE, mesh, Shard(0), Shard(0)))
        for into in [None, *({"w": other} for other in others)]:
            with pytest.raises(ConfigError, match=r"\[2:4, 0:3\] of \[8, 3\]"):
                ends.recv(into=into).result(WAIT)
        assert not any(getattr(other, "_local_tensor", other).any() for other in others)
        # As FSDP2 cuts on top of tensor parallelism.
        into = torch.nn.Parameter(
            piece(0 * WHOLE, mesh, _StridedShard(0, split_factor=2), Shard(0))
        )
        into.refill = print
        assert ends.recv(into={"w": into}).result(WAIT)["w"] is into
        assert torch.equal(into.to_local(), WHOLE[2:4]) and into.refill is print


def test_a_piece_arrives_without_into_where_it_belongs(ends):
    with as_rank(1, 2, 2) as mesh:
        ends.send(piece(WHOLE, mesh, Replicate(), Shard(0))).result(WAIT)
    with as_rank(3, 2, 2):
        got = ends.recv().result(WAIT)
        assert tuple(got.device_mesh.get_coordinate()) == (1, 1)
        assert torch.equal(got.to_local(), WHOLE[4:])


def test_a_whole_dtensor_travels_and_is_cut_for_its_new_rank(ends):
    with as_rank(0, 2) as mesh:
        value = piece(WHOLE, mesh, Replicate())
        state = dump_state(value, pickle.Pickler)
        stored_by_the_first_release = pickle.dumps(value)
        for _ in range(3):
            ends.send(value).result(WAIT)
    assert torch.equal(ends.recv(into=torch.zeros(8, 3)).result(WAIT), WHOLE)
    with as_rank(1, 2) as mesh:
        with pytest.raises(ConfigError, match="a whole tensor and `into` the piece"):
            ends.recv(into=piece(0 * WHOLE, mesh, Shard(0))).result(WAIT)
        into = piece(0 * WHOLE, mesh, Replicate())
        assert torch.equal(ends.recv(into=into).result(WAIT).to_local(), WHOLE)
        got = [ends.recv().result(WAIT), *map(load_state, [state, stored_by_the_first_release])]
        for each in got:
            assert torch.equal(each.redistribute(placements=[Shard(0)]).to_local(), WHOLE[4:])


def test_a_shard_is_neither_committed_nor_restored():
    with as_rank(0, 2) as mesh:
        state = {"w": torch.nn.Parameter(piece(WHOLE, mesh, Shard(0)))}
        with pytest.raises(ConfigError, match=r"only the piece \[0:4, 0:3\].*full_tensor"):
            dump_state(state, pickle.Pickler)
        with pytest.raises(ConfigError, match="only rank 0's shard"):
            load_state(pickle.dumps(state))


def test_a_state_from_one_rank_isnt_silently_taken_for_a_shard_of_two():
    with as_rank(0, 1) as mesh:
        state = dump_state(piece(WHOLE, mesh, Shard(0)), pickle.Pickler)
    for rank in range(2):
        with as_rank(rank, 2) as mesh, pytest.raises((RuntimeError, ValueError), match=r"(?i)mesh"):
            piece(0 * WHOLE, mesh, Shard(0)).copy_(load_state(state))


def test_a_call_may_carry_every_piece_but_only_its_own_mixes_with_a_members_tensors():
    packed = []
    for rank in range(2):
        with as_rank(rank, 2) as mesh:
            state = [piece(WHOLE, mesh, Replicate()), piece(WHOLE, mesh, Shard(0))]
            packed.append(serialize(state, pickle.Pickler, ()))
    in_the_driver = [deserialize(each, foreign_pieces=True) for each in packed]
    with as_rank(1, 2) as mesh:
        (whole, other), (_, own) = deserialize(
            serialize(in_the_driver, pickle.Pickler, ()), foreign_pieces=True
        )
        assert torch.equal(torch.cat([other.to_local(), own.to_local()]), WHOLE)
        assert str(region_of(other)) == "the piece [0:4, 0:3] of [8, 3]"
        for right in (own, whole):
            assert torch.equal(piece(0 * WHOLE, mesh, Shard(0)).copy_(right).to_local(), WHOLE[4:])
        with pytest.raises((RuntimeError, ValueError), match=r"(?i)mesh"):
            piece(0 * WHOLE, mesh, Shard(0)).copy_(other)
        with pytest.raises(RuntimeError, match="another rank's piece"):
            other.full_tensor()
