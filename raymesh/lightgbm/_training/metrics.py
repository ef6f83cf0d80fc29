"""LightGBM's metrics and the user's, over whole validation sets."""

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
        if "hash" in rows:
            self.order = np.lexsort((rows["hash"], rows.get("query", rows["hash"])))
        elif "query" in rows:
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
