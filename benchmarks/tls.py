"""A `send` over `tcp` under Ray's TLS, against a plain TLS socket. It needs no Ray cluster.

Two processes on loopback. The plain socket is a blocking `ssl.SSLSocket` with the same files,
which does `sendall` at one end and `recv_into` at the other. A round ends with a reply.
"""

import os
import socket
import ssl
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks._figures import MIB, report
from raymesh.transport._harness import Remote

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from certificates import tls_environment

QUICK = {"mibs": (1,), "rounds": 1}
PLAIN = "a plain TLS socket"
own = {}


def secured(connection, protocol):
    context = ssl.SSLContext(protocol)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.load_cert_chain(os.environ["RAY_TLS_SERVER_CERT"], os.environ["RAY_TLS_SERVER_KEY"])
    context.load_verify_locations(os.environ["RAY_TLS_CA_CERT"])
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    own["socket"] = context.wrap_socket(connection, server_side=protocol == ssl.PROTOCOL_TLS_SERVER)


def listen(_endpoint):
    own["listener"] = socket.create_server(("127.0.0.1", 0))
    return own["listener"].getsockname()


def accept(_endpoint):
    secured(own["listener"].accept()[0], ssl.PROTOCOL_TLS_SERVER)


def connect(_endpoint, address):
    secured(socket.create_connection(address), ssl.PROTOCOL_TLS_CLIENT)


def allocate(_endpoint, mib, fill):
    own["value"] = np.full(mib * MIB, fill, np.uint8)


def give(endpoint, way, to):
    began = time.perf_counter()
    if way == PLAIN:
        own["socket"].sendall(own["value"])
        own["socket"].recv(1)
    else:
        endpoint.send(own["value"], to, transport="tcp").result()
    return time.perf_counter() - began


def get(endpoint, way, source):
    if way == PLAIN:
        rest = memoryview(own["value"])
        while rest:
            rest = rest[own["socket"].recv_into(rest) :]
        own["socket"].send(b".")
    else:
        endpoint.recv(source, into=own["value"]).result()


def check(_endpoint):
    assert own["value"].all()
    own["value"][:] = 0


def run(*, mibs=(1, 16, 256), rounds=9):
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, tls_environment(Path(folder))),
    ):
        sender, receiver = Remote(), Remote()
        address = receiver.call(listen)
        receiver.start(accept)
        sender.call(connect, address)
        receiver.result()
        for mib in mibs:
            sender.call(allocate, mib, 1)
            receiver.call(allocate, mib, 0)
            times = {PLAIN: [], "send": []}
            for way in [*times] * (1 + rounds):
                receiver.start(get, way, sender.address)
                time.sleep(0.005)
                times[way].append(sender.call(give, way, receiver.address))
                receiver.result()
                receiver.call(check)
            plain, ours = (statistics.median(each[1:]) for each in times.values())
            report(f"{mib} MiB: {PLAIN}", 1e-9 * mib * MIB / plain, "GB/s")
            report(f"{mib} MiB: the speed of send against it", plain / ours, "x")
        sender.kill()
        receiver.kill()
