"""Whatever way a value comes, an `into` that can't hold it is refused and left as it was."""

import mmap

import numpy
import pytest
import torch
from waiting import WAIT

from raymesh import ConfigError, Slice
from raymesh._memory import protection
from raymesh._values.split import splitter

WHOLE = torch.arange(16.0).view(4, 4)


def shared_memories():
    """Each is two sources that agree, and an `into` whose two tensors share memory."""
    for share, sources in [
        (lambda own: (own, own), (WHOLE, WHOLE)),
        (lambda own: (own, own.detach()), (WHOLE, WHOLE)),
        (lambda own: (own, own.T), (WHOLE, WHOLE.T.contiguous())),
        (lambda own: (own[:3], own[1:]), (WHOLE[:3], WHOLE[1:])),
        (lambda own: (own[:, :3], own[:, 2:]), (WHOLE[:, :3], WHOLE[:, 2:])),
        (lambda own: (own, own.numpy()[::-1]), (WHOLE, WHOLE.flip(0))),
        (
            lambda own: (Slice(own[:3], (0, 0), (4, 4)), Slice(own[1:], (1, 0), (4, 4))),
            (WHOLE,) * 2,
        ),
    ]:
        own = torch.zeros(4, 4)
        first, second = share(own)
        value = {"a": sources[0].clone(), "b": sources[1].clone(), "other": torch.ones(2)}
        if isinstance(second, numpy.ndarray):
            value["b"] = value["b"].numpy()
        yield value, {"a": first, "b": second, "other": torch.zeros(2)}, own


def test_shared_memory_is_filled_only_from_sources_that_agree(deliver):
    for value, into, own in shared_memories():
        with pytest.raises(ConfigError, match=r"ties value\['a'\] to value\['b'\].*differ"):
            deliver(value | {"b": value["b"] + 1}, into)
        assert not own.any() and not into["other"].any()
        deliver(value, into)
        assert own.equal(WHOLE) and into["other"].all()


def test_one_source_doesnt_fit_one_memory_in_two_ways(deliver):
    own = torch.zeros(4, 4)
    halves = [Slice(own[:2], (top, 0), (4, 4)) for top in (0, 2)]
    for into in ([own, own.T], halves):
        with pytest.raises(ConfigError, match="ties"):
            deliver([WHOLE, WHOLE.detach()], into)


@pytest.mark.parametrize("size", [3, 2_000_000], ids=["pushed", "pulled"])
def test_a_message_that_doesnt_fit_a_tie_stays(ends, size):
    tied = torch.zeros(size)
    receiving = ends.recv(into=[tied, tied])
    ends.send([torch.ones(size), torch.full((size,), 2.0)])
    with pytest.raises(ConfigError, match="Nothing was consumed"):
        receiving.result(WAIT)
    assert [each.mean() for each in ends.recv().result(WAIT)] == [1, 2] and not tied.any()


def test_overlaps_are_found_in_a_known_structure_and_not_among_columns():
    split, flat = splitter(), torch.zeros(8)
    assert not split([flat[:4], flat[4:]], filling=True).overlaps
    assert split([flat[:4], flat[3:7]], filling=True).overlaps == ((0, 1),)
    assert not split(list(torch.zeros(5, 6).chunk(3, 1)), filling=True).overlaps
    with pytest.raises(ConfigError, match="share memory"):
        split(flat.unfold(0, 4, 2), filling=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_read_only_memory_is_refused(deliver):
    memory = mmap.mmap(-1, 64, prot=mmap.PROT_READ)
    tensor = torch.frombuffer(memory, dtype=torch.float32).view(4, 4)
    immutable = next(b for b in [bytes(64) for _ in range(9)] if id(b) % mmap.PAGESIZE < 4000)
    in_bytes = torch.frombuffer(immutable, dtype=torch.float32).view(4, 4)
    deliver({"w": WHOLE}, {"w": torch.zeros(4, 4)})
    for bad in (tensor, tensor.T, Slice(tensor[:2], (0, 0), (4, 4)), tensor.numpy(), in_bytes):
        with pytest.raises(ConfigError, match="read-only"):
            deliver({"w": WHOLE}, {"w": bad})
    assert not any(immutable)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_kernel_without_the_quick_test_gives_the_same_answers(monkeypatch):
    monkeypatch.setattr(protection, "POPULATE_WRITE", -1)
    for writing in (0, mmap.PROT_WRITE):
        memory = mmap.mmap(-1, 64, prot=mmap.PROT_READ | writing)
        storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        assert protection.are_writable([storage]) == bool(writing)
