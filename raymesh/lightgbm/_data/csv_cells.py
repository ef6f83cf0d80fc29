"""Some cells of a text file's column as numbers or times, with what they show of their spelling."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from raymesh.lightgbm._data.columns import NULL_WORDS
from raymesh.lightgbm._data.dates import PLACEHOLDERS

CellKind = Literal["numbers", "times", "text", "words"]
"""Words such as NA are nulls if the column's other cells are numbers, and otherwise text."""
POINT, COMMA = ".", ","
MARKS = frozenset((POINT, COMMA))

_LETTERS = "usd|eur|gbp|chf|jpy|cny|inr|cad|aud|sek|nok|dkk|pln|kr|zł|kč"
_UNIT = rf"(?:r|us)?\p{{Sc}}|%|\b(?:{_LETTERS})\.? | (?:{_LETTERS})\.?$"
_MAYBE_NO_NUMBER = r"^(\d+|[1-9]\d?[.,]\d\d?|\d{1,3}(\.\d{3}){3})$"
"""Versions, lists such as 1,2 and IP addresses look like numbers with a certain decimal mark."""
_ACCOUNTING_ZERO = " -   "
_GLANCE = 20
"""This many cells are tried first, since most tries fail at once."""


def _spelling(mark: str, thousands: str) -> str:
    """Groups of two digits are Indian."""
    groups = rf"[1-9]\d{{0,2}}(?:[{thousands}' \x{{2019}}]\d\d\d)+|[1-9]\d?(?:,\d\d)+,\d\d\d"
    whole = groups if mark == POINT else groups.partition("|")[0]
    return rf"^[-+]?(?:(?:{whole}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?$|^[-+]?inf$"


_SPELLINGS = {POINT: _spelling(POINT, COMMA), COMMA: _spelling(COMMA, POINT)}


@dataclass(frozen=True)
class Spelling:
    """`marks` are the decimal marks that fit. If both do, `doubtful` is a cell that they differ on.

    With `is_sure`, only numbers are written so. With `is_grouped`, the doubtful cells seem to have
    thousands, since no program writes both 1.250 and 750 as decimals. `units` has the signs of
    currency or percent beside the numbers, and "" for none.
    """

    kind: CellKind
    marks: frozenset[str] = MARKS
    doubtful: str | None = None
    units: frozenset[str] = frozenset({""})
    null_words: frozenset[str] = frozenset()
    is_sure: bool = False
    is_grouped: bool = False


def read_cells(cells: Any, mark: str, *, only_plain: bool) -> tuple[Any, Spelling]:
    """The cells as numbers or times, or else as they are. `mark` counts where both would fit."""
    import pyarrow as pa
    import pyarrow.compute as pc

    nulls = frozenset([""] if cells.null_count else [])
    if cells.null_count == len(cells):
        return cells, Spelling("words")
    numbers = _plain_numbers(cells)
    if numbers is None or pc.any(pc.is_nan(numbers)).as_py():
        zeros = pc.if_else(pc.equal(cells, _ACCOUNTING_ZERO), "0", cells)
        trimmed = pc.utf8_trim_whitespace(zeros)
        is_word = pc.is_in(pc.utf8_lower(trimmed), pa.array(sorted(PLACEHOLDERS)))
        nulls |= {"", *NULL_WORDS}.intersection(trimmed.filter(is_word).unique().to_pylist())
        real = pc.if_else(is_word, pa.scalar(None, pa.string()), trimmed)
        if real.null_count == len(real):
            return cells, Spelling("words")
        numbers = _plain_numbers(real)
    else:
        real = cells
    if numbers is not None and (only_plain or not _has_points(real)):
        return numbers, Spelling("numbers", null_words=nulls)
    if numbers is not None and _are_months(real):
        return cells, Spelling("text")
    if numbers is not None and not _all_match(real, _SPELLINGS[COMMA]):
        is_sure = not _all_match(real, _MAYBE_NO_NUMBER)
        return numbers, Spelling("numbers", frozenset([POINT]), null_words=nulls, is_sure=is_sure)
    if not only_plain and (written := _written_numbers(real, mark, nulls)):
        return written
    if not only_plain and (times := _iso_times(real)) is not None:
        return times, Spelling("times")
    return cells, Spelling("text")


def are_codes(numbers: Any) -> bool:
    """Whether LightGBM takes them as categories. Versions and phone numbers must stay text."""
    import pyarrow.compute as pc

    numbers = numbers.cast("float64", safe=False)
    are_wrong = pc.or_(pc.greater(numbers, pc.floor(numbers)), pc.greater(numbers, 2**31 - 2))
    return not pc.any(are_wrong).as_py()


