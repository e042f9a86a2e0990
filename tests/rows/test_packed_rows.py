"""Rows that come packed, and the filler."""

import datasets
import pytest
import trl

import collatekit
from collatekit import DataCollatorForCausalLM as Causal
from collatekit import DataCollatorForLanguageModeling as Masking
from tests.support import lists, pack_by_hand, random_rows, rows_of, unpadded

EXAMPLES = rows_of(input_ids=[[5, 6], [7, 8, 9], [10, 11]], completion_mask=[[1, 1], [0, 0, 1], [1, 1]])


@pytest.mark.parametrize("by", ["seq_lengths", "position_ids"])
def test_one_row_for_each_packed_row_and_a_filler_that_is_a_segment(tokenizer, framework, by):
    tokenizer.padding_side = "left"
    rows = [pack_by_hand(group, by) for group in (EXAMPLES[:2], EXAMPLES[2:])]
    expected = {
        "input_ids": [[5, 6, 7, 8, 9], [10, 11, 0, 0, 0]],
        "labels": [[-100, 6, -100, -100, 9], [-100, 11, -100, -100, -100]],
        "position_ids": [[0, 1, 0, 1, 2], [0, 1, 0, 1, 2]],
    }
    fillers = {"completion_mask": 0} | ({"position_ids": 0} if by == "position_ids" else {})
    for given in (rows, tokenizer.pad(rows, pad_to_multiple_of=8, pad_values=fillers)):
        assert lists(Causal(tokenizer, attention="positions")(given, framework)) == expected | {"use_cache": False}
    segments = {"segment_ids": [[1, 1, 2, 2, 2], [1, 1, 0, 0, 0]]}
    assert lists(Causal(tokenizer, attention="segments")(rows, framework)) == expected | segments


def test_the_filler_of_a_flat_row(tokenizer):
    batch = lists(
        Causal(tokenizer, padding_free=True, attention="flash", pad_to_multiple_of=6, return_seq_idx=True)(EXAMPLES)
    )
    assert (batch["cu_seq_lens_q"], batch["max_length_q"]) == ([0, 2, 5, 7, 10, 12], 3)
    assert batch["labels"][0][7:] == [-100] * 5 and batch["seq_idx"][0][6:] == [2, 3, 3, 3, 4, 4]


def test_max_length_cuts_each_example_and_columns_of_examples_come_apart(tokenizer):
    row = pack_by_hand(EXAMPLES) | {"weight": [1, 2, 3], "source": "wiki"}
    batch = lists(Causal(tokenizer, max_length=2, attention="positions")([row]))
    assert (batch["input_ids"], batch["weight"], batch["source"]) == ([[5, 6, 7, 8, 10, 11]], [1, 2, 3], ["wiki"] * 3)


@pytest.mark.parametrize("by", ["seq_lengths", "position_ids"])
@pytest.mark.parametrize("options", [{}, {"whole_word_mask": True, "min_masked": 2}, {"padding_free": True}])
def test_each_example_gets_the_mask_that_it_gets_alone(tokenizer, framework, by, options):
    rows, options = random_rows(6), options | {"seed": 0, "rng": "example", "return_tensors": framework}
    alone = unpadded(Masking(tokenizer, **options | {"padding_free": False})(rows))
    packed = [pack_by_hand(group, by) for group in (rows[:2], rows[2:])]
    packed = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in packed]
    batch = Masking(tokenizer, attention="segments", **options)(packed)
    for index, name in enumerate(["input_ids", "labels"]):
        assert lists(batch[name][batch["segment_ids"] > 0]) == [token for pair in alone for token in pair[index]]
    assert "attention_mask" not in batch


def test_without_masking_no_label_crosses_a_boundary(tokenizer):
    batch = Masking(tokenizer, mlm=False, attention="positions")([pack_by_hand(rows_of(input_ids=[[5, 6], [7, 8]]))])
    assert batch.pop("use_cache") is False
    assert lists(batch) == {"input_ids": [[5, 6, 7, 8]], "labels": [[-100, 6, -100, 8]], "position_ids": [[0, 1, 0, 1]]}


