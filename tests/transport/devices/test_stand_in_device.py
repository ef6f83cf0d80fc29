"""The order of work on a device, and its failures, with streams and events that are late.

Each test's body runs in a child process that has the stand-in device, with endpoints of its own.
"""

import contextlib
import functools
import itertools
import os
import pickle
import random
import threading
import time
import traceback
import types

import pytest
import stand_in_device as device
import torch
from local_commits import commit, restore
from local_mesh import LocalMesh
from stand_in_device import NAME, NcclGroup, Stream, on_host
from two_ends import MIB, Ends, on_its_loop
from waiting import WAIT, until

from raymesh import ConfigError, Future, Slice, TransportError
from raymesh._memory import devices
from raymesh._memory.arena import Arena
from raymesh._values import staging
from raymesh._values.serialize import deserialize, serialize
from raymesh.transport import _registry
from raymesh.transport._backends import nccl
from raymesh.transport._harness import Remote, start_endpoint, stop_endpoint
from raymesh.transport._messaging import puller, state

BODIES = {}


@pytest.fixture(scope="module")
def child(warm_children):
    child = Remote()
    child.call(device.install)
    yield child
    child.kill()


def run_body(_endpoint, name):
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setattr(puller, "WINDOW", MIB)
        try:
            BODIES[name](Bench(patch, stack))
        except (Exception, pytest.fail.Exception):
            raise AssertionError(traceback.format_exc()) from None


def on_the_device(body):
    BODIES[body.__name__] = body
    return lambda child: child.call(run_body, body.__name__)


class Bench:
    def __init__(self, patch, stack):
        self.patch, self.stack = patch, stack

    def ends(self):
        ends = Ends(NAME)
        self.stack.callback(stop_endpoint, ends.a)
        self.stack.callback(stop_endpoint, ends.b)
        return ends

    def outlast_a_stall(self, endpoint):
        """Its ticks come as quickly as its peer answers, and only meanwhile."""
        for _ in range(3 * puller.STALL_TICKS):
            (pulling,) = endpoint._pullers.values()
            endpoint.tasks.launch(pulling._check_progress()).result(WAIT)
            time.sleep(0.002)

    def ranks(self, *hosts):
        return self.stack.enter_context(contextlib.closing(LocalMesh(NAME))).group(*hosts)

    def nccl(self):
        """Every endpoint then has a GPU of its own. Returns the list of groups made."""
        backend, made, uuids = _registry.lookup("nccl"), [], itertools.count()
        make = backend._group

        def group(transport, store, rank):
            made.append(group := make(transport, store, rank))
            group.gpu = vars(transport).setdefault("gpu", Stream())
            return group

        self.patch.setattr(backend, "devices", frozenset({NAME}))
        self.patch.setattr(backend, "_group", group)
        self.patch.setattr(torch.distributed, "is_nccl_available", lambda: True)
        self.patch.setattr(torch.distributed, "ProcessGroupNCCL", NcclGroup, raising=False)
        self.patch.setattr(state, "device_uuid", lambda _: f"GPU-{next(uuids)}")
        return made


def late(value, *shape):
    """A tensor that has this value once the current stream gets that far."""
    return torch.empty(shape, device=NAME).fill_(value)


def holds(tensor, value):
    return bool(on_host(tensor).eq(value).all())


@contextlib.contextmanager
def busy_stream(seconds=0.1):
    """Long enough for whatever doesn't wait for it to come too early."""
    with Stream() as stream:
        stream.enqueue(lambda: time.sleep(seconds))
        yield stream


def check_callers_streams(ends):
    ends.route(NAME)
    with busy_stream():
        sending = ends.send(late(1, MIB))
    assert holds(ends.recv().result(WAIT), 1) and sending.result(WAIT) is None
    sending = ends.send(late(1, MIB))
    with busy_stream() as stream:
        receiving = ends.recv(into=(into := late(2, MIB)))
    assert receiving.result(WAIT) is into and sending.result(WAIT) is None
    stream.synchronize()
    assert holds(into, 1)
    with busy_stream() as stream:
        assert holds(ends.pass_on(torch.ones(4), into=(small := late(2, 4))), 1)
    stream.synchronize()
    assert holds(small, 1)


@on_the_device
def test_staged_transfers_wait_for_the_callers_streams(bench):
    check_callers_streams(ends := bench.ends())
    assert ends.route(NAME).staged


@on_the_device
def test_nccl_transfers_wait_for_the_callers_streams(bench):
    bench.nccl()
    check_callers_streams(ends := bench.ends())
    assert ends.b.local.received["nccl"] == 8 * MIB


