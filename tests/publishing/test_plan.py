"""The planner, as pure functions on seeded random layouts, against plain indexing."""

import itertools
import random

import numpy
import pytest

from raymesh import Slice
from raymesh._memory.addresses import start_of_leaf
from raymesh._memory.strided import gather_views, scatter_views
from raymesh._publishing.protocol import Holding
from raymesh._publishing.relays import Relay, choose_sources
from raymesh._publishing.requests import Selection
from raymesh._values import moves
from raymesh._values import plan as planner
from raymesh._values.catalog import merge, summarize
from raymesh._values.layout import layout_of
from raymesh._values.split import splitter
from raymesh._values.wants import want_into
from raymesh.transport._net.address import Address

split = splitter(numbered=True)


def partition(chance, box, count):
    """Boxes that cover `box` once, cut one after another along random axes. Some are empty."""
    if count == 1 or not box:
        return [box] * count
    axis, first = chance.randrange(len(box)), chance.randint(1, count - 1)
    at = chance.randint(box[axis].start, box[axis].stop)
    halves = slice(box[axis].start, at), slice(at, box[axis].stop)
    low, high = ((*box[:axis], half, *box[axis + 1 :]) for half in halves)
    return partition(chance, low, first) + partition(chance, high, count - first)


def piece(chance, whole, box):
    """In C's order or in Fortran's."""
    local = numpy.array(whole[box], order=chance.choice("CF"))
    return Slice(local, [axis.start for axis in box], whole.shape)


def cut(chance, wholes, count):
    boxes = {
        name: partition(chance, tuple(slice(0, size) for size in whole.shape), count)
        for name, whole in wholes.items()
    }
    return [{name: boxes[name][rank] for name in wholes} for rank in range(count)]


def snapshot(packed, layout):
    offsets, size = layout.offsets()
    memory = numpy.zeros(size, numpy.uint8)
    for offset, item in zip(offsets, packed.items, strict=True):
        memory[offset : offset + len(item)] = item
    return memory


@pytest.mark.parametrize("seed", range(150))
def test_each_reader_gets_its_regions_and_each_crosses_to_the_host_once(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(planner, "_MIN_CHUNK", chance.choice([3, 40, 10_000]))
    monkeypatch.setattr(moves, "_WINDOW", chance.choice([20, 100_000]))
    wholes = {}
    for name in "abcd":
        shape = [chance.randint(0, 7) for _ in range(chance.randint(0, 3))]
        numbers = numpy.random.default_rng(seed).integers(1, 100, shape)
        wholes[name] = numpy.asarray(numbers, chance.choice(["u1", "f2", "i8", "c16"]))
    published = cut(chance, wholes, chance.randint(1, 5))
    packed = [
        split({n: piece(chance, wholes[n], b) for n, b in each.items()}) for each in published
    ]
    layouts = [layout_of(each, "") for each in packed]
    catalog = merge("", layouts, together=True)
    assert summarize(catalog).nbytes == sum(whole.nbytes for whole in wholes.values())
    memories = list(map(snapshot, packed, layouts))
    near = frozenset(rank for rank in range(len(packed)) if chance.random() < 0.3)

    shares, crossed = [], 0
    wanted = {name: numpy.zeros(whole.shape, bool) for name, whole in wholes.items()}
    for boxes in cut(chance, wholes, 3)[:2] + cut(chance, wholes, 2)[:1]:  # They overlap.
        into = {n: piece(chance, numpy.zeros_like(wholes[n]), box) for n, box in boxes.items()}
        target = split(into, filling=True)
        wants = want_into(catalog, (), layout_of(target, ""), (), partial=False, cast=False)
        division = planner.divide(catalog, wants, near, in_place=False)
        gaps = planner.plan_read(catalog, wants, division, shares, in_place=False).gaps
        for share in planner.plan_shares(catalog, division, gaps):
            shares.append(planner.ShareLayout.read(share.document))
            memories.append(numpy.zeros(share.size, numpy.uint8))
            for transfer in planner.plan_copy(catalog, share, near, frozenset(), []).transfers:
                theirs = planner.read_chunks(transfer.document)
                for source, chunk in zip(theirs, transfer.chunks, strict=True):
                    data = gather_views(start_of_leaf(memories[transfer.origin]), source.views)
                    scatter_views(data, start_of_leaf(memories[-1]), chunk.views)
                    crossed += len(data)
        plan = planner.plan_read(catalog, wants, division, shares, in_place=False)
        starts = dict(enumerate(map(start_of_leaf, memories))), [*map(start_of_leaf, target.leaves)]
        moves.make_moves(itertools.chain(*plan.windows), *starts, target.leaves)
        for name, box in boxes.items():
            assert numpy.array_equal(into[name].tensor, wholes[name][box])
            wanted[name][box] = True

    for rank, name in itertools.product(near, wholes):
        if wholes[name].ndim or rank == 0:  # Every rank has a scalar, and the lowest counts.
            wanted[name][published[rank][name]] = False
    assert crossed == sum(wanted[name].sum() * wholes[name].itemsize for name in wholes)


def holding(host):
    return Holding(Address(host, "", 0), host, host, None, "")


def join_in_turn(count, chunks, slow=(), bases=None):
    """Each host's source, and the greatest depth."""
    selection = Selection(None, holding("origin"), 100 * chunks, 100)
    relays, load, chosen = [], {}, {}
    for host in map(str, range(count)):
        base = (bases or {}).get(host, 0)
        sources, depth = choose_sources(selection, selection.origin, relays, load, slow, host, base)
        assert selection.origin in sources
        chosen[host] = sources[0].host
        load[sources[0].host] = load.get(sources[0].host, 0) + selection.nbytes
        relays.append(Relay(holding(host), base, tuple(sources), depth))
    return chosen, max(relay.depth for relay in relays)


def test_large_values_go_down_a_chain_and_small_ones_down_a_tree():
    assert list(join_in_turn(4, chunks=200)[0].values()) == ["origin", "0", "1", "2"]
    assert join_in_turn(255, chunks=1)[1] <= 8


def test_nobody_waits_behind_a_slow_relay_or_one_without_its_deltas():
    assert list(join_in_turn(3, 200, slow={"0"})[0].values()) == ["origin", "origin", "1"]
    bases = {"1": 7, "2": 7}
    assert list(join_in_turn(3, 200, bases=bases)[0].values()) == ["origin", "origin", "1"]
