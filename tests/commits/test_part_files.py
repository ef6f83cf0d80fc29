"""Sharded commits on disk, as raymesh and as torch read them."""

import dataclasses

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from local_commits import carry_out, commit, load, restore, write
from sharding import as_rank, piece
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.tensor import Shard
from torch.distributed.tensor.placement_types import _StridedShard

from raymesh import RaymeshError, Slice
from raymesh._checkpoints.folder import Folder
from raymesh._commits import orders

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

WHOLE = torch.arange(96.0).view(12, 8)
RECORDS = numpy.array([(1, 2.0), (3, 4.0)], dtype=[("a", "i2"), ("b", "f8")])


@dataclasses.dataclass
class Holder:
    tensor: object


def columns(whole, start, stop):
    return Slice(whole[:, start:stop], (0, start), whole.shape)


def states():
    for rank in range(2):
        with as_rank(rank, 2) as mesh:
            weights = piece(WHOLE, mesh, Shard(0))
            model = {
                "rows": weights,
                "tied": weights,
                "striped": piece(WHOLE, mesh, _StridedShard(0, split_factor=3)),
                "transposed": columns(WHOLE.T.contiguous().T, 4 * rank, 4 * rank + 4),
                "overlapping": columns(WHOLE + rank, 0, 4 + 4 * rank),
                "fp8": columns(WHOLE.to(torch.float8_e4m3fn), 4 * rank, 4 * rank + 4),
                "array": columns(WHOLE.numpy(), 4 * rank, 4 * rank + 4),
                f"stage{rank}": torch.full((2,), rank + 5),
                "empty": torch.zeros(0, 3),
            }
            yield {
                "model": model,
                "optimizer": {"state": {0: {"step": torch.tensor(3.0)}}, "groups": [{"lr": 0.1}]},
                "list": [piece(WHOLE, mesh, Shard(1)), "text"],
                "rng": ("name", numpy.arange(3) + rank),
                "whole_inside": Holder(torch.ones(2)),
                "piece_inside": Holder(piece(-WHOLE, mesh, Shard(0))),
                "records": Slice(RECORDS[rank:][:1], (rank,), (2,)),
                "clash": {1: torch.zeros(1), "1": torch.ones(1)},
                "step": 9,
            }


@pytest.fixture
def written(local_mesh, tmp_path):
    ranks = local_mesh.group(*"ab")
    return write(ranks, commit(ranks, states()), tmp_path)


def check_common(state):
    model = state["model"]
    for name in ("rows", "tied", "striped", "transposed", "array"):
        assert WHOLE.equal(torch.as_tensor(model[name])), name
    assert model["overlapping"].equal(WHOLE + (torch.arange(8) >= 4))
    assert model["fp8"].float().equal(WHOLE.to(torch.float8_e4m3fn).float())
    assert (model["stage0"].tolist(), model["stage1"].tolist()) == ([5, 5], [6, 6])
    assert model["empty"].shape == (0, 3)
    assert state["optimizer"]["groups"] == [{"lr": 0.1}] and state["step"] == 9
    assert state["list"][0].equal(WHOLE) and state["list"][1] == "text"
    assert state["rng"][1].tolist() == [0, 1, 2] and state["whole_inside"].tensor.tolist() == [1, 1]


def test_everything_comes_back_from_the_files(local_mesh, tmp_path, written):
    (me,) = local_mesh.group("c")
    state = restore(me, load(me, tmp_path, written))
    check_common(state)
    assert state["model"]["tied"].data_ptr() == state["model"]["rows"].data_ptr()
    assert state["piece_inside"].tensor.equal(-WHOLE) and (state["records"] == RECORDS).all()
    assert state["optimizer"]["state"][0]["step"] == 3 and len(state["clash"]) == 2


def test_torch_loads_all_that_it_has_keys_for_at_any_size(tmp_path, written):
    dcp_to_torch_save(tmp_path, tmp_path / "whole.pt")
    state = torch.load(tmp_path / "whole.pt", weights_only=False)
    check_common(state)
    assert not state.keys() & {"piece_inside", "records", "clash"}
    with as_rank(2, 3) as mesh:
        own = {"model": {"striped": piece(0 * WHOLE, mesh, Shard(0))}, "step": 0}
        own["optimizer"] = {"state": {0: {"step": torch.zeros(())}}}
        dcp.load(own, checkpoint_id=tmp_path, no_dist=True)
    assert own["model"]["striped"].to_local().equal(WHOLE[8:]) and own["step"] == 9
    assert own["optimizer"]["state"][0]["step"] == 3


def test_a_flipped_bit_anywhere_is_damage(local_mesh, tmp_path, written):
    (me,) = local_mesh.group("c")
    path = tmp_path / written.files[0].name
    intact = path.read_bytes()
    for at in [*range(0, len(intact), 997), len(intact) - 1]:
        path.write_bytes(intact[:at] + bytes([intact[at] ^ 1]) + intact[at + 1 :])
        damage = carry_out(me, orders.LoadPart(1, Folder.at(tmp_path), written.files[0]))
        assert damage == orders.Damage(f"a checksum in {path.name} is wrong")
    assert not me.segments()


def test_a_full_disk_is_the_error_that_a_write_gives(local_mesh, tmp_path, monkeypatch):
    ranks = local_mesh.group(*"ab")
    whole = torch.zeros(1000, 1000)
    state = commit(ranks, [columns(whole, 500 * rank, 500 * rank + 500) for rank in range(2)])

    def write_to_a_full_disk(_folder, _name, fill):
        with open("/dev/full", "wb", buffering=0) as file:
            return fill(file)

    monkeypatch.setattr(Folder, "write", write_to_a_full_disk)
    with pytest.raises(RaymeshError, match="No space left"):
        write(ranks, state, tmp_path)
    assert ranks[1].commits.spares_written().done()
