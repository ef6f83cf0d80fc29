"""CSV and TSV files, as Arrow reads them, and refusing those that it would misread."""

import functools
import math
import re
from contextlib import suppress
from typing import Any

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.arrow_errors import as_config_error
from raymesh.lightgbm._data.blocks import ColumnRoles
from raymesh.lightgbm._data.columns import NULL_WORDS
from raymesh.lightgbm._data.csv_quotes import check_quotes, refuse_swallowed_rows
from raymesh.lightgbm._data.vocabulary import PADDED_QUOTES, plain_text

_SUFFIX = re.compile(r"\.(csv|tsv)(\.(gz|bz2|zst|lz4))?$", re.IGNORECASE)
_PLAIN_NUMBER = r"^\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*$"
_WRITTEN_NUMBER = (
    r"^[-+\x{2212}(\s\p{Sc}]*\p{Nd}[\p{Nd}.,'\x{2019}\s\p{Zs}]*([eE][-+]?\d+)?[-)%\p{Sc}]*\s*$"
)
"""As a spreadsheet shows one: with a decimal comma, separators, a sign of currency or percent."""
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|all):?", re.IGNORECASE)
_FEW = 10
_SEPARATORS = {";": "semicolons", "\t": "tabs", ",": "commas", "|": "bars"}


def delimiter_of(path: str) -> str | None:
    found = _SUFFIX.search(path)
    return None if found is None else "," if found[1].lower() == "csv" else "\t"


def read_columns(
    filesystem: Any, path: str, roles: ColumnRoles
) -> tuple[dict[str, Any], frozenset[str]]:
    """The columns, or none if there are no rows, and how those of numbers write a null.

    In a column of text, a word such as NA stays as it is, since it may be a category.
    """
    table = _read_rows(filesystem, path, roles)
    # pandas writes its index without a name, and a spreadsheet the columns that were once used.
    names = roles.choose([name for name in table.column_names if name], path)
    columns = {}
    null_words: set[str] = set()
    for name in names:
        columns[name], words = _typed(table[name], name, path, roles)
        null_words |= words
    if not names:  # The rows count even if no column does.
        columns = {table.column_names[-1]: table.columns[-1]}
    return columns if len(table) else {}, frozenset(null_words)


def _read_rows(filesystem: Any, path: str, roles: ColumnRoles) -> Any:
    import pyarrow.compute as pc

    text = set(roles.text or ())
    table = _read(filesystem, path, text)
    columns = zip(table.column_names, table.columns, strict=True)
    misread = {name for name, column in columns if _needs_its_text(column, name, roles)}
    if misread:
        del table
        table = _read(filesystem, path, text | misread)
    _check_header(table.column_names, path, roles)
    refuse_swallowed_rows(filesystem, path, delimiter_of(path) or ",", table)
    if table.num_columns > 1:
        is_empty = [column.is_null() for column in table.columns]
        table = table.filter(pc.invert(functools.reduce(pc.and_, is_empty)))
    _refuse_totals(table, path)
    return table.rename_columns([_own_name(name, roles) for name in table.column_names])


def _needs_its_text(column: Any, name: str, roles: ColumnRoles) -> bool:
    """Whether the type that Arrow chose loses something, so that the column is read again."""
    import pyarrow as pa
    import pyarrow.compute as pc

    name = _own_name(name, roles)
    if name in (roles.text or ()):  # Arrow knows a padded name only with its spaces.
        return not pa.types.is_string(column.type)
    if pa.types.is_floating(column.type):
        # Ids beyond int64 have lost digits, and a column of nothing but "nan" may be a category.
        largest = pc.max(column).as_py()
        return bool(2**63 <= largest <= 2**64 or not largest > -math.inf)
    return name in roles.categorical and pa.types.is_temporal(column.type)


def _own_name(name: str, roles: ColumnRoles) -> str:
    """The spaces around a name count only if the user or the model has them too."""
    is_wanted = name in (*(roles.features or ()), *roles.targets, *roles.categorical)
    return name if is_wanted else plain_text(name)


def _read(filesystem: Any, path: str, text: set[str]) -> Any:
    import pyarrow as pa
    from pyarrow import csv

    parsing = csv.ParseOptions(
        delimiter=delimiter_of(path),
        newlines_in_values=True,
        invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
    )
    converting = csv.ConvertOptions(
        column_types=dict.fromkeys(text, pa.string()), null_values=[""], strings_can_be_null=True
    )
    problem = f"can't read {path} (every node needs it under that name)"
    with as_config_error(problem), filesystem.open_input_stream(path) as stream:
        try:
            table = csv.read_csv(stream, parse_options=parsing, convert_options=converting)
            table.column_names  # noqa: B018 (they are decoded only now)
        except UnicodeError:
            raise _not_utf8(path) from None
        except pa.ArrowInvalid as error:
            if "\x00" in str(error) or "UTF8" in str(error):
                raise _not_utf8(path) from None
            if "straddl" in str(error) or "\n" in str(error):
                check_quotes(filesystem, path, parsing.delimiter, [])
            raise ConfigError(
                f"can't read {path}: {error}. {_expected(path, str(error))}"
            ) from None
    return table


