"""Tiny models under `Trainer`. Processes on other releases import this too."""

import torch
import transformers

from tests.support import PAD, SEP


def tiny_model(kind, vocabulary_size=100):
    torch.manual_seed(0)
    shared = {"vocab_size": vocabulary_size, "pad_token_id": PAD}
    if kind == "masked":
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        return transformers.BertForMaskedLM(transformers.BertConfig(**shared, **sizes, **no_dropout))
    shared["eos_token_id"] = SEP
    if kind == "causal":
        config = transformers.GPT2Config(**shared, n_embd=32, n_layer=1, n_head=2, bos_token_id=SEP)
        return transformers.GPT2LMHeadModel(config)
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**shared, **sizes, decoder_start_token_id=PAD))


def arguments(folder, kind=None, **settings):
    defaults = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
    defaults |= {"learning_rate": 5e-3, "per_device_train_batch_size": 8, "dataloader_pin_memory": False}
    return (kind or transformers.TrainingArguments)(output_dir=str(folder), **defaults | settings)


def counting_rows(count=64):
    """Runs of rising ids, which a tiny model can learn."""
    return [{"input_ids": [2, *range(60 + index % 5, 72 + index % 11), SEP]} for index in range(count)]


def first_and_last_loss(trainer):
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return sum(losses[:5]) / 5, sum(losses[-5:]) / 5
