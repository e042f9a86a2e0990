"""A column follows its tokens and its example, or an error names it."""

import warnings

import numpy as np
import pytest
import torch

import collatekit
from collatekit import DataCollatorForCausalLM as Causal
from collatekit import DataCollatorForMaskedDiffusion as Diffusion
from tests.collators.kinds import TOKENIZER, DropWords, marked_tokenizer
from tests.support import lists, random_rows, rows_of
from utils.sweep.tiny import tiny_model

LEFT_PADDED = {"input_ids": [0, 0, 5, 3], "attention_mask": [0, 0, 1, 1], "weights": [0, 0, 0.5, 0.25]}
FULL = {"input_ids": [5, 6, 7, 3], "weights": [1.0, 2.0, 3.0, 4.0]}
FLAT = {"padding_free": True, "attention": "segments"}


@pytest.mark.parametrize(
    ("kind", "row", "options"),
    [
        (Causal, LEFT_PADDED, {"max_length": 4, "padding": "max_length"}),
        (Causal, LEFT_PADDED, FLAT),
        (Causal, FULL, {"max_length": 2}),
        (collatekit.Collator, FULL, {"max_length": 2}),
        (Diffusion, FULL, {"max_length": 2}),
        (collatekit.DataCollatorForFillInTheMiddle, FULL, {"rate": 1, "seed": 0}),
    ],
)
def test_a_column_is_not_left_behind_when_its_tokens_move(kind, row, options):
    with pytest.raises(ValueError, match=r"'weights' has one entry for each token.*pad_values=\{'weights': 0\}"):
        kind(TOKENIZER, **options)([row])
    batch = lists(kind(TOKENIZER, pad_values={"weights": 0}, **options)([row]))
    weight_of = dict(zip(row["input_ids"], row["weights"], strict=True))
    ids = row["input_ids"][:2] if kind is Diffusion else batch["input_ids"][0]
    assert batch["weights"] == [[weight_of.get(token, 0) for token in ids]]
    wrapped = lists(kind(TOKENIZER, **options)([row | {"weights": [row["weights"]]}]))
    assert wrapped["weights"] == [[row["weights"]]]


@pytest.mark.parametrize("options", [{}, {"max_length": 4, "padding": "max_length"}])
def test_a_column_whose_tokens_stay_in_their_cells_is_passed_on(options):
    tokenizer = marked_tokenizer(padding_side="left")
    with pytest.raises(
        ValueError, match=r"pad_values=\{'weights': 0\}"
    ):  # Without a model, padding moves to the right.
        Causal(tokenizer, **options)([LEFT_PADDED])
    batch = Causal(tokenizer, model=tiny_model("causal", "gpt2"), **options)([LEFT_PADDED])
    assert lists(batch["weights"]) == [LEFT_PADDED["weights"]] and lists(batch["input_ids"]) == [[0, 0, 5, 3]]


def test_the_stored_padding_of_pairs_is_dropped():
    clean = rows_of(prompt_ids=[[5], [6, 7]], chosen_ids=[[8, 9], [10]], rejected_ids=[[11], [12, 13]])
    padded = [{} for _ in clean]
    for row, stored in zip(clean, padded, strict=True):
        for name, ids in row.items():
            stored |= {name: [0, *ids, 0], name.replace("ids", "attention_mask"): [0, *[1] * len(ids), 0]}
    collator = collatekit.DataCollatorForPreference(TOKENIZER)
    assert lists(collator(padded)) == lists(collator(clean))


def test_masked_diffusion_spares_what_the_labels_leave_out():
    rows = [row | {"labels": [-100] * 6 + row["input_ids"][6:]} for row in random_rows(50)]
    by_mask = [{"input_ids": row["input_ids"], "completion_mask": [int(n >= 0) for n in row["labels"]]} for row in rows]
    batch = Diffusion(TOKENIZER, seed=0)(rows)
    assert lists(batch) == lists(Diffusion(TOKENIZER, seed=0)(by_mask))
    assert (batch["labels"][:, :6] == -100).all() and (batch["labels"] != -100).any()


