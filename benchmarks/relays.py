"""A value to many hosts on slow links: `fetch` and `broadcast`, against Gloo and Ray's store.

It needs root. Every link carries 200 Mbit/s, and a trip is the time that the value's bytes take on
one. The value is random, and is checked on every reader after each round. The figures behind a
slow and a frozen relay need two hosts more than the fewest --readers.
"""

import statistics
import time
import zlib
from functools import partial

import numpy as np
import ray

import raymesh
from benchmarks._figures import MIB, report, skip, time_rounds
from benchmarks._processes import LINK, mesh_of_hosts

QUICK = {"readers": (1,), "mib": 1, "rounds": 1, "peers": False}


class Host:
    def __init__(self, mib):
        self.random = np.random.default_rng()
        self.value = np.ones(mib * MIB // 4, np.float32)

    def change(self, share):
        words = self.value.view(np.uint32)
        if share == 1:
            words[:] = self.random.integers(2**32, size=len(words), dtype=np.uint32)
        else:
            places = self.random.choice(len(words), int(share * len(words)), replace=False)
            words[places] += self.random.integers(1, 2**32, len(places), np.uint32)

    def checksum(self):
        return zlib.crc32(self.value)

    def publish(self, key):
        return raymesh.context().publish(key, self.value)

    def fetch(self, key, version):
        raymesh.context().fetch(key, into=self.value, min_version=version).result()

    def broadcast(self):
        me = raymesh.context()
        self.value = me.broadcast(self.value if me.rank == 0 else None).result()

    def put(self):
        return [ray.put(self.value)]

    def get(self, refs):
        self.value[:] = ray.get(refs[0])

    def start_gloo(self, counts):
        import torch.distributed as dist

        raymesh.context().init_process_group()
        self.groups = {count: dist.new_group(range(count + 1)) for count in counts}

    def gloo_broadcast(self, readers):
        import torch

        torch.distributed.broadcast(torch.from_numpy(self.value), 0, self.groups[readers])


def call_all(members, method, *args):
    return [call.result() for call in [member.call(method, *args) for member in members]]


def with_fetch(members):
    key = f"to {len(members)}"
    call_all(members[1:], Host.fetch, key, members[0].call(Host.publish, key).result())


def with_ray(members):
    call_all(members[1:], Host.get, members[0].call(Host.put).result())


def with_gloo(members):
    call_all(members, Host.gloo_broadcast, len(members) - 1)


def behind_a_bad_relay(cluster, node, relay, members, fault):
    """The relay asks first, so that it heads the chain. A slow one has a tenth of the link."""
    members[0].call(Host.change, 1).result()
    version = members[0].call(Host.publish, fault).result()
    cluster.limit_bandwidth(node, LINK / 10)
    relaying = relay.call(Host.fetch, fault, version)
    time.sleep(0.3)
    if fault == "frozen":
        cluster.freeze_node(node)
    [seconds] = time_rounds(partial(call_all, members[1:], Host.fetch, fault, version), 1)
    cluster.thaw_node(node)
    cluster.limit_bandwidth(node, LINK)
    relaying.result()
    assert len(set(call_all([relay, *members], Host.checksum))) == 1
    return seconds


def run(*, readers=(4, 8), mib=48, rounds=5, peers=True):
    trip = 8 * mib * MIB / LINK

    def measure(name, way, members, *, rounds=rounds, changed=1):
        times = []
        for _ in range(rounds):
            members[0].call(Host.change, changed).result()
            times += time_rounds(partial(way, members), 1)
            assert len(set(call_all(members, Host.checksum))) == 1
        report(f"to {len(members) - 1} hosts: {name}", statistics.median(times) / trip, "trips")

    with mesh_of_hosts(1 + max(readers)) as (cluster, nodes, mesh):
        group = mesh.spawn(Host, scale=len(nodes), args=(mib,)).result()
        everyone = list(group)
        for node in nodes:
            cluster.limit_bandwidth(node, LINK)
        for members in (everyone[: 1 + count] for count in readers):
            measure("fetch of a key's first version", with_fetch, members, rounds=1)
            measure("fetch", with_fetch, members)
            measure("fetch with 1% changed", with_fetch, members, changed=0.01)
        for name, count in {"the first broadcast": 1, "broadcast": rounds}.items():
            measure(name, lambda _: group.call(Host.broadcast).result(), everyone, rounds=count)

        members = everyone[: 1 + min(readers)]
        spare = everyone[len(members) :]
        for fault in ("slow", "frozen"):
            name = f"to {min(readers)} hosts: fetch behind a {fault} relay"
            if not spare:
                skip(name, "no host is left to be the relay")
                continue
            relay = spare.pop(0)
            node = next(each for each in nodes if each.node_id == relay.node_id)
            report(name, behind_a_bad_relay(cluster, node, relay, members, fault) / trip, "trips")

        if peers:
            group.call(Host.start_gloo, readers).result()
            for members in (everyone[: 1 + count] for count in readers):
                measure("Gloo's broadcast", with_gloo, members)
                measure("Ray's store", with_ray, members)
