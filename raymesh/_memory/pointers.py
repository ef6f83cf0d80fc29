"""Pointers into an array, for a C function that takes a `T**`."""

from typing import Any


class PointerTable:
    """A C array with a pointer to the element of the array `target` at each of `offsets`.

    The table keeps `target` alive, so pass the table itself to the function. An offset may be one
    past the last element, where an empty range begins.
    """

    def __init__(self, target: Any, offsets: Any) -> None:
        if not target.flags.c_contiguous:
            raise ValueError("C can't follow a pointer into an array that isn't contiguous")
        if offsets.min(initial=0) < 0 or offsets.max(initial=0) > target.size:
            raise ValueError(f"an offset lies outside the array of {target.size} elements")
        self._target = target
        self._addresses = target.ctypes.data + target.itemsize * offsets.astype("uintp")

    @property
    def _as_parameter_(self) -> object:
        """What a foreign function is given in the table's place."""
        return self._addresses.ctypes