@pytest.mark.parametrize("kind", [Causal, collatekit.Collator, collatekit.DataCollatorForLanguageModeling])
@pytest.mark.parametrize("comes_packed", [False, True])
def test_an_empty_example_leaves_a_packed_batch_with_its_values(kind, comes_packed):
    rows = rows_of(input_ids=[[5, 6], [], [7, 8]], label=[10, 20, 30], source=["a", "b", "c"])
    if comes_packed:
        rows = [{"input_ids": [5, 6, 7, 8], "seq_lengths": [2, 0, 2], "label": [10, 20, 30], "source": ["a", "b", "c"]}]
    batch = lists(kind(TOKENIZER, **FLAT)(rows))
    assert (batch["segment_ids"], batch["label"], batch["source"]) == ([[1, 1, 2, 2]], [10, 30], ["a", "c"])


def test_an_empty_target_keeps_its_number_and_an_empty_answer_is_refused():
    class OwnLabels(collatekit.Collator):
        own_width = ("labels",)

    batch = OwnLabels(TOKENIZER, **FLAT)(rows_of(input_ids=[[5], [6], [7]], labels=[[8], [], [9]]))
    assert (lists(batch["segment_ids"]), lists(batch["labels_segment_ids"])) == ([[1, 2, 3]], [[1, 3]])
    with pytest.raises(ValueError, match="Row 1 has an empty sequence"):
        collatekit.DataCollatorForPreference(TOKENIZER, **FLAT)(rows_of(chosen_ids=[[5], [6]], rejected_ids=[[7], []]))


@pytest.mark.parametrize("kind", [Causal, collatekit.Collator, collatekit.DataCollatorWithPadding])
@pytest.mark.parametrize("lacking", [{}, {"token_type_ids": None}])
@pytest.mark.parametrize("order", [1, -1])
def test_a_row_that_lacks_a_column_in_pad_values_gets_the_filler(kind, lacking, order):
    rows = [{"input_ids": [5, 6]} | lacking, {"input_ids": [7, 8, 9], "token_type_ids": [0, 1, 1]}][::order]
    batch = kind(TOKENIZER, pad_values={"token_type_ids": 4})(rows)
    assert lists(batch["token_type_ids"]) == [[4, 4, 4], [0, 1, 1]][::order]


@pytest.mark.parametrize("kind", [Causal, Diffusion])
def test_a_loss_mask_is_applied_and_passed_on(kind):
    batch = lists(kind(TOKENIZER, seed=0)([{"input_ids": [5, 6, 7, 8], "loss_mask": [0, 0, 0.5, 1]}] * 30))
    assert {label for row in batch["labels"] for label in row} == {-100, 7, 8} and batch["loss_mask"][0] == [
        0,
        0,
        0.5,
        1,
    ]


@pytest.mark.parametrize("name", ["response_mask", "assistant_mask", "label_masks"])
def test_a_column_that_looks_like_a_loss_mask_is_refused_unless_the_labels_obey_it(name):
    row = {"input_ids": [5, 6, 7], name: [0, 0, 1]}
    with pytest.raises(ValueError, match=f"{name!r} looks like a loss mask.*'completion_mask'"):
        Causal(TOKENIZER)([row])
    assert lists(Causal(TOKENIZER)([row | {"labels": [-100, -100, 7]}])[name]) == [[0, 0, 1]]


@pytest.mark.parametrize("marks", [{"seq_lengths": [1, 2]}, {"position_ids": [0, 0, 1]}])
def test_the_collator_for_several_texts_refuses_packed_rows(marks):
    collator = collatekit.DataCollatorForSequences(TOKENIZER, ["input_ids"])
    with pytest.raises(ValueError, match="cannot keep packed examples apart"):
        collator([{"input_ids": [5, 6, 7]} | marks])
    assert lists(collator([{"input_ids": [5, 6], "position_ids": [0, 1]}])["position_ids"]) == [[0, 1]]


