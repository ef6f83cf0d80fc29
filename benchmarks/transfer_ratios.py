"""raymesh against Ray's best path and the machine's limit, from `raymesh bench --peers --json`.

Usage: python benchmarks/transfer_ratios.py FILE...

Each ratio is worked out within one run. It prints their median over the files, and their range.
"""

import statistics
import sys
from collections import defaultdict
from itertools import groupby
from pathlib import Path

from _harness import report

import raymesh


def comparisons(rows):
    """Each has a name, a unit, and raymesh's row with the other's."""
    paths = {row.path: row for row in rows}
    fastest = {row.kind: row for row in sorted(paths.values(), key=lambda row: row.throughput)}
    if auto := paths.get("auto"):
        if "ray" in fastest:
            yield "auto against Ray's best", "x", auto, fastest["ray"]
        yield f"auto against {fastest['limit'].path}", "%", auto, fastest["limit"]
        if forced := [row for row in paths.values() if row.kind == "raymesh" and row is not auto]:
            best = max(forced, key=lambda row: row.throughput)
            yield "auto against the best forced one", "%", auto, best
    for library in ("gloo", "nixl"):
        if library in paths and f"ray-{library}" in paths:
            yield f"{library} against ray-{library}", "x", paths[library], paths[f"ray-{library}"]


def main(files):
    speeds = defaultdict(lambda: defaultdict(list))
    for file in files:
        result = raymesh.BenchResult.from_json(Path(file).read_text())
        for (scope, payload), rows in groupby(result.rows, lambda row: (row.scope, row.payload)):
            for name, unit, ours, theirs in comparisons(rows):
                speed = (100 if unit == "%" else 1) * ours.throughput / theirs.throughput
                speeds[scope][f"{payload}: {name}", unit].append(speed)
    for scope, of_scope in speeds.items():
        print(f"Speed {scope}")
        for (what, unit), runs in of_scope.items():
            detail = f"{min(runs):.2f} to {max(runs):.2f}" if len(runs) > 1 else ""
            report(what, statistics.median(runs), unit, detail=detail)


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
