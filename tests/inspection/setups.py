"""Training set-ups with real tokenizers, real trainers and tiny models. Each function's defaults are correct."""

import copy
import functools
import importlib
import re
import tempfile

import datasets
import numpy as np
import pytest
import torch
import transformers

import collatekit as kit
from tests.chat.support import SMOL, assistant, system, user
from tests.support import BERT, GPT2, ROBERTA, T5, paragraphs
from tests.training import arguments
from utils.releases import ROOT

COUNT, PLANTED = 24, 13
ALL = list(range(COUNT))
WHISPER = "openai/whisper-tiny"
Causal, Masking, Seq2Seq = kit.DataCollatorForCausalLM, kit.DataCollatorForLanguageModeling, kit.DataCollatorForSeq2Seq
Padding, Preference = kit.DataCollatorWithPadding, kit.DataCollatorForPreference
_FOLDER = tempfile.TemporaryDirectory()
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


@functools.cache
def load(name, **settings):
    """Tests share the result, so they must not change it."""
    return transformers.AutoTokenizer.from_pretrained(name, **settings)


def gpt2(**settings):
    return load(GPT2, pad_token="<|endoftext|>", **settings)


def text(number, words=None):
    return " ".join(paragraphs()[number].split()[: words or 6 + number * 7 % 17])


def planted(rows, change, place=PLANTED):
    """The rows, with `change` applied to one of them."""
    return [row | change(row) if number == place and change else row for number, row in enumerate(rows)]


def build(architecture, tokenizer, **settings):
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("pad", "bos", "eos")}
    sizes = SIZES | ({"num_key_value_heads": 2} if architecture.startswith(("Llama", "Mistral")) else {})
    if architecture.startswith("T5"):
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    return kind(kind.config_class(**{"vocab_size": len(tokenizer)} | ids | sizes | settings))


def trainer(model, collator, rows, kind=transformers.Trainer, extras=None, **settings):
    return kind(model, arguments(_FOLDER.name, **settings), collator, rows, **extras or {})


def documents(tokenizer=None, end=True):
    tokenizer = tokenizer or gpt2()
    return [dict(tokenizer(text(number) + tokenizer.eos_token * end)) for number in ALL]


def answered(prompt, answer, mask="completion_mask"):
    """A row whose mask is made as people make it: from the length of the prompt alone."""
    start, ids = len(gpt2()(prompt)["input_ids"]), gpt2()(prompt + answer + gpt2().eos_token)["input_ids"]
    return {"input_ids": ids, mask: [0] * start + [1] * (len(ids) - start)}


def instructions(mask="completion_mask"):
    return [answered(f"{text(number)}\nAnswer:", f" {text(number + 50, 4)}", mask) for number in ALL]


def causal(rows=None, collator=None, architecture="LlamaForCausalLM", tokenizer=None, model=None, **settings):
    """`collator` is a function of the tokenizer and the model."""
    tokenizer = tokenizer or gpt2()
    model = model or build(architecture, tokenizer)
    made = Causal(tokenizer) if collator is None else collator(tokenizer, model)
    return trainer(model, made, documents(tokenizer) if rows is None else rows, **settings)


def tried(tokenizer, model):
    return Causal(tokenizer, model=model)


def packed(rows=None, max_length=64, overflow="error", collator=tried, **settings):
    return causal(kit.PackedDataset(rows or documents(), max_length, overflow=overflow), collator, **settings)


def blocks(end, size=32):
    """As run_clm makes them."""
    ids = [token for number in range(60) for token in gpt2()(text(number) + gpt2().eos_token * end)["input_ids"]]
    cuts = [ids[start : start + size] for start in range(0, size * COUNT, size)]
    return [{"input_ids": cut, "attention_mask": [1] * size, "labels": cut} for cut in cuts]


def default_collated(rows, **settings):
    extras = {"processing_class": gpt2()}
    return causal(rows, lambda *_: kit.default_data_collator, "GPT2LMHeadModel", extras=extras, **settings)


def stored_padded(side="right", with_mask=True, scores_padding=False):
    """Rows that were tokenized with padding="max_length", where EOS pads."""
    texts = [text(number) + gpt2().eos_token for number in ALL]
    encoded = gpt2(padding_side=side)(texts, padding="max_length", max_length=128, return_tensors="np")
    ids, mask = encoded["input_ids"], encoded["attention_mask"]
    columns = {"input_ids": ids, "labels": ids if scores_padding else np.where(mask, ids, -100)}
    return datasets.Dataset.from_dict(columns | ({"attention_mask": mask} if with_mask else {}))


def conversation(number):
    turns = [user(text(number)), assistant(f"Well, {text(number + 30, 5)}"), user("And then?"), assistant("Nothing.")]
    return [system("Be brief."), *turns]


def chat_rows():
    return kit.tokenize_chats([{"messages": conversation(number)} for number in ALL], load(SMOL))


