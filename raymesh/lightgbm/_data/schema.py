"""One order of columns and one vocabulary for all shards, and blocks encoded with them."""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.blocks import ColumnRoles, RowBlock
from raymesh.lightgbm._data.columns import ColumnKind, look_up
from raymesh.lightgbm._data.init_model import extended_vocabularies, kept_classes
from raymesh.lightgbm._engine.arrays import Array, Matrix, is_sparse
from raymesh.lightgbm._engine.communicator import RankCommunicator
from raymesh.lightgbm._engine.model_text import ModelText


@dataclass(frozen=True)
class BlockLayout:
    """What a block looks like, without its rows."""

    width: int
    names: tuple[str, ...] | None
    kinds: tuple[tuple[str, ColumnKind], ...]


@dataclass(frozen=True)
class FeatureSchema:
    """`vocabularies` lists the values of the columns that the model sees as codes.

    The `categorical` columns are these, and those that hold codes already.
    """

    names: list[str]
    vocabularies: dict[str, list[Any]] = field(default_factory=dict)
    categorical: list[int] = field(default_factory=list)
    classes: list[Any] | None = None

    def roles_after_training(self, roles: ColumnRoles) -> ColumnRoles:
        """For validating and predicting, where no column's type is guessed again."""
        columns = {**self.vocabularies, roles.label_name: self.classes}
        text = {name for name, values in columns.items() if values and isinstance(values[0], str)}
        return dataclasses.replace(roles, features=tuple(self.names), text=frozenset(text))

    def encode(self, block: RowBlock) -> Matrix:
        """The block's features in the model's order, with NaN for a value that it doesn't know."""
        matrix = self._arranged(block)
        if block.names is None or not (self.vocabularies or block.categories):
            return matrix
        matrix = matrix.astype(matrix.dtype if self._fits_float32(block) else np.float64)
        for position, name in enumerate(self.names):
            if name in self.vocabularies or name in block.categories:
                matrix[:, position] = self._recoded(block, name, matrix[:, position])
        return matrix

    def _fits_float32(self, block: RowBlock) -> bool:
        small = all(len(vocabulary) <= 2**24 for vocabulary in self.vocabularies.values())
        return small and block.categories.keys() <= self.vocabularies.keys()

    def _arranged(self, block: RowBlock) -> Matrix:
        if block.names is None:
            if (width := block.features.shape[1]) != len(self.names):
                raise ConfigError(f"{block.source} has {width} features, not {len(self.names)}")
            return block.features
        if block.names == self.names:
            return block.features
        positions = {name: position for position, name in enumerate(block.names)}
        for name in self.names:
            if name not in positions:
                raise ConfigError(f"{block.source} has no column {name!r}")
        return block.features.take([positions[name] for name in self.names], axis=1)

    def _recoded(self, block: RowBlock, name: str, values: Array) -> Array:
        kind, vocabulary = block.kinds[name], self.vocabularies.get(name)
        if kind == "blank":
            return values
        if (kind == "text") != bool(vocabulary and isinstance(vocabulary[0], str)):
            raise ConfigError(
                f"column {name!r} of {block.source} holds {kind}, unlike the training data"
            )
        if vocabulary is None:
            return look_up(values, np.array(block.categories[name], np.float64))
        categories = block.categories.get(name)
        if categories is None:
            unique, values = np.unique(values, return_inverse=True)
            categories = unique.tolist()
        codes = self._codes[name]
        return look_up(values, np.array([codes.get(category, np.nan) for category in categories]))

    @functools.cached_property
    def _codes(self) -> dict[str, dict[Any, int]]:
        return {
            name: {category: code for code, category in enumerate(vocabulary)}
            for name, vocabulary in self.vocabularies.items()
        }


def agree_on_schema(
    comm: RankCommunicator,
    blocks: Sequence[RowBlock],
    roles: ColumnRoles,
    categorical: Sequence[str | int],
    init_model: ModelText | None,
) -> FeatureSchema:
    layouts: dict[BlockLayout, str] = {}
    for found in comm.allgather(_layouts(blocks)):
        layouts |= {layout: source for layout, source in found.items() if layout not in layouts}
    if not layouts:
        raise ConfigError("the data has no rows")
    names = _feature_names(layouts, roles, init_model)
    kinds = _kinds(layouts)
    coded = [name for name in names if kinds[name] & {"text", "numbered categories"}]
    text_label = [roles.label_name] if "text" in kinds[roles.label_name] else []
    categories = comm.allgather({name: _categories(blocks, name) for name in coded + text_label})
    vocabularies = {name: _sorted(found[name] for found in categories) for name in categories[0]}
    classes = vocabularies.pop(roles.label_name, None)
    if init_model is not None:
        vocabularies = extended_vocabularies(init_model, names, vocabularies)
        classes = kept_classes(init_model, classes)
    positions = {name: position for position, name in enumerate(names)}
    chosen = {_position(column, positions) for column in [*coded, *categorical]}
    return FeatureSchema(names, vocabularies, sorted(chosen), classes)


