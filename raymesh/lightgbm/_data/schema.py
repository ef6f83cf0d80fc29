"""One order of columns and one vocabulary for all shards, and blocks encoded with them."""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.blocks import ColumnRoles, RowBlock
from raymesh.lightgbm._data.columns import ColumnKind, look_up
from raymesh.lightgbm._data.date_columns import survey_dates
from raymesh.lightgbm._data.dates import DAY_FIRST, text_seconds
from raymesh.lightgbm._data.init_model import extended_vocabularies, kept_classes
from raymesh.lightgbm._data.text_columns import ColumnValues, odd_text
from raymesh.lightgbm._data.vocabulary import UnknownCategories, Vocabulary, without_repeats
from raymesh.lightgbm._engine.arrays import Array, Matrix, is_sparse
from raymesh.lightgbm._engine.communicator import AllGather, RankCommunicator
from raymesh.lightgbm._engine.model_text import ModelText


@dataclass(frozen=True)
class BlockLayout:
    """What a block looks like, without its rows."""

    width: int
    names: tuple[str, ...] | None
    kinds: tuple[tuple[str, ColumnKind], ...]
    null_words: frozenset[str]
    dialect: str | None


@dataclass(frozen=True)
class FeatureSchema:
    """`vocabularies` lists the values of the columns that the model sees as codes.

    The `categorical` columns are these, and those that hold codes already. `times` has the columns
    of dates and times, each with the order of day and month if its text has shown one.
    `dialect` is that of the text files, if they agree.
    """

    names: list[str]
    vocabularies: dict[str, list[Any]] = field(default_factory=dict)
    categorical: list[int] = field(default_factory=list)
    classes: list[Any] | None = None
    times: dict[str, str | None] = field(default_factory=dict)
    dialect: str | None = None

    def roles_after_training(self, roles: ColumnRoles) -> ColumnRoles:
        """For validating and predicting, where no column's type is guessed again."""
        columns = {**self.vocabularies, roles.label_name: self.classes}
        text = {name for name, values in columns.items() if values and isinstance(values[0], str)}
        return dataclasses.replace(
            roles, features=tuple(self.names), fold=None, text=frozenset(text), dialect=self.dialect
        )

    def for_dates_in(self, blocks: Sequence[RowBlock], allgather: AllGather) -> "FeatureSchema":
        """With the orders of day and month that other rows show, or else with training's."""
        if not self.times:
            return self
        found = survey_dates(blocks, self.times, allgather)
        times = {name: found[name].order(name, known) for name, known in self.times.items()}
        return dataclasses.replace(self, times=times)

    def encode(self, block: RowBlock, unknown: UnknownCategories) -> Matrix:
        """The block's features in the model's order, with NaN for a value that it doesn't know."""
        matrix = self._arranged(block)
        if block.names is None:
            block = self._category_values_in(block)
            recoded = set(block.kinds)
        else:
            self._check_times(block)
            recoded = self.vocabularies.keys() | block.categories.keys()
        if not recoded:
            return matrix
        matrix = matrix.astype(matrix.dtype if self._fits_float32(block) else np.float64)
        for position, name in enumerate(self.names):
            if name in recoded:
                matrix[:, position] = self._recoded(block, name, unknown)
        return matrix

    def __getstate__(self) -> dict[str, Any]:
        """A pickle leaves out what is cached, and has intervals as plain text."""
        state = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        state["vocabularies"] = {name: _plain(some) for name, some in self.vocabularies.items()}
        state["classes"] = self.classes and _plain(self.classes)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"times": {}} | state)  # Release 0.2 had no times.

    def _check_times(self, block: RowBlock) -> None:
        for name in self.names:
            kind = block.kinds[name]
            if kind not in ("text", "blank") and (kind == "times") != (name in self.times):
                raise ConfigError(
                    f"column {name!r} of {block.source} holds {kind}, unlike the training data"
                )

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

    def _category_values_in(self, array: RowBlock) -> RowBlock:
        """The array as a table whose `kinds` name the columns that don't hold codes yet."""
        kinds: dict[str, ColumnKind] = {}
        for name, vocabulary in self._lookups.items():
            column = array.features[:, [self.names.index(name)]]
            if vocabulary.in_an_array == "values" and not is_sparse(column):
                kinds[name] = "numbers"
                continue
            codes = column.data if is_sparse(column) else column
            are_wrong = (codes > np.floor(codes)).any() or (
                vocabulary.is_text and (codes >= len(vocabulary.categories)).any()
            )
            if vocabulary.in_an_array != "codes" or are_wrong:
                raise ConfigError(
                    f"column {name!r} held categories such as {vocabulary.categories[:3]} in "
                    "training, and an array doesn't say which of them it holds. Pass a table in "
                    "which it has the same type, or give the categories' codes to booster.predict"
                )
        return dataclasses.replace(array, names=self.names, kinds=kinds)

    def _recoded(self, block: RowBlock, name: str, unknown: UnknownCategories) -> Array | float:
        kind, vocabulary = block.kinds[name], self._lookups.get(name)
        where = f"column {name!r} of {block.source}"
        is_text = vocabulary is not None and vocabulary.is_text
        if kind == "blank" and not (is_text and name in block.categories):
            return np.nan
        if name in self.times:
            seconds = text_seconds(block.categories[name], self.times[name] or DAY_FIRST)
            return look_up(block.values(name), seconds)
        if kind != "blank" and (kind == "text") != is_text:
            odd = f", such as {odd_text(block.categories[name])!r}," if kind == "text" else ","
            raise ConfigError(f"{where} holds {kind}{odd} unlike the training data")
        if vocabulary is None:
            return look_up(block.values(name), np.array(block.categories[name], np.float64))
        if kind == "numbers" and name not in block.exact:
            vocabulary.refuse_rounded(block.values(name), where)
        column = block.coded(name)
        if not column.categories:
            return np.nan
        codes = vocabulary.codes(column.categories, where)
        unknown.count(name, column, codes)
        return look_up(column.values, codes)

    @functools.cached_property
    def _lookups(self) -> dict[str, Vocabulary]:
        return {name: Vocabulary(categories) for name, categories in self.vocabularies.items()}


