"""CSV and TSV files, as Arrow reads them, and refusing those that it would misread."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.blocks import ColumnRoles

_SUFFIX = re.compile(r"\.(csv|tsv)(\.(gz|bz2|zst|lz4))?$", re.IGNORECASE)
_PLAIN_NUMBER = r"^\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*$"
_WRITTEN_NUMBER = (
    r"^[-+\x{2212}(\s\p{Sc}]*\p{Nd}[\p{Nd}.,'\x{2019}\s\p{Zs}]*([eE][-+]?\d+)?[-)%\p{Sc}]*\s*$"
)
"""As a spreadsheet shows one: with a decimal comma, separators, a sign of currency or percent."""
_SEPARATORS = {";": "semicolons", "\t": "tabs", ",": "commas", "|": "bars"}


def delimiter_of(path: str) -> str | None:
    found = _SUFFIX.search(path)
    return None if found is None else "," if found[1].lower() == "csv" else "\t"


def read_columns(filesystem: Any, path: str, roles: ColumnRoles) -> Iterator[dict[str, Any]]:
    import pyarrow.compute as pc

    table = _read(filesystem, path, roles)
    _check_header(table.column_names, path, roles)
    is_empty = [column.is_null() for column in table.columns]
    table = table.filter(pc.invert(functools.reduce(pc.and_, is_empty)))
    # pandas writes its index without a name, and a spreadsheet the columns that were once used.
    names = roles.choose([name for name in table.column_names if name], path)
    for name in names:
        _check_column(table[name], name, path, roles)
    if len(table):
        yield {name: table[name] for name in names or table.column_names[-1:]}


def _read(filesystem: Any, path: str, roles: ColumnRoles) -> Any:
    import pyarrow as pa
    from pyarrow import csv

    parsing = csv.ParseOptions(
        delimiter=delimiter_of(path),
        newlines_in_values=True,
        invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
    )
    types = dict.fromkeys(roles.text or (), pa.string())
    converting = csv.ConvertOptions(column_types=types, strings_can_be_null=True)
    try:
        with filesystem.open_input_stream(path) as stream:
            table = csv.read_csv(stream, parse_options=parsing, convert_options=converting)
        table.column_names  # noqa: B018 (they are decoded only now)
    except UnicodeError:
        raise _not_utf8(path) from None
    except OSError as error:
        raise ConfigError(
            f"can't read {path} (every node needs it under that name): {error}"
        ) from None
    except pa.ArrowException as error:
        if "\x00" in str(error) or "UTF8" in str(error):
            raise _not_utf8(path) from None
        raise ConfigError(f"can't read {path}: {error}. {_expected(path, str(error))}") from None
    return table


def _check_header(names: list[str], path: str, roles: ColumnRoles) -> None:
    if any("\x00" in name for name in names):
        raise _not_utf8(path)
    wanted = [*(roles.features or ()), *roles.targets]
    is_unsplit = len(names) == 1 and names[0] not in wanted
    if is_unsplit or (len(names) > 1 and sum(map(bool, names)) <= 1 and not {*names} & {*wanted}):
        raise ConfigError(f"the first row of {path} is {names}. {_expected(path, names[0])}")
    for name in set(wanted) - set(names):
        for padded in [each for each in names if each.strip() == name]:
            raise ConfigError(f"{path} has the column {padded!r}; remove the spaces around it")


def _check_column(column: Any, name: str, path: str, roles: ColumnRoles) -> None:
    """Numbers that Arrow takes for text would silently become categories."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_binary(column.type):
        raise _not_utf8(path)
    if not pa.types.is_string(column.type) or name in (roles.text or ()):
        return
    if name in (*roles.categorical, roles.group):
        return
    values = column.drop_null()
    distinct = set(values.unique().to_pylist())
    for padded in sorted(
        each for each in distinct if each.strip() in distinct and each != each.strip()
    ):
        raise ConfigError(
            f"column {name!r} of {path} has both {padded!r} and {padded.strip()!r}, which would be "
            "two categories; remove the spaces"
        )
    is_plain = pc.match_substring_regex(values, _PLAIN_NUMBER)
    is_number = pc.or_(is_plain, pc.match_substring_regex(values, _WRITTEN_NUMBER))
    if len(values) and pc.mean(is_number).as_py() > 0.5:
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