def _check_header(names: list[str], path: str, roles: ColumnRoles) -> None:
    if any("\x00" in name for name in names):
        raise _not_utf8(path)
    wanted = [*(roles.features or ()), *roles.targets]
    is_unsplit = len(names) == 1 and names[0] not in wanted
    if is_unsplit or (len(names) > 1 and sum(map(bool, names)) <= 1 and not {*names} & {*wanted}):
        raise ConfigError(f"the first row of {path} is {names}. {_expected(path, names[0])}")


def _refuse_totals(table: Any, path: str) -> None:
    """A report's last row may add the others up, and would be trained on as one of them."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if len(table) < 3:
        return
    is_named = False
    sums = 0
    for column in table.columns:
        last = column[-1].as_py()
        if isinstance(last, str):
            is_named |= bool(_TOTAL.fullmatch(last.strip()))
        elif last and (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
            others = column[:-1]
            is_sum = math.isclose(last, pc.sum(others).as_py() or 0, rel_tol=1e-6)
            # Flags and small counts can match by chance.
            sums += is_sum and (is_named or pc.count_distinct(others).as_py() > _FEW)
    if sums >= (1 if is_named else 2):
        raise ConfigError(f"the last row of {path} holds the totals of the others; remove it")


def _typed(column: Any, name: str, path: str, roles: ColumnRoles) -> tuple[Any, set[str]]:
    """The column as numbers or as text. For numbers, it also returns how they write a null."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_binary(column.type):
        raise _not_utf8(path)
    if not pa.types.is_string(column.type):
        return column, {""} if 0 < column.null_count < len(column) else set()
    if name in (roles.text or ()):
        return column, set()  # The model's categories are matched with or without spaces.
    # The work is done on the distinct values, which are usually few.
    distinct, counts = column.value_counts().flatten()
    text = pc.utf8_trim_whitespace(pc.replace_substring_regex(distinct, PADDED_QUOTES, r"\1"))
    text = _null_where(pc.equal(text, ""), text)
    is_word = pc.is_in(text, pa.array(sorted(NULL_WORDS)))
    values = _null_where(is_word, text)
    if values.null_count < len(values):
        for kind in (pa.int64(), pa.uint64(), pa.float64(), pa.bool_()):
            with suppress(pa.ArrowInvalid):
                numbers = values.cast(kind).take(pc.index_in(column, distinct))
                return numbers, set(text.filter(is_word).to_pylist())
    if name not in (*roles.categorical, roles.group):
        _refuse_written_numbers(values.drop_null(), counts.filter(values.is_valid()), name, path)
    if name in roles.targets and name != roles.label_name:
        text = values
    plain = pa.array([each and plain_text(each) for each in text.to_pylist()], pa.string())
    return column if plain.equals(distinct) else plain.take(pc.index_in(column, distinct)), set()


def _null_where(condition: Any, text: Any) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc

    return pc.if_else(condition, pa.scalar(None, pa.string()), text)


def _refuse_written_numbers(values: Any, counts: Any, name: str, path: str) -> None:
    """Numbers that Arrow takes for text would silently become categories."""
    import pyarrow.compute as pc

    is_plain = pc.match_substring_regex(values, _PLAIN_NUMBER)
    is_number = pc.or_(is_plain, pc.match_substring_regex(values, _WRITTEN_NUMBER))
    if 2 * counts.filter(is_number).sum(min_count=0).as_py() > counts.sum(min_count=0).as_py():
        odd = (values.filter(pc.invert(is_plain)) or values)[0].as_py()
        raise ConfigError(
            f"column {name!r} of {path} holds numbers, but {odd!r} isn't written as one. Write "
            "them with a decimal point, not a decimal comma, without thousands separators or "
            "units, and leave a missing one empty. If they are categories, name the column in "
            "categorical_feature"
        )


def _expected(path: str, text: str) -> str:
    own = delimiter_of(path) or ","
    line = text.rpartition(" columns, got ")[2].partition(": ")[2] or text
    commonest = max(_SEPARATORS, key=lambda each: line.count(each) * (1 if each == own else 2))
    if commonest != own and commonest in line:
        return (
            f"Values seem to be separated by {_SEPARATORS[commonest]}, not by {_SEPARATORS[own]}. "
            "Save it as .csv with commas or .tsv with tabs, and with decimal points"
        )
    return (
        "The first row must be the header with the columns' names, with no title row above it, and "
        "every row must have as many values"
    )


def _not_utf8(path: str) -> ConfigError:
    return ConfigError(f"the encoding of {path} isn't UTF-8; save it as UTF-8")
