"""The transport benchmark, behind `raymesh bench` and `raymesh.bench`."""

from raymesh._bench.result import BenchResult, Row
from raymesh._bench.run import bench

__all__ = ["BenchResult", "Row", "bench"]
