"""DTensors and slices in messages, calls and commits."""

import pickle
import random

import pytest
import torch
from sharding import as_rank, piece
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
)
from torch.distributed.tensor.placement_types import _StridedShard
from waiting import WAIT

from raymesh import ConfigError, Slice
from raymesh._commits.pickled_state import load_state
from raymesh._values.pieces import region_of
from raymesh._values.serialize import deserialize, serialize

WHOLE = torch.arange(24.0).view(8, 3)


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
        stored_by_the_first_release = pickle.dumps(value)
        for _ in range(4):
            ends.send(value).result(WAIT)
    assert torch.equal(ends.recv(into=torch.zeros(8, 3)).result(WAIT), WHOLE)
    with as_rank(1, 2) as mesh:
        rows = piece(0 * WHOLE, mesh, Shard(0))
        assert ends.recv(into=rows).result(WAIT) is rows and torch.equal(rows.to_local(), WHOLE[4:])
        into = piece(0 * WHOLE, mesh, Replicate())
        assert torch.equal(ends.recv(into=into).result(WAIT).to_local(), WHOLE)
        got = [ends.recv().result(WAIT), load_state(stored_by_the_first_release)]
        for each in got:
            assert torch.equal(each.redistribute(placements=[Shard(0)]).to_local(), WHOLE[4:])


def test_a_shard_is_never_restored_as_a_whole_state():
    with as_rank(0, 2) as mesh:
        state = {"w": torch.nn.Parameter(piece(WHOLE, mesh, Shard(0)))}
        with pytest.raises(ConfigError, match="only rank 0's shard"):
            load_state(pickle.dumps(state))


def test_a_state_from_one_rank_isnt_silently_taken_for_a_shard_of_two():
    with as_rank(0, 1) as mesh:
        state = pickle.dumps(piece(WHOLE, mesh, Shard(0)))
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


@pytest.mark.parametrize("rows", [8, 200_000], ids=["pushed", "pulled"])
def test_a_piece_is_filled_from_any_message_that_holds_its_region(ends, rows):
    whole = torch.rand(rows, 6)
    fused = torch.zeros(4, 5)
    into = {
        "a": Slice(fused[:, :2], (1, 3), whole.shape),
        "b": Slice(fused[:3, 2:], (4, 2), whole.shape),
        "step": 0,
    }
    sent = {"a": whole.T.contiguous().T, "b": Slice(whole[2:, 1:], (2, 1), whole.shape), "step": 5}
    got = ends.pass_on(sent, into=into)
    assert got == into | {"step": 5}
    assert torch.equal(fused[:, :2], whole[1:5, 3:5]) and not fused[3, 2:].any()
    assert torch.equal(fused[:3, 2:], whole[4:7, 2:5])


def test_a_slice_arrives_as_one_and_fills_only_what_it_holds(ends):
    ends.send({"w": Slice(WHOLE[2:4].numpy(), (2, 0), (8, 3))}).result(WAIT)
    for offsets, shape in [((3, 0), (8, 3)), ((2, 0), (9, 3))]:
        into = Slice(torch.zeros(2, 3).numpy(), offsets, shape)
        with pytest.raises(ConfigError, match=r"\['w'\] the message has the piece \[2:4, 0:3\]"):
            ends.recv(into={"w": into}).result(WAIT)
        assert not into.tensor.any()
    got = ends.recv().result(WAIT)["w"]
    assert (got.tensor.tolist(), got.offsets, got.shape) == (WHOLE[2:4].tolist(), (2, 0), (8, 3))


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (Slice(WHOLE, (1, 0), (8, 3)), "outside its whole"),
        (Slice(WHOLE, (-1, 0), (9, 3)), "outside its whole"),
        (Slice(WHOLE, (0,), (8, 3)), "number of axes"),
        (Slice(WHOLE, (0.5, 0), (9, 3)), "whole number"),
        (Slice(WHOLE, 0, 8), "whole number"),
        (Slice([1, 2], (0,), (2,)), "holds a list"),
    ],
)
def test_a_bad_slice_is_refused_by_its_key(ends, bad, problem):
    with pytest.raises(ConfigError, match=rf"value\['w'\] .*{problem}"):
        ends.send({"w": bad})
    with pytest.raises(ConfigError, match=rf"into\['w'\] .*{problem}"):
        ends.recv(into={"w": bad})
