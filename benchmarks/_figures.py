"""How a benchmark times its work, and reports what it found and what it left out."""

import importlib
import statistics
from dataclasses import dataclass, field

from raymesh._bench.timing import take_turns, time_rounds

MIB = 2**20


class Skip(Exception):
    """The whole benchmark can't run here. The message says why."""


@dataclass
class Result:
    """One benchmark's entry in the JSON."""

    name: str
    options: dict
    status: str = "passed"
    reason: str | None = None
    seconds: float = 0.0
    figures: list = field(default_factory=list)
    skipped: list = field(default_factory=list)


results = []
"""The results so far. The last one belongs to the benchmark that is running."""


def report(name, value, unit):
    results[-1].figures.append({"name": name, "value": float(value), "unit": unit})
    shown = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    print(f"  {name:<76}{shown:>10} {unit}".rstrip(), flush=True)


def report_times(subject, times, *, against):
    """Reports each way's seconds, and the others' as multiples of the way named `against`."""
    for way, seconds in times.items():
        report(f"{subject}: {way}", 1e3 * seconds, "ms")
    for way, seconds in times.items():
        if way != against:
            report(f"{subject}: {way} / {against}", seconds / times[against], "x")


def skip(part, reason):
    """Notes a part of the benchmark that didn't run."""
    results[-1].skipped.append({"name": part, "reason": reason})
    print(f"  {part}: skipped: {reason}", flush=True)


def is_installed(peer, module, source="the `peers` extra"):
    """Whether a peer's module can be imported. If it can't, the peer is noted as skipped."""
    try:
        importlib.import_module(module)
    except ImportError as error:
        skip(peer, f"it needs {source} ({error})")
        return False
    return True


def medians(ways, seconds):
    """The median round of each way. They take turns until each has run for `seconds`.

    `ways` maps a name to a function that takes a number of rounds and returns the time of each.
    """
    times = take_turns(list(ways.values()), seconds)
    return dict(zip(ways, map(statistics.median, times), strict=True))


def timed(function, *args):
    """A way for `medians`, whose round is one call of the function."""
    return lambda rounds: time_rounds(lambda: function(*args), rounds)


def in_members(group, method, *args):
    """A way for `medians`, whose rounds the members time. Rank 0's times count."""
    return lambda rounds: group.call(method, rounds, *args).result()[0]


def median_of_each(runs):
    """The median under each key of several dictionaries, over those that have the key."""
    keys = dict.fromkeys(key for run in runs for key in run)
    return {key: statistics.median(run[key] for run in runs if key in run) for key in keys}
