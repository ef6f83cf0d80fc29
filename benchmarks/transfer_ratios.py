"""raymesh against Ray's best path and the machine's limit, from `raymesh bench --peers --json`.

Usage: python benchmarks/transfer_ratios.py FILE...
"""

import sys
from itertools import groupby
from pathlib import Path

from _harness import against, report

import raymesh


def compare(what, ours, theirs, unit):
    scale = 100 if unit == "%" else 1
    detail = against(ours.median_seconds, theirs.median_seconds)
    speed = scale * theirs.median_seconds / ours.median_seconds
    report(f"{what} {ours.path} against {theirs.path}", speed, unit, detail=detail)


def compare_paths(payload, rows):
    paths = {row.path: row for row in rows}
    fastest = {row.kind: row for row in sorted(paths.values(), key=lambda row: row.throughput)}
    if auto := paths.get("auto"):
        if "ray" in fastest:
            compare(f"{payload}:", auto, fastest["ray"], "x")
        compare(f"{payload}:", auto, fastest["limit"], "%")
        if forced := [row for row in paths.values() if row.kind == "raymesh" and row is not auto]:
            best = max(forced, key=lambda row: row.throughput)
            compare(f"{payload}:", auto, best, "%")
    for library in ("gloo", "nixl"):
        if library in paths and f"ray-{library}" in paths:
            compare(f"{payload}:", paths[library], paths[f"ray-{library}"], "x")


if __name__ == "__main__":
    for file in sys.argv[1:] or sys.exit(__doc__):
        result = raymesh.BenchResult.from_json(Path(file).read_text())
        for scope, of_scope in groupby(result.rows, lambda row: row.scope):
            print(f"Speed {scope}")
            for payload, rows in groupby(of_scope, lambda row: row.payload):
                compare_paths(payload, rows)
