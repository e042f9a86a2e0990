"""The columns beside the ids, when tensors are asked for."""

import functools
import warnings

import datasets
import numpy as np
import pytest
import torch

import collatekit
from tests.support import dtype_of, framework_of, lists, rows_of
from utils.sweep.tiny import tiny_model

IDS = [[5, 6], [7]]
strict_frameworks = pytest.mark.parametrize("framework", ["pt", "tf", "jax"])


def padded(tokenizer, framework, options=None, **columns):
    collator = collatekit.DataCollatorWithPadding(tokenizer, return_tensors=framework, **options or {})
    return collator(rows_of(input_ids=IDS, **columns))


def test_ragged_labels_are_padded(tokenizer, framework):
    wide = {"pad_to_multiple_of": 3}
    assert lists(padded(tokenizer, framework, wide, labels=[[1, 2], [3]])["labels"]) == [[1, 2, -100], [3, -100, -100]]
    assert lists(padded(tokenizer, framework, wide, labels=[[1], [2, 3]])["labels"]) == [[1, -100], [2, 3]]
    assert lists(padded(tokenizer, framework, wide, labels=[[1, 2], [3, 4]])["labels"]) == [[1, 2], [3, 4]]


@strict_frameworks
@pytest.mark.parametrize(
    ("name", "rows", "filler"),
    [
        ("offset_mapping", [[[0, 1], [2, 3]], [[4, 5]]], [0, 0]),
        ("position_ids", [[1, 2], [1]], 0),
        ("word_ids", [[0, 1], [0]], -1),
        ("completion_mask", [[False, True], [True]], False),
        ("assistant_masks", [[0, 1], [1]], 0),
        ("loss_mask", [[0.5, 1.0], [1.0]], 0),
        ("decoder_input_ids", [[8, 9], [8]], 0),
    ],
)
def test_well_known_columns_get_their_filler_on_the_tokenizers_side(tokenizer, framework, name, rows, filler):
    tokenizer.padding_side = "left"
    assert lists(padded(tokenizer, framework, **{name: rows})[name]) == [rows[0], [filler, *rows[1]]]


def test_positional_columns_follow_the_ids_even_if_rectangular(tokenizer, framework):
    row = {"input_ids": [5], "position_ids": [3], "offset_mapping": [(1, 2)]}
    batch = lists(tokenizer.pad([row], pad_to_multiple_of=2, return_tensors=framework))
    assert (batch["position_ids"], batch["offset_mapping"]) == ([[3, 0]], [[[1, 2], [0, 0]]])


def test_special_tokens_have_no_word(tokenizer):
    assert lists(padded(tokenizer, "pt", word_ids=[[None, 0], [None]])["word_ids"]) == [[-1, 0], [-1, -1]]


def test_an_unknown_ragged_column_needs_pad_values(tokenizer, framework):
    if framework != "np":
        with pytest.raises(ValueError, match=r"'tags', row 1: its length is 1.*pad_values=\{'tags': 0\}"):
            padded(tokenizer, framework, tags=[[1, 2], [3]])
    batch = padded(tokenizer, framework, {"pad_values": {"tags": 0.5}}, tags=[[1, 2], [3]])
    assert lists(batch["tags"]) == [[1, 2], [3, 0.5]]


def test_numpy_keeps_upstreams_object_and_string_arrays(tokenizer):
    batch = padded(tokenizer, "np", position_ids=[[1, 2], [1]], nothing=[None, None], text=["a", "b"])
    assert [batch[name].dtype.kind for name in ("position_ids", "nothing", "text")] == ["O", "O", "U"]


@strict_frameworks
def test_text_passes_through_and_a_column_of_none_is_left_out(tokenizer, framework):
    batch = padded(tokenizer, framework, text=["a", "b"], words=[["a"], ["b", "c"]], nothing=[None, None])
    assert lists(batch["text"]) == ([b"a", b"b"] if framework == "tf" else ["a", "b"])
    assert batch["words"] == [["a"], ["b", "c"]] and "nothing" not in batch


