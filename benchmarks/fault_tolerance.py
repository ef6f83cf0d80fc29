"""What surviving a death costs three DDP ranks, per step and after a kill, against torchft.

Every side trains eight linear layers under Adam, on Gloo, with one thread a rank and the niceness
of Ray's workers. At the default --width the weights and moments have 101 MB. raymesh is at its
defaults, and calls `commit(state, wait=False)` after every step.

steps: Bare DDP, raymesh and torchft take turns in the same three processes. A round has --steps
steps, and counts as its slowest rank. raymesh's round ends only when its last commit is safe, so
that no other side pays for its copies. torchft is at its defaults, which send fewer heartbeats.

kills: raymesh, tuned torchft and torchft at its defaults take turns. Each kill has new processes,
comes at a random point of a step, and has the next rank as its victim. A figure is the time from
SIGKILL until both survivors have ended a step without the victim. Nothing replaces the victim:
each of raymesh's ranks has a node of its own, which dies with it, and torchft's replicas are plain
processes. Tuned torchft gives a replica up after --heartbeat-ms of silence. That is too short if
the figure "steps without a live rank" isn't zero.

torchft needs `pip install torchft-nightly 'opentelemetry-sdk==1.39.*'`. Its lighthouse listens on
loopback, but its replicas listen on every interface, with no option to change that.
"""

import functools
import itertools
import json
import logging
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import raymesh
from benchmarks._figures import report, report_times
from benchmarks._processes import connected_cluster, new_process
from benchmarks._torchft import Replica, Settings, has_torchft, lighthouse, tuned

QUICK = {"parts": ("steps",), "peer": False, "width": 32, "rounds": 1, "steps": 2}
CHOICES = {"parts": ("steps", "kills")}
RANKS = 3
LAYERS = 8
NICENESS = 15
"""Ray gives its workers this niceness."""
WARM_UP = 5
"""The steps that all ranks take together before a kill."""
PATIENCE = 180
NODE_OPTIONS = {"object_store_memory": 2**30}
"""A test node's own object store is too small for two commits, and would spill them to disk."""


class Work(NamedTuple):
    """The training that every side does."""

    width: int
    batch: int

    def build(self):
        torch.set_num_threads(1)
        torch.manual_seed(0)
        model = torch.nn.Sequential()
        for _ in range(LAYERS):
            model.extend([torch.nn.Linear(self.width, self.width), torch.nn.Tanh()])
        return model, torch.optim.Adam(model.parameters(), lr=1e-4)

    def learn(self, model, optimizer, rank, step):
        generator = torch.Generator().manual_seed(step * RANKS + rank)
        inputs, targets = torch.randn(2, self.batch, self.width, generator=generator)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()


def checksum(model):
    """The sum of the last bias, which is cheap to take and changes with every step."""
    *_, bias = model.parameters()
    return bias.detach().double().sum().item()


def bare_rounds(me, work, steps):
    model, optimizer = work.build()
    model = DistributedDataParallel(model)
    done = 0
    while True:
        for _ in range(steps):
            work.learn(model, optimizer, me.rank, done)
            done += 1
        yield checksum(model)


def new_state(work):
    model, optimizer = work.build()
    return raymesh.State(model=DistributedDataParallel(model), optimizer=optimizer, step=0)


def raymesh_rounds(me, work, steps):
    state = new_state(work)
    while True:
        for _ in range(steps):
            work.learn(state.model, state.optimizer, me.rank, state.step)
            state.step += 1
            me.commit(state, wait=state.step % steps == 0)
        yield checksum(state.model)


def torchft_rounds(me, work, steps, address):
    replica = Replica(*work.build(), me.rank, address, Settings())
    dist.barrier()  # Or two replicas could begin without the third.
    try:
        while True:
            for _ in range(steps):
                step = replica.manager.current_step()
                work.learn(replica.model, replica.optimizer, me.rank, step)
            yield checksum(replica.model)
    finally:
        replica.manager.shutdown(wait=False)


