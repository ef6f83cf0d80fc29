"""CUDA tensors between two plain processes, without Ray: each back end, and a device copy.

`--device cpu` runs the same code on host tensors.
"""

import statistics
import time
from contextlib import ExitStack

import torch

from benchmarks._figures import Skip, report, skip, time_rounds
from raymesh import ConfigError, TransportError
from raymesh._bench.payloads import parse_payload
from raymesh.transport import available
from raymesh.transport._harness import Remote

QUICK = {"device": "cpu", "sizes": ("4KiB", "1MiB")}
ROUNDS = 15


def tensors(endpoint, payload, fill):
    device = endpoint.local.host.device_type
    return [torch.full(shape, float(fill), device=device) for shape in payload.shapes]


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

    def one_round():
        for source, target in zip(sources, targets, strict=True):
            target.copy_(source)
        if sources[0].is_cuda:
            torch.cuda.synchronize()

    return statistics.median(time_rounds(one_round, ROUNDS))


def measure(sender, receiver, payloads):
    print(f"  {sender.call(route, receiver.address)}")
    usable = [None]
    for transport in available():
        try:
            sender.call(probe, receiver.address, transport)
            usable.append(transport)
        except (ConfigError, TransportError) as error:
            skip(transport, str(error))
    for payload in payloads:
        report(f"{payload.name}: a copy on the device", 1e3 * sender.call(copy, payload), "ms")
        for transport in usable:
            receiver.start(receive, sender.address, payload)
            seconds = sender.call(send, receiver.address, payload, transport)
            assert receiver.result(), f"{transport} delivered wrong bytes"
            report(f"{payload.name}: {transport or 'auto'}", 1e3 * seconds, "ms")


def run(*, device="cuda", sizes=("4KiB", "1MiB", "1000x4KiB", "64MiB", "8x64MiB")):
    if device == "cuda" and not torch.cuda.is_available():
        raise Skip("torch finds no CUDA device")
    payloads = [parse_payload(size) for size in sizes]
    with ExitStack() as stack:
        sender = Remote(device=device)
        stack.callback(sender.kill)
        receiver = Remote(device=device, gpu=int(torch.cuda.device_count() > 1))
        stack.callback(receiver.kill)
        measure(sender, receiver, payloads)