def test_other_arrays_keep_their_dtype(tokenizer, framework):
    batch = padded(tokenizer, framework, pixel_values=[np.ones((2, 2), np.uint8)] * 2, audio=[torch.ones(3).half()] * 2)
    assert (dtype_of(batch["pixel_values"]), dtype_of(batch["audio"])) == ("uint8", "float16")


@pytest.mark.parametrize("labels", [{}, {"labels": [None, None]}])
def test_seq2seq_without_labels_has_no_labels(tokenizer, framework, labels):
    batch = collatekit.DataCollatorForSeq2Seq(tokenizer, return_tensors=framework)(rows_of(input_ids=IDS, **labels))
    assert list(batch) == ["input_ids", "attention_mask"]


def test_seq2seq_asks_a_torch_model_for_decoder_inputs_in_any_framework(tokenizer, framework):
    class Model(torch.nn.Module):
        def prepare_decoder_input_ids_from_labels(self, labels):
            return labels.clamp(min=0).roll(1, 1)

    collator = collatekit.DataCollatorForSeq2Seq(tokenizer, Model(), return_tensors=framework)
    shifted = collator(rows_of(input_ids=IDS, labels=[[1], [2, 3]]))["decoder_input_ids"]
    assert lists(shifted) == [[0, 1], [3, 2]] and framework_of(shifted) == framework


def test_token_labels_may_come_padded_already(tokenizer, framework):
    collator = collatekit.DataCollatorForTokenClassification(tokenizer, return_tensors=framework)
    batch = collator(rows_of(input_ids=IDS, label=[[1, 2], [3, -100]]))
    assert lists(batch["label"]) == [[1, 2], [3, -100]] and ("labels" in batch) == (framework == "tf")


def test_flattening_takes_class_labels_and_extra_columns_and_its_result_can_change(framework):
    rows = rows_of(input_ids=IDS, labels=[1, 0], attention_mask=[[1, 1], [1]], text=["a", "b"])
    batch = collatekit.DataCollatorWithFlattening(return_tensors=framework)(rows)
    assert lists(batch.pop("labels")) == [1, 0]
    assert lists(batch) == {"input_ids": [[5, 6, 7]], "position_ids": [[0, 1, 0]]}


@pytest.mark.parametrize("first", [{}, {"late": None}])
def test_a_note_that_the_first_row_lacks_is_dropped_with_one_warning(first):
    collator = collatekit.DefaultDataCollator()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = [collator([{"input_ids": [5]} | first, {"input_ids": [6], "late": 1}]) for _ in range(3)]
    assert list(batches[0]) == ["input_ids"] and ["'late'" in str(warning.message) for warning in caught] == [True]


FILLED = {
    "padding": collatekit.DataCollatorWithPadding,
    "seq2seq": collatekit.DataCollatorForSeq2Seq,
    "tagging": collatekit.DataCollatorForTokenClassification,
    "masking": functools.partial(collatekit.DataCollatorForLanguageModeling, mlm_probability=1),
    "unmasked": functools.partial(collatekit.DataCollatorForLanguageModeling, mlm=False),
    "causal": collatekit.DataCollatorForCausalLM,
}


@pytest.mark.parametrize("kind", FILLED)
@pytest.mark.parametrize("own", [None, "pad", "_pad"])
@pytest.mark.parametrize("name", ["input_ids", "labels", "attention_mask", "token_type_ids"])
def test_pad_values_are_honoured_alike_everywhere(tokenizer, framework, kind, own, name):
    if own:
        setattr(tokenizer, own, functools.partial(getattr(tokenizer, own)))
    rows = rows_of(input_ids=IDS, token_type_ids=[[0, 0], [0]], labels=IDS)
    batch = lists(FILLED[kind](tokenizer, return_tensors=framework, pad_values={name: 9})(rows))
    usual = {"input_ids": 0, "labels": -100, "attention_mask": 0, "token_type_ids": 0}
    assert {key: batch[key][1][1] for key in usual} == usual | {name: 9}


