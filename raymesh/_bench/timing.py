"""Time several paths in turns, so that a noisy moment hits them all alike."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from raymesh._bench.row import Kind

_TURN_SECONDS = 0.05
_MIN_ROUNDS = 5
_SLOW_ROUND = 0.1


@dataclass(frozen=True)
class TransferPath:
    """A way to move the loaded payload.

    `run(rounds)` gives each round's seconds. `arrives_intact()` zeroes the receiver, runs one more
    round and compares both ends; a path with no receiver has none.
    """

    name: str
    kind: Kind
    reason: str
    run: Callable[[int], list[float]]
    arrives_intact: Callable[[], bool] | None


class PeerFailed(Exception):
    """One of Ray's paths doesn't work on this cluster. The arguments are its pair and why."""


def time_rounds(one_round: Callable[[], object], rounds: int) -> list[float]:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        one_round()
        times.append(time.perf_counter() - start)
    return times


def take_turns(runs: Sequence[Callable[[int], list[float]]], seconds: float) -> list[list[float]]:
    """Warm each run up, then collect about `seconds` of its rounds."""
    warm = [_warm_up(run) for run in runs]
    times: list[list[float]] = [[] for _ in runs]
    unfinished = list(range(len(runs)))
    while unfinished:
        for index in unfinished:
            typical = statistics.median(times[index] or [warm[index]])
            rounds = min(seconds, _TURN_SECONDS) / max(typical, 1e-7)
            times[index] += runs[index](max(1, round(rounds)))
        # In reverse, so that no path always pays for the clean-up of the same other one.
        unfinished = [
            index
            for index in reversed(unfinished)
            if len(times[index]) < _MIN_ROUNDS or sum(times[index]) < seconds
        ]
    return times


def _warm_up(run: Callable[[int], list[float]]) -> float:
    """How long a round takes, once its connections and buffers exist."""
    [first] = run(1)
    return first if first > _SLOW_ROUND else min(run(2))
