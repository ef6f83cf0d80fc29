"""Makes Hugging Face's `Trainer` elastic. docs/trainers.md describes it."""

from raymesh.transformers._trainer import prepare

__all__ = ["prepare"]