def relabelled(piece, is_scored, occurrence=0, tokens=slice(None)):
    """A change of a chat row: these `tokens` of the text `piece` become scored, or not."""

    def change(row):
        ids, labels, wanted = list(row["input_ids"]), list(row["labels"]), load(SMOL)(piece)["input_ids"]
        start = [at for at in range(len(ids)) if ids[at : at + len(wanted)] == wanted][occurrence]
        for at in range(start, start + len(wanted))[tokens]:
            labels[at] = ids[at] if is_scored else -100
        return {"labels": labels}

    return change


def chat(change=None, stops=None, **settings):
    made = causal(planted(chat_rows(), change), tokenizer=load(SMOL), **settings)
    made.model.generation_config.eos_token_id = stops or load(SMOL).eos_token_id
    return made


def sft(records, tokenizer=None, model=None, extras=None, **settings):
    import trl

    tokenizer = copy.deepcopy(tokenizer or load(SMOL))
    settings = arguments(_FOLDER.name, trl.SFTConfig, bf16=False, **settings)
    data = datasets.Dataset.from_list(records) if isinstance(records, list) else records
    model = model or build("LlamaForCausalLM", tokenizer)
    return trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer, **extras or {})


def conversations():
    return [{"messages": conversation(number)} for number in ALL]


def completions():
    return [{"prompt": f"{text(number)}\nAnswer:", "completion": f" {text(number + 50, 4)}"} for number in ALL]


def preferences(as_chat=False):
    rows = [{"prompt": text(n), "chosen": f" Yes, {text(n + 30, 5)}", "rejected": " No."} for n in ALL]
    if as_chat:
        return [{name: [(user if name == "prompt" else assistant)(row[name].strip())] for name in row} for row in rows]
    return rows


def dpo(records, reference=None, **settings):
    import trl

    tokenizer, data = copy.deepcopy(load(SMOL)), datasets.Dataset.from_list(records)
    model, settings = (
        build("LlamaForCausalLM", tokenizer),
        arguments(_FOLDER.name, trl.DPOConfig, bf16=False, **settings),
    )
    reference = reference or copy.deepcopy(model)
    return trl.DPOTrainer(model, reference, settings, train_dataset=data, processing_class=tokenizer)


def kto(records, **settings):
    import trl

    tokenizer, data = copy.deepcopy(load(SMOL)), datasets.Dataset.from_list(records)
    model, settings = (
        build("LlamaForCausalLM", tokenizer),
        arguments(_FOLDER.name, trl.KTOConfig, bf16=False, **settings),
    )
    made = trl.KTOTrainer(model, copy.deepcopy(model), settings, train_dataset=data, processing_class=tokenizer)
    return {"dataset": made, "original": data}


@functools.cache
def _small_bert():
    folder = f"{_FOLDER.name}/bert"
    build("BertModel", load(BERT)).save_pretrained(folder)
    load(BERT).save_pretrained(folder)
    return folder


def embedder(records, loss, max_seq_length=None, evaluation=None):
    import sentence_transformers as library

    model = library.SentenceTransformer(_small_bert(), device="cpu")
    model.max_seq_length = max_seq_length or model.max_seq_length
    settings = arguments(_FOLDER.name, library.SentenceTransformerTrainingArguments)
    sets = [one and datasets.Dataset.from_list(one) for one in (records, evaluation)]
    loss = getattr(importlib.import_module("sentence_transformers.losses"), loss)(model)
    return library.SentenceTransformerTrainer(model, settings, *sets, loss=loss)


def cross_encoder(records, loss="BinaryCrossEntropyLoss", evaluation=None, **options):
    from sentence_transformers import cross_encoder as library

    model = library.CrossEncoder(_small_bert(), device="cpu", **{"num_labels": 1} | options)
    settings = arguments(_FOLDER.name, library.CrossEncoderTrainingArguments)
    sets = [one and datasets.Dataset.from_list(one) for one in (records, evaluation)]
    loss = getattr(importlib.import_module("sentence_transformers.cross_encoder.losses"), loss)(model)
    return library.CrossEncoderTrainer(model, settings, *sets, loss=loss)


def reward(records, pad_id=None, **settings):
    import trl

    tokenizer, data = copy.deepcopy(load(SMOL)), datasets.Dataset.from_list(records)
    model = build("LlamaForSequenceClassification", tokenizer, num_labels=1)
    settings = arguments(_FOLDER.name, trl.RewardConfig, bf16=False, **settings)
    made = trl.RewardTrainer(model, settings, train_dataset=data, processing_class=tokenizer)
    made.data_collator.pad_token_id = pad_id or made.data_collator.pad_token_id
    return made


def pairs(change=None, side="right", collator=None, **options):
    tokenizer = load(ROBERTA, truncation_side=side)

    def ids(words):
        return tokenizer(words, add_special_tokens=False)["input_ids"]

    rows = [
        {"prompt_ids": [0, *ids(row["prompt"])], **{f"{s}_ids": [*ids(row[s]), 2] for s in ("chosen", "rejected")}}
        for row in preferences()
    ]
    return {"dataset": planted(rows, change), "collator": collator or Preference(tokenizer, **options)}


