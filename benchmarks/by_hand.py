"""Our `gloo` and `nixl` at 64 MiB, against each library driven by hand in bare actors.

Usage: python benchmarks/by_hand.py [--hosts]
"""

import os
import sys
from tempfile import TemporaryDirectory

import ray
import torch
from _harness import against, local_ray, medians, report

import raymesh
from raymesh._bench.members import BenchMember, MemberPair
from raymesh._bench.payloads import TensorHolder, parse_payload
from raymesh._bench.peers import interface_of
from raymesh._bench.timing import time_rounds

PAYLOAD = parse_payload("64MiB")


class ByHand(TensorHolder):
    def __init__(self, rank):
        self.rank = rank
        self.load(PAYLOAD, sender=rank == 0)

    def run(self, rounds):
        self.meet()
        return time_rounds(self.receive if self.rank else self.send, rounds)


class Gloo(ByHand):
    """One `send` into the receiver's tensor, and a one-element reply."""

    def introduce(self):
        return None

    def connect(self, _other, store):
        os.environ["GLOO_SOCKET_IFNAME"] = interface_of(ray.util.get_node_ip_address())
        torch.distributed.init_process_group("gloo", store, rank=self.rank, world_size=2)
        self.reply = torch.zeros(1)

    def meet(self):
        torch.distributed.barrier()

    def send(self):
        torch.distributed.send(self.tensors[0], 1)
        torch.distributed.recv(self.reply, 1)

    def receive(self):
        torch.distributed.recv(self.tensors[0], 0)
        torch.distributed.send(self.reply, 0)


class Nixl(ByHand):
    """One prepared read between registered tensors. Both ends poll, with no progress thread."""

    def introduce(self):
        os.environ.update(UCX_TCP_TX_SEG_SIZE="256K", UCX_TCP_RX_SEG_SIZE="256K")
        from nixl import nixl_agent, nixl_agent_config

        self.agent = nixl_agent(f"rank{self.rank}", nixl_agent_config(enable_prog_thread=False))
        self.agent.register_memory(self.tensors)
        self.own = self.agent.get_xfer_descs(self.tensors)
        return self.agent.get_agent_metadata(), self.agent.get_serialized_descs(self.own)

    def connect(self, other, _store):
        metadata, descriptors = other
        self.peer = self.agent.add_remote_agent(metadata)
        theirs = self.agent.deserialize_descs(descriptors)
        self.read = self.agent.initialize_xfer("READ", self.own, theirs, self.peer, b"done")

    def meet(self):
        if self.rank:
            self.agent.send_notif(self.peer, b"here")
        else:
            self.wait_for(b"here")

    def send(self):
        self.agent.send_notif(self.peer, b"ready")
        self.wait_for(b"done")

    def receive(self):
        self.wait_for(b"ready")
        state = self.agent.transfer(self.read)
        while state == "PROC":
            state = self.agent.check_xfer_state(self.read)
        assert state == "DONE"

    def wait_for(self, notice):
        while not self.agent.check_remote_xfer_done(f"rank{1 - self.rank}", notice):
            pass


def compare(cls, ours, nodes, directory):
    actors = [
        ray.remote(num_cpus=0, label_selector={"ray.io/node-id": node})(cls).remote(rank)
        for rank, node in enumerate(nodes)
    ]
    cards = ray.get([actor.introduce.remote() for actor in actors])
    store = f"file://{directory}/store"
    ray.get([actor.connect.remote(cards[1 - rank], store) for rank, actor in enumerate(actors)])

    def by_hand(rounds):
        return ray.get([actor.run.remote(rounds) for actor in actors], timeout=120)[0]

    through_us, bare = medians([ours.run, by_hand], seconds=2)
    assert len(set(ray.get([actor.checksum.remote() for actor in actors]))) == 1
    assert ours.arrives_intact()
    what = f"64MiB: speed of {ours.name}, against by hand"
    report(what, 100 * bare / through_us, "%", detail=against(through_us, bare))


def main(hosts):
    scale = raymesh.Scale(2, placement="strict_spread" if hosts else "pack")
    with (
        local_ray(hosts=hosts),
        raymesh.start() as mesh,
        TemporaryDirectory() as directory,
    ):
        pair = MemberPair(mesh.spawn(BenchMember, scale=scale).result(), ["gloo", "nixl"])
        for name, problem in pair.unusable.items():
            print(f"No {name}: {problem}")
        for path in pair.load(PAYLOAD):
            if path.kind == "raymesh":
                compare({"gloo": Gloo, "nixl": Nixl}[path.name], path, pair.nodes, directory)


if __name__ == "__main__":
    main(hosts="--hosts" in sys.argv)
