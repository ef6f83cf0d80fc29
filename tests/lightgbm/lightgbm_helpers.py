"""Generated data, and training on members that are already running or need no process."""

import asyncio
import contextlib
import copy
import itertools
import pickle
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import lightgbm
import numpy as np
import pandas as pd
from ray import cloudpickle

import raymesh
from raymesh._scaling.scale import as_scale
from raymesh.lightgbm import _idle_members, _prepared
from raymesh.lightgbm._data import sources
from raymesh.lightgbm._training import loop, scores

STORED = Path(__file__).parents[1] / "stored"


def table(rows=1200, seed=0):
    """Features with nulls, infinities and categories, and `signal`, which labels derive from."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 5))
    city = rng.integers(0, 12, rows)
    signal = x[:, 0] + x[:, 1] * x[:, 2] + (city % 3 - 1) + 0.3 * rng.normal(size=rows)
    x[rng.random(x.shape) < 0.05] = np.nan
    x[rng.random(rows) < 0.02, 1] = np.inf
    frame = pd.DataFrame(x, columns=list("abcde"))
    frame["city"] = pd.Series([f"city {number}" for number in city]).mask(rng.random(rows) < 0.03)
    frame["rare"] = (signal > 1.8).astype(np.int8)
    return frame, signal


def labelled(objective, rows=1200, seed=0):
    frame, signal = table(rows, seed)
    rng = np.random.default_rng(seed)
    if objective in ("binary", "cross_entropy", "cross_entropy_lambda"):
        return frame.assign(y=(signal > 0.4).astype(int))
    if objective in ("multiclass", "multiclassova"):
        return frame.assign(y=np.digitize(signal, [-1, 0.5]))
    if objective in ("lambdarank", "rank_xendcg"):
        queries = np.sort((40 * rng.random(rows) ** 2).astype(int))
        return frame.assign(y=np.digitize(signal, [-0.5, 0.5, 2]), query=queries)
    if objective in ("poisson", "tweedie"):
        return frame.assign(y=rng.poisson(np.exp(np.minimum(signal, 3) - 1)))
    return frame.assign(
        y=np.exp(signal / 2) if objective in ("gamma", "mape") else 10 * signal + 50
    )


def weighted(frame):
    return frame.assign(w=np.random.default_rng(0).uniform(0.5, 2, len(frame)))


def split(frame, *edges):
    bounds = [0, *edges, len(frame)]
    return [frame.iloc[start:stop] for start, stop in itertools.pairwise(bounds)]


def loaders(parts):
    return [lambda part=part: part for part in parts]


def with_categories(frame):
    """The features as stock LightGBM takes them."""
    frame = frame.drop(columns=["y", "w", "query"], errors="ignore")
    return frame.astype({"city": "category"})


def stock_dataset(frame, **options):
    group = frame.groupby("query", sort=False).size() if "query" in frame else None
    return lightgbm.Dataset(
        with_categories(frame), frame["y"], weight=frame.get("w"), group=group, **options
    )


def stock_train(params, frame, rounds, **options):
    params = {"verbosity": -1, "num_threads": 1, **params}
    return lightgbm.train(params, stock_dataset(frame), rounds, **options)


class Idle:
    pass


class Interrupted(BaseException):
    pass


class ScriptedContext:
    """The member's real context, but with commits that stay here and end on cue."""

    def __init__(self, stored, stop_at):
        self.real, self.stored, self.stop_at = raymesh.context(), stored, stop_at
        self.commits = []

    def __getattr__(self, name):
        return getattr(self.real, name)

    def restore(self):
        return copy.deepcopy(self.stored)

    def commit(self, state, metrics=None):
        self.stored = copy.deepcopy(state)
        self.commits.append(metrics)
        if len(self.commits) == self.stop_at:
            raise Interrupted


def one_generation(_, fit, job, stored, stop_at, forget):
    me = ScriptedContext(stored, stop_at)
    if me.rank in forget:
        scores._snapshots.clear()

    with (
        mock.patch.object(raymesh, "context", lambda: me),
        mock.patch.multiple(
            loop,
            _COMMIT_BYTES_PER_SECOND=np.inf,
            _SNAPSHOT_INTERVAL=0,
            _DEFAULT_INTERVAL=0 if stop_at else 0.5,
        ),
    ):
        try:
            return fit(job), me.stored, me.commits
        except Interrupted:
            return None, me.stored, me.commits


