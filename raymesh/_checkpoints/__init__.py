"""The directory of a run's checkpoints, on a disk or in a bucket."""
