"""Metrics over whole validation sets, and the early stopping that follows from them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from raymesh.errors import ConfigError
from raymesh.lightgbm._engine.arrays import Array
from raymesh.lightgbm._engine.c_api import (
    BinSample,
    NativeBooster,
    NativeDataset,
    NativeError,
    format_param,
)
from raymesh.lightgbm._engine.params import RANKING, TrainParams

Evals = dict[str, dict[str, list[float]]]

_HIGHER_IS_BETTER = ("auc", "ndcg@", "map@", "average_precision", "r2")
_NO_METRIC = ("", "none", "null", "na", "custom")
_METRIC_PARAMS = (
    *("metric", "num_class", "sigmoid", "alpha", "fair_c", "tweedie_variance_power", "reg_sqrt"),
    *("label_gain", "eval_at", "multi_error_top_k", "auc_mu_weights", "num_threads"),
)


class MetricEvaluator:
    """LightGBM's own metrics on given scores, which it takes for a dataset's initial ones.

    Use it on a thread where LightGBM's network is down: the other ranks take no part.
    """

    def __init__(
        self,
        rows: dict[str, Array],
        params: TrainParams,
        functions: Sequence[Callable[..., Any]],
        stack: ExitStack,
    ) -> None:
        self.params = params.only(*_METRIC_PARAMS) | {"verbosity": -1, "force_col_wise": True}
        self.params["objective"] = params.objective
        if params.objective in RANKING:  # slow to set up, and their scores need no conversion
            self.params = {"metric": "ndcg", **self.params, "objective": "custom"}
        self.order: Array | slice = slice(None)
        if "query" in rows:
            _, first, inverse = np.unique(rows["query"], return_index=True, return_inverse=True)
            self.order = np.argsort(first[inverse], kind="stable")
        rows = {key: values[self.order] for key, values in rows.items()}
        count = len(rows["label"])
        no_features = BinSample(np.zeros(1), np.zeros(1, int), count)
        self.dataset = stack.enter_context(
            NativeDataset.from_sample(no_features, count, count, self.params)
        )
        for field, values in _fields(rows).items():
            self.dataset.set(field, values)
        self.functions = functions
        self.stock = stock_dataset(rows) if functions else None

    def unknown_metrics(self) -> list[str]:
        """LightGBM drops them without a word."""
        unknown = []
        for name in format_param(self.params.get("metric", "")).replace(" ", "").split(","):
            if name.lower() not in _NO_METRIC:
                with (
                    suppress(NativeError),  # `evaluate` reports it
                    NativeBooster.create(self.dataset, self.params | {"metric": name}) as booster,
                ):
                    if not list(booster.metrics()):
                        unknown.append(name)
        return unknown

    def evaluate(self, scores: Array) -> list[tuple[str, float, bool]]:
        """Each metric's name, its value, and whether higher is better."""
        self.dataset.set("init_score", scores[:, self.order])
        with NativeBooster.create(self.dataset, self.params) as booster:
            results = [
                (name, value, name.startswith(_HIGHER_IS_BETTER))
                for name, value in booster.metrics()
            ]
            for function in self.functions:
                predictions = booster.read_scores(0, np.empty(scores.shape))
                answer = function(predictions[0] if len(scores) == 1 else predictions.T, self.stock)
                results += _user_metrics(answer)
        return results


def _user_metrics(answer: Any) -> list[tuple[str, float, bool]]:
    try:
        triples = answer if isinstance(answer, list) else [answer]
        return [(str(name), float(value), bool(higher)) for name, value, higher, *_ in triples]
    except (TypeError, ValueError):
        raise ConfigError(
            f"feval must return (name, value, is_higher_better) or a list of them, not {answer!r}"
        ) from None


def _fields(rows: dict[str, Array]) -> dict[str, Array]:
    fields: dict[str, Array] = {key: rows[key] for key in ("label", "weight") if key in rows}
    if "query" in rows:
        starts = np.flatnonzero(rows["query"][1:] != rows["query"][:-1]) + 1
        fields["group"] = np.diff(starts, prepend=0, append=len(rows["query"]))
    return fields


def stock_dataset(rows: dict[str, Array]) -> Any:
    """What a user's objective or metric expects as its second argument, without the features."""
    import lightgbm

    nothing = np.zeros((len(rows["label"]), 1), np.float32)
    fields: dict[str, Any] = _fields(rows)
    # With its network up, LightGBM would wait for the other ranks to build a dataset too.
    with ThreadPoolExecutor(1) as thread:
        dataset = lightgbm.Dataset(nothing, **fields, params={"verbosity": -1})
        return thread.submit(dataset.construct).result()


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
