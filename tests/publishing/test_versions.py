"""Whole versions, calls that ranks make together, and the memory that versions take."""

import itertools
import os
import random
import threading
import time
from functools import partial

import numpy
import pytest
from local_mesh import failures, publish_together, results
from waiting import WAIT, until

from raymesh import ConfigError, MemberLostError, RaymeshError, Slice
from raymesh._future import ignore_failure
from raymesh._publishing import filling
from raymesh._publishing import publisher as publishing_steps
from raymesh._values import plan

HALF = 200_000  # Large enough to be shared.
either_host = pytest.mark.parametrize("host", ["a", "b"], ids=["near", "far"])


def half(rank, fill):
    return {"w": Slice(numpy.full(HALF, fill), (rank * HALF,), (2 * HALF,)), "step": fill}


def publish(trainers, fill):
    return publish_together(trainers, "w", [half(rank, fill) for rank in (0, 1)])


def fills(got):
    return {got.value["step"], *numpy.unique(getattr(got.value["w"], "tensor", got.value["w"]))}


def waiting_calls(ranks):
    table = ranks[0].client.membership.service.table
    return sum(len(each.replies) for each in list(table.open.values()))


def test_no_reader_and_no_group_sees_a_mix_while_versions_race(local_mesh):
    trainers, engine, loner = (local_mesh.group(*hosts) for hosts in ("ab", "bcc", "c"))
    publishing = threading.Thread(target=lambda: [publish(trainers, n) for n in range(1, 61)])
    publishing.start()
    intos, version = [half(rank % 2, 0) for rank in range(3)], 0
    while version < 60:
        alone = loner[0].fetch("w", copy=False)
        calls = zip(engine, intos, strict=True)
        got = results(me.fetch("w", into=into, together=True) for me, into in calls)
        (version,) = {each.version for each in got}
        assert all(fills(each) == {each.version} for each in [*got, alone.result(WAIT)])
    publishing.join()


def test_a_version_appears_only_once_every_part_is_in(local_mesh):
    trainers, (reader,) = local_mesh.group("a", "b"), local_mesh.group("a")
    publish(trainers, 1)
    early = [trainers[0].publish("w", half(0, fill), together=True) for fill in (2, 3)]
    until(lambda: waiting_calls(trainers) == 1)
    assert fills(reader.fetch("w").result(WAIT)) == {1} and not early[0].done()
    for fill, call in zip((2, 3), early, strict=True):
        assert trainers[1].publish("w", half(1, fill), together=True).result(WAIT) == fill
        assert call.result(WAIT) == fill and fills(reader.fetch("w").result(WAIT)) == {fill}


def test_a_publisher_that_dies_with_its_part_in_makes_no_version(local_mesh, monkeypatch):
    monkeypatch.setattr(publishing_steps, "_FRESH_SECONDS", 0.0)
    trainers, (reader, late) = local_mesh.group("a", "b"), local_mesh.group("c", "d")
    publish(trainers, 1)
    reader.fetch("w").result(WAIT)
    ignore_failure(trainers[1].publish("w", half(1, 2), together=True))
    until(lambda: waiting_calls(trainers) == 1)
    trainers[1].stop()  # The directory doesn't know yet.
    surviving = trainers[0].publish("w", half(0, 2), together=True)
    columns = {"w": Slice(numpy.zeros(10, int), (HALF - 5,), (2 * HALF,))}
    assert fills(late.fetch("w", into=columns).result(WAIT)) == {1}  # From the reader's copy.
    local_mesh.lose(trainers[1])
    with pytest.raises(MemberLostError, match="rank 1"):
        surviving.result(WAIT)
    assert fills(late.fetch("w").result(WAIT)) == {1}


def test_a_cancelled_publish_fails_its_round_and_is_never_paired_with_the_next(local_mesh):
    trainers = local_mesh.group("a", "a")
    assert trainers[0].publish("w", half(0, 1), together=True).cancel()
    second = trainers[0].publish("w", half(0, 2), together=True)
    until(lambda: trainers[0].client.membership.service.table.failed)
    with pytest.raises(RaymeshError, match="rank 0 failed: it was cancelled"):
        trainers[1].publish("w", half(1, 1), together=True).result(WAIT)
    assert results([second, trainers[1].publish("w", half(1, 2), together=True)]) == [1, 1]
    assert fills(trainers[1].fetch("w").result(WAIT)) == {2}


