"""A mapping that is used again shows its segment's new bytes, and none of its last user's."""

import os

import pytest

from raymesh._memory import private_maps
from raymesh._memory.addresses import start_of
from raymesh._memory.segments import Segment, new_stamp

SIZE = 2 << 20


@pytest.fixture
def segment():
    segment = Segment(SIZE)
    segment.path = f"/proc/self/fd/{segment.descriptor}"
    return segment


def refill(segment, fill):
    assert segment.stamp(new_stamp())
    segment.memory[:SIZE] = bytes([fill]) * SIZE


@pytest.mark.parametrize("written", [None, 0, SIZE // 2, SIZE - 1])
def test_only_a_mapping_without_writes_is_used_again(segment, written):
    maps, starts = private_maps.PrivateMaps(), set()
    for fill in range(1, 3):
        refill(segment, fill)
        array = maps.open(segment.path)
        assert (array[:SIZE] == fill).all() and array[-1] and not segment.stamp(new_stamp())
        if written is not None:
            array[written] = 9
        starts.add(start_of(array))
        del array
    assert len(starts) == (1 if written is None else 2)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_keeps_the_segment_from_being_reused(segment):
    array = private_maps.PrivateMaps().open(segment.path)
    exit_end, entry = os.pipe()
    if not (child := os.fork()):
        os.read(exit_end, 1)
        os._exit(0)
    del array
    is_reused = segment.stamp(new_stamp())
    os.write(entry, b".")
    os.waitpid(child, 0)
    os.close(entry), os.close(exit_end)
    assert not is_reused and segment.stamp(new_stamp())


def test_kept_mappings_are_bounded_in_bytes_and_in_time(monkeypatch):
    maps, segments = private_maps.PrivateMaps(), [Segment(SIZE) for _ in range(5)]
    monkeypatch.setattr(private_maps, "_MOST_BYTES", SIZE)
    for each in segments:
        maps.open(f"/proc/self/fd/{each.descriptor}")
    assert len(maps._kept) == 2
    monkeypatch.setattr(private_maps, "_KEPT_SECONDS", 0)
    maps.trim()
    assert not maps._kept
