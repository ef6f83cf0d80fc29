"""Judge the output of `raymesh bench --peers --json FILE` against the transfer targets.

Usage: python benchmarks/transfer_targets.py FILE...
"""

import sys
from itertools import groupby
from pathlib import Path

from _harness import against, report

import raymesh

TIMES_FASTER_THAN_RAY = {
    "within a node": {"4KiB": 5, "1MiB": 10, "1000x4KiB": 4, "64MiB": 1.5, "gpt2": 1.5},
    "between nodes": {"4KiB": 5, "1MiB": 5, "1000x4KiB": 4, "64MiB": 2, "gpt2": 2},
}
PERCENT_OF_LIMIT = {"within a node": 75, "between nodes": 80}


def compare(what, ours, theirs, unit, **target):
    scale = 100 if unit == "%" else 1
    detail = against(ours.median_seconds, theirs.median_seconds)
    speed = scale * theirs.median_seconds / ours.median_seconds
    report(f"{what} {ours.path} against {theirs.path}", speed, unit, detail=detail, **target)


def judge(scope, payload, rows):
    paths = {row.path: row for row in rows}
    fastest = {row.kind: row for row in sorted(paths.values(), key=lambda row: row.throughput)}
    if auto := paths.get("auto"):
        if "ray" in fastest and (times := TIMES_FASTER_THAN_RAY[scope].get(payload)):
            compare(f"{payload}:", auto, fastest["ray"], "x", at_least=times)
        if payload in ("64MiB", "gpt2"):
            compare(f"{payload}:", auto, fastest["limit"], "%", at_least=PERCENT_OF_LIMIT[scope])
        if forced := [row for row in paths.values() if row.kind == "raymesh" and row is not auto]:
            best = max(forced, key=lambda row: row.throughput)
            compare(f"{payload}:", auto, best, "%", at_least=90)
    for library in ("gloo", "nixl"):
        if library in paths and f"ray-{library}" in paths:
            compare(f"{payload}:", paths[library], paths[f"ray-{library}"], "x", at_least=1)


if __name__ == "__main__":
    for file in sys.argv[1:] or sys.exit(__doc__):
        result = raymesh.BenchResult.from_json(Path(file).read_text())
        for scope, of_scope in groupby(result.rows, lambda row: row.scope):
            print(f"Speed {scope}")
            for payload, rows in groupby(of_scope, lambda row: row.payload):
                judge(scope, payload, rows)
