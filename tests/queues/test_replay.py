"""Values that a run has taken come again, with real clients and the real matcher, without Ray."""

import contextlib
import random

import numpy
import pytest
from local_mesh import restarting, run_on
from local_queues import hold_back
from two_ends import MIB, block
from waiting import WAIT, until

from raymesh import ConfigError
from raymesh._queues import borrower, protocol
from raymesh._queues.borrower import Borrower
from raymesh.transport._messaging.protocol import Ping


class Run:
    """Plays the part of a run's driver, and that of its ranks at a commit."""

    def __init__(self, mesh):
        mesh.invite()
        self.mesh, self.driver = mesh, mesh.driver.client
        self.lost, self.safe, self.generation, self.keeper = [], None, -1, None
        self.driver.link.listen(protocol.ValuesLost, self.lost.append)
        self.borrowers = {}
        self.go_back()

    def member(self):
        return self.mesh.group("a")[0]

    def borrower(self, me):
        return self.borrowers.setdefault(me, Borrower("run", self.generation, self.keeper))

    def take(self, me, into=None):
        return me.client.queues.take("q", into, borrower=self.borrower(me))

    def taken(self, me, count):
        return [self.take(me).result(WAIT) for _ in range(count)]

    def commit(self):
        takes = []
        for me, own in self.borrowers.items():
            used = own.begin_commit()
            me.client.queues.catch_up().result(WAIT)
            takes += [(me.id, take) for take in used]
            self.safe = own.stamp
            for take in used:
                own.remove(take)
        self._ask(protocol.Settle("run", self.safe, tuple(takes)))

    def go_back(self):
        self._leave()
        self.generation += 1
        self._ask(protocol.GoBack("run", self.safe, self.generation))

    def end(self, has_returned):
        self._leave()
        self._ask(protocol.EndLoans("run", self.safe, has_returned))

    def leave(self, me):
        run_on(me.main.loop, me.client.queues.stop_taking)
        run_on(me.main.loop, me.client.queues.seal)
        me.main.tasks.launch(me.client.queues.bequeath(self.driver.address)).result(WAIT)
        self.mesh.lose(me)

    def check_nothing_is_left(self):
        clients = [each.client for each in self.mesh.members.values()]
        until(lambda: not any(client.queues.has_puts() for client in clients))
        until(lambda: self.mesh.state.learning.is_over)
        matcher = self.mesh.state.queues
        until(lambda: not self.mesh.run(lambda: [*matcher.report(), *matcher._loans._held]))

    def _leave(self):
        for me, own in self.borrowers.items():
            if me.id in self.mesh.members:
                me.client.queues.catch_up(own).result(WAIT)
        self.borrowers = {}

    def _ask(self, question):
        self.driver.link.request(question).result(WAIT)


@pytest.fixture
def run(local_mesh):
    return Run(local_mesh)


@pytest.mark.parametrize("size", [16, 9 * MIB], ids=["pushed", "mapped"])
@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("lost", ["nobody", "producer", "taker", "producer leaves, and taker"])
def test_uncommitted_values_come_again_first_in_order_and_unchanged(run, size, copy, lost):
    producer, other, taker = run.member(), run.member(), run.member()
    values = [block(fill, size) for fill in range(4)]
    puts = [producer.put("q", value, copy=copy) for value in values]
    run.taken(taker, 1)
    run.commit()
    for got in [*run.taken(taker, 2), run.take(taker, block(9, size)).result(WAIT)]:
        got[:] = 9
    for put, value in zip(puts, values, strict=True):
        put.result(WAIT)
        value[:] = 9
    other.put("q", block(4, size))
    if lost.startswith("producer"):
        run.leave(producer) if "leaves" in lost else run.mesh.lose(producer)
    if lost.endswith("taker"):
        run.mesh.lose(taker)
    run.go_back()
    got = run.taken(run.member(), 4)
    assert [numpy.unique(each).tolist() for each in got] == [[1], [2], [3], [4]]
    run.commit()
    run.check_nothing_is_left()
    assert not run.lost


def test_a_value_that_was_not_asked_for_before_a_commit_is_not_in_it(run):
    producer, taker = run.member(), run.member()
    puts = [producer.put("q", number) for number in range(3)]
    takes = [run.take(taker) for _ in puts]
    until(lambda: all(take.done() for take in takes))
    takes[1].result()
    run.commit()
    run.mesh.lose(taker)
    run.go_back()
    assert run.taken(run.member(), 2) == [0, 2]


def test_a_take_that_is_dropped_gives_its_value_back_with_both_copies(run):
    producer, taker = run.member(), run.member()
    taker._borrower = lambda: run.borrower(taker)
    dropped = taker.take("q")
    producer.put("q", "first").result(WAIT)
    producer.put("q", "second")
    del dropped
    run.commit()
    run.mesh.lose(taker)
    assert run.taken(run.member(), 2) == ["first", "second"]


