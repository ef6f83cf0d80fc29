"""What a column of text stands for, judged from all members' values so that they agree."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.blocks import RowBlock
from raymesh.lightgbm._data.columns import NULL_WORDS
from raymesh.lightgbm._data.dates import date_orders, is_placeholder

_MONTH = r"(jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*\.?"
_SHORT = r"([0-2]?\d|3[01])"
_YEAR = r"(1[89]|2[01])\d\d"
_DAY = "|".join(
    (
        rf"{_YEAR}[-/.年] ?{_SHORT}[-/.月] ?{_SHORT}日?",
        rf"{_SHORT}[-/.] ?{_SHORT}[-/.] ?{_YEAR}",
        r"\d\d?/\d\d?/\d\d|\d\d-\d\d-\d\d|[0-3]\d\.[01]\d\.\d\d",
        rf"{_SHORT}(st|nd|rd|th|\.)?[-/ ]?{_MONTH}[-/, ]*(\d\d)?\d\d",
        rf"{_MONTH}[-/ ]{_SHORT}(st|nd|rd|th)?[-/, ]+(\d\d)?\d\d",
        rf"{_SHORT}\.?[- ](de )?[^\W\d]{{3,10}}\.?[- ](de )?{_YEAR}",
    )
)
_TIME = r"\d\d?:\d\d(:\d\d)?([.,]\d+)?\s?([ap]\.?m\.?)?\s?(z|[a-z]{3,4})?"
_DATE = re.compile(rf"([a-z]{{3,9}},? )?({_DAY})([t,: ]+\d\d?[:.h]\d\d.{{0,40}})?", re.IGNORECASE)
_MOMENT = re.compile(
    rf"(\d+ days? )?{_TIME}|{_YEAR}([-/]0[1-9]|[-/]1[0-2]|m\d\d?)|[01]?\d/{_YEAR}"
    rf"|{_MONTH}[- ](\d\d)?\d\d",
    re.IGNORECASE,
)
"""A time of day or a month, of which a few may well be categories."""
_PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_SIGN = "[-+\u2212(]?"
_CURRENCY = r"([A-Z]{0,2}[$€£¥₹₩₽]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|kr\.?|Rs\.?)"
_QUANTITY = re.compile(
    rf"[<>~]?{_SIGN}({_CURRENCY}\s?)?{_SIGN}"
    r"(\d{1,3}([,.'\u2019\s]\d{3})+|\d+)([.,]\d+)?"
    r"\s?(?P<unit>[^\d\s.,)+-][^\d]{0,15}[23]?)?[-)]?"
)
_PLACEHOLDER = re.compile(r"[\W_]*|missing|unknown|none|nil|n\.a\.?|#[A-Z/0]+[!?]", re.IGNORECASE)
_CODE = re.compile(r"[A-Z]{2,5}")
_ID = re.compile(r"\w+([-/_]\w+)*|[A-Z][A-Z\d./ ]+", re.ASCII)
_FEW = 10
"""As many values as this lose little by being categories."""
_OPEN_BAND = re.compile(r"\d\+")
"""As "10+ years" is."""
_MOST_BANDS = 30
_MOST_UNITS = 5
_SAMPLE = 1000


@dataclass
class ColumnValues:
    """The distinct values of a column that the model sees as codes.

    `words` are those in text files that may stand for null, and aren't among `categories`.
    """

    categories: set[Any] = field(default_factory=set)
    words: set[str] = field(default_factory=set)
    has_nulls: bool = False
    is_declared: bool = False
    """Some table has given the column a type for categories."""
    is_from_text_file: bool = False

    def add(self, block: RowBlock, name: str) -> None:
        if name not in block.kinds:
            return
        column = block.coded(name)
        found = set(column.categories or ())
        if block.null_words is not None:
            self.is_from_text_file = True
            self.words |= found & NULL_WORDS
            found -= NULL_WORDS
        self.categories |= found
        self.has_nulls |= bool(np.isnan(column.values).any())
        self.is_declared |= name in block.declared

    @classmethod
    def union(cls, parts: Sequence["ColumnValues"]) -> "ColumnValues":
        return cls(
            set().union(*(part.categories for part in parts)),
            set().union(*(part.words for part in parts)),
            any(part.has_nulls for part in parts),
            any(part.is_declared for part in parts),
            any(part.is_from_text_file for part in parts),
        )

    def nulls(self, among_numbers: Collection[str]) -> set[str]:
        """The words that stand for null. `among_numbers` are those that columns of numbers have.

        Any other word is a category, unless nothing else in the files could mean null. Even then,
        NA is a category among codes such as EU and APAC, and so is "?". Databases' \\N never is.
        """
        words = self.words - self.categories
        if self.categories and not isinstance(next(iter(self.categories)), str):
            return words
        if among_numbers or self.has_nulls or len(words) > 1 or "?" in words:
            return words & {*among_numbers, r"\N"}
        is_code = words == {"NA"} and all(map(_CODE.fullmatch, self.categories))
        return set() if is_code else words

    def refuse_if_no_categories(self, name: str, source: str) -> None:
        """Dates and numbers as categories lose their order, and every new one counts as null."""
        values = sorted(self.categories)
        values = [each.strip() for each in values[:: 1 + len(values) // _SAMPLE]]
        real = [each for each in values if not _PLACEHOLDER.fullmatch(each)]
        dates = _matching(_DATE, real)
        if len(real) > _FEW and not all(map(_is_season, real)):
            dates += _matching(_MOMENT, real)
        if len(dates) > len(real) / 2:
            odd_date = next((each for each in real if not date_orders([each])), None)
            which = "their spellings differ" if odd_date is None else f"{odd_date!r} can't be read"
            problem = f"dates or times, but {which}. Write them as in 2024-01-31 13:45"
        elif (odd := self._odd_number(values, real)) is not None:
            problem = (
                f"numbers, but {odd!r} isn't written as one. Write them with a decimal point, "
                "without thousands separators or units, and leave a missing one empty"
            )
        else:
            return
        raise ConfigError(
            f"column {name!r} of {source} holds {problem}, or leave the column out with "
            "features=. If they are categories, name the column in categorical_feature"
        )

    def _odd_number(self, values: list[str], real: list[str]) -> str | None:
        """If the values are numbers, one of those that make them text."""
        plain = set(_matching(_PLAIN_NUMBER, real))
        written = list(filter(None, map(_QUANTITY.fullmatch, sorted(set(real) - plain))))
        units = {found["unit"] for found in written}
        if len(plain) + len(written) <= len(real) / 2 or len(units) > _MOST_UNITS:
            return None
        if len(real) <= _MOST_BANDS and any(map(_OPEN_BAND.search, real)):
            return None
        has_fractions = any(re.search(r"\d[.,]\d", found[0]) for found in written)
        letters = {unit.upper() for unit in units if unit}
        are_lettered = len(letters) > 1 and all(len(each) == 1 for each in letters)  # As 10A is.
        if are_lettered and not (has_fractions or letters <= set("KMBGT")):
            return None
        if len(written) > len(plain) and (len(real) > _FEW or has_fractions):
            return written[0][0]
        others = [each for each in values if each not in plain]
        if not self.is_from_text_file:
            # A table's digits are text on purpose, as postcodes are, unless a sign such as "?" is.
            others = [each for each in others if re.fullmatch(r"\W+", each)]
        others = [each for each in others if not is_placeholder(each)] or others
        return others[0] if others and len(plain) > _FEW and not _are_ids(plain, others) else None


def odd_text(texts: list[str]) -> str:
    """One that shows why a column isn't numbers."""
    odd = (each for each in texts if not (_PLAIN_NUMBER.fullmatch(each) or is_placeholder(each)))
    return next(odd, texts[0])


def _are_ids(numbers: set[str], others: list[str]) -> bool:
    """Codes such as 007, 12 and A1 are categories, although most of them may be digits."""
    if sum("." in each for each in numbers) > len(numbers) / 2:
        return any(re.fullmatch(r"[A-Z]+\d[\d.]*|\d+\.\d\d?(\.\d+)+", each) for each in others)
    has_zeros = any(re.match(r"0\d", each) for each in numbers)
    return has_zeros or any(_ID.fullmatch(each) and re.search(r"\d", each) for each in others)


def _is_season(text: str) -> bool:
    found = re.fullmatch(r"(\d{4})[-/](\d\d)", text)
    return found is not None and (int(found[1]) + 1) % 100 == int(found[2])


def _matching(pattern: re.Pattern[str], values: Iterable[str]) -> list[str]:
    return list(filter(pattern.fullmatch, values))
