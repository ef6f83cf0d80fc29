"""When the metrics say that training should stop."""

from collections.abc import Sequence

from raymesh.errors import ConfigError
from raymesh.lightgbm._engine.params import TrainParams
from raymesh.lightgbm._training.metrics import Evals


class EarlyStopping:
    """LightGBM's rule as a function of the metrics so far, so that it survives a restart."""

    def __init__(self, params: TrainParams, ignored: Sequence[str]) -> None:
        self.patience = int(params.number("early_stopping_round", 0))
        self.min_delta = params.number("early_stopping_min_delta", 0)
        self.first_only = params.flag("first_metric_only")
        self.metric = params.get("metric")
        self.ignored = ignored
        self.best: dict[tuple[str, str], tuple[int, float]] = {}
        self.seen = 0

    def update(self, evals: Evals, higher_is_better: dict[str, bool], rounds: int) -> int:
        """The best round if training should stop within `rounds`, else 0."""
        if self.patience <= 0:
            return 0
        watched = {
            (name, metric): values
            for name, metrics in evals.items()
            for metric, values in list(metrics.items())[: 1 if self.first_only else None]
            if name not in self.ignored
        }
        if rounds and not watched:
            raise ConfigError(
                f"early stopping needs a metric, but metric={self.metric!r} and feval give none"
            )
        while self.seen < rounds:
            self.seen += 1
            for key, values in watched.items():
                value = values[self.seen - 1] * (1 if higher_is_better[key[1]] else -1)
                if key not in self.best or value > self.best[key][1] + self.min_delta:
                    self.best[key] = self.seen, value
                if self.seen - self.best[key][0] >= self.patience:
                    return self.best[key][0]
        return 0

    def best_so_far(self) -> int:
        return next((best for best, _ in self.best.values()), 0)
