import numpy as np
import pytest

from raymesh._memory.copier import LARGE, Copier


@pytest.mark.parametrize("size", [0, 5, LARGE - 1, LARGE, LARGE + 7, 3 * LARGE + 1])
@pytest.mark.parametrize(("source_start", "target_start"), [(0, 0), (1, 0), (0, 3), (4, 6)])
def test_both_ways_copy_every_byte_and_no_other(size, source_start, target_start):
    copier = Copier()
    source = memoryview(np.random.default_rng(size).bytes(source_start + size))[source_start:]
    for _ in range(40):  # past the trials
        target = bytearray(target_start + size + 8)
        copier.copy(memoryview(target)[target_start:-8], source)
        assert target == bytes(target_start) + source + bytes(8)
