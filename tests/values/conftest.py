import itertools

import pytest
from local_commits import commit, restore, without
from waiting import WAIT

from raymesh._values.copies import value_of
from raymesh._values.split import splitter


@pytest.fixture(
    params=["recv", "carried", "fetch near", "fetch far", "restore near", "restore far"]
)
def deliver(request):
    """`deliver(value, into)` by each way in which a value comes, and the result."""
    numbers = itertools.count(1)

    def by_recv(value, into=None):
        tag = next(numbers)
        ends.send(value, tag=tag)
        return ends.recv(into=into, tag=tag).result(WAIT)

    def as_a_small_broadcast(value, into=None):
        packed, target = splitter()(value), None if into is None else splitter()(into, filling=True)
        return value_of(packed.head, packed.carried(), "cpu", target)

    def by_fetch(value, into=None):
        ranks[0].publish("w", value).result(WAIT)
        return ranks[1].fetch("w", into=into).result(WAIT).value

    def by_restore(value, into=None):
        state = commit(ranks, [value, value], next(numbers))
        return restore(ranks[1], without(state, ranks[1]), into, rank=1)

    if request.param == "carried":
        return as_a_small_broadcast
    if request.param == "recv":
        ends = request.getfixturevalue("ends")
        return by_recv
    ranks = request.getfixturevalue("local_mesh").group("a", "b" if "far" in request.param else "a")
    return by_fetch if "fetch" in request.param else by_restore
