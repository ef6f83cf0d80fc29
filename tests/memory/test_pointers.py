"""A table of pointers leads C to the right elements, and keeps them alive."""

import ctypes
import weakref

import numpy as np
import pytest

from raymesh._memory.pointers import PointerTable


def test_c_follows_the_pointers_after_the_caller_drops_the_array():
    values = np.arange(5.0) * 10
    table, alive = PointerTable(values, np.array([3, 0, 5])), weakref.ref(values)
    del values

    pointers = (ctypes.POINTER(ctypes.c_double) * 3)()
    ctypes.memmove(pointers, table, ctypes.sizeof(pointers))

    assert alive() is not None
    assert [pointers[0][0], pointers[1][0], pointers[2][-1]] == [30, 0, 40]
    del table
    assert alive() is None


@pytest.mark.parametrize(
    ("target", "offset", "message"),
    [
        (np.zeros(4), -1, "outside the array of 4"),
        (np.zeros(4), 5, "outside the array of 4"),
        (np.zeros(4)[::2], 0, "isn't contiguous"),
    ],
)
def test_a_pointer_that_would_stray_is_refused(target, offset, message):
    with pytest.raises(ValueError, match=message):
        PointerTable(target, np.array([offset]))
