"""The core against a model of Ray. The `coordinator_histories` benchmark runs many more seeds."""

import inspect
import re
import textwrap

import pytest
from simulator import ray_model
from simulator.history import History, HistoryFailed, run_history
from simulator.uniform_cluster import start_uniform_cluster
from simulator.world import World

from raymesh import Scale
from raymesh._control.core import blocks, dispatch, guests, members, nodes, offers, ports, scaler
from raymesh._control.core.events import Attach
from raymesh._control.core.instructions import RemoveBlock
from raymesh._messages import FindPorts
from raymesh._publishing.keys import KeyRecord
from raymesh._publishing.versions import VersionRecord
from raymesh._queues.lines import Line
from raymesh._queues.matcher import Matcher
from raymesh._queues.protocol import Relist
from raymesh._scaling import allocate


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_histories_keep_the_rules_and_settle(first):
    assert all(run_history(seed) for seed in range(first, first + 50))


RARE = {
    "a rank retracts two parts before the first is announced": 4331,
    "the loss of the last reader ends an unpublish": 5219,
}
"""A change to what the simulator draws gives these seeds other histories."""


@pytest.mark.parametrize("case", RARE)
def test_a_rare_history_keeps_the_rules_and_settles(case):
    assert run_history(RARE[case])


def test_a_driver_that_was_given_up_cant_attach_again():
    world = World(seed=0)
    _, driver, _ = start_uniform_cluster(world, 1)
    paused = driver.models.add()
    world.run(1)
    paused.pause(10)
    paused.presence.end()
    answers = []
    world.observers.append(lambda event, out: type(event) is Attach and answers.extend(out))
    world.run(15)
    assert [each.outcome for each in answers] == [False]
    assert [*world.state.drivers] == [driver.id]


def test_a_rendezvous_doesnt_wait_for_a_hung_agent_on_a_draining_node():
    world = World(seed=0)
    ray, driver, (node,) = start_uniform_cluster(world, 1)
    group = driver.spawn(Scale(2), None)
    world.run(5)
    driver.models.processes.agents[world.state.nodes[node.id].agent].stopped = True
    ray.drain(node, None)
    answers = []
    world.ask(group.ranks[0].id, FindPorts([each.id for each in group.ranks]), answers.append)
    world.run(10)
    assert "is draining, and can't start an agent" in str(*answers)
    assert len(world.state.members) == 2


def test_a_seed_gives_the_same_history_again():
    def told(seed):
        history = History(seed)
        history.run()
        return [(time, type(event), len(out or ())) for time, event, out in history.log]

    assert told(7) == told(7) != told(8)


Allocation = allocate._Allocation
BUGS = {
    "a slot is given twice": (offers.update, "islice(spare.values()", "islice(offered.values()"),
    "a minimum was taken": (Allocation.__init__, "guaranteed < claim.scale.min", "False"),
    "of no lower priority": (Allocation._protect, ">= priority", "> priority"),
    "denied its priority": (Allocation._protect, ">= priority", ">= 0"),
    "without their grace": (scaler._revoke, " + lease.scale.grace", ""),
    "closed node|node is going": (nodes._drain, "node.draining = True", "pass"),
    "two members share a node": (blocks._set_usable, "!= key:", "is None:"),
    "a healthy node is given up": (nodes.on_heartbeat, "= now, False,", "= 0, False,"),
    "group is leaked": (blocks.release, "state.emit(RemoveBlock(block.id))", "pass"),
    "outlives its group": (dispatch._from_driver, "leases.remove(state, ", "(state, "),
    "nobody answers": (members.lose, "ports.abort(state, lease, key, ", "(state, lease, key, "),
    "share a port": (ports.on_found, "place in search.taken", "False"),
    "sent to nothing": (VersionRecord.forget, "self.lost[rank] = reason", "pass"),
    "never settles": (scaler._agreed, "<= left", "< left"),
    "goes while it is read": (VersionRecord.is_in_use, "bool(self.reads) or ", ""),
    "two takes": (Matcher._match, "del queue.puts[put], ", "del "),
    "oldest doesn't go first": (Line.insert, "if not is_newest:", "if False:"),
    "wait for each other": (Matcher._handle, "= message.producers", "= message.producers; return"),
    "isn't contested": (Matcher._match, "not all(", "all("),
    "matched after its end": (Matcher._inherit, "put.member = heir", "pass"),
    "retracted part is listed": (KeyRecord.is_idle.fget, " or self.retracted", ""),
    "a rank is given twice": (guests.arrive, "rival is not None", "False"),
    "generation doesn't rise": (guests._begin_generation, "generation += 1", "generation = 0"),
    "two generations": (guests._begin_generation, "earlier.lost is None", "False"),
    "a healthy guest is lost": (dispatch._from_guest, "guest.heard_at = state.now", "pass"),
    "that is gone is kept": (guests.check, "lose(state, guest, ", "(state, guest, "),
    "version is leaked": (KeyRecord.on_lost, "self.users.discard(member)", "pass"),
}


