"""Quotes in a text file. After one that isn't closed, Arrow takes the rows for one value."""

import csv
import io
import re
from collections.abc import Iterator
from typing import Any

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.dates import is_placeholder

LONGEST_VALUE = 1 << 22
_NUMBER = r"[-+]?[\d.,]+([eE][-+]?\d+)?|[-+]?inf"


def open_quote(text: str, separator: str) -> int | None:
    """The place of the quote that is still open where the text ends, if there is one."""
    for found in _quoted_values(separator).finditer(text):
        if not found["closing"]:
            return found.start()
    return None


def without_padding(text: str, separator: str) -> str:
    """Arrow takes quotes that follow a space for a part of the value."""
    if '"' not in text or not re.search(rf'{re.escape(separator)} +"', text):
        return text
    return _quoted_values(separator).sub(r"\g<value>", text)


def refuse_backslashes(text: str, separator: str, path: str) -> None:
    """Spark and MySQL write a quote within a value as \\", where Arrow would end the value."""
    for found in _quoted_values(separator).finditer(text) if '\\"' in text else ():
        if (
            found["value"].endswith('\\"')
            and text[found.end() : found.end() + 1] not in f"{separator}\r\n"
        ):
            raise ConfigError(
                f"{path} has a backslash before a quote, in {found['value']:.80}. Write a quote "
                'within a value twice instead: "12"" box"'
            )


def with_literal_quotes(text: str, separator: str) -> str:
    """Where nothing is quoted, a value may begin with a quotation, as `"Heroes" live` does."""
    ends = rf"{re.escape(separator)}\r\n"
    quotation = rf'"(?<![^{ends}]")[^"{ends}]*" *[^" {ends}][^{ends}]*'
    if '"' not in text or not re.search(quotation, text):
        return text

    def quoted(found: re.Match[str]) -> str:
        return found[0] if found["value"] else '"' + found[0].replace('"', '""') + '"'

    return re.sub(f"{quotation}|{_quoted_values(separator).pattern}", quoted, text)


def unclosed_quote(path: str, line: int) -> ConfigError:
    return ConfigError(
        f"line {line} of {path} opens a quote that isn't closed, so the rows after it would "
        'be one value. Write a quote within a value twice, inside quotes: "12"" box"'
    )


def refuse_swallowed_rows(chunk: str, separator: str, table: Any, path: str, line: int) -> None:
    """Reads the rows again, strictly. `table` is what Arrow made of them, if it could."""
    import pyarrow.compute as pc

    are_numbers = [
        bool(pc.mean(pc.match_substring_regex(column[:100], rf"^\s*({_NUMBER})\s*$")).as_py())
        for column in (() if table is None else table.columns)
    ]
    limit = csv.field_size_limit(LONGEST_VALUE)
    try:
        bad = _first_bad_line(io.StringIO(chunk, newline=""), separator, are_numbers)
    finally:
        csv.field_size_limit(limit)
    if bad is not None:
        raise unclosed_quote(path, line + bad)


def _quoted_values(separator: str) -> re.Pattern[str]:
    start = rf"(?<![^{re.escape(separator)}\r\n])"
    return re.compile(rf'{start} *+(?P<value>"(?:[^"]++|"")*+(?P<closing>"?))')


def _first_bad_line(lines: Iterator[str], separator: str, are_numbers: list[bool]) -> int | None:
    reader = csv.reader(lines, delimiter=separator, strict=True)
    while True:
        line = reader.line_num
        try:
            row = next(reader)
        except StopIteration:
            return None
        except csv.Error:
            if reader.line_num > line + 1:
                return line
            continue  # Text after a closing quote, within one line, loses no row.
        # A second stray quote may have closed the first.
        for at, value in enumerate(row) if reader.line_num > line + 1 else ():
            first, *later = [each.split(separator) for each in value.splitlines() if each] or [[]]
            later[-1:] = [last + row[at + 1 :] for last in later[-1:]]
            rows = sum(_is_row(each, are_numbers) for each in later)
            if at + len(first) == len(row) and rows > len(later) / 2:
                return line


def _is_row(values: list[str], are_numbers: list[bool]) -> bool:
    if len(values) != len(are_numbers):
        return False
    pairs = zip(values, are_numbers, strict=True)
    given = [value.strip() for value, is_number in pairs if is_number and not is_placeholder(value)]
    return bool(given) and all(re.fullmatch(_NUMBER, value) for value in given)
