"""Keeping what the codes, classes and positions in `init_model`'s trees stand for."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.vocabulary import Vocabulary
from raymesh.lightgbm._engine.arrays import Array
from raymesh.lightgbm._engine.c_api import format_param
from raymesh.lightgbm._engine.communicator import RankCommunicator
from raymesh.lightgbm._engine.model_text import ModelText
from raymesh.lightgbm._engine.params import BY_POSITION, TrainParams

_BEYOND_CHANCE = 4  # standard deviations


def extended_vocabularies(
    init_model: ModelText, names: list[str], found: dict[str, list[Any]]
) -> dict[str, list[Any]]:
    """The model lists its vocabularies in the columns' order, and without their names."""
    if len(init_model.vocabularies) != len(found):
        raise ConfigError(
            f"init_model has the categories of {len(init_model.vocabularies)} columns, but the "
            f"data has {len(found)} text or category columns: {list(found)}"
        )
    vocabularies, ranges = {}, init_model.numeric_ranges
    for known, (name, categories) in zip(init_model.vocabularies, found.items(), strict=True):
        # Stock LightGBM takes the codes of an ordered category for numbers.
        low, high = ranges.get(names.index(name), (0, -1))
        if low < 0 or high >= len(known):
            raise ConfigError(
                f"column {name!r} holds text or categories, but init_model had numbers there"
            )
        new = categories
        if known and categories and isinstance(known[0], str) == isinstance(categories[0], str):
            codes = Vocabulary(known).codes(categories, f"column {name!r} of the data")
            new = list(itertools.compress(categories, np.isnan(codes)))
        vocabularies[name] = [*known, *new]
    return vocabularies


def kept_classes(known: list[Any] | None, found: list[Any] | None) -> list[Any] | None:
    """The data may lack some of the classes that the model knows, but a new one has no trees."""
    if found is None or known is None:
        return found
    if new := sorted(set(found) - set(known)):
        raise ConfigError(
            f"the label holds {new[:5]}, but init_model has the classes {known}; "
            "rename the labels, or train without init_model"
        )
    return known


def check_assumed_classes(
    comm: RankCommunicator, classes: list[Any], labels: Array, scores: Array
) -> None:
    """Refuses a model without class names whose `scores` show that it has other classes.

    A model that has learned a class scores that class's rows above the others. One that has
    learned nothing passes, and then its classes don't matter.
    """
    first = 1 if len(scores) == 1 else 0  # A binary model scores its second class only.
    for position, values in enumerate(scores, first):
        own = values[labels == position]
        sums = [len(values), values.sum(), values @ values, len(own), own.sum()]
        rows, total, squares, own_rows, own_total = comm.sum(np.array(sums))
        mean = total / rows
        variance = max(squares / rows - mean**2, 1e-12)
        # This is the deviation of the class's total if its rows were drawn by chance.
        deviation = np.sqrt(variance * own_rows * (1 - own_rows / rows))
        if deviation and own_total - own_rows * mean < -_BEYOND_CHANCE * deviation:
            raise ConfigError(
                f"init_model doesn't name its classes, and they can't be {classes}: it finds "
                f"{classes[position]!r} less likely in the rows of that class than in the others. "
                "Give each label as its position among the model's classes"
            )


def positional_warnings(
    init_model: ModelText, params: TrainParams, categorical: Sequence[str | int]
) -> Iterator[str]:
    """Call it if the data's columns are in another order than the model's.

    Positions that the model was trained with count its columns. Any others could count either.
    """
    given = {name: format_param(params[name]) for name in BY_POSITION if params.get(name)}
    differing = [
        name for name, value in given.items() if _items(value) != _items(init_model.parameter(name))
    ]
    if positions := {column for column in categorical if isinstance(column, int)}:
        given["categorical_feature"] = ""
        if not positions <= init_model.categorical:
            differing.append("categorical_feature")
    if differing:
        raise ConfigError(
            f"the positions in {', '.join(differing)} could count the data's columns or "
            "init_model's, which are in another order. List the model's order in features=, and "
            "count by it"
        )
    if given:
        yield (
            f"the positions in {', '.join(given)} count init_model's columns, whose order "
            "isn't the data's"
        )


def _items(setting: str) -> list[str]:
    return [item.removesuffix(".0") for item in setting.replace(" ", "").split(",")]