def model_names(names: Sequence[str]) -> list[str]:
    """The names without the characters that LightGBM refuses, and still distinct."""
    taken, result = set(names), []
    for name in names:
        clean = re.sub(r'[\s\x00-\x1f",:\[\]{}]', "_", name) or "_"
        while clean != name and clean in taken:
            clean += "_"
        taken.add(clean)
        result.append(clean)
    return result


def check_codes(matrix: Matrix, schema: FeatureSchema, source: str) -> None:
    """LightGBM would truncate a fraction or an overflow, and so merge categories."""
    for position in schema.categorical:
        if (name := schema.names[position]) not in schema.vocabularies:
            values = matrix[:, [position]].data if is_sparse(matrix) else matrix[:, position]
            if len(wrong := values[(values >= 2**31 - 1) | (values > np.floor(values))]):
                raise ConfigError(
                    f"the categorical column {name!r} of {source} holds {wrong[0]}; use whole "
                    "numbers below 2**31, strings or a pandas category"
                )


def _layouts(blocks: Sequence[RowBlock]) -> dict[BlockLayout, str]:
    layouts: dict[BlockLayout, str] = {}
    for block in blocks:
        names = None if block.names is None else tuple(block.names)
        layout = BlockLayout(block.features.shape[1], names, tuple(block.kinds.items()))
        layouts.setdefault(layout, block.source)
    return layouts


def _feature_names(
    layouts: Iterable[BlockLayout], roles: ColumnRoles, init_model: ModelText | None
) -> list[str]:
    named = dict.fromkeys(name for layout in layouts for name in layout.names or ())
    numbered = (f"Column_{position}" for position in range(next(iter(layouts)).width))
    names = list(roles.features or named or numbered)
    if not names:
        raise ConfigError("the data has no feature columns")
    if init_model is None:
        return names
    originals = dict(zip(model_names(names), names, strict=True))
    expected = init_model.feature_names
    if originals.keys() == set(expected):
        return [originals[name] for name in expected]
    if len(names) != len(expected) or (named and expected[0] != "Column_0"):
        differing = sorted(originals.keys() ^ set(expected))[:5]
        raise ConfigError(f"init_model and the data differ in their features, such as {differing}")
    return names


def _kinds(layouts: Mapping[BlockLayout, str]) -> dict[str, set[ColumnKind]]:
    sources: dict[str, dict[ColumnKind, str]] = defaultdict(dict)
    for layout, source in layouts.items():
        for name, kind in layout.kinds:
            if kind != "blank":
                sources[name].setdefault(kind, source)
    for name, found in sources.items():
        if "text" in found and len(found) > 1:
            text = found.pop("text")
            kind, source = found.popitem()
            raise ConfigError(f"column {name!r} holds text in {text} but {kind} in {source}")
    return defaultdict(set, {name: set(found) for name, found in sources.items()})


def _categories(blocks: Sequence[RowBlock], name: str) -> set[Any]:
    categories: set[Any] = set()
    for block in blocks:
        if name in block.targets:
            categories.update(block.targets[name].categories or ())
        elif name in block.categories:
            categories.update(block.categories[name])
        elif block.names and name in block.names:
            values = block.features[:, block.names.index(name)]
            categories.update(np.unique(values[~np.isnan(values)]).tolist())
    return categories


def _sorted(shards: Iterable[set[Any]]) -> list[Any]:
    categories = sorted(set().union(*shards))
    # A shard with nulls has floats where the others have integers.
    return [
        int(category) if isinstance(category, float) and category.is_integer() else category
        for category in categories
    ]


def _position(column: str | int, positions: Mapping[str, int]) -> int:
    position = positions.get(column, -1) if isinstance(column, str) else column
    if not 0 <= position < len(positions):
        raise ConfigError(f"categorical_feature names {column!r}, which isn't a feature")
    return position
