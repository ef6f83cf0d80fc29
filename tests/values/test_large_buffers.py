"""Large `bytes` and other buffers stay out of the skeleton, and arrive as with pickle."""

import array
import io
import os
import pickle
import tracemalloc

import numpy
import pyarrow
import pytest
import torch
from two_ends import MIB, on_its_loop
from waiting import WAIT, until

from raymesh import ConfigError

DATA = os.urandom(MIB + 1)


@pytest.mark.parametrize("transport", [None, "tcp", "gloo"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_they_arrive_with_their_types_and_identities(ends, transport):
    mutable = bytearray(DATA[::-1])
    value = [DATA, mutable, DATA, mutable, {DATA[:300_000]: b"small"}, "x" * MIB, 7**MIB]
    value += [array.array("d", range(100_000)), pyarrow.array(range(100_000))]
    ends.send([value, io.BytesIO(DATA), torch.ones(3)], transport=transport)
    got, file, tensor = ends.recv().result(WAIT)
    assert got == value and list(map(type, got)) == list(map(type, value))
    assert got[0] is got[2] and got[1] is got[3] and hash(got[0]) == hash(DATA)
    assert file.read() == DATA and tensor.tolist() == [1, 1, 1]


@pytest.mark.parametrize("size", [0, 24, MIB])
def test_a_memoryview_arrives_as_one(ends, size):
    views = [
        memoryview(DATA[:size]),
        memoryview(DATA)[:size:2],
        numpy.arange(size // 8 or 1.0).data,
    ]
    views += [numpy.asfortranarray(numpy.arange(6, dtype="i4").reshape(2, 3)).data]
    for got, sent in zip(ends.pass_on(views), views, strict=True):
        assert (got, got.format, got.shape) == (sent, sent.format, sent.shape)
    with pytest.raises(ConfigError, match=r"numpy\.asarray"):
        ends.send(numpy.zeros(2, "i4,f8").data)


@pytest.mark.parametrize(
    "make", [bytes, bytearray, pyarrow.py_buffer, memoryview, pickle.PickleBuffer]
)
def test_the_only_new_memory_is_the_result(ends, make):
    value = {"blob": make(DATA * 32)}
    ends.pass_on(DATA)
    tracemalloc.start()
    try:
        got = ends.pass_on(value)
        assert tracemalloc.get_traced_memory()[1] < 34 * MIB
    finally:
        tracemalloc.stop()
    assert bytes(got["blob"]) == DATA * 32


def test_into_gets_its_tensors_beside_them_and_a_mismatch_leaves_them(ends):
    for blob in (DATA, DATA[::-1]):
        sending = ends.send({"blob": blob, "weight": torch.ones(3)})
        with pytest.raises(ConfigError, match="weight"):
            ends.recv(into={"blob": DATA, "weight": torch.zeros(4)}).result(WAIT)
        into = {"blob": DATA, "weight": torch.zeros(3)}
        got = ends.recv(into=into).result(WAIT)
        assert got["blob"] == blob and got["weight"] is into["weight"] and into["weight"].all()
        sending.result(WAIT)


def test_they_count_in_the_inbox(ends):
    ends.send([DATA, torch.ones(MIB // 4)]).result(WAIT)
    assert 2 * MIB < on_its_loop(ends.b, lambda: ends.b._inbox._used) < 3 * MIB
    assert ends.recv().result(WAIT)[0] == DATA


def test_a_bytearray_may_be_resized_once_its_send_has_completed(ends):
    value, resized = bytearray(DATA), []
    sending = ends.send(value)
    sending.add_done_callback(lambda _: resized.append(value.clear()))
    assert ends.recv().result(WAIT) == DATA and until(lambda: resized)


def test_a_result_that_its_receiver_never_saw_comes_again_with_them(ends):
    receiving = ends.recv()
    ends.send([DATA]).result(WAIT)
    until(receiving.done)
    receiving._abandon()
    assert receiving.cancelled(), "or the message could be taken twice"
    assert ends.recv().result(WAIT) == [DATA]


def test_a_published_value_keeps_them_in_its_skeleton(local_mesh):
    (me,) = local_mesh.group("a")
    me.publish("key", {"blob": DATA}).result(WAIT)
    assert me.fetch("key").result(WAIT).value == {"blob": DATA}
