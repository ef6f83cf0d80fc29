"""`raymesh doctor`."""

import dataclasses
import json
from collections import Counter
from typing import TYPE_CHECKING, TextIO

import click

from raymesh._cli.options import address_option
from raymesh._connection import connected
from raymesh._status import plain, text_table

if TYPE_CHECKING:
    from raymesh._doctor import Check

_FORMAT_VERSION = 1
_COLORS = {"passed": "green", "skipped": "yellow", "failed": "red"}


@click.command()
@address_option
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    default=60.0,
    show_default=True,
    help="Seconds after which a step of a check counts as failed.",
)
def doctor(address: str | None, as_json: bool, timeout: float) -> None:
    """Check a cluster's GPU bindings and transports. Exits with 1 if a check fails."""
    from raymesh._doctor import ClusterChecks
    from raymesh._driver.mesh import start

    checks = []
    with connected(address) as out, start() as mesh:
        for check in ClusterChecks(mesh, timeout).run():
            checks.append(check)
            if not as_json:
                _show(check, out)
    counts: Counter[str] = Counter(check.outcome for check in checks)
    if as_json:
        listed = [dataclasses.asdict(check) for check in checks]
        report = {"version": _FORMAT_VERSION, "ok": not counts["failed"], "checks": listed}
        click.echo(json.dumps(report))
    else:
        click.echo(", ".join(f"{counts[outcome]} {outcome}" for outcome in _COLORS))
    if counts["failed"]:
        raise SystemExit(1)


def _show(check: "Check", out: TextIO) -> None:
    outcome = click.style(f"{check.outcome:7}", fg=_COLORS[check.outcome])
    click.echo(f"{outcome}  {check.name}: {plain(check.detail)}", out)
    if check.probes:
        rows = [
            (p.node_id[:8], p.address, p.worker_id[:8], ",".join(p.ids), f"{p.variable}={p.mask}")
            for p in check.probes
        ]
        click.echo(text_table([("node", "address", "worker", "ids", "mask"), *rows]), out)
