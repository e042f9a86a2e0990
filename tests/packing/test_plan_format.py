"""Plans are stored data. If a test here fails, change the code back."""

import hashlib
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from collatekit import PackedDataset, TokenBudgetSampler
from collatekit.packing.plan import Plan
from tests.packing import by_the_page
from utils.releases import ROOT

STORED = json.loads((ROOT / "tests/stored/plans-v1.json").read_text())
MIXED = json.loads((ROOT / "tests/stored/plans-mixed-v1.json").read_text())
GROUPED = json.loads((ROOT / "tests/stored/plans-grouped-v1.json").read_text())
SEEDS, EPOCHS = st.integers(-(2**63), 2**64 - 1), st.integers(0, 2**32 - 1)


def rows(lengths, capacity, seed=None, epoch=0, plan="tight"):
    planned = Plan(np.array(lengths, np.int64), capacity, plan)
    arrangement = planned.in_order() if seed is None else planned.arrange(seed, epoch)
    return [row.tolist() for row in np.split(arrangement.values, arrangement.rows.ends)[:-1]]


def grouped_rows(examples, values, capacity, seed=0, epoch=0, plan="tight", reserve=0):
    columns = {"input_ids": examples, "group": values, "number": list(range(len(values)))}
    packed = PackedDataset(columns, capacity, seed=seed, plan=plan, reserve=reserve, group_by="group")
    packed.set_epoch(epoch)
    return [row["number"] for row in packed]


def from_runs(runs):
    """Each example is stored as pairs of an id and how often it stands there."""
    return [[token for token, count in example for _ in range(count)] for example in runs]


def batches(lengths, max_tokens, epoch, **options):
    sampler = TokenBudgetSampler(lengths, max_tokens, **options)
    sampler.set_epoch(epoch)
    return list(sampler)


def digest_of_a_large_plan(count, shortest, longest, capacity, plan="tight"):
    words = np.frombuffer(hashlib.shake_128(b"lengths").digest(4 * count), "<u4")
    planned = rows(shortest + words % (longest - shortest + 1), capacity, seed=1, epoch=2, plan=plan)
    return hashlib.sha256(json.dumps(planned).encode()).hexdigest()


@pytest.mark.parametrize("implementation", [rows, by_the_page.rows])
def test_frozen_rows(implementation):
    cases = STORED["rows"] + MIXED["rows"]
    assert [implementation(**case["given"]) for case in cases] == [case["gives"] for case in cases]


@pytest.mark.parametrize("implementation", [grouped_rows, by_the_page.grouped_rows])
def test_frozen_grouped_rows(implementation):
    examples, cases = from_runs(GROUPED["runs"]), GROUPED["rows"]
    found = [implementation(examples, GROUPED["values"], **case["given"]) for case in cases]
    assert found == [case["gives"] for case in cases]


@given(st.data(), st.integers(48, 130), SEEDS, EPOCHS, st.sampled_from(["tight", "mixed"]), st.integers(0, 3))
def test_grouped_rows_follow_the_page(data, capacity, seed, epoch, plan, reserve):
    run = st.tuples(st.sampled_from([1, 256]), st.sampled_from([1, 7, 8, 9]))
    tails = data.draw(st.lists(st.lists(run, min_size=1, max_size=4), min_size=1, max_size=25))
    examples = from_runs([[(5, 8), *tail] for tail in tails])
    values = [data.draw(st.sampled_from([0, 0, 0, 1, 2, None])) for _ in examples]
    arguments = examples, values, capacity, seed, epoch, plan, reserve
    assert grouped_rows(*arguments) == by_the_page.grouped_rows(*arguments)


@pytest.mark.parametrize("implementation", [batches, by_the_page.batches])
def test_frozen_batches(implementation):
    cases = STORED["batches"]
    assert [implementation(**case["given"]) for case in cases] == [case["gives"] for case in cases]


@pytest.mark.parametrize("case", STORED["digests"] + MIXED["digests"], ids=lambda case: str(case["given"]["longest"]))
def test_frozen_large_plans(case):
    assert digest_of_a_large_plan(**case["given"]) == case["gives"]


@given(st.data(), st.integers(1, 70), st.none() | SEEDS, EPOCHS)
def test_rows_follow_the_page(data, capacity, seed, epoch):
    lengths = data.draw(st.lists(st.integers(0, capacity), max_size=80))
    assert rows(lengths, capacity, seed, epoch) == by_the_page.rows(lengths, capacity, seed, epoch)


@given(st.data(), st.integers(1, 70), st.none() | SEEDS, EPOCHS)
def test_mixed_rows_follow_the_page(data, capacity, seed, epoch):
    lengths = data.draw(st.lists(st.integers(0, capacity), max_size=80))
    assert rows(lengths, capacity, seed, epoch, "mixed") == by_the_page.rows(lengths, capacity, seed, epoch, "mixed")


def test_mixed_rows_follow_the_page_where_rows_are_added():
    random, added = np.random.default_rng(0), 0
    for seed in range(60):
        capacity = int(random.integers(20, 300))
        lengths = random.integers(random.integers(1, capacity // 4), capacity * 2 // 3, 120).tolist()
        planned = rows(lengths, capacity, seed, plan="mixed")
        assert planned == by_the_page.rows(lengths, capacity, seed, plan="mixed")
        added += len(planned) > len(rows(lengths, capacity))
    assert added > 10


def test_rows_follow_the_page_where_triples_compete():
    random, wins = np.random.default_rng(0), 0
    for seed in range(150):
        capacity = int(random.integers(9, 100))
        lengths = random.integers(random.integers(1, capacity // 3), capacity // 2 + 3, 90).tolist()
        planned = rows(lengths, capacity, seed)
        assert planned == by_the_page.rows(lengths, capacity, seed)
        wins += len(planned) < len(by_the_page.best_fit(lengths, capacity))
    assert 20 < wins < 130


@pytest.mark.parametrize(("full_rows", "saved"), [(96, 1), (97, 0)])
def test_triples_are_tried_only_above_one_percent(full_rows, saved):
    lengths = [4, 3, 3] * 3 + [10] * full_rows
    assert len(rows(lengths, 10)) == len(by_the_page.rows(lengths, 10)) == full_rows + 4 - saved


@pytest.mark.parametrize(("capacity", "expected"), [(131_072, 2), (131_073, 3)])
def test_triples_are_tried_only_up_to_a_capacity(capacity, expected):
    lengths = [capacity - 80_000, 40_000, 40_000] * 2
    assert len(rows(lengths, capacity)) == len(by_the_page.rows(lengths, capacity)) == expected


@given(st.lists(st.integers(0, 20), min_size=10, max_size=80), SEEDS, EPOCHS, st.integers(1, 5), st.integers(1, 8))
def test_batches_follow_the_page(lengths, seed, epoch, world_size, multiple):
    for rank in range(world_size):
        options = {"seed": seed, "rank": rank, "world_size": world_size, "pad_to_multiple_of": multiple}
        assert batches(lengths, 60, epoch, **options) == by_the_page.batches(lengths, 60, epoch, **options)
