"""`raymesh.load`, and the stored sample of each checkpoint format."""

import re
import subprocess
import sys

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from local_commits import commit, restore, resume, save
from samples import STORED
from sharding import as_rank, piece
from stored import awkward
from torch.distributed.tensor import Shard

import raymesh
from raymesh import ConfigError, PerRank, Slice

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR", "ignore:torch.distributed is disabled")

WHOLE = torch.arange(15.0).view(5, 3)


@pytest.fixture(params=["resume", "load"])
def open_stored(request, local_mesh):
    (me,) = local_mesh.group("a")
    if request.param == "load":
        return lambda version: raymesh.load(STORED / f"checkpoint-v{version}")
    return lambda version: restore(me, resume(me, STORED / f"checkpoint-v{version}"))


@pytest.mark.parametrize("version", [1, 2])
def test_the_formats_that_are_one_file_open_whole(open_stored, version):
    state = open_stored(version)
    assert state["step"] == 2
    assert (state["weights"].tolist(), state["position"].tolist()) == ([0, 2, 4, 6], [2, 7])


def test_the_second_format_has_every_kind_of_tensor(open_stored):
    state = open_stored(2)
    assert (state["fp8"].dtype, state["fp8"].float().tolist()) == (torch.float8_e4m3fn, [1, 2])
    assert state["tied"].data_ptr() == state["weights"].data_ptr()
    assert state["sparse"].to_dense().tolist() == [[1, 0], [0, 1]]
    assert isinstance(state["parameter"], torch.nn.Parameter) and state["parameter"].shard == 3


def test_the_third_format_opens_whole(open_stored):
    state = open_stored(3)
    assert state.pop("tied").data_ptr() == state["weights"].data_ptr()
    assert state.pop("columns").tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    stages = {f"stage{rank}": torch.full((2,), rank + 1, dtype=torch.bfloat16) for rank in (0, 1)}
    expected = {"weights": WHOLE, "groups": [{"lr": 0.1}], "step": 2, **stages}
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


@pytest.mark.parametrize("rank", [0, 1])
def test_the_fourth_format_has_what_each_rank_gave(local_mesh, rank):
    (me,) = local_mesh.group("a")
    state = restore(me, resume(me, STORED / "checkpoint-v4"), rank=rank)
    expected = {
        "weights": WHOLE,
        "model": {"weight": torch.ones(2, 2)},
        "step": 2,
        "position": 10 + rank,
        "random": torch.full((2,), 20 + rank),
        "experts": torch.full((2,), 30 + rank),
    }
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


@pytest.mark.parametrize("version", [3, 4])
def test_torch_reads_the_formats_that_are_directories(version):
    path = STORED / f"checkpoint-v{version}" / "commit-000000000001.ckpt"
    dcp.load(loaded := {"weights": 0 * WHOLE, "step": 0}, checkpoint_id=path)
    assert loaded["weights"].equal(WHOLE) and loaded["step"] == 2


@pytest.mark.parametrize("size", [1, 2])
def test_torch_reads_a_state_that_isnt_sharded(local_mesh, tmp_path, size):
    ranks = local_mesh.group(*"ab"[:size])
    path = save(ranks, commit(ranks, [{"model": {"w": WHOLE}, "step": 4}] * size), tmp_path)
    dcp.load(loaded := {"model": {"w": 0 * WHOLE}, "step": 0}, checkpoint_id=path)
    assert loaded["model"]["w"].equal(WHOLE) and loaded["step"] == 4


def test_a_checkpoint_names_no_private_module(local_mesh, tmp_path):
    def states():
        for rank in range(2):
            with as_rank(rank, 2) as mesh:
                yield awkward.state() | {"rows": piece(WHOLE, mesh, Shard(0)), "own": PerRank(rank)}

    ranks = local_mesh.group(*"ab")
    path = save(ranks, commit(ranks, states()), tmp_path)
    for file in path.iterdir():
        assert not re.findall(rb"raymesh[.\w]*\._\w+", file.read_bytes())
    assert raymesh.load(path)["rows"].equal(WHOLE)


@pytest.fixture
def directory(local_mesh, tmp_path):
    ranks = local_mesh.group(*"ab")
    for step in (1, 2):
        rows = [Slice(WHOLE[:2] + step, (0, 0), (5, 3)), Slice(WHOLE[2:] + step, (2, 0), (5, 3))]
        states = [{"w": own, "bias": numpy.full(2, step), "step": step} for own in rows]
        save(ranks, commit(ranks, states, step), tmp_path)
    return tmp_path


def test_load_takes_the_newest_or_the_one_named_and_fills_in_place(directory):
    assert raymesh.load(directory)["w"].equal(WHOLE + 2)
    assert raymesh.load(str(directory / "commit-000000000001.ckpt"))["step"] == 1
    into = {"w": Slice(torch.zeros(5, 1), (0, 1), (5, 3))}
    with pytest.raises(ConfigError, match=r"can't load .*\['bias'\].*partial=True"):
        raymesh.load(directory, into=into)
    assert raymesh.load(directory, into=into, partial=True)["step"] == 2
    assert into["w"].tensor.equal(WHOLE[:, 1:2] + 2)


def test_load_passes_over_a_damaged_newest_and_says_so(directory, caplog):
    for number, expected in ((2, 1), (1, None)):
        part = directory / f"commit-00000000000{number}.ckpt" / "__1_0.distcp"
        part.write_bytes(
            part.read_bytes().replace((WHOLE[4] + number).numpy().tobytes(), bytes(12))
        )
        if expected is None:
            with pytest.raises(ConfigError, match="damaged: a checksum"):
                raymesh.load(directory)
        else:
            assert raymesh.load(directory)["step"] == expected
            assert "skipping a damaged checkpoint" in caplog.text


def test_load_needs_no_ray(directory):
    program = "import raymesh, sys; print(raymesh.load(sys.argv[1])['step'], 'ray' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", program, directory], text=True)
    assert printed.split() == ["2", "False"]
