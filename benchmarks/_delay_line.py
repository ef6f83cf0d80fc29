"""A long cable for a test host: a process that passes frames between two TAP devices, late."""

import fcntl
import heapq
import itertools
import multiprocessing
import os
import select
import struct
import subprocess
import time
from contextlib import contextmanager, suppress

_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_TAP_WITH_OFFLOAD_HEADER, _CHECKSUMS_AND_SEGMENTS = 0x5002, 3
_LARGEST_FRAME = 70_000
_FLOW = slice(36, 48)
"""The addresses and ports, behind the offload header, Ethernet's, and the start of IPv4's."""
_QUEUE_SECONDS = 0.02


class DelayLine:
    """Its settings hold for each direction, and may change at any time."""

    def __init__(self, context):
        self._settings = context.RawArray("d", 2)

    def set(self, *, round_trip, flow_bits_per_second=0):
        self._settings[:] = round_trip / 2, flow_bits_per_second / 8

    def carry(self, near, far):
        due, numbers, busy_until = [], itertools.count(), {}
        while True:
            wait = max(due[0][0] - time.monotonic(), 0) if due else None
            for source in select.select([near, far], [], [], wait)[0]:
                for frame in _waiting_frames(source):
                    if leaves := self._leaves_at(frame, busy_until):
                        sink = far if source == near else near
                        heapq.heappush(due, (leaves, next(numbers), sink, frame))
            now = time.monotonic()
            while due and due[0][0] <= now:
                os.write(*heapq.heappop(due)[2:])

    def _leaves_at(self, frame, busy_until):
        """`None` if the frame finds its flow's queue full."""
        delay, cap = self._settings
        now = time.monotonic()
        if not cap:
            return now + delay
        begins = max(now, busy_until.get(frame[_FLOW], 0))
        if begins - now > _QUEUE_SECONDS:
            return None
        busy_until[frame[_FLOW]] = ends = begins + len(frame) / cap
        return ends + delay


@contextmanager
def delay_line(cluster, node):
    """Puts a `DelayLine` between a host and the rest of its cluster."""
    bridge, port = cluster._network.bridge, cluster._network.port(cluster._host(node))
    near, far, far_bridge = (f"{bridge}-{name}" for name in "nfb")
    context = multiprocessing.get_context("fork")
    line, devices = DelayLine(context), [_tap(near), _tap(far)]
    process = context.Process(target=line.carry, args=devices, daemon=True)
    process.start()
    try:
        _link(f"add {far_bridge} up arp off type bridge")
        _link(f"set {near} master {bridge} txqueuelen 10000 up")
        _link(f"set {far} master {far_bridge} txqueuelen 10000 up")
        _link(f"set {port} master {far_bridge}")
        yield line
    finally:
        _link(f"set {port} master {bridge}")
        _link(f"delete {far_bridge}")
        process.kill()
        process.join()
        for device in devices:
            os.close(device)


def _tap(name):
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", name.encode(), _TAP_WITH_OFFLOAD_HEADER))
    fcntl.ioctl(device, _TUNSETOFFLOAD, _CHECKSUMS_AND_SEGMENTS)
    return device


def _waiting_frames(device):
    with suppress(BlockingIOError):
        for _ in range(64):
            yield os.read(device, _LARGEST_FRAME)


def _link(words):
    subprocess.run(["ip", "link", *words.split()], check=True)
