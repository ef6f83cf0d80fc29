"""Finding a value's code among the categories that a model knows."""

import functools
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.columns import NULL_WORDS, NumericColumn, look_up, may_be_rounded
from raymesh.lightgbm._engine.arrays import Array
from raymesh.lightgbm._engine.intervals import Interval, IntervalText, parse_interval

_EXAMPLES = 3


class Vocabulary:
    """The categories of one column. A category's code is its position."""

    def __init__(self, categories: list[Any]) -> None:
        self.categories = categories
        self.is_text = isinstance(categories[0], str) if categories else False
        self._codes = {category: code for code, category in enumerate(categories)}

    def codes(self, categories: Sequence[Any], where: str) -> Array:
        """NaN stands for a category that the model doesn't know."""
        codes = np.array([self._codes.get(category, np.nan) for category in categories])
        if self.is_text and isinstance(categories[0], str):
            for position in np.flatnonzero(np.isnan(codes)).tolist():
                codes[position] = self._code_of_other_spelling(categories[position], where)
        return codes

    def refuse_rounded(self, values: Array, where: str) -> None:
        """Floats can't tell apart the ids that are too long for them."""
        if values.dtype.kind == "f" and may_be_rounded(values).any():
            as_float = values.dtype.type
            if any(float(as_float(category)) != category for category in self.categories):
                raise ConfigError(
                    f"{where} holds ids as floats, which have lost their last digits. Pass a "
                    "table that has them as whole numbers (Int64, if some are null)"
                )

    @functools.cached_property
    def in_an_array(self) -> Literal["codes", "values"] | None:
        """What an array holds for this column, or None if it could be either."""
        try:
            numbers = np.array([float(category) for category in self.categories])
        except ValueError:
            return "codes"
        codes = np.arange(len(numbers))
        if np.array_equal(numbers, codes):
            return "codes"
        return None if self.is_text or np.isin(numbers, codes).any() else "values"

    def _code_of_other_spelling(self, text: str, where: str) -> float:
        key = _spelling_key(text)
        if key in self._codes_by_key:
            return self._codes_by_key[key]
        # Text such as "(1, 2)" is more likely a pair.
        is_band = isinstance(key, Interval) and (
            isinstance(text, IntervalText) or key.has_left != key.has_right
        )
        for known, code in self._intervals if is_band else ():
            if known.overlaps(key):  # type: ignore[arg-type]
                raise ConfigError(
                    f"{where} holds the interval {text}, but the model knows "
                    f"{self.categories[code]}. Cut it with the edges that training had"
                )
        return np.nan

    @functools.cached_property
    def _codes_by_key(self) -> dict[Hashable, int]:
        """Of two categories with one key, the first counts."""
        return {_spelling_key(text): code for text, code in reversed(self._codes.items())}

    @functools.cached_property
    def _intervals(self) -> list[tuple[Interval, int]]:
        keys = self._codes_by_key.items()
        return [(key, code) for key, code in keys if isinstance(key, Interval)]


def without_repeats(categories: Iterable[Any]) -> list[Any]:
    """Keeps the first of equal categories, and of equal intervals that are written differently."""
    first: dict[Hashable, Any] = {}
    for category in categories:
        key = parse_interval(category) if isinstance(category, IntervalText) else None
        first.setdefault(key or category, category)
    return list(dict.fromkeys(first.values()))


def plain_text(text: str) -> str:
    """Text without padding, and with one spelling for the spaces and accents that look alike."""
    unpadded = text.rstrip("\0").strip()
    return unicodedata.normalize("NFC", unpadded).replace("\N{NO-BREAK SPACE}", " ")


def _spelling_key(text: str) -> Hashable:
    plain = plain_text(text)
    return parse_interval(plain) or plain


@dataclass
class UnknownCategories:
    """Watches some rows for a column in which the model knows no value."""

    known: set[str] = field(default_factory=set)
    """The columns in which the model has known a value."""
    rows: dict[str, int] = field(default_factory=dict)
    examples: dict[str, set[Any]] = field(default_factory=dict)

    def count(self, name: str, column: NumericColumn, codes: Array) -> None:
        """`codes` has the code of each of the column's categories."""
        if name in self.known or not column.categories:
            return
        if not np.isnan(look_up(column.values, codes)).all():
            self.known.add(name)
            return
        present = column.values[~np.isnan(column.values)]
        for position, rows in zip(*np.unique(present, return_counts=True), strict=True):
            category = column.categories[int(position)]
            if str(category).strip() not in ("", *NULL_WORDS):
                self._add(name, int(rows), [category])

    def include(self, other: "UnknownCategories") -> None:
        self.known |= other.known
        for name, rows in other.rows.items():
            self._add(name, rows, other.examples[name])

    def check(self, vocabularies: dict[str, list[Any]], source: str, *, is_whole: bool) -> None:
        """One row may bring a new category. So may a part of the data that has only that one."""
        for name, examples in self.examples.items():
            if name not in self.known and (self.rows[name] if is_whole else len(examples)) > 1:
                raise ConfigError(
                    f"the model knows none of the values in column {name!r} of {source}. It has "
                    f"{sorted(examples)}, and training had {vocabularies[name][:_EXAMPLES]}. "
                    "Spell them as in training. If they are all new, set the column to null"
                )

    def _add(self, name: str, rows: int, categories: Iterable[Any]) -> None:
        self.rows[name] = self.rows.get(name, 0) + rows
        examples = self.examples.setdefault(name, set())
        if len(examples) < _EXAMPLES:
            examples.update(categories)
