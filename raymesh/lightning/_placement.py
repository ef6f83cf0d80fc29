"""Tells Lightning that the group's processes exist, and which device is this member's."""

from typing import Any

from raymesh._member.context import Context
from raymesh.errors import ConfigError
from raymesh.lightning import _private


class Environment:
    """Lightning takes device `local_rank`, so each member passes for a node with one device."""

    creates_processes_externally = True
    main_address = ""
    main_port = 0

    def __init__(self, me: Context) -> None:
        self.shown_local_rank = 0
        self._rank = me.rank
        self._size = me.size

    @staticmethod
    def detect() -> bool:
        return False

    def world_size(self) -> int:
        return self._size

    def global_rank(self) -> int:
        return self._rank

    def local_rank(self) -> int:
        return self.shown_local_rank

    def node_rank(self) -> int:
        return self._rank

    def set_world_size(self, size: int) -> None:
        """The group decides it."""

    def set_global_rank(self, rank: int) -> None:
        """The group decides it."""


def placed(options: dict[str, Any], package: Any, me: Context) -> dict[str, Any]:
    """The user's options, with the group in the place of `devices` and `num_nodes`."""
    base = package.plugins.ClusterEnvironment
    given = options.get("plugins") or []
    plugins = list(given) if isinstance(given, list | tuple) else [given]
    if any(isinstance(plugin, base) for plugin in plugins):
        raise ConfigError("the mesh is this trainer's ClusterEnvironment, so leave that plugin out")
    accelerator = options.get("accelerator", "auto")
    if accelerator in ("gpu", "cuda") and me.device.type == "cpu":
        raise ConfigError(f"accelerator={accelerator!r} needs a member with a GPU: Scale(gpus=1)")
    strategy = options.get("strategy", "auto")
    if isinstance(strategy, str) and any(way in strategy for way in ("spawn", "fork", "notebook")):
        raise ConfigError(f"the mesh starts the processes, so use 'ddp' instead of {strategy!r}")
    return options | {
        "accelerator": me.device.type if accelerator == "auto" else accelerator,
        "devices": 1,
        "num_nodes": me.size,
        "plugins": [*plugins, type("MeshEnvironment", (Environment, base), {})(me)],
        "strategy": "ddp" if strategy == "auto" else strategy,
    }


def refuse_other_strategies(strategy: Any, package: Any) -> None:
    kinds = package.strategies
    is_known = isinstance(
        strategy, kinds.DDPStrategy | kinds.FSDPStrategy | kinds.ModelParallelStrategy
    )
    if not is_known or isinstance(strategy, kinds.DeepSpeedStrategy):
        raise ConfigError(
            f"a {type(strategy).__name__} can't go on at another size. Use 'ddp', or "
            "ModelParallelStrategy for FSDP2"
        )
    if _private.tensor_parallel_size(strategy) not in (1, "auto"):
        raise ConfigError(
            "an elastic Trainer gives every rank its own rows, so set tensor_parallel_size=1, or "
            "write the loop with raymesh.State"
        )
