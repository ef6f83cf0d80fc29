"""`raymesh bench`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from raymesh._bench.payloads import DEFAULT_SIZES
from raymesh._bench.plot import check_can_plot
from raymesh._bench.table import render
from raymesh.errors import ConfigError

_FILE = click.Path(dir_okay=False, writable=True, allow_dash=True)


@click.command()
@click.option(
    "--address", metavar="HOST:PORT", help="The Ray cluster. Default: RAY_ADDRESS, else a new one."
)
@click.option("--hosts", is_flag=True, help="Measure between two network namespaces (needs root).")
@click.option(
    "--transports",
    metavar="LIST",
    multiple=True,
    help="Back ends to force, and auto for the negotiated route. Default: all.",
)
@click.option("--sizes", metavar="LIST", multiple=True, help=f"Default: {','.join(DEFAULT_SIZES)}.")
@click.option("--peers", is_flag=True, help="Also run Ray's own paths.")
@click.option("--seconds", default=0.25, show_default=True, help="How long to time each row.")
@click.option(
    "--json",
    "json_file",
    type=_FILE,
    is_flag=False,
    flag_value="-",
    metavar="[FILE]",
    help="Print JSON instead of the table, or write it to FILE.",
)
@click.option("--plot", type=_FILE, help="Draw throughput against size (.png, .svg or .pdf).")
def bench(
    address: str | None,
    hosts: bool,
    transports: tuple[str, ...],
    sizes: tuple[str, ...],
    peers: bool,
    seconds: float,
    json_file: str | None,
    plot: str | None,
) -> None:
    """Measure tensor transfers within a node and between nodes."""
    from raymesh._bench import run

    if plot:
        check_can_plot(plot)
    for file in (json_file, plot):
        if file and file != "-" and not os.access(Path(file).parent, os.W_OK):
            raise ConfigError(f"can't write {file}: its directory is missing or read-only")

    with _progress() as progress, redirect_stdout(sys.stderr):  # Ray prints warnings to stdout.
        result = run.bench(
            address,
            transports=",".join(transports) if transports else None,
            sizes=",".join(sizes) if sizes else None,
            peers=peers,
            hosts=hosts,
            seconds=seconds,
            progress=progress,
        )
    if json_file == "-":
        click.echo(result.to_json())
    else:
        Console().print(render(result.rows, result.notes))
        if json_file:
            Path(json_file).write_text(f"{result.to_json()}\n")
    if plot:
        result.plot(plot)


@contextmanager
def _progress() -> Iterator[Callable[[str, float], object]]:
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda step, done: click.echo(f"{done:4.0%} {step}", err=True)
        return
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    # Drawing competes with the members for a core, so it is rare.
    with Progress(*columns, console=console, transient=True, refresh_per_second=1) as bar:
        task = bar.add_task("", total=1)
        yield lambda step, done: bar.update(task, description=step, completed=done, refresh=True)
