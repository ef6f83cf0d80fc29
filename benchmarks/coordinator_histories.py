"""Checks the coordinator's core on many simulated histories. It needs no Ray cluster.

    python benchmarks/coordinator_histories.py [--histories 100000] [--seed 0]

The first history that fails is printed with its events. `--histories 1 --seed N` repeats it.
"""

import argparse
import multiprocessing
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from simulator.history import HistoryFailed, run_history


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--histories", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0, help="The first history's.")
    options = parser.parse_args()
    seeds, began, events = range(options.seed, options.seed + options.histories), time.time(), 0
    with multiprocessing.Pool() as pool:
        try:
            for done, count in enumerate(pool.imap_unordered(run_history, seeds, 50), 1):
                events += count
                if done % 10_000 == 0 or done == len(seeds):
                    seconds = time.time() - began
                    print(f"{done:,} histories, {events:,} events, {seconds:.0f} s", flush=True)
        except HistoryFailed as failure:
            sys.exit(str(failure))


if __name__ == "__main__":
    main()
