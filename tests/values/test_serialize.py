"""Commits, and what calls carry."""

import pickle

import numpy
import pytest
import torch
from local_commits import commit, restore

from raymesh import ConfigError
from raymesh._commits.pickled_state import load_state
from raymesh._values.serialize import deserialize, serialize


@pytest.fixture(params=["commit", "result"])
def travel(request, local_mesh):
    def as_a_commit(value):
        state = commit(ranks := local_mesh.group("a"), [value])
        return restore(ranks[0], state), state.parts[0].size

    return as_a_commit if request.param == "commit" else as_a_result


def as_a_result(value):
    pickled = pickle.dumps(serialize(value, pickle.Pickler, ()), 5)
    return deserialize(pickle.loads(pickled), foreign_pieces=True), len(pickled)


def test_tensors_keep_their_dtypes_and_ties_and_take_only_their_own_bytes(travel):
    flat = torch.rand(1_000_000)
    value = {"views": list(flat.split(100_000)), "tied": flat[:100_000], "strided": flat[:10:2]}
    value |= {"fp8": flat[:3].to(torch.float8_e4m3fn), "array": numpy.arange(3), "empty": flat[:0]}
    got, size = travel(value)
    torch.testing.assert_close(got, value, rtol=0, atol=0)
    assert size < 1.01 * flat.nbytes
    assert got["tied"].data_ptr() == got["views"][0].data_ptr()
    assert travel(flat)[0].resize_(2_000_000)[:5].equal(flat[:5])
    flat.untyped_storage().resize_(0)
    with pytest.raises(ConfigError, match="freed"):
        travel(value)


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.uint16, torch.bfloat16])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_plain_pickle_opens_also_where_torch_cant_load_it(dtype):
    value = torch.arange(6.0).to(dtype)
    got = load_state(pickle.dumps([value[2:], value[:0]]))
    assert [(each.dtype, each.float().tolist()) for each in got] == [
        (dtype, [2, 3, 4, 5]),
        (dtype, []),
    ]


def test_views_whose_elements_overlap_stay_small(travel):
    windows = torch.arange(10_000.0)[10:].unfold(0, 5000, 1)
    (got, mask), size = travel([windows, torch.ones(1).expand(10**6, 10**6)])
    assert torch.equal(got, windows) and mask[-1, -1] == 1 and size < 50_000
