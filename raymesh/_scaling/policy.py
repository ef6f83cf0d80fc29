"""When a group starts, and when it changes its size."""

from dataclasses import dataclass
from typing import Literal

from raymesh._scaling.scale import Scale, max_size


@dataclass(frozen=True)
class RunningGroup:
    size: int
    started_at: float
    considered_at: float
    after_loss: bool = False


@dataclass(frozen=True)
class Decision:
    action: Literal["none", "start", "resize"]
    size: int
    reason: str
    considered: bool = False
    """Whether this was a consideration, which restarts the resize interval."""


def decide(scale: Scale, running: RunningGroup | None, fits: int, now: float) -> Decision:
    fits = min(fits, max_size(scale))
    too_few = f"{fits} fit, and the minimum is {scale.min}"
    if running is None:
        if fits < scale.min:
            return Decision("none", 0, too_few)
        return Decision("start", fits, f"{fits} of at most {scale.max} fit")
    due = now - max(running.started_at, running.considered_at) >= scale.resize_interval
    if not (due or running.after_loss):
        return Decision("none", running.size, "the resize interval hasn't passed")
    if fits < scale.min:
        return Decision("none", running.size, too_few, due)
    if fits == running.size:
        return Decision("none", running.size, f"{fits} fit, as before", due)
    cause = "to replace members, " if running.after_loss else ""
    return Decision("resize", fits, f"{cause}{fits} fit where there are {running.size}", due)
