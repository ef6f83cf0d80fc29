"""A call's arguments for many hosts, between real clients and the coordinator's core."""

import gc
from types import SimpleNamespace

import numpy
import pytest
import torch
from local_mesh import LocalMesh, results, run_on
from two_ends import MIB, block
from waiting import WAIT, until

from raymesh import RaymeshError, TransportError
from raymesh._control.core import leases
from raymesh._member.call_runner import CallRunner
from raymesh._member.call_server import CallServer
from raymesh._member.callee import Birth, callee_of
from raymesh._member.caller import Caller
from raymesh._member.courier import Courier
from raymesh._messages import MemberFacts
from raymesh._publishing.keeper import Keeper

MANY = 100


class Calls:
    """A driver, and two members on each of two other hosts."""

    def __init__(self):
        self.mesh = LocalMesh()
        self.mesh.invite()
        self.driver, self.members = self.mesh.driver, self.mesh.group("a", "a", "b", "b")
        self.caller = Caller("local", Courier(self.driver.endpoint, self.driver.service))
        self.instance = SimpleNamespace()
        self.callees = list(map(self._serve, self.members))

    def start(self, function, *args):
        packed = self.callees[0].pack(function, args, {}, elsewhere=MANY)
        return [callee.call(packed)[0] for callee in self.callees]

    def has_left_nothing(self):
        self.mesh.tick(0)
        holders = [me for me in self.mesh.members.values() if me.segments()]
        return not holders and not self.mesh.directory._keys

    def _serve(self, me):
        runner = run_on(me.main.loop, lambda: CallRunner(me.main))
        CallServer(Courier(me.endpoint, me.service), runner, me.main).instance = self.instance
        facts = MemberFacts("local", me.address, "node", 0, None, me.endpoint.local.address.port)
        return callee_of(facts, Birth(object, None, self.caller))


@pytest.fixture
def calls():
    calls = Calls()
    gc.disable()
    yield calls
    gc.enable()
    calls.caller.close(TransportError("the test is over"))
    calls.mesh.close()


def test_they_reach_each_host_once_and_are_each_members_own(calls):
    def use(_, array, tensor, text, buffer):
        array += 1
        buffer.append(0)
        return int(array.sum()), len(tensor.resize_(3 * MIB)), text.count(b"t"), len(buffer)

    array = block(1, 4 * MIB)
    pending = calls.start(use, array, torch.ones(MIB), b"t" * MIB, bytearray(MIB))
    array[:] = 0
    assert results(pending) == [(8 * MIB, 3 * MIB, MIB, MIB + 1)] * 4
    assert sum(me.received() for me in calls.members) == pytest.approx(2 * 10 * MIB, rel=0.05)
    until(calls.has_left_nothing)


def test_an_array_that_a_member_keeps_outlasts_its_call(calls):
    kept = calls.instance.kept = []
    for fill in range(3):
        results(
            calls.start(lambda instance, array: instance.kept.append(array), block(fill, 2 * MIB))
        )
    until(calls.has_left_nothing)
    assert [set(numpy.unique(each)) for each in kept] == [{0}] * 4 + [{1}] * 4 + [{2}] * 4


def test_a_cancelled_call_leaves_them_to_the_others_and_holds_up_no_later_one(calls):
    for fill in range(6):
        first, *others = calls.start(lambda _, array: int(array[-1]), block(fill, 2 * MIB))
        first.cancel()
        assert results(others) == [fill] * 3
    assert results(calls.start(lambda _: 7)) == [7] * 4
    until(calls.has_left_nothing)


def test_a_host_without_room_for_them_fails_the_call_with_the_cause(calls, monkeypatch):
    async def refuse(*_):
        raise MemoryError("no room on this host")

    monkeypatch.setattr(Keeper, "_fill", refuse)
    for call in calls.start(lambda *_: None, block(1, 2 * MIB)):
        with pytest.raises(RaymeshError, match="no room on this host"):
            call.result(WAIT)
    assert results(calls.start(lambda _: 7)) == [7] * 4


def test_they_go_with_their_driver(calls):
    packed = calls.callees[0].pack(lambda *_: None, (block(1, 2 * MIB),), {}, elsewhere=MANY)
    calls.callees[0].call(packed)[0].result(WAIT)
    assert len(calls.mesh.status().published) == 1
    state = calls.mesh.state
    calls.mesh.run(lambda: leases.remove_driver(state, state.drivers[calls.driver.id], "it died"))
    calls.driver.stop()
    until(calls.has_left_nothing)
