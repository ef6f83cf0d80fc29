"""Any layout to any layout, within a host and between hosts."""

import copy
import random
import re
from collections import OrderedDict
from functools import partial

import numpy
import pytest
import torch
from local_mesh import failures, publish_together, results
from sharding import as_rank, piece
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DeviceMesh,
    DTensor,
    Partial,
    Replicate,
    Shard,
    init_device_mesh,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from waiting import WAIT

from raymesh import ConfigError, Slice

WHOLE = torch.arange(24.0).view(8, 3)
either_host = pytest.mark.parametrize("host", ["a", "b"], ids=["near", "far"])


def rows(start, stop, whole=WHOLE):
    return Slice(whole[start:stop].clone(), (start, 0), whole.shape)


def on_each_rank(shape, make):
    values = []
    for rank in range(torch.Size(shape).numel()):
        with as_rank(rank, *shape) as mesh:
            values.append(make(mesh))
    return values


def assert_same_pieces(got, expected):
    assert got.keys() == expected.keys()
    for name, tensor in expected.items():
        ours, theirs = (getattr(each, "_local_tensor", each) for each in (got[name], tensor))
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs), name


@pytest.mark.parametrize("seed", range(12))
def test_dtensors_go_from_any_mesh_to_any_other(local_mesh, seed):
    chance = random.Random(seed)
    shapes = [(), (1,), (0, 3), (5, 7), (2, 3, 4), (701, 403)]
    wholes = {str(shape): torch.rand(shape) for shape in shapes}

    def layout():
        shape = [chance.randint(1, 2 + axis) for axis in range(chance.randint(1, 2))]
        placements = {}
        for name, whole in wholes.items():
            choices = [Replicate(), *map(Shard, range(whole.ndim))]
            choices += [_StridedShard(0, split_factor=2)] * (whole.numel() > 1)
            placements[name] = [chance.choice(choices) for _ in shape]
        values = on_each_rank(
            shape, lambda mesh: {n: piece(w, mesh, *placements[n]) for n, w in wholes.items()}
        )
        return local_mesh.group(*(chance.choice("abc") for _ in values)), values

    (trainers, published), (engine, expected) = layout(), layout()
    intos = copy.deepcopy(expected)
    for into in intos:
        for tensor in into.values():
            tensor._local_tensor.zero_()
    publish_together(trainers, "w", published)
    got = results(
        me.fetch("w", into=into, together=True) for me, into in zip(engine, intos, strict=True)
    )
    for fetched, into, pieces in zip(got, intos, expected, strict=True):
        assert fetched.value is into
        assert_same_pieces(into, pieces)
    for options in ({}, {"copy": False}):
        whole = engine[0].fetch("w", **options).result(WAIT).value
        assert {type(each) for each in whole.values()} == {torch.Tensor}
        assert_same_pieces(whole, wholes)


@pytest.mark.parametrize("kind", ["hybrid", "over tensor parallelism"])
def test_fsdp2_on_two_axes_with_uneven_shards(local_mesh, kind):
    model = nn.Sequential(nn.Linear(6, 10), nn.Linear(10, 7), nn.BatchNorm1d(7))

    def shard(_mesh):
        mesh, own = (
            init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")),
            copy.deepcopy(model),
        )
        if kind != "hybrid":
            plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
            parallelize_module(own, mesh["tp"], plan, src_data_rank=None)
            mesh = mesh["dp"]
        return fully_shard(own, mesh=mesh).state_dict()

    trainers, (reader,) = local_mesh.group(*"aabb"), local_mesh.group("b")
    publish_together(trainers, "w", on_each_rank((4,), shard))
    value = reader.fetch("w").result(WAIT).value
    assert_same_pieces(value, model.state_dict())
    assert type(value) is OrderedDict and value._metadata == model.state_dict()._metadata


@either_host
def test_stages_hold_different_keys_and_the_lowest_rank_gives_a_plain_value(local_mesh, host):
    stages, (reader,) = local_mesh.group("a", "c", "c"), local_mesh.group(host)
    values = [
        {"model": {"first": WHOLE, "shared": WHOLE + 1}, "step": 3, "loss": None},
        {
            "model": {"shared": rows(0, 8, WHOLE + 1), "last": rows(0, 5), "name": "x"},
            "step": 4,
            "loss": {},
        },
        {"model": {"last": rows(3, 8)}},
    ]
    publish_together(stages, "w", values)
    value = reader.fetch("w").result(WAIT).value
    assert (value.pop("step"), value.pop("loss"), value["model"].pop("name")) == (3, {}, "x")
    assert_same_pieces(value["model"], {"first": WHOLE, "shared": WHOLE + 1, "last": WHOLE})


