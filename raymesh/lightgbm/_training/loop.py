"""One generation of training, on every member."""

import dataclasses
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

import raymesh
from raymesh.errors import ConfigError
from raymesh.lightgbm._data.schema import FeatureSchema, model_names
from raymesh.lightgbm._engine.arrays import writable
from raymesh.lightgbm._engine.c_api import NativeBooster, NativeDataset, NativeError
from raymesh.lightgbm._engine.communicator import RankCommunicator
from raymesh.lightgbm._engine.heap import trim_heap, unmap_large_blocks_when_freed
from raymesh.lightgbm._engine.model_text import ModelText, with_bias
from raymesh.lightgbm._engine.network import is_socket_failure, native_network
from raymesh.lightgbm._training.bins import draw_sample, find_bins
from raymesh.lightgbm._training.checkpoint import resume
from raymesh.lightgbm._training.early_stopping import EarlyStopping
from raymesh.lightgbm._training.forced_files import BINS, SPLITS, as_file, split_features
from raymesh.lightgbm._training.grower import TreeGrower
from raymesh.lightgbm._training.job import TrainingJob, fingerprint, load_job
from raymesh.lightgbm._training.learner_params import learner_params
from raymesh.lightgbm._training.metrics import Evals, MetricEvaluator
from raymesh.lightgbm._training.objectives import Objective
from raymesh.lightgbm._training.scores import restore_scores, snapshot_scores, starting_scores

_LONGEST_INTERVAL = 2.0  # seconds of work that a loss can undo, besides the round under way
_DEFAULT_INTERVAL = 0.5  # between commits when nobody is waiting for each round
_SNAPSHOT_INTERVAL = 3.0
_COMMIT_BYTES_PER_SECOND = (
    1e6  # commits of a larger model come less often, so that rounds stay as fast
)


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
    generation: int
    evals: Evals


def fit(job: TrainingJob) -> FitOutcome | None:
    unmap_large_blocks_when_freed()
    with ExitStack() as stack:
        return _BoostingLoop(job, stack).run()


