"""What release 0.2.0 stored of awkward values opens whole, wherever its code has moved."""

import contextlib
import pickle

import local_commits
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from local_mesh import LocalMesh
from samples import STORED
from stored import awkward

import raymesh
from raymesh import ConfigError, MemberError, Scale, TpuSlice, TransportError
from raymesh.transport import Ability, Host

FOLDER = STORED / "awkward-0.2"
pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR", "ignore:torch.distributed is disabled")


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.fixture(params=["resume", "load"])
def restored(request):
    def by_a_member(name, into=None):
        with contextlib.closing(LocalMesh()) as mesh:
            (me,) = mesh.group("a")
            stored = local_commits.resume(me, FOLDER / name)
            return local_commits.restore(me, stored, into, partial=into is not None)

    def by_load(name, into=None):
        return raymesh.load(FOLDER / name, into=into, partial=into is not None)

    return by_load if request.param == "load" else by_a_member


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.layout) == (expected.dtype, expected.layout)
        assert (found.shape, found.requires_grad) == (expected.shape, expected.requires_grad)
        assert found.detach().to_dense().tolist() == expected.detach().to_dense().tolist()
        assert_same(vars(found), vars(expected))
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, strict=True)
    elif isinstance(expected, raymesh.Slice):
        assert_same(vars(found), vars(expected))
    elif isinstance(expected, dict):
        assert_same(tuple(found.items()), tuple(expected.items()))
    elif isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == expected


def assert_holds(state, expected):
    assert state["tied"] is state["weights"]
    assert state["alias"].data_ptr() == state["weights"].data_ptr()
    by_value = state.pop("by_value")
    assert (type(by_value).__name__, by_value.tensor.tolist()) == ("ByValue", [1, 1])
    assert state.keys() == expected.keys()
    for key, value in expected.items():
        assert_same(state[key], value)


def test_an_unsharded_checkpoint(restored):
    state = restored("checkpoint-v2")
    replicated = state.pop("replicated")
    assert [str(placement) for placement in replicated.placements] == ["R"]
    assert_same(replicated.to_local(), awkward.WHOLE)
    assert_holds(state, awkward.state() | {"bytes": awkward.LARGE_BYTES})


def test_an_unsharded_checkpoint_fills_tensors_in_place(restored):
    state = restored("checkpoint-v2")
    into = {"expanded": torch.zeros(4, 3), "by_value": type(state["by_value"])()}
    into["by_value"].tensor = torch.zeros(2)
    restored("checkpoint-v2", into)
    assert into["expanded"].tolist() == [[0, 1, 2]] * 4
    assert into["by_value"].tensor.tolist() == [1, 1]


def test_a_sharded_checkpoint(restored):
    state = restored("checkpoint-v3")
    assert state["tied_rows"] is state["rows"]
    wholes = {
        **dict.fromkeys(["replicated", "rows", "tied_rows"], awkward.WHOLE),
        "whole_slice": torch.arange(4.0),
        "one_row": awkward.WHOLE[:1],
        "columns": awkward.WHOLE.numpy(),
        "in_tuple": awkward.Pair(torch.arange(2), "b"),
        "stage0": torch.tensor([0, 0]),
        "stage1": torch.tensor([1, 1]),
    }
    assert_holds(state, awkward.state() | wholes)


def test_a_sharded_checkpoint_fills_tensors_in_place(restored):
    keys = ["weights", "transposed", "strided", "bfloat16", "subclass"]
    expected = {key: awkward.state()[key] for key in keys}
    into = {key: tensor.clone().zero_() for key, tensor in expected.items()}
    rows = torch.zeros(2, 3)
    restored("checkpoint-v3", into | {"rows": raymesh.Slice(rows, (2, 0), (5, 3))})
    assert all(into[key].equal(expected[key]) for key in keys)
    assert rows.equal(awkward.WHOLE[2:4])


def test_torch_reads_the_sharded_checkpoint():
    loaded = {"rows": torch.zeros(5, 3), "one_row": torch.ones(1, 3), "scale": None, "pair": None}
    dcp.load(loaded, checkpoint_id=next((FOLDER / "checkpoint-v3").iterdir()))
    expected = {"rows": awkward.WHOLE, "one_row": awkward.WHOLE[:1]}
    assert_same(loaded, expected | {key: awkward.state()[key] for key in ("scale", "pair")})


def test_values_of_public_classes():
    values = unpickled("values")
    assert_same(values["slice"], raymesh.Slice(np.arange(6).reshape(2, 3).T, [1, 0], [4, 2]))
    assert values["scale"] == Scale(4, 12, cpus=0, tpu=TpuSlice("v6e", "4x4"))
    assert type(values["scale"].stuck_timeout) is float
    assert values["patient_scale"] == Scale(2, stuck_timeout=5.0)
    assert values["ability"] == Ability(problem="no port")
    assert values["host"] == Host("127.0.0.1", "cuda", "GPU-8f2a")
    assert (type(values["stop"]), str(values["stop"])) == (raymesh.lightgbm.StopTraining, "enough")
    assert (type(values["route"]), values["route"].transport) == (raymesh.Route, "shm")
    assert (type(values["published"]), values["published"].version) == (raymesh.Published, 1)
    assert_same(values["published"].value, {"piece": np.arange(4.0)})
    assert type(values["status"]) is raymesh.Status and "Mesh lab" in str(values["status"])
    assert [(key.key, key.holders) for key in values["status"].published] == [
        ("policy", ("pair[0]",))
    ]


def test_errors_and_their_causes():
    errors = unpickled("errors")
    assert all(isinstance(error, MemberError) and error.rank == 1 for error in errors.values())
    assert isinstance(errors["config"], ConfigError)
    assert isinstance(errors["transport"], TransportError)
    cause = errors["two_arguments"].cause
    assert (type(cause), str(cause)) == (awkward.TwoArgumentError, "disk failed 3 times")
    cause = errors["region"].cause
    assert isinstance(cause, ConfigError) and "the piece [0:3, 0:3] of [5, 3]" in str(cause)


@pytest.mark.parametrize("name", ["result", "classifier", "regressor", "ranker"])
def test_a_pickled_model_predicts_as_it_did(name):
    stored = unpickled("lightgbm")
    predictions = stored["models"][name].predict(awkward.table().drop(columns="label"))
    assert predictions.tolist() == stored["predictions"][name]


def test_a_model_file_predicts_as_it_did():
    result = raymesh.lightgbm.load(FOLDER / "lightgbm-model.json")
    assert result.classes == ["maybe", "no", "yes"]
    assert (
        result.predict(awkward.table()).tolist() == unpickled("lightgbm")["predictions"]["result"]
    )


def test_the_checkpoint_of_a_fit_has_the_trees_of_its_model(restored):
    state = restored("lightgbm-state")
    model = raymesh.lightgbm.load(FOLDER / "lightgbm-model.json").booster.model_to_string()
    assert (state["version"], state["rounds"], len(state["trees"])) == (1, 3, 9)
    assert all(tree.strip() in model for tree in state["trees"][3:])  # The first have the bias.