def test_a_row_means_the_same_in_any_batch():
    collator = Causal(TOKENIZER, model=tiny_model("causal", "gpt2"))
    row, other = rows_of(input_ids=[[7, 8, 9], [5, 6, 7]], position_ids=[[0, 0, 0], [0, 1, 0]])
    assert lists(collator([row])["labels"]) == lists(collator([row, other])["labels"][:1]) == [[-100] * 3]
    with pytest.raises(ValueError, match=r"'position_ids', row 0: \[0, 2, 1\] do not count up"):
        collator([row | {"position_ids": [0, 2, 1]}, other])


@pytest.mark.parametrize("kind", [Diffusion, DropWords, collatekit.DataCollatorForSpanCorruption])
@pytest.mark.parametrize(("framework", "seed"), [("pt", 0), ("np", 0), ("tf", 0), ("pt", None), ("np", None)])
def test_a_refused_batch_leaves_the_generator_as_it_was(kind, framework, seed):
    rows, batches = random_rows(4), []
    too_wide = collatekit.PackedDataset(rows, 64)[0]
    too_wide["seq_lengths"].width = 2
    for is_refused in (False, True):
        torch.manual_seed(0), np.random.seed(0)
        collator = kind(TOKENIZER, seed=seed, return_tensors=framework, attention="segments")
        collator(rows)
        if is_refused:
            with pytest.raises(ValueError, match="packed for a width of 2"):
                collator([too_wide])
        batches.append(lists(collator(rows)))
    assert batches[0] == batches[1]


def test_the_collator_for_several_texts_calls_transform():
    class Shorter(collatekit.DataCollatorForSequences):
        def transform(self, batch, random):
            return {"a": batch["a"].slice(1), "b": batch["b"].slice(0, 1), "draw": random.per_row("draw") < 2}

    batch = Shorter(TOKENIZER, ["b", "a"])(rows_of(a=[[5, 6], [7, 8, 9]], b=[[[10, 11], [12]], [[13]]], n=[1, 2]))
    assert lists(batch) == {
        "a": [[6, 0], [8, 9]],
        "a_attention_mask": [[1, 0], [1, 1]],
        "b": [[[10], [12]], [[13], [0]]],
        "b_attention_mask": [[[1], [1]], [[1], [0]]],
        "draw": [True, True],
    }


def test_only_a_causal_subclass_gets_back_what_its_transform_leaves_out():
    def transform(self, batch, random):
        return {"input_ids": batch["input_ids"]}

    kinds = (type("Mine", (base,), {"transform": transform}) for base in (Causal, collatekit.Collator))
    assert ["n" in kind(TOKENIZER)([{"input_ids": [5], "n": 1}]) for kind in kinds] == [True, False]


def test_rows_without_targets_get_a_warning_and_a_batch_of_them_is_refused():
    rows = [{"input_ids": [5, 6, 7] * 9, "completion_mask": [0] * 3 + [1] * 24}] * 4
    short = {"input_ids": [5, 6], "completion_mask": [0, 1]}
    with pytest.warns(UserWarning, match="Row 0 has no target left"):
        assert (Causal(TOKENIZER, max_length=2)([*rows, short])["labels"] != -100).sum() == 1
    with pytest.raises(ValueError, match=r"No row of this batch has a target.*Raise max_length"):
        Causal(TOKENIZER, max_length=2)(rows)
    with pytest.raises(ValueError, match="No row of this batch"):  # Nothing predicts the first token.
        Causal(marked_tokenizer(truncation_side="left"), max_length=1)(rows)
    with pytest.raises(ValueError, match=r"No row of this batch has a target.*tokenize_chats"):
        Causal(TOKENIZER)([{"input_ids": [5, 6], "assistant_masks": [0, 0]}])
    with pytest.raises(ValueError, match=r"No row of this batch has a target.*Raise max_length"):
        Diffusion(TOKENIZER, max_length=2, seed=0)(rows)
    with warnings.catch_warnings(action="error"):  # Chance may leave a batch without targets.
        assert any((Diffusion(TOKENIZER, max_length=4, seed=n)(rows[:1])["labels"] == -100).all() for n in range(9))
