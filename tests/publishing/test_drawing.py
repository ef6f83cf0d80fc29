"""Publishing from an iterator."""

import weakref

import numpy
import pytest
import torch
from local_mesh import failures, publish_together
from sharding import as_rank, piece
from torch.distributed.tensor import Shard
from waiting import WAIT

from raymesh import ConfigError, Slice, Slices
from raymesh._publishing import publisher

WHOLE = torch.arange(2.0**19).view(512, -1)


def from_one_buffer(names, step):
    buffer = torch.empty_like(WHOLE)
    for number, name in enumerate(names):
        yield name, buffer.copy_(WHOLE + 10 * step + number)
    buffer.zero_()


def test_each_tensor_is_copied_before_the_next_whatever_the_last_layout_was(local_mesh):
    me, reader = local_mesh.group("a", "a")
    for step, names in enumerate(["abc", "abc", "abc", "cba", "ab", "abcd", "abcd", "", "a"]):
        me.publish("w", from_one_buffer(names, step)).result(WAIT)
        value = reader.fetch("w").result(WAIT).value
        assert list(value) == list(names)
        for number, name in enumerate(names):
            assert torch.equal(value[name], WHOLE + 10 * step + number)
        assert len(me.segments()) <= 2


def test_from_the_second_version_on_nothing_is_copied_twice(local_mesh, monkeypatch):
    (me,) = local_mesh.group("a")
    copied = []
    fill = publisher.fill_snapshot

    def note(segment, packed, plan, threads):
        copied.append(sum(map(len, plan.windows)))
        fill(segment, packed, plan, threads)

    monkeypatch.setattr(publisher, "fill_snapshot", note)
    for step in range(3):
        me.publish("w", from_one_buffer("abc", step), dtype=torch.bfloat16).result(WAIT)
    assert copied == [3, 0, 0]
    assert torch.equal(me.fetch("w").result(WAIT).value["c"], (WHOLE + 22).bfloat16())


def test_a_drawn_tensor_isnt_kept(local_mesh):
    (me,) = local_mesh.group("a")

    def pairs():
        for name in "ab":
            box = [torch.ones(3)]
            alive = weakref.ref(box[0])
            yield name, box.pop()
            assert alive() is None

    assert me.publish("w", pairs()).result(WAIT) == 1


def test_it_is_published_as_its_dictionary_would_be(local_mesh):
    ranks = local_mesh.group("a", "b")
    noted = torch.nn.Parameter(WHOLE[:4].T.clone())
    noted.note = "kept"
    states = []
    for rank in range(2):
        rows = [
            Slice(WHOLE[at : at + 128], (at, 0), WHOLE.shape)
            for at in (128 * rank, 256 + 128 * rank)
        ]
        with as_rank(rank, 2) as mesh:
            states.append(
                {
                    "sharded": piece(WHOLE / 3, mesh, Shard(0)),
                    "striped": Slices(rows),
                    "noted": noted,
                    "bias": WHOLE[0] / 3,
                    "weight_scale": WHOLE[:2] / 3,
                    "array": numpy.arange(6.0).reshape(2, 3).T,
                    "empty": torch.ones(0, 2),
                    "config": {"layers": [1, 2]},
                }
            )
    publish_together(ranks, "dictionary", states, dtype=torch.bfloat16)
    expected = ranks[0].hold("dictionary").result(WAIT)
    for _ in range(3):
        publish_together(ranks, "w", [iter(each.items()) for each in states], dtype=torch.bfloat16)
        version = ranks[0].hold("w").result(WAIT)
        torch.testing.assert_close(dict(version.items()), dict(expected.items()), rtol=0, atol=0)
        value = version.read().result(WAIT)
        torch.testing.assert_close(value, expected.read().result(WAIT), rtol=0, atol=0)
        assert type(value["noted"]) is torch.nn.Parameter and value["noted"].note == "kept"


def test_a_dictionarys_items_are_that_dictionary(local_mesh):
    (me,) = local_mesh.group("a")
    me.publish("w", {"w": WHOLE, "tied": WHOLE}.items()).result(WAIT)
    value = me.fetch("w").result(WAIT).value
    assert value["tied"] is value["w"]


@pytest.mark.parametrize(
    ("last", "problem"),
    [(("a", WHOLE), "gives 'a' twice"), (WHOLE, "item 1 is a Tensor"), ((1, WHOLE), "pairs")],
)
def test_a_bad_item_fails_every_rank_and_leaves_the_last_version(local_mesh, last, problem):
    ranks = local_mesh.group("a", "a")
    publish_together(ranks, "w", [from_one_buffer("ab", 0) for _ in ranks])
    values = [iter([("a", -WHOLE), last]), from_one_buffer("ab", 1)]
    calls = [lambda me=me: me.publish("w", values[me.rank], together=True) for me in ranks]
    for error in failures(calls):
        assert isinstance(error, ConfigError) and problem in str(error)
    assert torch.equal(ranks[1].fetch("w").result(WAIT).value["a"], WHOLE)


def test_the_iterators_own_error_is_raised_and_frees_the_snapshot(local_mesh):
    (me,) = local_mesh.group("a")

    def failing():
        yield from from_one_buffer("a", 1)
        raise KeyError("the model's")

    me.publish("w", from_one_buffer("ab", 0)).result(WAIT)
    for _ in range(3):
        with pytest.raises(KeyError, match="the model's"):
            me.publish("w", failing())
    assert len(me.segments()) == 2
    me.unpublish("w").result(WAIT)
    assert not me.segments()
