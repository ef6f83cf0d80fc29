"""Relays and deltas, on a back end whose senders can be paced or stopped."""

import asyncio
import collections
import contextlib
import threading
import types

import numpy
import pytest
from local_mesh import publish_together, results
from waiting import WAIT, until

from raymesh import Slice
from raymesh._publishing import deltas, inflow_puller
from raymesh._publishing.requests import BeginCopy
from raymesh.transport import Ability, Channel, Transport, _registry, register

SIZE = 4 * 1024 * 1024
SLOW_LINK = 20e6


class Links:
    """By each member's loop: its bytes a second, and after how many bytes it stops."""

    def __init__(self):
        self.rates, self.limits, self.sent = {}, {}, collections.Counter()
        links = self

        class Paced(Channel):
            def __init__(self, wire):
                self.wire = wire

            async def send(self, buffers):
                loop, nbytes = asyncio.get_running_loop(), sum(map(len, buffers))
                while links.sent[loop] >= links.limits.get(loop, float("inf")):
                    await asyncio.sleep(0.005)
                await asyncio.sleep(nbytes / links.rates.get(loop, float("inf")))
                links.sent[loop] += nbytes
                await self.wire.write(buffers)

            async def recv(self, buffers):
                await self.wire.read_into(buffers)

        @register
        class Backend(Transport):
            name = "paced"

            @classmethod
            def probe(cls, host):
                return Ability(speed=1000)

            async def connect(self, wire, *, device, sending):
                return Paced(wire)

    def pace(self, rate, *members):
        self.rates |= {me.endpoint.loop: rate for me in members}

    @contextlib.contextmanager
    def stopped(self, member, after):
        self.limits[member.endpoint.loop] = self.sent[member.endpoint.loop] + after
        yield
        del self.limits[member.endpoint.loop]


@pytest.fixture
def links(local_mesh, monkeypatch):
    """No choice depends on how busy the machine is, unless a test asks for it."""
    monkeypatch.setattr(inflow_puller, "_WATCH_SECONDS", WAIT)
    monkeypatch.setattr(deltas, "time", types.SimpleNamespace(thread_time=float))
    return Links()