def time_steps(work, rounds, steps, address):
    """Maps each side to this rank's seconds a step in each round."""
    me = raymesh.context()
    me.init_process_group()
    sides = {"bare DDP": bare_rounds(me, work, steps), "raymesh": raymesh_rounds(me, work, steps)}
    if address:
        sides["torchft"] = torchft_rounds(me, work, steps, address)
    order = list(sides)
    times = {side: [] for side in sides}
    for _ in range(1 + rounds):
        sums = {}
        for side in order:
            dist.barrier()
            began = time.perf_counter()
            sums[side] = next(sides[side])
            times[side].append((time.perf_counter() - began) / steps)
        spread = max(sums.values()) - min(sums.values())
        assert spread < 1e-4, f"the sides have trained different models: {sums}"
        order.reverse()  # No side then always comes after the same other one.
    return {side: seconds[1:] for side, seconds in times.items()}  # The first round warms up.


def report_steps(mesh, work, rounds, steps, peer):
    with ExitStack() as stack:
        address = stack.enter_context(lighthouse(Settings())) if peer else None
        ranks = mesh.run(time_steps, scale=RANKS, args=(work, rounds, steps, address)).result()
    medians = {}
    for side in ranks[0]:
        slowest = map(max, *(times[side] for times in ranks))
        medians[side] = statistics.median(slowest)
    report_times("a step", medians, against="bare DDP")


class Step(NamedTuple):
    """One rank's end of one step."""

    time: float
    rank: int
    size: int
    number: int
    checksum: float
    pid: int


class Recovery(NamedTuple):
    seconds: float
    repeated: int
    """The steps that the survivors had ended before the kill, and took again."""
    short_handed: int
    """The steps before the kill that left out a rank."""


def note_step(log, rank, size, number, model):
    step = Step(time.monotonic(), rank, size, number, checksum(model), os.getpid())
    with open(log, "a") as file:
        file.write(json.dumps(step) + "\n")


