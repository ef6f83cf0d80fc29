"""`publish` and `fetch` on Ray, on one host. tests/publishing has the rest."""

import os
import signal
import time
from copy import deepcopy
from pathlib import Path

import numpy
import pytest
import ray
from waiting import WAIT, until

import raymesh
from raymesh import ConfigError, MemberError, MemberLostError, Scale, Slice

SMALL, LARGE = 9, 300_000  # Readers pull the one, and map the other.
either_size = pytest.mark.parametrize("size", [SMALL, LARGE])


@pytest.fixture(scope="module")
def group(mesh):
    with mesh.spawn(object, scale=3).result(WAIT) as group:
        yield group


@pytest.fixture
def key(request):
    """Keys are mesh-wide, so each test has its own."""
    return request.node.name


def value_of(fill, size=LARGE):
    return {"a": numpy.full(size, fill), "b": numpy.full(3, fill)}


def publish(_, key, fill, size=LARGE):
    return raymesh.context().publish(key, value_of(fill, size))


async def fetch(_, key, **options):
    got = await raymesh.context().fetch(key, **options)
    return got.version, {*numpy.unique(got.value["a"]), *numpy.unique(got.value["b"])}


def shared_memory(member):
    lines = Path(f"/proc/{member.pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:raymesh" in line}


@either_size
def test_a_keys_versions_rise_whoever_publishes_and_all_get_the_newest(group, key, size):
    for version, rank in enumerate((0, 0, 2, 1), start=1):
        assert group[rank].call(publish, key, 10 * version, size).result(WAIT) == version
        assert group.call(fetch, key).result(WAIT) == [(version, {10 * version})] * 3
    assert group[0].call(publish, f"another {key}", 0, size).result(WAIT) == 1
    assert sorted(group.call(publish, key, 7, size).result(WAIT)) == [5, 6, 7]
    assert group.call(fetch, key, min_version=2).result(WAIT) == [(7, {7})] * 3


def test_a_fetch_waits_for_its_version(group, key):
    first, third = group[1].call(fetch, key), group[1].call(fetch, key, min_version=3)
    group[1].call(id).result(WAIT)  # Calls start in order.
    assert not first.done()
    group[0].call(publish, key, 1).result(WAIT)
    assert first.result(WAIT) == (1, {1})
    group[0].call(publish, key, 2).result(WAIT)
    assert group[1].call(fetch, key).result(WAIT) == (2, {2}) and not third.done()
    group[0].call(publish, key, 3).result(WAIT)
    assert third.result(WAIT) == (3, {3})


@either_size
def test_no_write_of_the_publisher_or_a_reader_reaches_a_version(group, key, size):
    def publish_and_overwrite(_):
        value = value_of(1, size)
        publishing = raymesh.context().publish(key, value)
        value["a"][:] = -1
        return publishing.result()

    def fetch_and_overwrite(_):
        raymesh.context().fetch(key).result().value["a"][:] = -2

    group[0].call(publish_and_overwrite).result(WAIT)
    group.call(fetch_and_overwrite).result(WAIT)
    assert group.call(fetch, key).result(WAIT) == [(1, {1})] * 3


def test_a_fetched_value_outlasts_later_versions(group, key):
    def keep_the_first(_):
        me = raymesh.context()
        kept = me.fetch(key).result()
        me.send(None, to=0, tag=key).result()
        me.fetch(key, min_version=5).result()
        return kept.version, set(numpy.unique(kept.value["a"]))

    def publish_five(_):
        publish(_, key, 1).result()
        raymesh.context().recv(1, tag=key).result()
        for fill in range(2, 6):
            publish(_, key, fill).result()

    keeping = group[1].call(keep_the_first)
    group[0].call(publish_five).result(WAIT)
    assert keeping.result(WAIT) == (1, {1})


@pytest.mark.parametrize("value", [None, {"step": 3, "name": "policy"}])
def test_a_value_needs_no_tensor(group, key, value):
    group[0].call(lambda _: raymesh.context().publish(key, value)).result(WAIT)
    fetched = group.call(lambda _: raymesh.context().fetch(key)).result(WAIT)
    assert fetched == [raymesh.Published(value, 1)] * 3


