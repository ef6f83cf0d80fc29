"""A commit keeps what every rank gave it, in memory and on disk, sharded or not."""

import dataclasses
import random

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from local_commits import commit, divide, restore, resume, save, service_of

from raymesh import ConfigError, PerRank, Slice

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

LARGE = torch.rand(300, 200)


@dataclasses.dataclass
class Box:
    content: object


@pytest.fixture(params=["memory", "memory, sharded", "disk", "disk, sharded"])
def committed(request, local_mesh, tmp_path):
    """`committed(*states)` gives a function that restores their commit as any rank."""

    def make(*states):
        ranks = local_mesh.group(*"abc"[: len(states)])
        (reader,) = local_mesh.group("a")
        is_sharded = "sharded" in request.param
        if is_sharded:
            pieces = [Slice(torch.ones(1), (rank,), (len(ranks),)) for rank in range(len(ranks))]
            states = [{**own, "piece": piece} for own, piece in zip(states, pieces, strict=True)]
        state = commit(ranks, states)
        if "disk" in request.param:
            state = resume(reader, save(ranks, state, tmp_path))

        def restore_as(rank, size=None, into=None):
            got = restore(reader, state, into, into is not None, rank=rank, size=size)
            if is_sharded and into is None:
                assert got.pop("piece").tolist() == [1] * len(ranks)
            return got

        return restore_as

    return make


def test_what_all_hold_is_kept_once(local_mesh):
    ranks = local_mesh.group(*"abc")
    state = commit(ranks, [{"w": LARGE.clone(), "step": 1} for _ in ranks])
    assert [part.ranks for part in state.parts] == [(0, 1, 2)]
    state = commit(ranks, [{"w": LARGE.clone(), "position": rank} for rank in range(3)], 2)
    assert sum(part.size for part in state.parts) < 1.1 * LARGE.nbytes


def test_every_rank_gets_what_only_some_had(committed):
    restore_as = committed(
        {"layers": {"0": LARGE}, "best": None},
        {"layers": {"1": -LARGE}, "best": {"w": torch.ones(2), "loss": 0.5}},
        {"layers": {}, "best": None, "notes": ["last"]},
    )
    for rank, size in [(0, 3), (1, 3), (2, 3), (0, 1), (4, 5)]:
        got = restore_as(rank, size)
        assert got["layers"]["0"].equal(LARGE) and got["layers"]["1"].equal(-LARGE)
        assert (got["best"]["w"].tolist(), got["best"]["loss"]) == ([1, 1], 0.5)
        assert got["notes"] == ["last"]


def test_a_state_that_only_one_rank_gives_comes_to_all(local_mesh):
    ranks = local_mesh.group(*"ab")
    for number, states in enumerate([[{"w": LARGE}, None], [None, {"w": LARGE}]], 1):
        state = commit(ranks, states, number)
        for rank, me in enumerate(ranks):
            assert restore(me, state, rank=rank)["w"].equal(LARGE)
            assert restore(me, state, {"w": 0 * LARGE}, rank=rank)["w"].equal(LARGE)


def test_plain_values_scalars_and_running_statistics_are_each_ranks_own(committed):
    def state_of(rank):
        return {
            "w": LARGE,
            "position": 10 * rank,
            "random": random.Random(rank).getstate(),
            "groups": [{"lr": 0.1, "params": [f"layer{rank}"]}],
            "loss": torch.tensor(rank / 2),
            "norm.running_mean": torch.full((4,), float(rank)),
        }

    restore_as = committed(*map(state_of, range(3)))
    for rank, size, source in [(0, 3, 0), (1, 3, 1), (2, 3, 2), (1, 2, 1), (3, 4, 0)]:
        got, expected = restore_as(rank, size), state_of(source)
        assert got.keys() == expected.keys()
        for key, value in expected.items():
            assert got[key].equal(value) if torch.is_tensor(value) else got[key] == value


