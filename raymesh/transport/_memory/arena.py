"""Slots of host or device memory at a fixed address, for a library to register once."""

import contextlib
from collections.abc import Sequence
from typing import Any

from raymesh.transport._memory.addresses import Regions, start_of_leaf
from raymesh.transport._memory.buffers import Pool, gather, scatter

SLOT = 2 * 1024 * 1024
SLOTS = 8


class Arena:
    def __init__(self, device: str) -> None:
        self.device = device
        self.device_index = 0
        self._stream: Any = None
        if device == "cpu":
            memory = Pool().take(SLOT * SLOTS)
            self._flat = memory.data
        else:
            import torch

            self._stream = torch.cuda.Stream()
            with self._stream:
                memory = self._flat = torch.empty(SLOT * SLOTS, dtype=torch.uint8, device=device)
            self.device_index = memory.device.index
        start = start_of_leaf(memory)
        self.whole = Regions([(start, SLOT * SLOTS)], memory)
        self.slots = Regions([(start + slot * SLOT, SLOT) for slot in range(SLOTS)], memory)

    def copy(self, slot: int, buffers: Sequence[Any], *, outgoing: bool) -> None:
        flat = self._flat[slot * SLOT : (slot + 1) * SLOT]
        with self._stream or contextlib.nullcontext():
            if outgoing:
                gather(buffers, flat)
            else:
                scatter(flat, buffers)
        if self._stream is not None:
            self._stream.synchronize()
