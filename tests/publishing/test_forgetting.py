"""Keys, plans, snapshots and descriptors go when nothing can use them any more."""

import os
import resource

import numpy
import pytest
from local_mesh import failures, results
from waiting import WAIT, until

from raymesh import MemberLostError

LARGE = 150_000  # Large enough to be shared.


def records(mesh):
    mesh.tick(0)
    mesh.settle()
    return set(mesh.directory._keys)


def planned(members):
    return {key for me in members for key in me.service.state.plans._keys}


def test_an_unpublished_key_leaves_only_its_number(local_mesh):
    members = local_mesh.group("a", "b")
    for version in (1, 2):
        assert members[0].publish("w", numpy.full(LARGE, version)).result(WAIT) == version
        assert members[1].fetch("w").result(WAIT).value[-1] == version
        members[1].service.unpublish("w").result(WAIT)
        until(lambda: not records(local_mesh))
        assert not planned(members) and not local_mesh.directory._documents


def test_a_key_that_never_had_a_version_leaves_nothing(local_mesh):
    members = local_mesh.group("a", "b")
    fetching = members[0].fetch("only fetched", into=numpy.zeros(3))
    until(lambda: records(local_mesh) == {"only fetched"})
    fetching.cancel()
    failures(
        lambda me=me: me.publish("refused", numpy.zeros(me.address.rank), together=True)
        for me in members
    )
    members[0].service.unpublish("unknown").result(WAIT)
    until(lambda: not records(local_mesh) and not planned(members))
    assert not local_mesh.directory._last_numbers


@pytest.mark.parametrize("end", ["lost", "left", "closed"])
def test_a_transient_key_goes_with_its_publisher(local_mesh, end):
    (source,), readers = local_mesh.group("a"), local_mesh.group("a", "b")
    source.service.publish("w", numpy.ones(LARGE), transient=True).result(WAIT)
    results(me.fetch("w") for me in readers)
    assert readers[1].segments()
    if end == "closed":
        local_mesh.run(lambda: local_mesh.directory.on_closed(source.address.group, "closed"))
    else:
        local_mesh.lose(source, shrinking=end == "left")
    until(lambda: not records(local_mesh))
    assert not any(me.segments() for me in local_mesh.members.values()) and not planned(readers)
    assert not local_mesh.directory._last_numbers
    assert readers[0].service.publish("w", 2, transient=True).result(WAIT) == 2


def test_a_version_that_nobody_holds_keeps_only_its_loss(local_mesh):
    (source,), (reader,) = local_mesh.group("a"), local_mesh.group("a")
    source.publish("w", numpy.ones(LARGE)).result(WAIT)
    reader.fetch("w").result(WAIT)
    local_mesh.lose(source)
    until(lambda: records(local_mesh) and not local_mesh.directory._documents)
    local_mesh.run(lambda: local_mesh.directory.on_closed(source.address.group, "closed"))
    assert not planned([reader])
    with pytest.raises(MemberLostError, match="version 1 of 'w'"):
        reader.fetch("w").result(WAIT)
    waiting = reader.fetch("w", min_version=2)
    until(lambda: local_mesh.directory._keys["w"].waiting or waiting.done())
    reader.publish("w", "again").result(WAIT)
    assert waiting.result(WAIT).value == "again"


@pytest.mark.parametrize("copy", [True, False])
def test_many_keys_leave_descriptors_for_everything_else(local_mesh, copy):
    source, reader = local_mesh.group("a", "a")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    before = set(os.listdir("/proc/self/fd"))
    in_use = len(before)
    resource.setrlimit(resource.RLIMIT_NOFILE, ((in_use + 40) * 4 // 3, limits[1]))
    try:
        values = []
        for number in range(30):
            source.publish(str(number), numpy.full(LARGE, number)).result(WAIT)
            values.append(reader.fetch(str(number), copy=copy).result(WAIT).value)
        # The limit is on a descriptor's number, and earlier tests may have left higher ones.
        assert max(map(int, set(os.listdir("/proc/self/fd")) - before)) < in_use + 50
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [set(value[::1000]) for value in values] == [{number} for number in range(30)]