@either_size
def test_into_is_filled_in_place(group, key, size):
    async def fill(_):
        into = {"a": numpy.zeros(2 * size, int)[::2], "b": numpy.zeros(3, int)}
        got = await raymesh.context().fetch(key, into=into)
        return got.value is into, {*into["a"].tolist(), *into["b"].tolist()}

    group[0].call(publish, key, 4, size).result(WAIT)
    assert group.call(fill).result(WAIT) == [(True, {4})] * 3


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    "changes",
    [{"b": numpy.zeros(4, int)}, {"b": numpy.zeros(3, float)}, {"b": None}],
    ids=["shape", "dtype", "missing"],
)
def test_a_mismatch_names_its_place_and_spoils_no_later_fetch(group, key, rank, changes):
    group[0].call(publish, key, 4).result(WAIT)
    with pytest.raises(ConfigError, match=r"\['b'\]"):
        # Copied, since arrays that come through Ray are read-only.
        group[rank].call(lambda _: fetch(_, key, into=value_of(0) | deepcopy(changes))).result(WAIT)
    assert group[rank].call(lambda _: fetch(_, key, into=value_of(0))).result(WAIT) == (1, {4})


def test_a_cancelled_fetch_writes_nothing_later(group, key):
    async def cancel_then_fetch(_):
        abandoned = value_of(0)
        waiting = raymesh.context().fetch(key, into=abandoned)
        await raymesh.context().route(0)  # Gives it time to begin its wait.
        assert waiting.cancel()
        await publish(_, key, 1)
        return await fetch(_, key), abandoned["a"].any()

    assert group[1].call(cancel_then_fetch).result(WAIT) == ((1, {1}), False)


def test_bad_arguments_raise_at_the_call(group):
    def attempt(_):
        me = raymesh.context()
        for bad in ("", 5, None, "k" * 1025):
            with pytest.raises(ConfigError, match="key"):
                me.publish(bad, 1)
            with pytest.raises(ConfigError, match="key"):
                me.fetch(bad)
        for bad in (1.5, "2", True):
            with pytest.raises(ConfigError, match="min_version"):
                me.fetch("key", min_version=bad)
        me.publish("k" * 1024, "long").result()
        return me.fetch("k" * 1024).result().value

    assert group[0].call(attempt).result(WAIT) == "long"


def test_readers_map_the_publishers_copy(group, key):
    before = shared_memory(group[0])
    group[0].call(publish, key, 1).result(WAIT)
    (copy,) = shared_memory(group[0]) - before
    group.call(fetch, key).result(WAIT)
    assert all(copy in shared_memory(member) for member in group)


def test_readers_get_whole_versions_and_only_the_newest_and_a_spare_stay(group, key):
    async def churn(_):
        into, version = value_of(0), 0
        while version < 40:
            if raymesh.context().rank == 0:
                version = await publish(_, key, version + 1)
            else:
                version, fills = await fetch(_, key, into=into, min_version=version + 1)
                assert fills == {version}

    before = {member: shared_memory(member) for member in group}
    group.call(churn).result(WAIT)
    until(lambda: all(len(shared_memory(member) - before[member]) <= 2 for member in group))


def test_tensors_arrive_as_in_a_message_and_freed_ones_are_refused(group, key):
    def round_trip(_):
        import torch

        me = raymesh.context()
        weight = torch.nn.Parameter(torch.rand(600, 1000, dtype=torch.bfloat16))
        me.publish(key, {"weight": weight, "tied": weight.detach().T}).result()
        got = me.fetch(key).result().value
        assert isinstance(got["weight"], torch.nn.Parameter) and torch.equal(got["weight"], weight)
        assert got["tied"].data_ptr() == got["weight"].data_ptr() != weight.data_ptr()

        freed = torch.zeros(8)
        freed.untyped_storage().resize_(0)
        with pytest.raises(ConfigError, match="freed"):
            me.publish(key, freed)
        into = torch.zeros(8)
        pending = me.fetch(key, into=into, min_version=2)
        into.untyped_storage().resize_(0)
        assert me.publish(key, torch.ones(8)).result() == 2
        with pytest.raises(ConfigError, match="freed"):
            pending.result()

    group[2].call(round_trip).result(WAIT)


def test_a_tensor_in_rays_object_store_is_refused_as_into(group, key):
    def fill(_, argument, stored):
        import torch

        me = raymesh.context()
        me.publish(key, torch.ones(LARGE, dtype=torch.float64)).result()
        for array in (argument, ray.get(stored)):
            with pytest.raises(ConfigError, match="read-only"):
                me.fetch(key, into=torch.from_numpy(array))
        return argument.max(), ray.get(stored).max()

    zeros = numpy.zeros(LARGE)
    assert group[2].call(fill, zeros, ray.put(zeros)).result(WAIT) == (0, 0)


