"""CUDA tensors between two plain processes, without Ray: each back end, and a device copy.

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

PAYLOADS = {"4 KiB": (1, 2**12), "1 MiB": (1, 2**20), "1,000 x 4 KiB": (1000, 2**12)}
PAYLOADS |= {"64 MiB": (1, 2**26), "512 MiB": (8, 2**26)}
ROUNDS = 15


def tensors(endpoint, payload, fill):
    count, size = PAYLOADS[payload]
    device = endpoint.local.host.device_type
    return [torch.full((size,), fill, dtype=torch.uint8, device=device) for _ in range(count)]


def probe(endpoint, peer, transport):
    value = torch.ones(1, device=endpoint.local.host.device_type)
    return endpoint.send(value, peer, tag="probe", transport=transport)


def route(endpoint, peer):
    return endpoint.route(peer, endpoint.local.host.device_type)


def receive(endpoint, peer, payload):
    into = tensors(endpoint, payload, 0)

    async def rounds():
        for _ in range(ROUNDS):
            await endpoint.recv(peer, into=into)
            await endpoint.send(None, peer)
        return all(tensor.eq(7).all() for tensor in into)

    return endpoint.tasks.launch(rounds())


def send(endpoint, peer, payload, transport):
    value = tensors(endpoint, payload, 7)

    async def rounds():
        times = []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            await endpoint.send(value, peer, transport=transport)
            await endpoint.recv(peer)
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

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
    usable = [None]
    for transport in available():
        try:
            sender.call(probe, receiver.address, transport)
            usable.append(transport)
        except (ConfigError, TransportError) as error:
            print(f"{transport} skipped: {error}")
    for payload in PAYLOADS:
        print(f"{payload}: copy on the device {1e3 * sender.call(copy, payload):.3f} ms")
        for transport in usable:
            receiver.start(receive, sender.address, payload)
            seconds = sender.call(send, receiver.address, payload, transport)
            if not receiver.result():
                sys.exit(f"{transport} delivered wrong bytes")
            print(f"  {transport or 'negotiated':<12}{1e3 * seconds:10.3f} ms")
    for remote in (sender, receiver):
        remote.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
