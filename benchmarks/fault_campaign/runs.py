"""The workloads that use `mesh.run`."""

import collections
import contextlib
import itertools
import shutil
import time

import numpy as np

import raymesh
from benchmarks.fault_campaign.journal import PRODUCERS, SCALE, SIZES

ROUNDS = 300


def train(journal):
    """Sums seeded integers over the ranks, so that each step has exactly one right state."""
    import torch
    import torch.distributed as dist

    def state_at(step):
        return (journal.payload(80_000, step) >> 8).astype(np.int64)

    journal.fork_on_request()
    me = raymesh.context()
    me.init_process_group()
    asked = time.time()
    step, state = me.restore() or (0, state_at(0))
    journal.note("restored", step=step, asked=asked)
    while True:
        journal.expect(np.array_equal(state, state_at(step)), f"wrong state at step {step}")
        share = torch.zeros(len(state) + 1, dtype=torch.int64)
        mine = slice(me.rank, len(state), me.size)
        share[mine] = torch.from_numpy(state_at(step + 1) - state_at(step))[mine]
        share[-1] = journal.stopped()
        dist.all_reduce(share)
        if share[-1]:
            return
        step, state = step + 1, state + share[:-1].numpy()
        me.commit((step, state), {"step": step})
        if me.rank == 0:
            journal.note("committed", step=step, on_disk=step)
        time.sleep(0.1)


def training(mesh, journal):
    steps = [0]

    def on_commit(metrics):
        journal.expect(metrics["step"] > steps[-1], f"{metrics} was committed after {steps[-1]}")
        steps.append(metrics["step"])
        journal.note("progress")

    saved = journal.folder / "disk" / "training"
    options = {"scale": SCALE, "name": "work", "checkpoint_dir": saved, "on_commit": on_commit}
    mesh.run(train, args=(journal,), **options).result()


def train_sharded(journal):
    """FSDP2 and SGD on whole numbers, so that each step has exactly one right state."""
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    def weights_at(step):  # Multiples of 6, which two ranks or three can average exactly.
        return torch.from_numpy(6.0 * (journal.payload(800_000, step) >> 32)).view(-1, 100)

    journal.fork_on_request()
    me = raymesh.context()
    me.init_process_group()
    model = torch.nn.Linear(100, len(weights_at(0)), bias=False, dtype=torch.float64)
    model.load_state_dict({"weight": weights_at(0)})
    fully_shard(model, mesh=init_device_mesh("cpu", (me.size,)))
    optimizer, asked = torch.optim.SGD(model.parameters(), lr=1), time.time()
    state = me.restore(into={"model": model.state_dict(), "step": 0})
    step = state["step"] if state else 0
    journal.note("restored", step=step, asked=asked)
    while True:
        gathered = model(torch.eye(100, dtype=torch.float64)).T
        journal.expect(gathered.equal(weights_at(step)), f"wrong weights at step {step}")
        (gathered * (weights_at(step) - weights_at(step + 1))).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(stopped := torch.tensor(int(journal.stopped())))
        if stopped:
            return
        step += 1
        me.commit({"model": model.state_dict(), "step": step}, step, wait=False)
        time.sleep(0.1)


def fsdp(mesh, journal):
    saved = journal.folder / "disk" / "fsdp"

    def newest_on_disk():
        return max((int(path.stem[7:]) for path in saved.glob("commit-*")), default=0)

    def on_commit(step):
        steps[next(numbers)] = step
        journal.note("committed", step=step, on_disk=steps.get(newest_on_disk(), 0))
        journal.note("progress")

    steps, numbers = {}, itertools.count(newest_on_disk() + 1)
    options = {"scale": SCALE, "name": "work", "checkpoint_dir": saved, "on_commit": on_commit}
    mesh.run(train_sharded, args=(journal,), **options).result()


class Sampler:
    """Puts its share of the samples, from the first one that a checkpoint lacks."""

    def fill(self, journal, learned):
        me, puts = raymesh.context(), collections.deque()
        for number in itertools.count(me.rank, me.size):
            if number not in learned:
                puts.append(me.put("samples", (number, journal.payload(SIZES[number % 2], number))))
            if len(puts) == 4:
                puts.popleft().result()