def test_a_group_waits_for_the_highest_min_version_and_fails_with_a_lost_rank(local_mesh):
    trainers, engine = local_mesh.group("a", "a"), local_mesh.group("a", "b")
    publish(trainers, 1)
    calls = [me.fetch("w", min_version=1 + rank, together=True) for rank, me in enumerate(engine)]
    until(lambda: waiting_calls(engine) == 2)
    publish(trainers, 2)
    assert [got.version for got in results(calls)] == [2, 2]
    waiting = engine[0].fetch("w", into=half(0, 0), together=True)
    local_mesh.lose(engine[1])
    with pytest.raises(MemberLostError, match=r"rank 1.*`into` was not touched"):
        waiting.result(WAIT)


@pytest.mark.parametrize("shrinking", [True, False])
def test_a_missing_piece_waits_after_a_shrink_and_fails_after_a_loss(local_mesh, shrinking):
    trainers, (reader,) = local_mesh.group("a", "b"), local_mesh.group("c")
    publish(trainers, 1)
    local_mesh.lose(trainers[1], shrinking=shrinking)
    assert fills(reader.fetch("w", into=half(0, 0)).result(WAIT)) == {1}
    into = half(1, 0)
    fetching = reader.fetch("w", into=into)
    if shrinking:
        until(lambda: local_mesh.directory._keys["w"].waiting)
        trainers[0].publish("w", {"w": numpy.full(2 * HALF, 2), "step": 2}).result(WAIT)
        assert fills(fetching.result(WAIT)) == {2}
    else:
        with pytest.raises(MemberLostError, match=r"version 1 of 'w'.*`into` was not touched"):
            fetching.result(WAIT)
        assert not into["w"].tensor.any()


def test_a_fetch_that_fails_as_it_writes_says_so_on_each_rank(local_mesh, monkeypatch):
    ranks = local_mesh.group("a", "a")
    ranks[0].publish("w", numpy.ones(6_000_000)).result(WAIT)
    make_moves, intos = filling.make_moves, [numpy.zeros(6_000_000) for _ in ranks]

    def fail_on_rank_0(window, sources, targets, leaves):
        if leaves[0] is intos[0] and window[0].target.offset:
            until(intos[1].all)
            raise RuntimeError("a device is out of memory")
        make_moves(window, sources, targets, leaves)

    monkeypatch.setattr(filling, "make_moves", fail_on_rank_0)
    calls = zip(ranks, intos, strict=True)
    own, other = map(
        str, failures(partial(me.fetch, "w", into=i, together=True) for me, i in calls)
    )
    assert "out of memory" in own and own.endswith("`into` may be partly written.")
    assert "out of memory" in other and other.endswith("`into` holds all of version 1.")


@pytest.mark.parametrize("size", [1, 2])
def test_a_cancelled_fetch_leaves_every_rank_all_old_or_all_new(local_mesh, size, capfd):
    ranks, chance = local_mesh.group(*"ab"[:size]), random.Random(size)
    intos = [{"w": numpy.zeros(2_500_000, int)} for _ in ranks]
    for fill in range(1, 41):
        ranks[0].publish("w", {"w": numpy.full(2_500_000, fill)}).result(WAIT)
        began = time.monotonic()
        calls = zip(ranks, intos, strict=True)
        calls = [ignore_failure(me.fetch("w", into=into, together=True)) for me, into in calls]
        if fill % 10 == 1:  # So that the cancellations below fall anywhere within a fetch.
            results(calls)
            duration = time.monotonic() - began
        for call in chance.sample(calls, size):
            time.sleep(chance.random() * duration / size)
            call.cancel()
        assert len({*itertools.chain(*(numpy.unique(into["w"][::999]) for into in intos))}) == 1
        for into in intos:
            into["w"][:] = 0
    results(me.fetch("w", together=True) for me in ranks)
    assert not any(into["w"].any() for into in intos) and "failed" not in capfd.readouterr().err


