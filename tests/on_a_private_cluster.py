"""Run by `test_privacy.py`, since Ray reads its TLS settings only once in a process.

It listens on the cable of a test host, and prints for each way of moving bytes whether they showed.
"""

import json
import os
import socket
import sys
import threading
from pathlib import Path

import numpy
import psutil
from certificates import tls_environment
from waiting import WAIT, until

MARKER = b"these bytes are the weights "


class Listener:
    def __init__(self, interface):
        self.socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
        self.socket.bind((interface, 0))
        self.seen = self.bytes = 0
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        while True:
            packet = self.socket.recv(1 << 17)
            self.seen += MARKER in packet
            self.bytes += len(packet)

    def shows(self, move):
        seen, before = self.seen, self.bytes
        move()
        until(lambda: self.bytes > before + 20_000)
        return self.seen > seen


def marked(size):
    return numpy.frombuffer(MARKER * (size // len(MARKER)), numpy.uint8)


def is_hung_up_on(address, pid):
    """A stranger sends without end. It is cut off, and its listener doesn't grow."""
    before, sent = psutil.Process(pid).memory_info().rss, 0
    with socket.create_connection(address, WAIT) as stranger:
        try:
            while sent < 1 << 30:
                sent += stranger.send(b"\xff" * (1 << 20))
        except ConnectionError:
            return psutil.Process(pid).memory_info().rss - before < 32 << 20
    return False


def main(folder):
    hosts = [f"198.18.0.{host}" for host in range(1, 4)]
    os.environ.update(tls_environment(Path(folder), hosts))
    import raymesh
    from raymesh.testing import Cluster, _network

    # The certificate names the hosts, and this process has a network namespace to itself.
    _network._RESERVED_FOR_BENCHMARKS = _network.ipaddress.IPv4Network("198.18.0.0/24")
    me = raymesh.context
    with Cluster(hosts=True, num_cpus=0) as cluster:
        node, _ = cluster.add_node(), cluster.add_node()
        listener = Listener(cluster._network.port(2))
        with raymesh.start(cluster.address) as mesh, raymesh.join(mesh.invite("guest")) as guest:
            group = mesh.spawn(object, scale=2).result(WAIT)
            member = next(each for each in group if each.node_id == node.node_id)

            def send(size, transport=None):
                def pass_on(_):
                    if me().rank:
                        return len(me().recv(0).result())
                    return me().send(marked(size), 1, transport=transport).result()

                group.call(pass_on).result(WAIT)

            def call(function, *args):
                return member.call(lambda _, *args: function(*args), *args).result(WAIT)

            def fetch():
                call(lambda: me().publish("key", marked(1 << 20)).result())
                assert guest.fetch("key").result(WAIT).value.tobytes().startswith(MARKER)

            def take():
                guest.put("queue", marked(1 << 20))
                call(lambda: len(me().take("queue").result()))

            ways = {
                "a call": lambda: call(lambda value: value, marked(50_000)),
                "a fetch": fetch,
                "a take": take,
                "a small send": lambda: send(50_000),
                "a large send": lambda: send(8 << 20),
                "a send that names gloo": lambda: send(1 << 20, "gloo"),
            }
            found = {name: listener.shows(move) for name, move in ways.items()}
            status = mesh.status().result(WAIT)
            address = call(lambda: me()._client.address)
            listeners = [
                (address, member.pid),
                (guest._client.link.address, status.coordinator_pid),
            ]
            found["strangers are cut off"] = all(is_hung_up_on(a[1:3], pid) for a, pid in listeners)
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