def _are_months(cells: Any) -> bool:
    """01.2024 is no number, although 10.2024 by itself would be."""
    return _all_match(cells, r"^[01]\d\.(19|20)\d\d$") and not _all_match(cells, "^1")


def _plain_numbers(cells: Any) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc

    numbers = _cast(cells, pa.float64())
    if numbers is None:
        return _cast(cells, pa.bool_(), pa.float32())
    largest = pc.max(pc.abs(numbers)).as_py() or 0
    if largest >= 2**53:  # Such ids would lose digits.
        return _cast(cells, pa.int64()) or _cast(cells, pa.uint64()) or numbers
    narrow = numbers.cast(pa.float32())
    return narrow if largest <= 2**24 and narrow.cast(pa.float64()).equals(numbers) else numbers


def _written_numbers(cells: Any, mark: str, nulls: frozenset[str]) -> tuple[Any, Spelling] | None:
    """As a spreadsheet shows them: with a decimal comma, thousands, a currency or a percent."""
    import pyarrow as pa
    import pyarrow.compute as pc

    glance = _bare(cells.drop_null()[:_GLANCE])[0]
    if not any(_all_match(glance, spelling) for spelling in _SPELLINGS.values()):
        return None
    is_bare = any(_all_match(cells, spelling) for spelling in _SPELLINGS.values())
    bare, units = (cells, frozenset([""])) if is_bare else _bare(cells)
    marks = frozenset(each for each in MARKS if _all_match(bare, _SPELLINGS[each]))
    if not marks:
        return None
    doubtful, is_sure, is_grouped = None, False, False
    if marks == MARKS:
        marked = cells.filter(pc.match_substring_regex(bare, "[.,]"))
        doubtful = marked[0].as_py() if len(marked) else None
        is_grouped = _any_match(bare, r"[.,]\d\d0$") and _any_match(bare, r"^-?[1-9]\d*$")
    else:
        (mark,), is_sure = marks, not _all_match(cells, _MAYBE_NO_NUMBER)
    for thousands in (*(MARKS - {mark}), "'", " ", "\N{RIGHT SINGLE QUOTATION MARK}"):
        bare = pc.replace_substring(bare, thousands, "")
    bare = pc.replace_substring(bare, mark, POINT)
    if "%" in units:
        bare = pc.binary_join_element_wise(bare, "e-2", "")
    numbers = _plain_numbers(bare.cast(pa.string()))
    if numbers is None:
        return None
    return numbers, Spelling("numbers", marks, doubtful, units, nulls, is_sure, is_grouped)


def _bare(cells: Any) -> tuple[Any, frozenset[str]]:
    """The cells with a plain minus in front and without their units, and those units."""
    import pyarrow.compute as pc

    cells = pc.utf8_lower(pc.utf8_normalize(cells, "NFKC"))
    units = pc.extract_regex(cells.drop_null(), rf"(?P<unit>{_UNIT}|$)")
    for pattern, replacement in (
        (r"\x{2212}", "-"),
        (rf"^([-+(]?) ?(?:{_UNIT}) *| *(?:{_UNIT})([-)]?)$", r"\1\2"),
        (r"^-$", "0"),  # As accounts write $ -.
        (r"(\d[.,])[-\x{2013}\x{2014}]+$", r"\100"),  # The price 99,- isn't negative.
        (r"^\((.*)\)$|^([^-]*)-$", r"-\1\2"),
    ):
        cells = pc.replace_substring_regex(cells, pattern, replacement, max_replacements=1)
    return cells, frozenset(units.flatten()[0].unique().to_pylist())


def _iso_times(cells: Any) -> Any:
    """Any other spelling stays text here, and is read once all members know the column."""
    import pyarrow as pa

    if not _all_match(cells, r"^\d{4}-\d\d-\d\d"):
        return None
    return _cast(cells, pa.timestamp("us")) or _cast(cells, pa.timestamp("us", "UTC"))


def _cast(cells: Any, *kinds: Any) -> Any:
    import pyarrow as pa

    with suppress(pa.ArrowInvalid):
        cells[:_GLANCE].cast(kinds[0])
        for kind in kinds:
            cells = cells.cast(kind)
        return cells
    return None


def _all_match(cells: Any, pattern: str) -> bool:
    import pyarrow.compute as pc

    return all(
        pc.all(pc.match_substring_regex(some, pattern, ignore_case=True), min_count=0).as_py()
        for some in (cells[:_GLANCE], cells)
    )


def _any_match(cells: Any, pattern: str) -> bool:
    import pyarrow.compute as pc

    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def _has_points(cells: Any) -> bool:
    import pyarrow.compute as pc

    return any(pc.any(pc.match_substring(some, POINT)).as_py() for some in (cells[:_GLANCE], cells))
