"""`unpad` on models with images, against the plain call on the processor's own batch."""

import copy
import pickle

import numpy as np
import pytest
import torch

import collatekit
from collatekit import DataCollatorForCausalLM, PackedDataset, tokenize_chats
from collatekit.rows.ragged import Ragged, Rows
from collatekit.unpadding.same_images import keys_with_images
from tests.images.support import (
    NAMES,
    assistant,
    completions,
    conversations,
    labelled,
    model_for,
    own_batch,
    processor_for,
    records,
    user,
)
from tests.unpadding.support import assert_like_the_plain_call, distance, examples, gradient, packed

# Gemma 3 lets an image see all of itself, which the mask of one row cannot say.
MODES = {"gemma3": "grouped"}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("side", ["right", "left"])
def test_a_padded_batch_gives_the_plain_result(name, side):
    model, batch = model_for(name), labelled(processor_for(name), conversations(), side)
    handle = assert_like_the_plain_call(model, batch)
    assert handle.mode == MODES.get(name, "shared") and handle.tokens_given == batch["input_ids"].numel()
    assert handle.tokens_computed < 0.9 * handle.tokens_given and "without a change" not in repr(handle)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "gemma3"])
@pytest.mark.parametrize("projector", ["trained", "zero"])
def test_a_prefix_is_shared_only_with_the_same_images(name, projector):
    """A projector of zeros gives all images the same features. Its gradient still differs between them."""
    model, computed = model_for(name), {}
    if projector == "zero":
        towers = [child for key, child in model.model.named_children() if key not in ("text_model", "language_model")]
        last = [one for tower in towers for one in tower.modules() if isinstance(one, torch.nn.Linear)][-1]
        torch.nn.init.zeros_(last.weight)
    for seeds in [(0, 0, 0, 0), (0, 1, 0, 1), (0, 1, 2, 3)]:
        handle = assert_like_the_plain_call(model, labelled(processor_for(name), completions(seeds)))
        computed[len(set(seeds))] = handle.tokens_computed
    assert computed[4] - computed[2] == 2 * (computed[2] - computed[1]) > 0


def test_an_axis_that_counts_examples_is_not_taken_for_one_that_counts_images():
    """Four examples have four images. The first and the third image differ, while those two examples have none."""
    ids = Ragged(np.array([5, 9, 6, 9, 5, 9, 6, 9]), Rows([1, 3, 1, 3]))
    by_example = torch.tensor([[0, 0], [1, 2], [0, 0], [3, 4]])
    assert len(set(keys_with_images(ids, [9], [by_example])[ids.values == 9])) == 4


def test_a_batch_of_text_shares_although_it_has_token_types():
    chats = [[user("Please say, in a few words, what you see."), assistant(f"{at} things.")] for at in range(4)]
    handle = assert_like_the_plain_call(model_for("gemma3"), labelled(processor_for("gemma3"), chats))
    assert handle.mode == "shared" and handle.tokens_computed < 0.6 * handle.tokens_given


def test_embeddings_that_differ_are_not_shared():
    """Here it is noise from outside, which neither the ids nor the pixels show."""
    model, batch = model_for("llava"), labelled(processor_for("llava"), completions((0, 0, 0, 0)))
    projector = model.model.multi_modal_projector
    plain = projector.forward
    projector.forward = lambda features: plain(features) + torch.arange(len(features))[:, None, None]
    assert_like_the_plain_call(model, batch)


def test_pixels_that_need_a_gradient_get_their_own():
    model, batch = model_for("llava"), labelled(processor_for("llava"), completions((0, 0)))
    pixels = batch["pixel_values"].requires_grad_()
    (expected,) = torch.autograd.grad(model(**batch).loss, pixels)
    collatekit.unpad(model)
    assert distance(torch.autograd.grad(model(**batch).loss, pixels)[0], expected) < 2e-5


def summed_loss(model, batches):
    loss = sum(model(**batch).loss * (batch["labels"][:, 1:] != -100).sum() for batch in batches)
    return loss, gradient(model, loss)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("layout", ["flat", "one in a row", "dataset", "groups"])
def test_packed_rows_train_as_their_examples_alone(name, layout):
    model, processor = model_for(name), processor_for(name)
    rows = tokenize_chats(records(), processor, record_column="record")
    rows = (
        rows if layout == "groups" else [{key: row[key] for key in ("input_ids", "labels", "images")} for row in rows]
    )
    alone = DataCollatorForCausalLM(processor)
    expected = summed_loss(model, [alone([{key: row[key] for key in row.keys() - {"record"}}]) for row in rows])
    collatekit.unpad(model)
    collator = DataCollatorForCausalLM(processor, model=model, padding_free=layout in ("flat", "one in a row"))
    if layout in ("dataset", "groups"):
        rows = list(PackedDataset(rows, 200, group_by="record" if layout == "groups" else None))
    batches = [collator([row]) for row in rows] if layout == "one in a row" else [collator(rows)]
    for ours, theirs in zip(summed_loss(model, batches), expected, strict=True):
        assert distance(ours, theirs) < 2e-5


