"""The small operations in which ranks meet, and guests, against a call to a bare Ray actor.

All take turns in one run, for --seconds each, and the figures are medians. Two ranks loop inside
one call and time their own rounds. The guest is a subprocess. It then joins and leaves --joins
times, to show what grows, and fetches a value of --mib in turns with a member.
"""

import gc
import itertools
import os
import time
from contextlib import contextmanager
from functools import partial

import numpy as np
import ray

import raymesh
from benchmarks._figures import MIB, in_members, medians, report, time_rounds, timed
from benchmarks._processes import new_process, usage

QUICK = {"seconds": 0.02, "joins": 5, "mib": 1}
BARE = "a call to a bare Ray actor"
TINY = np.arange(16, dtype=np.float32)


@ray.remote(num_cpus=0)
class Bare:
    def noop(self):
        pass


def publish_and_fetch(me):
    version = me.publish("tiny", {"weight": TINY}, together=True).result()
    fetched = me.fetch("tiny", min_version=version, together=True).result()
    assert fetched.version == version and fetched.value["weight"][-1] == TINY[-1]


def barrier(me):
    me.barrier().result()


def all_gather(me):
    assert me.all_gather(me.rank).result() == [0, 1]


def put_and_take(me):
    if me.rank == 0:
        me.put("tiny", TINY).result()
    else:
        assert me.take("tiny").result()[-1] == TINY[-1]


OPERATIONS = {
    "publish and fetch, both together": publish_and_fetch,
    "barrier": barrier,
    "all_gather": all_gather,
    "put and take": put_and_take,
}


class Rank:
    def repeat(self, rounds, operation):
        me = raymesh.context()
        me.barrier().result()
        return time_rounds(partial(operation, me), rounds)

    def order_commits(self, rounds):
        me = raymesh.context()
        me.publish("order", rounds).result()
        return me.take("times").result()

    def publish_large(self, mib):
        raymesh.context().publish("large", np.ones(mib * MIB, np.uint8)).result()

    def fetch_large(self, rounds, mib):
        return time_fetches(raymesh.context(), rounds, mib)


def commit_on_order():
    """Commits as often as each order says, so that a run can take turns with the other ways."""
    me = raymesh.context()
    steps = itertools.count()
    for order in itertools.count(1):
        rounds = me.fetch("order", min_version=order).result().value
        me.barrier().result()
        times = time_rounds(lambda: me.commit({"step": next(steps), "weight": TINY}), rounds)
        if me.rank == 0:
            me.put("times", times).result()
        if not rounds:
            assert me.restore()["step"] == next(steps) - 1
            return


@contextmanager
def committing(mesh, messenger):
    """Gives the way that times commits. The member `messenger` carries its orders to the run."""
    running = mesh.run(commit_on_order, scale=2, max_failures=0)

    def commits(rounds):
        asking = messenger.call(Rank.order_commits, rounds)
        next(raymesh.as_completed([running, asking])).result()  # Raises if the run has failed.
        return asking.result()

    yield commits
    commits(0)
    running.result()


def time_fetches(me, rounds, mib):
    """The first fetch isn't timed, since it opens the route and touches the new pages."""
    into = np.zeros(mib * MIB, np.uint8)
    times = time_rounds(lambda: me.fetch("large", into=into).result(), rounds + 1)
    assert into.all()
    return times[1:]


def join_and_leave(ticket, rounds):
    return time_rounds(lambda: raymesh.join(ticket).leave(), rounds)


def fetch_as_guest(ticket, mib, rounds):
    with raymesh.join(ticket) as me:
        return time_fetches(me, rounds, mib)


def report_growth(mesh, guest, ticket, joins):
    pids = {
        "the guest": guest(os.getpid),
        "the coordinator": mesh.status().result().coordinator_pid,
    }

    def read():
        guest(gc.collect)
        time.sleep(0.5)  # Sockets may still be closing.
        return {name: usage(pid) for name, pid in pids.items()}

    before = read()
    guest(join_and_leave, ticket, joins)
    for name, after in read().items():
        for unit, value in after.items():
            report(f"growth of {name} over {joins:,} joins", value - before[name][unit], unit)


def report_in_calls(times, bare):
    for name, seconds in times.items():
        report(name, 1e3 * seconds, "ms")
        report(name, seconds / bare, "bare calls")


def run(mesh, *, seconds=2.0, joins=1000, mib=64):
    actor = Bare.remote()
    with mesh.spawn(Rank, scale=2).result() as pair, new_process() as guest:
        ways = {BARE: timed(lambda: ray.get(actor.noop.remote()))}
        for name, operation in OPERATIONS.items():
            ways[name] = in_members(pair, Rank.repeat, operation)
        ticket = mesh.invite("visitor")
        pair[0].call(Rank.publish_large, mib).result()
        ways["join and leave"] = partial(guest, join_and_leave, ticket)
        ways[f"fetch of {mib} MiB by a guest"] = partial(guest, fetch_as_guest, ticket, mib)
        ways[f"fetch of {mib} MiB by a member"] = lambda rounds: (
            pair[1].call(Rank.fetch_large, rounds, mib).result()
        )
        with committing(mesh, pair[0]) as ways["commit"]:
            times = medians(ways, seconds)
        bare = times.pop(BARE)
        report(BARE, 1e3 * bare, "ms")
        report_in_calls(times, bare)
        report_growth(mesh, guest, ticket, joins)
