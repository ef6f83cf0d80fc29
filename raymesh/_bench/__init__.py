"""The transport benchmark, behind `raymesh bench` and `raymesh.bench`."""