def test_a_lost_publisher_fails_fetches_until_its_group_is_refreshed_or_closed(mesh, group, key):
    def kill(publisher, version):
        waiting = group[1].call(fetch, key, min_version=version + 1)
        os.kill(publisher.pid, signal.SIGKILL)
        for doomed in (
            lambda: waiting,
            lambda: group[1].call(fetch, key),
            lambda: group[2].call(fetch, key, min_version=version + 1),
        ):
            with pytest.raises(MemberLostError) as caught:
                doomed().result(WAIT)
            assert (caught.value.group, caught.value.rank) == ("publishers", 0)

    with mesh.spawn(object, scale=1, name="publishers").result(WAIT) as publishers:
        publishers.call(publish, key, 1).result(WAIT)
        assert group.call(fetch, key).result(WAIT) == [(1, {1})] * 3
        kill(publishers[0], 1)

        publishers = publishers.refresh().result(WAIT)
        waiting = group.call(fetch, key, min_version=2)
        group.call(id).result(WAIT)
        publishers.call(publish, key, 2).result(WAIT)
        assert waiting.result(WAIT) == [(2, {2})] * 3
        kill(publishers[0], 2)

    waiting = group.call(fetch, key, min_version=3)
    group.call(id).result(WAIT)
    group[0].call(publish, key, 3).result(WAIT)
    assert waiting.result(WAIT) == [(3, {3})] * 3


def publish_row(_, key, fill):
    me = raymesh.context()
    row = Slice(numpy.full((1, LARGE), fill), (me.rank, 0), (me.size, LARGE))
    return me.publish(key, {"a": row, "b": numpy.full(3, fill)}, together=True)


@pytest.mark.parametrize("ending", ["raises", "is cancelled"])
def test_what_a_failed_call_has_published_is_not_joined_with_the_next(group, key, ending):
    async def all_but_one(_):
        if raymesh.context().rank:
            publishing = publish_row(_, key, 1)
            await raymesh.context().send(None, 0, tag=key)
            return await publishing
        await raymesh.context().recv(1, tag=key)
        await raymesh.context().recv(2, tag=key)
        await raymesh.context().publish(f"{key} waits", None)
        if ending == "raises":
            raise KeyError("before its publish")
        await raymesh.context().fetch(f"{key} never")

    failing = group.call(all_but_one)
    group[0].call(lambda _: raymesh.context().fetch(f"{key} waits")).result(WAIT)
    if ending == "raises":
        with pytest.raises(MemberError, match="before its publish"):
            failing.result(WAIT)
    else:
        assert failing.cancel()
    assert group.call(publish_row, key, 2).result(WAIT) == [1] * 3
    assert group.call(fetch, key, together=True).result(WAIT) == [(1, {2})] * 3
    assert [each.result(WAIT) for each in [m.call(publish_row, key, 3) for m in group]] == [2] * 3


@either_size
def test_a_holder_serves_while_its_code_blocks_its_loop(group, key, size, tmp_path):
    async def publish_and_block(_):
        publishing = publish(_, key, 6, size)
        while not (tmp_path / "read").exists():
            time.sleep(0.01)
        return await publishing

    blocked = group[0].call(publish_and_block)
    assert group[1].call(fetch, key).result(WAIT) == (1, {6})
    (tmp_path / "read").touch()
    assert blocked.result(WAIT) == 1


def test_status_shows_a_key_until_it_is_unpublished(mesh, group, key):
    def shown():
        return [each for each in mesh.status().result(WAIT).published if each.key == key]

    before = {member: shared_memory(member) for member in group}
    for fill in (1, 2, 3):
        group.call(publish_row, key, fill).result(WAIT)
        group[fill // 2].call(fetch, key).result(WAIT)
    ranks = [f"{group.name}[{rank}]" for rank in range(3)]
    until(lambda: shown()[0].lag == {ranks[0]: 2, ranks[1]: 0})
    (status,) = shown()
    assert (status.version, status.nbytes, status.holders) == (3, 8 * (3 * LARGE + 3), (*ranks,))
    (row,) = [line for line in str(mesh.status().result(WAIT)).splitlines() if key in line]
    assert "6.9 MiB" in row and f"{ranks[0]}: 2" in row
    group[2].call(lambda _: raymesh.context().unpublish(key)).result(WAIT)
    assert not shown()
    until(lambda: all(shared_memory(member) <= before[member] for member in group))


def test_after_a_planned_shrink_a_fetch_waits_for_the_next_version(mesh, group, key):
    group.close()
    with mesh.spawn(object, scale=Scale(1, 2, cpus=2, priority=-1)).result(WAIT) as trainers:
        assert trainers.call(publish_row, key, 1).result(WAIT) == [1, 1]
        starting = mesh.spawn(object, scale=1)
        trainers = until(lambda: len(new := trainers.refresh().result(WAIT)) == 1 and new)
        with starting.result(WAIT) as readers:
            waiting = readers.call(fetch, key)
            readers.call(id).result(WAIT)
            assert trainers.call(publish_row, key, 2).result(WAIT) == [2]
            assert waiting.result(WAIT) == [(2, {2})]
