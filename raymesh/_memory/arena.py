"""Slots of host or device memory at a fixed address, for a library to register once."""

from collections.abc import Sequence
from typing import Any

from raymesh._memory.addresses import Regions, start_of_leaf
from raymesh._memory.buffers import Pool, gather, scatter
from raymesh._memory.devices import copying, own_device, registrable_bytes, synchronize

SLOT = 2 * 1024 * 1024
SLOTS = 8


class Arena:
    def __init__(self, device: str) -> None:
        self.device = device
        self.device_index = 0
        if device == "cpu":
            memory = Pool().take(SLOT * SLOTS)
            self._flat = memory.data
        else:
            memory, events = registrable_bytes(SLOT * SLOTS, own_device(device))
            synchronize(events)
            self._flat = memory
            self.device_index = memory.device.index
        start = start_of_leaf(memory)
        self.whole = Regions([(start, SLOT * SLOTS)], memory)
        self.slots = Regions([(start + slot * SLOT, SLOT) for slot in range(SLOTS)], memory)

    def copy(self, slot: int, buffers: Sequence[Any], *, outgoing: bool) -> None:
        flat = self._flat[slot * SLOT : (slot + 1) * SLOT]
        with copying(flat):
            if outgoing:
                gather(buffers, flat)
            else:
                scatter(flat, buffers)
