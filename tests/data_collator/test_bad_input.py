"""Bad input gets an error that names the column, the row, the value and the fix, and nothing changes."""

import copy
import tracemalloc

import numpy as np
import pytest

import collatekit
from collatekit import DataCollatorForLanguageModeling as Masking
from collatekit import DataCollatorForPermutationLanguageModeling as Permutation
from tests.data_collator.test_stored_rows import collate, every_collator
from tests.support import lists, random_rows, rows_of

IDS = [[5, 6], [7]]


@every_collator
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "batch is empty.*Pass at least one"),
        ({"input_ids": []}, "batch is empty"),
        ([{"text": "a"}], "'input_ids' is missing.*Tokenize"),
        ([{"input_ids": [5]}, None], "Row 1 is None"),
        ([{"input_ids": [5]}, {"ids": [6]}], r"Row 1 has no 'input_ids'.*\['ids'\].*same keys"),
        (rows_of(input_ids=[[5], None]), "'input_ids', row 1: None.*filter"),
        (rows_of(input_ids=[[5], [6, None]]), "'input_ids', row 1: None is not a number.*Fill in"),
        (rows_of(input_ids=[[5], [6, "x"]]), "'input_ids', row 1: 'x' is not a number"),
        (rows_of(input_ids=[[5], [6.5]]), "'input_ids', row 1: 6.5 is not"),
        (rows_of(input_ids=[[5], [2**63]]), "'input_ids', row 1: 9223372036854775808 does not fit"),
        (rows_of(input_ids=[[5], [[6, 7], [8, 9]]]), r"'input_ids', row 1: \(2, 2\) is its shape"),
        ({"input_ids": IDS, "labels": [[1]]}, "'labels' has 1 rows, but the batch has 2"),
    ],
)
def test_rows_that_no_collator_takes(kind, framework, rows, message):
    before = copy.deepcopy(rows)
    with pytest.raises(ValueError, match=message):
        collate(kind, rows, framework)
    assert rows == before


@pytest.mark.parametrize(
    ("kind", "columns", "message"),
    [
        ("padding", {"label": [1, None]}, "'label', row 1: None"),
        (
            "padding",
            {"attention_mask": [[1, 1], [1, 1]]},
            "'attention_mask', row 1: its length is 2, but the row has 1 ids",
        ),
        ("seq2seq", {"labels": [[1], None]}, "'labels', row 1: None"),
        ("seq2seq", {"labels": [[1], [2.5]]}, "'labels', row 1: 2.5"),
        ("tagging", {"labels": [[1, 2], [3, 4]]}, "'labels', row 1: its length is 2, but the row has 1 ids. Truncate"),
        ("tagging", {"labels": [[1, 2, 3], [4]]}, "'labels', row 0: its length is 3"),
        ("tagging", {"labels": [[1, 2], [0.5]]}, "'labels', row 1: 0.5 is not a 64-bit integer.*round"),
        ("tagging", {"labels": [["O", "B"], ["O"]]}, "'labels', row 0: 'O' is not a number. Encode"),
        ("flattening", {"labels": [[1, 2], [3, 4]]}, "'labels', row 1: its length is 2, but the row has 1 ids"),
        ("causal", {"completion_mask": [[1], [1]]}, "'completion_mask', row 0: its length is 1"),
        ("example", {"word_ids": [[0], [0]]}, "'word_ids', row 0: its length is 1"),
    ],
)
def test_columns_that_do_not_fit_their_ids(framework, kind, columns, message):
    with pytest.raises(ValueError, match=message):
        collate(kind, rows_of(input_ids=IDS, **columns), framework)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (rows_of(label=[1.0, None]), "'label', row 1: None"),
        (rows_of(input_ids=IDS), r"'input_ids', row 1: \(1,\) is its shape.*DataCollatorWithPadding"),
        (IDS, "needs column names"),
    ],
)
def test_what_the_default_collator_refuses(framework, rows, message):
    with pytest.raises(ValueError, match=message):
        collatekit.default_data_collator(rows, framework)


def test_uneven_numbers_of_choices(tokenizer, framework):
    collator = collatekit.DataCollatorForMultipleChoice(tokenizer, return_tensors=framework)
    with pytest.raises(ValueError, match=r"'input_ids', row 1: .* has 3 choices, but row 0 has 2"):
        collator(rows_of(input_ids=[[[5], [6]], [[5], [6], [7]]], label=[0, 2]))


def test_ragged_rows_over_max_length(tokenizer):
    with pytest.raises(ValueError, match=r"'input_ids', row 0: its length is 2, but max_length is 1.*truncation=True"):
        collatekit.DataCollatorWithPadding(tokenizer, "max_length", 1)(rows_of(input_ids=IDS))


def test_columns_of_different_sizes_raise_what_upstream_raises(tokenizer):
    with pytest.raises(AssertionError, match="'label' has 1 rows"):
        tokenizer.pad({"input_ids": IDS, "label": [1]})


