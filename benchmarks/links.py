"""One pair of hosts over a long link, a link that caps each flow, and a slow one.

It needs root. A process delays the frames between the two hosts, and the coordinator is on the
sender's side. The kernel's buffers are as they are set on this machine.

- `long`: a round trip of --milliseconds. The bytes go in one `send`, in one `fetch`, as 48 pending
  sends and as 48 pending puts, against four plain sockets and Mooncake's transfer engine.
- `capped`: a link of 800 Mbit/s, of which each flow gets a quarter.
- `slow`: 100 KB on a link of 20 Mbit/s, alone and behind a large message with another tag.

A round lasts until the sender knows that the bytes are in the receiver's own array. That of a
`fetch` is timed in the reader. The bytes are random, and are checked after each round.
"""

import asyncio
import socket
import statistics
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import raymesh
from benchmarks._delay_line import delay_line
from benchmarks._figures import MIB, report
from benchmarks._mooncake import Mooncake, has_mooncake
from benchmarks._processes import mesh_of_hosts

QUICK = {"mib": 3, "rounds": 1, "milliseconds": 2.0, "peers": False}
CHOICES = {"links": ("long", "capped", "slow")}
PARTS, SOCKETS = 48, 4
CAPPED, SLOW = 800e6, 20e6
PLAIN = "four plain sockets"


class End:
    """Rank 0 sends. Each way of moving the value gives its seconds, on the rank that times it."""

    def __init__(self, mib):
        self.me = raymesh.context()
        self.value = np.zeros(mib * MIB, np.uint8)
        self.random = np.random.default_rng()

    def change(self):
        if self.me.rank == 0:
            self.value.view(np.uint64)[:] = self.random.bit_generator.random_raw(
                len(self.value) // 8
            )

    def checksum(self):
        return zlib.crc32(self.value)

    def connect(self):
        with socket.create_server((self.me.address, 0)) as server:
            address = self.me.all_gather(server.getsockname()).result()[1]
            self.sockets = [
                server.accept()[0] if self.me.rank else socket.create_connection(address)
                for _ in range(SOCKETS)
            ]

    def with_sockets(self):
        def move(connection, part):
            if self.me.rank == 0:
                connection.sendall(part)
                connection.recv(1)
            else:
                connection.recv_into(part, len(part), socket.MSG_WAITALL)
                connection.send(b".")

        self.me.barrier().result()
        began = time.perf_counter()
        with ThreadPoolExecutor(SOCKETS) as pool:
            list(pool.map(move, self.sockets, np.split(self.value, SOCKETS)))
        return time.perf_counter() - began

    def start_mooncake(self):
        self.mooncake = Mooncake(self.value)

    def with_mooncake(self):
        return self.mooncake.rounds(1)[0] if self.me.rank == 0 else None

    async def with_sends(self, count):
        return await self._move(count, lambda part: self.me.send(part, 1), self._recv)

    async def with_puts(self, count):
        return await self._move(count, lambda part: self.me.put("parts", part), self._take)

    async def with_fetch(self):
        if self.me.rank == 0:
            await self.me.publish("value", self.value)
        await self.me.barrier()
        began = time.perf_counter()
        if self.me.rank == 1:
            await self.me.fetch("value", into=self.value)
            return time.perf_counter() - began
        return None

    async def send_urgent(self, behind):
        """The seconds from the `send` until the receiver's answer is back."""
        if self.me.rank == 1:
            await self.me.recv(0, tag="urgent")
            return await self.me.send(None, 0, tag="urgent")
        large = self.me.send(np.ones(behind, np.uint8), 1, tag="large")
        await asyncio.sleep(behind * 8 / SLOW / 10)
        began = time.perf_counter()
        await self.me.send(np.ones(100_000, np.uint8), 1, tag="urgent")
        await self.me.recv(1, tag="urgent")
        seconds = time.perf_counter() - began
        large.cancel()
        return seconds

    def _recv(self, part):
        return self.me.recv(0, into=part)

    def _take(self, part):
        return self.me.take("parts", into=part)

    async def _move(self, count, give, get):
        parts = np.split(self.value, count)
        pending = list(map(get, parts)) if self.me.rank else []
        await self.me.barrier()
        began = time.perf_counter()
        for operation in pending or list(map(give, parts)):
            await operation
        if self.me.rank == 1:
            return await self.me.send(None, 0)
        await self.me.recv(1)
        return time.perf_counter() - began


def seconds_of(group, method, *args):
    return next(each for each in group.call(method, *args).result() if each is not None)


def take_turns(group, ways, rounds):
    """Each way's first round, and the median of its later ones."""
    times = {name: [] for name in ways}
    for _ in range(1 + rounds):
        for name, way in ways.items():
            group.call(End.change).result()
            times[name].append(seconds_of(group, *way))
            assert len(set(group.call(End.checksum).result())) == 1, name
    return {name: (first, statistics.median(rest)) for name, (first, *rest) in times.items()}


def ways_of(group, peers):
    group.call(End.connect).result()
    ways = {
        PLAIN: [End.with_sockets],
        "send": [End.with_sends, 1],
        "fetch": [End.with_fetch],
        f"{PARTS} sends": [End.with_sends, PARTS],
        f"{PARTS} puts": [End.with_puts, PARTS],
    }
    if peers and has_mooncake():
        group.call(End.start_mooncake).result()
        ways["Mooncake"] = [End.with_mooncake]
    return ways


def on_a_long_link(group, mib, rounds, peers):
    times = take_turns(group, ways_of(group, peers), rounds)
    report(f"long: {PLAIN}", 8e-9 * mib * MIB / times[PLAIN][1], "Gbit/s")
    for name, (first, later) in times.items():
        if name != PLAIN:
            report(f"long: the speed of {name} against {PLAIN}", times[PLAIN][1] / later, "x")
        if name == "send":
            report("long: the same for the first round of each", times[PLAIN][0] / first, "x")


def on_a_capped_link(group, mib, rounds, peers):
    trip = 8 * mib * MIB / CAPPED
    for name, (first, later) in take_turns(group, ways_of(group, peers), rounds).items():
        report(f"capped: {name}", 100 * trip / later, "% of the link")
        if name == "send":
            report("capped: the first send", 100 * trip / first, "% of the link")


def on_a_slow_link(group, mib, rounds):
    for name, behind in {"alone": 0, "behind a large message": mib * MIB // 4}.items():
        times = [seconds_of(group, End.send_urgent, behind) for _ in range(rounds)]
        report(f"slow: 100 KB {name}", 1e3 * statistics.median(times), "ms")


def run(*, links=CHOICES["links"], mib=96, milliseconds=20.0, rounds=5, peers=True):
    with mesh_of_hosts(2) as (cluster, nodes, mesh):
        for link in links:
            with mesh.spawn(End, scale=2, args=(mib,)).result() as group:
                far = next(node for node in nodes if node.node_id == group[1].node_id)
                cluster.limit_bandwidth(far, {"capped": CAPPED, "slow": SLOW}.get(link))
                if link == "slow":
                    on_a_slow_link(group, mib, rounds)
                else:
                    with delay_line(cluster, far) as line:
                        if link == "long":
                            line.set(round_trip=milliseconds / 1e3)
                            on_a_long_link(group, mib, rounds, peers)
                        else:
                            line.set(round_trip=0, flow_bits_per_second=CAPPED / SOCKETS)
                            on_a_capped_link(group, mib, rounds, peers)
                cluster.limit_bandwidth(far, None)
