"""What `start()` adds to `ray.init`, in a new process on a new cluster each time.

Usage: python benchmarks/start_cost.py
"""

import statistics
import subprocess
import sys

from _harness import report

from raymesh.testing import Cluster

DRIVER = """
import sys, time, ray
ray.init(sys.argv[1], logging_level="ERROR", log_to_driver=False)
start = time.perf_counter()
import raymesh
with raymesh.start():
    print(time.perf_counter() - start)
"""


def added_seconds():
    with Cluster(num_cpus=2) as cluster:
        return float(subprocess.check_output([sys.executable, "-c", DRIVER, cluster.address]))


if __name__ == "__main__":
    times = [added_seconds() for _ in range(5)]
    detail = f"{min(times):.2f} to {max(times):.2f} s"
    report("start() after ray.init", statistics.median(times), " s", detail=detail)
