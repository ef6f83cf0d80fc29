import random
from collections import Counter

import pytest

from raymesh import ConfigError, Scale, TpuSlice
from raymesh._scaling.allocate import Claim, allocate, misplaced
from raymesh._scaling.demand import Shortfall, requests
from raymesh._scaling.nodes import (
    NODE_ID,
    SLICE_NAME,
    NodeResources,
    counted_as_on_hosts,
    members_that_fit,
    shortage,
)
from raymesh._scaling.policy import RunningGroup, decide
from raymesh._scaling.scale import bundle_of

V6E = TpuSlice("v6e", "4x4")


def nodes(count, cpus, gpus=0, **options):
    return [NodeResources(f"n{n}", {"CPU": cpus, "GPU": gpus}, **options) for n in range(count)]


def tpu_hosts(*hosts_per_slice):
    labels = {"ray.io/tpu-topology": "4x4", "ray.io/tpu-pod-type": "v6e-16"}
    return [
        NodeResources(
            f"s{s}h{h}", {"TPU": 4, "CPU": 1}, labels | {"ray.io/tpu-slice-name": f"s{s}"}
        )
        for s, hosts in enumerate(hosts_per_slice)
        for h in range(hosts)
    ]


@pytest.mark.parametrize(
    ("cluster", "scale", "fit"),
    [
        (nodes(1, 16, 2), Scale(1, 99, cpus=8, gpus=1), 2),
        (nodes(1, 16, 1), Scale(1, 99, cpus=8, gpus=1), 1),
        (nodes(2, 7, 1), Scale(1, 99, cpus=8, gpus=1), 0),
        (nodes(8, 9, 2), Scale(1, 99, cpus=8, gpus=1), 8),
        (nodes(8, 9, 2), Scale(1, 5, cpus=8, gpus=1), 5),
        (nodes(1, 0), Scale(1, 7, cpus=0), 7),
        (nodes(1, 1), Scale(1, 99, cpus=0.1), 10),
        (nodes(2, 4, foreign={"CPU": 3}), Scale(1, 99), 2),
        (nodes(2, 4), Scale(1, 99, placement="strict_spread"), 2),
        (nodes(2, 1, labels={"zone": "a"}), Scale(1, 9, labels={"zone": "in(a, b)"}), 2),
        (nodes(2, 1, labels={"zone": "a"}), Scale(1, 9, labels={"zone": "!a"}), 0),
    ],
)
def test_members_that_fit(cluster, scale, fit):
    assert members_that_fit(scale, cluster) == fit


@pytest.mark.parametrize(
    ("slices", "fit"),
    [((), 0), ((3,), 0), ((4,), 4), ((4, 2, 2), 4), ((4, 4), 8), ((4, 4, 4), 12), ((4,) * 4, 12)],
)
def test_tpus_come_in_whole_intact_slices(slices, fit):
    scale = Scale(4, 12, tpu=V6E)
    assert members_that_fit(scale, tpu_hosts(*slices)) == fit


def test_a_higher_lease_takes_a_whole_slice():
    held = [[f"s{s}h{h}" for h in range(4)] for s in range(2)]
    claims = [
        Claim("low", Scale(4, 8, tpu=V6E), held),
        Claim("high", Scale(4, tpu=V6E, priority=1)),
    ]
    low, high = allocate(tpu_hosts(4, 4), claims)
    assert (low.size, low.revoked, high.owed) == (4, {1: "high"}, 4)


@pytest.mark.parametrize(
    ("scale", "text"),
    [
        (Scale(4), "4 members need 4 CPUs; 2 exist"),
        (Scale(1, gpus=1), "1 member needs 1 GPU; 0 exist"),
        (Scale(1, cpus=2), "room for 0"),
        (Scale(1, labels={"zone": "a"}), "labels"),
        (Scale(4, cpus=0, tpu=V6E), "1 intact v6e 4x4 slice(s); 0 exist"),
    ],
)
def test_a_shortage_says_what_is_missing(scale, text):
    assert text in shortage(scale, nodes(2, 1))


@pytest.mark.parametrize(
    ("running", "fits", "now", "expected"),
    [
        (None, 1, 0, ("none", 0, False)),
        (None, 3, 0, ("start", 3, False)),
        (None, 99, 0, ("start", 8, False)),
        (RunningGroup(3, 100, 0), 5, 109, ("none", 3, False)),
        (RunningGroup(3, 0, 100), 5, 109, ("none", 3, False)),
        (RunningGroup(3, 100, 100), 5, 110, ("resize", 5, True)),
        (RunningGroup(3, 0, 0), 2, 110, ("resize", 2, True)),
        (RunningGroup(3, 0, 0), 3, 110, ("none", 3, True)),
        (RunningGroup(3, 0, 0), 1, 110, ("none", 3, True)),
        (RunningGroup(3, 100, 100, after_loss=True), 4, 101, ("resize", 4, False)),
    ],
)
def test_the_policy(running, fits, now, expected):
    decision = decide(Scale(2, 8, resize_interval=10), running, fits, now)
    assert (decision.action, decision.size, decision.considered) == expected
    assert decision.reason


def test_a_lease_asks_for_what_its_minimum_lacks_in_one_piece_and_then_for_its_maximum():
    def asked(*shortfall):
        wanted = requests(Scale(3, 6, placement="strict_spread"), Shortfall(*shortfall), ["dead"])
        return [(each.members, dict(each.selector)[NODE_ID], n) for each, n in wanted.items()]

    assert asked(0, 6) == [(3, "!in(dead)", 1)]
    assert asked(1, 5, 0, ["a"]) == [(2, "!in(a,dead)", 1)]
    assert asked(3, 3, 0, ["a", "b", "c"]) == [(1, "!in(a,b,c,dead)", 3)]


