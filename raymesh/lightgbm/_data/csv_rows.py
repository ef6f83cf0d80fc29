"""A text file's header, and its rows in chunks, so that each member reads only its own."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.arrow_errors import as_config_error
from raymesh.lightgbm._data.blocks import ColumnRoles, name_key
from raymesh.lightgbm._data.csv_quotes import (
    LONGEST_VALUE,
    open_quote,
    refuse_backslashes,
    refuse_swallowed_rows,
    unclosed_quote,
    with_literal_quotes,
    without_padding,
)

_SUFFIX = re.compile(r"\.(csv|tsv)(?:\.(gz|bz2|zst|lz4))?$", re.IGNORECASE)
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}
_SEPARATORS = ",\t;|"
_BYTES = "latin-1"
"""It gives each byte a character, so Python finds the ends of lines, and offsets count bytes."""
_ROW_COUNT = re.compile(r"\(\d+ rows?( affected)?\)")
"""psql and sqlcmd end with it."""
_HEAD_LINES = 100
_FIRST_ROWS = 20
_CHUNK = 1 << 22


def is_text_file(path: str) -> bool:
    return bool(_SUFFIX.search(path))


class Header(NamedTuple):
    names: list[str]
    separator: str
    end: int
    """The offset of the first row."""
    lines: int
    """Up to there."""


class TextFile:
    def __init__(self, filesystem: Any, path: str, size: int, roles: ColumnRoles) -> None:
        self._filesystem, self.path, self._size = filesystem, path, size
        suffix = _SUFFIX.search(path)
        assert suffix is not None
        self._codec = _CODECS.get((suffix[2] or "").lower())
        with self._opened(0) as stream:
            head = list(itertools.islice(iter(lambda: stream.readline(_CHUNK), ""), _HEAD_LINES))
        if not any(head):
            raise ConfigError(f"{path} is empty, without even a header")
        self.header = _find_header(head, roles, path)

    def tables(self, span: slice, whole: int, *, is_careful: bool) -> Iterator[tuple[int, Any]]:
        """The rows of a part of the file, as tables of bytes, each with its offset.

        A part starts after the next end of a line, which may be inside quotes. The part before it
        is then a `ConfigError`. All parts must then be read with `is_careful`, which goes through
        the file from its start, and also knows the numbers of the lines.
        """
        is_careful |= self._codec is not None
        first, size = self.header.end, self._size
        if self._codec is not None:
            size = self._plain_size() if span != slice(0, whole) else 2**63
        start, stop = (first + (size - first) * edge // whole for edge in (span.start, span.stop))
        offset, line = first if is_careful else start, self.header.lines + 1
        with self._opened(offset - 1) as stream:
            offset += len(stream.readline()) - 1
            while offset < stop:
                chunk = self._read_chunk(stream, 2**63 if is_careful else stop - offset, line)
                if not chunk:
                    return
                if offset >= start:
                    yield offset, self._parse(chunk, line)
                offset += len(chunk)
                line += _count_lines(chunk) if is_careful else 0

    def _read_chunk(self, stream: io.TextIOWrapper, room: int, line: int) -> str:
        """Whole rows, which all begin within `room`."""
        separator = self.header.separator
        chunk = stream.read(min(_CHUNK, room - 1)) + stream.readline()
        opened = open_quote(chunk, separator) if chunk.count('"') % 2 else None
        if opened is None:
            return chunk
        rows, length = [chunk], len(chunk)
        while length < min(room, opened + LONGEST_VALUE) and (more := stream.readline()):
            rows.append(more)
            length += len(more)
            if '"' in more and open_quote('"' + more, separator) is None:
                return "".join(rows)
        raise unclosed_quote(self.path, line + _count_lines(chunk[:opened]))

    def _parse(self, chunk: str, line: int) -> Any:
        import pyarrow as pa
        from pyarrow import csv as arrow_csv

        names, separator = list(map(str, range(len(self.header.names)))), self.header.separator
        chunk = without_padding(chunk, separator)
        refuse_backslashes(chunk, separator, self.path)
        chunk = with_literal_quotes(chunk, separator)
        if len(names) == 1 and re.search(r"[^\r\n](\r?\n){2,}[^\r\n]", chunk):
            raise gap_or_nulls(self.path)
        ragged: list[str] = []

        def on_ragged(row: Any) -> str:
            if not row.text.strip(f" \t\x1a{separator}") or _ROW_COUNT.fullmatch(row.text):
                return "skip"
            ragged.append(f"{row.actual_columns} values in the row {row.text!r:.120}")
            return "error"

        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(chunk.encode(_BYTES)),
                arrow_csv.ReadOptions(
                    column_names=names, use_threads=False, block_size=len(chunk) + 1
                ),
                arrow_csv.ParseOptions(
                    delimiter=separator, newlines_in_values=True, invalid_row_handler=on_ragged
                ),
                arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.binary()),
                    null_values=["", " "],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid as error:
            refuse_swallowed_rows(chunk, separator, None, self.path, line)
            problem = f"{len(names)} columns, but {ragged[0]}" if ragged else f"a bad row: {error}"
            raise ConfigError(f"{self.path} has {problem}") from None
        if '"' in chunk and _count_lines(chunk.rstrip("\r\n")) >= len(table):
            refuse_swallowed_rows(chunk, separator, table, self.path, line)
        return table

    def _plain_size(self) -> int:
        with self._opened(0) as stream:
            return sum(map(len, iter(lambda: stream.read(_CHUNK), "")))

    @contextmanager
    def _opened(self, offset: int) -> Iterator[io.TextIOWrapper]:
        import pyarrow as pa

        problem = f"can't read {self.path} (every node needs it under that name)"
        with as_config_error(problem), self._filesystem.open_input_file(self.path) as file:
            if file.size() != self._size:
                raise ConfigError(
                    f"{self.path} had {self._size} bytes when it was listed, and has {file.size()} "
                    "here and now. Every node needs the same file, unchanged until training ends"
                )
            file.seek(0 if self._codec else offset)
            plain = pa.input_stream(file, compression=self._codec, buffer_size=1 << 20)
            with io.TextIOWrapper(plain, _BYTES, newline="") as stream:
                stream.read(offset if self._codec else 0)
                yield stream


def not_utf8(path: str) -> ConfigError:
    return ConfigError(f"the encoding of {path} isn't UTF-8; save it as UTF-8")


def gap_or_nulls(path: str) -> ConfigError:
    return ConfigError(
        f"{path} has an empty row among its others, which may be a gap or a row of nulls that "
        "needs a prediction. Remove it, or write NA in its cells"
    )


def _count_lines(text: str) -> int:
    return text.count("\n") or text.count("\r")


def _find_header(head: list[str], roles: ColumnRoles, path: str) -> Header:
    """The header is the row that has the label's name, or the features' at prediction.

    The separator is the one that sets that name apart. A title may have the name as well, and
    then gives way to a fuller row of names.
    """
    wanted = [roles.label] if roles.label is not None else [*(roles.features or ())]
    keys = set(map(name_key, wanted))
    lines = [each.encode(_BYTES).decode("utf-8-sig", "replace") for each in head]
    rows = [
        Header(cells, separator, sum(map(len, head[:count])), count)
        for separator in _SEPARATORS
        for count, cells in _rows(lines, separator, keys)
    ]
    if not rows:
        raise _no_header(lines, wanted, path)
    header, *later = sorted(rows, key=lambda row: (row.lines, -len(row.names)))
    for row in later:
        is_fuller = sum(map(bool, row.names)) >= 2 * sum(map(bool, header.names))
        is_fuller |= header.names[0].startswith("# ") and len(row.names) >= len(header.names)
        if is_fuller and not any(re.fullmatch(r"[-+\d.,\s]+", name) for name in row.names):
            header = row
    if any("\N{REPLACEMENT CHARACTER}" in name for name in header.names):
        raise not_utf8(path)
    return _fitted_to_rows(header, head[header.lines :])


def _fitted_to_rows(header: Header, later: list[str]) -> Header:
    """sqlcmd underlines the header. R's rows begin with a name, and some end with a separator."""
    separator, width = header.separator, len(header.names)
    if later and width > 1 and re.fullmatch(rf"(-+{re.escape(separator)})+-+\s*", later[0]):
        return header._replace(end=header.end + len(later[0]), lines=header.lines + 1)
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows = list(filter(None, csv.reader(later, delimiter=separator)))[:_FIRST_ROWS]
    if rows and all(len(row) == width + 1 for row in rows):
        are_numbered = all(re.match(r'"\d+"', line) for line in later[: len(rows)])
        if are_numbered and len({row[0] for row in rows}) == len(rows) > 1:
            return header._replace(names=["", *header.names])
        if not any(row[-1].strip() for row in rows):
            return header._replace(names=[*header.names, ""])
    return header


def _rows(lines: list[str], separator: str, keys: set[str]) -> Iterator[tuple[int, list[str]]]:
    """The rows that have one of the names, each with the number of its last line."""
    reader = csv.reader((without_padding(line, separator) for line in lines), delimiter=separator)
    with suppress(csv.Error):  # No header has a value that is too long for this reader.
        for cells in reader:
            if not keys.isdisjoint(map(name_key, cells)):
                yield reader.line_num, cells


def _no_header(lines: list[str], wanted: list[str], path: str) -> ConfigError:
    first = next((line.strip() for line in lines if line.strip()), "")
    if "\0" in first or "\N{REPLACEMENT CHARACTER}" in first:
        return not_utf8(path)
    if not wanted:
        return ConfigError(f"{path} has no label: name its column with label=")
    return ConfigError(
        f"{path} has no column {wanted[0]!r}. Its header must be among its first {_HEAD_LINES} "
        f"lines, with commas, semicolons, tabs or bars between the names. It begins {first!r:.200}"
    )
