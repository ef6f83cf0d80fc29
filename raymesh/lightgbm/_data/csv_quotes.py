"""Finding a quote that isn't closed, after which Arrow takes a CSV's rows for one value."""

import csv
import io
import re
from collections.abc import Iterator
from typing import Any

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.arrow_errors import as_config_error
from raymesh.lightgbm._data.columns import NULL_WORDS

_LONGEST_VALUE = 1 << 22  # Arrow reads none that is longer.
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?|[-+]?inf", re.IGNORECASE)


def refuse_swallowed_rows(filesystem: Any, path: str, delimiter: str, table: Any) -> None:
    """Reads the file again, strictly, if a value that Arrow read has several lines."""
    import pyarrow as pa
    import pyarrow.compute as pc

    def has_lines(column: Any) -> bool:
        is_text = pa.types.is_string(column.type) or pa.types.is_binary(column.type)
        return is_text and bool(pc.any(pc.match_substring_regex(column.unique(), "[\r\n]")).as_py())

    if any(map(has_lines, table.columns)) or any("\n" in name for name in table.column_names):
        kinds = table.schema.types
        are_numbers = [pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in kinds]
        check_quotes(filesystem, path, delimiter, are_numbers)


def check_quotes(filesystem: Any, path: str, delimiter: str, are_numbers: list[bool]) -> None:
    """`are_numbers` says for each column whether it holds numbers, if that is known."""
    limit = csv.field_size_limit(_LONGEST_VALUE)
    try:
        with as_config_error(f"can't read {path}"), filesystem.open_input_stream(path) as stream:
            lines = io.TextIOWrapper(stream, "utf-8-sig", errors="replace", newline="")
            line = _first_bad_line(lines, delimiter, are_numbers)
    finally:
        csv.field_size_limit(limit)
    if line is not None:
        raise ConfigError(
            f"line {line} of {path} opens a quote that isn't closed, so the rows after it would "
            'be one value. Write a quote within a value twice, inside quotes: "12"" box"'
        )


def _first_bad_line(lines: Iterator[str], delimiter: str, are_numbers: list[bool]) -> int | None:
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    while True:
        line = reader.line_num + 1
        try:
            row = next(reader)
        except StopIteration:
            return None
        except csv.Error:
            if reader.line_num > line:
                return line
            continue  # Text after a closing quote, within one line, loses no row.
        # A second stray quote may have closed the first.
        for value in row if reader.line_num > line else ():
            if any(_is_row(each.split(delimiter), are_numbers) for each in value.splitlines()[1:]):
                return line


def _is_row(values: list[str], are_numbers: list[bool]) -> bool:
    if len(values) != len(are_numbers):
        return False
    pairs = zip(values, are_numbers, strict=True)
    given = {value.strip() for value, is_number in pairs if is_number} - {"", *NULL_WORDS}
    return bool(given) and all(map(_NUMBER.fullmatch, given))
