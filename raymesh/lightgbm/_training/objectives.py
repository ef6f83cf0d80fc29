"""LightGBM's objectives, computed here so that their gradients can be summed exactly.

LightGBM's own gradients differ so much in size that the order of adding them shows. That order
follows the sharding, and sooner or later it breaks a tie between two splits the other way.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from raymesh.errors import ConfigError
from raymesh.lightgbm._engine.arrays import Array, spans
from raymesh.lightgbm._engine.communicator import RankCommunicator
from raymesh.lightgbm._engine.params import MULTICLASS, QUANTILES, RANKING, TrainParams
from raymesh.lightgbm._training.exact_sums import exact_sum, on_grid, quantiles, round_to_grid
from raymesh.lightgbm._training.metrics import stock_dataset
from raymesh.lightgbm._training.ranking import RankingObjective

_CHUNK = 32_768  # rows whose temporaries stay in the cache
_TINY = 1e-15


class Objective:
    """Scores and gradients have one row a class."""

    def __init__(
        self, comm: RankCommunicator, params: TrainParams, rows: dict[str, Array], pool: Executor
    ) -> None:
        self.comm, self.params, self.rows, self.pool = comm, params, rows, pool
        self.name = params.objective
        self.label, self.weight = rows["label"], rows.get("weight")
        self.alpha = params.number("alpha", 0.9)
        self.sigmoid = params.number("sigmoid", 1)
        self.gradients = np.zeros((params.classes, len(self.label)), np.float32)
        self.hessians = np.zeros_like(self.gradients)
        if params.uses_sqrt_labels:
            self.label = np.sign(self.label) * np.sqrt(np.abs(self.label))
        if self.name in ("binary", "multiclassova"):
            self.positive_weights = self._class_weights()
        if self.name in RANKING:
            self.ranking = RankingObjective(rows, params)
        if self.name in QUANTILES:
            weights = self._weights()
            if self.name == "mape":
                weights = weights / np.maximum(1, np.abs(self.label))
            self.quantile_weights = on_grid(comm, weights)
        if not self._total(self._weights()):
            raise ConfigError("every weight is zero")
        if self.name in ("poisson", "tweedie", "gamma") and not self._total(self.label):
            raise ConfigError(f"every label is zero, so {self.name} has nothing to fit")

    def initial_scores(self) -> list[float]:
        """The score of each class that boosting starts from."""
        if self.name in (*RANKING, "custom"):
            return [0.0] * self.params.classes
        if self.name in QUANTILES:
            return [self.best_leaves(np.zeros(1), np.zeros(len(self.label), np.intp), 1).item()]
        weights = self._weights()
        targets = self._positives(self.label) if self._is_classifier else [self.label]
        means = np.array([exact_sum(self.comm, target * weights) for target in targets])
        means /= exact_sum(self.comm, weights)
        if self.name in ("binary", "multiclassova", "cross_entropy"):
            means = np.clip(means, _TINY, 1 - _TINY)
            means = np.log(means / (1 - means)) / (self.sigmoid if self._is_classifier else 1)
        elif self.name == "cross_entropy_lambda":
            means = np.log(np.expm1(np.maximum(means, _TINY)))
        elif self.name in ("multiclass", "poisson", "tweedie", "gamma"):
            means = np.log(np.maximum(means, _TINY))
        return [float(mean) for mean in means]

    @functools.cached_property
    def mean_weight(self) -> float:
        return exact_sum(self.comm, self._weights()) / self._total(np.array(len(self.label)))

    def best_leaves(
        self, scores: Array, leaves: Array, count: int, bag: Array | None = None
    ) -> Array:
        """For the objectives whose leaves are quantiles of the residuals."""
        alpha = self.alpha if self.name == "quantile" else 0.5
        weights = self.quantile_weights if bag is None else self.quantile_weights * bag
        return quantiles(self.comm, self.label - scores, weights, leaves, count, alpha)

    def differentiate(self, scores: Array, seed: int) -> Array:
        """Fills `gradients` and `hessians`, and returns their magnitudes for `rounded`."""
        chunks = list(spans(len(self.label), _CHUNK))
        if self.name == "custom":
            self._call_custom_objective(scores)
        elif self.name in RANKING:
            out = self.gradients[0], self.hessians[0]
            self._each(lambda batch: batch(scores[0], seed, *out), self.ranking.batches)
        fill_chunk = functools.partial(self._fill_chunk, scores)
        zero = np.zeros((2, len(self.gradients)))
        magnitudes = self.comm.sum(sum(self._each(fill_chunk, chunks), zero))
        if not np.isfinite(magnitudes).all():
            raise ConfigError(
                f"the gradients of {self.name} are no longer finite; lower the learning_rate, "
                "or set max_delta_step"
            )
        return magnitudes

    def rounded(self, magnitudes: Array, bag: Array | None, rows: Array | None) -> list[Array]:
        """The gradients and hessians of `rows`, or of all, with exact sums and zero off the bag."""
        derivatives = [self.gradients, self.hessians]
        if rows is not None:
            derivatives = [each.take(rows, axis=1) for each in derivatives]
            bag = None if bag is None else bag[rows]

        def round_chunk(span: slice) -> None:
            for array, sizes in zip(derivatives, magnitudes, strict=True):
                for values, size in zip(array, sizes, strict=True):
                    round_to_grid(values[span], size)
                if bag is not None:
                    array[:, span] *= bag[span]

        self._each(round_chunk, list(spans(derivatives[0].shape[1], _CHUNK)))
        return derivatives

    @property
    def _is_classifier(self) -> bool:
        return self.name in ("binary", *MULTICLASS)

    def _each(self, work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        quiet = np.errstate(over="ignore", invalid="ignore", divide="ignore")(work)
        return list((map if self.params.threads == 1 else self.pool.map)(quiet, items))

    def _weights(self) -> Array:
        if self.weight is None:
            return np.broadcast_to(1.0, self.label.shape)
        return self.weight.astype(np.float64)

    def _total(self, values: Array) -> float:
        return float(self.comm.sum(values.sum(dtype=np.float64)))

    def _positives(self, label: Array) -> Array:
        if self.name == "binary":
            return label[None] > 0
        return np.equal(label, np.arange(self.params.classes, dtype=np.float32)[:, None])

    def _class_weights(self) -> tuple[Array, Array] | None:
        """The factors on each class's positive and negative rows."""
        factor = self.params.number("scale_pos_weight", 1)
        if not self.params.flag("is_unbalance"):
            return None if factor == 1 else (np.array([[factor]]), np.ones((1, 1)))
        positives = self._positives(self.label)
        counts = self.comm.sum(np.array([positives.sum(axis=1), (~positives).sum(axis=1)]))
        factors = np.where(counts.all(axis=0), counts.max(axis=0) / np.maximum(counts, 1), 1)
        return factors[0, :, None], factors[1, :, None]

    def _fill_chunk(self, scores: Array, span: slice) -> Array:
        gradients, hessians = self.gradients[:, span], self.hessians[:, span]
        weight = None if self.weight is None else self.weight[span]
        if self.name == "cross_entropy_lambda" and weight is not None:
            gradients[:], hessians[:] = _derivatives_with_exposure(
                scores[:, span], self.label[span], weight
            )
            weight = None
        elif self.name not in (*RANKING, "custom"):
            gradients[:], hessians[:] = self._derivatives(scores[:, span], self.label[span])
        if weight is not None and self.name != "custom":
            gradients *= weight
            hessians *= weight
        return np.array([np.abs(some).sum(1, np.float64) for some in (gradients, hessians)])

    def _derivatives(self, score: Array, label: Array) -> tuple[Array, Array | float]:
        number = self.params.number
        match self.name:
            case "binary" | "multiclassova":
                return self._logistic(score, self._positives(label))
            case "multiclass":
                odds = np.exp((score - score.max(axis=0)).astype(np.float32))
                # Class by class: `odds.sum` would add in another order for a chunk of one row.
                probability = odds / functools.reduce(np.add, odds)
                factor = len(score) / (len(score) - 1)
                return probability - self._positives(label), factor * probability * (
                    1 - probability
                )
            case "cross_entropy" | "cross_entropy_lambda":
                probability = 1 / (1 + np.exp(-score))
                return probability - label, probability * (1 - probability)
            case "poisson":
                mean = np.exp(score)
                return mean - label, mean * np.exp(number("poisson_max_delta_step", 0.7))
            case "gamma":
                ratio = label * np.exp(-score)
                return 1 - ratio, ratio
            case "tweedie":
                power = number("tweedie_variance_power", 1.5)
                seen, expected = label * np.exp((1 - power) * score), np.exp((2 - power) * score)
                return expected - seen, (2 - power) * expected - (1 - power) * seen
            case "huber":
                return np.clip(score - label, -self.alpha, self.alpha), 1
            case "fair":
                damping = number("fair_c", 1) / (np.abs(score - label) + number("fair_c", 1))
                return damping * (score - label), damping**2
            case "quantile":
                return (score >= label) - self.alpha, 1
            case "regression_l1":
                return np.sign(score - label), 1
            case "mape":
                return np.sign(score - label) / np.maximum(1, np.abs(label)), 1
            case "regression":
                return score - label, 1
        raise ConfigError(f"raymesh has no gradients for the objective {self.name}")

    def _logistic(self, score: Array, positive: Array) -> tuple[Array, Array]:
        slope = positive * np.float32(2 * self.sigmoid) - np.float32(self.sigmoid)
        error = 1 / (1 + np.exp(slope * score.astype(np.float32)))
        gradient, hessian = -slope * error, error * (1 - error) * self.sigmoid**2
        if self.positive_weights is None:
            return gradient, hessian
        factor = np.where(positive, *self.positive_weights)
        return gradient * factor, hessian * factor

    @functools.cached_property
    def _custom_objective_view(self) -> tuple[Array, Any]:
        order = np.arange(len(self.label))
        if "query" in self.rows:
            order = np.lexsort((self.rows["hash"], self.rows["query"]))
        return order, stock_dataset({key: values[order] for key, values in self.rows.items()})

    def _call_custom_objective(self, scores: Array) -> None:
        if len(self.label):
            order, dataset = self._custom_objective_view
            predictions = scores[0, order] if len(scores) == 1 else scores[:, order].T
            answers: Iterable[Any] = self.params["objective"](predictions, dataset)
            for out, answer in zip((self.gradients, self.hessians), answers, strict=True):
                out[:, order] = np.ravel(answer, "F").reshape(out.shape)


def _derivatives_with_exposure(score: Array, label: Array, weight: Array) -> tuple[Array, Array]:
    """cross_entropy_lambda, where a weight is an exposure and not a factor."""
    odds = np.exp(score)
    growth = np.expm1(weight * np.log1p(odds))
    gradient = (1 - label * (1 + 1 / growth)) * weight * odds / (1 + odds)
    curvature = (1 + growth) / growth**2 * (weight * odds - growth)
    return gradient, weight * odds / (1 + odds) ** 2 * (1 + label * curvature)