def agree_on_schema(
    comm: RankCommunicator,
    blocks: Sequence[RowBlock],
    roles: ColumnRoles,
    categorical: Sequence[str | int] | None,
    init_model: ModelText | None,
) -> FeatureSchema:
    """`categorical` is None while a later fit may still name columns as categorical."""
    layouts: dict[BlockLayout, str] = {}
    for found in comm.allgather(_layouts(blocks)):
        layouts |= {layout: source for layout, source in found.items() if layout not in layouts}
    if not layouts:
        raise ConfigError("the data has no rows")
    names = _feature_names(layouts, roles, init_model)
    positions = {name: position for position, name in enumerate(names)}
    named = {_position(column, positions) for column in categorical or ()}
    kinds = _kinds(layouts)
    kept_as_text = named | (init_model.categorical if init_model else set())
    candidates = [name for name in names if positions[name] not in kept_as_text]
    for name in names:
        if "times" in kinds[name] and positions[name] in kept_as_text:
            raise ConfigError(
                f"column {name!r} of {kinds[name]['times']} holds times, which can't be "
                "categorical. Give it as text, and name it in the argument categorical_feature"
            )
    times = _times(comm, blocks, kinds, candidates, is_final=categorical is not None)
    _refuse_mixed_kinds(kinds, times)
    coded = [name for name in names if kinds[name].keys() & {"text", "numbered categories"}]
    coded = [name for name in coded if name not in times]
    arrays = [source for layout, source in layouts.items() if layout.names is None]
    if coded and arrays:
        raise ConfigError(
            f"column {coded[0]!r} holds categories, which the array {arrays[0]} can't; pass tables"
        )
    label = roles.label_name
    values = _all_values(comm, blocks, coded + ([label] if "text" in kinds[label] else []))
    among_numbers = frozenset[str]().union(*(layout.null_words for layout in layouts))
    checks_text = categorical is not None and init_model is None
    vocabularies = {}
    for name, column in values.items():
        nulls = column.nulls(among_numbers)
        vocabularies[name] = _sorted(column.categories | (column.words - nulls))
        if name == label and nulls:
            raise ConfigError(f"the label column {name!r} holds a null, written {min(nulls)!r}")
        is_chosen = name == label or column.is_declared or positions[name] in named
        if checks_text and "text" in kinds[name] and not is_chosen:
            column.refuse_if_no_categories(name, kinds[name]["text"])
    classes = vocabularies.pop(label, None)
    if init_model is not None:
        vocabularies = extended_vocabularies(init_model, names, vocabularies)
        classes = kept_classes(init_model.class_names, classes)
    chosen = named | {positions[name] for name in coded}
    dialects = {layout.dialect for layout in layouts} - {None}
    dialect = dialects.pop() if len(dialects) == 1 else None
    return FeatureSchema(names, vocabularies, sorted(chosen), classes, times, dialect)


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
        kinds = tuple(block.kinds.items())
        null_words = block.null_words or frozenset()
        layout = BlockLayout(block.features.shape[1], names, kinds, null_words, block.dialect)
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


