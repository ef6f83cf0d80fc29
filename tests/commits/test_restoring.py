"""Commits in the members' memory, without Ray."""

import pickle

import numpy
import pytest
import torch
from local_commits import carry_out, commit, divide, restore, service_of, without
from sharding import as_rank, piece
from torch.distributed.tensor import Replicate, Shard

from raymesh import ConfigError, Slice, TransportError
from raymesh._commits import orders

WHOLE = torch.rand(1201, 1000)


def rows(whole, rank, size):
    top, bottom = (len(whole) * each // size for each in (rank, rank + 1))
    return Slice(whole[top:bottom], (top, 0), whole.shape)


def fsdp_states(size):
    for rank in range(size):
        with as_rank(rank, size) as mesh:
            model = {"w": piece(WHOLE, mesh, Shard(0)), "one": piece(WHOLE[:1], mesh, Shard(0))}
            yield {"model": model, "counter": torch.tensor(7.0 + rank), "step": 7}


@pytest.mark.parametrize("hosts", ["aaa", "abc"])
@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_commit_comes_back_at_any_size_after_any_one_loss(local_mesh, hosts, size):
    ranks = local_mesh.group(*hosts)
    state = without(commit(ranks, fsdp_states(3)), ranks[0])
    local_mesh.lose(ranks[0])
    for rank, me in enumerate([*ranks[1:], *local_mesh.group("a", "d", "d")][:size]):
        with as_rank(rank, size) as mesh:
            model = {
                "w": piece(0 * WHOLE, mesh, Shard(1)),
                "one": piece(0 * WHOLE[:1], mesh, Replicate()),
            }
            got = restore(me, state, {"model": model, "counter": torch.zeros(()), "step": 0})
            assert (got["step"], got["counter"].item()) == (7, 7) and got["model"] == model
            assert model["w"].to_local().equal(WHOLE.chunk(size, 1)[rank])
            assert model["one"].to_local().equal(WHOLE[:1])
    assert restore(ranks[1], state)["model"]["w"].equal(WHOLE)


def test_a_rank_pulls_only_its_regions_and_none_that_it_holds(local_mesh):
    ranks, (joiner,) = local_mesh.group(*"abc"), local_mesh.group("d")
    state = commit(ranks, [rows(WHOLE, rank, 3) for rank in range(3)])
    before = ranks[1].received()
    for me, into in ((ranks[1], rows(0 * WHOLE, 0, 2)), (joiner, rows(0 * WHOLE, 1, 4))):
        assert restore(me, state, into).tensor.equal(WHOLE[into.offsets[0] :][: len(into.tensor)])
    assert ranks[1].received() == before
    assert WHOLE.nbytes / 4.1 < joiner.received() < WHOLE.nbytes / 3.9
    local_mesh.settle()
    assert not joiner.segments()


def test_a_reader_turns_to_the_other_copy_of_a_holder_that_has_just_died(local_mesh):
    ranks, (joiner,) = local_mesh.group(*"ab"), local_mesh.group("c")
    state = commit(ranks, [rows(WHOLE, rank, 2) for rank in range(2)])
    local_mesh.lose(ranks[0])
    assert restore(joiner, state).equal(WHOLE)


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_four_snapshots_serve_every_commit_and_a_late_copy_is_refused(local_mesh, hosts):
    ranks, seen = local_mesh.group(*hosts), set()
    for step in range(1, 8):
        states = [{"w": rows(WHOLE + step, rank, 2), "step": step} for rank in range(2)]
        state = commit(ranks, states, step)
        seen |= ranks[0].segments()
        assert restore(ranks[0], state)["w"].equal(WHOLE + step)
    assert len(seen) == 4
    with pytest.raises(TransportError, match="newer commit"):
        carry_out(ranks[0], orders.CopyPart(6, state.parts[1].size, state.holdings[1][:1]))
    for step in (8, 9):
        commit(ranks, [rows(WHOLE[:600], rank, 2) for rank in range(2)], step)
    assert len(ranks[0].segments()) == 4 and not ranks[0].segments() & seen
    service_of(ranks[0]).keep_only(orders.KeepOnly(None, 10))
    assert not ranks[0].segments()


@pytest.mark.parametrize("sharded", [True, False])
@pytest.mark.parametrize(
    ("other", "problem"),
    [
        ({}, r"the commit has a tensor at value\['b'\], and `into` has none \(partial=True"),
        ({"b": torch.zeros(3)}, r"the commit has a float32 tensor \[2\] and `into` a .*\[3\]$"),
        ({"b": torch.zeros(2).half()}, r"`into` a float16 tensor \[2\]$"),
        ({"b": torch.zeros(2), "c": torch.zeros(1)}, "and the commit has none"),
    ],
)
def test_a_mismatch_is_named_and_leaves_into_untouched(local_mesh, sharded, other, problem):
    ranks = local_mesh.group(*"aa")
    state = commit(ranks, [{"a": rows(WHOLE, rank, 2), "b": torch.ones(2)} for rank in range(2)])
    if not sharded:
        state = pickle.dumps({"a": WHOLE, "b": torch.ones(2)})
    into = {"a": rows(0 * WHOLE, 0, 2), **other}
    with pytest.raises(ConfigError, match=f"can't restore the last commit: .*{problem}"):
        restore(ranks[0], state, into)
    assert not into["a"].tensor.any()
    if not other:
        assert restore(ranks[0], state, into, partial=True).keys() == {"a"}
        assert into["a"].tensor.equal(rows(WHOLE, 0, 2).tensor)


def test_a_rank_restores_what_it_committed_without_the_other_ranks_keys(local_mesh):
    def state_of(rank, value):
        own = {f"random{rank}": torch.full((2,), value + rank), f"position{rank}": value}
        return {"a": rows(value * WHOLE, rank, 2), **own}

    ranks = local_mesh.group(*"ab")
    state = commit(ranks, [state_of(rank, 7) for rank in range(2)])
    for rank, me in enumerate(ranks):
        got = restore(me, state, into := state_of(rank, 0), rank=rank)
        assert got.keys() == {"a", f"random{rank}", "position0", "position1"}
        assert into[f"random{rank}"].tolist() == [7 + rank] * 2 and got["position1"] == 7


@pytest.mark.parametrize("form", ["in memory", "format 1"])
def test_an_unsharded_commit_fills_pieces(local_mesh, form):
    (me,) = local_mesh.group("a")
    with as_rank(0, 1) as mesh:
        value = {"w": piece(WHOLE, mesh, Shard(0)), "array": numpy.arange(6).reshape(3, 2)}
        value |= {"tied": (tied := torch.rand(4)), "again": tied[:], "none": tied[:0], "step": 3}
        stored = commit([me], [value]) if form == "in memory" else pickle.dumps(value)
    with as_rank(1, 2) as mesh:
        into = {
            "w": piece(0 * WHOLE, mesh, Shard(0)),
            "array": rows(numpy.zeros((3, 2), int), 1, 2),
        }
        into |= {"tied": torch.zeros(4), "again": torch.zeros(8)[::2], "none": torch.zeros(0)}
        got = restore(me, stored, into)
    assert got["step"] == 3 and got["w"] is into["w"] and got["w"].to_local().equal(WHOLE[601:])
    assert into["array"].tensor.tolist() == [[2, 3], [4, 5]]
    assert into["tied"].equal(tied) and into["again"].equal(tied)


def whole_slice(tensor):
    return Slice(tensor, (0,) * tensor.ndim, tensor.shape)


@pytest.mark.parametrize(
    ("states", "sharded"),
    [
        ([{"w": rows(WHOLE, rank, 2)} for rank in range(2)], True),
        ([{"first": WHOLE}, {"second": whole_slice(WHOLE)}], True),
        ([{"w": WHOLE}, {"w": rows(WHOLE, 1, 2)}], False),
        ([{"w": whole_slice(WHOLE)}, {"w": whole_slice(WHOLE), "plain": WHOLE}], False),
    ],
)
def test_a_state_is_sharded_if_rank_0_lacks_some_of_a_piece(local_mesh, states, sharded):
    (me,) = local_mesh.group("a")
    assert divide([service_of(me).describe(each) for each in states]).is_sharded == sharded


def test_replicas_own_nothing_and_a_missing_region_is_named(local_mesh):
    (me,) = local_mesh.group("a")
    described = [service_of(me).describe(rows(WHOLE, rank % 2, 2)) for rank in range(4)]
    assert [each.has_tensors for each in divide(described).contributions] == [1, 1, 0, 0]
    with pytest.raises(ConfigError, match=r"no rank holds the region \[600:1201, 0:1000\]"):
        divide(described[::2])
