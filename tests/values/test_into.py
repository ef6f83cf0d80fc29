"""Every tensor and array in `into` is filled in place and keeps its attributes, or none is."""

import dataclasses
import enum
import threading

import numpy
import pytest
import torch
from two_ends import MIB
from waiting import WAIT

from raymesh import ConfigError
from raymesh._values.split import splitter


class Tagged(torch.Tensor):
    pass


class Weight(torch.nn.Parameter):
    pass


class Grid(numpy.ndarray):
    pass


KINDS = {
    "tensor": lambda fill, size: torch.full((size,), fill),
    "subclass": lambda fill, size: torch.full((size,), fill).as_subclass(Tagged),
    "parameter": lambda fill, size: torch.nn.Parameter(torch.full((size,), fill)),
    "parameter's subclass": lambda fill, size: Weight(torch.full((size,), fill)),
}


@pytest.mark.parametrize("size", [3, MIB])
@pytest.mark.parametrize("wanted", KINDS)
@pytest.mark.parametrize("sent", KINDS)
def test_any_class_fills_any_other_and_attributes_stay(ends, sent, wanted, size):
    value, target = KINDS[sent](1.0, size), KINDS[wanted](0.0, size)
    value.shard, value.only_sent = 0, torch.ones(2)
    attributes = {"shard": 1, "lock": threading.Lock(), "main_grad": torch.zeros(2)}
    attributes["refill"] = torch.nn.Linear(2, 2).reset_parameters
    vars(target).update(attributes)
    got = ends.pass_on({"w": value, "step": 7}, into={"w": target, "step": 0})
    assert got["w"] is target and got["step"] == 7 and target.min() == 1
    assert vars(target).keys() == attributes.keys() and not target.main_grad.any()
    assert all(vars(target)[name] is attributes[name] for name in attributes)


def test_tensors_among_the_attributes_are_filled_too(ends):
    def layer(fill):
        layer = torch.nn.BatchNorm1d(2)
        layer.weight.data.fill_(fill)
        layer.weight.scale = {"rows": torch.full((2,), fill)}
        layer.weight.refill = layer.reset_parameters
        return layer

    sent, target = layer(3.0), layer(0.0)
    scale = target.weight.scale["rows"]
    ends.pass_on(dict(sent.named_parameters()), into=dict(target.named_parameters()))
    assert target.weight.min() == scale.min() == 3 and target.weight.refill.__self__ is target


def test_array_subclasses_are_filled_in_place(ends, tmp_path):
    mapped = numpy.memmap(tmp_path / "file", float, "w+", shape=(2, 2))
    grid = numpy.zeros((2, 2)).view(Grid)
    grid.unit = "m"
    into = [mapped, grid, numpy.zeros((2, 2))]
    value = [numpy.ones((2, 2)), numpy.ones((2, 2)), numpy.ones((2, 2)).view(Grid)]
    got = ends.pass_on(value, into=into)
    assert all(ours is theirs and ours.min() == 1 for ours, theirs in zip(into, got, strict=True))
    assert grid.unit == "m" and type(ends.pass_on(grid)) is Grid


class Holder:
    def __init__(self, fill):
        self.data = numpy.full(3, fill)


class Copying(Holder):
    def __getstate__(self):
        return {"data": self.data.copy()}


class Listing(Holder):
    def __reduce__(self):
        return Listing, (self.data.tolist()[0],)


class Slotted:
    __slots__ = ("data",)

    def __init__(self, fill):
        self.data = torch.full((3,), fill)

    def __getstate__(self):
        return None, {"data": self.data.clone()}


class Cloning(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return torch.Tensor.as_subclass, (self.clone().as_subclass(torch.Tensor), Cloning)


@pytest.mark.parametrize(
    "make",
    [
        Copying,
        Listing,
        Slotted,
        lambda fill: torch.full((3,), fill).as_subclass(Cloning),
        lambda fill: numpy.ma.masked_less(numpy.full(3, fill), -1),
        lambda fill: numpy.full(3, fill, object),
    ],
)
def test_what_pickles_as_a_copy_is_refused_and_consumes_nothing(ends, make):
    ends.send({"x": make(1.0)}).result(WAIT)
    with pytest.raises(ConfigError, match=r"value\['x'\].* is pickled as a copy"):
        ends.recv(into={"x": make(0.0)}).result(WAIT)
    got = ends.recv().result(WAIT)["x"]
    assert (got.data if isinstance(got, Holder | Slotted) else got).tolist() == [1, 1, 1]


class Caching(Holder):
    def __getstate__(self):
        return {"data": self.data[:]}


def test_what_pickling_leaves_out_or_makes_up_doesnt_get_in_the_way(ends):
    target = Caching(0.0)
    target.cache = numpy.zeros(5)
    assert ends.pass_on(Caching(1.0), into=target) is target and target.data.min() == 1
    sent = torch.Generator().manual_seed(1)
    sent_state = sent.get_state()
    drawn = torch.Generator().manual_seed(1)
    torch.rand(5, generator=drawn)
    assert torch.equal(ends.pass_on(sent, into=drawn).get_state(), sent_state)


def test_classes_that_travel_by_value_can_be_matched(ends):
    table = numpy.arange(3)
    table.flags.writeable = False
    colour = enum.Enum("Colour", ["RED", "BLUE"])

    @dataclasses.dataclass(slots=True)
    class Batch:
        step: int
        kind: enum.Enum
        data: numpy.ndarray

        def look_up(self):
            return table[self.step]

    cloudpickle = pytest.importorskip("cloudpickle")
    ends.a.local.split = ends.b.local.split = splitter(cloudpickle.Pickler)
    into = Batch(0, colour.RED, numpy.zeros(3))
    got = ends.pass_on(Batch(2, colour.BLUE, numpy.ones(3)), into=into)
    assert (got.look_up(), got.kind, into.data.min()) == (2, colour.BLUE, 1)
    assert got.data is into.data


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize("size", [3, MIB])
def test_a_message_that_cant_be_rebuilt_around_into_stays(ends, size):
    ends.send([torch.ones(size), Unloadable()])
    for into in ([torch.zeros(size), None], None):
        with pytest.raises(ConfigError, match="not a number"):
            ends.recv(into=into).result(WAIT)
    assert ends.pass_on("next") == "next"


class Quantized(torch.Tensor):
    def __new__(cls, data, scale):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, data.shape)
        wrapper.inner, wrapper.scale = data, scale
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, *_arguments):
        return NotImplemented


def test_a_wrapper_is_filled_only_where_its_data_keeps_its_meaning(ends):
    ends.send(Quantized(torch.ones(2), 0.5)).result(WAIT)
    other, same = (Quantized(torch.zeros(2), scale) for scale in (100, 0.5))
    with pytest.raises(ConfigError, match=r"value\.scale differs"):
        ends.recv(into=other).result(WAIT)
    same.note = "its own"
    ends.recv(into=same).result(WAIT)
    assert (other.inner.tolist(), same.inner.tolist(), same.note) == ([0, 0], [1, 1], "its own")
