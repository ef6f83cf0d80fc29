"""Telling the user about each round: `on_round`, and a bar on a terminal."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from raymesh.lightgbm._fit import Report

OnRound = Callable[[int, dict[str, dict[str, float]]], object]


class Progress:
    def __init__(self, rounds: int, on_round: OnRound | None) -> None:
        from rich import console, progress

        self.on_round = on_round
        terminal = console.Console(stderr=True)
        self.bar = progress.Progress(
            progress.TextColumn("LightGBM"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.description}", markup=False),
            console=terminal,
            disable=not (terminal.is_terminal or terminal.is_jupyter),
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self.task = self.bar.add_task("", total=rounds)

    def __enter__(self) -> Self:
        self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def on_commit(self, metrics: Mapping[str, Any]) -> None:
        report: Report = metrics["report"]
        for done in range(report.start + 1, report.stop + 1):
            metrics = {
                name: {metric: values[done - report.start - 1] for metric, values in found.items()}
                for name, found in report.evals.items()
            }
            if self.on_round is not None:
                self.on_round(done, metrics)
        newest = (
            f"{name} {metric} {values[-1]:.5g}"
            for name, found in report.evals.items()
            for metric, values in found.items()
            if values
        )
        self.bar.update(self.task, completed=report.stop, description=next(newest, ""))
