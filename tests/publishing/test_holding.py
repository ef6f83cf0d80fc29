"""`hold`: one version for any number of reads."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from local_mesh import failures, publish_together, results
from waiting import WAIT, until

import raymesh
from raymesh import ConfigError, MemberLostError, RaymeshError, Slice, Slices
from raymesh._memory import segments

MIB = 2**20
WHOLE = torch.arange(float(MIB // 2)).view(512, -1)
either_host = pytest.mark.parametrize("host", ["a", "b"], ids=["near", "far"])


def half(rank, whole=WHOLE):
    return Slice(whole[256 * rank :][:256], (256 * rank, 0), whole.shape)


def versions_kept(local_mesh, key="w"):
    return local_mesh.run(lambda: sorted(local_mesh.directory._keys[key].versions))


@either_host
def test_every_read_sees_the_held_version_whatever_is_published_meanwhile(local_mesh, host):
    publisher, reader, neighbour = local_mesh.group("a", host, host)
    publisher.publish("w", {"x": WHOLE, "y": -WHOLE, "step": 1}).result(WAIT)
    with reader.hold("w").result(WAIT) as version:
        for step in range(2, 6):
            publisher.publish("w", {"x": WHOLE + step, "y": WHOLE, "step": step}).result(WAIT)
            assert neighbour.fetch("w").result(WAIT).version == step
            into = {"y": half(step % 2, torch.zeros_like(WHOLE))}
            assert version.read(into, partial=True).result(WAIT)["step"] == 1
            assert torch.equal(into["y"].tensor, half(step % 2, -WHOLE).tensor)
            assert torch.equal(version.read(copy=step > 3).result(WAIT)["x"], WHOLE)
        assert version.number == 1
    publisher.unpublish("w").result(WAIT)
    for call in (version.read, version.prefetch, version.items):
        with pytest.raises(ConfigError, match="version 1 of 'w' has been closed"):
            call()


@either_host
def test_the_manifest_has_each_whole_and_moves_none(local_mesh, host):
    *publishers, reader = local_mesh.group("a", "a") + local_mesh.group(host)
    values = [
        {"w": half(rank), f"own{rank}": [torch.ones(3), numpy.ones(2)], "step": 7}
        for rank in range(2)
    ]
    publish_together(publishers, "w", values, dtype=torch.bfloat16)
    manifest = reader.hold("w").result(WAIT).manifest
    assert list(manifest) == ["w", "own0", "step", "own1"] and manifest["step"] == 7
    assert manifest["w"].is_meta and manifest["own1"][0].is_meta
    assert (manifest["w"].shape, manifest["w"].dtype) == (WHOLE.shape, torch.bfloat16)
    assert manifest["own0"][1].shape == (2,)
    assert reader.received() < 16384


@either_host
@pytest.mark.parametrize("size", [8, 512], ids=["small", "large"])
def test_what_was_prefetched_is_read_without_publisher_or_coordinator(local_mesh, host, size):
    publisher, reader = local_mesh.group("a", host)
    whole = WHOLE[:size]
    bias = torch.rand(8)
    publisher.publish("w", {"w": whole, "bias": bias}, dtype=torch.float64).result(WAIT)
    version = reader.hold("w").result(WAIT)
    version.prefetch().result(WAIT)
    local_mesh.lose(publisher)
    thaw = threading.Event()
    local_mesh.loop.call_soon_threadsafe(thaw.wait)
    try:
        into = {"w": Slice(torch.zeros(3, 5), (2, 1), whole.shape), "bias": torch.zeros(8)}
        version.read(into, cast=True).result(WAIT)
        assert torch.equal(into["w"].tensor, whole[2:5, 1:6]) and torch.equal(into["bias"], bias)
        for copy in (True, False, False):
            value = version.read(copy=copy).result(WAIT)
            assert torch.equal(value["w"], whole.double())
            value["w"].zero_()
        assert torch.equal(dict(version.items())["bias"], bias)
    finally:
        thaw.set()


def test_a_prefetch_brings_only_its_regions_and_writes_nothing(local_mesh):
    publisher, reader = local_mesh.group("a", "b")
    publisher.publish("w", {"w": WHOLE, "other": -WHOLE}).result(WAIT)
    version = reader.hold("w").result(WAIT)
    into = {"w": half(1, torch.zeros_like(WHOLE))}
    version.prefetch(into, partial=True).result(WAIT)
    received = reader.received()
    assert MIB <= received < 1.1 * MIB and not into["w"].tensor.any()
    version.read(into, partial=True).result(WAIT)
    assert reader.received() == received and torch.equal(into["w"].tensor, WHOLE[256:])
    assert torch.equal(version.read().result(WAIT)["other"], -WHOLE)
    with pytest.raises(ConfigError, match=r"has a tensor at value\['other'\]"):
        version.prefetch(into).result(WAIT)


def test_a_read_of_what_is_lost_fails_and_spoils_no_other(local_mesh):
    *publishers, reader = local_mesh.group("a", "b") + local_mesh.group("c")
    publish_together(publishers, "w", [{"w": half(rank)} for rank in range(2)])
    version = reader.hold("w").result(WAIT)
    local_mesh.lose(publishers[1])
    into = {"w": torch.zeros_like(WHOLE)}
    with pytest.raises(MemberLostError, match=r"part of version 1.*`into` was not touched"):
        version.read(into).result(WAIT)
    with pytest.raises(MemberLostError, match="part of version 1"):
        next(version.items())
    first = {"w": half(0, into["w"])}
    assert torch.equal(version.read(first).result(WAIT)["w"].tensor, WHOLE[:256])


@pytest.mark.parametrize("keeper", ["itself", "another"])
def test_items_come_from_a_copy_when_the_publisher_is_lost(local_mesh, keeper):
    publisher, reader, other = local_mesh.group("a", "b", "c")
    publisher.publish("w", {"w": WHOLE}).result(WAIT)
    (reader if keeper == "itself" else other).fetch("w").result(WAIT)
    version = reader.hold("w").result(WAIT)
    local_mesh.lose(publisher)
    assert torch.equal(dict(version.items())["w"], WHOLE)


def test_ranks_hold_one_version_and_close_it_each_for_itself(local_mesh):
    (publisher,) = local_mesh.group("a")
    ranks = local_mesh.group("a", "b")
    publisher.publish("w", WHOLE).result(WAIT)
    first, second = results(me.hold("w", together=True) for me in ranks)
    first.close()
    publisher.publish("w", -WHOLE).result(WAIT)
    publisher.publish("w", -WHOLE).result(WAIT)
    assert torch.equal(second.read().result(WAIT), WHOLE)
    second.close()
    publisher.unpublish("w").result(WAIT)

    calls = [
        lambda: ranks[0].hold("w", together=True),
        lambda: ranks[1].hold("w", together=True, min_version="x"),
    ]
    assert all("min_version" in str(error) for error in failures(calls))


@pytest.mark.parametrize("end", ["dies", "drops it", "never asks", "leaves"])
def test_a_version_is_freed_whatever_becomes_of_its_holder(local_mesh, end):
    publisher, holder = local_mesh.group("a", "a")
    if end == "leaves":
        holder = raymesh.join(local_mesh.invite())
    publisher.publish("w", WHOLE).result(WAIT)
    holding = holder.hold("w")
    until(holding.done)
    if end != "never asks":
        holding.result(WAIT).prefetch().result(WAIT)
    publisher.publish("w", WHOLE).result(WAIT)
    unpublishing = publisher.unpublish("w")
    assert 1 in versions_kept(local_mesh) and not unpublishing.done()
    gc.disable()
    try:
        if end == "dies":
            local_mesh.lose(holder)
        elif end == "leaves":
            holder.leave()
        else:
            del holding
        unpublishing.result(WAIT)
    finally:
        gc.enable()
    assert not publisher.segments()


async def test_a_prefetch_keeps_its_version_and_async_code_may_enter_one(local_mesh):
    publisher, reader = local_mesh.group("a", "b")
    await publisher.publish("w", WHOLE)
    await (await reader.hold("w")).prefetch()
    async with await reader.hold("w") as version:
        assert torch.equal(await version.read(), WHOLE)
    await publisher.unpublish("w")


def test_closing_lets_a_read_finish_and_ends_a_prefetch(local_mesh):
    publisher, reader = local_mesh.group("a", "b")
    publisher.publish("w", WHOLE).result(WAIT)
    thaw = threading.Event()
    with reader.hold("w").result(WAIT) as version:
        publisher.publish("w", -WHOLE).result(WAIT)
        publisher.endpoint.loop.call_soon_threadsafe(thaw.wait)
        reading, prefetching = version.read(), version.prefetch()
    with pytest.raises(RaymeshError, match="closed meanwhile"):
        prefetching.result(WAIT)
    thaw.set()
    assert torch.equal(reading.result(WAIT), WHOLE)


@pytest.mark.parametrize("hosts", ["aa", "ab", "bb"])
@pytest.mark.parametrize("max_bytes", [0, 10 * MIB, 256 * MIB])
def test_items_are_whole_and_exact_and_in_order(local_mesh, hosts, max_bytes):
    *publishers, reader = local_mesh.group(*hosts) + local_mesh.group("a")
    bias = torch.rand(6)
    values = []
    for rank in range(2):
        tied = half(rank)
        own_bias = Slice(bias[3 * rank :][:3], (3 * rank,), (6,))
        values.append({"w": tied, "step": 3, "bias": own_bias, "tied": tied, "no": torch.ones(0)})
    publish_together(publishers, "w", values, dtype=torch.bfloat16)
    with reader.hold("w").result(WAIT) as version:
        got = dict(version.items(max_bytes=max_bytes))
    assert list(got) == ["w", "bias", "tied", "no"]
    assert torch.equal(got["w"], WHOLE.bfloat16()) and torch.equal(got["tied"], got["w"])
    assert got["bias"].dtype == torch.float32 and torch.equal(got["bias"], bias)
    assert not reader.segments()


def test_items_hold_no_more_than_they_may(local_mesh, monkeypatch):
    publisher, reader = local_mesh.group("a", "b")
    value = {str(number): torch.full((MIB // 4,), float(number)) for number in range(12)}
    publisher.publish("w", value | {"large": torch.ones(3 * MIB)}).result(WAIT)
    version = reader.hold("w").result(WAIT)
    rooms = []
    allocate = segments.private_memory
    monkeypatch.setattr(
        segments, "private_memory", lambda size: rooms.append(size) or allocate(size)
    )
    before = reader.received()
    for number, (name, tensor) in enumerate(version.items(max_bytes=8 * MIB)):
        if name != "large":
            assert tensor.untyped_storage().nbytes() == MIB and tensor[0] == number
            assert reader.received() - before < (number + 2.1) * MIB
    assert [size // MIB for size in rooms] == [2] * 6 + [12]
    assert not tensor.untyped_storage().resizable(), "the large one was copied once more"


def test_items_refuse_what_is_no_flat_dictionary_of_wholes(local_mesh):
    (me,) = local_mesh.group("a")
    problems = {
        "is a Tensor": WHOLE,
        r"has a tensor at value\['model'\]\['w'\]": {"w": WHOLE, "model": {"w": -WHOLE}},
        "together=True": {"w": half(0)},
    }
    for problem, value in problems.items():
        me.publish("w", value).result(WAIT)
        with pytest.raises(ConfigError, match=problem):
            list(me.hold("w").result(WAIT).items())
    me.publish("w", {"w": Slices([half(1), half(0)])}).result(WAIT)
    version = me.hold("w").result(WAIT)
    assert torch.equal(dict(version.items())["w"], WHOLE)
    for bad in (-1, 1.5, None):
        with pytest.raises(ConfigError, match="max_bytes"):
            version.items(max_bytes=bad)


def test_a_joined_copy_that_was_in_use_isnt_kept_as_a_spare(local_mesh):
    *publishers, reader = local_mesh.group("a", "a") + local_mesh.group("a")
    got = None
    for _ in range(4):
        publish_together(publishers, "w", [{"w": half(rank)} for rank in range(2)])
        got = reader.fetch("w", copy=False).result(WAIT)
    assert torch.equal(got.value["w"], WHOLE)
    until(lambda: len(reader.segments()) == 1)


def test_guests_that_join_for_each_sync_get_that_syncs_version(local_mesh):
    """The manual's recipe for verl does this."""
    ticket = local_mesh.invite(size=2)

    def sync(rank, step):
        with raymesh.join(ticket, rank=rank) as me:
            got = None
            if rank == 0:
                me.broadcast(me.publish("w", iter([("w", WHOLE + step)])).result(WAIT)).result(WAIT)
            else:
                least = me.broadcast(None).result(WAIT)
                with me.hold("w", min_version=least).result(WAIT) as version:
                    version.prefetch().result(WAIT)
                    got = dict(version.items())["w"]
            finished.wait(WAIT)
        return got

    finished = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        for step in range(3):
            assert torch.equal(list(pool.map(sync, range(2), [step] * 2))[1], WHOLE + step)
