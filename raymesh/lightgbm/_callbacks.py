"""LightGBM's callbacks, which run in the driver, once for each round, whatever is lost."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import lightgbm
from lightgbm.basic import EvalResult
from lightgbm.callback import CallbackEnv, EarlyStopException

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.booster_intervals import restore_intervals
from raymesh.lightgbm._engine.model_text import ModelText
from raymesh.lightgbm._engine.params import TrainParams, read_changes
from raymesh.lightgbm._progress import StopTraining
from raymesh.lightgbm._training.job import TrainingJob
from raymesh.lightgbm._training.steering import Directions, RoundsNews

_ANSWERED_HERE = ("reset_parameter", "current_iteration")
_NEED_THE_MEMBERS = (
    *("update", "rollback_one_iter", "add_valid", "eval", "eval_train", "eval_valid"),
    *("set_leaf_output", "shuffle_models", "model_from_string", "set_train_data_name"),
    *("set_network", "free_network", "free_dataset"),
)


class CallbackRunner:
    def __init__(
        self, callbacks: Sequence[Callable[..., Any]], job: TrainingJob, params: Mapping[str, Any]
    ) -> None:
        """`params` are as the user gave them."""
        orders = [getattr(each, "order", at - len(callbacks)) for at, each in enumerate(callbacks)]
        self._callbacks = [
            callbacks[at] for at in sorted(range(len(orders)), key=orders.__getitem__)
        ]
        self._job = job
        self._params = {**params, "num_iterations": job.params.rounds}
        self._first = len(job.init_model.trees) // job.init_model.classes if job.init_model else 0
        self._last_round, self._best_round = job.params.rounds, 0
        self._rounds = 0
        """How many the callbacks have seen."""
        self._changes: list[dict[str, Any]] = []
        """For each round that has begun, its parameters that aren't the first ones."""
        self._newest_changes: dict[str, Any] = {}
        self._template = ModelText("", [], "", [])
        self._trees: list[str] = []
        self._bias: list[float] = []
        self._model: _ModelSoFar | None = None
        self._running = ""
        self.error: BaseException | None = None
        """What a callback has raised. The members are then told to stop."""

    def answer(self, news: RoundsNews) -> Directions:
        """After a loss, the news repeats rounds that the callbacks have seen already."""
        self._template = news.template or self._template
        self._bias = news.bias
        self._trees[news.start * len(news.bias) : news.stop * len(news.bias)] = news.trees
        try:
            while self._rounds < min(news.stop, self._last_round):
                self._begin_round()
                self._end_round(news)
            if news.stop == self._rounds < self._last_round and not news.is_last:
                self._begin_round()
        except (Exception, SystemExit) as error:
            self.error, self._last_round = error, min(news.stop, self._rounds)
        changes = self._changes[news.stop] if news.stop < len(self._changes) else {}
        return Directions(self._last_round, self._best_round, changes)

    def attributes(self) -> dict[str, Any]:
        """Those that callbacks have set on `env.model`, which the trained booster gets."""
        return self._model.added_attributes() if self._model else {}

    def _begin_round(self) -> None:
        if len(self._changes) == self._rounds:
            self._call(self._rounds, None)
            self._changes.append(self._newest_changes)

    def _end_round(self, news: RoundsNews) -> None:
        results = [
            EvalResult(
                name, metric, values[self._rounds - news.start], news.higher_is_better[metric]
            )
            for name, metrics in news.evals.items()
            for metric, values in metrics.items()
        ]
        results.sort(key=lambda each: each.dataset_name not in self._job.rows.same_as_training)
        self._rounds += 1
        try:
            self._call(self._rounds - 1, results)
        except StopTraining:
            self._last_round = self._rounds
        except EarlyStopException as stop:
            self._last_round = self._rounds
            self._best_round = min(max(stop.best_iteration + 1 - self._first, 1), self._rounds)

    def _call(self, number: int, results: list[EvalResult] | None) -> None:
        """Without results, it calls those that come before the round."""
        if self._model is None:
            self._model = _ModelSoFar.of(self, self._template, self._job, self._params)
        first, end = self._first, self._first + self._job.params.rounds
        for callback in self._callbacks:
            if bool(getattr(callback, "before_iteration", False)) == (results is None):
                self._running = getattr(callback, "__qualname__", type(callback).__qualname__)
                callback(
                    CallbackEnv(self._model, self._params, first + number, first, end, results)
                )

    def current_iteration(self) -> int:
        return self._first + self._rounds

    def model_text(self, method: str) -> str:
        if self._job.params["boosting"] == "dart":
            raise self.refusal(method, "dart's trees reach the driver only after the last round")
        trees = self._trees[: self._rounds * len(self._bias)]
        return self._template.with_new_trees(trees, self._bias).text()

    def reset_parameter(self, params: Mapping[str, Any]) -> None:
        try:
            changes = read_changes(params, TrainParams(self._job.params))
        except ConfigError as error:
            raise self.refusal("reset_parameter", str(error)) from None
        self._newest_changes = self._newest_changes | changes

    def refusal(self, method: str, reason: str) -> ConfigError:
        return ConfigError(f"the callback {self._running} can't use env.model.{method}: {reason}")


class _ModelSoFar(lightgbm.Booster):
    """`env.model`. It loads the trees when a callback first needs them in a round."""

    _runner: CallbackRunner
    _loaded: int
    _own_names: set[str]

    @classmethod
    def of(
        cls, runner: CallbackRunner, template: ModelText, job: TrainingJob, params: dict[str, Any]
    ) -> Self:
        model = cls(model_str=template.text())
        model.params, model.best_iteration = dict(params), 0
        # Stock's early stopping ignores the set of this name.
        lightgbm.Booster.set_train_data_name(model, next(iter(job.rows.same_as_training), ""))
        model._runner, model._loaded, model._own_names = runner, -1, set()
        model._own_names.update(vars(model))
        return model

    def __getattribute__(self, name: str) -> Any:
        state = object.__getattribute__(self, "__dict__")
        is_method = not name.startswith("_") and hasattr(lightgbm.Booster, name)
        if is_method and name not in _ANSWERED_HERE and (runner := state.get("_runner")):
            if name in _NEED_THE_MEMBERS:
                raise runner.refusal(name, "it is a copy, and the members train the model")
            if state["_loaded"] != runner.current_iteration():
                lightgbm.Booster.model_from_string(self, runner.model_text(name))
                restore_intervals(self)
                state["_loaded"] = runner.current_iteration()
        return object.__getattribute__(self, name)

    def current_iteration(self) -> int:
        return self._runner.current_iteration()

    def reset_parameter(self, params: dict[str, Any]) -> Self:
        self._runner.reset_parameter(params)
        self.params.update(params)
        return self

    def added_attributes(self) -> dict[str, Any]:
        names = vars(self).keys() - self._own_names
        return {name: vars(self)[name] for name in names if not name.startswith("_Booster__")}

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        """It pickles as a stock booster."""
        return operator.getitem, ([lightgbm.Booster(model_str=self.model_to_string())], 0)