def classifier(
    change=None, name=BERT, architecture="BertForSequenceClassification", label=int, collator=None, **config
):
    tokenizer = load(name) if isinstance(name, str) else name
    rows = planted([{**tokenizer(text(number)), "label": label(number % 2)} for number in ALL], change)
    return trainer(build(architecture, tokenizer, **config), collator or Padding(tokenizer), rows)


def without(name, collator):
    def collate(rows):
        return {key: value for key, value in collator(rows).items() if key != name}

    collate.tokenizer = collator.tokenizer
    return collate


def questions(change=None):
    spans = [{"start_positions": number % 3, "end_positions": 2 * (number % 3)} for number in ALL]
    rows = [{**load(BERT)("Why?", text(number)), **spans[number]} for number in ALL]
    return trainer(build("BertForQuestionAnswering", load(BERT)), Padding(load(BERT)), planted(rows, change))


def masked(collator=None, name=BERT, architecture="BertForMaskedLM", rows=None, **settings):
    tokenizer = load(name)
    model, rows = build(architecture, tokenizer), rows or [dict(tokenizer(text(number))) for number in ALL]
    return trainer(model, collator(tokenizer, model) if collator else Masking(tokenizer), rows, **settings)


def packed_roberta(collator):
    rows = kit.PackedDataset([dict(load(ROBERTA)(text(number))) for number in ALL], 64)
    return masked(collator, ROBERTA, "RobertaForMaskedLM", rows)


def translation(change=None, side="right", with_model=True):
    tokenizer = load(T5, padding_side=side)
    rows = [dict(tokenizer(text(number), text_target=text(number + 30))) for number in ALL]
    model = build("T5ForConditionalGeneration", tokenizer)
    return trainer(model, Seq2Seq(tokenizer, model if with_model else None), planted(rows, change))


def speech(change=None, names_start=True):
    """The docs' recipe for Whisper, with few frames."""
    tokenizer, extractor = load(WHISPER), transformers.WhisperFeatureExtractor()
    start = tokenizer.convert_tokens_to_ids("<|startoftranscript|>")
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in WHISPER_SIZES.items()}
    config = transformers.WhisperConfig(d_model=16, max_source_positions=10, decoder_start_token_id=start, **sizes)
    mel = np.ones((80, 20), np.float32)
    rows = [{"input_features": mel * number, "labels": tokenizer(text(number))["input_ids"]} for number in ALL]
    collator = Padding(extractor, decoder_start_token_id=start if names_start else None)
    model = transformers.WhisperForConditionalGeneration(config)
    return trainer(model, collator, planted(rows, change), extras={"processing_class": tokenizer})


WHISPER_SIZES = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
IMAGE = 50257


def images(change=None, ignores_placeholders=True):
    tokenizer = gpt2(extra_special_tokens=("<image>",))
    vision = transformers.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4)
    words = transformers.LlamaConfig(**SIZES, num_key_value_heads=2, vocab_size=len(tokenizer))
    config = transformers.LlavaConfig(vision_config=vision, text_config=words, image_token_index=IMAGE)
    rows = [{"input_ids": row["input_ids"]} for row in documents()]
    for row in rows[1::2]:
        row |= {"input_ids": [5, *[IMAGE] * 4, *row["input_ids"]], "pixel_values": np.ones((1, 3, 8, 8), np.float32)}
    collator = Causal(tokenizer, concat_columns=["pixel_values"], ignore_token_ids=[IMAGE] * ignores_placeholders)
    return trainer(transformers.LlavaForConditionalGeneration(config), collator, planted(rows, change))


def budget_trainer(rows):
    """The class that the docs show, as they show it."""
    page = (ROOT / "docs/reference/token-budget.md").read_text()
    [code] = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "class BudgetTrainer" in code]
    names = {"DataLoader": torch.utils.data.DataLoader, "TokenBudgetSampler": kit.TokenBudgetSampler}
    names["lengths"] = [len(row["input_ids"]) for row in rows]
    exec(code, names)
    return causal(rows, kind=names["BudgetTrainer"])


def own_loss(shift, weights=None):
    """A trainer whose loss shifts the labels by this much, and perhaps weighs them by a column."""

    class OwnLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels, weight = inputs.pop("labels"), inputs.pop(weights) if weights else None
            logits = model(**inputs).logits[:, : labels.shape[1] - shift]
            losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels[:, shift:], reduction="none")
            return (losses if weight is None else losses * weight[:, shift:]).mean()

    return OwnLoss


def shifted_documents():
    return [{"input_ids": row["input_ids"][:-1], "labels": row["input_ids"][1:]} for row in documents()]


def run(setup, **options):
    return kit.audit(**setup, **options) if isinstance(setup, dict) else kit.audit(setup, **options)


def cases(table, quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in table]


def unchecked(report):
    """The checks that could not run, apart from those that lack records or enough rows, as most small set-ups do."""
    assert ("no findings" in str(report).splitlines()[0]) <= (not report.unchecked)
    return {code for code, reason in report.unchecked.items() if not re.search("has no record|Too few rows", reason)}
