"""What rank 0 commits. Checkpoints store it, so it is versioned and made of built-in types."""

from dataclasses import dataclass, field
from typing import Any

from raymesh.errors import ConfigError
from raymesh.lightgbm._engine.c_api import format_param
from raymesh.lightgbm._engine.params import TrainParams
from raymesh.lightgbm._training.metrics import Evals

_FORMAT = "raymesh.lightgbm"
_VERSION = 1
_FREE_TO_CHANGE = (
    *("num_iterations", "num_threads", "verbosity", "time_out"),
    *("force_col_wise", "force_row_wise", "histogram_pool_size"),
)


@dataclass
class BoostingState:
    """`trees` are this run's, in LightGBM's text, without init_model's and without the `bias`.

    `params` and `inputs` say what they were trained with. dart has rounds but no trees until its
    last round, because every round changes the earlier ones.
    """

    params: dict[str, str]
    inputs: dict[str, str]
    bias: list[float] = field(default_factory=list)
    rounds: int = 0
    trees: list[str] = field(default_factory=list)
    evals: Evals = field(default_factory=dict)
    higher_is_better: dict[str, bool] = field(default_factory=dict)

    def dump(self) -> dict[str, Any]:
        return {"format": _FORMAT, "version": _VERSION, **vars(self)}

    def truncate(self, rounds: int) -> None:
        self.rounds = min(self.rounds, rounds)
        del self.trees[self.rounds * len(self.bias) :]
        for metrics in self.evals.values():
            for values in metrics.values():
                del values[self.rounds :]


def describe_setting(value: Any) -> str:
    if callable(value):
        return str(getattr(value, "__qualname__", type(value).__qualname__))
    try:
        return repr(float(format_param(value)))  # 1, 1.0 and "1" are one setting
    except ValueError:
        return format_param(value).lower()


def resume(stored: Any, params: TrainParams, inputs: dict[str, str]) -> BoostingState:
    """The stored state if it belongs to this training, or a new one if there is none."""
    settings = {
        name: describe_setting(value) for name, value in params.without(*_FREE_TO_CHANGE).items()
    }
    if stored is None:
        return BoostingState(settings, inputs)
    advice = "use another checkpoint_dir, or empty this one"
    if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
        raise ConfigError(f"the checkpoint isn't from raymesh.lightgbm.train; {advice}")
    if stored["version"] != _VERSION:
        raise ConfigError(
            f"the checkpoint has version {stored['version']}, and this raymesh reads version "
            f"{_VERSION}; upgrade raymesh, or {advice}"
        )
    state = BoostingState(**{key: stored[key] for key in stored.keys() - {"format", "version"}})
    for what, then, now in (("parameters", state.params, settings), ("data", state.inputs, inputs)):
        changes = [
            f"{key} was {then.get(key, 'unset')} and is now {now.get(key, 'unset')}"
            for key in sorted(then.keys() | now.keys())
            if then.get(key) != now.get(key)
        ]
        if changes:
            raise ConfigError(
                f"the checkpoint was trained with different {what}: {'; '.join(changes)}. "
                f"Restore the {what}, or {advice}"
            )
    return state
