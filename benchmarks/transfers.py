"""`raymesh bench --peers`, with the negotiated route against Ray's best path and the limit.

Each ratio is worked out within one run. The figures are medians over --runs, and a ratio also
has its lowest and highest.
"""

import statistics
from collections import defaultdict

import raymesh
from benchmarks._figures import median_of_each, report, skip
from benchmarks._processes import require_root
from raymesh._bench.payloads import DEFAULT_SIZES

QUICK = {"sizes": ("4KiB", "1MiB"), "runs": 1, "seconds": 0.01, "peers": False}


def speed_ratios(rows):
    for ours in (row for row in rows if row.path == "auto"):
        for kind, name in {"ray": "Ray's best", "limit": "the limit"}.items():
            others = [row for row in rows if (row.payload, row.kind) == (ours.payload, kind)]
            if others:
                best = max(row.throughput for row in others)
                yield f"{ours.payload}: speed of auto / {name}", ours.throughput / best


def run(*, sizes=DEFAULT_SIZES, runs=3, seconds=1.0, peers=True, hosts=False):
    if hosts:
        require_root()
    times = []
    ratios = defaultdict(list)
    for _ in range(runs):
        # It starts a cluster, and raises if a path changes any byte.
        result = raymesh.bench(sizes=sizes, peers=peers, seconds=seconds, hosts=hosts)
        times.append({f"{row.payload}: {row.path}": row.median_seconds for row in result.rows})
        for name, ratio in speed_ratios(result.rows):
            ratios[name].append(ratio)
    for note in result.notes:
        if not note.startswith("There is one node"):
            skip("some rows", note)
    for name, median in median_of_each(times).items():
        report(name, 1e3 * median, "ms")
    for name, values in ratios.items():
        report(name, statistics.median(values), "x")
        if runs > 1:
            report(f"{name}, lowest", min(values), "x")
            report(f"{name}, highest", max(values), "x")
