import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import collatekit as kit
from collatekit.layout.unpacking import unpack_batch
from tests.support import PAD, pack_by_hand, tensor, tiny_tokenizer

EXAMPLES = st.lists(st.integers(5, 99), min_size=1, max_size=6)
PACKED_ROWS = st.lists(st.lists(EXAMPLES, min_size=1, max_size=4), min_size=1, max_size=3)
RIGHT, LEFT = tiny_tokenizer(kit), tiny_tokenizer(kit, padding_side="left")


def examples(batch, pad_id=PAD):
    found = unpack_batch(batch, pad_id)
    ids = np.asarray(batch["input_ids"]).reshape(-1)
    tokens = found.tokens(ids)
    assert ids[found.cells().values].tolist() == tokens.values.tolist()
    return [part.tolist() for part in np.split(tokens.values, tokens.rows.ends)[:-1]], found.counts


@pytest.mark.parametrize("tokenizer", [RIGHT, LEFT])
@pytest.mark.parametrize("removed", [None, "attention_mask"])
@given(st.lists(EXAMPLES, min_size=1, max_size=4))
def test_padded_batches_give_their_rows_back(tokenizer, removed, rows):
    batch = kit.DataCollatorForCausalLM(tokenizer, pad_to_multiple_of=4, return_tensors="np")(rows)
    assert examples({name: batch[name] for name in batch if name != removed}) == (rows, [1] * len(rows))


@pytest.mark.parametrize(
    ("attention", "removed"),
    [(name, None) for name in ("positions", "flash", "mask", "square_mask", "segments")]
    + [(name, "position_ids") for name in ("flash", "mask", "square_mask")],
)
@given(PACKED_ROWS)
def test_packed_batches_give_their_examples_back(attention, removed, groups):
    collator = kit.DataCollatorForCausalLM(RIGHT, attention=attention, pad_to_multiple_of=32, return_tensors="np")
    batch = collator([pack_by_hand([{"input_ids": ids} for ids in group]) for group in groups])
    counts = [sum(map(len, groups))] if attention == "flash" else list(map(len, groups))
    expected = [ids for group in groups for ids in group], counts
    assert examples({name: batch[name] for name in batch if name != removed}) == expected


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"position_ids": [0, 1, 0, 1, 0, 1]}, [[5, 0]]),  # a filler of two segments
        ({"position_ids": [0, 1, 0, 0, 0, 0]}, [[5, 0]]),  # as trl pads positions
        ({"position_ids": [0, 1, 0, 1, 0, 1], "labels": [-100, 0, -100, 0, -100, -100]}, [[5, 0], [0, 0]]),
        ({"position_ids": [0, 1, 2, 0, 1, 0], "segment_ids": [1, 1, 1, 2, 2, 0]}, [[5, 0, 0], [0, 0]]),
        ({"position_ids": [0, 0, 0, 0, 1, 2], "segment_ids": [1, 2, 3, 0, 0, 0]}, [[5], [0], [0]]),
        ({"position_ids": [0, 1, 0, 1, 0, 0], "attention_mask": [1, 1, 1, 1, 0, 0]}, [[5, 0], [0, 0]]),
        ({"position_ids": [0, 2, 4, 6, 0, 0], "attention_mask": [1, 1, 1, 1, 0, 0]}, [[5, 0, 0, 0]]),
        ({"seq_idx": [0, 0, 1, 1, 1, 1]}, [[5, 0]]),
        ({"seq_lengths": [1, 2], "attention_mask": [1, 1, 1, 0, 0, 0]}, [[5], [0, 0]]),
        ({"attention_mask": [1.0, 1.0, 0.0, 0.0, 0.0, 0.0]}, [[5, 0]]),
        ({"attention_mask": [0.0, 1.0, 1.0, 1.0, 1.0, 1.0], "sentence_order_label": 1}, [[5]]),
        ({"segment_ids": [0, 0, 0, 1, 1, 1]}, [[5]]),
        ({"labels": [5, 0, -100, -100, -100, -100]}, [[5, 0]]),
    ],
)
def test_what_tells_tokens_from_padding_when_they_have_the_same_id(columns, expected):
    assert examples({"input_ids": [5, 0, 0, 0, 0, 0]} | columns)[0] == expected


def test_a_pad_id_between_tokens_is_a_token():
    assert examples({"input_ids": [[0, 5, 0, 6, 0]]})[0] == [[5, 0, 6]]
    assert examples({"input_ids": [[5, 0, 6]], "position_ids": [[0, 0, 0]]})[0] == [[5], [0], [6]]
    assert examples({"input_ids": [[0, 5, 0]]}, pad_id=None)[0] == [[0, 5, 0]]


def test_choices_are_rows_and_empty_rows_stay(framework):
    batch = {"input_ids": [[[5, 6], [7, 0]], [[8, 0], [0, 0]]], "attention_mask": [[[1, 1], [1, 0]], [[1, 0], [0, 0]]]}
    found = examples({name: tensor(value, framework) for name, value in batch.items()})
    assert found == ([[5, 6], [7], [8], []], [1] * 4)


def test_a_mask_for_each_type_of_layer():
    mask = np.where([[1, 0, 0], [1, 1, 0], [0, 0, 1]], 0.0, -1e9)[None, None]
    assert examples({"input_ids": [[5, 6, 7]], "attention_mask": {"full_attention": mask}})[0] == [[5, 6], [7]]
