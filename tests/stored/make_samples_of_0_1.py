"""Writes the samples that README.md lists for it into the current directory. Needs raymesh 0.1."""

import pickle
import subprocess
import sys
import time
from pathlib import Path

import numpy

import raymesh
from raymesh import Scale, TpuSlice
from raymesh.transport import Ability, Host


def store(name, value):
    Path("pickles-0.1", f"{name}.pickle").write_bytes(pickle.dumps(value, protocol=4))


def store_json(command, address):
    program = [sys.executable, "-c", "from raymesh._cli import main; main()"]
    output = subprocess.check_output([*program, command, "--address", address, "--json"])
    Path(f"{command}-v1.json").write_bytes(output)


def fail(_, error):
    raise error


def raised_in(member, error):
    try:
        member.call(fail, error).result()
    except raymesh.MemberError as raised:
        # Without the frames, which name this machine's directories.
        first, *_, last = raised.remote_traceback.splitlines(keepends=True)
        raised.remote_traceback = first + last
        return raised


async def exchange(_):
    me = raymesh.context()
    await me.send(numpy.zeros(1 << 20, numpy.uint8), to=1 - me.rank)
    await me.recv(1 - me.rank)
    if me.rank == 0:
        await me.publish("policy", {"weights": numpy.arange(4.0), "step": 7})
    return await me.fetch("policy"), await me.route(1 - me.rank)


store("scale", Scale(1, 2, cpus=0.5, labels={"zone": "!a"}, priority=3, grace=7.0))
store("scale-resources", Scale(2, gpus=1, resources={"disk": 2}, stuck_timeout=5.0))
store("scale-tpu", Scale(4, 12, cpus=0, tpu=TpuSlice("v6e", "4x4")))
store("tpu-slice", TpuSlice("v6e", "4x4"))
store("ability", Ability(problem="no port", speed=10, domain="a", distinct_gpus=True, note="slow"))
store("host", Host("127.0.0.1", "cuda", "GPU-8f2a"))
store("bench-result", raymesh.BenchResult.from_json(Path("bench-v1.json").read_text()))
store("raymesh-error", raymesh.RaymeshError("closed"))
store("config-error", raymesh.ConfigError("a bad argument"))
store("capacity-error", raymesh.CapacityError("no room"))
store("transport-error", raymesh.TransportError("it broke"))
store("member-lost-error", raymesh.MemberLostError("it is gone", "pair", 1))

with (
    raymesh.testing.Cluster(num_cpus=2, num_gpus=1) as cluster,
    raymesh.start(cluster.address, name="lab") as mesh,
):
    store("node", cluster.head)
    group = mesh.spawn(object, scale=2, name="pair").result()
    store("member-error", raised_in(group[1], KeyError("boom")))
    store("member-config-error", raised_in(group[1], raymesh.ConfigError("a bad argument")))
    store("member-transport-error", raised_in(group[1], raymesh.TransportError("it broke")))
    published, route = group.call(exchange).result()[1]
    store("published", published)
    store("route", route)
    while sum(bool(route.bytes_moved) for route in mesh.status().result().routes) < 2:
        time.sleep(0.1)
    store_json("status", cluster.address)
    store("status", mesh.status().result())
    store_json("doctor", cluster.address)
