import types

import numpy as np
import pytest
import torch
import transformers

import collatekit
from tests.support import dtype_of, framework_of, lists, rows_of, tiny_tokenizer

IDS = [[5, 6], [7]]
PADDED = {"input_ids": [[5, 6], [7, 0]], "attention_mask": [[1, 1], [1, 0]]}


@pytest.fixture(params=[collatekit, transformers])
def tokenizer(request):
    return tiny_tokenizer(request.param)


def test_one_example_is_padded_in_place(tokenizer):
    example = {"input_ids": [5]}
    padded = tokenizer.pad(example, padding="max_length", max_length=2)
    assert example == padded == {"input_ids": [5, 0], "attention_mask": [1, 0]}


def test_one_example_as_an_array_with_its_offsets(tokenizer):
    padded = tokenizer.pad({"input_ids": np.array([5]), "offset_mapping": [(1, 3)]}, "max_length", 2)
    assert lists(padded) == {"input_ids": [5, 0], "attention_mask": [1, 0], "offset_mapping": [[1, 3], [0, 0]]}
    assert framework_of(padded["input_ids"]) == "np"


def test_the_callers_batch_of_tensors_is_unchanged(tokenizer):
    ids = torch.tensor([[5, 6]])
    given = {"input_ids": ids}
    padded = tokenizer.pad(given)
    padded["input_ids"][0, 0] = 9
    assert list(given) == ["input_ids"] and given["input_ids"] is ids and ids.tolist() == [[5, 6]]


def test_without_tensors_other_columns_are_untouched(tokenizer):
    labels, things = [[1, 2], [3]], [object(), None]
    padded = tokenizer.pad(rows_of(input_ids=[[5, 6], np.array([7])], labels=labels, things=things))
    assert padded == PADDED | {"labels": labels, "things": things} and padded["labels"][1] is labels[1]
    asked = tokenizer.pad(rows_of(input_ids=IDS, labels=labels), pad_values={"labels": -1})
    assert asked["labels"] == [[1, 2], [3, -1]]


def test_the_positional_order_before_padding_side_still_works(tokenizer):
    padded = tokenizer.pad(rows_of(input_ids=IDS), True, None, None, False, "np")
    assert lists(padded) == {"input_ids": PADDED["input_ids"]} and framework_of(padded["input_ids"]) == "np"
    assert framework_of(tokenizer.pad(rows_of(input_ids=IDS), True, None, None, None, "pt", False).input_ids) == "pt"
    assert tokenizer._pad({"input_ids": [5]}, 2, "max_length", None, False) == {"input_ids": [5, 0]}


def test_members_of_the_hosts_enums_are_understood(tokenizer):
    strategy, kind = transformers.utils.PaddingStrategy.LONGEST, transformers.TensorType.NUMPY
    assert lists(tokenizer.pad(rows_of(input_ids=IDS), strategy, return_tensors=kind)) == PADDED


@pytest.mark.parametrize("framework", [None, "pt", "np"])
def test_masks_of_two_axes_pass_through(tokenizer, framework):
    masks = [torch.eye(2, dtype=torch.bool)] * 2
    padded = tokenizer.pad(rows_of(input_ids=IDS, attention_mask=masks), return_tensors=framework)
    assert padded["attention_mask"].shape == (2, 2, 2) and dtype_of(padded["attention_mask"]) == "bool"


def test_a_mask_that_also_covers_a_prefix_keeps_its_surplus(tokenizer):
    padded = tokenizer.pad(rows_of(input_ids=IDS, attention_mask=[[1, 1, 1], [1, 1]]), return_tensors="pt")
    assert lists(padded["attention_mask"]) == [[1, 1, 1], [1, 1, 0]]


def test_an_override_of_pad_for_one_row_is_called_with_keywords(tokenizer, framework):
    stock, calls = type(tokenizer)._pad, []

    def old_override(self, encoded_inputs, *, max_length, padding_strategy, pad_to_multiple_of, return_attention_mask):
        calls.append((max_length, padding_strategy))
        row = stock(self, encoded_inputs, max_length, padding_strategy)
        return row | {"bbox": row["bbox"] + [[9, 9]] * (max_length - len(row["bbox"]))}

    tokenizer._pad = types.MethodType(old_override, tokenizer)
    rows = rows_of(input_ids=IDS, bbox=[[[1, 1], [2, 2]], [[3, 3]]], labels=[[1, 2], [3]])
    batch = collatekit.DataCollatorWithPadding(tokenizer, return_tensors=framework)(rows)
    assert lists(batch) == PADDED | {"bbox": [[[1, 1], [2, 2]], [[3, 3], [9, 9]]], "labels": [[1, 2], [3, -100]]}
    assert calls == [(2, "max_length")] * 2
    with pytest.raises(ValueError, match="has no padding_side"):
        tokenizer.pad(rows, padding_side="left")


def test_rebinding_the_stock_method_as_llama_factory_does(tokenizer):
    assert "PreTrainedTokenizerBase" in str(tokenizer._pad.__func__)
    tokenizer._pad = types.MethodType(transformers.PreTrainedTokenizerBase._pad, tokenizer)
    assert lists(tokenizer.pad(rows_of(input_ids=IDS), return_tensors="pt")) == PADDED


def test_an_override_of_pad_itself_is_called(tokenizer, framework):
    stock = tokenizer.pad
    tokenizer.pad = lambda rows, **settings: stock([row | {"seen": 1} for row in rows], **settings)
    batch = collatekit.DataCollatorForTokenClassification(tokenizer, return_tensors=framework)(
        rows_of(input_ids=IDS, labels=[[1, 2], [3]])
    )
    assert lists(batch) == PADDED | {"seen": [1, 1], "labels": [[1, 2], [3, -100]]}
    assert framework_of(batch["seen"]) == framework


def test_no_pad_token_and_an_ignored_max_length_are_reported(tokenizer):
    with pytest.warns(UserWarning, match="max_length has no effect"):
        tokenizer.pad(rows_of(input_ids=IDS), max_length=9)
    tokenizer.pad_token = None
    with pytest.raises(ValueError, match=r"tokenizer\.pad_token = tokenizer\.eos_token"):
        tokenizer.pad(rows_of(input_ids=IDS))