def test_pad_values_for_the_ids_in_lists(tokenizer):
    options = {"pad_to_multiple_of": 2, "pad_values": {"input_ids": 9}}
    assert tokenizer.pad(rows_of(input_ids=IDS), **options)["input_ids"] == [[5, 6], [7, 9]]
    assert tokenizer.pad({"input_ids": [7]}, padding_side="left", **options)["input_ids"] == [9, 7]


def test_masks_and_token_types_follow_the_ids_and_labels_only_if_asked(tokenizer, framework):
    names = ["input_ids", "loss_mask", "mm_token_type_ids", "labels", "query_input_ids", "query_attention_mask"]
    rows = [dict.fromkeys(names, (1, 1, 1))] * 2
    for pad_values, labels in ((None, 3), ({"labels": -100}, 4)):
        batch = tokenizer.pad(rows, pad_to_multiple_of=4, return_tensors=framework, pad_values=pad_values)
        assert [batch[name].shape[1] for name in names] == [4, 4, 4, labels, 3, 3]
        assert lists(batch["loss_mask"])[0] == [1, 1, 1, 0]


def test_the_decoders_columns_are_as_wide_as_the_labels(tokenizer, framework):
    row = {"input_ids": [5] * 9, "labels": [6] * 3, "decoder_attention_mask": [1] * 3, "decoder_input_ids": [7] * 3}
    batch = lists(collatekit.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=4, return_tensors=framework)([row]))
    assert (batch["decoder_attention_mask"], batch["decoder_input_ids"]) == ([[1, 1, 1, 0]], [[7, 7, 7, 0]])


@strict_frameworks
@pytest.mark.parametrize("kind", FILLED)
def test_chat_messages_are_passed_on(tokenizer, framework, kind):
    messages = [[{"role": "user"}], [{"role": "user"}, {"role": "assistant"}]]
    assert (
        FILLED[kind](tokenizer, return_tensors=framework)(rows_of(input_ids=IDS, messages=messages))["messages"]
        == messages
    )


def warnings_of(collator, rows):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        collator(rows)
        collator(rows)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("name", ["label", "labels", "label_ids"])
@pytest.mark.parametrize("framework", ["pt", "jax"])
def test_text_labels_get_one_warning_whose_advice_works(tokenizer, name, framework):
    rows = datasets.Dataset.from_list(rows_of(input_ids=IDS, **{name: ["good", "bad"]}))
    make = functools.partial(collatekit.DataCollatorWithPadding, tokenizer, return_tensors=framework)
    [message] = warnings_of(make(), list(rows))
    assert message.startswith(f"Column {name!r} holds text") and f"class_encode_column({name!r})" in message
    encoded = list(rows.class_encode_column(name))
    assert not warnings_of(make(), encoded) and lists(make()(encoded)["labels"]) == [1, 0]


def test_text_labels_in_pad_get_a_warning_and_records_get_none(tokenizer):
    with pytest.warns(UserWarning, match="'labels' holds text"):
        tokenizer.pad(rows_of(input_ids=IDS, labels=[["B", "O"], ["O"]]), return_tensors="pt")
    rows = rows_of(input_ids=IDS, labels=[{"boxes": [1]}, {"boxes": []}], text=["a", "b"])
    assert not warnings_of(collatekit.DataCollatorWithPadding(tokenizer), rows)


@pytest.mark.parametrize("kind", ["WithPadding", "ForSeq2Seq", "ForPermutationLanguageModeling"])
def test_the_rows_of_pack_are_refused_and_the_advised_collator_keeps_them_apart(tokenizer, kind):
    rows = rows_of(**collatekit.pack({"input_ids": [[5, 6], [7, 8]]}, 4))
    with pytest.raises(ValueError, match="DataCollatorForCausalLM"):
        getattr(collatekit, f"DataCollator{kind}")(tokenizer)(rows)
    model = tiny_model("causal", "llama", "sdpa")
    together = model(**collatekit.DataCollatorForCausalLM(tokenizer, model=model)(rows)).logits[0]
    alone = model(torch.tensor(rows[0]["input_ids"]).reshape(2, 2)).logits.flatten(0, 1)
    assert torch.allclose(together, alone, atol=1e-4)
