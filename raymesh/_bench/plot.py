"""A benchmark's rows as a picture."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raymesh._bench.row import Row
from raymesh.errors import ConfigError

_LINES: dict[str, dict[str, Any]] = {
    "limit": {"linestyle": ":", "color": "black"},
    "raymesh": {"linestyle": "-", "marker": "o"},
    "ray": {"linestyle": "--", "marker": "x"},
}


def check_can_plot(path: str | os.PathLike[str]) -> None:
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ConfigError("a plot needs matplotlib: pip install 'raymesh[plot]'") from None
    if Path(path).suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ConfigError(f"can't draw to {path}: end the name with .png, .svg or .pdf")


def plot(rows: Sequence[Row], path: str | os.PathLike[str]) -> None:
    check_can_plot(path)
    from matplotlib.figure import Figure

    scopes = list(dict.fromkeys(row.scope for row in rows))
    names = list(dict.fromkeys(row.path for row in rows if row.kind != "limit"))
    figure = Figure(figsize=(1.5 + 6.5 * len(scopes), 4.5), dpi=120, layout="constrained")
    legend = {}
    for index, scope in enumerate(scopes):
        axes = figure.add_subplot(1, len(scopes), index + 1)
        of_scope = sorted((row for row in rows if row.scope == scope), key=lambda row: row.nbytes)
        for name in dict.fromkeys(row.path for row in of_scope):
            line = [row for row in of_scope if row.path == name]
            style = {"linewidth": 3, "zorder": 3} if name == "auto" else {"linewidth": 1.2}
            color = {"color": f"C{names.index(name)}"} if name in names else {}
            label = f"raymesh {name}" if line[0].kind == "raymesh" else name
            [legend[label]] = axes.loglog(
                [row.nbytes for row in line],
                [row.throughput / 1e9 for row in line],
                **style | color | _LINES[line[0].kind],
            )
        ticks = {row.nbytes: row.payload for row in of_scope}
        axes.set_xticks(list(ticks), list(ticks.values()), rotation=20)
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set(title=scope.capitalize(), xlabel="payload, by size", ylabel="GB/s")
        axes.grid(alpha=0.3)
    figure.legend(legend.values(), legend.keys(), loc="outside right center", frameon=False)
    figure.savefig(path)
