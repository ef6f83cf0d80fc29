"""A remembered structure is never taken for another."""

import pickle
import warnings

import pytest
import torch

from raymesh._values.split import splitter
from raymesh._values.staging import readable


def with_attribute(tensor):
    tensor.scale = 2
    return tensor


OTHERS = {
    "other memory": lambda first, second: second + 1,
    "dtype": lambda first, second: second.view(torch.int32),
    "shape": lambda first, second: second.view(4),
    "strides": lambda first, second: second.t(),
    "requires_grad": lambda first, second: second.requires_grad_(),
    "class": lambda first, second: torch.nn.Parameter(second, requires_grad=False),
    "negated": lambda first, second: second._neg_view(),
    "attribute": lambda first, second: with_attribute(second),
    "tied": lambda first, second: first.detach(),
    "the same object": lambda first, second: first,
    "sparse": lambda first, second: second.to_sparse_csr(),
    "nested": lambda first, second: torch.nested.nested_tensor([second[0], second[1, :1]]),
    "meta": lambda first, second: second.to("meta"),
    "no tensor": lambda first, second: 3,
}


def contents(packed):
    return packed.head[1], list(map(bytes, readable(packed.carried())))


@pytest.mark.parametrize("change", OTHERS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_changed_tensor_splits_as_if_nothing_was_remembered(change, mode):
    used, fresh = (splitter.__wrapped__(pickle.Pickler) for _ in range(2))
    first, second = torch.rand(2, 2), torch.rand(2, 2)
    with mode(), warnings.catch_warnings(action="ignore"):
        used([first, second])
        assert used([first, second]).starts, "it was remembered"
        value = [first, OTHERS[change](first, second)]
        for _ in range(2):
            ours, expected = used(value), fresh._split(value, False, False)
            assert contents(ours) == contents(expected)
            assert ours.head == expected.head or change == "nested"  # Its pickle has an address.
