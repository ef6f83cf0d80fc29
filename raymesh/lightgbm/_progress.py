"""Telling the user about each round: `on_round`, and a bar on a terminal or in a notebook."""

import importlib
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

from raymesh._log import Log
from raymesh._public_names import public_in
from raymesh.lightgbm._training.loop import RoundsReport

OnRound = Callable[[int, dict[str, dict[str, float]]], object]


@public_in("raymesh.lightgbm")
class StopTraining(Exception):
    """Raise it in `on_round` or a callback to end the fit with that round, and to get its model."""


class ProgressReporter:
    def __init__(self, rounds: int, on_round: OnRound | None) -> None:
        from rich import console, progress

        self.on_round = on_round
        self.stopped_at = 0
        self.warned: set[str] = set()
        terminal = console.Console(stderr=True)
        self.bar = progress.Progress(
            progress.TextColumn("LightGBM"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.description}", markup=False),
            console=terminal,
            disable=terminal.is_jupyter or not terminal.is_terminal,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self.task = self.bar.add_task("", total=rounds)
        self.cell: Any = None
        self.drawn_at = 0.0
        if terminal.is_jupyter:  # where rich's own display needs ipywidgets
            self.cell = importlib.import_module("IPython.display").DisplayHandle()
            self.cell.display(self.bar.make_tasks_table(self.bar.tasks))

    def __enter__(self) -> Self:
        self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.bar.disable:
            self.bar.stop()
        self._draw_cell()

    def _draw_cell(self) -> None:
        if self.cell is not None:
            self.cell.update(self.bar.make_tasks_table(self.bar.tasks))
            self.drawn_at = time.monotonic()

    def on_commit(self, metrics: Mapping[str, Any]) -> None:
        report: RoundsReport = metrics["report"]
        for warning in sorted(set(report.warnings) - self.warned):
            Log().warning(warning)
            self.warned.add(warning)
        for done in range(report.start + 1, report.stop + 1):
            metrics = {
                name: {metric: values[done - report.start - 1] for metric, values in found.items()}
                for name, found in report.evals.items()
            }
            if self.on_round is not None and not self.stopped_at:
                try:
                    self.on_round(done, metrics)
                except StopTraining:
                    self.stopped_at = done
        newest = (
            f"{name} {metric} {values[-1]:.5g}"
            for name, found in report.evals.items()
            for metric, values in found.items()
            if values
        )
        self.bar.update(self.task, completed=report.stop, description=next(newest, ""))
        if time.monotonic() - self.drawn_at > 0.25:
            self._draw_cell()