FIRST_SEEDS = {
    "denied its priority": 124,
    "without their grace": 30,
    "closed node|node is going": 12,
    "two members share a node": 54,
    "nobody answers": 28,
    "share a port": 17,
    "sent to nothing": 57,
    "goes while it is read": 29,
    "oldest doesn't go first": 53,
    "wait for each other": 153,
    "isn't contested": 73,
    "matched after its end": 23,
    "retracted part is listed": 963,
    "generation doesn't rise": 13,
    "two generations": 13,
    "that is gone is kept": 13,
}
"""These only save time. A change to what the simulator draws gives them other histories."""


def failures(seeds):
    for seed in seeds:
        try:
            run_history(seed)
        except HistoryFailed as failure:
            yield seed, failure


@pytest.mark.parametrize("finding", BUGS)
def test_a_planted_bug_is_found_and_shown_with_its_seed_and_events(finding, monkeypatch):
    function, right, wrong = BUGS[finding]
    source = textwrap.dedent(inspect.getsource(function)).removeprefix("@property\n")
    assert source.count(right) == 1
    planted = {}
    exec(source.replace(right, wrong), function.__globals__, planted)
    monkeypatch.setattr(function, "__code__", planted[function.__name__].__code__)
    found = failures([FIRST_SEEDS.get(finding, 0), *range(3000)])
    seed, failure = next(each for each in found if re.search(finding, str(each[1].__cause__)))
    assert all(each in str(failure) for each in ("== spawn", "-> ", f"seed {seed} failed"))


def test_groups_wait_their_turn_when_ray_places_slowly(monkeypatch):
    monkeypatch.setattr(ray_model, "_PLACING_SECONDS", 0.02)
    world = World(seed=0)
    _, driver, _ = start_uniform_cluster(world, 400)
    instructed = []
    world.observers.append(lambda _, instructions: instructed.extend(instructions))
    groups = [driver.spawn(Scale(5, 20), 1.0) for _ in range(80)]
    world.run(60)
    assert not [each for each in instructed if isinstance(each, RemoveBlock)]
    assert [len(group.ranks) for group in groups] == [20] * 80


@pytest.mark.parametrize(
    ("module", "name"),
    [(offers, "update"), (scaler, "allocate"), (members, "join"), (blocks, "_add_slot")],
)
def test_an_exception_in_the_core_fails_its_lease_and_no_other(module, name, monkeypatch):
    world = World(seed=0)
    world.survives_exceptions = True
    _, driver, _ = start_uniform_cluster(world, 2)
    older = driver.spawn(Scale(2), 1.0)
    world.run(5)
    ranks, original = list(older.ranks), getattr(module, name)

    def broken(*arguments):
        named = [getattr(each, "lease", each) for each in arguments]
        claims = [claim for each in arguments if isinstance(each, list) for claim in each]
        if any(
            bad.id in (each, getattr(each, "id", 0), getattr(each, "name", 0))
            for each in named + claims
        ):
            raise ZeroDivisionError("a bug")
        return original(*arguments)

    monkeypatch.setattr(module, name, broken)
    bad, newer = driver.spawn(Scale(1), 1.0), driver.spawn(Scale(2), 1.0)
    world.run(15)
    assert "ZeroDivisionError('a bug')" in str(bad.refusal)
    assert older.ranks == ranks and len(newer.ranks) == 2
    assert all(each.process.alive for each in older.ranks + newer.ranks)
    assert len(driver.models.ray.groups) == len(world.state.blocks) == 2


def test_a_report_that_makes_the_core_fail_doesnt_end_one_life_after_another():
    world = World(seed=0)
    world.survives_exceptions = True
    _, driver, _ = start_uniform_cluster(world, 1)
    good, bad = driver.spawn(Scale(1), 1.0), driver.spawn(Scale(1), 1.0)
    world.run(5)
    bad.ranks[0].report = lambda: [Relist(0, (None,))]
    driver.pause(20)
    world.kill_coordinator()
    world.run(40)
    assert world.life < 4 and "AttributeError" in str(bad.refusal)
    assert [*world.state.members] == [good.ranks[0].id]
