import datasets
import pytest
import torch
import transformers
import trl
from hypothesis import given
from hypothesis import strategies as st
from trl.trainer.dpo_trainer import DataCollatorForPreference as Peer

import collatekit
from collatekit import DataCollatorForPreference as Preference
from collatekit import DataCollatorForSequences as Sequences
from tests.parity import strategies as some
from tests.support import described, lists, rows_of, tiny_tokenizer
from tests.training import arguments, tiny_model

texts = st.lists(some.tokens, min_size=1, max_size=6)
pairs = st.fixed_dictionaries(
    dict.fromkeys(["prompt_ids", "chosen_ids", "rejected_ids"], texts) | {"ref_chosen_logps": some.scores}
)


@given(
    rows=st.lists(pairs, min_size=1, max_size=4),
    side=some.sides,
    multiple=some.multiples,
    most=st.none() | st.integers(1, 9),
)
def test_pairs_are_batched_as_trl_does(rows, side, multiple, most):
    tokenizer = tiny_tokenizer(collatekit, padding_side=side, truncation_side=side)
    ours = Preference(tokenizer, max_length=most, pad_to_multiple_of=multiple)
    peer = Peer(0, most, "keep_end" if side == "left" else "keep_start", multiple)
    without_prompts = [{name: row[name] for name in row if name != "prompt_ids"} for row in rows]
    for used in (rows, without_prompts):
        expected, whole = (one([{"prompt_ids": []} | row for row in used]) for one in (peer, Peer(0)))
        if whole["completion_mask"][:, 1:].any() and not expected["completion_mask"][:, 1:].any():
            with pytest.raises(ValueError, match="No row of this batch has a target"):
                ours(used)
        else:
            assert lists(ours(used)) == lists(expected)
            assert used is without_prompts or described(dict(ours(used))) == described(expected)


@pytest.mark.parametrize("no_prompt", [{}, {"prompt_ids": None}])
def test_some_pairs_may_lack_a_prompt_and_packed_ones_score_no_first_token(tokenizer, no_prompt):
    pair = {"chosen_ids": [6, 7], "rejected_ids": [8]}
    rows = [pair | no_prompt, pair | {"prompt_ids": [5]}]
    assert lists(Preference(tokenizer)(rows)["input_ids"]) == [[6, 7, 0], [5, 6, 7], [8, 0, 0], [5, 8, 0]]
    flat = Preference(tokenizer, padding_free=True, attention="positions")(rows)
    assert lists(flat["completion_mask"]) == [[0, 1, 0, 1, 1, 0, 0, 1]]


@pytest.mark.slow
def test_dpo_trains_as_with_its_own_collator(tmp_path):
    tokenizer = tiny_tokenizer(transformers, eos_token="[SEP]")
    data = datasets.Dataset.from_list([{"prompt": "w5 " * n, "chosen": "w6 w7", "rejected": "w8"} for n in range(1, 9)])
    losses = []
    for collator in (None, Preference(tokenizer)):
        settings = arguments(tmp_path, trl.DPOConfig, max_steps=4, bf16=False)
        models = tiny_model("causal"), tiny_model("causal")
        trainer = trl.DPOTrainer(
            *models, args=settings, data_collator=collator, train_dataset=data, processing_class=tokenizer
        )
        trainer.train()
        losses.append([entry["loss"] for entry in trainer.state.log_history[:4]])
    assert losses[0] == losses[1] and losses[1][-1] < losses[1][0]


ROWS = rows_of(
    query_input_ids=[[5, 6], [7]], positive=[[8], [9, 10, 11]], negative_ids=[[[12], [13, 14]], []], n=[1, 2]
)
COLUMNS = ["query_input_ids", "positive", "negative_ids"]


def test_each_column_has_its_own_width_and_mask(tokenizer, framework):
    assert lists(Sequences(tokenizer, columns=COLUMNS)(ROWS, framework)) == {
        "query_input_ids": [[5, 6], [7, 0]],
        "query_attention_mask": [[1, 1], [1, 0]],
        "positive": [[8, 0, 0], [9, 10, 11]],
        "positive_attention_mask": [[1, 0, 0], [1, 1, 1]],
        "negative_ids": [[[12, 0], [13, 14]], [[0, 0], [0, 0]]],
        "negative_attention_mask": [[[1, 0], [1, 1]], [[0, 0], [0, 0]]],
        "n": [1, 2],
    }


def test_every_sequence_gets_the_embedding_that_it_gets_alone(tokenizer):
    model, rows = tiny_model("masked").bert.eval(), rows_of(negative_ids=[[[12]], [[13, 14, 15], [16, 17]]])
    batch = Sequences(tokenizer, columns=["negative_ids"])(rows)
    ids, mask = (batch[name].flatten(0, 1) for name in ("negative_ids", "negative_attention_mask"))
    alone = [model(torch.tensor([text]))[0][0, 0] for row in rows for text in row["negative_ids"]]
    assert torch.allclose(model(ids, mask)[0][mask.any(1), 0], torch.stack(alone), atol=1e-5)


def test_stored_masks_and_the_tokenizers_side(tokenizer):
    tokenizer.padding_side = "left"
    rows = rows_of(query_ids=[[5, 0, 0], [6, 7, 0]], query_attention_mask=[[1, 0, 0], [1, 1, 0]])
    assert lists(Sequences(tokenizer, ["query_ids"])(rows)) == {
        "query_ids": [[0, 5], [6, 7]],
        "query_attention_mask": [[0, 1], [1, 1]],
    }


@pytest.mark.parametrize(
    ("columns", "rows", "message"),
    [
        ("query", ROWS, "must be a list"),
        (["query"], ROWS, "'query' is missing.*remove_unused_columns"),
        (["a"], rows_of(a=[[[5]], [6]]), r"'a', row 1: \[6\] is not a list of sequences"),
        (["a"], rows_of(a=[[[5], [6]], [[None]]]), "'a', row 2: None.*2 sequences for each of your rows"),
    ],
)
def test_mistakes_are_named(tokenizer, columns, rows, message):
    with pytest.raises(ValueError, match=message):
        Sequences(tokenizer, columns)(rows)
