"""Collators with a processor, against that processor's own batch."""

import pickle

import numpy as np
import pytest
import torch

import collatekit
from collatekit import DataCollatorForCausalLM, tokenize_chats
from tests.images.support import NAMES, conversations, own_batch, picture, processor_for, records, user


def assert_same_inputs(batch, expected):
    """The rows of `expected` may end before their last answer."""
    assert batch.keys() - {"labels", "completion_mask"} == expected.keys()
    present = expected["attention_mask"] == 1
    for name, theirs in expected.items():
        ours = batch[name]
        if theirs.shape == expected["input_ids"].shape:
            ours, theirs = ours[:, : present.shape[1]][present], theirs[present]
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs), name


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("chosen", [(0, 1, 2, 3), (1, 2), (1,), (3,)])
def test_rows_with_images_give_the_processors_batch(name, chosen):
    processor, chats = processor_for(name), [conversations()[at] for at in chosen]
    batch = DataCollatorForCausalLM(processor)(tokenize_chats(records(chats), processor, turns="last"))
    assert_same_inputs(batch, own_batch(processor, [chat[:-1] for chat in chats], add_generation_prompt=True))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("stored", ["tensors", "lists"])
def test_rows_with_the_processors_outputs_give_its_batch(name, stored):
    processor, chats = processor_for(name), conversations()
    rows = [dict(own_batch(processor, [chat])) for chat in chats]
    rows[1] = {"input_ids": rows[1]["input_ids"], "attention_mask": rows[1]["attention_mask"]}  # from the tokenizer
    if stored == "lists":
        rows = [{key: value.tolist() for key, value in row.items()} for row in rows]
    batch = DataCollatorForCausalLM(processor)(rows)
    assert_same_inputs(batch, own_batch(processor, chats))
    scored = processor.tokenizer.decode(batch["labels"][batch["labels"] != -100])
    assert "It is noise" in scored and not any(word in scored for word in ("image", "vision", "img", "row_"))


def test_a_row_may_lack_the_batch_axis():
    processor, chats = processor_for("smolvlm"), conversations()
    rows = [{key: value[0] for key, value in own_batch(processor, [chat]).items()} for chat in chats]
    assert_same_inputs(DataCollatorForCausalLM(processor)(rows), own_batch(processor, chats))


def test_pairs_get_their_images_for_each_side():
    processor, prompts = processor_for("gemma3"), [[user(picture(seed), "What?")] for seed in (0, 1)]
    pairs = tokenize_chats([{"prompt": one, "chosen": "Noise.", "rejected": "A cat."} for one in prompts], processor)
    expected = own_batch(processor, prompts * 2, add_generation_prompt=True)
    assert_same_inputs(collatekit.DataCollatorForPreference(processor)(pairs), expected)


def test_a_pickled_collator_gives_the_batch_in_any_framework(framework):
    processor = processor_for("gemma3")
    rows, collator = tokenize_chats(records(), processor), DataCollatorForCausalLM(processor)
    found, expected = pickle.loads(pickle.dumps(collator))(rows, framework), collator(rows)
    assert found.keys() == expected.keys() and all(np.array_equal(found[name], expected[name]) for name in expected)


def test_truncation_may_cut_text_and_no_placeholders():
    processor = processor_for("llava")
    rows = tokenize_chats(records(conversations()[:2]), processor)
    assert DataCollatorForCausalLM(processor, max_length=40)(rows)["input_ids"].shape == (2, 40)
    with pytest.raises(ValueError, match=r"Row 0 .* would cut an image's placeholders"):
        DataCollatorForCausalLM(processor, max_length=10)([{**rows[0], "labels": rows[0]["input_ids"]}])


def test_placeholders_and_images_have_to_agree_in_each_row():
    processor = processor_for("llava")
    one, text, two, _ = tokenize_chats(records(), processor)
    collator = DataCollatorForCausalLM(processor)
    with pytest.raises(ValueError, match="Row 0 has 16 placeholders, but the processor makes 32"):
        collator([one | {"images": two["images"]}, two | {"images": one["images"]}])
    for rows in ([text, one | {"images": []}], [{"input_ids": row["input_ids"]} for row in (text, one)]):
        with pytest.raises(ValueError, match="Row 1 has the placeholders of an image, but no image"):
            collator(rows)


def test_show_takes_a_processor(capsys):
    processor = processor_for("llava")
    collatekit.show(DataCollatorForCausalLM(processor)(tokenize_chats(records(), processor)), processor)
    assert "It is noise" in capsys.readouterr().out
