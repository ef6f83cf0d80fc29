"""An FSDP2 model computes with what was written to it, and its shards are where raymesh says."""

import pytest
import torch
from sharding import as_rank, piece
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard
from waiting import WAIT

from raymesh import ConfigError, Slice
from raymesh._values.pieces import region_of


def sharded_model(mesh, **options):
    """On one rank, FSDP2 still computes with a gathered copy."""
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    fully_shard(model[0], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def weights(factor):
    return {f"{layer}.weight": torch.eye(2) * factor for layer in range(2)}


@torch.no_grad()
def output(model):
    return model(torch.ones(2))[0].item()


INTOS = {
    "state_dict": lambda model: model.state_dict(),
    "parameters": lambda model: dict(model.named_parameters()),
    "data": lambda model: {name: each.data for name, each in model.named_parameters()},
    "locals": lambda model: {name: each.to_local() for name, each in model.state_dict().items()},
}


@pytest.mark.parametrize(
    "options",
    [{}, {"reshard_after_forward": False}, {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}],
    ids=["default", "never resharded", "mixed precision"],
)
def test_the_model_computes_with_each_version_and_keeps_it(deliver, options):
    with as_rank(0, 1) as mesh:
        for make in INTOS.values():
            model = sharded_model(mesh, **options)
            early = make(model)
            output(model)
            late = make(model)
            for factor, into in enumerate([late, early, late, None, early], start=2):
                got = deliver(weights(factor), into or make(model))
                assert got["1.weight"].sum().item() == 2 * factor
                assert output(model) == factor**2
            assert model.state_dict()["1.weight"].to_local().equal(torch.eye(2) * factor)


def test_a_pass_while_the_fetch_waits_doesnt_bring_the_old_weights_back(local_mesh):
    (me,) = local_mesh.group("a")
    with as_rank(0, 1) as mesh:
        model, other = (sharded_model(mesh, reshard_after_forward=False) for _ in range(2))
        fetching = me.fetch("w", into=model.state_dict())
        output(model), output(other)
        me.publish("w", weights(3)).result(WAIT)
        fetching.result(WAIT)
        assert output(model) == 9
        me.fetch("w", into=model.state_dict()).result(WAIT)
        assert type(other[1].weight) is nn.Parameter, "another model keeps its gathered copy"


def test_a_rank_whose_shard_is_empty_gathers_anew_with_the_others(ends):
    with as_rank(3, 4) as mesh:
        model = sharded_model(mesh)
        into = model.state_dict()
        output(model)
        ends.pass_on(weights(2), into=into)
        assert model[1].weight.to_local().shape == (0, 2)


def test_a_part_of_a_gathered_copy_is_refused(ends):
    with as_rank(0, 1) as mesh:
        model = sharded_model(mesh)
        output(model)
        gathered = model[1].weight.detach()
        for into in (gathered[:1], gathered.T, Slice(gathered, (0, 0), (4, 2))):
            with pytest.raises(ConfigError, match=r"gathered copy.*state_dict\(\)"):
                ends.recv(into=into)


def rows_of(tensor):
    return [row for run in region_of(tensor).runs[0] for row in range(*run)]


@pytest.mark.parametrize(
    ("rows", "shape", "inner"),
    [
        (50257, (4, 2), Shard(0)),
        (13, (2, 2), Shard(0)),
        (18, (3, 4), Shard(0)),
        (11, (2, 4), Shard(0)),
        (24, (2, 2), _StridedShard(0, split_factor=3)),
    ],
)
def test_fsdp2_over_tensor_parallelism_holds_the_rows_of_its_region(rows, shape, inner):
    whole = torch.arange(float(rows))[:, None]
    for rank in range(shape[0] * shape[1]):
        with as_rank(rank, shape[0] * shape[1]):
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
            layer = nn.Linear(1, rows, bias=False)
            layer.weight = nn.Parameter(piece(whole, mesh["tp"], inner))
            weight = fully_shard(layer, mesh=mesh["dp"]).state_dict()["weight"]
            by_hand = piece(whole, mesh, *weight.placements)
            for tensor in (weight, by_hand)[: 2 if rows > 1000 else 1]:
                assert rows_of(tensor) == tensor.to_local()[:, 0].tolist()
            assert region_of(torch.zeros_like(weight)) == region_of(weight)
