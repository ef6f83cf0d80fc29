"""Members on hosts that have their own network and their own /dev/shm."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import weakref

import numpy
import pytest
from waiting import WAIT, until

import raymesh
from raymesh import ConfigError, MemberLostError, Scale, TransportError
from raymesh._member.callee import Callee

pytestmark = pytest.mark.hosts

SIZE = 3_000_000


@pytest.fixture(scope="module")
def cluster():
    with raymesh.testing.Cluster(hosts=True, num_cpus=0) as cluster:
        cluster.nodes_added = [cluster.add_node(num_cpus=2) for _ in range(2)]
        yield cluster


@pytest.fixture(scope="module")
def mesh(cluster):
    with raymesh.start(cluster.address, node_timeout=6) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def group(mesh):
    """Ranks 0 and 1 share a host, and so do ranks 2 and 3."""
    with mesh.spawn(object, scale=4).result(WAIT) as group:
        yield group


def publish(_, key, fill):
    return raymesh.context().publish(key, {"a": numpy.full(SIZE, fill), "b": numpy.full(9, fill)})


async def fetch(_, key, **options):
    got = await raymesh.context().fetch(key, **options)
    return got.version, {*numpy.unique(got.value["a"]), *numpy.unique(got.value["b"])}


def received(_):
    me = raymesh.context()
    return me._endpoint.local.received + me._client.publishing.endpoint.local.received


def test_routes_follow_the_hosts(group):
    near, far = (
        group[0].call(lambda _, to: raymesh.context().route(to), to).result(WAIT) for to in (1, 2)
    )
    assert (near.transport, far.transport) == ("shm", "tcp")
    assert set(far.rejected) == {"shm", "nixl", "gloo", "nccl"}
    assert "don't share memory" in far.rejected["shm"]
    assert group.call(lambda _: raymesh.context().local_rank).result(WAIT) == [0, 1, 0, 1]
    with pytest.raises(TransportError, match="don't share memory"):
        group[0].call(lambda _: raymesh.context().send(numpy.ones(9), 2, transport="shm")).result()


@pytest.mark.parametrize("transport", ["tcp", "gloo", "nixl"])
def test_each_transport_crosses_hosts_both_ways_at_once(group, transport):
    async def swap(_):
        me = raymesh.context()
        other, into = 2 - me.rank, numpy.zeros(SIZE)
        value = numpy.arange(SIZE, dtype=float) + me.rank
        await asyncio.gather(me.send(value, other, transport=transport), me.recv(other, into=into))
        return numpy.array_equal(into, numpy.arange(SIZE) + other), received(None)[transport]

    for call in [group[rank].call(swap) for rank in (0, 2)]:
        equal, nbytes = call.result(WAIT)
        assert equal and nbytes >= 8 * SIZE


def test_the_process_group_finds_the_right_interface(group):
    def total(_):
        import torch

        me = raymesh.context()
        me.init_process_group(timeout=WAIT)
        value = torch.tensor(me.rank)
        torch.distributed.all_reduce(value)
        return value.item(), os.environ["LOCAL_RANK"]

    assert group.call(total).result(WAIT) == [(6, "0"), (6, "1"), (6, "0"), (6, "1")]


def test_a_large_argument_crosses_the_network_once_per_host(mesh, group):
    def over_tcp():
        return sum(each.get("tcp", 0) for each in group.call(received).result(WAIT))

    before, array = over_tcp(), numpy.arange(SIZE)
    assert group.call(lambda _, got: got.sum(), array).result(WAIT) == [array.sum()] * 4
    assert (over_tcp() - before) / array.nbytes == pytest.approx(2, abs=0.01)
    until(lambda: not mesh.status().result(WAIT).published)


def test_a_failed_call_frees_its_arguments_and_results_without_the_collector(mesh, group):
    def fail_on_one(_, array):
        me = raymesh.context()
        if me.rank == 1:
            me.recv(0, tag="fail").result()
            raise KeyError("no")
        return array[:9]

    def note_result(callee, result):
        results.append(weakref.ref(opened := open_result(callee, result)))
        return opened

    results, open_result = [], Callee.open
    gc.disable()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Callee, "open", note_result)
            call = group.call(fail_on_one, numpy.arange(SIZE))
            until(lambda: len(results) == 3)
        group[0].call(lambda _: raymesh.context().send(None, 1, tag="fail"))
        with pytest.raises(raymesh.MemberError, match="KeyError"):
            call.result(WAIT)
        until(lambda: not mesh.status().result(WAIT).published)
        until(lambda: not any(each() is not None for each in results))
    finally:
        gc.enable()


def test_a_version_crosses_the_network_once_per_host(group):
    def over_tcp():
        return sum(each.get("tcp", 0) for each in group.call(received).result(WAIT))

    before = over_tcp()
    early = group.call(fetch, "weights", min_version=2)
    assert [group[n].call(publish, "weights", n).result(WAIT) for n in (1, 0)] == [1, 2]
    assert early.result(WAIT) == [(2, {0})] * 4
    assert group.call(fetch, "weights").result(WAIT) == [(2, {0})] * 4
    assert 8 * SIZE < over_tcp() - before < 8 * SIZE + 10_000
    with pytest.raises(ConfigError, match=r"\['b'\]"):
        group[3].call(lambda _: fetch(_, "weights", into={"a": numpy.zeros(9)})).result(WAIT)


def test_guests_on_other_hosts_take_the_routes_that_members_do(mesh, group):
    def host_a_guest(_, ticket):
        program = (
            "import raymesh, sys\n"
            "with raymesh.join(input(), rank=int(sys.argv[1])) as me:\n"
            "    got = me.fetch('for guests', together=True).result().value['a']\n"
            "    print(got.min(), got.max(), *me._client.service_endpoint.local.received)"
        )
        command = [sys.executable, "-c", program, str(raymesh.context().rank // 2)]
        return subprocess.check_output(command, input=ticket, text=True).split()

    group[0].call(publish, "for guests", 7).result(WAIT)
    ticket = mesh.invite("visitors", size=2)
    near, far = [group[rank].call(host_a_guest, ticket) for rank in (1, 3)]
    assert (near.result(WAIT), far.result(WAIT)) == (["7", "7", "shm"], ["7", "7", "tcp"])


def test_readers_never_see_a_mix_and_old_versions_are_freed(group):
    async def churn(_):
        me, into = raymesh.context(), {"a": numpy.zeros(SIZE, int), "b": numpy.zeros(9, int)}
        version = 0
        while version < 40:
            if me.rank == 0:
                version = await publish(None, "churn", version + 1)
            else:
                version, fills = await fetch(None, "churn", into=into, min_version=version + 1)
                assert fills == {version}

    def segments(member):
        with open(f"/proc/{member.pid}/maps") as maps:
            return sum("memfd:raymesh" in line for line in maps)

    before = list(map(segments, group))
    group.call(churn).result(WAIT)
    until(lambda: all(segments(m) <= count + 6 for m, count in zip(group, before, strict=True)))


def test_a_limited_link_gets_deltas(cluster, group):
    def publish_with(_, index):
        value = {"a": numpy.zeros(SIZE // 4, int), "b": numpy.zeros(9, int)}
        value["a"][index::100] = index
        return raymesh.context().publish("limited", value)

    def crossing(index):
        before = group[2].call(received).result(WAIT)["tcp"]
        group[0].call(publish_with, index).result(WAIT)
        assert group[2].call(fetch, "limited").result(WAIT) == (index, {0, index})
        return group[2].call(received).result(WAIT)["tcp"] - before

    with pytest.raises(ConfigError, match="bits_per_second"):
        cluster.limit_bandwidth(cluster.head, "200mbit")
    for node in (cluster.head, *cluster.nodes_added):
        cluster.limit_bandwidth(node, 100e6)
    assert crossing(1) > 2 * SIZE > 50 * crossing(2)
    rate = group[2].call(
        lambda _: raymesh.context()._client.publishing.state.plans["limited"].link_rate
    )
    assert 8 * rate.result(WAIT) < 2 * 100e6  # A busy machine only lowers it.
    for node in (cluster.head, *cluster.nodes_added):
        cluster.limit_bandwidth(node, None)


def test_completed_sends_arrive_over_a_slow_link_although_their_group_is_closed(
    mesh, cluster, group
):
    def produce(_, to):
        for number in range(30):
            raymesh.context().send(numpy.full(7000, number), to).result()

    async def collect(_, source):
        return [int((await raymesh.context().recv(source))[0]) for _ in range(30)]

    node = next(node for node in cluster.nodes_added if node.node_id == group[2].node_id)
    scale = Scale(1, cpus=0, labels={"ray.io/node-id": group[0].node_id})
    cluster.limit_bandwidth(node, 20e6)
    with mesh.spawn(object, scale=scale).result(WAIT) as producers:
        collecting = group[2].call(collect, producers[0])
        producers.call(produce, group[2]).result(WAIT)
    assert collecting.result(WAIT) == list(range(30))
    cluster.limit_bandwidth(node, None)


def test_another_holder_serves_after_the_publishers_death(mesh, cluster, group):
    scale = Scale(1, cpus=0, labels={"ray.io/node-id": group[0].node_id})
    with mesh.spawn(object, scale=scale, name="trainer").result(WAIT) as trainers:
        for key in ("copied", "not copied"):
            trainers.call(publish, key, 5).result(WAIT)
        assert group[2].call(fetch, "copied").result(WAIT) == (1, {5})
        waiting = group[1].call(fetch, "copied", min_version=2)
        os.kill(trainers[0].pid, signal.SIGKILL)
        assert group[0].call(fetch, "copied").result(WAIT) == (1, {5})
        for doomed in (waiting, group[3].call(fetch, "not copied")):
            with pytest.raises(MemberLostError) as caught:
                doomed.result(WAIT)
            assert caught.value.group == "trainer"
        trainers = trainers.refresh().result(WAIT)
        waiting = group[1].call(fetch, "copied", min_version=2)
        trainers.call(publish, "copied", 6).result(WAIT)
        assert waiting.result(WAIT) == (2, {6})


def test_a_host_that_is_cut_off_is_lost(cluster, group):
    node = next(node for node in cluster.nodes_added if node.node_id == group[2].node_id)
    waiting = group[0].call(lambda _: raymesh.context().recv(2))
    cluster.cut_node(node)
    with pytest.raises(MemberLostError, match="silent"):
        waiting.result(WAIT)
    cluster.reconnect_node(node)
    successor = group.refresh().result(WAIT)
    assert list(successor)[:2] == list(group)[:2] and not set(successor[2:]) & set(group)