def test_integers_that_jax_would_wrap(tokenizer):
    with pytest.raises(ValueError, match=r"'key', row 1: 4294967296 does not fit in 32 bits.*jax_enable_x64"):
        tokenizer.pad(rows_of(input_ids=IDS, key=[1, 2**32]), return_tensors="jax")


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (Masking, {"pad_to_multiple_of": 0}, "pad_to_multiple_of=0"),
        (collatekit.DataCollatorForSeq2Seq, {"pad_to_multiple_of": -8}, "pad_to_multiple_of=-8"),
        (Masking, {"mlm_probability": float("nan")}, "mlm_probability=nan"),
        (Masking, {"mask_replace_prob": 1.5}, "mask_replace_prob=1.5"),
        (Masking, {"random_replace_prob": 0.3}, "add up to more than 1"),
        (Masking, {"mlm": False, "whole_word_mask": True}, "needs mlm=True"),
        (Masking, {"min_masked": -1}, "min_masked=-1"),
        (Masking, {"rng": "example"}, "needs a seed"),
        (Masking, {"rng": "row", "seed": 0}, "rng='row'"),
        (Masking, {"id_column": "id", "seed": 0}, 'rng="example"'),
        (Permutation, {"plm_probability": 0}, "plm_probability=0"),
        (Permutation, {"max_span_length": 0}, "max_span_length=0"),
        (Masking, {"return_tensors": "torch"}, "return_tensors='torch'"),
        (lambda tokenizer, **options: collatekit.DefaultDataCollator(**options), {"return_tensors": "x"}, "'x'"),
    ],
)
def test_bad_settings(tokenizer, kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(tokenizer, **options)(rows_of(input_ids=IDS))


@pytest.mark.parametrize(
    "call",
    [
        lambda tokenizer: Masking(tokenizer, pad_to_multiple_of=10**12, return_tensors="np")(IDS),
        lambda tokenizer: tokenizer.pad(rows_of(input_ids=IDS), pad_to_multiple_of=10**12, return_tensors="np"),
        lambda tokenizer: tokenizer.pad(rows_of(input_ids=IDS), pad_to_multiple_of=10**12),
        lambda tokenizer: tokenizer.pad({"input_ids": [5]}, "max_length", 10**12),
        lambda tokenizer: tokenizer("w5", padding="max_length", max_length=10**12),
        lambda tokenizer: Permutation(tokenizer, return_tensors="np")([np.full(50_000, 5)]),
    ],
)
def test_an_absurd_array_is_refused_before_it_is_allocated(tokenizer, call):
    tracemalloc.start()
    with pytest.raises(ValueError, match="the limit is 17,179,869,184 bytes"):
        call(tokenizer)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7


@pytest.mark.parametrize("kind", [Masking, Permutation, collatekit.DataCollatorForWholeWordMask])
def test_a_refused_batch_leaves_the_generator_as_it_was(tokenizer, framework, kind):
    disturbed, calm = (kind(tokenizer, seed=1, return_tensors=framework) for _ in range(2))
    rows = random_rows(4)
    for _ in range(2):
        with pytest.raises(ValueError, match="row 4"):
            disturbed([*rows, {"input_ids": [None]}])
        assert lists(disturbed(rows)) == lists(calm(rows))


def test_replacement_shares_that_sum_to_one(tokenizer, framework):
    options = {"mlm_probability": 1, "mask_replace_prob": 0.8, "random_replace_prob": 0.2, "seed": 0}
    ids = np.asarray(Masking(tokenizer, return_tensors=framework, **options)([[5] * 5000])["input_ids"])
    assert 0.77 < (ids == 4).mean() < 0.83 and (ids == 5).mean() < 0.01


def test_permutation_pads_to_an_even_width_and_needs_no_pad_token_if_it_is(tokenizer, framework):
    collator = Permutation(tokenizer, return_tensors=framework)
    assert tuple(collator([[5, 6, 7]])["perm_mask"].shape) == (1, 4, 4)
    tokenizer.pad_token = None
    assert tuple(collator([[5, 6], [7, 8]])["labels"].shape) == (2, 2)


@pytest.mark.parametrize("kind", ["padding", "seq2seq", "tagging", "masking", "whole words", "permutation", "causal"])
def test_the_size_limit_counts_the_whole_output(monkeypatch, kind):
    ids = [[5] * (40 if kind == "permutation" else 2000), *[[6]] * 999]
    rows = rows_of(input_ids=ids, labels=ids, loss_mask=ids)
    size = sum(value.numel() * value.element_size() for value in collate(kind, rows).values())
    monkeypatch.setattr("collatekit.layout.padded.MAX_BATCH_BYTES", size)
    collate(kind, rows)
    monkeypatch.setattr("collatekit.layout.padded.MAX_BATCH_BYTES", size - 1)
    tracemalloc.start()
    with pytest.raises(ValueError, match="but the limit is"):
        collate(kind, rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 20
