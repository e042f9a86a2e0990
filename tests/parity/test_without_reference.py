"""Where upstream has no working path, fixed output equals another framework's and random output has its properties."""

import numpy as np
import pytest

import collatekit
from tests.support import FIRST_PIECE, MASK, dtype_of, framework_of, lists, random_rows, rows_of


def test_flattening_on_tensorflow_equals_numpy():
    collator = collatekit.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    ours, expected = (collator(random_rows(5), framework) for framework in ("tf", "np"))
    assert lists(ours) == lists(expected) and framework_of(ours["seq_idx"]) == "tf"
    assert list(map(dtype_of, ours.values())) == list(map(dtype_of, expected.values()))


@pytest.mark.parametrize("labels", [{}, {"label": [1, 0]}])
def test_multiple_choice_works_everywhere_and_without_labels(tokenizer, framework, labels):
    rows = rows_of(input_ids=[[[5, 6], [7]], [[8], [9]]], **labels)
    batch = lists(collatekit.DataCollatorForMultipleChoice(tokenizer, return_tensors=framework)(rows))
    assert batch["input_ids"] == [[[5, 6], [7, 0]], [[8, 0], [9, 0]]] and batch.get("labels") == labels.get("label")


def test_multiple_choice_takes_a_column_with_a_tensor_for_each_choice(tokenizer, framework):
    scores = [collatekit.BatchEncoding({"row": row}, tensor_type=framework)["row"] for row in ([1, 2, 3], [4, 5, 6])]
    rows = [{"input_ids": [[5, 6], [7]], "scores": scores}]
    batch = collatekit.DataCollatorForMultipleChoice(tokenizer, return_tensors=framework)(rows)
    assert framework_of(batch["scores"]) == framework and lists(batch)["scores"] == [[[1, 2, 3], [4, 5, 6]]]


def test_sentence_order_works_everywhere_from_its_constructor(tokenizer, framework):
    tokenizer.padding_side = "left"
    rows = rows_of(
        input_ids=[[2, 5, 6, 3], [2, 7, 3]], token_type_ids=[[0, 0, 1, 1], [0, 1, 1]], sentence_order_label=[1, 0]
    )
    options = {"mlm_probability": 1, "mask_replace_prob": 1, "random_replace_prob": 0, "seed": 0}
    batch = collatekit.DataCollatorForSOP(tokenizer, return_tensors=framework, **options)(rows)
    assert {framework_of(value) for value in batch.values()} == {framework}
    assert lists(batch) == {
        "input_ids": [[2, MASK, MASK, 3], [0, 2, MASK, 3]],
        "labels": [[-100, 5, 6, -100], [-100, -100, 7, -100]],
        "attention_mask": [[1, 1, 1, 1], [0, 1, 1, 1]],
        "token_type_ids": [[0, 0, 1, 1], [0, 0, 1, 1]],
        "sentence_order_label": [1, 0],
    }


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("name", ["DataCollatorForWholeWordMask", "DataCollatorForLanguageModeling"])
def test_whole_words_on_tensorflow(tokenizer, name, seed):
    options = {"whole_word_mask": True, "mask_replace_prob": 1, "random_replace_prob": 0}
    rows = random_rows(200, 40, 40)
    batch = getattr(collatekit, name)(tokenizer, return_tensors="tf", seed=seed, **options)(rows)
    ids, targets = np.array([row["input_ids"] for row in rows]), np.asarray(batch["labels"]) != -100
    pieces = ids[:, 2:] >= FIRST_PIECE
    assert (targets[:, 2:] == targets[:, 1:-1])[pieces].all() and 0.11 < targets.mean() < 0.18
    assert (np.asarray(batch["input_ids"]) == np.where(targets, MASK, ids)).all()