@pytest.mark.parametrize("unheard", [protocol.PutClaim, protocol.Receipt])
def test_a_taker_lost_during_the_handover_leaves_the_value_and_fails_no_put(run, unheard):
    producer, taker = run.member(), run.member()
    held, release = hold_back(producer.client.queues, unheard)
    put = producer.put("q", "value")
    run.take(taker)
    until(lambda: held)
    run.mesh.lose(taker)
    release()
    run.go_back()
    assert run.taken(run.member(), 1) == ["value"] and put.result(WAIT) is None
    run.commit()
    run.check_nothing_is_left()


@pytest.mark.parametrize("is_late", [False, True], ids=["before going back", "after"])
def test_the_loss_of_both_ends_is_counted(run, is_late):
    producer, taker = run.member(), run.member()
    puts = [producer.put("q", number) for number in range(5)]
    run.taken(taker, 2)
    run.commit()
    run.taken(taker, 3)
    puts[-1].result(WAIT)
    run.mesh.lose(taker)
    if is_late:
        run.go_back()
    run.mesh.lose(producer)
    run.go_back()
    assert until(lambda: run.lost) == [("q", 3)]
    run.check_nothing_is_left()


def test_ends_on_one_node_leave_a_copy_with_the_driver_before_the_put_completes(run):
    producer, taker = run.member(), run.member()
    records = run.mesh.state.members
    records[producer.id].node = records[taker.id].node
    run.keeper = run.driver.address
    puts = [producer.put("q", block(fill, MIB)) for fill in range(3)]
    run.taken(taker, 1)
    run.commit()
    run.taken(taker, 2)
    assert [put.result(WAIT) for put in puts] == [None] * 3
    run.mesh.lose(producer)
    run.mesh.lose(taker)
    run.go_back()
    assert [each[0] for each in run.taken(run.member(), 2)] == [1, 2]
    run.commit()
    run.check_nothing_is_left()


def test_what_the_run_will_put_again_does_not_come_again(run):
    producer, taker = run.member(), run.member()

    def put(value):
        return producer.client.queues.put("q", value, borrower=run.borrower(producer))

    put("before")
    run.commit()
    put("after")
    assert run.taken(taker, 2) == ["before", "after"]
    run.go_back()
    put("anew")
    assert run.taken(taker, 2) == ["before", "anew"]
    run.commit()
    run.check_nothing_is_left()


@pytest.mark.parametrize("has_returned", [True, False])
def test_a_run_that_returns_keeps_its_values_and_one_that_fails_gives_them_back(run, has_returned):
    producer, taker, plain = run.member(), run.member(), run.member()
    producer.put("q", "taken")
    run.taken(taker, 1)
    producer.put("q", "next")
    run.end(has_returned)
    expected = ["next"] if has_returned else ["taken", "next"]
    assert [plain.take("q").result(WAIT) for _ in expected] == expected
    run.check_nothing_is_left()


@pytest.mark.parametrize(("bound", "most"), [("MOST_VALUES", 3), ("MOST_BYTES", 3000)])
def test_at_the_bound_take_says_to_commit_and_consumes_nothing(run, monkeypatch, bound, most):
    monkeypatch.setattr(borrower, bound, most)
    producer, taker = run.member(), run.member()
    for fill in range(5):
        producer.put("q", block(fill, 1000))
    run.taken(taker, 3)
    with pytest.raises(ConfigError, match=r"3 values .* Commit more often, or pass replay=False"):
        run.take(taker)
    assert taker.take("q", replay=False).result(WAIT)[0] == 3
    run.commit()
    assert run.taken(taker, 1)[0][0] == 4


@pytest.mark.parametrize(
    ("seed", "coordinator"), [*((seed, "lives") for seed in range(6)), (3, "keeps dying")]
)
def test_each_value_is_committed_once_through_single_losses(run, seed, coordinator, monkeypatch):
    monkeypatch.setattr("raymesh._queues.taker._LONGEST_PAUSE", 0.02)
    monkeypatch.setattr("raymesh._link._REDIAL_SECONDS", 0.01)
    with restarting(run.mesh, seed) if coordinator == "keeps dying" else contextlib.nullcontext():
        committed = commit_through_losses(run, seed)
    assert sorted(committed) == list(range(60)) and not run.lost
    run.check_nothing_is_left()
    assert not any(run.mesh.notes[table] for table in ("loan", "match"))


def commit_through_losses(run, seed):
    chance = random.Random(seed)
    takers, committed, pending, puts = [run.member(), run.member()], [], [], []
    for first in range(0, 60, 10):
        producer = run.member()
        puts += [producer.put("q", number) for number in range(first, first + 10)]
        producer.client.queues.catch_up().result(WAIT)
        if chance.random() < 0.5:
            run.leave(producer)
        while len(committed) + len(pending) < first + 10:
            pending += run.taken(chance.choice(takers), 1)
            ahead = run.take(chance.choice(takers))
            action = chance.choice(["commit", "lose", "leave", "go back", "", "", "", ""])
            if action == "commit":
                run.commit()
                committed, pending = committed + pending, []
            elif action:
                if action != "go back":
                    (run.leave if action == "leave" else run.mesh.lose)(takers.pop(0))
                    takers.append(run.member())
                run.go_back()
                pending = []
                continue
            ahead._abandon()
    run.commit()
    run.driver.link.request(Ping()).result(WAIT)
    return committed + pending
