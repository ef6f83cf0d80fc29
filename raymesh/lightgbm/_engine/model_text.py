"""LightGBM's model text: taking it apart, changing leaves, and putting it together."""

import dataclasses
import json
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from raymesh.lightgbm._engine.arrays import Array
from raymesh.lightgbm._engine.intervals import IntervalText, parse_interval
from raymesh.lightgbm._engine.params import NETWORK

_VOCABULARIES = "\npandas_categorical:"
_NETWORK_LINE = re.compile(rf"^\[({'|'.join(NETWORK)}|time_out): .*\n", re.MULTILINE)
_PARAMETERS = "\nparameters:\n"
# A parameter without a value: stock LightGBM skips it in silence, and saves it again.
_CLASSES_LINE = re.compile(r"\n\[raymesh_classes_v1 (\S+): \]\n")
# JSON has no intervals, and with a list of their texts stock LightGBM would take each for a null.
# With one string in the list's place, pandas raises an error that quotes the string.
_INTERVALS = (
    "raymesh_intervals_v1: LightGBM's own model text can't hold the intervals of pd.cut. Predict "
    "with the file of TrainResult.save, or with a pickle of the booster. They are: "
)

EMPTY_TREE = (
    "num_leaves=1\nnum_cat=0\nsplit_feature=\nsplit_gain=\nthreshold=\ndecision_type=\n"
    "left_child=\nright_child=\nleaf_value=0\nleaf_weight=\nleaf_count=0\ninternal_value=\n"
    "internal_weight=\ninternal_count=\nis_linear=0\nshrinkage=1\n"
)


@dataclass(frozen=True)
class ModelText:
    header: str
    trees: list[str]
    parameters: str
    vocabularies: list[list[Any]]

    @classmethod
    def parse(cls, text: str) -> "ModelText":
        body, _, tail = text.partition("\nend of trees\n")
        header, *trees = re.split(r"\nTree=\d+\n", body)
        tail, _, vocabularies = tail.partition(_VOCABULARIES)
        return cls(
            re.sub(r"\ntree_sizes=.*", "", header).rstrip("\n"),
            [tree.rstrip("\n") + "\n" for tree in trees],
            _NETWORK_LINE.sub("", "".join(tail.partition(_PARAMETERS)[1:])),
            list(map(load_vocabulary, json.loads(vocabularies or "null") or [])),
        )

    def text(self) -> str:
        trees = [f"Tree={number}\n{tree}\n\n" for number, tree in enumerate(self.trees)]
        sizes = " ".join(str(len(tree)) for tree in trees)
        vocabularies = json.dumps(list(map(dump_vocabulary, self.vocabularies)))
        return (
            f"{self.header}\ntree_sizes={sizes}\n\n{''.join(trees)}end of trees\n"
            f"{self.parameters}{_VOCABULARIES}{vocabularies}\n"
        )

    def with_new_trees(self, trees: list[str], bias: list[float]) -> "ModelText":
        """Adds the trees of a fit, which started from `bias`."""
        biased = len(trees) if self.is_forest else len(bias)
        first = [with_bias(tree, bias[at % len(bias)]) for at, tree in enumerate(trees[:biased])]
        return dataclasses.replace(self, trees=[*self.trees, *first, *trees[biased:]])

    @property
    def feature_names(self) -> list[str]:
        return _line(self.header, "feature_names").split(" ")

    @property
    def usable_features(self) -> list[int]:
        """Those with more than one bin."""
        return [feature for feature, bins in enumerate(self._bins) if bins != "none"]

    @property
    def numeric_ranges(self) -> dict[int, tuple[float, ...]]:
        return {
            feature: tuple(map(float, bins.strip("[]").split(":")))
            for feature, bins in enumerate(self._bins)
            if bins.startswith("[")
        }

    @property
    def categorical(self) -> set[int]:
        """The parameter adds those that had one value only, but not every model has it."""
        named = self.parameter("categorical_feature").split(",")
        binned = set(self.usable_features) - self.numeric_ranges.keys()
        return binned | {int(position) for position in named if position.isdecimal()}

    def parameter(self, name: str) -> str:
        return _line(self.parameters, f"[{name}", ": ").removesuffix("]")

    @property
    def _bins(self) -> list[str]:
        return _line(self.header, "feature_infos").split(" ")

    @property
    def class_names(self) -> list[Any] | None:
        """The classes that it was trained on, unless they are unknown or are their positions."""
        labels = self.labels
        return None if labels is None or labels == list(range(len(labels))) else labels

    @property
    def labels(self) -> list[Any] | None:
        """The classes that it was trained on, if it says so."""
        found = _CLASSES_LINE.search(self.parameters)
        return list(json.loads(unquote(found[1]))) if found else None

    def with_labels(self, names: list[Any] | None) -> "ModelText":
        if names is None or self.labels is not None:
            return self
        line = f"[raymesh_classes_v1 {quote(json.dumps(names))}: ]\n"
        parameters = self.parameters or f"{_PARAMETERS}\nend of parameters\n"
        return dataclasses.replace(
            self, parameters=parameters.replace(_PARAMETERS, _PARAMETERS + line)
        )

    @property
    def classes(self) -> int:
        return int(_line(self.header, "num_tree_per_iteration"))

    @property
    def is_forest(self) -> bool:
        return "\naverage_output\n" in self.header


def dump_vocabulary(categories: list[Any]) -> list[Any] | str:
    has_intervals = any(isinstance(category, IntervalText) for category in categories)
    if has_intervals and all(map(parse_interval, categories)):
        return _INTERVALS + "; ".join(categories)
    return categories


def load_vocabulary(stored: list[Any] | str) -> list[Any]:
    if isinstance(stored, str):
        return [IntervalText(each) for each in stored.rpartition(": ")[2].split("; ")]
    return stored


def leaf_values(tree: str) -> Array:
    return _numbers(tree, "leaf_value")


def with_leaf_values(tree: str, values: Array) -> str:
    return _with_numbers(tree, "leaf_value", values)


def used_features(tree: str) -> set[int]:
    return set(map(int, _line(tree, "split_feature").split()))


def with_bias(tree: str, bias: float) -> str:
    """`refit` multiplies a tree's new values by its shrinkage, which mustn't shrink the bias."""
    if not bias:
        return tree
    for key in ("leaf_value", "internal_value"):
        tree = _with_numbers(tree, key, _numbers(tree, key) + bias)
    return re.sub(r"\nshrinkage=.*", "\nshrinkage=1", tree)


def _line(text: str, key: str, separator: str = "=") -> str:
    return text.partition(f"\n{key}{separator}")[2].partition("\n")[0]


def _numbers(tree: str, key: str) -> Array:
    return np.array(_line(tree, key).split(), np.float64)


def _with_numbers(tree: str, key: str, values: Array) -> str:
    return re.sub(rf"\n{key}=.*", f"\n{key}={' '.join(map(repr, values.tolist()))}", tree)