def wait_for_step(log, size, number, since, check):
    """All steps so far, and the first from `number` on that `size` ranks ended after `since`."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        time.sleep(0.1)
        check()
        steps = [Step(*json.loads(line)) for line in log.read_text().split("\n")[:-1]]
        by_number = {}
        for step in steps:
            if step.size == size and step.number >= number and step.time > since:
                by_number.setdefault(step.number, []).append(step)
        for ranks in by_number.values():
            if len(ranks) == size:
                return steps, ranks
    raise RuntimeError(f"{size} ranks made no step in {PATIENCE} s")


def time_recovery(log, victim, doomed, check):
    """Kills the processes `doomed(pid)` of the victim, once all ranks have warmed up."""
    _, ranks = wait_for_step(log, RANKS, 1, 0, check)
    joined = ranks[0].number
    wait_for_step(log, RANKS, joined + WARM_UP, 0, check)
    processes = doomed(next(step.pid for step in ranks if step.rank == victim))
    time.sleep(random.uniform(0, 1))
    killed = time.monotonic()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    everything, (first, second) = wait_for_step(log, RANKS - 1, 1, killed, check)
    before = [step for step in everything if step.time < killed and step.number >= joined]
    assert first.checksum == second.checksum, "the survivors have different models"
    assert first.number >= joined + WARM_UP - 1, "the survivors have lost their progress"
    return Recovery(
        seconds=max(first.time, second.time) - killed,
        repeated=max(0, max(step.number for step in before) + 1 - first.number),
        short_handed=len({step.number for step in before if step.size < RANKS}),
    )


def train_with_raymesh(work, log):
    me = raymesh.context()
    me.init_process_group()
    state = new_state(work)
    me.restore(into=state)
    while True:
        work.learn(state.model, state.optimizer, me.rank, state.step)
        state.step += 1
        note_step(log, me.rank, me.size, state.step, state.model)
        me.commit(state, wait=False)


def train_with_torchft(work, log, rank, address, settings, ready):
    os.nice(NICENESS)
    logging.disable()  # torchft logs a traceback for each call that the kill breaks.
    replica = Replica(*work.build(), rank, address, settings)
    manager = replica.manager
    ready.wait()
    while True:
        step = manager.current_step()
        work.learn(replica.model, replica.optimizer, rank, step)
        if manager.current_step() > step:  # torchft discards a step that had an error.
            note_step(log, rank, manager.num_participants(), manager.current_step(), replica.model)


def recover_raymesh(work, log, victim):
    def doomed(pid):
        """The whole node. Its raylet dies first, so that it can't report the rank's death."""
        raylet = psutil.Process(pid).parent()
        assert raylet.name() == "raylet"
        return [raylet, *raylet.children(recursive=True)]

    def check():
        if running.done():
            running.result()

    with connected_cluster(num_cpus=0, **NODE_OPTIONS) as cluster:
        for _ in range(RANKS):
            cluster.add_node(**NODE_OPTIONS)
        with raymesh.start() as mesh:
            running = mesh.run(train_with_raymesh, scale=(RANKS - 1, RANKS), args=(work, log))
            try:
                return time_recovery(log, victim, doomed, check)
            finally:
                running.cancel()


def recover_torchft(settings, work, log, victim):
    def doomed(pid):
        return [psutil.Process(pid)]

    def check():
        for rank, replica in enumerate(replicas):
            assert rank == victim or replica.is_alive(), f"torchft's replica {rank} has ended"

    context = multiprocessing.get_context("spawn")
    ready = context.Barrier(RANKS)
    replicas = []
    with lighthouse(settings) as address:
        try:
            for rank in range(RANKS):
                args = (work, log, rank, address, settings, ready)
                replica = context.Process(target=train_with_torchft, args=args)
                replica.start()
                replicas.append(replica)
            return time_recovery(log, victim, doomed, check)
        finally:
            for replica in replicas:
                replica.kill()
            for replica in replicas:
                replica.join()


def report_kills(recoveries):
    medians = {}
    for side, kills in recoveries.items():
        seconds = [kill.seconds for kill in kills]
        medians[side] = statistics.median(seconds)
        report(f"{side}: from a kill to the next step", medians[side], "s")
        report(f"{side}: the quickest kill", min(seconds), "s")
        report(f"{side}: the slowest kill", max(seconds), "s")
        report(f"{side}: steps taken again, at most", max(kill.repeated for kill in kills), "")
        if side != "raymesh":
            short_handed = sum(kill.short_handed for kill in kills)
            report(f"{side}: steps without a live rank", short_handed, "")
            report(f"from a kill: raymesh / {side}", medians["raymesh"] / medians[side], "x")


def kill_in_turns(work, kills, peers):
    """Maps each side to its recoveries."""
    sides = {"raymesh": recover_raymesh}
    for side, settings in peers.items():
        sides[side] = functools.partial(recover_torchft, settings)
    recoveries = {side: [] for side in sides}
    for kill, side in itertools.product(range(kills), sides):
        with tempfile.NamedTemporaryFile() as log, new_process() as call:
            recoveries[side].append(call(sides[side], work, Path(log.name), kill % RANKS))
    return recoveries


def run(
    mesh,
    *,
    parts=CHOICES["parts"],
    peer=True,
    width=1024,
    batch=32,
    rounds=7,
    steps=20,
    kills=6,
    heartbeat_ms=50,
):
    work = Work(width, batch)
    peer = peer and has_torchft()
    if "steps" in parts:
        report_steps(mesh, work, rounds, steps, peer)
    if "kills" in parts:
        peers = {"torchft, tuned": tuned(heartbeat_ms), "torchft, defaults": Settings()}
        report_kills(kill_in_turns(work, kills, peers if peer else {}))
