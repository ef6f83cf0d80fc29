"""The columns of CSV and TSV files. Members read parts, and agree on what each column holds.

A chunk is read as it looks by itself. If the others show that it looked wrong, as ids do before
the first one with a letter, it is read again.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.blocks import ColumnRoles, RowBlock
from raymesh.lightgbm._data.csv_cells import POINT, Spelling, are_codes, read_cells
from raymesh.lightgbm._data.csv_marks import decimal_mark
from raymesh.lightgbm._data.csv_rows import TextFile, gap_or_nulls, not_utf8
from raymesh.lightgbm._data.csv_totals import Sums, refuse_totals
from raymesh.lightgbm._data.files import DataFile
from raymesh.lightgbm._data.vocabulary import plain_text
from raymesh.lightgbm._engine.communicator import AllGather


class _Decisions(NamedTuple):
    """By column, its kind, and by file, its decimal mark if it shows one."""

    kinds: dict[str, str]
    marks: dict[str, str]


@dataclass
class _Survey:
    """What some rows of a file show."""

    path: str
    separator: str
    spellings: set[tuple[str, Spelling]] = field(default_factory=set)
    sums: Sums = field(default_factory=Sums)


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
    decided = _decide(surveys, roles)
    if any(_is_misread(survey, decided) for survey in surveys):
        found = None
        found = read(decided)
        surveys = gather_surveys()
    for same_file in _by_file(surveys):
        refuse_totals(same_file[0].path, [survey.sums for survey in same_file])
    for blocks, survey in found or ():
        for block in blocks if survey.path in decided.marks else ():
            block.dialect = survey.separator + decided.marks[survey.path]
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
    named = {*roles.categorical}
    coded = {name for at, name in enumerate(features) if at in named or name in named}
    mark = decided.marks.get(file.path, POINT)
    tables = text_file.tables(span, file.length, is_careful=is_careful)
    has_only_features = roles.label is None and len(places) == len(text_file.header.names)
    for offset, table in _without_empty_rows(tables, file.path, may_be_nulls=has_only_features):
        columns, null_words = {}, set[str]()
        for name, place in places.items():
            cells = _as_text(table.column(place).combine_chunks(), file.path)
            if name in (roles.text or ()):
                columns[name] = cells  # The model's categories match with or without spaces.
                continue
            spelling = Spelling("text")
            if decided.kinds.get(name) != "text":
                is_id = name in coded or name == roles.group
                read, seen = read_cells(cells, mark, only_plain=is_id)
                is_new = name in coded and roles.text is None and seen.kind == "numbers"
                cells, spelling = (
                    (cells, spelling) if is_new and not are_codes(read) else (read, seen)
                )
            if spelling.kind == "words" and decided.kinds.get(name) in ("numbers", "times"):
                cells = pa.nulls(len(cells))
            columns[name] = _plain(cells) if pa.types.is_string(cells.type) else cells
            if cells.null_count < len(cells):
                survey.spellings.add((name, spelling))
            null_words |= spelling.null_words
        survey.sums.add(offset, table, columns)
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


def _without_empty_rows(
    tables: Iterable[tuple[int, Any]], path: str, *, may_be_nulls: bool
) -> Iterator[tuple[int, Any]]:
    """With `may_be_nulls`, skipping a row among others might shift the later predictions."""
    import pyarrow.compute as pc

    has_skipped = False
    for offset, table in tables:
        kept, is_shifted = table, has_skipped
        if table.num_columns > 1 and all(column.null_count for column in table.columns):
            is_kept = functools.reduce(pc.or_, (column.is_valid() for column in table.columns))
            kept = table.filter(is_kept)
            is_shifted |= not pc.all(is_kept[: len(kept)], min_count=0).as_py()
            has_skipped |= len(kept) < len(table)
        if len(kept) and is_shifted and may_be_nulls:
            raise gap_or_nulls(path)
        if len(kept):
            yield offset, kept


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


def _decide(surveys: list[_Survey], roles: ColumnRoles) -> _Decisions:
    by_column = defaultdict[str, set[Spelling]](set)
    for survey in surveys:
        for name, spelling in survey.spellings:
            by_column[name].add(spelling)
    kinds = {name: _kind(spellings) for name, spellings in by_column.items()}
    marks = {}
    for same_file in _by_file(surveys):
        spellings = {each for survey in same_file for each in survey.spellings}
        numbers = [(name, each) for name, each in spellings if kinds[name] == "numbers"]
        path, separator = same_file[0].path, same_file[0].separator
        if mark := decimal_mark(numbers, path, separator, roles.dialect):
            marks[path] = mark
    return _Decisions(kinds, marks)


def _kind(spellings: set[Spelling]) -> str:
    real = [each for each in spellings if each.kind != "words"]
    kinds = {each.kind for each in real}
    units = {unit for each in real for unit in each.units}
    return kinds.pop() if len(kinds) == len(units) == 1 else "text"


def _is_misread(survey: _Survey, decided: _Decisions) -> bool:
    return any(
        (spelling.kind in ("text", "words")) != (decided.kinds[name] == "text")
        or (spelling.doubtful is not None and decided.marks.get(survey.path, POINT) != POINT)
        for name, spelling in survey.spellings
    )


def _by_file(surveys: list[_Survey]) -> Iterable[list[_Survey]]:
    files = defaultdict(list)
    for survey in surveys:
        files[survey.path].append(survey)
    return files.values()
