"""Lightning's `Trainer`, elastic. docs/trainers.md describes it."""

from raymesh.lightning._trainer import Trainer

__all__ = ["Trainer"]
