"""One generation of training, on every member."""

import dataclasses
import time
from contextlib import ExitStack
from dataclasses import dataclass

import raymesh
from raymesh.errors import ConfigError
from raymesh.lightgbm._data.schema import FeatureSchema
from raymesh.lightgbm._engine.communicator import RankCommunicator
from raymesh.lightgbm._engine.heap import unmap_large_blocks_when_freed
from raymesh.lightgbm._engine.model_text import with_bias
from raymesh.lightgbm._training.early_stopping import EarlyStopping
from raymesh.lightgbm._training.folds import VALID, over_folds, summarize_folds
from raymesh.lightgbm._training.job import TrainingJob
from raymesh.lightgbm._training.kept import kept
from raymesh.lightgbm._training.metrics import Evals
from raymesh.lightgbm._training.scores import keep_only_scores_of, snapshot_scores
from raymesh.lightgbm._training.setup import FitSetup

_LONGEST_INTERVAL = 2.0  # seconds of work that a loss can undo, besides the round under way
_DEFAULT_INTERVAL = 0.5  # between commits when nobody is waiting for each round
_QUICK_COMMIT = 0.1
"""Slower commits, such as those to a bucket, stretch the default interval in proportion."""
_SNAPSHOT_INTERVAL = 3.0
_LONGEST_STRIDE = 10
_COMMIT_BYTES_PER_SECOND = 1e6
"""Commits of a larger model come less often, so that rounds stay as fast."""


@dataclass(frozen=True)
class RoundsReport:
    """The metrics of the rounds after `start`, up to `stop`, and the driver's `warnings`."""

    start: int
    stop: int
    evals: Evals
    warnings: list[str]


@dataclass(frozen=True)
class FitOutcome:
    """`rounds` counts those that shaped the model or its `evals`."""

    model: str
    rounds: int
    schema: FeatureSchema
    best_iteration: int
    num_rows: int
    evals: Evals


def fit(job: TrainingJob) -> FitOutcome | dict[str, list[float]] | None:
    """Rank 0 gives the model, or the summary of the folds."""
    unmap_large_blocks_when_freed()
    keep_only_scores_of(job.id)
    with ExitStack() as stack:
        return _BoostingLoop(job, stack).run()


