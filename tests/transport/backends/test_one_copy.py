"""`shm` reads large buffers from the sender's memory, and takes the ring where that is refused."""

import contextlib
import ctypes
import errno
import math
import mmap
import os
import platform
import random
import re
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import resource_tracker

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from two_ends import MIB, block, on_its_loop, tick
from waiting import WAIT, until

from raymesh import ConfigError
from raymesh._libc import libc
from raymesh._memory import remote
from raymesh.transport._backends import shm
from raymesh.transport._harness import Remote, echo
from raymesh.transport._messaging import open_offers, push_ring, switchboard
from raymesh.transport._messaging.outbox import Outbox
from raymesh.transport._messaging.puller import STALL_TICKS, Puller

GET_DUMPABLE, SET_DUMPABLE, DROP_FROM_BOUNDING_SET, SET_NO_NEW_PRIVILEGES = 3, 4, 24, 38
CAP_SYS_PTRACE, CLONE_NEWPID = 19, 0x20000000
SECCOMP_AND_READV = {"x86_64": (317, 310), "aarch64": (277, 270)}


def noise(*sizes):
    return [numpy.random.default_rng(size).integers(256, size=size, dtype="u1") for size in sizes]


def are_equal(got, sent):
    return all(numpy.array_equal(*pair) for pair in zip(got, sent, strict=True))


def prctl(*arguments):
    return libc.prctl(*map(ctypes.c_ulong, (*arguments, 0, 0, 0)))