class _BoostingLoop:
    """All ranks load the last commit, and only rank 0 keeps it up to date."""

    def __init__(self, job: TrainingJob, stack: ExitStack) -> None:
        self.job, self.stack = job, stack
        self.me = raymesh.context()
        self.comm = RankCommunicator(self.me)
        self.params, self.schema, self.shards, self.forced, self.warnings = load_job(self.comm, job)
        inputs = fingerprint(self.comm, job, self.schema, self.shards)
        self.state = resume(self.me.restore(), self.params, inputs)
        self.is_dart = self.params["boosting"] == "dart"
        self.committed = self.state.rounds
        if self.is_dart and len(self.state.trees) != self.params.rounds * self.params.classes:
            self.state.truncate(0)
        self.state.truncate(self.params.rounds)
        self.stopping = EarlyStopping(self.params, job.same_as_training)
        # LightGBM's network is per thread, and is down on these.
        self.threads = stack.enter_context(ThreadPoolExecutor(self.params.threads))
        self.grower = self._set_up()
        trim_heap()

    def _set_up(self) -> TreeGrower:
        comm, params, state, shards = self.comm, self.params, self.state, self.shards
        trim_heap()
        objective = Objective(comm, params, shards[0].columns, self.threads)
        if not state.bias:
            has_start = self.job.init_model or self.job.roles.init_score
            averages = params.flag("boost_from_average", True) and not has_start
            state.bias = objective.initial_scores() if averages else [0.0] * params.classes
        bins = self._find_bins()
        self.evaluators = [self._evaluator(shard.columns) for shard in shards[1:]]
        if self.evaluators and self.evaluators[0]:
            unknown = self.threads.submit(self.evaluators[0].unknown_metrics).result()
            self.warnings += [f"LightGBM has no such metric, and ignores {n!r}" for n in unknown]
        scores = [
            starting_scores(shard, state.bias, self.job.init_model, params) for shard in shards
        ]
        if 0 < state.rounds < params.rounds:
            committed = dataclasses.replace(self.template, trees=state.trees)
            scores = list(map(writable, scores))
            restore_scores(comm, shards, scores, committed, params)
        learner = learner_params(objective, shards[0].workers, state.trees)
        with _as_parameter_error(), as_file(self._forced_splits()) as learner[SPLITS]:
            return TreeGrower(
                objective, learner, bins, shards, scores, state.bias, state.rounds, self.stack
            )

    def _forced_splits(self) -> Any:
        splits = self.forced.get(SPLITS)
        if constant := set(split_features(splits)) - set(self.template.usable_features):
            name = self.schema.names[int(min(constant))]
            raise ConfigError(f"{SPLITS} splits on {name!r}, which varies too little to split")
        return splits

    def _find_bins(self) -> NativeDataset | None:
        """Brings the network up. There are no bins for a rank without rows."""
        training, rank = self.shards[0], self.comm.rank
        sample = draw_sample(self.comm, training, self.schema, self.params)
        trim_heap()
        minutes = int(self.params.number("time_out", 120))
        self.stack.enter_context(native_network(self.me, training.workers, minutes))
        bins, template = None, ModelText("", [], "", [])
        with _as_parameter_error():
            if len(training):
                forced = self.forced.get(BINS, [])
                bins = find_bins(sample, rank, training, self.schema, self.params, forced)
                self.stack.enter_context(bins)
            del sample
            if bins and rank == 0:
                template = self.threads.submit(self._model_without_trees, bins).result()
        self.template = self.comm.broadcast(template)
        return bins if self.template.usable_features else None

    def _model_without_trees(self, bins: NativeDataset) -> ModelText:
        """What LightGBM would write alone, once it has checked the parameters as they are."""
        fractions = ("bagging_fraction", "pos_bagging_fraction")
        rows = int(2 / max(1e-4, min(1, *(self.params.number(name, 1) for name in fractions))))
        with bins.with_same_bins(rows) as tiny:
            tiny.push(np.zeros((1, len(self.schema.names))), rows - 1)  # the last row finishes it
            tiny.name_features(model_names(self.schema.names))
            tiny.set("label", np.ones(rows))
            tiny.set("group", np.ones(rows))
            settings = {"verbosity": -1, "categorical_feature": self.schema.categorical}
            with NativeBooster.create(tiny, self.params.stock | settings) as booster:
                return ModelText.parse(booster.text()).with_class_names(self.schema.classes)

    def _evaluator(self, columns: dict[str, Any]) -> MetricEvaluator | None:
        keys: list[str] = [key for key in ("label", "weight", "query") if key in columns]
        if not (found := self.comm.gather({key: columns[key] for key in keys})):
            return None
        whole = {key: np.concatenate([part[key] for part in found]) for key in keys}
        return self.threads.submit(
            MetricEvaluator, whole, self.params, self.job.feval, self.stack
        ).result()

    def run(self) -> FitOutcome | None:
        state, is_rank_0 = self.state, self.comm.rank == 0
        best = self.stopping.update(state.evals, state.higher_is_better, state.rounds)
        last_commit = last_snapshot = time.monotonic()
        size = sum(map(len, state.trees))
        while not best and state.rounds < self.params.rounds:
            trees = self.grower.grow()
            self._evaluate()
            state.rounds += 1
            now, due = time.monotonic(), False
            if is_rank_0:
                state.trees += trees
                size += sum(map(len, trees))
                best = self.stopping.update(state.evals, state.higher_is_better, state.rounds)
                due = now - last_commit >= self._interval(size)
            best, due, snapshot = self.comm.broadcast(
                (best, due, now - last_snapshot >= _SNAPSHOT_INTERVAL)
            )
            # While dart repeats lost rounds it makes no progress, and commits none.
            if due and not best and self.committed < state.rounds < self.params.rounds:
                last_commit = now
                self._commit()
                if snapshot and not self.is_dart:
                    last_snapshot = now
                    scores = [self.grower.scores(number) for number in range(len(self.shards))]
                    snapshot_scores(self.comm, state.rounds, self.shards, scores)
        if is_rank_0 and self.is_dart and not state.trees:
            state.trees = self.grower.all_trees()
        if self.committed < state.rounds:
            self._commit()
        return self._outcome(best or self.stopping.best_so_far()) if is_rank_0 else None

    def _interval(self, size: int) -> float:
        shortest = 0 if self.job.reports_each_round else _DEFAULT_INTERVAL
        return min(max(shortest, size / _COMMIT_BYTES_PER_SECOND - 0.25), _LONGEST_INTERVAL)

    def _evaluate(self) -> None:
        for number, (name, evaluator) in enumerate(
            zip(self.job.valid, self.evaluators, strict=True), 1
        ):
            scores = self.comm.gather(self.grower.raw_predictions(number))
            if evaluator is not None:
                with _as_parameter_error():
                    results = self.threads.submit(evaluator.evaluate, np.hstack(scores)).result()
                history = self.state.evals.setdefault(name, {})
                for metric, value, higher_is_better in results:
                    if len(history.setdefault(metric, [])) != self.state.rounds:
                        raise ConfigError(
                            f"the metric {metric!r} must be given once in every round"
                        )
                    history[metric].append(value)
                    self.state.higher_is_better[metric] = higher_is_better

    def _report(self, start: int) -> RoundsReport:
        evals = {
            name: {metric: values[start:] for metric, values in metrics.items()}
            for name, metrics in self.state.evals.items()
        }
        return RoundsReport(start, self.state.rounds, evals, self.warnings)

    def _commit(self) -> None:
        if self.comm.rank == 0:
            self.me.commit(self.state.dump(), {"report": self._report(self.committed)})
        else:
            self.me.commit(None)
        self.committed = self.state.rounds

    def _outcome(self, best: int) -> FitOutcome:
        bias, init_model = self.state.bias, self.job.init_model
        trees = self.state.trees[: best * len(bias) or None]
        for number in range(len(trees) if self.template.is_forest else len(bias)):
            trees[number] = with_bias(trees[number], bias[number % len(bias)])
        before = init_model.trees if init_model else []
        vocabularies = list(self.schema.vocabularies.values())
        model = dataclasses.replace(self.template, trees=before + trees, vocabularies=vocabularies)
        best = best and best + len(before) // len(bias)
        total, generation = self.shards[0].total, self.me.generation
        return FitOutcome(model.text(), self.schema, best, total, generation, self.state.evals)


@contextmanager
def _as_parameter_error() -> Iterator[None]:
    try:
        yield
    except NativeError as error:
        if is_socket_failure(error):
            raise
        raise ConfigError(f"LightGBM refuses the parameters: {error}") from None
