"""What the base does with the columns that a transform returns."""

import numpy as np
import pytest
import torch

import collatekit
from tests.collators.kinds import TOKENIZER, DropWords, marked_tokenizer
from tests.support import lists, rows_of

ROWS = rows_of(input_ids=[[5, 6, 7], [8]])


def collate(transform, rows=ROWS, tokenizer=TOKENIZER, own_width=(), **options):
    members = {"transform": lambda _, batch, random: transform(batch, batch["input_ids"]), "own_width": own_width}
    return type("Mine", (collatekit.Collator,), members)(tokenizer, **options)(rows)


def test_aligned_columns_follow_the_ids_and_those_of_their_own_width_go_right():
    def transform(batch, ids):
        return {
            "input_ids": ids,
            "weights": ids.like(0.5),
            "targets": ids.slice(1),
            "n": ids.lengths,
        }

    batch = collate(transform, tokenizer=marked_tokenizer(padding_side="left"), own_width=("targets",))
    assert batch["weights"].dtype == torch.float32 and lists(batch) == {
        "input_ids": [[5, 6, 7], [0, 0, 8]],
        "attention_mask": [[1, 1, 1], [0, 0, 1]],
        "weights": [[0.5] * 3, [0, 0, 0.5]],
        "targets": [[6, 7], [0, 0]],
        "n": [3, 1],
    }


@pytest.mark.parametrize(
    ("predicts_next", "shift", "ignored"), [(None, 0, True), (None, 1, False), (True, 1, True), (False, 0, False)]
)
@pytest.mark.parametrize("options", [{}, {"padding_free": True, "attention": "positions"}])
def test_a_next_token_label_is_not_predicted_from_padding_or_another_example(predicts_next, shift, ignored, options):
    class Mine(collatekit.Collator):
        def transform(self, batch, random):
            return {"input_ids": (ids := batch["input_ids"]), "labels": ids.like(ids.values + shift)}

    Mine.predicts_next = predicts_next
    with_positions = [row | {"position_ids": range(len(row["input_ids"]))} for row in ROWS]  # They allow left padding.
    labels = Mine(marked_tokenizer(padding_side="left"), **options)(with_positions)["labels"]
    assert labels[-1, -1] == (-100 if ignored else 8 + shift)


def test_a_transform_sees_no_padding_and_only_what_it_reads_can_be_wrong():
    rows = rows_of(input_ids=[[0, 5], [6, 7]], attention_mask=[[0, 1], [1, 1]], tags=[[9, 1], [2, 3]], odd=[1, None])
    rows[0]["source"] = "wiki"
    assert lists(collate(lambda batch, ids: {"input_ids": batch["tags"]}, rows)["input_ids"]) == [[1, 0], [2, 3]]


def test_by_default_every_column_is_passed_on_and_an_unknown_ragged_one_is_refused():
    rows = rows_of(input_ids=[[5, 6], [7]], loss_mask=[[1, 0], [1]], text=["a", "b"], vector=[[1, 2]] * 2, n=[1, 2])
    assert lists(collatekit.Collator(TOKENIZER)(rows)) == {
        "input_ids": [[5, 6], [7, 0]],
        "attention_mask": [[1, 1], [1, 0]],
        "loss_mask": [[1, 0], [1, 0]],
    } | {name: [row[name] for row in rows] for name in ("text", "vector", "n")}
    with pytest.raises(ValueError, match=r"'tags', row 1.*pad_values=\{'tags': 0\}"):
        collatekit.Collator(TOKENIZER)([row | {"tags": row["input_ids"]} for row in rows], "np")


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda batch, ids: None, "Mine.transform returned None"),
        (lambda batch, ids: {"labels": ids}, "None for 'input_ids'"),
        (lambda batch, ids: {"input_ids": ids.values}, "for 'input_ids'.*Ragged"),
        (lambda batch, ids: {"input_ids": ids.like(0.5)}, "'input_ids', row 0: 0.5"),
        (
            lambda batch, ids: {"input_ids": ids, "labels": ids.slice(1)},
            r"'labels', row 0: its length is 2.*3 'input_ids'.*own_width",
        ),
        (
            lambda batch, ids: {"input_ids": ids, "labels": ids.values},
            "for 'labels', but there are 2 examples.*ids.like",
        ),
        (lambda batch, ids: {"input_ids": ids, "x": collatekit.Ragged([1], [1])}, "1 rows of 'x' and 2 of 'input_ids'"),
        (lambda batch, ids: {"input_ids": batch["prompt"]}, "'prompt' is missing.*remove_unused_columns"),
    ],
)
def test_columns_that_do_not_fit_are_named(transform, message):
    with pytest.raises(ValueError, match=message):
        collate(transform)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding": False}, "padding=False is unknown"),
        ({"padding": "max_length"}, "Pass max_length too"),
        ({"padding": "max_length", "max_length": 4, "padding_free": True}, "PackedDataset"),
        ({"rng": "exmaple"}, "rng='exmaple'"),
        ({"return_tensors": "torch"}, "return_tensors='torch'"),
    ],
)
def test_bad_settings_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        collatekit.Collator(TOKENIZER, **options)


@pytest.mark.parametrize("options", [{}, {"seed": 0}, {"seed": 0, "rng": "example"}])
def test_two_draws_are_independent_in_every_mode(options):
    rows = np.random.default_rng(0).integers(5, 100, (2000, 30))
    kept = DropWords(TOKENIZER, rate=0.5, **options)(rows)["attention_mask"].sum(1).numpy()
    assert 0.45 < (kept == 30).mean() < 0.55 and 14.5 < kept[kept < 30].mean() < 15.5


@pytest.mark.parametrize("kind", ["DataCollatorForCausalLM", "DataCollatorForMaskedDiffusion", "Collator"])
@pytest.mark.parametrize("name", ["completion_mask", "loss_mask", "labels", "attention_mask"])
def test_a_key_that_the_first_row_lacks_is_refused(tokenizer, kind, name):
    with pytest.raises(ValueError, match=f"Row 0 has no {name!r}, but row 1 has it"):
        getattr(collatekit, kind)(tokenizer)([{"input_ids": [5]}, {"input_ids": [6, 7], name: [0, 1]}])