def forbid_reading(_endpoint):
    """A seccomp filter on all threads, such as container runtimes install."""
    seccomp, readv = SECCOMP_AND_READV[platform.machine()]
    rules = [(0x20, 0, 0, 0), (0x15, 0, 1, readv), (6, 0, 0, 0x50000 | errno.EPERM)]
    rules += [(6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    assert prctl(SET_NO_NEW_PRIVILEGES, 1) == 0
    assert libc.syscall(*map(ctypes.c_long, (seccomp, 1, 1)), program) == 0


@contextlib.contextmanager
def child(restrict=lambda: None):
    """Started on a thread of its own, since it inherits the thread's restrictions."""
    with ThreadPoolExecutor(1) as thread:
        started = thread.submit(lambda: restrict() or Remote()).result()
    try:
        yield started
    finally:
        started.kill()


@pytest.fixture
def ring_bytes(monkeypatch):
    """The sizes of what this process has put into rings."""
    sizes, gather = [], shm.gather
    monkeypatch.setattr(shm, "gather", lambda *args: sizes.append(gather(*args)))
    return sizes


def check_round_trip(here, there):
    value = noise(9 * MIB + 1, 3, 5 * MIB)
    there.start(echo, here.local.address, None)
    here.send(value, there.address).result(WAIT)
    assert are_equal(here.recv(there.address).result(WAIT), value)
    there.result()
    return here.route(there.address).result(WAIT)


def test_a_refusal_that_comes_later_moves_the_pair_to_the_ring(ends, ring_bytes):
    with child() as there:
        route = check_round_trip(ends.a, there)
        if "ptrace_scope" in route.reason:
            pytest.skip("this system lets no child read its parent's memory")
        assert "one copy" in route.reason and not ring_bytes
        there.call(forbid_reading)
        route = check_round_trip(ends.a, there)
    assert route.transport == "shm" and "two copies" in route.reason
    assert "a seccomp filter refuses process_vm_readv" in route.reason
    assert sum(ring_bytes) == 14 * MIB + 4


def test_an_undumpable_sender_stays_so_and_takes_the_ring(ends, ring_bytes):
    def drop_the_right_to_trace_all():
        prctl(DROP_FROM_BOUNDING_SET, CAP_SYS_PTRACE)  # Only root has it.

    with child(drop_the_right_to_trace_all) as there:
        assert prctl(SET_DUMPABLE, 0) == 0
        try:
            route = check_round_trip(ends.a, there)
            assert prctl(GET_DUMPABLE, 0) == 0
        finally:
            prctl(SET_DUMPABLE, 1)
    assert "two copies" in route.reason and ring_bytes
    assert re.search("isn't dumpable|ptrace_scope", route.reason)


@pytest.mark.skipif(os.geteuid() != 0, reason="a pid namespace needs root")
def test_a_sender_in_another_pid_namespace_takes_the_ring(ends, ring_bytes):
    def enter_a_namespace():
        resource_tracker.ensure_running()  # Or that would be its first process.
        assert libc.unshare(CLONE_NEWPID) == 0

    with child(enter_a_namespace) as there:
        assert "another pid namespace" in check_round_trip(ends.a, there).reason and ring_bytes


def test_memory_that_the_kernel_cant_read_takes_the_ring_alone(ends, ring_bytes):
    # The processor reads write-only pages all the same, as it does those that a driver maps.
    array = numpy.frombuffer(mmap.mmap(-1, 12 * MIB, prot=mmap.PROT_READ | mmap.PROT_WRITE), "u1")
    array[:] = noise(len(array))[0]
    last = ctypes.c_void_p(array.ctypes.data + 11 * MIB)
    assert libc.mprotect(last, ctypes.c_size_t(MIB), mmap.PROT_WRITE) == 0
    assert numpy.array_equal(ends.pass_on(array), array) and sum(ring_bytes) == len(array)
    assert ends.pass_on(block(1, 12 * MIB)).all() and sum(ring_bytes) == len(array)


def test_reads_and_the_ring_alternate_on_one_channel(ends, ring_bytes):
    strided = noise(40 * MIB)[0][::2]
    for value in (noise(5 * MIB), noise(9 * MIB), [strided], noise(*[33_000] * 2100), noise(99)):
        assert are_equal(ends.pass_on(value, into=[each * 0 for each in value]), value)
    assert sum(ring_bytes) == 5 * MIB + 4 * MIB


class Gate:
    """Stands for libc, and lets the reads of large buffers through one at a time."""

    def __init__(self, monkeypatch):
        self.reached, self.passes = threading.Event(), threading.Semaphore(0)
        monkeypatch.setattr(remote, "libc", self)

    def process_vm_readv(self, *arguments):
        if threading.current_thread().name.startswith("raymesh-read"):
            self.reached.set()
            assert self.passes.acquire(timeout=WAIT)
        return libc.process_vm_readv(*arguments)

    def open(self):
        self.passes.release(10_000)


@pytest.fixture(params=["pulled", "open"])
def any_offer(request, ends, monkeypatch):
    """Once a pair has a channel, its receiver reads large offers without asking."""
    if request.param == "open":
        monkeypatch.setattr(open_offers, "_FRESH_SECONDS", WAIT)
        ends.route()


@pytest.fixture
def pulls(ends, monkeypatch):
    """What the sender is asked for from now on, over a channel that is open."""
    asked, serve = [], Outbox._serve_pull
    monkeypatch.setattr(open_offers, "_FRESH_SECONDS", WAIT)
    monkeypatch.setattr(Outbox, "_serve_pull", lambda *args: asked.append(args) or serve(*args))
    ends.route()
    return asked


def send_before_the_receiver_looks(ends, value):
    resume = threading.Event()
    ends.b.loop.call_soon_threadsafe(resume.wait, WAIT)
    sending = ends.send(value)
    for _ in range(2):
        on_its_loop(ends.a, lambda: None)
    resume.set()
    return sending


def test_a_fresh_offer_is_read_without_a_pull_and_a_stale_one_is_pulled(ends, pulls, monkeypatch):
    for count in (0, 1):
        receiving = ends.recv(into=block(0, 9 * MIB))
        send_before_the_receiver_looks(ends, block(1, 9 * MIB)).result(WAIT)
        assert receiving.result(WAIT).all() and len(pulls) == count
        monkeypatch.setattr(open_offers, "_FRESH_SECONDS", 0)


def test_an_open_offer_isnt_read_if_its_tensor_is_resized_before_its_code_yields(ends, pulls):
    def send_and_resize():
        sending = ends.send(value)
        value.resize_(40 * MIB)
        time.sleep(0.05)
        return [sending]

    value = torch.ones(9 * MIB, dtype=torch.uint8)
    receiving = ends.recv(into=(into := torch.zeros_like(value)))
    with pytest.raises(ConfigError, match="freed or replaced"):
        on_its_loop(ends.a, send_and_resize)[0].result(WAIT)
    assert not into.any() and receiving.cancel()


def test_both_loops_answer_during_a_read(ends, monkeypatch):
    gate, receiving, sending = Gate(monkeypatch), ends.recv(), ends.send(block(1, 32 * MIB))
    assert gate.reached.wait(WAIT)
    ends.send("meanwhile", tag=1)
    assert ends.recv(tag=1).result(WAIT) == "meanwhile" and not receiving.done()
    gate.open()
    assert receiving.result(WAIT).all() and sending.result(WAIT) is None


def test_a_long_transfer_is_no_stall_while_it_moves_or_waits_for_threads(ends, monkeypatch):
    gather, ticks, pullers_tick = shm.gather, [], Puller.tick
    monkeypatch.setattr(Puller, "tick", lambda self: ticks.append(pullers_tick(self)))
    monkeypatch.setattr(push_ring, "IDLE_TICKS", math.inf)
    ends.route()
    monkeypatch.setattr(switchboard, "TICK", 0.02)
    for each in (ends.a, ends.b):
        on_its_loop(each, lambda each=each: tick(each))
    gate, receiving, sending = Gate(monkeypatch), ends.recv(), ends.send(block(1, 9 * MIB))
    until(lambda: gate.reached.is_set() and len(ticks) > 3 * STALL_TICKS)
    gate.open()
    assert receiving.result(WAIT).all() and sending.result(WAIT) is None
    monkeypatch.setattr(shm, "_SLOTS_IN_A_TURN", 1)
    monkeypatch.setattr(shm, "gather", lambda *args: time.sleep(0.02) or gather(*args))
    assert len(ends.pass_on([block(1, 16_000) for _ in range(2500)])) == 2500
    assert ends.route().transport == "shm"


@pytest.mark.usefixtures("any_offer")
def test_a_cancelled_recv_gets_no_more_bytes_and_leaves_the_message(ends, monkeypatch):
    gate, into = Gate(monkeypatch), block(0, 32 * MIB)
    receiving, sending = ends.recv(into=into), ends.send(block(1, 32 * MIB))
    assert gate.reached.wait(WAIT)
    threading.Timer(0.1, gate.open).start()
    assert receiving.cancel()
    into[:] = 2
    assert ends.recv().result(WAIT).all() and sending.result(WAIT) is None
    assert (into == 2).all()


@pytest.mark.usefixtures("any_offer")
def test_a_send_that_is_cancelled_during_its_read_never_arrives(ends, monkeypatch):
    gate, value, into = Gate(monkeypatch), block(1, 32 * MIB), block(0, 32 * MIB)
    receiving, sending = ends.recv(into=into), ends.send(value)
    assert gate.reached.wait(WAIT) and sending.cancel()
    value[:] = 2
    gate.open()
    ends.send(block(3, 32 * MIB)).result(WAIT)
    assert (receiving.result(WAIT) == 3).all() and ends.route().transport == "shm"


def test_the_seal_alone_keeps_a_cancelled_send_from_arriving(ends, pulls, monkeypatch):
    gate, value, resume = Gate(monkeypatch), block(1, 32 * MIB), threading.Event()
    receiving = ends.recv(into=block(0, 32 * MIB))
    sending = send_before_the_receiver_looks(ends, value)
    assert gate.reached.wait(WAIT) and not pulls
    ends.a.loop.call_soon_threadsafe(resume.wait, WAIT)  # So no `Withdraw` is sent.
    assert sending.cancel()
    value[:] = 2
    gate.open()
    (pipeline,) = ends.b.puller(ends.b.find(ends.a.local.address.id))._pipelines.values()
    until(lambda: receiving.done() or pipeline._vouching)
    resume.set()
    ends.send(block(3, 32 * MIB)).result(WAIT)
    assert (receiving.result(WAIT) == 3).all()


def test_sends_cancelled_and_freed_at_any_moment_arrive_whole_or_not_at_all(ends):
    into, delay = block(0, 8 * MIB), 0.003
    for number in range(1, 40):
        memory = mmap.mmap(-1, len(into))
        (value := numpy.frombuffer(memory, "u1")).fill(number)
        receiving, sending = ends.recv(into=into), ends.send(value)
        time.sleep(random.random() * delay)
        delay *= 1.2 if sending.cancel() else 0.7  # Stays near the length of a transfer.
        value.fill(0)
        del value, memory
        ends.send(block(255, len(into))).result(WAIT)
        if (receiving.result(WAIT) != 255).any():
            assert (into == number).all() and (ends.recv().result(WAIT) == 255).all()
    assert ends.route().transport == "shm"


@given(
    st.lists(st.integers(1, 9 * MIB) | st.integers(1, 9), min_size=1),
    st.integers(1, 1500),
    st.integers(1, 8),
)
def test_steps_cover_every_span_once_within_the_kernels_limits(sizes, tiny, threads):
    sizes = [*sizes, *[1] * tiny]
    spans = [(number << 32, (number << 32) + 7, size) for number, size in enumerate(sizes)]
    covered = [0] * len(sizes)
    for step in remote._steps(spans, sum(sizes), threads):
        assert len(step.sources) <= 2 * 1024 and sum(step.sources[1::2]) == step.nbytes <= 32 * MIB
        assert step.sources[1::2] == step.targets[1::2]
        for source, target, size in zip(
            step.sources[::2], step.targets[::2], step.sources[1::2], strict=True
        ):
            assert (source & 0xFFFFFFFF, target) == (covered[source >> 32], source + 7)
            covered[source >> 32] += size
    assert covered == sizes