def test_a_fetch_of_nothing_tells_the_newest_version(local_mesh):
    trainers, engine = local_mesh.group("a", "a"), local_mesh.group("b", "b")
    publish(trainers, 1)
    got = results(me.fetch("w", into={}, partial=True, together=True) for me in engine)
    assert [(each.version, each.value) for each in got] == [(1, {"step": 1})] * 2
    assert sum(me.received() for me in engine) < 10_000


@either_host
def test_mapped_tensors_stay_as_they_were_and_keep_their_writes(local_mesh, host):
    (publisher,), readers = local_mesh.group("a"), local_mesh.group(host, host)
    publisher.publish("w", numpy.full(HALF, 1)).result(WAIT)
    written, kept = (got.value for got in results(me.fetch("w", copy=False) for me in readers))
    written[:] = -1
    assert set(readers[0].fetch("w").result(WAIT).value) == {1}
    for fill in range(2, 7):
        publisher.publish("w", numpy.full(HALF, fill)).result(WAIT)
        assert {got.value[-1] for got in results(me.fetch("w", copy=False) for me in readers)} == {
            fill
        }
    publisher.service.unpublish("w").result(WAIT)
    local_mesh.lose(publisher)
    assert set(written) == {-1} and set(kept) == {1}
    assert sum(me.received() for me in readers) < (8 * HALF + 10_000) * (1 if host == "a" else 7)
    with pytest.raises(ConfigError, match="takes no `into`"):
        readers[0].fetch("w", into=kept, copy=False)


@pytest.mark.parametrize("copy", [True, False])
def test_a_host_reuses_two_snapshots_and_the_plans(local_mesh, monkeypatch, copy):
    (publisher,), readers = local_mesh.group("a"), local_mesh.group(*"abb")
    seen, directory = {"a": set(), "b": set()}, local_mesh.directory
    for fill in range(30):
        publisher.publish("w", {"w": numpy.full(HALF, fill), "step": fill}).result(WAIT)
        for me in readers[:: 1 if fill % 2 else -1]:
            assert fills(me.fetch("w", copy=copy).result(WAIT)) == {fill}
        until(lambda: len(directory._keys["w"].versions) == 1 and not directory._keys["w"].reads)
        local_mesh.settle()
        for me in (publisher, *readers):
            seen[me.service.state.host] |= me.segments()
        if fill == 2:
            monkeypatch.setattr(plan, "cover", None)
    assert len(seen["a"]) == 2 and len(seen["b"]) <= 2


def test_unpublish_frees_a_key_once_its_readers_are_done(local_mesh, monkeypatch):
    trainers, readers = local_mesh.group("a", "a"), local_mesh.group("a", "b")
    for fill in (1, 2):
        publish(trainers, fill)
        results(me.fetch("w") for me in readers)
    make_moves, writing, gate = filling.make_moves, threading.Event(), threading.Event()
    monkeypatch.setattr(
        filling, "make_moves", lambda *a: (writing.set(), gate.wait(WAIT), make_moves(*a))
    )
    reading, segments = readers[0].fetch("w"), [*trainers[0].service.state.store._segments.values()]
    assert writing.wait(WAIT)
    freeing = readers[1].service.unpublish("w")
    until(lambda: not list(local_mesh.directory.report()))
    waiting = readers[1].fetch("w")
    assert not freeing.done()
    gate.set()
    assert fills(reading.result(WAIT)) == {2} and freeing.result(WAIT) is None
    assert not any(me.segments() for me in trainers + readers)
    assert [os.fstat(each.descriptor).st_blocks * 512 < 8 * HALF / 10 for each in segments] == [
        True
    ] * 2
    until(lambda: not any(readers[0].service.state.neighbours._mapped.values()))
    assert publish(trainers, 3) == 3 and fills(waiting.result(WAIT)) == {3}
    assert readers[0].service.unpublish("never published").result(WAIT) is None