def _kinds(layouts: Mapping[BlockLayout, str]) -> dict[str, dict[ColumnKind, str]]:
    """Maps each column to the kinds that it has, each with the first source of that kind."""
    sources: dict[str, dict[ColumnKind, str]] = defaultdict(dict)
    for layout, source in layouts.items():
        for name, kind in layout.kinds:
            if kind != "blank":
                sources[name].setdefault(kind, source)
    return sources


def _times(
    comm: RankCommunicator,
    blocks: Sequence[RowBlock],
    kinds: dict[str, dict[ColumnKind, str]],
    candidates: list[str],
    *,
    is_final: bool,
) -> dict[str, str | None]:
    """Unless `is_final`, a later fit may yet name a column of unclear dates as categorical."""
    times: dict[str, str | None] = {name: None for name in kinds if "times" in kinds[name]}
    texts = [name for name in candidates if "text" in kinds[name]]
    for name, dates in survey_dates(blocks, texts, comm.allgather).items() if texts else ():
        if name in times or (dates.are_dates and (is_final or dates.is_clear)):
            times[name] = dates.order(name, None)
    return {name: times[name] for name in candidates if name in times}


def _refuse_mixed_kinds(kinds: dict[str, dict[ColumnKind, str]], times: Collection[str]) -> None:
    for name, found in kinds.items():
        own: list[ColumnKind] = ["times", "text"] if name in times else ["text"]
        ours, others = (
            [kind for kind in own if kind in found],
            [kind for kind in found if kind not in own],
        )
        if ours and others:
            raise ConfigError(
                f"column {name!r} holds {ours[0]} in {found[ours[0]]} but {others[0]} in "
                f"{found[others[0]]}"
            )


def _all_values(
    comm: RankCommunicator, blocks: Sequence[RowBlock], names: list[str]
) -> dict[str, ColumnValues]:
    mine = {name: ColumnValues() for name in names}
    for name, values in mine.items():
        for block in blocks:
            values.add(block, name)
    found = comm.allgather(mine)
    return {name: ColumnValues.union([each[name] for each in found]) for name in names}


def _sorted(categories: set[Any]) -> list[Any]:
    # A shard with nulls has floats where the others have integers.
    return without_repeats(
        int(category) if isinstance(category, float) and category.is_integer() else category
        for category in sorted(categories)
    )


def _plain(categories: list[Any]) -> list[Any]:
    return [str(each) if isinstance(each, str) else each for each in categories]


def _position(column: str | int, positions: Mapping[str, int]) -> int:
    position = positions.get(column, -1) if isinstance(column, str) else column
    if not 0 <= position < len(positions):
        raise ConfigError(f"categorical_feature names {column!r}, which isn't a feature")
    return position
