"""A Ray cluster of several nodes on one machine, for tests that add, kill and cut off nodes."""

from raymesh.testing._cluster import Cluster, Node

__all__ = ["Cluster", "Node"]
