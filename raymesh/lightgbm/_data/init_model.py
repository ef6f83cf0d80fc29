"""Keeping what the codes, classes and positions in `init_model`'s trees stand for."""

from collections.abc import Iterator, Sequence
from typing import Any

from raymesh.errors import ConfigError
from raymesh.lightgbm._engine.model_text import Model
from raymesh.lightgbm._engine.params import BY_POSITION, Params


def extended_vocabularies(
    earlier: Model, names: list[str], found: dict[str, list[Any]]
) -> dict[str, list[Any]]:
    """The model lists its vocabularies in the columns' order, and without their names."""
    if len(earlier.vocabularies) != len(found):
        raise ConfigError(
            f"init_model has the categories of {len(earlier.vocabularies)} columns, but the data "
            f"has {len(found)} text or category columns: {list(found)}"
        )
    vocabularies, ranges = {}, earlier.numeric_ranges
    for known, (name, words) in zip(earlier.vocabularies, found.items(), strict=True):
        # Stock LightGBM takes the codes of an ordered category for numbers.
        low, high = ranges.get(names.index(name), (0, -1))
        if low < 0 or high >= len(known):
            raise ConfigError(
                f"column {name!r} holds text or categories, but init_model had numbers there"
            )
        vocabularies[name] = list(dict.fromkeys([*known, *words]))
    return vocabularies


def kept_classes(earlier: Model, found: list[str] | None) -> list[str] | None:
    """The data may lack some of the model's classes, but a new one has no trees."""
    if found is None or earlier.class_names is None:
        return found
    if new := sorted(set(found) - set(earlier.class_names)):
        raise ConfigError(
            f"the label holds {new[:5]}, but init_model has the classes {earlier.class_names}; "
            "rename the labels, or train without init_model"
        )
    return earlier.class_names


def doubts(
    earlier: Model,
    params: Params,
    categorical: Sequence[str | int],
    classes: list[str] | None,
    is_reordered: bool,
) -> Iterator[str]:
    """What had to be assumed, for the user to confirm."""
    if classes is not None and earlier.class_names is None:
        yield f"init_model doesn't name its classes, so they are taken to be {classes}"
    by_position = [name for name in BY_POSITION if params.get(name)]
    if any(isinstance(column, int) for column in categorical):
        by_position.append("categorical_feature")
    if is_reordered and by_position:
        yield (
            f"the positions in {', '.join(by_position)} count init_model's columns, whose order "
            "isn't the data's"
        )