@pytest.mark.parametrize(
    ("topology", "hosts", "per_host", "options", "members", "each"),
    [
        ("2x2x2", 2, 4, {}, 2, 4),
        ("2x2x2", 2, 8, {}, 2, 8),
        ("2x2x2", 1, 8, {}, 0, 8),  # As many resources as the slice has chips, but half of it.
        ("2x2x2", 2, 8, {"resources": {"TPU": 2}}, 8, 2),
        ("2x2x1", 1, 8, {"resources": {"TPU": 8}}, 1, 8),
    ],
)
def test_hosts_may_count_two_resources_to_a_chip(topology, hosts, per_host, options, members, each):
    labels = {"ray.io/tpu-topology": topology, "ray.io/tpu-pod-type": "v7x-16", SLICE_NAME: "s"}
    cluster = [NodeResources(f"h{n}", {"TPU": per_host}, labels) for n in range(hosts)]
    scale = Scale(members or 2, cpus=0, tpu=TpuSlice("v7x", topology), **options)
    scale = counted_as_on_hosts(scale, cluster)
    assert (members_that_fit(scale, cluster), bundle_of(scale)) == (members, {"TPU": each})


def test_a_lower_claim_may_not_keep_the_one_node_that_a_higher_one_can_use():
    cluster = [NodeResources(zone, {"CPU": 1}, {"zone": zone}) for zone in "ab"]
    claims = [Claim("low", Scale(1)), Claim("high", Scale(1, labels={"zone": "a"}, priority=1))]
    assert misplaced(cluster, claims, [1, 1], [[["a"]], []]) == {0}
    assert misplaced(cluster, claims, [1, 1], [[["b"]], []]) == set()


def test_priority_then_age_and_minimums_before_extras():
    def sizes(*scales):
        return [grant.size for grant in allocate(nodes(1, 6), [Claim("", s) for s in scales])]

    assert sizes(Scale(1, 9), Scale(1, 9)) == [5, 1]
    assert sizes(Scale(1, 9), Scale(1, 9, priority=1)) == [1, 5]
    assert sizes(Scale(4), Scale(4)) == [4, 0]
    assert sizes(Scale(4), Scale(4, priority=1)) == [0, 4]


class Simulation:
    """Carries grants out as Ray would, putting each member on the first node with room."""

    def __init__(self, chance):
        self.nodes = [
            NodeResources(f"n{n}", {"CPU": chance.randint(1, 8), "GPU": chance.randint(0, 2)})
            for n in range(chance.randint(1, 6))
        ]
        self.claims = []

    def free(self, minimums_only=False):
        free = {node.id: Counter(node.resources) for node in self.nodes}
        for claim in self.claims:
            for block in claim.held[: 1 if minimums_only else None]:
                for node_id in block:
                    free[node_id].subtract(bundle_of(claim.scale))
        return free

    def room(self, scale, free):
        rooms = {
            n: min(left[r] // a for r, a in bundle_of(scale).items()) for n, left in free.items()
        }
        return [node_id for node_id, room in rooms.items() for _ in range(int(room))]

    def step(self):
        grants = allocate(self.nodes, self.claims)
        for claim, grant in zip(self.claims, grants, strict=True):
            assert 0 not in grant.revoked, "a minimum was taken"
            assert grant.size == 0 or claim.scale.min <= grant.size <= claim.scale.max
            claim.held[:] = [b for n, b in enumerate(claim.held) if n not in grant.revoked]
        ranked = sorted(zip(self.claims, grants, strict=True), key=lambda p: -p[0].scale.priority)
        for claim, grant in ranked:
            room = self.room(claim.scale, self.free())
            if grant.size and not claim.held and len(room) >= claim.scale.min:
                claim.held.append(room[: claim.scale.min])
        for claim, grant in ranked:
            if claim.held:
                missing = grant.size - sum(map(len, claim.held))
                claim.held.extend([n] for n in self.room(claim.scale, self.free())[:missing])
        for name in ("CPU", "GPU"):
            granted = sum(g.size * bundle_of(c.scale).get(name, 0) for c, g in ranked)
            assert granted <= sum(node.resources[name] for node in self.nodes), "granted twice"
        return any(grant.owed or grant.revoked for grant in grants)


@pytest.mark.parametrize("seed", range(150))
def test_nothing_is_granted_twice_no_minimum_starves_and_nothing_flaps(seed):
    chance = random.Random(seed)
    world = Simulation(chance)
    for number in range(10):
        if world.claims and chance.random() < 0.3:
            world.claims.pop(chance.randrange(len(world.claims)))
        else:
            least = chance.randint(1, 3)
            scale = Scale(
                least,
                least + chance.randint(0, 6),
                cpus=chance.choice([0.5, 1, 2, 3]),
                gpus=chance.choice([0, 0, 1]),
                priority=chance.randint(0, 2),
            )
            world.claims.append(Claim(f"lease {number}", scale, []))
        assert not all(world.step() for _ in range(6)), "the allocation never settles"
        for claim in world.claims:
            room = world.room(claim.scale, world.free(minimums_only=True))
            assert claim.held or len(room) < claim.scale.min, "a minimum is starved by extras"


@pytest.mark.parametrize(
    "options",
    [
        {"cpus": -1},
        {"gpus": 1.5},
        {"resources": {"CPU": 1}},
        {"placement": "tight"},
        {"grace": float("nan")},
        {"labels": {"zone": 1}},
        {"tpu": V6E},
    ],
)
def test_a_scale_that_cant_work_is_refused(options):
    with pytest.raises(ConfigError):
        Scale(2, **options)
