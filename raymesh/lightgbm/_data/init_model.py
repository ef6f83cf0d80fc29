"""Keeping what the codes, classes and positions in `init_model`'s trees stand for."""

from collections.abc import Iterator, Sequence
from typing import Any

from raymesh.errors import ConfigError
from raymesh.lightgbm._engine.model_text import ModelText
from raymesh.lightgbm._engine.params import BY_POSITION, TrainParams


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
        vocabularies[name] = list(dict.fromkeys([*known, *categories]))
    return vocabularies


def kept_classes(init_model: ModelText, found: list[str] | None) -> list[str] | None:
    """The data may lack some of the model's classes, but a new one has no trees."""
    if found is None or init_model.class_names is None:
        return found
    if new := sorted(set(found) - set(init_model.class_names)):
        raise ConfigError(
            f"the label holds {new[:5]}, but init_model has the classes {init_model.class_names}; "
            "rename the labels, or train without init_model"
        )
    return init_model.class_names


def assumption_warnings(
    init_model: ModelText,
    params: TrainParams,
    categorical: Sequence[str | int],
    classes: list[str] | None,
    is_reordered: bool,
) -> Iterator[str]:
    """What had to be assumed, for the user to confirm."""
    if classes is not None and init_model.class_names is None:
        yield f"init_model doesn't name its classes, so they are taken to be {classes}"
    by_position = [name for name in BY_POSITION if params.get(name)]
    if any(isinstance(column, int) for column in categorical):
        by_position.append("categorical_feature")
    if is_reordered and by_position:
        yield (
            f"the positions in {', '.join(by_position)} count init_model's columns, whose order "
            "isn't the data's"
        )
