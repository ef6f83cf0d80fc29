"""LightGBM's tree learner on one member's rows, a round at a time."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from raymesh.lightgbm._data.shards import Shard
from raymesh.lightgbm._engine.arrays import Array, stable_hash, writable
from raymesh.lightgbm._engine.c_api import NativeBooster, NativeDataset
from raymesh.lightgbm._engine.model_text import EMPTY_TREE, ModelText, leaf_values, with_leaf_values
from raymesh.lightgbm._engine.params import QUANTILES, TrainParams
from raymesh.lightgbm._training.objectives import Objective

_SEEDS = ("feature_fraction_seed", "extra_seed", "bagging_seed", "objective_seed")


class TreeGrower:
    """The first shard is the training set. `dataset` gives the binned rows of each.

    Without it, for want of rows or of features that vary, it only keeps step.
    """

    def __init__(
        self,
        objective: Objective,
        learner: TrainParams,
        dataset: Callable[[int, Shard], NativeDataset] | None,
        shards: list[Shard],
        scores: list[Array],
        bias: list[float],
        first_round: int,
        stack: ExitStack,
    ) -> None:
        self.objective, self.params = objective, objective.params
        self.bias = np.array(bias)[:, None]
        self.rounds = first_round
        self._scores = scores
        self._filled = [number for number, shard in enumerate(shards) if len(shard)]
        self._stale: set[int] = set()
        self._is_forest = self.params["boosting"] == "rf"
        self._is_dart = self.params["boosting"] == "dart"
        self._sets_leaves = self.params.objective in QUANTILES
        self._booster: NativeBooster | None = None
        if dataset is not None:
            training, *valid = (self._with_scores(dataset(n, shards[n]), n) for n in self._filled)
            # Not the columns' seed: LightGBM would then not reseed for the first round.
            seeded = learner | {"bagging_seed": self._round_seeds()["bagging_seed"]}
            self._booster = stack.enter_context(NativeBooster.create(training, seeded))
            for each in valid:
                self._booster.add_valid(each)
        self._scores = list(map(writable, scores))

    def _with_scores(self, dataset: NativeDataset, number: int) -> NativeDataset:
        """An empty array clears those of an earlier fit."""
        dataset.set("init_score", np.empty(0) if self._sets_leaves else self._scores[number])
        return dataset

    def scores(self, number: int) -> Array:
        """A shard's starting scores plus every tree so far."""
        if self._booster and number in self._stale:
            self._booster.read_scores(self._filled.index(number), self._scores[number])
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
        bag = self._seed("bag", self.rounds // max(1, self.params.number("bagging_freq", 1)))
        self.objective.differentiate(start, self._seed("objective", self.rounds), bag)
        has_splits = False
        if self._booster:
            if not self._is_dart:  # a reset would wipe dart's weights
                self._booster.reset(self._round_seeds())
            has_splits = self._booster.grow(self.objective.gradients, self.objective.hessians)
        self.rounds += 1
        if self._sets_leaves:
            return self._set_leaves(start[0], has_splits)
        self._stale.update(self._filled)
        return [] if self._is_dart or self.objective.comm.rank else self._newest(has_splits)

    def all_trees(self) -> list[str]:
        trees = ModelText.parse(self._booster.text()).trees if self._booster else []
        return trees + [EMPTY_TREE] * (self.rounds * len(self.bias) - len(trees))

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
        values = self.objective.best_leaves(start, leaves.get(0, np.empty(0, np.intp)), count)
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
            sizes = [self._scores[number].size for number in self._filled]
            return [booster.read_scores(at, np.empty(size)) for at, size in enumerate(sizes)]

        before = read()
        for leaf in range(count):
            booster.set_leaf(booster.rounds() - 1, leaf, leaf)
        booster.roll_back()
        steps = zip(self._filled, before, read(), strict=True)
        return {number: np.rint(old - new).astype(np.intp) for number, old, new in steps}

    def _round_seeds(self) -> dict[str, int]:
        """Seeds that depend on the round, and not on when this generation began."""
        columns = self._seed("columns", self.rounds)
        rows = self._seed("rows", self.rounds, self.objective.comm.rank)
        return {"feature_fraction_seed": columns, "extra_seed": columns, "bagging_seed": rows}

    def _seed(self, *purpose: object) -> int:
        given = [self.params.numbers(name) for name in ("seed", *_SEEDS)]
        return stable_hash(given, *purpose) % 2**30
