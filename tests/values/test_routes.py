"""What arrives doesn't depend on the way or on the size."""

import pickle

import cloudpickle
import numpy
import pyarrow
import pytest

from raymesh import ConfigError
from raymesh._values.serialize import deserialize, serialize


def values(count):
    array, fixed = numpy.arange(count, dtype="f4"), numpy.arange(count, dtype="f4")
    fixed.flags.writeable = False
    views = [array.data, fixed.data, array[::2].data, array.reshape(2, -1).data]
    arrays = [array, fixed, fixed[::2], fixed.reshape(2, -1).T]
    return [*views, *arrays, bytes(array), bytearray(array), pyarrow.py_buffer(bytes(array))]


def assert_alike(got, sent, arrays_are_shared=False):
    for ours, theirs in zip(got, sent, strict=True):
        view, original = memoryview(ours), memoryview(theirs)
        assert type(ours) is type(theirs) and view.tobytes() == original.tobytes()
        assert (view.format, view.shape) == (original.format, original.shape)
        if not isinstance(ours, numpy.ndarray):
            assert view.readonly == original.readonly
        elif not arrays_are_shared:
            assert not view.readonly


@pytest.mark.parametrize("count", [4, 100_000])
def test_buffers_keep_their_types_and_arrays_are_writable(deliver, count):
    assert_alike(deliver(values(count)), values(count))
    with pytest.raises(ConfigError, match=r"can't fill a memoryview: give numpy\.asarray"):
        deliver(numpy.ones(2), numpy.zeros(2).data)


def test_buffers_keep_their_types_in_a_call_whose_carrier_gives_read_only_memory():
    buffers = []
    pickled = pickle.dumps(
        serialize(values(4), cloudpickle.Pickler, ()), 5, buffer_callback=buffers.append
    )
    carried = pickle.loads(pickled, buffers=[bytes(each) for each in buffers])
    got = deserialize(carried, foreign_pieces=True)
    assert_alike(got, values(4), arrays_are_shared=True)
    assert not got[4].flags.owndata  # Members on a node share one copy of a large argument.