class _BoostingLoop:
    """All ranks load the last commit, and only rank 0 keeps it up to date."""

    def __init__(self, job: TrainingJob, stack: ExitStack) -> None:
        self.job, self.me = job, raymesh.context()
        self.comm = RankCommunicator(self.me)
        self.setup = setup = FitSetup(self.comm, job, stack)
        self.params, self.models, self.committed = setup.params, setup.models, setup.committed
        self.state = self.models[0].state
        self.is_dart = self.params["boosting"] == "dart"
        self.stopping = self._new_stopping()
        self.means: Evals = {VALID: {}}
        self.commit_seconds = (0.0, 0.0)
        """How long the last two took. One slow commit says nothing about the next."""

    def run(self) -> FitOutcome | dict[str, list[float]] | None:
        state, is_rank_0 = self.state, self.comm.rank == 0
        best, is_stopped = self._best(), self._is_stopped()
        last_commit = last_snapshot = time.monotonic()
        size = sum(len(tree) for model in self.models for tree in model.state.trees)
        stride = 1
        while not (best or is_stopped) and state.rounds < self.params.rounds:
            began = time.monotonic()
            for _ in range(min(stride, self.params.rounds - state.rounds)):
                size += sum(model.add_round() for model in self.models)
            now, interval = time.monotonic(), self._interval(size)
            stride = self._stride((now - began) / stride, interval)
            due, snapshot = now - last_commit >= interval, now - last_snapshot >= _SNAPSHOT_INTERVAL
            decided = is_rank_0 and self._best(), due, snapshot, stride
            best, due, snapshot, stride = self.comm.broadcast(decided)
            # While dart repeats lost rounds it makes no progress, and commits none.
            if due and not best and self.committed < state.rounds < self.params.rounds:
                last_commit = now
                self._commit()
                if snapshot and not (self.is_dart or self.job.folds):
                    last_snapshot = now
                    self._snapshot_scores()
            is_stopped = (due or self.is_dart) and self._is_stopped()
        for model in self.models if is_rank_0 and self.is_dart else ():
            model.state.trees = model.state.trees or model.grower.all_trees()
        if self.committed < state.rounds:
            self._commit()
        if not is_rank_0:
            return None
        grown = state.rounds
        if (last := self._last_wanted_round()) < state.rounds:
            state.truncate(last)
            self.stopping = self._new_stopping()
            best = self._best()
        best = best or self.stopping.best_so_far()
        if self.job.folds:
            return self._summary(best)
        return self._outcome(best, grown if self.is_dart else state.rounds)

    def _new_stopping(self) -> EarlyStopping:
        return EarlyStopping(self.params, () if self.job.folds else self.job.rows.same_as_training)

    def _evals(self) -> Evals:
        if self.job.folds is None:
            return self.state.evals
        known = len(next(iter(self.means[VALID].values()), ()))
        means, _ = over_folds([model.state.evals for model in self.models], known)
        for metric, values in means[VALID].items():
            self.means[VALID].setdefault(metric, []).extend(values)
        return self.means

    def _best(self) -> int:
        return self.stopping.update(self._evals(), self.state.higher_is_better, self.state.rounds)

    def _last_wanted_round(self) -> int:
        job_id, rounds = kept.stop_after or ("", 0)
        return rounds if job_id == self.job.id else self.params.rounds

    def _is_stopped(self) -> bool:
        is_stopped = self._last_wanted_round() <= self.state.rounds
        return self.job.reports_each_round and self.comm.broadcast(is_stopped)

    def _interval(self, size: int) -> float:
        slowness = max(min(self.commit_seconds) / _QUICK_COMMIT, 1)
        shortest = 0 if self.job.reports_each_round else _DEFAULT_INTERVAL * slowness
        return max(shortest, min(size / _COMMIT_BYTES_PER_SECOND - 0.25, _LONGEST_INTERVAL))

    def _stride(self, round_seconds: float, interval: float) -> int:
        """How many rounds to grow before the ranks agree again, which takes a message's time."""
        if self.stopping.patience > 0 or self.job.reports_each_round:
            return 1
        return min(max(int(interval / 5 / max(round_seconds, 1e-6)), 1), _LONGEST_STRIDE)

    def _snapshot_scores(self) -> None:
        (model,) = self.models
        scores = [model.grower.scores(number) for number in range(len(model.shards))]
        snapshot_scores(self.comm, self.state.rounds, model.shards, scores)

    def _report(self, start: int) -> RoundsReport:
        evals = {
            name: {metric: values[start:] for metric, values in metrics.items()}
            for name, metrics in self._evals().items()
        }
        return RoundsReport(start, self.state.rounds, evals, self.setup.warnings)

    def _commit(self) -> None:
        began = time.monotonic()
        if self.comm.rank == 0:
            states = [model.state.dump() for model in self.models]
            report = {"report": self._report(self.committed)}
            self.me.commit(states if self.job.folds else states[0], report)
        else:
            self.me.commit(None)
        self.committed = self.state.rounds
        self.commit_seconds = (self.commit_seconds[1], time.monotonic() - began)

    def _summary(self, best: int) -> dict[str, list[float]]:
        evals = [model.state.evals for model in self.models]
        if summary := summarize_folds(evals, best or self.state.rounds):
            return summary
        metric = self.params.get("metric")
        raise ConfigError(f"cv needs a metric, but metric={metric!r} and feval give none")

    def _outcome(self, best: int, rounds: int) -> FitOutcome:
        bias, init_model, template = self.state.bias, self.job.init_model, self.setup.template
        trees = self.state.trees[: best * len(bias) or None]
        for number in range(len(trees) if template.is_forest else len(bias)):
            trees[number] = with_bias(trees[number], bias[number % len(bias)])
        before, schema = init_model.trees if init_model else [], self.setup.schema
        vocabularies = list(schema.vocabularies.values())
        model = dataclasses.replace(template, trees=before + trees, vocabularies=vocabularies)
        best = best and best + len(before) // len(bias)
        return FitOutcome(model.text(), rounds, schema, best, self.setup.num_rows, self.state.evals)
