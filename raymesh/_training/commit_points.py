"""When a library's trainer commits, and what it checks before it goes on from a commit."""

import time
from typing import Any

import torch

from raymesh._future import ignore_failure
from raymesh._member.context import Context, context
from raymesh._training.loaders import RowOrder
from raymesh._values.per_rank import PerRank
from raymesh.errors import ConfigError

FORMAT = 1
"""The version of what a trainer commits under `progress`."""
_SECONDS_BETWEEN_QUESTIONS = 1.0


class CommitPoints:
    """Says at which steps to commit: the first, every so many, after a save, and for a resize.

    Asking about a resize costs a round trip to the driver, so quick steps don't each ask.
    """

    def __init__(self, me: Context, every: int) -> None:
        self.last_step: int | None = None
        """That of the commit which was last made or restored."""
        self.has_saved = False
        """A trainer's own save may have deleted the best checkpoint that the last commit knows."""
        self._me = me
        self._every = every
        self._stride = 1
        self._steps_left = 1
        self._asked_at = time.monotonic()

    def note_commit(self, step: int) -> None:
        self.last_step = step
        self.has_saved = False

    def is_due(self, step: int) -> bool:
        """Every rank calls this once before each step."""
        if step == self.last_step:
            return False
        if self.has_saved or self.last_step is None:
            return True
        self._steps_left -= 1
        if step % self._every == 0:
            return True
        if self._steps_left > 0:
            return False
        now = time.monotonic()
        pace = max(now - self._asked_at, 1e-6) / self._stride
        self._asked_at = now
        stride = max(1, min(int(_SECONDS_BETWEEN_QUESTIONS / pace), 2 * self._stride))
        # The ranks' clocks differ, so rank 0 decides. After a loss, the next call raises as well.
        agreed = ignore_failure(self._me.broadcast(stride))
        is_pending = self._me.resize_pending()
        self._stride = self._steps_left = agreed.result()
        return is_pending


def begin_training(call: str) -> dict[str, Any] | None:
    """The `progress` of the last commit, or `None`. No tensor is read for it."""
    me = context()
    attempt = me._running(call)  # noqa: SLF001
    if attempt.has_trained:
        raise ConfigError(
            f"{call}() was called twice in one mesh.run, which has only one last commit to go on "
            "from. Give each stage of training a mesh.run and a checkpoint_dir of its own"
        )
    attempt.has_trained = True
    committed = me.restore(into={}, partial=True)
    if committed is None:
        return None
    progress = committed.get("progress") if isinstance(committed, dict) else None
    if not isinstance(progress, dict) or progress.get("made_by") != call:
        raise ConfigError(
            f"the last commit wasn't made by {call}(), so it can't go on from there. Leave the "
            "commits to the trainer, and give the run a checkpoint_dir of its own"
        )
    if progress["format"] > FORMAT:
        raise ConfigError("the last commit is from a newer raymesh. Upgrade to go on from it")
    return progress


def new_progress(call: str, order: RowOrder) -> dict[str, Any]:
    """What every trainer's `progress` begins with."""
    return {"format": FORMAT, "made_by": call, "order": order._asdict()}


def own_generators(device: torch.device) -> PerRank:
    """With these in a `State`, dropout repeats itself after a loss that keeps the group's size."""
    generators = {"cpu": torch.default_generator}
    if device.type in ("cuda", "xpu"):
        generators["device"] = torch.get_device_module(device).default_generators[device.index or 0]
    return PerRank(generators)