@pytest.mark.parametrize("name", NAMES[2:4])
def test_packed_rows_are_refused_where_the_model_would_build_wrong_masks_or_positions(name):
    model, processor = model_for(name), processor_for(name)
    rows = tokenize_chats(records(), processor)
    with pytest.raises(ValueError, match="cannot be packed without unpad"):
        DataCollatorForCausalLM(processor, model=model, padding_free=True)(rows)
    handle = collatekit.unpad(model)
    batch = DataCollatorForCausalLM(processor, model=model, padding_free=True)(rows)
    norm = model.model.language_model.norm
    with norm.register_forward_hook(lambda *_: None), pytest.raises(ValueError, match="a hook on language_model"):
        model(**batch)
    handle.remove()
    with pytest.raises(ValueError, match=r"only under collatekit\.unpad"):
        model(**batch)


def test_the_outputs_about_images_and_the_cache_are_those_of_the_plain_call():
    model, batch = model_for("llava").eval(), own_batch(processor_for("llava"), completions((0, 0)))
    options = {"max_new_tokens": 3, "do_sample": False}
    with torch.no_grad():
        expected, words = model(**batch), model.generate(**batch, **options)
        handle = collatekit.unpad(model)
        found = model(**batch)
        assert handle.tokens_computed < handle.tokens_given and list(found) == list(expected)
        cache = next(name for name in found if name in ("cache", "past_key_values"))
        assert distance(found[cache].layers[-1].keys, expected[cache].layers[-1].keys) < 1e-5
        assert torch.equal(model.generate(**batch, **options), words)


def test_the_head_runs_only_on_scored_tokens():
    model, batch = model_for("smolvlm"), labelled(processor_for("smolvlm"), conversations())
    collatekit.unpad(model)
    assert type(model(**batch).logits) is not torch.Tensor


@pytest.mark.parametrize("text_comes_first", [True, False])
@pytest.mark.parametrize("has_images", [True, False])
def test_a_batch_counts_once_if_the_text_model_is_unpadded_too(text_comes_first, has_images):
    chats = conversations() if has_images else [[user("Count."), assistant("One, " * size)] for size in (1, 20)]
    model, batch = model_for("llava"), labelled(processor_for("llava"), chats)
    expected = assert_like_the_plain_call(model, batch)
    parts = [model.model.language_model, model][:: 1 if text_comes_first else -1]
    handles = {collatekit.unpad(part) for part in parts}
    assert distance(model(**batch).loss, model_for("llava")(**batch).loss) < 1e-5
    assert sum(handle.tokens_given for handle in handles) == expected.tokens_given
    assert sum(handle.tokens_computed for handle in handles) == expected.tokens_computed < expected.tokens_given

    rows, text_model = examples(), model.model.language_model
    alone = torch.cat([text_model(torch.tensor([row])).last_hidden_state for row in rows], 1)
    assert distance(text_model(**packed(rows)).last_hidden_state, alone) < 2e-5


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_unpadded_too(duplicate):
    model, batch = model_for("llava"), labelled(processor_for("llava"), conversations())
    expected, handle = model_for("llava")(**batch).loss, collatekit.unpad(model)
    copied = duplicate(model)
    assert distance(copied(**batch).loss, expected) < 1e-5
    assert handle.tokens_given == 0 < collatekit.unpad(copied).tokens_computed < batch["input_ids"].numel()


@pytest.mark.parametrize("setting", ["checkpointing", "lora", "bfloat16", "eager", "neftune"])
def test_with_the_usual_ways_to_train(setting):
    model, batch = model_for("smolvlm"), labelled(processor_for("smolvlm"), [*completions((0, 0)), *conversations()])
    if setting == "checkpointing":
        model.gradient_checkpointing_enable()
    elif setting == "lora":
        import peft

        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        )
    elif setting == "eager":
        model.set_attn_implementation("eager")
    elif setting == "neftune":
        from transformers.integrations.neftune import activate_neftune

        activate_neftune(model, 5.0)
    with torch.autocast("cpu", enabled=setting == "bfloat16"):
        handle = assert_like_the_plain_call(model, batch, 0.05 if setting == "bfloat16" else 2e-5)
    assert handle.tokens_computed < 0.9 * handle.tokens_given
