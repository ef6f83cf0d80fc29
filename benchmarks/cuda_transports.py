"""CUDA tensors between two plain processes, without Ray: each back end, and a device copy.

A time runs from `send` until the answer that the value is in the `into` of a waiting `recv`.

Usage: python benchmarks/cuda_transports.py [DEVICE]

DEVICE is cuda by default; cpu runs the same code on host tensors.
"""

import statistics
import sys
import time

import torch

from raymesh import ConfigError, TransportError
from raymesh.transport import available
from raymesh.transport._harness import Remote

LAYER = [2**25] * 4 + [2 * 4096 * 11008] * 3 + [8192] * 2
PAYLOADS = {"4 KiB": [2**12], "1 MiB": [2**20], "1,000 x 4 KiB": [2**12] * 1000}
PAYLOADS |= {"64 MiB": [2**26], "512 MiB": [2**26] * 8, "4 GiB": [2**29] * 8}
PAYLOADS |= {"7B model in bf16": [2 * 4096 * 32000] * 2 + LAYER * 32 + [8192]}
ROUNDS = 15
SECONDS = 2
"""After this long, three rounds are enough."""


def tensors(endpoint, payload, fill):
    device = endpoint.local.host.device_type
    if device == "cuda":
        torch.cuda.empty_cache()
    return [torch.full([n], fill, dtype=torch.uint8, device=device) for n in PAYLOADS[payload]]


def probe(endpoint, peer, transport):
    value = torch.ones(1, device=endpoint.local.host.device_type)
    return endpoint.send(value, peer, tag="probe", transport=transport)


def route(endpoint, peer):
    return endpoint.route(peer, endpoint.local.host.device_type)


def stage(endpoint, peer, is_staged):
    """Takes the device's own transports away from the pair, or gives them back."""
    puller = endpoint._puller(endpoint.peer(peer))
    puller.routes.clear()
    puller.dropped.clear()
    if is_staged:
        puller.dropped.update(dict.fromkeys(["cuda_ipc", "nixl", "nccl"], "for the benchmark"))


def receive(endpoint, peer, payload):
    into = tensors(endpoint, payload, 0)

    async def rounds():
        while await endpoint.recv(peer, tag="more"):
            arriving = endpoint.recv(peer, into=into)
            await endpoint.send(None, peer)
            await arriving
            await endpoint.send(None, peer)
        return all(tensor.eq(7).all() for tensor in into)

    return endpoint.tasks.launch(rounds())


def send(endpoint, peer, payload, transport):
    value = tensors(endpoint, payload, 7)

    async def rounds():
        times = []
        while len(times) < (3 if sum(times) > SECONDS else ROUNDS):
            await endpoint.send(True, peer, tag="more")
            await endpoint.recv(peer)
            start = time.perf_counter()
            await endpoint.send(value, peer, transport=transport)
            await endpoint.recv(peer)
            times.append(time.perf_counter() - start)
        await endpoint.send(False, peer, tag="more")
        return statistics.median(times[1:]), times[0]

    return endpoint.tasks.launch(rounds())


def copy(endpoint, payload):
    sources, targets = tensors(endpoint, payload, 7), tensors(endpoint, payload, 0)
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for source, target in zip(sources, targets, strict=True):
            target.copy_(source)
        if sources[0].is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main(device="cuda"):
    if device == "cuda" and not torch.cuda.is_available():
        return print("skipped: needs a CUDA device, found 0")
    sender = Remote(device=device)
    receiver = Remote(device=device, gpu=int(torch.cuda.device_count() > 1))
    print(sender.call(route, receiver.address))
    usable = []
    for transport in available():
        try:
            sender.call(probe, receiver.address, transport)
            usable.append(transport)
        except (ConfigError, TransportError) as error:
            print(f"{transport} skipped: {error}")
    room = torch.cuda.mem_get_info()[0] // 5 if device == "cuda" else 2**29
    for payload in [name for name, sizes in PAYLOADS.items() if sum(sizes) <= room]:
        limit = sender.call(copy, payload)
        print(f"{payload}: copy on the device {1e3 * limit:.3f} ms")
        for transport in [*usable, "staged"]:
            receiver.call(stage, sender.address, transport == "staged")
            receiver.start(receive, sender.address, payload)
            forced = None if transport == "staged" else transport
            seconds, first = sender.call(send, receiver.address, payload, forced)
            if not receiver.result():
                sys.exit(f"{transport} delivered wrong bytes")
            share = f"{limit / seconds:.1%} of the copy's speed"
            print(f"  {transport:<10}{1e3 * seconds:10.3f} ms, {share}; first {1e3 * first:.1f} ms")
    for remote in (sender, receiver):
        remote.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
