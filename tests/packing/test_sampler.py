import itertools
import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from collatekit import TokenBudgetSampler
from tests.packing.lengths import chat_lengths, padding_share
from tests.support import run_python, tensor

LENGTHS = [3 + index * 7 % 11 for index in range(60)]


def sampler(epoch=None, **options):
    made = TokenBudgetSampler(**{"lengths": LENGTHS, "max_tokens": 40} | options)
    if epoch is not None:
        made.set_epoch(epoch)
    return made


def state_after(batches, epoch):
    stopped = sampler(epoch)
    list(itertools.islice(stopped, batches))
    return json.loads(json.dumps(stopped.state_dict()))


@given(st.lists(st.integers(0, 24), min_size=14, max_size=99), st.integers(1, 7), st.sampled_from([None, 3, 8]))
def test_ranks_share_all_examples_in_equally_many_batches_within_the_budget(lengths, world_size, multiple):
    options = {"lengths": lengths, "max_tokens": 50, "world_size": world_size, "pad_to_multiple_of": multiple}
    ranks = [list(sampler(3, rank=rank, **options)) for rank in range(world_size)]
    assert {len(batches) for batches in ranks} == {len(sampler(**options))}
    batches = [batch for batches in ranks for batch in batches]
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    for batch in batches:
        width = max(lengths[index] for index in batch)
        assert len(batch) * (width + -width % (multiple or 1)) <= 50


def test_padding_is_under_one_percent_with_other_batches_in_each_epoch():
    lengths = chat_lengths(100_000)
    first, second = (list(sampler(epoch, lengths=lengths, max_tokens=16_384)) for epoch in (0, 1))
    assert padding_share(first, lengths) < 0.01
    assert len({*map(frozenset, first)} & {*map(frozenset, second)}) < 0.01 * len(first)


def test_seed_and_epoch_decide_the_batches():
    once = sampler()
    assert list(once) == list(once) == list(sampler(0)) == list(pickle.loads(pickle.dumps(once)))
    assert list(sampler(1)) != list(once) != list(sampler(seed=1))
    assert {type(index) for batch in once for index in batch} == {int}


def test_no_examples_give_no_batches_and_a_budget_may_be_vast():
    assert list(sampler(lengths=[], world_size=2)) == []
    assert [len(batch) for batch in sampler(max_tokens=10**30)] == [60]


def test_lengths_as_any_tensor(framework):
    assert list(sampler(lengths=tensor(LENGTHS, framework, np.int32))) == list(sampler())


def test_lengths_in_other_containers():
    import datasets
    import pyarrow

    stored = datasets.Dataset.from_dict({"length": LENGTHS[::-1]}).select(range(59, -1, -1))
    columns = [stored["length"], stored.with_format("numpy")["length"], pyarrow.chunked_array([LENGTHS])]
    for lengths in [tuple(LENGTHS), np.array(LENGTHS, np.uint8), np.array(LENGTHS, float), *columns]:
        assert list(sampler(lengths=lengths)) == list(sampler())


def test_a_column_is_read_in_one_slice():
    class Column:
        def __getitem__(self, key):
            assert key == slice(None)
            return LENGTHS

    assert list(sampler(lengths=Column())) == list(sampler())


def test_it_imports_no_framework():
    code = """
        import sys
        from collatekit import TokenBudgetSampler
        print(len(list(TokenBudgetSampler([1, 2], 4))), {"torch", "tensorflow", "jax"} & sys.modules.keys())
    """
    assert run_python(code=code).stdout == "1 set()\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 0}, "max_tokens=0 is not valid"),
        ({"seed": None}, "seed=None .* Pass seed=0"),
        ({"seed": 2**64}, "at most 64 bits"),
        ({"seed": -(2**63) - 1}, "at most 64 bits"),
        ({"rank": 1}, "rank=1 is not below world_size=1"),
        ({"rank": -1}, "rank=-1 is not valid"),
        ({"world_size": 0}, "world_size=0 is not valid"),
        ({"pad_to_multiple_of": 0}, "pad_to_multiple_of=0 is not valid"),
        ({"pad_to_multiple_of": 64}, "pad_to_multiple_of=64 is more than max_tokens=40"),
        ({"epoch": -1}, "epoch=-1 is not valid"),
        ({"lengths": [3, 41, 50]}, "2 of the 3 examples. The first is example 1, of 41 tokens. Pass max_tokens=50"),
        ({"lengths": [3, 33], "pad_to_multiple_of": 16}, "33 tokens, or 48 once padded. Pass max_tokens=48"),
        ({"lengths": [3, 3], "world_size": 3}, "world_size=3 is more than the number of examples, 2"),
        ({"lengths": [40] * 5, "world_size": 3}, "5 examples need 5 batches.* leave out 2"),
        ({"lengths": [3, -1]}, r"lengths\[1\] is -1"),
        ({"lengths": [3, 2.5]}, r"lengths\[1\] is 2.5"),
        ({"lengths": [3, float("inf")]}, r"lengths\[1\] is inf"),
        *(
            ({"lengths": lengths}, "is not a sequence of numbers. Pass one whole number")
            for lengths in [5, "length", [3, None], [[1], [2]], [[1], [2, 3]], [{"a": 1}], {"a": 1}, iter([1]), [True]]
        ),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        sampler(**options)


@pytest.mark.parametrize("used", [0, 4, len(sampler())])
@pytest.mark.parametrize("calls", ["load", "set load", "load set"])
def test_a_state_resumes_its_epoch_once(used, calls):
    resumed, whole = sampler(), list(sampler(2))
    for call in calls.split():
        resumed.set_epoch(2) if call == "set" else resumed.load_state_dict(state_after(used, epoch=2))
    assert resumed.state_dict() == state_after(used, epoch=2)
    assert list(resumed) == whole[used:] and list(resumed) == whole


def test_a_later_epoch_starts_from_its_beginning_whichever_call_comes_first():
    first, second = sampler(3), sampler()
    for resumed in (first, second):
        resumed.load_state_dict(state_after(4, epoch=2))
    second.set_epoch(3)
    assert list(first) == list(second) == list(sampler(3))


def test_a_sampler_in_use_goes_back_to_an_earlier_state():
    used = sampler(5)
    abandoned = iter(used)
    next(abandoned)
    used.load_state_dict(state_after(4, epoch=2))
    next(abandoned)
    assert list(used) == list(sampler(2))[4:]


def test_one_ranks_state_serves_another():
    first, second = (sampler(rank=rank, world_size=2) for rank in (0, 1))
    expected = list(second)[1:]
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert list(second) == expected


@pytest.mark.parametrize(
    "other", [{"seed": 1}, {"max_tokens": 41}, {"world_size": 2}, {"pad_to_multiple_of": 2}, {"lengths": LENGTHS[::-1]}]
)
def test_a_state_of_other_batches_is_refused(other):
    with pytest.raises(ValueError, match=f"The state has {next(iter(other))}"):
        sampler(**other).load_state_dict(state_after(1, epoch=0))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (None, "is not the state"),
        ({"epoch": 0}, "is not the state"),
        (sampler().state_dict() | {"batches": 99}, "batches=99 is past"),
        (sampler().state_dict() | {"batches": -1}, "batches=-1 is not valid"),
        (sampler().state_dict() | {"epoch": 2**32}, "32 bits"),
    ],
)
def test_a_broken_state_is_refused(state, message):
    with pytest.raises(ValueError, match=message):
        sampler().load_state_dict(state)
