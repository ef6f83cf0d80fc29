"""LightGBM's tree learner on one member's rows, a round at a time."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from raymesh.lightgbm._data.shards import Shard
from raymesh.lightgbm._engine.arrays import Array, stable_hash, writable
from raymesh.lightgbm._engine.c_api import NativeBooster, NativeDataset
from raymesh.lightgbm._engine.model_text import EMPTY_TREE, ModelText, leaf_values, with_leaf_values
from raymesh.lightgbm._engine.params import QUANTILES, TrainParams
from raymesh.lightgbm._training.bagging import RowSampler
from raymesh.lightgbm._training.learner_params import leaf_limits
from raymesh.lightgbm._training.objectives import Objective

_SEEDS = ("feature_fraction_seed", "extra_seed", "bagging_seed", "objective_seed")
_MOST_COPIED_FEATURES = 100
"""A bag's copy is read column by column, which is slow for wide rows."""


class TreeGrower:
    """The first shard is the training set. `dataset` gives the binned rows of each.

    Without it, for want of rows or of features that vary, it only keeps step.

    LightGBM can't be told which rows to draw. So the rows outside a bag get gradients of zero,
    or a small bag is copied and gets a booster of its own. The choice shapes the model, and
    therefore mustn't depend on the sharding.
    """

    def __init__(
        self,
        objective: Objective,
        learner: TrainParams,
        dataset: Callable[[int, Shard], NativeDataset] | None,
        shards: list[Shard],
        scores: list[Array],
        *,
        bias: list[float],
        first_round: int,
        width: int,
        stack: ExitStack,
    ) -> None:
        self.objective, self.params = objective, objective.params
        self.bias = np.array(bias)[:, None]
        self.rounds = first_round
        self._scores = scores
        self._workers = shards[0].workers
        self._filled = [number for number, shard in enumerate(shards) if len(shard)]
        self._stale: set[int] = set()
        self._is_forest = self.params["boosting"] == "rf"
        self._is_dart = self.params["boosting"] == "dart"
        self._sets_leaves = self.params.objective in QUANTILES
        self._sampler = RowSampler(objective.comm, shards[0])
        self._copies_bags = (
            self._sampler.draws_few(self.params)
            and width < _MOST_COPIED_FEATURES
            and not (self._is_dart or self.params.serial_only)
        )
        self._changes: dict[str, Any] = {}
        self._learner = learner | self._limits(self.params.rounds)
        if self._copies_bags:
            self._learner |= {"force_col_wise": True, "force_row_wise": False}
        self._bag: Array | None = None
        self._copied: Array | None = None
        """The numbers of the rows that the booster trains on, unless it has them all."""
        self._booster: NativeBooster | None = None
        self._datasets = [dataset(n, shards[n]) for n in self._filled] if dataset else []
        self._booster_stack = stack.enter_context(ExitStack())
        self._make_booster(None)
        self._scores = list(map(writable, scores))

    def change(self, changes: dict[str, Any]) -> None:
        """`changes` has every parameter that callbacks have set so far."""
        if changes != self._changes:
            self._changes = changes
            self.params = self.objective.params = TrainParams(self.params | changes)
            settings = self._settings()
            if self._booster and self._is_dart:
                self._booster.reset(settings)

    def scores(self, number: int) -> Array:
        """A shard's starting scores plus every tree so far."""
        if self._booster and number in self._stale:
            self._booster.read_scores(self._set_of(number), self._scores[number])
            self._stale.remove(number)
        return self._scores[number]

    def raw_predictions(self, number: int) -> Array:
        if self._is_forest:
            averaged: Array = self.bias + (self.scores(number) - self.bias) / self.rounds
            return averaged
        return self.scores(number)

    def grow(self) -> list[str]:
        """One more round. Its trees come back on rank 0, except for dart."""
        # Every tree of a forest fits the same gradients.
        start = np.broadcast_to(self.bias, self._scores[0].shape)
        if not self._is_forest:
            start = self.scores(0)
        derivatives = self._derivatives(start)
        settings = self._settings() | self._round_seeds()
        has_splits = False
        if self._booster:
            if not self._is_dart:  # a reset would wipe dart's weights
                self._booster.reset(settings)
            has_splits = self._booster.grow(*derivatives)
        self.rounds += 1
        if self._sets_leaves:
            return self._set_leaves(start[0], has_splits)
        self._stale.update(self._filled)
        return [] if self._is_dart or self.objective.comm.rank else self._newest(has_splits)

    def all_trees(self) -> list[str]:
        trees = ModelText.parse(self._booster.text()).trees if self._booster else []
        return trees + [EMPTY_TREE] * (self.rounds * len(self.bias) - len(trees))

    def _derivatives(self, scores: Array) -> list[Array]:
        """Draws the round's bag, and gives the gradients and hessians for its booster."""
        objective, sampler, params = self.objective, self._sampler, self.params
        magnitudes = objective.differentiate(scores, self._seed("objective", self.rounds))
        if sampler.share(params, self.rounds) >= 1:
            bag = None
        elif params.uses_goss:
            seed = self._seed("goss", self.rounds)
            bag, factor = sampler.draw_by_gradient(
                params, seed, objective.gradients, objective.hessians
            )
            magnitudes *= factor
        else:
            bag = sampler.draw(params, self.rounds, self._seed)
        if self._copies_bags and not np.array_equal(np.asarray(bag), np.asarray(self._bag)):
            self._make_booster(bag)
        self._bag = bag
        return objective.rounded(magnitudes, bag, self._copied)

    def _make_booster(self, bag: Array | None) -> None:
        """With a bag, all the training rows become a validation set, so that they get scores."""
        if not self._datasets:
            return
        # An empty array clears the scores of an earlier fit.
        scores = [np.empty(0) if self._sets_leaves else self.scores(n) for n in self._filled]
        self._booster_stack.close()
        training, *valid = self._datasets
        self._copied = None
        if bag is not None:
            # LightGBM needs a row, and one outside the bag has gradients of zero.
            self._copied = np.flatnonzero(bag) if bag.any() else np.zeros(1, np.intp)
            training.set("init_score", np.empty(0))  # The copy needs none.
            copy = training.subset(self._copied, self.params.only("num_threads", "verbosity"))
            training, valid = self._booster_stack.enter_context(copy), self._datasets
        for dataset, some in zip(self._datasets, scores, strict=True):
            dataset.set("init_score", some)
        booster = NativeBooster.create(training, self._learner)
        self._booster = self._booster_stack.enter_context(booster)
        for each in valid:
            self._booster.add_valid(each)

    def _set_of(self, shard: int) -> int:
        return self._filled.index(shard) + (self._copied is not None)

    def _limits(self, number: int) -> dict[str, float]:
        share = 1 if self._copies_bags else self._sampler.share(self.params, number)
        return leaf_limits(self.objective, self._workers, max(share, 1e-9))

    def _settings(self) -> dict[str, Any]:
        """Those of the booster that may change between rounds."""
        fixed = ("bagging_freq", "learning_rate") if self._is_forest else ("bagging_freq",)
        limits = self._limits(self.params.rounds if self._is_dart else self.rounds)
        return TrainParams(self._changes).without(*fixed) | limits

    def _newest(self, has_splits: bool) -> list[str]:
        if not (self._booster and has_splits):  # LightGBM drops such a round
            return [EMPTY_TREE] * len(self.bias)
        return ModelText.parse(self._booster.text(self._booster.rounds() - 1, 1)).trees

    def _set_leaves(self, start: Array, has_splits: bool) -> list[str]:
        """Gives the newest tree's leaves the quantiles of all ranks' residuals."""
        comm = self.objective.comm
        tree = comm.broadcast(self._newest(has_splits)[0])
        if (count := len(leaf_values(tree))) == 1:
            return [tree]
        leaves = self._leaves(count)
        own = leaves.get(0, np.empty(0, np.intp))
        values = self.objective.best_leaves(start, own, count, self._bag)
        values *= 1 if self._is_forest else self.params.number("learning_rate", 0.1)
        for number, leaf in leaves.items():
            self._scores[number][0] += values[leaf]
        return [with_leaf_values(tree, values)]

    def _leaves(self, count: int) -> dict[int, Array]:
        """Each row's leaf in the newest tree, which LightGBM then forgets.

        It tells that for raw rows only. But rolling a tree back subtracts its leaf values from
        the scores, so with the leaves' numbers for values the difference gives them away.
        """
        if not (booster := self._booster):
            return {}

        def read() -> list[Array]:
            return [
                booster.read_scores(self._set_of(number), np.empty(self._scores[number].size))
                for number in self._filled
            ]

        before = read()
        for leaf in range(count):
            booster.set_leaf(booster.rounds() - 1, leaf, leaf)
        booster.roll_back()
        steps = zip(self._filled, before, read(), strict=True)
        return {number: np.rint(old - new).astype(np.intp) for number, old, new in steps}

    def _round_seeds(self) -> dict[str, int]:
        """Seeds that depend on the round, and not on when this generation began."""
        columns = self._seed("columns", self.rounds)
        return {"feature_fraction_seed": columns, "extra_seed": columns}

    def _seed(self, *purpose: object) -> int:
        given = [self.params.numbers(name) for name in ("seed", *_SEEDS)]
        return stable_hash(given, *purpose) % 2**30