def test_rows_from_trl(tokenizer):
    rows = random_rows(20)
    packed = trl.pack_dataset(datasets.Dataset.from_list(rows), 64)
    batch = Causal(tokenizer, padding_free=True, attention="flash")(list(packed))
    examples = batch["input_ids"][0].tensor_split(batch["cu_seq_lens_q"][1:-1].long())
    assert len(packed) < 20 and sorted(lists(examples)) == sorted(row["input_ids"] for row in rows)


@pytest.mark.parametrize("positions", [[0, 0, 0], [2, 0, 1, 5], [3, 4, 5], [0, 1, 1, 2]])
def test_other_positions_are_passed_on(tokenizer, positions):
    batch = Causal(tokenizer)([{"input_ids": [5] * len(positions), "position_ids": positions}])
    assert lists(batch["position_ids"]) == [positions] and "attention_mask" in batch


def test_lengths_that_do_not_add_up_and_an_unknown_form(tokenizer):
    with pytest.raises(ValueError, match=r"'seq_lengths', row 1: \[1, 1\] do not add up to the row's 3 tokens"):
        Causal(tokenizer)(rows_of(input_ids=[[5], [5, 6, 7]], seq_lengths=[[1], [1, 1]]))
    for kind in (Causal, Masking):
        with pytest.raises(ValueError, match="attention='sdpa' is unknown"):
            kind(tokenizer, attention="sdpa")
    with pytest.raises(ValueError, match="Pass model= too"):
        Causal(tokenizer, padding_free=True, attention="layer_masks")(EXAMPLES)


def test_masking_without_padding_keeps_the_columns_of_examples(tokenizer):
    collator = Masking(tokenizer, padding_free=True, attention="positions")
    batch = lists(collator([{"input_ids": [5, 6], "n": 1, "text": "a"}, {"input_ids": [7], "n": 2, "text": "b"}]))
    assert (batch["n"], batch["text"]) == ([1, 2], ["a", "b"])


@pytest.mark.parametrize("kind", [Causal, Masking])
@pytest.mark.parametrize("unpacked", [{}, {"seq_lengths": None}])
@pytest.mark.parametrize("order", [1, -1])
def test_a_row_that_was_never_packed_is_one_example(tokenizer, kind, unpacked, order):
    rows = [{"input_ids": [5, 6]} | unpacked, {"input_ids": [7, 8, 9], "seq_lengths": [1, 2]}]
    assert lists(kind(tokenizer, attention="segments")(rows[::order])["segment_ids"]) == [[1, 1, 0], [1, 2, 2]][::order]


@pytest.mark.parametrize("kind", [Causal, Masking])
def test_the_first_position_and_seq_idx_on_request(tokenizer, kind):
    collator = kind(tokenizer, padding_free=True, attention="flash", position_ids_start=2, return_seq_idx=True)
    batch = lists(collator(rows_of(input_ids=[[5, 6], [7]])))
    assert (batch["position_ids"], batch["seq_idx"]) == ([[2, 3, 2]], [[0, 0, 1]])


def test_lengths_may_count_the_stored_padding(tokenizer):
    row = {"input_ids": [5, 6, 0, 7, 0], "attention_mask": [1, 1, 0, 1, 0], "seq_lengths": [3, 2]}
    assert lists(Causal(tokenizer, attention="segments")([row])["segment_ids"]) == [[1, 1, 2]]


def test_positions_that_start_later_are_the_rows_own_even_if_packed_rows_are_expected(tokenizer):
    batch = Causal(tokenizer, attention="positions")([{"input_ids": [5, 6], "position_ids": [3, 4]}])
    assert lists(batch["position_ids"]) == [[3, 4]]


@pytest.mark.parametrize("kind", [Causal, Masking, collatekit.Collator, collatekit.DataCollatorForMaskedDiffusion])
@pytest.mark.parametrize("by", ["seq_lengths", "position_ids", "padding_free"])
def test_packing_without_a_model_or_a_form_is_refused_at_the_first_packed_batch(tokenizer, kind, by):
    collator = kind(tokenizer, padding_free=by == "padding_free")
    with pytest.raises(ValueError, match="Pass model=model"):
        collator(EXAMPLES if by == "padding_free" else [pack_by_hand(EXAMPLES, by)])
