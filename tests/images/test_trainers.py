"""Rows with images under real trainers, which log the same losses and gradient norms with and without `unpad`."""

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers

import collatekit
from collatekit import DataCollatorForCausalLM, PackedDataset, tokenize_chats
from tests.images.support import NAMES, SMOL, completions, conversations, labelled, model_for, picture, processor_for
from tests.training import arguments
from tests.unpadding.support import distance

SETTINGS = {"max_steps": 2, "bf16": False, "learning_rate": 1e-3}
SETTINGS |= {f"per_device_{part}_batch_size": 16 for part in ("train", "eval")}  # Each batch has all rows.


def dataset():
    """Eight conversations as the hub stores them, with a column of images."""
    rows = []
    for chat in [*completions((0, 0, 1, 2)), *conversations()]:
        images = [part.pop("image") for message in chat for part in message["content"] if "image" in part]
        rows.append({"messages": chat, "images": images})
    return datasets.Dataset.from_list(rows)


def logs_of(trainer):
    trainer.train()
    trainer.evaluate()
    history = trainer.state.log_history
    logs = [entry[name] for entry in history for name in ("loss", "grad_norm", "eval_loss") if name in entry]
    assert len(logs) == 5 and all(logs)
    return logs


def with_trainer(model, processor, folder, packs=False, **settings):
    rows, args = tokenize_chats(dataset(), processor), arguments(folder, **SETTINGS | settings)
    return transformers.Trainer(
        model, args, DataCollatorForCausalLM(processor), PackedDataset(rows, 300) if packs else rows, rows
    )


def with_sft(model, processor, folder):
    import trl

    args, lora = arguments(folder, trl.SFTConfig, **SETTINGS), peft.LoraConfig(target_modules="all-linear")
    transformers.set_seed(0)
    return trl.SFTTrainer(model, args, None, dataset(), dataset(), processing_class=processor, peft_config=lora)


def with_dpo(model, processor, folder):
    import trl

    def turn(role, text):
        return [{"role": role, "content": text}]

    sides = {"chosen": turn("assistant", "Noise, and nothing else."), "rejected": turn("assistant", "A cat.")}
    prompt = turn("user", "Please say, in a few words, what you see in this picture.")
    sizes = [(32, 32), (96, 32)]
    pairs = datasets.Dataset.from_list([{"prompt": prompt, **sides, "images": [picture(0, one)]} for one in sizes])
    args, lora = arguments(folder, trl.DPOConfig, **SETTINGS), peft.LoraConfig(target_modules="all-linear")
    transformers.set_seed(0)
    return trl.DPOTrainer(model, None, args, None, pairs, pairs, processing_class=processor, peft_config=lora)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kind", ["padded", "packed", "sft", "dpo"])
def test_training_and_evaluation_do_not_change(name, kind, tmp_path):
    processor, make = processor_for(name), {"sft": with_sft, "dpo": with_dpo}.get(kind, with_trainer)
    expected = logs_of(make(model_for(name), processor, tmp_path))
    options = {"packs": True, "gradient_checkpointing": True} if kind == "packed" else {}
    trainer = make(model_for(name), processor, tmp_path, **options)
    handle = collatekit.unpad(trainer)
    # These trainers evaluate on their training rows, and the tiny models do not stop at their template's end token.
    found = set(collatekit.audit(trainer).rows) - {"evaluation_overlap", "unknown_stop_token"}
    assert list(found) == ["scored_placeholders"] * (kind == "sft")  # as trl makes its labels
    np.testing.assert_allclose(logs_of(trainer), expected, rtol=2e-4)
    assert "trial failed" not in repr(handle) and handle.tokens_given
    has_little_to_save = name == "gemma3" and kind in ("packed", "dpo")  # It shares no prefix with images.
    assert handle.tokens_computed < 0.9 * handle.tokens_given or has_little_to_save


def results(model, batch):
    """The logits, the loss, and the gradients of the vision tower, the projector and the text model."""
    output = model(**batch)
    model.zero_grad()
    output.loss.backward()
    gradients = (torch.cat([weight.grad.flatten() for weight in part.parameters()]) for part in model.model.children())
    return output.logits[batch["attention_mask"] == 1], output.loss, *gradients


@pytest.mark.slow
def test_the_pretrained_smolvlm():
    processor, config = (kind.from_pretrained(SMOL) for kind in (transformers.AutoProcessor, transformers.AutoConfig))
    processor.image_processor.size = type(processor.image_processor.size)(longest_edge=512)
    config.text_config.num_hidden_layers, config.vision_config.num_hidden_layers = 3, 1
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOL, config=config, dtype="float32").train()
    batch = labelled(processor, [*completions((0, 0, 1)), *conversations()[1:3]])
    expected, handle = results(model, batch), collatekit.unpad(model)
    for ours, theirs in zip(results(model, batch), expected, strict=True):
        assert distance(ours, theirs) < 1e-4
    assert handle.mode == "shared" and handle.tokens_computed < batch["attention_mask"].sum() - 64


@pytest.mark.parametrize("container", ["dataset", "list", "packed"])
def test_a_collator_without_the_processor_does_not_lose_the_images(container, tmp_path):
    processor = processor_for("llava")
    rows = tokenize_chats(dataset(), processor)
    rows = {"dataset": rows, "list": list(rows), "packed": PackedDataset(rows, 300)}[container]
    collator = DataCollatorForCausalLM(processor.tokenizer)
    with pytest.raises(ValueError, match="Give the collator the model's processor"):
        transformers.Trainer(model_for("llava"), arguments(tmp_path, **SETTINGS), collator, rows).train()
