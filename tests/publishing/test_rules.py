"""What a version keeps where ranks differ, and what `dtype=` and `cast=` may round."""

from functools import partial

import pytest
import torch
from local_mesh import failures, publish_together
from sharding import as_rank, piece
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import Replicate, Shard
from waiting import WAIT

from raymesh import ConfigError, Slice

SMALL, LARGE = torch.rand(30, 40), torch.rand(700, 500)
FLOAT8 = torch.float8_e4m3fn


def changed(tensor, where):
    tensor = tensor.clone()
    tensor[where] += 1
    return tensor


def replica(whole, rank):
    with as_rank(rank, 2, 2) as mesh:
        return piece(whole, mesh, Replicate(), Shard(0))


CASES = {
    "one element of a small one": (SMALL, (17, 23), lambda whole, rank: whole),
    "a tenth of a large one": (LARGE, slice(300, 370), lambda whole, rank: whole),
    "in another order": (LARGE, (..., slice(0, 50)), lambda w, r: w.T.contiguous().T if r else w),
    "in a list": (SMALL, 0, lambda whole, rank: [whole.numpy()]),
    "replicas of a shard": (LARGE, slice(350, None), replica),
    "overlapping slices": (SMALL, 9, lambda w, r: Slice(w[3 * r :], (3 * r, 0), w.shape)),
}


@pytest.mark.parametrize("case", CASES)
def test_tensors_that_differ_between_ranks_make_no_version(local_mesh, case):
    whole, where, hold = CASES[case]
    ranks = local_mesh.group(*"aabb")
    same = [{"same": SMALL, "w": hold(whole, rank)} for rank in range(4)]
    different = [*same[:3], {"same": SMALL, "w": hold(changed(whole, where), 3)}]
    for version in (1, 2):  # With new layouts, and then with known ones.
        calls = zip(ranks, different, strict=True)
        for error in failures(partial(me.publish, "k", v, together=True) for me, v in calls):
            assert isinstance(error, ConfigError) and "Slice" in str(error)
            assert "value['w']" in str(error) and "differs between ranks" in str(error)
        assert publish_together(ranks, "k", same) == version


def test_scalars_statistics_and_plain_values_come_from_the_lowest_rank_that_has_one(local_mesh):
    ranks, values = local_mesh.group(*"aab"), []
    for rank in range(3):
        norm = torch.nn.BatchNorm1d(2)
        for _ in range(rank + 1):
            norm(torch.rand(4, 2))
        own = {"loss": torch.tensor(rank + 0.5), "name": f"rank {rank}", "head": None, "best": None}
        values.append({"norm": norm.state_dict(), **own})
    values[1] |= {"head": [SMALL], "best": 1}
    values[2] |= {"best": 2}
    publish_together(ranks, "k", values)
    got = ranks[2].fetch("k").result(WAIT).value
    assert got.pop("name") == "rank 0"
    expected = {"norm": values[0]["norm"], "loss": torch.tensor(0.5), "head": [SMALL], "best": 1}
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    publish_together(ranks, "k", [None, SMALL, None])
    assert ranks[0].fetch("k", into=0 * SMALL).result(WAIT).value.equal(SMALL)


def test_each_stage_gets_its_own_optimizer_back_and_numbered_keys_are_refused(local_mesh):
    def stage(rank, rate):
        model = torch.nn.ModuleDict({f"block{rank}": torch.nn.Linear(3, 3, bias=False)})
        optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
        model[f"block{rank}"](torch.rand(3)).sum().backward()
        optimizer.step()
        return model, optimizer

    ranks, stages = local_mesh.group("a", "a"), [stage(0, 0.1), stage(1, 0.003)]
    calls = zip(ranks, stages, strict=True)
    errors = failures(partial(me.publish, "k", s[1].state_dict(), together=True) for me, s in calls)
    assert all("['state'][0]['exp_avg'] differs" in str(error) for error in errors)
    publish_together(ranks, "k", [get_optimizer_state_dict(*each) for each in stages])
    for rank, (_, expected) in enumerate(stages):
        new = stage(rank, 1.0)
        got = ranks[rank].fetch("k", into=get_optimizer_state_dict(*new), partial=True)
        set_optimizer_state_dict(*new, got.result(WAIT).value)
        assert new[1].param_groups[0]["lr"] == expected.param_groups[0]["lr"]
        torch.testing.assert_close(new[1].state_dict()["state"], expected.state_dict()["state"])


@pytest.mark.parametrize("host", ["a", "b"], ids=["near", "far"])
@pytest.mark.parametrize("together", [False, True])
def test_dtype_keeps_small_tensors_for_readers_that_hold_them_exactly(local_mesh, host, together):
    ranks, (reader,) = local_mesh.group("a", "a"), local_mesh.group(host)
    bias, quantized = torch.rand(40) + 7, SMALL.to(FLOAT8)
    small = {"bias": bias, "tied": bias[:], "step": torch.tensor(1001.0), "w_scale": SMALL[:2] + 1}
    value = small | {"w": quantized, "dense": SMALL + 2}
    if together:
        halves = [Slice(bias[at : at + 20], [at], [40]) for at in (0, 20)]
        publish_together(ranks, "k", [value | {"bias": h} for h in halves], dtype=torch.bfloat16)
    else:
        ranks[0].publish("k", value, dtype=torch.bfloat16).result(WAIT)
    rounded = {name: each.bfloat16() for name, each in value.items()} | {"w": quantized}
    as_halves = {name: each.half() for name, each in rounded.items()} | {"w": quantized}
    for expected, cast in [
        (rounded, False),
        (rounded | small, False),
        (value | {"dense": rounded["dense"].float()}, True),
        (as_halves, True),
    ]:
        into = {name: torch.zeros_like(each) for name, each in expected.items()}
        assert reader.fetch("k", into=into, cast=cast).result(WAIT).value is into
        torch.testing.assert_close(into, expected, rtol=0, atol=0)
    for copy in (True, False):
        got = reader.fetch("k", copy=copy).result(WAIT).value
        torch.testing.assert_close(got, rounded, rtol=0, atol=0)


def test_nothing_is_cast_into_float8_or_out_of_it_without_its_scale(local_mesh):
    (me,) = local_mesh.group("a")
    with pytest.raises(ConfigError, match="applies no scale"):
        me.publish("k", SMALL, dtype=FLOAT8)
    me.publish("k", {"dense": SMALL, "w": SMALL.to(FLOAT8), "w_scale": torch.ones(1)}).result(WAIT)
    for name, dtype in [("dense", FLOAT8), ("w", torch.float8_e5m2), ("w", torch.bfloat16)]:
        into = {name: torch.zeros_like(SMALL, dtype=dtype)}
        with pytest.raises(ConfigError, match=rf"\['{name}'\].*applies no scale"):
            me.fetch("k", into=into, cast=True, partial=True).result(WAIT)
    into["w_scale"] = torch.zeros(1)
    me.fetch("k", into=into, cast=True, partial=True).result(WAIT)
    assert into["w"].equal(SMALL.to(FLOAT8).bfloat16())
