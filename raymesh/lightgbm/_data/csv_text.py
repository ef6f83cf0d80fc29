"""The columns of CSV and TSV files. Members read parts, and agree on what each column holds.

A chunk is read as it looks by itself. If the others show that it looked wrong, as ids do before
the first one with a letter, it is read again.
"""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.blocks import ColumnRoles, RowBlock
from raymesh.lightgbm._data.csv_cells import COMMA, MARKS, POINT, Spelling, read_cells
from raymesh.lightgbm._data.csv_rows import TextFile, not_utf8
from raymesh.lightgbm._data.files import DataFile
from raymesh.lightgbm._data.vocabulary import plain_text
from raymesh.lightgbm._engine.communicator import AllGather

_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|all):?", re.IGNORECASE)
_FEW = 10


class _Decisions(NamedTuple):
    """By column, its kind, and by file, its decimal mark."""

    kinds: dict[str, str]
    marks: dict[str, str]


@dataclass
class _Survey:
    """What some rows of a file show."""

    path: str
    separator: str
    spellings: set[tuple[str, Spelling]] = field(default_factory=set)
    sums: dict[str, float] = field(default_factory=functools.partial(defaultdict, float))
    varied: set[str] = field(default_factory=set)
    rows: int = 0
    last_offset: int = -1
    last_numbers: dict[str, float] = field(default_factory=dict)
    last_is_named_total: bool = False


def read_text_files(
    parts: Sequence[tuple[DataFile, slice]], roles: ColumnRoles, allgather: AllGather
) -> list[list[RowBlock]]:
    """The blocks of each of this rank's parts. Every rank calls it."""

    def read(decided: _Decisions) -> list[tuple[list[RowBlock], _Survey]]:
        return [_read_part(*part, roles, decided, is_careful) for part in parts]

    def gather_surveys() -> list[_Survey]:
        return [each for some in allgather([survey for _, survey in found or ()]) for each in some]

    undecided, is_careful, found = _Decisions({}, {}), False, None
    with suppress(ConfigError):  # The careful reading raises it again, unless a cut had caused it.
        found = read(undecided)
    if is_careful := any(allgather(found is None)):
        found = None
        found = read(undecided)
    surveys = gather_surveys()
    decided = _decide(surveys)
    if any(_is_misread(survey, decided) for survey in surveys):
        found = None
        found = read(decided)
        surveys = gather_surveys()
    for same_file in _by_file(surveys):
        _refuse_totals(same_file)
    return [blocks for blocks, _ in found or ()]


def _read_part(
    file: DataFile, span: slice, roles: ColumnRoles, decided: _Decisions, is_careful: bool
) -> tuple[list[RowBlock], _Survey]:
    import pyarrow as pa

    text_file = TextFile(file.filesystem, file.path, file.size, roles)
    survey = _Survey(file.path, text_file.header.separator)
    blocks: list[RowBlock] = []
    places = _places(text_file.header.names, roles, file.path)
    features = roles.features or [name for name in places if name not in roles.targets]
    coded = {name for at, name in enumerate(features) if at in roles.categorical}
    coded |= {*roles.categorical, roles.group} & places.keys()  # type: ignore[arg-type]
    mark = decided.marks.get(file.path, POINT)
    for offset, table in text_file.tables(span, file.length, is_careful=is_careful):
        if not len(table := _without_empty_rows(table)):
            continue
        columns, null_words = {}, set[str]()
        for name, place in places.items():
            cells = _as_text(table.column(place).combine_chunks(), file.path)
            if name in (roles.text or ()):
                columns[name] = cells  # The model's categories match with or without spaces.
                continue
            spelling = Spelling("text")
            if decided.kinds.get(name) != "text":
                cells, spelling = read_cells(cells, mark, only_plain=name in coded)
            if spelling.kind == "words" and decided.kinds.get(name) in ("numbers", "times"):
                cells = pa.nulls(len(cells))
            columns[name] = _plain(cells) if pa.types.is_string(cells.type) else cells
            if cells.null_count < len(cells):
                survey.spellings.add((name, spelling))
            null_words |= spelling.null_words
        _note_sums(survey, offset, table, columns)
        blocks += file.blocks(columns, roles, frozenset(null_words))
    pa.default_memory_pool().release_unused()
    return blocks, survey


def _places(header: list[str], roles: ColumnRoles, path: str) -> dict[str, int]:
    """pandas writes its index without a name, and a spreadsheet the columns that were once used.

    The spaces around a name count only if the user or the model has them too.
    """
    names = [name if name in roles.named else plain_text(name) for name in header]
    chosen = roles.choose([name for name in names if name], path)
    return {own: names.index(name) for name, own in chosen.items()}


