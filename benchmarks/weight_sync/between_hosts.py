"""The rows that need hosts, whose links carry 200 Mbit/s. A trip is the bytes' time on one."""

import statistics
import time
from contextlib import contextmanager
from functools import partial

import numpy as np
import ray
from _harness import MIB, against, medians, report

import raymesh
from raymesh._bench.timing import time_rounds
from raymesh.testing import Cluster

LINK = 200e6
SIZE = 48 * MIB
TRIP = 8 * SIZE / LINK


@contextmanager
def hosts(count):
    with Cluster(hosts=True, num_cpus=0) as cluster:
        nodes = [cluster.add_node() for _ in range(count)]
        with raymesh.start(cluster.address, log_to_driver=False, node_timeout=30) as mesh:
            yield cluster, nodes, mesh


def limit(cluster, nodes, rate):
    for node in nodes:
        cluster.limit_bandwidth(node, rate)


class Host:
    def __init__(self):
        self.random = np.random.default_rng()
        self.value = np.ones(SIZE, np.uint8)

    def change(self, share):
        words = self.value.view(np.uint32)
        if share == 1:
            words[:] = self.random.integers(2**32, size=len(words), dtype=np.uint32)
        else:
            places = self.random.choice(len(words), int(share * len(words)), replace=False)
            words[places] += self.random.integers(1, 2**32, len(places), np.uint32)

    def publish(self, key):
        return raymesh.context().publish(key, self.value.view(np.float32))

    def fetch(self, key, version):
        into = self.value.view(np.float32)
        raymesh.context().fetch(key, into=into, min_version=version).result()

    def checksum(self):
        return hash(self.value.view(np.uint64).cumsum()[::1000].sum())

    def put(self):
        return [ray.put(self.value)]

    def get(self, refs):
        self.value[:] = ray.get(refs[0])

    def broadcast(self, count):
        import torch
        import torch.distributed as dist

        if not dist.is_initialized():
            raymesh.context().init_process_group()
            self.groups = {each: dist.new_group(range(each + 1)) for each in (4, 8)}
        if count and raymesh.context().rank <= count:
            dist.broadcast(torch.from_numpy(self.value), 0, self.groups[count])


def publish_to(publisher, readers, key, kind=Host):
    version = publisher.call(kind.publish, key).result()
    for call in [each.call(kind.fetch, key, version) for each in readers]:
        call.result()


def changed_rounds(members, share, way, count):
    """Each after a change, and checked."""
    times = []
    for _ in range(count):
        members[0].call(Host.change, share).result()
        times += time_rounds(way, 1)
        assert len({each.call(Host.checksum).result() for each in members}) == 1
    return times


def behind_a_bad_relay(cluster, node, relay, members, fault):
    """The relay asks first, so that it heads the chain. A slow one has a tenth of the link."""
    version = members[0].call(Host.publish, fault).result()
    cluster.limit_bandwidth(node, LINK / 10)
    relaying = relay.call(Host.fetch, fault, version)
    time.sleep(0.3)
    if fault == "frozen":
        cluster.freeze_node(node)
    began = time.perf_counter()
    for call in [each.call(Host.fetch, fault, version) for each in members[1:]]:
        call.result()
    seconds = time.perf_counter() - began
    cluster.thaw_node(node)
    cluster.limit_bandwidth(node, LINK)
    relaying.result()
    return seconds


