import pickle
import tracemalloc

import numpy as np
import pytest

from collatekit.packing.plan import Plan, rows_needed
from tests.packing.lengths import CAPACITY, chat_lengths, lightbinpack_rows, mixing, trl_dataset, trl_rows, two_tasks


def assert_valid(arrangement, lengths, capacity):
    indices, counts = arrangement.values, arrangement.lengths
    assert np.array_equal(np.sort(indices), np.arange(len(lengths)))
    assert counts.sum() == len(lengths) and counts.min() > 0
    assert np.add.reduceat(lengths[indices].astype(np.int64), counts.cumsum() - counts).max() <= capacity


def neighbours(arrangement):
    indices, counts = arrangement.values, arrangement.lengths
    in_one_row = np.diff(np.arange(len(counts)).repeat(counts)) == 0
    return np.compress(in_one_row, indices[:-1] * len(indices) + indices[1:])


@pytest.mark.parametrize(
    ("lengths", "capacity"),
    [
        (chat_lengths(100_000), CAPACITY),
        (np.random.default_rng(0).integers(513, 1025, 100_000), CAPACITY),
        (np.random.default_rng(0).permutation(131_073)[:100_000], 131_072),
        (np.array([2**32 - 1, 5, 2**31, 0]), 2**70),
    ],
    ids=["chat", "triples", "distinct", "vast"],
)
@pytest.mark.parametrize("kind", ["tight", "mixed"])
def test_every_example_is_in_one_row_that_holds_it(lengths, capacity, kind):
    plan, backwards = Plan(lengths, capacity, kind), Plan(lengths[::-1], capacity, kind)
    for arrangement in (plan.in_order(), plan.arrange(0, 0), plan.arrange(-1, 2**32 - 1)):
        assert_valid(arrangement, lengths, capacity)
        assert len(arrangement) == len(plan) == len(backwards)


def test_an_arrangement_is_int64_and_cannot_be_written_to():
    arrangement = Plan(chat_lengths(300), CAPACITY).arrange(0, 0)
    assert arrangement.values.dtype == arrangement.lengths.dtype == np.int64
    with pytest.raises(ValueError, match="read-only"):
        arrangement.values[0] = 0


@pytest.mark.parametrize("kind", ["tight", "mixed"])
def test_no_lengths_give_no_rows(kind):
    plan = Plan(np.zeros(0, np.int64), 8, kind)
    assert len(plan) == 0 and len(plan.arrange(0, 0)) == len(plan.arrange(0, 0).values) == 0


def test_empty_examples_are_spread_and_need_a_row_only_if_there_is_none():
    assert Plan(np.array([8, 8, 8] + [0] * 3001), 8).in_order().lengths.tolist() == [1002, 1001, 1001]
    assert Plan(np.zeros(5, np.int64), 8).in_order().lengths.tolist() == [5]


def test_lengths_over_32_bits_are_refused():
    with pytest.raises(ValueError, match="4,294,967,296 tokens"):
        Plan(np.array([2**32]), 2**33)


@pytest.mark.parametrize("other", [(0, 1), (1, 0), (2**32, 0), (-(2**63), 0), (0, 2**31)])
def test_another_seed_or_epoch_gives_new_neighbours_and_a_new_order(other):
    lengths = chat_lengths(100_000)
    plan = Plan(lengths, CAPACITY)
    first, second = plan.arrange(0, 0), plan.arrange(*other)
    assert np.isin(neighbours(first), neighbours(second)).mean() < 0.03
    longest = [lengths[each.values[each.rows.starts]] for each in (first, second)]
    assert np.abs(np.corrcoef([*longest, range(len(plan))]) - np.eye(3)).max() < 0.03


def test_all_orders_of_a_few_examples_are_equally_likely():
    for capacity in (1, 4):  # four rows, and one
        plan = Plan(np.ones(4, np.int64), capacity)
        orders = [plan.arrange(0, epoch).values for epoch in range(2400)]
        counts = np.unique(orders, axis=0, return_counts=True)[1]
        assert len(counts) == 24 and ((counts - 100) ** 2 / 100).sum() < 50  # chi-squared, p = 0.001


def test_a_pickle_is_small_and_the_same_for_every_dtype_and_after_use():
    lengths = chat_lengths(10_000)
    plan = Plan(lengths, CAPACITY)
    stored, expected = pickle.dumps(plan.saved()), plan.arrange(3, 4).values
    assert len(stored) < 2 * len(lengths) + 300
    for same in (plan, Plan(lengths.astype(np.int16), np.int32(CAPACITY)), Plan(**pickle.loads(stored))):
        assert pickle.dumps(same.saved()) == stored
        assert np.array_equal(same.arrange(np.int64(3), 4).values, expected)


def test_the_plan_keeps_its_own_lengths():
    lengths = np.array([1, 7, 2, 6], np.uint8)
    plan = Plan(lengths, 8)
    lengths[:] = 4
    assert plan.in_order().values.tolist() == [1, 0, 3, 2]


def test_a_million_chat_lengths_come_close_to_the_bound():
    lengths = chat_lengths(1_000_000)
    assert len(Plan(lengths, CAPACITY)) <= 1.0003 * lengths.sum() / CAPACITY


@pytest.mark.parametrize("count", [10_000, 100_000])
def test_mixed_steps_see_both_tasks_for_few_more_rows(count):
    lengths, is_short = two_tasks(count)
    tight, mixed = (mixing(lengths, is_short, kind) for kind in ("tight", "mixed"))
    assert mixed.steps_without_a_task <= 0.01 < 0.3 < tight.steps_without_a_task
    assert mixed.spread_of_examples <= 0.3 < tight.spread_of_examples and mixed.rows <= 1.005 * tight.rows
    assert len(Plan(chat_lengths(count), CAPACITY, "mixed")) <= 1.015 * len(Plan(chat_lengths(count), CAPACITY))


@pytest.mark.parametrize(("histogram", "rows"), [({}, 0), ({0: 3}, 1), ({3: 2, 0: 1, 5: 2}, 2)])
def test_rows_needed_takes_lengths_in_any_order(histogram, rows):
    assert rows_needed(histogram, 8) == rows


def test_triples_save_rows_over_best_fit():
    lengths = np.random.default_rng(0).integers(513, 1025, 100_000)
    assert len(Plan(lengths, CAPACITY)) <= 0.95 * lightbinpack_rows(lengths.tolist())


@pytest.mark.slow
@pytest.mark.parametrize("bounds", [(1, 2049), (1, 100), (300, 900), (600, 1400)])
def test_no_peer_needs_fewer_rows(bounds):
    lengths = np.random.default_rng(0).integers(*bounds, 5000)
    peers = lightbinpack_rows(lengths.tolist()), trl_rows(trl_dataset(lengths))
    assert len(Plan(lengths, CAPACITY)) <= min(peers)


@pytest.mark.slow
def test_ten_million_examples_take_under_500_megabytes():
    lengths = chat_lengths(10_000_000)
    tracemalloc.start()
    try:
        Plan(lengths, CAPACITY).arrange(0, 0)
        assert tracemalloc.get_traced_memory()[1] + lengths.nbytes < 500e6
    finally:
        tracemalloc.stop()