def _without_empty_rows(table: Any) -> Any:
    import pyarrow.compute as pc

    if table.num_columns == 1 or not all(column.null_count for column in table.columns):
        return table
    return table.filter(functools.reduce(pc.or_, (column.is_valid() for column in table.columns)))


def _as_text(cells: Any, path: str) -> Any:
    import pyarrow as pa

    with suppress(pa.ArrowInvalid):
        return cells.cast(pa.string())
    raise not_utf8(path)


def _plain(cells: Any) -> Any:
    """The work is done on the distinct values, which are usually few."""
    import pyarrow as pa

    coded = cells.dictionary_encode()
    plain = [plain_text(each) or None for each in coded.dictionary.to_pylist()]
    return pa.array(plain, pa.string()).take(coded.indices)


def _decide(surveys: list[_Survey]) -> _Decisions:
    by_column = defaultdict[str, set[Spelling]](set)
    for survey in surveys:
        for name, spelling in survey.spellings:
            by_column[name].add(spelling)
    kinds = {name: _kind(spellings) for name, spellings in by_column.items()}
    marks = {}
    for same_file in _by_file(surveys):
        spellings = {each for survey in same_file for each in survey.spellings}
        numbers = [(name, each) for name, each in spellings if kinds[name] == "numbers"]
        marks[same_file[0].path] = _decimal_mark(numbers, same_file[0])
    return _Decisions(kinds, marks)


def _kind(spellings: set[Spelling]) -> str:
    real = [each for each in spellings if each.kind != "words"]
    kinds = {each.kind for each in real}
    units = {unit for each in real for unit in each.units}
    return kinds.pop() if len(kinds) == len(units) == 1 else "text"


def _decimal_mark(numbers: list[tuple[str, Spelling]], file: _Survey) -> str:
    """A file has one. In 1.234 it is the point, unless semicolons hint at another language."""
    shown = {mark: name for name, each in numbers if each.marks != MARKS for mark in each.marks}
    advice = "Write all numbers with a decimal point and without thousands separators"
    if len(shown) == 2:
        raise ConfigError(
            f"{file.path} has decimal points in column {shown[POINT]!r}, and decimal commas in "
            f"{shown[COMMA]!r}. {advice}, or name a column of categories in categorical_feature"
        )
    for name, spelling in () if shown else numbers:
        if spelling.doubtful and (COMMA in spelling.doubtful or file.separator == ";"):
            raise ConfigError(
                f"column {name!r} of {file.path} holds {spelling.doubtful!r}, and nothing in the "
                f"file shows whether that has decimals or thousands. {advice}, and separate "
                "the columns with commas"
            )
    return next(iter(shown), POINT)


def _is_misread(survey: _Survey, decided: _Decisions) -> bool:
    return any(
        (spelling.kind in ("text", "words")) != (decided.kinds[name] == "text")
        or (spelling.doubtful is not None and decided.marks[survey.path] != POINT)
        for name, spelling in survey.spellings
    )


def _by_file(surveys: list[_Survey]) -> Iterable[list[_Survey]]:
    files = defaultdict(list)
    for survey in surveys:
        files[survey.path].append(survey)
    return files.values()


def _note_sums(survey: _Survey, offset: int, table: Any, columns: dict[str, Any]) -> None:
    import pyarrow as pa
    import pyarrow.compute as pc

    survey.rows += len(table)
    survey.last_offset, survey.last_numbers = offset, {}
    last_row = [(column[-1].as_py() or b"").decode(errors="replace") for column in table.columns]
    survey.last_is_named_total = any(_TOTAL.fullmatch(cell.strip()) for cell in last_row)
    for name, column in columns.items():
        if pa.types.is_floating(column.type):
            survey.sums[name] += pc.sum(column, min_count=0).as_py()
            survey.last_numbers[name] = column[-1].as_py() or 0
            if name not in survey.varied and pc.count_distinct(column).as_py() > _FEW + 1:
                survey.varied.add(name)


def _refuse_totals(same_file: list[_Survey]) -> None:
    """A report's last row may add the others up, and would be trained on as one of them."""
    end = max(same_file, key=lambda survey: survey.last_offset)
    # A file may be listed several times.
    parts = {survey.last_offset: survey for survey in same_file}.values()
    sums = 0
    for name, last in end.last_numbers.items():
        is_sum = last != 0 and math.isfinite(last)
        is_sum &= math.isclose(2 * last, sum(each.sums[name] for each in parts), rel_tol=1e-6)
        # Flags and small counts can match by chance.
        sums += is_sum and (end.last_is_named_total or any(name in each.varied for each in parts))
    if sum(each.rows for each in parts) >= 3 and sums >= (1 if end.last_is_named_total else 2):
        raise ConfigError(f"the last row of {end.path} holds the totals of the others; remove it")