@either_host
def test_views_of_a_fused_tensor_pull_only_their_regions(local_mesh, host):
    wholes = {name: torch.rand(1024, 512) for name in "qkv"}
    trainers, (reader,) = local_mesh.group("a", "a"), local_mesh.group(host)
    halves = [{n: rows(at, at + 512, w) for n, w in wholes.items()} for at in (0, 512)]
    publish_together(trainers, "w", halves)
    fused = torch.zeros(1024, 3 * 128)
    into = {
        n: Slice(view, (0, 256), (1024, 512))
        for n, view in zip("qkv", fused.chunk(3, 1), strict=True)
    }
    version = fused._version
    assert reader.fetch("w", into=into).result(WAIT).value is into
    assert torch.equal(fused, torch.cat([whole[:, 256:384] for whole in wholes.values()], 1))
    assert fused.nbytes <= reader.received() < fused.nbytes + 10_000 and fused._version > version


@either_host
def test_tied_weights_travel_once_and_fill_tied_and_untied_tensors(local_mesh, host):
    whole = torch.rand(1000, 300)

    def tied(mesh):
        weight = piece(whole, mesh, Shard(0))
        return {"embed": weight.detach(), "head": weight.detach()}

    trainers, (reader,) = local_mesh.group("a", "a"), local_mesh.group(host)
    publish_together(trainers, "w", on_each_rank((2,), tied), dtype=torch.float64)
    value = reader.fetch("w").result(WAIT).value
    assert value["embed"].data_ptr() == value["head"].data_ptr()
    assert reader.received() < 8 * whole.numel() + 10_000
    one, other, both = (torch.zeros_like(whole).double() for _ in range(3))
    for into in ({"embed": one, "head": other}, {"embed": both, "head": both.detach()}):
        reader.fetch("w", into=into).result(WAIT)
        assert_same_pieces(into, dict.fromkeys(value, whole.double()))


@either_host
@pytest.mark.parametrize("options", [{}, {"copy": False}], ids=["copied", "mapped"])
def test_strides_classes_and_ties_of_any_shape_arrive(local_mesh, host, options):
    weight = nn.Parameter(torch.rand(60, 50, 10, 10).to(memory_format=torch.channels_last))
    weight.scale = torch.tensor(2.0)
    matrix = torch.rand(5, 4)
    value = {"weight": weight, "m": matrix, "t": matrix.T, "flat": matrix.view(-1)}
    value |= {"gaps": matrix[::2], "conjugate": torch.tensor([1 + 2j]).conj()}
    others = {"sparse": torch.eye(3).to_sparse(), "array": numpy.arange(6).reshape(2, 3).T}
    publisher, reader = local_mesh.group("a", host)
    publisher.publish("w", [value, others, {matrix}]).result(WAIT)
    got, got_others, (unnamed,) = reader.fetch("w", **options).result(WAIT).value
    assert_same_pieces(got, value)
    assert (
        got["m"].data_ptr() == got["t"].data_ptr() == got["flat"].data_ptr() and unnamed is got["m"]
    )
    assert type(got["weight"]) is nn.Parameter and got["weight"].stride() == weight.stride()
    assert got["weight"].scale == 2 and torch.equal(got_others["sparse"].to_dense(), torch.eye(3))
    assert numpy.array_equal(got_others["array"], others["array"])


@either_host
def test_dtype_and_cast_convert_floating_point_tensors_only(local_mesh, host):
    value = {"w": torch.rand(3000, 3000).T, "scalar": torch.tensor(1 / 3), "ids": torch.arange(5)}
    publisher, reader = local_mesh.group("a", host)
    publisher.publish("w", value, dtype=torch.bfloat16).result(WAIT)
    expected = {n: t.bfloat16() if t.is_floating_point() else t for n, t in value.items()}
    assert_same_pieces(reader.fetch("w").result(WAIT).value, expected)
    into = {
        "w": torch.zeros(3000, 3000),
        "scalar": torch.tensor(0.0).half(),
        "ids": torch.arange(5) * 0,
    }
    with pytest.raises(ConfigError, match=r"\['w'\].*bfloat16.*float32.*cast=True"):
        reader.fetch("w", into=into).result(WAIT)
    reader.fetch("w", into=into, cast=True).result(WAIT)
    assert_same_pieces(into, {name: expected[name].to(into[name].dtype) for name in into})
    with pytest.raises(ConfigError, match=r"\['ids'\].*int64.*float32"):
        reader.fetch("w", into=into | {"ids": torch.zeros(5)}, cast=True).result(WAIT)
    for bad in (torch.int8, "bfloat16", numpy.float16):
        with pytest.raises(ConfigError, match="floating-point torch dtype"):
            publisher.publish("w", value, dtype=bad)