def relays(*, peers=False):
    with hosts(9) as (cluster, nodes, mesh):
        group = mesh.spawn(Host, scale=9).result()
        limit(cluster, nodes, LINK)

        def with_ray(members):
            refs = members[0].call(Host.put).result()
            for call in [each.call(Host.get, refs) for each in members[1:]]:
                call.result()

        def with_gloo(members):
            group.call(Host.broadcast, len(members) - 1).result()

        def measure(what, members, share, way, rounds):
            trips = [each / TRIP for each in changed_rounds(members, share, way, rounds)]
            what = f"48 MiB to {len(members) - 1} hosts{what}"
            report(what, statistics.median(trips), " trips", detail=f"worst {max(trips):.2f}")

        for members in (list(group)[:5], list(group)):
            ours = partial(publish_to, members[0], members[1:], f"to {len(members)}")
            measure(", first version", members, 1, ours, 1)
            measure("", members, 1, ours, 5)
            measure(", 1% changed", members, 0.01, ours, 5)
        for rank, fault in ((5, "slow"), (6, "frozen")):
            node = next(each for each in nodes if each.node_id == group[rank].node_id)
            trips = behind_a_bad_relay(cluster, node, group[rank], list(group)[:5], fault) / TRIP
            report(f"48 MiB to 4 hosts behind a {fault} relay", trips, " trips")
        if peers:
            group.call(Host.broadcast, 0).result()
            for members in (list(group)[:5], list(group)):
                measure(", Gloo's broadcast", members, 1, partial(with_gloo, members), 3)
                measure(", Ray's store", members, 1, partial(with_ray, members), 3)


class Model:
    def __init__(self):
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.model = AutoModelForCausalLM.from_pretrained(self.folder)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6)
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder)
        self.steps = 0
        if raymesh.context().rank:
            self.model.to(torch.bfloat16)

    def step(self):
        import this

        text = "".join(this.d.get(each, each) for each in this.s)[40 * self.steps :]
        tokens = self.tokenizer(text, return_tensors="pt").input_ids[:, :64]
        self.model(tokens, labels=tokens).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1

    def publish(self, key):
        import torch

        return raymesh.context().publish(key, self.model.state_dict(), dtype=torch.bfloat16)

    def fetch(self, key, version):
        raymesh.context().fetch(key, into=self.model.state_dict(), min_version=version).result()

    def checksum(self):
        return [each.bfloat16().double().sum().item() for each in self.model.state_dict().values()]


def without_deltas(_instance, off):
    """What a reader asks for where it has no earlier version."""
    from raymesh.transport._publishing import deltas, keeper

    keeper.FAST_LINK = 0.0 if off else deltas.FAST_LINK


def deltas():
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.txt", "model.safetensors"]
    Model.folder = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    with hosts(2) as (cluster, nodes, mesh):
        with mesh.spawn(Host, scale=2).result() as pair:

            def rounds(share, off, count):
                pair.call(without_deltas, off).result()
                way = partial(publish_to, pair[0], [pair[1]], f"{rate} {share} {off}")
                return changed_rounds(list(pair), share, way, count)

            for rate, share in ((None, 0.01), (None, 1), (5e9, 0.01), (5e9, 1), (LINK, 1)):
                limit(cluster, nodes, rate)
                runs = [partial(rounds, share, off) for off in (False, True)]
                ours, plain = medians(runs, seconds=1.5)
                link = f"{rate / 1e6:.0f} Mbit/s" if rate else "no limit"
                what = f"time against no deltas: {link}, {share:.0%} changed"
                report(what, ours / plain, "x", detail=against(ours, plain))

        def moved():
            time.sleep(1.5)  # Members report once a second.
            return sum(route.bytes_moved for route in mesh.status().result().routes)

        pair, costs = mesh.spawn(Model, scale=2).result(), []
        for _ in range(6):
            pair[0].call(Model.step).result()
            before = moved()
            (seconds,) = time_rounds(partial(publish_to, pair[0], [pair[1]], "model", Model), 1)
            costs.append((seconds, moved() - before))
            ours, theirs = pair.call(Model.checksum).result()
            assert ours == theirs
        (dense_seconds, dense_bytes), *later = costs
        seconds, nbytes = map(statistics.median, zip(*later, strict=True))
        detail = f"{nbytes / MIB:.2f} MiB against {dense_bytes / MIB:.0f} MiB"
        report("distilgpt2 after a step: fewer bytes", dense_bytes / nbytes, "x", detail=detail)
        trip = 8 * dense_bytes / LINK
        detail = f"{against(seconds, trip)}; the first version took {dense_seconds:.2f} s"
        report("distilgpt2 after a step: sooner than a trip", trip / seconds, "x", detail=detail)
