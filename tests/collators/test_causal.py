import sys

import pytest

import collatekit
from collatekit import DataCollatorForCausalLM as Causal
from tests.support import SEP, framework_of, lists, rows_of, tiny_tokenizer

EOS = SEP
ROWS = rows_of(input_ids=[[5, 6, EOS], [5, EOS]])


@pytest.fixture
def tokenizer():
    return tiny_tokenizer(collatekit, eos_token="[SEP]", pad_token="[SEP]")


@pytest.mark.parametrize("pad_token", ["[SEP]", None])
def test_a_real_eos_is_learned_and_padding_is_not(tokenizer, framework, pad_token):
    tokenizer.pad_token = pad_token
    collator = Causal(tokenizer, return_tensors=framework)
    expected = {
        "input_ids": [[5, 6, EOS], [5, EOS, EOS]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
        "labels": [[5, 6, EOS], [5, EOS, -100]],
    }
    already_padded = {name: expected[name] for name in ("input_ids", "attention_mask")}
    for rows in (ROWS, [row["input_ids"] for row in ROWS], already_padded):
        assert lists(collator(rows)) == expected
    assert {framework_of(value) for value in collator(ROWS).values()} == {framework}


def test_supplied_labels_and_loss_masks(tokenizer):
    tokenizer.padding_side = "left"
    rows = rows_of(
        input_ids=[[5, 6, 7, 8], [9]],
        labels=[[-100, 16, 17, 18], [19]],
        completion_mask=[[1, 0, 1, 1], [1]],
        assistant_masks=[[1, 1, 1, 0], [1]],
        weight=[0.5, 1.0],
    )
    batch = lists(Causal(tokenizer)(rows))
    assert batch["labels"] == [[-100, -100, 17, -100], [19, -100, -100, -100]]
    assert list(batch) == ["input_ids", "attention_mask", "labels", "weight"]


@pytest.mark.parametrize(("side", "kept"), [("right", [5, 6]), ("left", [6, 7])])
def test_truncation_cuts_every_token_column_and_never_keeps_padding_for_tokens(tokenizer, side, kept):
    tokenizer.truncation_side = side
    row = {"input_ids": [EOS, 5, 6, 7], "attention_mask": [0, 1, 1, 1], "token_type_ids": [0, 5, 6, 7]}
    batch = lists(Causal(tokenizer, max_length=2)([row]))
    assert batch == {"input_ids": [kept], "attention_mask": [[1, 1]], "labels": [kept], "token_type_ids": [kept]}


def test_padding_free_is_the_flattening_collators_row(tokenizer, framework):
    rows = [*ROWS, {"input_ids": []}]
    flat = collatekit.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows, framework)
    assert lists(Causal(tokenizer, padding_free=True, attention="flash")(rows, framework)) == lists(flat)


@pytest.mark.parametrize("mask", [(), ("attention_mask",)])
@pytest.mark.parametrize("targets", [(), ("labels",), ("completion_mask",)])
def test_a_padded_call_enters_at_most_60_of_our_functions(tokenizer, mask, targets):
    """So that a newcomer can follow the path of a batch. `tokenize_chats` gives ids and labels."""
    columns = {"attention_mask": [1, 1, 1, 1], "labels": [-100, 6, 7, 8], "completion_mask": [0, 1, 1, 1]}
    whole = {"input_ids": [5, 6, 7, 8]} | {name: columns[name] for name in (*mask, *targets)}
    rows = [{name: values[:length] for name, values in whole.items()} for length in (4, 2, 3)]
    collator, entered = collatekit.DataCollatorForCausalLM(tokenizer), set()
    collator(rows)  # This fills the caches.

    def note(frame, event, _):
        is_ours = frame.f_globals.get("__name__", "").startswith("collatekit")
        if event == "call" and is_ours and frame.f_code.co_name.isidentifier():  # Comprehensions do not count.
            entered.add(frame.f_code)

    sys.setprofile(note)
    try:
        collator(rows)
    finally:
        sys.setprofile(None)
    assert 30 < len(entered) <= 60, sorted(code.co_qualname for code in entered)