@on_the_device
def test_new_tensors_wait_for_the_last_user_of_their_memory(bench):
    ends, empty = bench.ends(), torch.empty

    def recycled(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        if not tensor.is_cpu:
            device.current_stream().enqueue(lambda: time.sleep(0.1))
            tensor.fill_(9)
        return tensor

    value = late(1, MIB)
    bench.patch.setattr(torch, "empty", recycled)
    got = ends.pass_on(value)
    device.current_stream().synchronize()
    assert got.device == value.device and holds(got, 1)


@on_the_device
def test_publish_and_fetch_wait_for_the_callers_stream(bench):
    (me,) = bench.ranks("a")
    for dtype in (None, torch.bfloat16):
        with busy_stream():
            me.publish("key", late(1, 100, 100), dtype=dtype).result(WAIT)
        with busy_stream() as stream:
            me.fetch("key", into=(into := late(2, 100, 100)), cast=True).result(WAIT)
        stream.synchronize()
        assert holds(into, 1) and holds(me.fetch("key").result(WAIT).value, 1)


@on_the_device
def test_commit_and_restore_wait_for_the_callers_stream(bench):
    ranks = bench.ranks("a", "b")
    with busy_stream():
        kept = commit(ranks, [Slice(late(1, 5, 9), (top, 0), (10, 9)) for top in (0, 5)])
    with busy_stream() as stream:
        restore(ranks[0], kept, Slice(into := late(2, 10, 4), (0, 3), (10, 9)))
    stream.synchronize()
    assert holds(into, 1)


def metrics_of_a_member(_endpoint):
    with busy_stream():
        return serialize({"loss": late(0.5)}, pickle.Pickler, ())


def test_metrics_on_a_device_reach_a_driver_that_has_none(child):
    metrics = deserialize(child.call(metrics_of_a_member), foreign_pieces=True)
    assert metrics["loss"].item() == 0.5


@on_the_device
def test_staging_copies_through_pinned_memory_while_the_channel_works(bench):
    ends, shm, seen = bench.ends(), _registry.lookup("shm"), []
    value, into = late(1, MIB), late(2, MIB)
    connect = shm.connect

    async def watching(self, wire, **options):
        channel = await connect(self, wire, **options)
        send = channel.send
        channel.send = lambda buffers: seen.append(len(device.copies)) or send(buffers)
        return channel

    bench.patch.setattr(shm, "connect", watching)
    device.copies.clear()
    default = device.current_stream()
    default.synchronize()
    ends.pass_on(value, into=into)
    assert holds(into, 1) and len(seen) == 4
    assert seen[0] == 2, "the second window's copy is queued before the first is sent"
    assert [blocks for _, blocks in device.copies] == [False] * 8
    assert default.stream_id not in dict(device.copies)


@on_the_device
def test_a_cancelled_recv_has_no_copy_left_on_the_device(bench):
    ends, into = bench.ends(), late(2, MIB)
    device.current_stream().synchronize()
    bench.patch.setattr(device, "LATENESS", 0.1)
    device.copies.clear()
    receiving, sending = ends.recv(into=into), ends.send(torch.ones(MIB))
    until(lambda: device.copies)
    if receiving.cancel():
        on_host(into).fill_(3)
        devices._side_stream(into.device).synchronize()
        assert holds(into, 3) and holds(ends.recv().result(WAIT), 1)
    sending.result(WAIT)


@on_the_device
def test_threads_that_copy_at_once_each_get_their_own_stream_back(bench):
    tensor, inside, after = late(1, 4), threading.Barrier(2), []

    def work():
        with Stream() as own:
            with devices.copying(tensor):
                inside.wait(WAIT)
            after.append(device.current_stream() is own)

    threads = [threading.Thread(target=work) for _ in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert after == [True, True]


@on_the_device
def test_a_busy_stream_is_no_stall_and_holds_up_no_other_message(bench):
    ends = bench.ends()
    with Stream() as stream:
        release = stream.hold()
        receiving, sending = ends.recv(), ends.send(late(1, MIB))
    other = ends.recv(tag=1)
    ends.send(torch.ones(MIB), tag=1).result(WAIT)
    assert holds(other.result(WAIT), 1)
    bench.outlast_a_stall(ends.b)
    release.set()
    assert holds(receiving.result(WAIT), 1) and sending.result(WAIT) is None
    assert ends.route().transport == "shm"


def check_any_layout(ends):
    grid = torch.arange(600_000.0).view(600, 1000)
    wave = torch.randn(5000, dtype=torch.complex64)

    def views(grid, wave):
        return [grid[3:4, 7], grid[2, 5], grid[::2, 1::3], grid.t(), grid[5], grid[6], wave.conj()]

    value, expected = views(grid.to(NAME), wave.to(NAME)), views(grid, wave)
    with torch.inference_mode():
        into = [
            torch.empty(*each.shape, 2, dtype=each.dtype, device=NAME)[..., 1] for each in value
        ]
        dense = [torch.empty(each.shape, dtype=each.dtype, device=NAME) for each in value]
    for got in (
        ends.pass_on(value),
        ends.pass_on(value, into=into),
        ends.pass_on(value, into=dense),
    ):
        torch.testing.assert_close(list(map(on_host, got)), expected, rtol=0, atol=0)


@on_the_device
def test_any_layout_is_staged(bench):
    check_any_layout(bench.ends())


@on_the_device
def test_any_layout_takes_nccl(bench):
    bench.nccl()
    check_any_layout(ends := bench.ends())
    assert list(ends.b.local.received) == ["nccl"]


@on_the_device
def test_a_tensor_on_a_second_gpu_is_never_handed_to_the_first_ones_channel(bench):
    item = staging.Staged(late(1, 8))
    devices.synchronize(devices.fence([item.data.device]))
    assert item.direct(NAME) is not None
    bench.patch.setattr(staging, "own_device", lambda kind: torch.device(kind, 1))
    window = staging.StagedWindow([item], NAME, pinned=True)
    window.exchange(writing=False)
    devices.synchronize(window.events)
    assert window.buffers[0].data_ptr() != item.data.data_ptr()
    assert holds(window.buffers[0].view(torch.float32), 1)


@on_the_device
def test_a_snapshot_has_what_the_stream_had_queued_and_nothing_later(bench):
    ends = bench.ends()
    local, sendings = ends.a.local, []
    for freeze in (local.freezer.freeze, local.freezer.freeze_on_device):
        value = {"device": late(1, 100_000), "host": torch.ones(8)}
        frozen = freeze(local.split(value, message=True))
        value["device"].fill_(2), value["host"].fill_(2)
        sendings.append(Future())
        send = functools.partial(ends.a.send_packed, ends.b.local.address, frozen, 0, sendings[-1])
        on_its_loop(ends.a, send)
        got = ends.recv().result(WAIT)
        assert got["device"].device.type == NAME and holds(got["device"], 1)
        assert got["host"].tolist() == [1] * 8


@on_the_device
def test_a_device_without_streams_is_refused(bench):
    ends, value = bench.ends(), {"weight": late(1, 4)}
    bench.patch.setattr(devices, "accelerator_type", lambda: "cpu")  # As it is with XLA.
    for call in (lambda: ends.send(value), lambda: ends.recv(into=value)):
        with pytest.raises(ConfigError, match=r"tensor on standin:0 can't .* on the CPU"):
            call()


@on_the_device
def test_gpus_are_told_apart_by_uuid(bench):
    bench.nccl()
    ends = bench.ends()
    assert ends.a.local.host.gpu == ends.b.local.host.gpu
    assert ends.route(NAME).transport == "nccl"
    bench.patch.setattr(state, "device_uuid", devices.device_uuid)
    assert ends.route(NAME).rejected["nccl"] == "both ends use the same GPU"
    assert ends.a.local.host.gpu == device.module.uuid


@on_the_device
def test_an_aborted_nccl_transfer_never_counts_as_delivered(bench):
    bench.nccl()
    ends = bench.ends()
    ends.route(NAME)
    bench.patch.setattr(NcclGroup, "before_launch", staticmethod(NcclGroup.abort))
    with pytest.raises(TransportError, match=r"nccl failed .* was aborted"):
        receiving = ends.recv(into=(into := late(2, MIB)))
        ends.send(late(3, MIB), transport="nccl").result(WAIT)
    assert not receiving.done()
    ends.send(late(1, MIB)).result(WAIT)
    assert receiving.result(WAIT) is into and holds(into, 1)
    assert "dropped after it failed" in ends.route(NAME).rejected["nccl"]


@on_the_device
def test_nccl_groups_start_no_watchdog_whatever_the_user_has_set(bench):
    bench.nccl()
    bench.patch.setenv("TORCH_NCCL_BLOCKING_WAIT", "0")
    seen, create = [], NcclGroup.__init__

    def watching(*args):
        seen.append(os.environ["TORCH_NCCL_BLOCKING_WAIT"])
        create(*args)

    bench.patch.setattr(NcclGroup, "__init__", watching)
    bench.ends().route(NAME)
    assert (seen, os.environ["TORCH_NCCL_BLOCKING_WAIT"]) == (["1", "1"], "0")


@on_the_device
def test_nccl_transfers_that_cross_dont_deadlock(bench):
    bench.nccl()
    jitter = staticmethod(lambda _: time.sleep(random.random() / 500))
    bench.patch.setattr(NcclGroup, "before_launch", jitter)
    members = [start_endpoint(NAME) for _ in range(3)]
    for each in members:
        bench.stack.callback(stop_endpoint, each)
    pairs = list(itertools.permutations(members, 2)) * 2
    for a, b in pairs:
        a.route(b.local.address, NAME).result(WAIT)
    calls = [
        (a.send(late(number, MIB // 2), b.local.address), b.recv(a.local.address))
        for number, (a, b) in enumerate(pairs)
    ]
    for number, (sending, receiving) in enumerate(calls):
        assert holds(receiving.result(WAIT), number) and sending.result(WAIT) is None
    assert all(list(each.local.received) == ["nccl"] for each in members)


@on_the_device
def test_a_cancelled_send_ends_a_kernel_that_waits_for_its_peer(bench):
    groups, ends = bench.nccl(), bench.ends()
    ends.route(NAME)
    stuck, release = threading.Event(), threading.Event()

    def hold_the_receiver(group):
        if not group.rank:
            stuck.set()
            release.wait(WAIT)

    bench.patch.setattr(NcclGroup, "before_launch", staticmethod(hold_the_receiver))
    sending, receiving = ends.send(late(3, MIB)), ends.recv()
    assert stuck.wait(WAIT) and sending.cancel()
    until(lambda: all(group.failed for group in groups))
    release.set()
    ends.send(late(1, MIB)).result(WAIT)
    assert holds(receiving.result(WAIT), 1) and ends.b.local.received["nccl"] == 4 * MIB


@on_the_device
def test_beside_the_users_nccl_group_it_must_be_asked_for(bench):
    bench.nccl()
    ends = bench.ends()
    received = functools.partial(on_its_loop, ends.b, lambda: dict(ends.b.local.received))
    assert holds(ends.pass_on(late(1, 8)), 1) and received() == {"nccl": 32}
    world = types.SimpleNamespace(pg_backend_config={"default": "cpu:gloo,cuda:nccl"})
    bench.patch.setattr(torch.distributed.distributed_c10d, "_world", world)
    assert holds(ends.pass_on(late(1, 8)), 1) and received() == {"nccl": 32, "shm": 32}
    assert "own NCCL group" in ends.route(NAME).rejected["nccl"]
    ends.send(late(1, 8), transport="nccl").result(WAIT)
    assert received() == {"nccl": 64, "shm": 32}


@on_the_device
def test_a_kernel_is_aborted_even_while_the_loop_waits_for_it(bench):
    groups, ends = bench.nccl(), bench.ends()
    ends.route(NAME)
    bench.patch.setattr(nccl, "_KERNEL_SECONDS", 0.05)
    (sender,) = [group for group in groups if group.rank]
    blocked = threading.Event()

    def block_both_loops(group):
        """As an async method does that synchronises the device."""
        if group in groups[:2]:
            loop = (ends.a if group.rank else ends.b).loop
            loop.call_soon_threadsafe(until, lambda: sender.failed)
            blocked.set()
            until(lambda: group.rank or sender.failed)

    bench.patch.setattr(NcclGroup, "before_launch", staticmethod(block_both_loops))
    assert holds(ends.pass_on(late(1, 8)), 1) and blocked.is_set() and sender.failed


@on_the_device
def test_waiting_for_another_pairs_nccl_transfer_is_no_stall(bench):
    bench.nccl()
    ends = bench.ends()
    ends.route(NAME)
    turn = ends.a.local._transports["nccl"].result()._turn
    ends.a.tasks.launch(turn.acquire()).result(WAIT)
    receiving, sending = ends.recv(), ends.send(late(1, 8))
    (pulling,) = ends.b._pullers.values()
    until(lambda: any(each.channel.is_queued for each in pulling._pipelines.values()))
    bench.outlast_a_stall(ends.b)
    on_its_loop(ends.a, turn.release)
    assert sending.result(WAIT) is None and holds(receiving.result(WAIT), 1)
    assert list(ends.b.local.received) == ["nccl"]


@on_the_device
def test_a_channels_view_keeps_its_address_if_the_storage_is_given_other_memory(bench):
    tensor = late(1, 8)
    flat = staging.Staged(tensor[2:], 4, 12).direct(NAME)
    start = tensor.data_ptr() + 12
    tensor.untyped_storage()._swap_data_ptr_(late(2, 8).untyped_storage())  # As `resize_` does.
    assert (flat.data_ptr(), len(flat)) == (start, 8) and tensor.data_ptr() + 12 != start


@on_the_device
def test_an_arena_stays_out_of_expandable_segments(bench):
    settings = "max_split_size_mb:100,expandable_segments:True"
    bench.stack.callback(device.expandable.clear)
    bench.stack.callback(torch._C._accelerator_setAllocatorSettings, "expandable_segments:False")
    torch._C._accelerator_setAllocatorSettings(settings)
    assert torch.empty(8, device=NAME).data_ptr() in device.expandable
    ((start, _),) = Arena(NAME).whole.spans
    assert start not in device.expandable
    assert torch._C._accelerator_getAllocatorSettings() == settings
