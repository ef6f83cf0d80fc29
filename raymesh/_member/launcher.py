"""What libraries expect of torchrun, and what accelerate remembers of it."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from raymesh._group.roster import Position


def torchrun_variables(me: Position, address: str, port: int) -> dict[str, object]:
    """Without `TORCHELASTIC_USE_AGENT_STORE`, under which torch opens no store for other groups."""
    return {
        "RANK": me.rank,
        "WORLD_SIZE": me.size,
        "LOCAL_RANK": me.local_rank,
        "LOCAL_WORLD_SIZE": me.local_size,
        "GROUP_RANK": me.node_rank,
        "GROUP_WORLD_SIZE": me.node_count,
        "ROLE_NAME": "default",
        "ROLE_RANK": me.rank,
        "ROLE_WORLD_SIZE": me.size,
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "TORCHELASTIC_RESTART_COUNT": me.generation,
        "TORCHELASTIC_RUN_ID": me.group,
    }


def accelerate_variables(device_type: str) -> dict[str, object]:
    """accelerate takes device `LOCAL_RANK` unless told, and a member sees its own as device 0.

    On the CPU, it would have each rank train alone, and copy the model to "cpu:0" twice. A variable
    that the user has set stays.
    """
    wanted: dict[str, object] = {}
    if device_type == "cpu":
        wanted = {"ACCELERATE_USE_CPU": "true", "ACCELERATE_TORCH_DEVICE": "cpu"}
    elif device_type in ("cuda", "xpu"):
        wanted = {
            "ACCELERATE_TORCH_DEVICE": f"{device_type}:0",
            "ACCELERATE_BYPASS_DEVICE_MAP": "true",
        }
    return {name: value for name, value in wanted.items() if name not in os.environ}


def barrier_on_own_device(barrier: Callable[..., Any]) -> Callable[..., Any]:
    """For a member with one GPU. accelerate names device `LOCAL_RANK` here, whatever it is told."""

    @functools.wraps(barrier)
    def wrapper(*args: Any, **options: Any) -> Any:
        if options.get("device_ids"):
            options["device_ids"] = [0]
        return barrier(*args, **options)

    return wrapper


def forget_accelerate_state() -> None:
    """accelerate keeps its rank, size and device for the life of the process."""
    if (state := sys.modules.get("accelerate.state")) is not None:
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
