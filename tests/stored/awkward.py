"""What the samples in awkward-0.2/ hold. They name its classes, so change nothing here."""

import collections
import datetime
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

import raymesh

LARGE_BYTES = bytes(range(256)) * 1025  # Just large enough to be kept out of a message's skeleton.
WHOLE = torch.arange(15.0).view(5, 3)


class Pair(NamedTuple):
    first: Any
    second: Any


class Tagged(torch.Tensor):
    pass


class Image(np.ndarray):
    pass


class TwoArgumentError(Exception):
    def __init__(self, what, count):
        super().__init__(f"{what} failed {count} times")


def with_attributes(tensor, **attributes):
    vars(tensor).update(attributes)
    return tensor


def state():
    """What is the same on every rank."""
    weights = torch.arange(12.0).view(3, 4)
    return {
        "weights": weights,
        "tied": weights,
        "alias": weights.detach(),
        "row": weights[1],
        "transposed": weights.clone().T,
        "strided": torch.arange(10)[1::3],
        "expanded": torch.arange(3.0).expand(4, 3),
        "empty": torch.zeros(0, 3),
        "scalar": torch.tensor(2.5, requires_grad=True),
        "parameter": with_attributes(torch.nn.Parameter(torch.ones(2)), shard=3),
        "scaled": with_attributes(torch.ones(2, dtype=torch.int8), scale=torch.tensor(0.5)),
        "subclass": with_attributes(torch.arange(2.0).as_subclass(Tagged), tag="a"),
        "bfloat16": torch.tensor([1.5, -2], dtype=torch.bfloat16),
        "float8": torch.tensor([1.0, 2]).to(torch.float8_e4m3fn),
        "conjugate": torch.tensor([1 + 2j, 3 - 1j]).conj(),
        "mask": torch.tensor([True, False]),
        "coo": torch.eye(3).to_sparse(),
        "csr": torch.eye(3).to_sparse_csr(),
        "structured": np.array([(1, 2.5, b"ab")], [("id", "<i2"), ("x", "<f8"), ("tag", "S2")]),
        "objects": np.array([None, "a", 3], object),
        "zero_axes": np.array(7.0),
        "fortran": np.asfortranarray(np.arange(6).reshape(2, 3)),
        "big_endian": np.arange(3, dtype=">i4"),
        "days": np.array(["2024-02-29", "1969-12-31"], "datetime64[D]"),
        "array_subclass": np.arange(4).view(Image),
        "pair": Pair(torch.ones(1), np.float32(0.5)),
        "ordered": collections.OrderedDict({1: torch.zeros(1), "1": bytearray(b"x"), (2, 3): None}),
        "scale": raymesh.Scale(1, 2, cpus=0.5),
        "whole_slice": raymesh.Slice(torch.arange(4.0), (0,), (4,)),
    }


def table():
    rows = np.arange(120)
    return pd.DataFrame(
        {
            "größe in m": np.where(rows % 11, rows % 7, np.nan),
            "colour": pd.Categorical.from_codes(rows % 4 - 1, ["red", "grün", "a b", "unused"]),
            "floor": pd.Categorical(rows % 3 * 10 - 10),
            "city": [[None, "Zürich", 'a "b", c', "007", "東京"][row % 5] for row in rows],
            "flag": rows % 2 == 0,
            "count": pd.array([None if row % 13 == 0 else row % 6 for row in rows], "Int64"),
            "day": [
                str(datetime.date(2024, 2, 27) + datetime.timedelta(row % 4)) for row in range(120)
            ],
            "label": np.array(["no", "yes", "maybe"])[(rows % 4 + rows % 5 // 3) % 3],
        }
    )