@pytest.mark.parametrize(
    "differing",
    [
        lambda rank: LARGE + rank,
        lambda rank: torch.arange(3) + rank,
        lambda rank: torch.zeros(rank + 2),
        lambda rank: (LARGE + rank).numpy(),
        lambda rank: LARGE + rank // 2,
    ],
)
def test_other_tensors_that_differ_come_back_only_at_the_same_size(committed, differing):
    restore_as = committed(*[{"moments": differing(rank), "w": LARGE} for rank in range(3)])
    for rank in range(3):
        assert numpy.array_equal(restore_as(rank)["moments"], differing(rank))
        into = {"moments": 0 * differing(rank)}
        restore_as(rank, into=into)
        assert numpy.array_equal(into["moments"], differing(rank))
    for size in (2, 4):
        with pytest.raises(ConfigError, match=r"own value\['moments'\].*Slice.*PerRank"):
            restore_as(0, size)
        assert restore_as(0, size, into={"w": 0 * LARGE})["w"].equal(LARGE)


def test_tensors_inside_objects_and_lists_are_each_ranks_own_too(committed):
    restore_as = committed(
        *[{"box": Box(LARGE + rank), "list": [torch.ones(2)] * (rank + 1)} for rank in range(2)]
    )
    for rank in range(2):
        got = restore_as(rank)
        assert got["box"].content.equal(LARGE + rank) and len(got["list"]) == rank + 1


def test_a_per_rank_value_returns_to_its_rank_at_any_size(committed):
    def state_of(rank):
        own = {"random": torch.full((rank + 1,), rank), f"seen{rank}": LARGE + rank}
        return {"own": PerRank(own), "same": PerRank(7), "w": LARGE}

    restore_as = committed(*map(state_of, range(3)))
    for rank, size in [(0, 3), (2, 3), (1, 2), (2, 5)]:
        got = restore_as(rank, size)
        assert got["own"].keys() == {"random", f"seen{rank}"} and got["same"] == 7
        assert got["own"]["random"].tolist() == [rank] * (rank + 1)
        assert got["own"][f"seen{rank}"].equal(LARGE + rank)
    for into in (None, {"own": PerRank({"random": torch.ones(1)}), "w": 0 * LARGE}):
        got = restore_as(3, 4, into)
        assert (got["own"], got["same"]) == (None, None) and got["w"].equal(LARGE)


def test_the_division_names_a_tensor_that_binds_the_size(local_mesh):
    (me,) = local_mesh.group("a")

    def size_bound(state_of):
        return divide([service_of(me).describe(state_of(rank)) for rank in range(2)]).size_bound

    assert size_bound(lambda rank: {"a": LARGE, "b": LARGE + rank}) == "value['b']"
    assert size_bound(lambda rank: {"a": LARGE, "b": PerRank(LARGE + rank), "c": rank}) is None
    with pytest.raises(ConfigError, match="PerRank on some ranks"):
        size_bound(lambda rank: {"b": PerRank(1) if rank else 1})
    with pytest.raises(ConfigError, match="holds a piece"):
        size_bound(lambda rank: {"b": PerRank(Slice(torch.ones(1), (rank,), (2,)))})


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def test_a_state_that_cant_be_unpickled_is_refused_at_once(local_mesh):
    with pytest.raises(ConfigError, match=r"could never be restored.*no number"):
        commit(local_mesh.group("a"), [{"w": LARGE, "thing": Unloadable()}])


def test_torch_gets_the_lowest_ranks_values_and_a_key_for_each_tensor_that_differs(
    local_mesh, tmp_path
):
    ranks = local_mesh.group(*"ab")
    states = [
        {"moments": LARGE + rank, "position": rank, "own": PerRank(rank + 5), f"only{rank}": LARGE}
        for rank in range(2)
    ]
    loaded = {"moments": {"rank0": 0 * LARGE, "rank1": 0 * LARGE}, "only1": 0 * LARGE}
    loaded |= {"position": None, "own": None}
    dcp.load(loaded, checkpoint_id=save(ranks, commit(ranks, states), tmp_path))
    assert (loaded["position"], loaded["own"]) == (0, 5) and loaded["only1"].equal(LARGE)
    assert all(loaded["moments"][f"rank{rank}"].equal(LARGE + rank) for rank in range(2))
