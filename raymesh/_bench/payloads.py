"""What the benchmark sends, and the tensors that each end of a path holds."""

import math
import re
import zlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from raymesh.errors import ConfigError

if TYPE_CHECKING:
    import torch

DEFAULT_SIZES = ("4KiB", "1MiB", "1000x4KiB", "64MiB", "gpt2")

_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_UNITS |= {"k": 2**10, "kib": 2**10, "m": 2**20, "mib": 2**20, "g": 2**30, "gib": 2**30}


@dataclass(frozen=True)
class Payload:
    """A list of float32 tensors."""

    name: str
    shapes: tuple[tuple[int, ...], ...]

    @property
    def nbytes(self) -> int:
        return 4 * sum(map(math.prod, self.shapes))

    def allocate(self) -> "list[torch.Tensor]":
        import torch

        return [torch.zeros(shape, dtype=torch.float32, device="cpu") for shape in self.shapes]


def parse_payload(size: str | int) -> Payload:
    name = str(size).strip()
    if name.lower() == "gpt2":
        return Payload("gpt2", _gpt2_shapes())
    match = re.fullmatch(r"(?:(\d{1,6})x)?(\d+) ?([a-z]*)", name.lower())
    if not match or match[3] not in _UNITS:
        raise ConfigError(f"{name!r} isn't a size: write it like 4096, 64MiB, 1000x4KiB or gpt2")
    count, nbytes = int(match[1] or 1), int(match[2]) * _UNITS[match[3]]
    if not count or not nbytes or nbytes % 4:
        raise ConfigError(f"size {name!r} must be one or more tensors of whole 4-byte floats")
    return Payload(name, ((nbytes // 4,),) * count)


def _gpt2_shapes() -> tuple[tuple[int, ...], ...]:
    """The 148 parameters of the smallest GPT-2."""
    width = 768
    norm = ((width,), (width,))

    def linear(inputs: int, outputs: int) -> tuple[tuple[int, ...], ...]:
        return (inputs * width, outputs * width), (outputs * width,)

    block = (*norm, *linear(1, 3), *linear(1, 1), *norm, *linear(1, 4), *linear(4, 1))
    return (50257, width), (1024, width), *block * 12, *norm


class TensorHolder:
    """One end of a path. The sender's tensors are random, and the receiver's start at zero."""

    tensors: "list[torch.Tensor]"

    def load(self, payload: Payload, sender: bool) -> None:
        self.tensors = payload.allocate()
        self.arrays = [tensor.numpy() for tensor in self.tensors]
        if sender:
            generator = np.random.default_rng()
            for array in self.arrays:
                generator.random(dtype=np.float32, out=array)

    def clear(self) -> None:
        for array in self.arrays:
            array.fill(0)

    def checksum(self) -> int:
        checksum = 0
        for array in self.arrays:
            checksum = zlib.crc32(array.data, checksum)
        return checksum