class ScriptedMesh:
    """Stands in for a mesh and its kept members, so that a training costs no new processes.

    `script` lists the generations before the last as (members, rounds). `stored` is the last
    commit.
    """

    stored, script, lose, resume, running = None, (), None, False, None

    @contextlib.contextmanager
    def standing_in(self):
        def keep_members(_mesh, _fn, scale):
            self.size = as_scale(scale).min
            return self

        with (
            mock.patch.object(_prepared, "keep_members", keep_members),
            mock.patch.object(_idle_members, "keep_members", keep_members),
            mock.patch.object(_idle_members, "_idle", {}),
        ):
            yield self

    def train(self, params, data, scale=2, *, script=(), resume=False, lose=None, **options):
        self.script, self.lose, self.resume = script, lose, resume
        if script:
            options.setdefault("on_round", lambda *_: None)  # so that every round is committed
        options.setdefault("num_boost_round", 15)
        if not isinstance(data, tuple):
            options.setdefault("label", "y")
        with self.standing_in():
            return raymesh.lightgbm.train(self, params, data, scale=scale, **options).result()

    def run(self, fit, args, *, on_commit=lambda _: None, on_end=int, **_):
        on_end(len(self.script))
        return asyncio.to_thread(self._run, fit, *args, on_commit)

    def call_rank_0(self, fn, *args):
        if self.running is None:
            raise raymesh.RaymeshError("no generation is running")
        return self.running[0].call(fn, *args)

    def __deepcopy__(self, _memo):
        return self

    async def close(self):
        pass

    def _run(self, fit, job, on_commit):
        script, self.script = self.script, ()
        self.stored, self.resume = self.stored if self.resume else None, False
        for number, (size, stop_at) in enumerate([*script, (self.size, None)]):
            forget = self.lose if number and self.lose is not None else range(size)
            outcome, self.stored, commits = self._call(size, fit, job, self.stored, stop_at, forget)
            for metrics in commits:
                on_commit(metrics)
            assert (outcome is None) == (stop_at is not None)
        return [outcome]


class WarmMesh(ScriptedMesh):
    """The members, their messages and their LightGBM network are real, and serve many trainings."""

    def __init__(self, mesh, groups):
        self.mesh, self.groups = mesh, groups

    def group(self, size):
        if size not in self.groups:
            self.groups[size] = self.mesh.spawn(Idle, scale=raymesh.Scale(size, cpus=0.01)).result()
        return self.groups[size]

    def _call(self, size, *args):
        self.running = self.group(size)
        call = self.running.call(one_generation, *args)
        try:
            return call.result()[0]
        except raymesh.RaymeshError:
            # A rank that didn't fail may be left waiting for one that did.
            if size > 1:
                self.groups.pop(size).close()
            raise
        finally:
            self.running = None


class SoloMesh(ScriptedMesh):
    """One member, which talks to nobody, and so can be a thread of this process without Ray."""

    @contextlib.contextmanager
    def standing_in(self):
        me = SimpleNamespace(rank=0, size=1, generation=0)
        me.broadcast = lambda value: SimpleNamespace(result=lambda: value)
        me.all_gather = lambda value: me.broadcast([value])
        with (
            mock.patch.object(raymesh, "context", lambda: me),
            mock.patch.multiple(
                sources, ray=SimpleNamespace(put=Reference), _this_node=lambda: "here"
            ),
            # It would last for the whole process.
            mock.patch.object(loop, "unmap_large_blocks_when_freed"),
            super().standing_in(),
        ):
            yield self

    async def call_rank_0(self, fn, *args):
        return transferred(await fn(None, *transferred(args)))

    def _call(self, size, *args):
        assert size == 1, "several members need the fixture `warm`"
        try:
            return transferred(one_generation(None, *transferred(args)))
        except Exception as error:
            raise raymesh.MemberError(repr(error), cause=transferred(error)) from error


def transferred(value):
    """A copy as another process gets it from Ray's object store, with read-only arrays."""
    buffers = []
    data = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[bytes(buffer.raw()) for buffer in buffers])


class Reference:
    """Stands in for what `ray.put` returns."""

    def __init__(self, value):
        self.value = transferred(value)

    def future(self):
        future = Future()
        future.set_result(self.value)
        return future
