"""A report's first or last rows may add the others up, and mustn't be trained on."""

import math
import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

from raymesh.errors import ConfigError

_TOTAL = re.compile(
    r"(grand |sub)?(totals?|sum|summe|gesamt(summe|ergebnis)?|all|average|mean):?", re.IGNORECASE
)
_FEW = 10
_LAST_ROWS = 4
"""An average or a count may follow the totals."""


class _EdgeRow(NamedTuple):
    """The first row of a chunk, or one of its last."""

    numbers: dict[str, float]
    is_named_total: bool


class Sums:
    """Of some chunks of one file."""

    def __init__(self) -> None:
        self.by_column = defaultdict[str, float](float)
        self.varied = set[str]()
        self.count = 0
        self.last_offset = -1
        self.last = _EdgeRow({}, False)
        self.named: list[_EdgeRow] = []

    def add(self, offset: int, table: Any, columns: dict[str, Any]) -> None:
        """`table` has the cells as bytes, and `columns` those that were read."""
        import pyarrow as pa
        import pyarrow.compute as pc

        numbers = {name: each for name, each in columns.items() if pa.types.is_floating(each.type)}
        for name, column in numbers.items():
            self.by_column[name] += pc.sum(column, min_count=0).as_py()
            if name not in self.varied and pc.count_distinct(column).as_py() > _FEW + 1:
                self.varied.add(name)
        self.count += len(table)
        self.last_offset = offset
        for at in (0, *range(len(table))[-_LAST_ROWS:]):
            cells = ((each[at].as_py() or b"").decode(errors="replace") for each in table.columns)
            is_named = any(_TOTAL.fullmatch(cell.strip()) for cell in cells)
            self.last = _EdgeRow(
                {name: each[at].as_py() or 0 for name, each in numbers.items()}, is_named
            )
            self.named += [self.last] * is_named


def refuse_totals(path: str, found: Collection[Sums]) -> None:
    parts = {each.last_offset: each for each in found}.values()  # A file may be listed twice.
    count, last = (
        sum(each.count for each in parts),
        max(parts, key=lambda each: each.last_offset).last,
    )

    def sums_in(row: _EdgeRow, copies: int, tolerance: float) -> set[str]:
        """The columns that add up to so many times the row's number."""
        return {
            name
            for name, number in row.numbers.items()
            if number != 0 and math.isfinite(number)
            if math.isclose(
                copies * number, sum(each.by_column[name] for each in parts), rel_tol=tolerance
            )
        }

    # Flags and small counts can match by chance.
    varied = set[str]().union(*(each.varied for each in parts))
    has_totals = len(sums_in(last, 2, 1e-6) & varied) >= 2
    given = {name for name, number in last.numbers.items() if number}
    has_totals |= last.is_named_total and len(given) > 1 and sums_in(last, count, 0.002) == given
    for row in (row for each in parts for row in each.named):
        # A report rounds its cells, and its subtotals add up to the total once more.
        rough = sums_in(row, 2, 0.02) | sums_in(row, 3, 0.02) if count > 2 * _FEW else set()
        has_totals |= bool(sums_in(row, 2, 1e-6)) or any(row.numbers[name] > _FEW for name in rough)
    if has_totals and count >= 3:
        raise ConfigError(f"a row of {path} holds the totals or averages of the others; remove it")
