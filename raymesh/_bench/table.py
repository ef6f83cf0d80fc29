"""A benchmark's rows as tables."""

import io
from collections.abc import Iterator, Sequence
from itertools import groupby

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from raymesh._bench.row import Row

_STYLES = {"limit": "dim", "raymesh": "", "ray": "cyan"}


def render(rows: Sequence[Row], notes: Sequence[str]) -> Group:
    return Group(*_sections(rows), *map(Text, notes))


def as_text(rows: Sequence[Row], notes: Sequence[str]) -> str:
    text = io.StringIO()
    Console(file=text, width=100, color_system=None, force_jupyter=False).print(render(rows, notes))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _sections(rows: Sequence[Row]) -> Iterator[RenderableType]:
    for scope, scoped in groupby(rows, lambda row: row.scope):
        of_scope = list(scoped)
        yield Text(scope.capitalize(), style="bold")
        yield _figures(of_scope)
        reasons = Table.grid(padding=(0, 2), pad_edge=True)
        for path, reason in {row.path: row.reason for row in of_scope}.items():
            reasons.add_row(Text(path), Text(reason))
        yield reasons
        yield Text()


def _figures(rows: Sequence[Row]) -> Table:
    table = Table("payload", "path", box=box.HORIZONTALS, collapse_padding=True, pad_edge=False)
    with_peers = any(row.kind == "ray" for row in rows)
    for title in ["median ms", "p99 ms", "GB/s", "of limit", *["vs Ray"] * with_peers]:
        table.add_column(title, justify="right")
    for payload, grouped in groupby(rows, lambda row: row.payload):
        of_payload = list(grouped)
        best_ray = min((row.median_seconds for row in of_payload if row.kind == "ray"), default=0)
        for row in of_payload:
            cells = [
                payload if row is of_payload[0] else "",
                row.path,
                _figure(row.median_seconds * 1e3),
                _figure(row.p99_seconds * 1e3),
                _figure(row.throughput / 1e9),
                f"{row.share:.0%}" if row.share >= 0.1 else f"{row.share:.1%}",
            ]
            if best_ray and row.kind == "raymesh":
                cells.append(f"{best_ray / row.median_seconds:.1f}x")
            style = "bold" if row.path == "auto" else _STYLES[row.kind]
            table.add_row(*map(Text, cells), style=style)
        table.add_section()
    return table


def _figure(value: float) -> str:
    decimals = 0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3
    return f"{value:.{decimals if value >= 0.001 else 4}f}"
