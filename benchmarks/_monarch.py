"""Monarch's actors, which the benchmark of calls drives from a process of their own."""

import time
from functools import partial

from monarch.actor import Actor, endpoint, this_host

from raymesh._bench.timing import time_rounds

_meshes = {}


class MonarchEcho(Actor):
    @endpoint
    async def echo(self, value):
        return value


def start(size):
    """The seconds until that many new workers have answered."""
    began = time.perf_counter()
    processes = this_host().spawn_procs({"workers": size})
    _meshes[size] = processes, processes.spawn("echo", MonarchEcho)
    assert list(_call(size).get().values()) == [1] * size
    return time.perf_counter() - began


def stop(size):
    _meshes.pop(size)[0].stop().get()


def rounds(size, pending, count):
    return time_rounds(partial(_round, size, pending), count)


def _call(size):
    return _meshes[size][1].echo.call(1)


def _round(size, pending):
    for future in [_call(size) for _ in range(pending)]:
        future.get()
