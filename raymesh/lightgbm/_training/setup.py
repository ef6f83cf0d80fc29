"""From a member's rows to the models that one generation trains."""

import functools
from concurrent.futures import Executor
from contextlib import ExitStack
from typing import Any

import numpy as np

from raymesh._libc import trim_heap
from raymesh.errors import ConfigError
from raymesh.lightgbm._data.schema import model_names
from raymesh.lightgbm._data.shards import Shard
from raymesh.lightgbm._engine.arrays import Array
from raymesh.lightgbm._engine.c_api import NativeBooster, NativeDataset
from raymesh.lightgbm._engine.communicator import RankCommunicator
from raymesh.lightgbm._engine.model_text import ModelText
from raymesh.lightgbm._engine.network import native_network
from raymesh.lightgbm._engine.params import MULTICLASS
from raymesh.lightgbm._training.bins import bin_rows, bins_key, draw_sample, filter_size, find_bins
from raymesh.lightgbm._training.boosting import Boosting, FitSetting, as_parameter_error
from raymesh.lightgbm._training.checkpoint import BoostingState, resume
from raymesh.lightgbm._training.folds import VALID, Folds, deal_folds, given_folds, part_of
from raymesh.lightgbm._training.forced_files import BINS, SPLITS, split_features
from raymesh.lightgbm._training.job import LoadedJob, TrainingJob, fingerprint, load_job
from raymesh.lightgbm._training.kept import BinnedRows, kept


class FitSetup:
    """Makes `models`: the one that is asked for, or one for each fold."""

    def __init__(self, comm: RankCommunicator, job: TrainingJob, stack: ExitStack) -> None:
        self._comm, self._job, self._stack = comm, job, stack
        if not job.rows.are_kept:
            stack.callback(kept.forget)
        loaded, sides = self._load()
        self.params, self.schema, self._shards, self._forced, self.warnings = loaded
        self.num_rows = self._shards[0].total
        states = self._resume(len(sides))
        threads = kept.threads(self.params.threads)
        self.template = self._find_bins(threads)
        splits = self._forced_splits()
        setting = FitSetting(comm, job, self.params, self.template, splits, threads, stack)
        bins = kept.binned.bins if self.template.usable_features else None
        if not sides:
            names = list(job.rows.valid)
            dataset = functools.partial(_kept_dataset, bins) if bins else None
            self.models = [Boosting(setting, states[0], self._shards, names, dataset)]
        else:
            self.models = []
            for state, both in zip(states, sides, strict=True):
                parts = [part_of(comm, self._shards[0], chosen) for chosen in both]
                dataset = functools.partial(_passing_dataset, bins, stack) if bins else None
                self.models.append(Boosting(setting, state, parts, [VALID], dataset))
        self._shards = []
        self.warnings += self.models[0].warnings()
        trim_heap()

    def _load(self) -> tuple[LoadedJob, list[tuple[Array, Array]]]:
        """For cross-validation, it also gives `Folds.sides`."""
        comm, job = self._comm, self._job
        loaded = load_job(comm, job)
        if job.folds is None:
            return loaded, []
        sides, workers = self._sides(loaded, job.folds), loaded.shards[0].workers
        is_short = comm.rank < workers and not all(training.any() for training, _ in sides)
        if workers > 1 and any(comm.allgather(is_short)):
            # Some rank would have nothing to train on in some fold, which takes tiny data.
            loaded = load_job(comm, job, alone=True)
            sides = self._sides(loaded, job.folds)
        return loaded, sides

    def _sides(self, loaded: LoadedJob, folds: Folds) -> list[tuple[Array, Array]]:
        params, shard = loaded.params, loaded.shards[0]
        if "fold" in shard.columns:
            return folds.sides(*given_folds(self._comm, shard, folds))
        has_classes = loaded.schema.classes is not None or params.classes > 1
        stratified = has_classes or params.objective in ("binary", *MULTICLASS)
        return folds.sides(*deal_folds(self._comm, shard, folds, stratified=stratified))

    def _resume(self, folds: int) -> list[BoostingState]:
        job, params, stored = self._job, self.params, self._comm.me.restore()
        inputs = fingerprint(self._comm, job, self.schema, self._shards)
        each_stored = [stored] if job.folds is None else stored or [None] * folds
        states = [resume(each, params, inputs) for each in each_stored]
        self.committed = states[0].rounds
        for state in states:
            if params["boosting"] == "dart" and len(state.trees) != params.rounds * params.classes:
                state.truncate(0)
            state.truncate(params.rounds)
        return states

    def _find_bins(self, threads: Executor) -> ModelText:
        """Brings the network up, and gives the model without trees."""
        comm, training, forced = self._comm, self._shards[0], self._forced.get(BINS, [])
        key = bins_key(comm, training, self.schema, self.params, forced)
        # An interrupted fit may have left the ranks with different ones.
        held = comm.allgather((kept.binned.key == key, kept.binned.filter_sizes))
        if len(set(held)) > 1 or kept.binned.key != key:
            kept.forget_bins()
        old, size, sample = kept.binned, filter_size(self.params), None
        if old.key is None or not old.filter_sizes[0] <= size <= old.filter_sizes[1]:
            trim_heap()
            sample = draw_sample(comm, training, self.schema, self.params)
            trim_heap()
        minutes = int(self.params.number("time_out", 120))
        self._stack.enter_context(native_network(comm.me, training.workers, minutes))
        bins, template = old.bins, ModelText("", [], "", [])
        with ExitStack() as new:
            with as_parameter_error():
                if sample is not None and len(training):
                    bins = find_bins(sample, comm.rank, training, self.schema, self.params, forced)
                    new.enter_context(bins)
                del sample
                if bins and comm.rank == 0:
                    template = threads.submit(self._model_without_trees, bins).result()
            template = comm.broadcast(template)
            features = template.usable_features
            if old.key is not None and features == old.features:
                old.filter_sizes = min(size, old.filter_sizes[0]), max(size, old.filter_sizes[1])
            else:
                kept.forget_bins()
                kept.binned = BinnedRows(key, bins, features, (size, size), {}, new.pop_all())
        return template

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
                return ModelText.parse(booster.text()).with_labels(self._labels())

    def _labels(self) -> list[Any] | None:
        if self.schema.classes is None and self.params.objective in ("binary", *MULTICLASS):
            return list(range(max(self.params.classes, 2)))
        return self.schema.classes

    def _forced_splits(self) -> Any:
        splits = self._forced.get(SPLITS)
        if constant := set(split_features(splits)) - set(self.template.usable_features):
            name = self.schema.names[int(min(constant))]
            raise ConfigError(f"{SPLITS} splits on {name!r}, which varies too little to split")
        return splits


def _kept_dataset(bins: NativeDataset, number: int, shard: Shard) -> NativeDataset:
    binned = kept.binned
    if number not in binned.datasets:
        binned.datasets[number] = bin_rows(bins, shard, binned.stack)
    shard.matrices.clear()
    return binned.datasets[number]


def _passing_dataset(
    bins: NativeDataset, stack: ExitStack, _number: int, shard: Shard
) -> NativeDataset:
    return bin_rows(bins, shard, stack)
