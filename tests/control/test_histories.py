"""The core against a model of Ray. The `coordinator_histories` benchmark runs many more seeds."""

import inspect
import textwrap

import pytest
from simulator import ray_model
from simulator.history import History, HistoryFailed, run_history
from simulator.uniform_cluster import start_uniform_cluster
from simulator.world import World

from raymesh import Scale
from raymesh._control.core import blocks, leases, members, nodes, offers, rendezvous, scaler
from raymesh._control.core.instructions import RemoveBlock
from raymesh._publishing.versions import VersionRecord
from raymesh._scaling import allocate


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_histories_keep_the_rules_and_settle(first):
    assert all(run_history(seed) for seed in range(first, first + 50))


RARE = {
    "a driver that was given up attaches again": 4682,
    "a rendezvous waits for a hung agent on a draining node": 19999,
    "a placement shows that a stranger is elsewhere": 43283,
    "a stranger is on a draining node": 64056,
    "a publisher dies before its roster arrives": 43631,
}
"""A change to what the simulator draws gives these seeds other histories."""


@pytest.mark.parametrize("case", RARE)
def test_a_rare_history_keeps_the_rules_and_settles(case):
    assert run_history(RARE[case])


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
    "outlives its group": (leases.request, " or asked.lease in state.ended_leases", ""),
    "nobody answers": (members.lose, "rendezvous.abort(state, lease, lease.loss)", "pass"),
    "port held": (rendezvous._ready, "if _release_port(state, each):", "if False:"),
    "sent to nothing": (VersionRecord.forget, "self.lost[rank] = reason", "pass"),
    "never settles": (scaler._agreed, "<= left", "< left"),
}


@pytest.mark.parametrize("finding", BUGS)
def test_a_planted_bug_is_found_and_shown_with_its_seed_and_events(finding, monkeypatch):
    function, right, wrong = BUGS[finding]
    source, planted = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(right) == 1
    exec(source.replace(right, wrong), function.__globals__, planted)
    monkeypatch.setattr(function, "__code__", planted[function.__name__].__code__)
    with pytest.raises(HistoryFailed, match=rf"(?s)== .*-> .*seed \d+ failed .*({finding})"):
        for seed in range(1000):
            run_history(seed)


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