@either_host
def test_partial_lets_the_version_have_more_and_never_less(local_mesh, host):
    publisher, reader = local_mesh.group("a", host)
    value = {
        "a": WHOLE,
        "large": {"b": torch.rand(10**6)},
        "list": [WHOLE + 1, WHOLE.to_sparse()],
        "step": 2,
    }
    publisher.publish("w", value).result(WAIT)
    into = {"a": torch.zeros(8, 3)}
    with pytest.raises(ConfigError, match=r"\['large'\]\['b'\].*partial=True"):
        reader.fetch("w", into=into).result(WAIT)
    with pytest.raises(ConfigError, match=r"`into` has a tensor at value\['c'\]"):
        reader.fetch("w", into=into | {"c": torch.zeros(1)}, partial=True).result(WAIT)
    assert not into["a"].any()
    got = reader.fetch("w", into=into, partial=True).result(WAIT).value
    assert got.pop("a") is into["a"] and got == {"large": {}, "list": [None, None], "step": 2}
    assert torch.equal(into["a"], WHOLE) and reader.received() < 10_000


def test_a_piece_that_is_published_alone_fills_only_what_it_holds(local_mesh):
    publisher, reader = local_mesh.group("a", "b")
    with as_rank(1, 2) as mesh:
        publisher.publish("w", {"w": piece(WHOLE, mesh, Shard(0))}).result(WAIT)
        assert torch.equal(reader.fetch("w").result(WAIT).value["w"].to_local(), WHOLE[4:])
    inside, whole = rows(5, 7, 0 * WHOLE), 0 * WHOLE
    reader.fetch("w", into={"w": inside}).result(WAIT)
    assert torch.equal(inside.tensor, WHOLE[5:7])
    with pytest.raises(ConfigError, match=r"lacks the region \[0:4, 0:3\] of value\['w'\]"):
        reader.fetch("w", into={"w": whole}).result(WAIT)
    assert not whole.any()


def test_a_rank_outside_a_tensors_mesh_gives_and_takes_nothing_of_it(local_mesh):
    def on_the_second_rank(_mesh):
        second = DeviceMesh("cpu", [1])
        return {
            "w": piece(WHOLE, second, Shard(0)),
            "scalar": piece(WHOLE[1, 1], second, Replicate()),
        }

    ranks, values = local_mesh.group("a", "a"), on_each_rank((2,), on_the_second_rank)
    values[0]["scalar"]._local_tensor = torch.tensor(0.0)  # As an operation on it leaves it.
    publish_together(ranks, "w", values)
    assert_same_pieces(ranks[0].fetch("w").result(WAIT).value, {"w": WHOLE, "scalar": WHOLE[1, 1]})
    ranks[0].fetch("w", into=values[0]).result(WAIT)
    assert values[0]["scalar"]._local_tensor == 0


def unmappable(placements, local):
    with as_rank(1, 2) as mesh:
        return DTensor.from_local(local, mesh, placements, shape=WHOLE.shape, stride=(3, 1))


BAD = {
    "a gap": (lambda: rows(5, 8), r"no rank holds the region \[4:5, 0:3\]"),
    "another shape": (lambda: rows(4, 9, torch.rand(9, 3)), r"\[8, 3\] on rank 0.*\[9, 3\]"),
    "another dtype": (lambda: rows(4, 8, WHOLE.half()), "float32.*float16"),
    "outside": (lambda: Slice(WHOLE[4:], (5, 0), (8, 3)), "outside its whole"),
    "partial": (lambda: unmappable([Partial()], WHOLE), "Partial"),
    "misshapen": (lambda: unmappable([Shard(0)], WHOLE[3:]), "placements"),
    "no dictionary": (lambda: [WHOLE], "only differ in the keys"),
}


@pytest.mark.parametrize("case", BAD)
def test_one_ranks_bad_value_fails_all_by_its_key_and_no_version_appears(local_mesh, case):
    make, problem = BAD[case]
    ranks = local_mesh.group("a", "b")
    values = [{"weight": rows(0, 4)}, {"weight": make()}]
    calls = [
        partial(me.publish, "policy", v, together=True) for me, v in zip(ranks, values, strict=True)
    ]
    for error in failures(calls):
        assert isinstance(error, ConfigError) and "'policy'" in str(error)
        assert "['weight']" in str(error) and re.search(problem, str(error)), error
    assert publish_together(ranks, "policy", [values[0], {"weight": rows(4, 8)}]) == 1


@pytest.mark.parametrize("case", sorted(BAD.keys() - {"a gap"}))
def test_one_ranks_bad_into_fails_all_by_its_key_and_none_is_touched(local_mesh, case):
    ranks = local_mesh.group("a", "b")
    ranks[0].publish("policy", {"bias": WHOLE[0], "weight": WHOLE + 1}).result(WAIT)
    intos = [{"bias": torch.zeros(3), "weight": each} for each in (0 * WHOLE, BAD[case][0]())]
    calls = [
        partial(me.fetch, "policy", into=i, together=True)
        for me, i in zip(ranks, intos, strict=True)
    ]
    errors = failures(calls)
    for error in errors:
        assert isinstance(error, ConfigError) and "['weight']" in str(error), error
    assert "`into` was not touched" in str(errors[0])
    assert not intos[0]["weight"].any() and not any(into["bias"].any() for into in intos)
    assert [got.version for got in results(me.fetch("policy", together=True) for me in ranks)] == [
        1,
        1,
    ]