def train_on_samples(journal):
    """The model counts how often it has learned each sample. Each rank takes one ahead."""
    journal.fork_on_request()
    me, asked = raymesh.context(), time.time()
    state = raymesh.State(model=collections.Counter(), step=0)
    me.restore(into=state)
    journal.note("restored", step=state.step, asked=asked)
    ahead = me.take("samples")
    while True:
        (number, sample), ahead = ahead.result(), me.take("samples")
        is_right = np.array_equal(sample, journal.payload(SIZES[number % 2], number))
        journal.expect(is_right, f"sample {number} changed")
        numbers, stops = zip(*me.all_gather((number, journal.stopped())).result(), strict=True)
        state.model.update(numbers)
        state.step += 1
        if state.step % 5 == 0:
            me.commit(state, (state.step, dict(state.model)), wait=False)
            if any(stops):
                return
        time.sleep(0.02)


def samples(mesh, journal):
    """Two producers on the head node feed a run, whose model must have each sample once."""

    def on_commit(metrics):
        step, model = metrics
        repeated = [number for number, count in model.items() if count != 1]
        journal.expect(not repeated, f"samples {repeated} were learned twice")
        # What was under way at one commit has been learned a few commits later.
        recent.append([max(number for number in [-1, *model] if number % 2 == n) for n in (0, 1)])
        skipped = [n for rank in (0, 1) for n in range(rank, recent[0][rank], 2) if n not in model]
        journal.expect(len(recent) < recent.maxlen or not skipped, f"samples {skipped} are lost")
        journal.note("committed", step=step, on_disk=step)
        journal.note("progress")

    saved, recent = journal.folder / "disk" / "samples", collections.deque(maxlen=4)
    learned = set()
    with contextlib.suppress(raymesh.ConfigError):  # There is no checkpoint at first.
        learned = set(raymesh.load(saved)["model"])
    on_head = raymesh.Scale(2, cpus=0, resources={"node:__internal_head__": 0.01})
    with mesh.spawn(Sampler, scale=on_head, name=PRODUCERS).result() as producers:
        producers.call("fill", journal, learned)
        options = {"scale": SCALE, "name": "work", "checkpoint_dir": saved, "on_commit": on_commit}
        mesh.run(train_on_samples, args=(journal,), **options).result()


def lightgbm(mesh, journal):
    """Fit after fit, each of which must give the model of the undisturbed first."""
    rng = np.random.default_rng(journal.seed)
    table = rng.normal(size=(20_000, 10))
    data = table, (table[:, 0] * table[:, 1] + rng.normal(size=len(table)) > 0).astype(int)
    params = {"objective": "binary", "num_leaves": 7, "feature_fraction": 0.8, "verbosity": -1}
    reference, saved = journal.folder / "reference.npy", journal.folder / "disk" / "lightgbm"

    def fit(**options):
        job = raymesh.lightgbm.train(mesh, params, data, num_boost_round=ROUNDS, **options)
        booster = job.result().booster
        journal.expect(booster.num_trees() == ROUNDS, f"{booster.num_trees()} trees")
        return booster.predict(table)

    def note_progress(*_):
        journal.note("progress")

    if not reference.exists():
        np.save(reference, fit(scale=2))
    while True:
        try:
            got = fit(scale=SCALE, checkpoint_dir=saved, on_round=note_progress)
        except raymesh.RaymeshError as error:
            is_at_an_end = isinstance(error, raymesh.ConfigError) or "the run's last" in str(error)
            if not (is_at_an_end and "No space left" in str(error)):
                raise
            time.sleep(1)  # A fit can't begin or end on a full disk. The next one resumes it.
            continue
        gap = np.abs(got - np.load(reference)).max()
        journal.expect(gap <= 1e-6, f"predictions are off by {gap}")
        if journal.stopped():
            return
        shutil.rmtree(saved.rename(saved.with_name(f"done-{time.time_ns()}")))
