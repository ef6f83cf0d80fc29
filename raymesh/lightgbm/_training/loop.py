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
from raymesh.lightgbm._engine.model_text import ModelText
from raymesh.lightgbm._training.early_stopping import EarlyStopping
from raymesh.lightgbm._training.folds import VALID, over_folds, summarize_folds
from raymesh.lightgbm._training.job import TrainingJob
from raymesh.lightgbm._training.metrics import Evals
from raymesh.lightgbm._training.scores import keep_only_scores_of, snapshot_scores
from raymesh.lightgbm._training.setup import FitSetup
from raymesh.lightgbm._training.steering import Directions, RoundsNews, ask_driver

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
    model: str
    schema: FeatureSchema
    best_iteration: int
    num_rows: int
    evals: Evals
    best_score: dict[str, dict[str, float]]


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
        self.directions = Directions(self.params.rounds, 0, {})
        self.told: int | None = None
        """How many rounds this generation has told the callbacks of."""

    def run(self) -> FitOutcome | dict[str, list[float]] | None:
        state, is_rank_0 = self.state, self.comm.rank == 0
        best = self._best()
        self._ask_driver(is_last=bool(best))
        last_commit = last_snapshot = time.monotonic()
        size = sum(len(tree) for model in self.models for tree in model.state.trees)
        stride = 1
        while not best and state.rounds < self.directions.last_round:
            began = time.monotonic()
            for _ in range(min(stride, self.params.rounds - state.rounds)):
                size += sum(model.add_round(self.directions.changes) for model in self.models)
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
            if due or self.is_dart or self.job.has_callbacks:
                self._ask_driver(is_last=bool(best))
        for model in self.models if is_rank_0 and self.is_dart else ():
            model.state.trees = model.state.trees or model.grower.all_trees()
        if self.committed < state.rounds:
            self._commit()
            self._ask_driver(is_last=True)
        if not is_rank_0:
            return None
        if self.directions.last_round < state.rounds:
            state.truncate(self.directions.last_round)
            self.stopping = self._new_stopping()
            best = self._best()
        best = self.directions.best_round or best or self.stopping.best_so_far()
        return self._summary(best) if self.job.folds else self._outcome(best)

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

    def _ask_driver(self, *, is_last: bool) -> None:
        """The driver remembers what `on_round` and the callbacks have decided, through any loss."""
        if self.job.reports_each_round or self.job.has_callbacks:
            is_asking = self.comm.rank == 0
            answer = ask_driver(self.job.id, self._news(is_last)) if is_asking else self.directions
            self.directions = self.comm.broadcast(answer)

    def _news(self, is_last: bool) -> RoundsNews:
        state = self.state
        start = self.told or 0 if self.job.has_callbacks else state.rounds
        template = self._template() if self.job.has_callbacks and self.told is None else None
        self.told = state.rounds
        return RoundsNews(
            start=start,
            stop=state.rounds,
            is_last=is_last,
            evals=self._evals_since(start),
            higher_is_better=dict(state.higher_is_better),
            trees=state.trees[start * len(state.bias) :],
            bias=state.bias,
            template=template,
        )

    def _interval(self, size: int) -> float:
        slowness = max(min(self.commit_seconds) / _QUICK_COMMIT, 1)
        shortest = 0 if self.job.reports_each_round else _DEFAULT_INTERVAL * slowness
        return max(shortest, min(size / _COMMIT_BYTES_PER_SECOND - 0.25, _LONGEST_INTERVAL))

    def _stride(self, round_seconds: float, interval: float) -> int:
        """How many rounds to grow before the ranks agree again, which takes a message's time."""
        if self.stopping.patience > 0 or self.job.reports_each_round or self.job.has_callbacks:
            return 1
        return min(max(int(interval / 5 / max(round_seconds, 1e-6)), 1), _LONGEST_STRIDE)

    def _snapshot_scores(self) -> None:
        (model,) = self.models
        scores = [model.grower.scores(number) for number in range(len(model.shards))]
        snapshot_scores(self.comm, self.state.rounds, model.shards, scores)

    def _evals_since(self, start: int) -> Evals:
        return {
            name: {metric: values[start:] for metric, values in metrics.items()}
            for name, metrics in self._evals().items()
        }

    def _report(self, start: int) -> RoundsReport:
        return RoundsReport(start, self.state.rounds, self._evals_since(start), self.setup.warnings)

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

    def _template(self) -> ModelText:
        """The model without this fit's trees."""
        before = self.job.init_model.trees if self.job.init_model else []
        vocabularies = list(self.setup.schema.vocabularies.values())
        return dataclasses.replace(self.setup.template, trees=before, vocabularies=vocabularies)

    def _outcome(self, best: int) -> FitOutcome:
        state, template = self.state, self._template()
        classes = len(state.bias)
        model = template.with_new_trees(state.trees[: best * classes or None], state.bias)
        best_score = {
            name: {metric: values[best - 1] for metric, values in metrics.items()}
            for name, metrics in state.evals.items()
        }
        return FitOutcome(
            model=model.text(),
            schema=self.setup.schema,
            best_iteration=best and best + len(template.trees) // classes,
            num_rows=self.setup.num_rows,
            evals=state.evals,
            best_score=best_score,
        )
