"""Committing and restoring GPT-2's 498 MB whole on two ranks, beside another release of raymesh.

    python benchmarks/unsharded_commits.py [--baseline CHECKOUT] [--runs 3] [--hosts]

Each run has its own process and cluster, and the sides take turns. A round counts as its slower
rank. What runs in those processes uses only what release 0.1 has too.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

import raymesh

WARM_UP, ROUNDS = 2, 3


def rounds(shapes):
    import torch
    import torch.distributed as dist

    me, times = raymesh.context(), {"commit": [], "restore": []}
    me.init_process_group()
    torch.manual_seed(0)
    state = {str(number): torch.rand(shape) for number, shape in enumerate(shapes)}
    for _ in range(WARM_UP + ROUNDS):
        for name, work in ("commit", lambda: me.commit(state)), ("restore", me.restore):
            dist.barrier()
            began = time.perf_counter()
            result = work()
            times[name].append(time.perf_counter() - began)
        dist.barrier()
        assert all(result[key].equal(tensor) for key, tensor in state.items())
    return times


def measure(shapes, hosts):
    store = {"object_store_memory": 3 * 2**30}
    with raymesh.testing.Cluster(hosts=hosts, num_cpus=0 if hosts else 2, **store) as cluster:
        for _ in range(2 * hosts):
            cluster.add_node(**store)
        with raymesh.start(cluster.address, log_to_driver=False) as mesh:
            ranks = mesh.run(rounds, scale=2, args=(shapes,)).result()
    return {name: list(map(max, *(each[name] for each in ranks)))[WARM_UP:] for name in ranks[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--baseline", help="a checkout of the other release")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--hosts", action="store_true")
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return print(json.dumps(measure(*options.measure)))

    from _harness import against, report

    from raymesh._bench.payloads import parse_payload

    work = json.dumps([parse_payload("gpt2").shapes, options.hosts])
    sides = [{}]
    if options.baseline:
        if not os.path.isdir(os.path.join(options.baseline, "raymesh")):
            parser.error(f"{options.baseline} has no raymesh/")
        sides.append({"PYTHONPATH": os.path.abspath(options.baseline)})
    times = [{"commit": [], "restore": []} for _ in sides]
    for _ in range(options.runs):
        for env, side in zip(sides, times, strict=True):
            command = [sys.executable, __file__, "--measure", work]
            output = subprocess.check_output(command, env=os.environ | env, cwd="/")
            for name, each in json.loads(output.splitlines()[-1]).items():
                side[name] += each
    for name in times[0]:
        ours, *theirs = (statistics.median(side[name]) for side in times)
        if theirs:
            report(f"{name}, times faster", theirs[0] / ours, "x", detail=against(ours, theirs[0]))
        else:
            report(name, ours, " s")


if __name__ == "__main__":
    main()
