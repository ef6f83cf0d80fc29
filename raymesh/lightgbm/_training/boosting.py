"""One model on one member: its rounds, and its metrics. Cross-validation has one for each fold."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.init_model import check_assumed_classes
from raymesh.lightgbm._data.shards import Shard
from raymesh.lightgbm._engine.arrays import writable
from raymesh.lightgbm._engine.c_api import NativeDataset, NativeError
from raymesh.lightgbm._engine.communicator import RankCommunicator
from raymesh.lightgbm._engine.model_text import ModelText
from raymesh.lightgbm._engine.network import is_socket_failure
from raymesh.lightgbm._engine.params import TrainParams
from raymesh.lightgbm._training.checkpoint import BoostingState
from raymesh.lightgbm._training.forced_files import SPLITS, as_file
from raymesh.lightgbm._training.grower import TreeGrower
from raymesh.lightgbm._training.job import TrainingJob
from raymesh.lightgbm._training.learner_params import learner_params
from raymesh.lightgbm._training.metrics import MetricEvaluator
from raymesh.lightgbm._training.objectives import Objective
from raymesh.lightgbm._training.scores import restore_scores, starting_scores


@dataclass(frozen=True)
class FitSetting:
    """What the models of one generation share."""

    comm: RankCommunicator
    job: TrainingJob
    params: TrainParams
    template: ModelText
    forced_splits: Any
    threads: Executor
    """LightGBM's network is per thread, and is down on these."""
    stack: ExitStack


class Boosting:
    """The first shard is trained on, and the others are the validation sets of those `names`.

    `dataset` gives a shard's binned rows. Only rank 0 keeps the trees and metrics of `state`.
    """

    def __init__(
        self,
        setting: FitSetting,
        state: BoostingState,
        shards: list[Shard],
        names: Sequence[str],
        dataset: Callable[[int, Shard], NativeDataset] | None,
    ) -> None:
        self.state, self.shards, self._setting = state, shards, setting
        comm, job, params = setting.comm, setting.job, setting.params
        objective = Objective(comm, params, shards[0].columns, setting.threads)
        if not state.bias:
            has_start = job.init_model or "offset" in shards[0].columns
            averages = params.flag("boost_from_average", True) and not has_start
            state.bias = objective.initial_scores() if averages else [0.0] * params.classes
        self._evaluators = dict(zip(names, map(self._evaluator, shards[1:]), strict=True))
        scores = [starting_scores(shard, state.bias, job.init_model, params) for shard in shards]
        assumed = setting.template.class_names
        if assumed and job.init_model is not None and job.init_model.class_names is None:
            check_assumed_classes(comm, assumed, shards[0].columns["label"], scores[0])
        if 0 < state.rounds < params.rounds:
            committed = dataclasses.replace(setting.template, trees=state.trees)
            scores = list(map(writable, scores))
            restore_scores(comm, shards, scores, committed, params)
        learner = learner_params(params, shards[0].workers, state.trees)
        with as_parameter_error(), as_file(setting.forced_splits) as learner[SPLITS]:
            self.grower = TreeGrower(
                objective,
                learner,
                dataset,
                shards,
                scores,
                bias=state.bias,
                first_round=state.rounds,
                width=len(setting.template.usable_features),
                stack=setting.stack,
            )

    def warnings(self) -> list[str]:
        if not (evaluator := next(iter(self._evaluators.values()), None)):
            return []
        unknown = self._setting.threads.submit(evaluator.unknown_metrics).result()
        return [f"LightGBM has no such metric, and ignores {name!r}" for name in unknown]

    def add_round(self, changes: dict[str, Any]) -> int:
        """Returns the size of the new trees' text. `changes` are parameters from callbacks."""
        with as_parameter_error() if changes else nullcontext():
            self.grower.change(changes)
            trees = self.grower.grow()
        self._evaluate()
        self.state.rounds += 1
        if self._setting.comm.rank == 0:
            self.state.trees += trees
        return sum(map(len, trees))

    def _evaluator(self, shard: Shard) -> MetricEvaluator | None:
        setting = self._setting
        # A fold's rows have no order of their own, and ties in a ranking go by the order.
        wanted = ["label", "weight", "query", *(["hash"] if setting.job.folds else [])]
        keys = [key for key in wanted if key in shard.columns]
        if not (found := setting.comm.gather({key: shard.columns[key] for key in keys})):
            return None
        whole = {key: np.concatenate([part[key] for part in found]) for key in keys}
        arguments = whole, setting.params, setting.job.feval, setting.stack
        return setting.threads.submit(MetricEvaluator, *arguments).result()

    def _evaluate(self) -> None:
        comm, threads, state = self._setting.comm, self._setting.threads, self.state
        for number, (name, evaluator) in enumerate(self._evaluators.items(), 1):
            scores = comm.gather(self.grower.raw_predictions(number))
            if evaluator is None:
                continue
            with as_parameter_error():
                results = threads.submit(evaluator.evaluate, np.hstack(scores)).result()
            for metric, value, higher_is_better in results:
                history = state.evals.setdefault(name, {})
                if len(history.setdefault(metric, [])) != state.rounds:
                    raise ConfigError(f"the metric {metric!r} must be given once in every round")
                history[metric].append(value)
                state.higher_is_better[metric] = higher_is_better


@contextmanager
def as_parameter_error() -> Iterator[None]:
    try:
        yield
    except NativeError as error:
        if is_socket_failure(error):
            raise
        raise ConfigError(f"LightGBM refuses the parameters: {error}") from None
