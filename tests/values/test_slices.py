"""`Slices`: several pieces of one whole under one name."""

import random

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from local_commits import commit, load, restore, write
from local_mesh import publish_together
from waiting import WAIT

from raymesh import ConfigError, Slice, Slices
from raymesh._values import tiles

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

WHOLE = torch.arange(96.0).view(12, 8)


def rows(numbers, whole=WHOLE):
    return Slices(Slice(whole[at : at + 1].clone(), (at, 0), whole.shape) for at in numbers)


def joined(group):
    return torch.cat([each.tensor for each in group.slices])


def test_each_piece_is_filled_from_its_region_whichever_way_the_value_comes(deliver):
    group = rows([7, 2, 7], torch.zeros_like(WHOLE))
    other = Slices([group.slices[0], Slice(torch.zeros(0, 8), (3, 0), WHOLE.shape)])
    value = deliver(
        {"w": WHOLE, "tied": WHOLE[:], "step": 2}, {"w": group, "tied": other, "step": 0}
    )
    assert value["w"] is group and value["tied"] is other and value["step"] == 2
    assert torch.equal(joined(group), WHOLE[[7, 2, 7]])


def test_a_message_keeps_its_pieces(ends):
    ends.send({"w": rows([5, 1])})
    got = ends.recv().result(WAIT)["w"]
    assert [each.offsets for each in got.slices] == [(5, 0), (1, 0)]
    assert torch.equal(joined(got), WHOLE[[5, 1]])
    ends.send({"w": rows([5, 1], -WHOLE)})
    with pytest.raises(ConfigError, match="and 1 more, and `into` the piece"):
        ends.recv(into={"w": rows([1, 6])}).result(WAIT)
    ends.recv(into={"w": got}).result(WAIT)
    assert torch.equal(joined(got), -WHOLE[[5, 1]])


@pytest.mark.parametrize(
    "make",
    [
        lambda blank: rows([4, 9, 0], blank),
        lambda blank: rows([3], blank),
        lambda blank: Slice(blank[2:7, 1:3], (2, 1), (12, 8)),
        lambda blank: Slices(
            [Slice(blank[2:7], (2, 0), (12, 8)), Slice(blank[6:], (6, 0), (12, 8))]
        ),
        lambda blank: blank,
    ],
    ids=["reordered", "one", "across", "overlapping", "whole"],
)
def test_they_fill_any_region_that_they_hold_whichever_way_they_come(deliver, make):
    into = make(torch.zeros_like(WHOLE))
    assert deliver({"w": rows(range(11, -1, -1))}, {"w": into})["w"] is into
    for got, expected in zip(
        *(getattr(each, "slices", [each]) for each in (into, make(WHOLE))), strict=True
    ):
        assert torch.equal(getattr(got, "tensor", got), getattr(expected, "tensor", expected))


@pytest.mark.parametrize("seed", range(6))
def test_any_pieces_go_to_any_others(local_mesh, seed):
    chance = random.Random(seed)
    *publishers, reader = local_mesh.group(*"aab") + local_mesh.group(chance.choice("abc"))
    cells = [(row, column) for row in range(12) for column in (0, 4)]
    chance.shuffle(cells)
    values = [
        {
            "w": Slices(
                Slice(WHOLE[r : r + 1, c : c + 4], (r, c), (12, 8)) for r, c in cells[rank::3]
            )
        }
        for rank in range(3)
    ]
    publish_together(publishers, "w", values, dtype=torch.bfloat16)
    assert torch.equal(reader.fetch("w").result(WAIT).value["w"], WHOLE.bfloat16())
    corners = [(chance.randrange(9), chance.randrange(6)) for _ in range(20)]
    into = Slices(Slice(torch.zeros(3, 4).T, corner, (12, 8)) for corner in corners)
    reader.fetch("w", into={"w": into}, cast=True).result(WAIT)
    for (row, column), each in zip(corners, into.slices, strict=True):
        assert torch.equal(each.tensor, WHOLE[row : row + 4, column : column + 3])


def test_without_together_they_fill_their_own_regions(local_mesh):
    (me,) = local_mesh.group("a")
    me.publish("w", rows([3, 4, 9])).result(WAIT)
    into = Slice(torch.zeros(2, 8), (3, 0), (12, 8))
    me.fetch("w", into=into).result(WAIT)
    assert torch.equal(into.tensor, WHOLE[3:5])
    with pytest.raises(ConfigError, match="lacks the region"):
        me.fetch("w").result(WAIT)


def test_they_are_committed_and_read_by_torch(local_mesh, tmp_path):
    ranks = local_mesh.group("a", "b")
    states = [{"w": rows([0, *range(1, 12, 2)])}, {"w": rows(range(0, 12, 2))}]
    files = write(ranks, commit(ranks, states), tmp_path)
    (me,) = local_mesh.group("c")
    into = {"w": rows([8, 3], torch.zeros_like(WHOLE))}
    restore(me, load(me, tmp_path, files), into)
    assert torch.equal(joined(into["w"]), WHOLE[[8, 3]])
    stock = {"w": torch.zeros_like(WHOLE)}
    dcp.load(stock, checkpoint_id=tmp_path)
    assert torch.equal(stock["w"], WHOLE)


@pytest.mark.parametrize(
    ("group", "problem"),
    [
        (Slices([]), r"Slices at value\['w'\] is empty"),
        (Slices([WHOLE]), "holds a Tensor, not a Slice"),
        (rows([1, 2, 1]), "pieces that overlap"),
        (Slices([*rows([1]).slices, *rows([2], WHOLE.double()).slices]), "two wholes"),
        (Slices([*rows([1]).slices, *rows([2], WHOLE[:6]).slices]), "two wholes"),
        (Slices([Slice(WHOLE, (1, 0), (12, 8))]), r"Slice at value\['w'\].slices\[0\].*outside"),
    ],
)
def test_bad_ones_are_named(local_mesh, group, problem):
    (me,) = local_mesh.group("a")
    with pytest.raises(ConfigError, match=problem):
        me.publish("w", {"w": group})


def test_planning_grows_no_faster_than_the_number_of_pieces(local_mesh, monkeypatch):
    *publishers, reader = local_mesh.group("a", "a") + local_mesh.group("b")
    tries = []
    intersect = tiles.intersect
    monkeypatch.setattr(tiles, "intersect", lambda *boxes: tries.append(1) or intersect(*boxes))
    whole = numpy.arange(2000.0).reshape(-1, 2)

    def pieces(numbers, array):
        return Slices(Slice(array[at : at + 1], (at, 0), whole.shape) for at in numbers)

    publish_together(publishers, "w", [pieces(range(rank, 1000, 2), whole) for rank in range(2)])
    got = numpy.zeros_like(whole)
    reader.fetch("w", into=pieces(random.Random(0).sample(range(1000), 1000), got)).result(WAIT)
    assert (got == whole).all() and len(tries) < 20_000
