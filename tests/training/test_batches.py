"""`Batches` and its micro-batches, for any rank of any size, without a group."""

import contextlib
import copy
import pickle
import tracemalloc

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from raymesh import Batches, ConfigError
from raymesh._training import batches as module
from raymesh._training.micro_batches import MicroBatches


@contextlib.contextmanager
def as_rank(rank, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_current_place", lambda: (rank, size))
        yield


def on_each_rank(size, function):
    results = []
    for rank in range(size):
        with as_rank(rank, size):
            results.append(function())
    return results


@st.composite
def shapes(draw):
    rows = draw(st.integers(1, 120))
    batch_size = draw(st.integers(1, rows))
    return rows, batch_size, draw(st.integers(1, min(batch_size, 7)))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(shapes(), st.integers(0, 3), st.booleans())
def test_each_row_comes_once_an_epoch_at_the_same_step_for_any_size(shape, epoch, shuffle):
    rows, batch_size, size = shape
    batches = Batches(rows, batch_size, seed=7, shuffle=shuffle)
    assert len(batches) == rows // batch_size
    steps = range(epoch * len(batches), (epoch + 1) * len(batches))
    alone = [batches[step] for step in steps]
    assert sorted(row for step in alone for row in step) == list(range(rows))
    assert batch_size <= min(map(len, alone)) >= max(map(len, alone)) - 1
    shares = on_each_rank(size, lambda: [(batches[step], batches.weight(step)) for step in steps])
    for expected, *of_ranks in zip(alone, *shares, strict=True):
        assert [row for share, _ in of_ranks for row in share] == expected
        means = [numpy.mean(share) * weight for share, weight in of_ranks]
        assert numpy.mean(means) == pytest.approx(numpy.mean(expected))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(shapes(), st.integers(1, 5))
def test_micro_batches_are_bounded_equally_many_and_weighted_to_the_mean(shape, most_rows):
    rows, batch_size, size = shape
    batches = Batches(rows, batch_size)
    sampler = MicroBatches(batches, rows, size, most_rows)
    sampler.start = step = 2 * len(batches) - 1
    whole = batches[step]
    shares = on_each_rank(size, lambda: list(zip(sampler, sampler.weights(step), strict=True)))
    (count,) = {len(share) for share in shares}
    largest_step = -(-rows // len(batches))
    most_passes = -(-largest_step // (size * most_rows))
    assert (count - 1) * size * most_rows < len(whole) and count <= most_passes
    passes = [each for share in shares for each in share]
    assert all(1 <= len(part) <= most_rows for part, _ in passes)
    assert [row for part, weight in passes if weight for row in part] == whole
    assert most_rows == 1 or all(weight for _, weight in passes)
    total = sum(numpy.mean(part) * weight for part, weight in passes)
    assert total / size == pytest.approx(numpy.mean(whole))


def test_the_order_stays_the_same_in_every_release():
    assert Batches(10, 5, seed=3)[3] == [3, 5, 0, 8, 6]
    assert Batches(10**9, 3)[10**12] == [268180060, 488879296, 863045404]


def test_epochs_and_seeds_have_orders_of_their_own_and_every_order_is_as_likely():
    batches = Batches(50, 50)
    orders = numpy.array([batches[epoch] for epoch in range(1000)])
    assert len({*map(tuple, orders), tuple(Batches(50, 50, seed=1)[0])}) == 1001
    at_place = numpy.array([numpy.bincount(column, minlength=50) for column in orders.T])
    assert 0.85 < at_place.var() / 20 < 1.15
    gaps = numpy.bincount((numpy.diff(orders) % 50).ravel())[1:]
    assert gaps.min() > 850 and gaps.max() < 1150


def test_memory_does_not_grow_with_the_rows():
    tracemalloc.start()
    batches = Batches(10**15, 64)
    rows = next(iter(batches.since(10**13)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(set(rows)) == 64 and peak < 100_000


def test_since_serves_a_loader_with_workers_to_the_end_of_the_epoch():
    with as_rank(1, 2):
        batches = Batches(23, 4)
        loader = DataLoader(torch.arange(23), batch_sampler=batches.since(7), num_workers=1)
        assert len(loader) == 3
        assert [rows.tolist() for rows in loader] == [batches[step] for step in (7, 8, 9)]
        assert list(batches) == [batches[step] for step in range(5)]


def test_a_copy_keeps_its_rank_outside_a_group_and_takes_that_of_a_group():
    with as_rank(1, 2):
        sent = pickle.dumps(Batches(8, 4, shuffle=False))
    batches = pickle.loads(sent)
    assert copy.copy(batches)[0] == [2, 3]
    with as_rank(0, 4):
        assert batches[0] == [0]


def test_a_group_larger_than_the_batch_is_refused():
    with as_rank(0, 5), pytest.raises(ConfigError, match=r"4 rows .* 5 ranks"):
        Batches(100, 4)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Batches([1, 2], 1), "rows is a whole number from 1"),
        (lambda: Batches(0, 1), "rows is"),
        (lambda: Batches(1 << 63, 1), "at most"),
        (lambda: Batches(8, 2.5), "batch_size is"),
        (lambda: Batches(8, 9), "more rows than the 8"),
        (lambda: Batches(8, 2, seed=None), "seed is"),
        (lambda: Batches(8, 2, shuffle="no"), "shuffle is"),
        (lambda: Batches(8, 2)[-1], "step is"),
        (lambda: Batches(8, 2)[1:], "step is"),
    ],
)
def test_bad_input_names_its_cause(make, cause):
    with pytest.raises(ConfigError, match=cause):
        make()