def noise(seed=0):
    return numpy.random.default_rng(seed).integers(2**32, size=SIZE // 4, dtype="u4").view("f4")


def same_bits(got, value):
    return got.value.tobytes() == value.tobytes()


def start_chain(readers):
    """Each begins once the one before has some of it."""
    calls = []
    for me in readers:
        calls.append(me.fetch("w"))
        until(me.received)
    return calls


def test_hosts_pass_a_version_on_while_they_receive_it(local_mesh, links):
    publisher, *readers, late = local_mesh.group(*"abcde")
    publisher.publish("w", noise()).result(WAIT)
    with links.stopped(publisher, after=SIZE // 2):
        calls = start_chain(readers)
        assert not any(call.done() for call in calls)
    assert all(same_bits(got, noise()) for got in results(calls))
    for source, me in zip([publisher, *readers], readers, strict=False):
        assert SIZE < me.received(source) == me.received() < SIZE + 10_000
    assert same_bits(late.fetch("w").result(WAIT), noise()) and not late.received(publisher)


def test_a_region_crosses_once_per_host_whichever_rank_is_first(local_mesh, links):
    whole, trainers = noise().reshape(1024, -1), local_mesh.group("a", "b")
    engines = [local_mesh.group(host, host) for host in "cd"]
    (onlooker,) = local_mesh.group("c")

    def pieces(axis):
        parts = enumerate(numpy.split(whole, 2, axis))
        cut = [Slice(p.copy(), numpy.roll((512 * i, 0), axis), whole.shape) for i, p in parts]
        return [{"cut": each, "norm": whole.copy()} for each in cut]

    for version in range(4):
        publish_together(trainers, "w", pieces(0))
        turn = 1 if version % 2 else -1
        calls = [(me, i) for e in engines for me, i in zip(e, pieces(1), strict=True)][::turn]
        calls.insert(version, (onlooker, {"cut": 0 * whole.view("u4"), "norm": whole.copy()}))
        calls[version][1]["cut"] = calls[version][1]["cut"].view("f4")
        before = sum(me.endpoint.local.received["paced"] for me, _ in calls)
        results(me.fetch("w", into=into) for me, into in calls)
        crossed = sum(me.endpoint.local.received["paced"] for me, _ in calls) - before
        assert crossed < 2 * (2 * SIZE + 10_000)
        assert calls[version][1]["cut"].tobytes() == whole.tobytes()


def test_a_share_that_a_neighbour_has_just_replaced_is_not_copied_too(local_mesh, links):
    publisher, reader, neighbour = local_mesh.group(*"abb")
    sync(publisher, [reader], noise())
    publisher.publish("w", noise(1)).result(WAIT)
    ask, waiting, gate = reader.client.link.request, threading.Event(), threading.Event()

    async def begin_late(request):
        if isinstance(request, BeginCopy):
            waiting.set()
            await asyncio.to_thread(gate.wait, WAIT)
        return await ask(request)

    reader.client.link.request, before = begin_late, links.sent.total()
    fetching = reader.fetch("w")
    assert waiting.wait(WAIT)
    half = Slice(numpy.zeros(SIZE // 8, "f4"), (0,), (SIZE // 4,))
    neighbour.fetch("w", into=half).result(WAIT)
    gate.set()
    assert same_bits(fetching.result(WAIT), noise(1))
    assert links.sent.total() - before < SIZE + 10_000


@pytest.mark.parametrize("fault", ["dead", "frozen", "slow"])
def test_a_bad_relay_is_routed_around(local_mesh, links, monkeypatch, fault):
    monkeypatch.setattr(inflow_puller, "_WATCH_SECONDS", 0.1)
    publisher, relay, *behind = local_mesh.group(*"abcd")
    publisher.publish("w", noise()).result(WAIT)
    thaw = threading.Event()
    with links.stopped(publisher, after=SIZE // 4):
        doomed, *calls = start_chain([relay, *behind])
        doomed.cancel()
        if fault == "dead":
            relay.stop()
        elif fault == "frozen":
            relay.endpoint.loop.call_soon_threadsafe(thaw.wait, WAIT)
        else:
            links.pace(SIZE / WAIT, relay)
    try:
        assert all(same_bits(got, noise()) for got in results(calls))
    finally:
        thaw.set()
    assert behind[0].received(relay) < SIZE / 2
    assert fault == "dead" or relay.id in local_mesh.directory._slow


def test_a_neighbour_takes_over_from_a_keeper_that_dies(local_mesh, links):
    publisher, keeper, neighbour = local_mesh.group(*"abb")
    publisher.publish("w", noise()).result(WAIT)
    with links.stopped(publisher, after=SIZE // 4):
        start_chain([keeper])[0].cancel()
        fetching = neighbour.fetch("w")
        until(lambda: neighbour.endpoint._peers)
        keeper.stop()
    assert same_bits(fetching.result(WAIT), noise())


def changed(value, share, seed):
    """Random bits, so that NaNs with payloads come and go."""
    value, chance = value.copy(), numpy.random.default_rng(seed)
    places = chance.random(len(value)) < share
    value[places] = noise(seed)[places]
    return value


def sync(publisher, readers, value, **options):
    """The most bytes that a reader got."""
    publisher.publish("w", value).result(WAIT)
    before = [me.received() for me in readers]
    got = results(me.fetch("w", **options) for me in readers)
    assert all(same_bits(each, value) for each in got)
    for each in got:
        each.value[:] = 0  # The base is not the user's tensor.
    return max(me.received() - count for me, count in zip(readers, before, strict=True))


@pytest.mark.parametrize("copy", [True, False])
def test_only_what_changed_crosses_a_slow_link(local_mesh, links, copy):
    publisher, *readers = local_mesh.group(*"abc")
    links.pace(SLOW_LINK, publisher, *readers)
    value, kept = noise(), []
    assert sync(publisher, readers, value) > SIZE
    for seed, share, most in [(1, 0.01, 0.02), (2, 0, 0.001), (3, 1, 1.01), (4, 0.01, 0.02)]:
        kept = results(me.fetch("w", copy=copy) for me in readers)
        before, value = value, changed(value, share, seed)
        assert sync(publisher, readers, value, copy=copy) < most * SIZE
        assert all(same_bits(each, before) for each in kept)


def test_a_reader_that_has_skipped_versions_gets_a_delta_too(local_mesh, links):
    publisher, prompt, laggard = local_mesh.group(*"abc")
    links.pace(SLOW_LINK, publisher, prompt, laggard)
    value = noise()
    sync(publisher, [prompt, laggard], value)
    for seed in range(1, 5):
        value = changed(value, 0.002, seed)
        assert sync(publisher, [prompt, laggard][: 1 + seed // 4], value) < 0.02 * SIZE
    local_mesh.settle()
    until(lambda: len(publisher.segments()) == 2)


def test_columns_of_sharded_publishers_come_as_deltas(local_mesh, links):
    trainers, (reader,) = local_mesh.group("a", "b"), local_mesh.group("c")
    links.pace(SLOW_LINK, *trainers)
    value, into = noise(), Slice(numpy.zeros((1024, 700), "f4"), (0, 5), (1024, 1024))
    for seed in range(3):
        value, before = changed(value, 0.01, seed), reader.received()
        whole = value.reshape(1024, 1024)
        publish_together(
            trainers, "w", [Slice(whole[r : r + 512], (r, 0), whole.shape) for r in (0, 512)]
        )
        reader.fetch("w", into=into).result(WAIT)
        assert into.tensor.tobytes() == whole[:, 5:705].tobytes()
        assert not seed or reader.received() - before < 0.02 * SIZE


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tcp", "gloo", "nixl"])
def test_bytes_and_deltas_are_relayed_over_each_back_end(local_mesh, links, monkeypatch, name):
    monkeypatch.setattr(_registry, "_backends", {name: _registry.lookup(name)})
    # Published values name no back end, and without RDMA `nixl` would have to be named.
    monkeypatch.setattr(_registry.lookup(name), "probe", classmethod(lambda *_: Ability()))
    publisher, *readers = local_mesh.group(*"abc")
    sync(publisher, readers, noise())
    for me in readers:
        me.service.state.plans["w"].link_rate = 1e6
    assert sync(publisher, readers, changed(noise(), 0.01, 1)) < 0.02 * SIZE
    assert all(me.endpoint.local.received.keys() == {name} for me in readers)


def test_a_damaged_base_is_noticed_and_the_bytes_come_instead(local_mesh, links):
    publisher, reader = local_mesh.group("a", "b")
    links.pace(SLOW_LINK, publisher)
    sync(publisher, [reader], noise())
    (base,) = reader.service.state.store._snapshots.values()
    base.segment.memory[SIZE // 2] ^= 1
    assert sync(publisher, [reader], changed(noise(), 0.01, 1)) > SIZE / 3
    assert sync(publisher, [reader], noise()) < 0.02 * SIZE


@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_a_delta_is_exact_at_every_width(width):
    old, encoder = noise()[:5000], deltas.DeltaEncoder(link_rate=1.0, total=20_000)
    new = old.copy()
    new[[0, 1, 77, -1]] = -0.0, numpy.nan, numpy.inf, 0.0
    views = [memoryview(each).cast("B") for each in (new, old)]
    delta = encoder.encode(new.nbytes, width, lambda: views)
    deltas.DeltaDecoder().apply(delta, views[1], width)
    assert old.tobytes() == new.tobytes() and len(delta) < 150
    with pytest.raises(deltas.DamagedDelta):
        deltas.DeltaDecoder().apply(delta[:-1], views[1], width)


def test_an_encoder_stops_trying_where_the_link_is_faster_than_it():
    views, reads = [memoryview(noise()).cast("B")] * 2, []
    encoder = deltas.DeltaEncoder(link_rate=1e14, total=100 * SIZE)
    for _ in range(100):
        encoder.encode(SIZE, 4, lambda: reads.append(1) or views)
    assert len(reads) == 1
