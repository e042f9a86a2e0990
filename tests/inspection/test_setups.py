"""Two tables: correct set-ups have no finding, and the same with one planted fault name it and its rows."""

import functools

import datasets
import numpy as np
import pytest
import torch
import transformers

import collatekit as kit
from collatekit.inspection.checks import CHECKS
from docs.examples.mixture_of_denoisers import MixtureOfDenoisers
from docs.examples.text_infilling import TextInfilling
from tests.chat.support import PLAIN, REASONED, SMOL, TEMPLATES, TOOLS, WITH_CALL, tokenizer_for
from tests.inspection import setups as s
from tests.inspection import test_general_checks as general
from tests.inspection import test_sampled_checks as sampled
from tests.inspection.setups import ALL, PLANTED, Causal, Masking, Padding, Seq2Seq, gpt2, load, planted, text
from tests.support import BERT, ROBERTA, T5

ONE = [PLANTED]
KEEP = {"remove_unused_columns": False}
EOS = 50256


class HidesEos(Masking):
    """Gives the labels that transformers gives without the overlay."""

    def torch_call(self, examples):
        batch = super().torch_call(examples)
        batch["labels"][batch["labels"] == self.tokenizer.pad_token_id] = -100
        return batch


def wrapped(tokenizer, model):
    """`Trainer` cannot tell that this is one of our collators, so it removes the columns that the collator reads."""
    return functools.partial(Causal(tokenizer, model=model))


def upstreams(tokenizer, model):
    return Masking(tokenizer, mlm=False)


def left(architecture, collator=None):
    return s.causal(collator=collator, architecture=architecture, tokenizer=gpt2(padding_side="left"))


def seq2seq_collator(tokenizer, model):
    return Seq2Seq(tokenizer)


def flattening(tokenizer, model):
    return kit.DataCollatorWithFlattening()


def with_evaluation(**settings):
    rows = s.instructions("assistant_masks")
    extras = {"eval_dataset": datasets.Dataset.from_list(rows[12:]), "processing_class": gpt2()}
    return s.packed(rows[:12], collator=wrapped, extras=extras, **settings)


def long_instruction():
    return planted(s.instructions(), lambda row: s.answered(text(1, 40), f" {text(2, 30)}"))


def long_document():
    return planted(s.documents(), lambda row: gpt2()(text(1, 30) * 5 + gpt2().eos_token))


def words_and_tags():
    encoded = [load(BERT)(text(number).split(), is_split_into_words=True) for number in ALL]
    rows = [
        {**one, "word_ids": one.word_ids(), "labels": [n % 2] * len(text(n).split())} for n, one in enumerate(encoded)
    ]
    collator = kit.DataCollatorForTokenClassification(load(BERT), word_labels="first")
    return s.trainer(s.build("BertForTokenClassification", load(BERT)), collator, rows, **KEEP)


def choices():
    rows = [{**load(BERT)([text(number), text(number + 1)]), "label": number % 2} for number in ALL]
    return s.trainer(s.build("BertForMultipleChoice", load(BERT)), kit.DataCollatorForMultipleChoice(load(BERT)), rows)


def denoising(kind):
    rows = [dict(load(T5)(text(number, 30))) for number in ALL]
    return s.trainer(s.build("T5ForConditionalGeneration", load(T5)), kind(load(T5)), rows)


def fill_in_the_middle():
    tokenizer = gpt2(extra_special_tokens=("<fim_prefix>", "<fim_suffix>", "<fim_middle>"))
    return s.causal(collator=lambda *_: kit.DataCollatorForFillInTheMiddle(tokenizer), tokenizer=tokenizer)


def retrieval():
    rows = [{"query_ids": row["input_ids"][:4], "negative_ids": [row["input_ids"]] * 2} for row in s.documents()]
    return {"dataset": rows, "collator": kit.DataCollatorForSequences(gpt2(), columns=["query_ids", "negative_ids"])}


def ctc():
    rows = [
        {"input_values": np.ones(300 + number, np.float32), "labels": [7, 8, 9][: 1 + number % 3]} for number in ALL
    ]
    return {"dataset": rows, "collator": Padding(transformers.Wav2Vec2FeatureExtractor())}


def without_trainer(trainer):
    return {"dataset": trainer.train_dataset, "collator": trainer.data_collator}


def stream(overflow="error", rows=None):
    data = datasets.Dataset.from_list(rows or s.documents()).to_iterable_dataset()
    packed = data.map(kit.pack, batched=True, fn_kwargs={"max_length": 64, "overflow": overflow})
    return s.causal(packed, s.tried, max_steps=100)


def with_adapter(config):
    import peft

    return peft.get_peft_model(s.build("LlamaForCausalLM", gpt2()), getattr(peft, config[0])(**config[1]))


LORA = "LoraConfig", {"task_type": "CAUSAL_LM"}
PROMPT_TUNING = "PromptTuningConfig", {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}


def unpadded(trainer):
    kit.unpad(trainer.model)
    return trainer


def random_split(first):
    rows = s.documents()
    if first:
        return s.packed(list(torch.utils.data.random_split(rows, [20, 4])[0]))
    return s.causal(torch.utils.data.Subset(kit.PackedDataset(rows, 64), [4, 1, 2]), s.tried)


def wrapped_by_hand(strategy):
    import trl

    data = trl.pack_dataset(datasets.Dataset.from_list(s.instructions()), 48, strategy)
    return s.causal(data, s.tried, **KEEP)


def other_model(fitted):
    """The collator was tried on a Llama, and the trainer has RoBERTa, whose positions start at 2."""
    other = s.build("BertForMaskedLM", load(ROBERTA))
    trainer = s.packed_roberta(lambda tokenizer, model: Masking(tokenizer, model=other))
    return trainer if fitted else parts_of(trainer)


def parts_of(trainer):
    """A trainer would fit the collator to its model."""
    return {"dataset": trainer.train_dataset, "collator": trainer.data_collator, "model": trainer.model}


def packed_classes(padding_free):
    rows = [{"input_ids": row["input_ids"], "labels": number % 2} for number, row in enumerate(s.documents())]
    collator = kit.Collator(gpt2(), padding_free=padding_free, attention="positions" if padding_free else None)
    return s.trainer(s.build("LlamaForSequenceClassification", gpt2()), collator, rows)


def with_source(**settings):
    return s.causal([row | {"source": number % 3} for number, row in enumerate(s.documents())], **settings)


def dropping_the_prompt(rows):
    return kit.DataCollatorForPreference(load(ROBERTA))([{k: row[k] for k in row if k != "prompt_ids"} for row in rows])


def merged(prompt, answer):
    rows = [
        row | {"completion": record["completion"]}
        for row, record in zip(s.instructions(), s.completions(), strict=True)
    ]
    return s.causal(
        planted(rows, lambda row: s.answered(prompt, answer) | {"completion": answer}),
        lambda t, m: s.without("completion", Causal(t)),
        **KEEP,
    )


def ignoring_labels(tokenizer, model):
    def collate(rows):
        return Causal(tokenizer)([{"input_ids": row["input_ids"]} for row in rows])

    collate.tokenizer = tokenizer
    return collate


def packed_by_hand(is_causal=True, first_label=-100):
    """A collator as people write it: one row, with a mask of four axes."""

    def collate(rows):
        parts = [torch.tensor(row["input_ids"]) for row in rows]
        ids, positions = torch.cat(parts)[None], torch.cat([torch.arange(len(part)) for part in parts])[None]
        visible = torch.block_diag(*(torch.ones(len(part), len(part)) for part in parts))
        mask = (1 - (visible.tril() if is_causal else visible))[None, None] * -1e9
        labels = ids.masked_fill(positions == 0, first_label) if first_label else ids
        return {"input_ids": ids, "position_ids": positions, "attention_mask": mask, "labels": labels}

    return s.causal(collator=lambda *_: collate, extras={"processing_class": gpt2()})


def masked_by_ids(tokenizer, model):
    """Alpaca's collator, which many scripts have copied."""

    def collate(rows):
        batch = Causal(tokenizer)(rows)
        return {**batch, "attention_mask": batch["input_ids"].ne(tokenizer.pad_token_id)}

    collate.tokenizer = tokenizer
    return collate


def whole_chats(add_generation_prompt=False):
    def encode(number):
        is_open = add_generation_prompt and number == PLANTED
        return dict(load(SMOL).apply_chat_template(s.conversation(number), add_generation_prompt=is_open))

    return s.causal(list(map(encode, ALL)), tokenizer=load(SMOL))


CORRECT = {
    "whole chats": whole_chats,
    "a mask that hides only the last EOS": lambda: s.causal(collator=masked_by_ids),
    "packed by hand": packed_by_hand,
    "causal": s.causal,
    "causal, with a prompt": lambda: s.causal(s.instructions(), **KEEP),
    "causal, with LoRA": lambda: s.packed(model=with_adapter(LORA)),
    "causal, with prompt tuning": lambda: s.causal(model=with_adapter(PROMPT_TUNING)),
    "causal, under bfloat16": lambda: s.packed(bf16=True),
    "causal, with label smoothing": lambda: s.causal(label_smoothing_factor=0.1),
    "causal, unpadded": lambda: unpadded(s.causal()),
    "causal, unpadded and flat": lambda: unpadded(s.causal(collator=flattening, extras={"processing_class": gpt2()})),
    "causal, in length groups": lambda: s.causal(train_sampling_strategy="group_by_length"),
    "left padding with rotary positions": lambda: left("LlamaForCausalLM"),
    "left padding on OPT": lambda: s.causal(
        model=s.build("OPTForCausalLM", gpt2(), ffn_dim=8), tokenizer=gpt2(padding_side="left")
    ),
    "right padding without a mask": lambda: s.causal(
        collator=lambda t, m: s.without("attention_mask", Causal(t)), tokenizer=load(SMOL, pad_token="<|endoftext|>")
    ),
    "stored with padding": lambda: s.default_collated(s.stored_padded()),
    "run_clm's blocks": lambda: s.default_collated(datasets.Dataset.from_list(s.blocks(end=False))),
    "run_clm's blocks with EOS": lambda: s.default_collated(s.blocks(end=True)),
    "packed": s.packed,
    "packed, with a mask": lambda: s.packed(collator=lambda t, m: Causal(t, attention="mask", model=m)),
    "packed on GPT-2": lambda: s.packed(architecture="GPT2LMHeadModel"),
    "packed and split": lambda: s.packed(long_document(), overflow="split"),
    "packed stream": stream,
    "packed and split stream": lambda: stream("split", long_document()),
    "packed chats": lambda: s.packed(s.chat_rows(), 256, tokenizer=load(SMOL)),
    "flat": lambda: s.causal(collator=lambda t, m: Causal(t, padding_free=True, model=m)),
    "the docs' BudgetTrainer": lambda: s.budget_trainer(s.instructions()),
    "shifted labels, and a loss that does not shift": lambda: s.causal(
        s.shifted_documents(), seq2seq_collator, kind=s.own_loss(0)
    ),
    "fill in the middle": fill_in_the_middle,
    "chats": s.chat,
    "chats, whose stop token train() adds": lambda: s.chat(stops=[0], extras={"processing_class": load(SMOL)}),
    "pairs": s.pairs,
    "flat pairs": lambda: s.pairs(padding_free=True, attention="flash"),
    "pairs from tokenize_chats": lambda: {
        "dataset": kit.tokenize_chats(s.preferences(True), load(SMOL)),
        "collator": s.Preference(load(SMOL)),
    },
    "retrieval": retrieval,
    "images": s.images,
    "Whisper": s.speech,
    "Whisper, as in the docs": lambda: without_trainer(s.speech()),
    "CTC": ctc,
    "labels for words": words_and_tags,
    "masked": s.masked,
    "whole words": lambda: s.masked(lambda t, m: Masking(t, whole_word_mask=True, min_masked=1, seed=0, rng="example")),
    "masked diffusion": lambda: (
        without_trainer(made := s.masked(lambda t, m: kit.DataCollatorForMaskedDiffusion(t))) | {"model": made.model}
    ),
    "span corruption": lambda: denoising(kit.DataCollatorForSpanCorruption),
    "text infilling": lambda: {
        "dataset": s.documents(load(ROBERTA), end=False),
        "collator": TextInfilling(load(ROBERTA)),
    },
    "mixture of denoisers": lambda: denoising(MixtureOfDenoisers),
    "translation": s.translation,
    "classes": s.classifier,
    "regression": lambda: s.classifier(label=float, num_labels=1),
    "classes on a decoder": lambda: s.classifier(name=gpt2(), architecture="GPT2ForSequenceClassification"),
    "choices": choices,
    "questions": s.questions,
    "trl: texts": lambda: s.sft([{"text": text(number)} for number in ALL]),
    "trl: completions": lambda: s.sft(s.completions()),
    "trl: whole completions": lambda: s.sft(s.completions(), completion_only_loss=False),
    "trl: chats": lambda: s.sft(s.conversations()),
    "trl: only the assistant": lambda: s.sft(s.conversations(), assistant_only_loss=True),
    "trl: packed": lambda: s.sft(s.conversations(), packing=True, max_length=256),
    "trl: packed and split": lambda: s.sft(
        [{"text": text(n) * (1 + n % 5)} for n in ALL], packing=True, packing_strategy="bfd_split", max_length=48
    ),
    "trl: flat": lambda: s.sft(s.completions(), padding_free=True, max_length=None),
    "trl: DPO": lambda: s.dpo(s.preferences()),
    "trl: DPO on chats": lambda: s.dpo(s.preferences(as_chat=True)),
    "trl: rewards": lambda: s.reward(s.preferences()),
    "trl: rewards on chats": lambda: s.reward(s.preferences(as_chat=True)),
}


def longer(name, tokens=60):
    return lambda row: {name: [*row[name][:-1], *range(100, 100 + tokens), row[name][-1]]}


def wordy(row):
    return {"chosen": row["chosen"] + " very" * 60}


# For each fault: its code, its rows (`None` for packed rows), the set-up, and the set-up after following the fix.
FAULTS = {
    "a generation prompt at the end": ("missing_answer", ONE, lambda: whole_chats(True), whole_chats),
    "a mask that hides the ends of turns": ("hidden_end_token", ALL, lambda: s.chat(collator=masked_by_ids), s.chat),
    "a mask that is not causal": ("wrong_objective", ALL, lambda: packed_by_hand(is_causal=False), packed_by_hand),
    "a label across a boundary": ("scored_boundary", None, lambda: packed_by_hand(first_label=None), packed_by_hand),
    "placeholders without an image": (
        "missing_media",
        ONE,
        lambda: s.images(lambda row: {"pixel_values": None}),
        s.images,
    ),
    "a collator that replaces the labels": ("ignored_loss_mask", ALL, lambda: s.chat(collator=ignoring_labels), s.chat),
    "a mask that Trainer removes": (
        "dropped_column",
        ALL,
        lambda: s.causal(s.instructions(), wrapped, extras={"processing_class": gpt2()}),
        CORRECT["causal, with a prompt"],
    ),
    "a mask that is removed in evaluation": ("dropped_column", [], with_evaluation, lambda: with_evaluation(**KEEP)),
    "an Arrow format": (
        "refused",
        ALL,
        lambda: s.causal(datasets.Dataset.from_list(s.documents()).with_format("arrow")),
        lambda: s.causal(datasets.Dataset.from_list(s.documents()).with_format("arrow").with_format(None)),
    ),
    "a cut answer of a pair": (
        "truncated_targets",
        ONE,
        lambda: s.pairs(longer("chosen_ids"), max_length=64),
        lambda: s.pairs(longer("chosen_ids"), max_length=128),
    ),
    "a cut answer in trl": (
        "truncated_targets",
        ONE,
        lambda: s.dpo(planted(s.preferences(), wordy), max_length=64),
        lambda: s.dpo(planted(s.preferences(), wordy), max_length=128),
    ),
    "pairs cut on the left": (
        "different_prompts",
        ONE,
        lambda: s.pairs(longer("prompt_ids"), "left", max_length=64),
        lambda: s.pairs(longer("prompt_ids"), "left", max_length=128),
    ),
    "a collator that drops the prompt": (
        "lost_prompt",
        ALL,
        lambda: s.pairs(collator=dropping_the_prompt) | {"tokenizer": load(ROBERTA)},
        s.pairs,
    ),
    "equal answers": ("equal_answers", ONE, lambda: s.pairs(lambda row: {"rejected_ids": row["chosen_ids"]}), s.pairs),
    "equal answers in trl": (
        "equal_answers",
        ONE,
        lambda: s.reward(planted(s.preferences(), lambda row: {"rejected": row["chosen"]})),
        CORRECT["trl: rewards"],
    ),
    "an empty answer": ("no_targets", ONE, lambda: s.pairs(lambda row: {"rejected_ids": []}), s.pairs),
    "an empty answer in trl": (
        "only_eos_scored",
        ONE,
        lambda: s.dpo(planted(s.preferences(), lambda row: {"rejected": ""})),
        CORRECT["trl: DPO"],
    ),
    "an answer without EOS": (
        "eos_not_learned",
        ONE,
        lambda: s.pairs(lambda row: {"chosen_ids": row["chosen_ids"][:-1]}),
        s.pairs,
    ),
    "an answer with EOS twice": (
        "doubled_end",
        ONE,
        lambda: s.pairs(lambda row: {"rejected_ids": [*row["rejected_ids"], 2]}),
        s.pairs,
    ),
    "an answer with BOS": (
        "doubled_start",
        ONE,
        lambda: s.pairs(lambda row: {"rejected_ids": [0, *row["rejected_ids"]]}),
        s.pairs,
    ),
    "packing that truncates": (
        "truncated_targets",
        None,
        lambda: s.packed(long_instruction(), overflow="truncate"),
        lambda: s.packed(long_instruction(), 256, "truncate"),
    ),
    "packing that splits an answer": (
        "split_answer",
        None,
        lambda: s.packed(long_instruction(), overflow="split"),
        lambda: s.packed(long_instruction(), overflow="drop"),
    ),
    "trl's wrapped packing": (
        "joined_examples",
        None,
        lambda: s.sft(s.completions(), packing=True, packing_strategy="wrapped", max_length=64),
        lambda: s.sft(s.completions(), packing=True, packing_strategy="bfd", max_length=64),
    ),
    "wrapped rows": ("joined_examples", None, lambda: wrapped_by_hand("wrapped"), lambda: wrapped_by_hand("bfd")),
    "a split after packing": (
        "split_after_packing",
        [0, 1, 2],
        lambda: random_split(False),
        lambda: random_split(True),
    ),
    "a scored user": ("scored_prompt", ONE, lambda: s.chat(s.relabelled("And then?", True)), s.chat),
    "a scored system prompt": ("scored_prompt", ONE, lambda: s.chat(s.relabelled("Be brief.", True)), s.chat),
    "one chat without its mask": (
        "scored_prompt",
        ONE,
        lambda: s.chat(lambda row: {"labels": row["input_ids"]}),
        s.chat,
    ),
    "an unscored first token": ("unscored_answer_start", ONE, lambda: s.chat(s.relabelled("Nothing", False)), s.chat),
    "only the last end of turn": ("eos_not_learned", ONE, lambda: s.chat(s.relabelled("<|im_end|>", False, 2)), s.chat),
    "an unknown stop token": ("unknown_stop_token", ALL, lambda: s.chat(stops=[0]), lambda: s.chat(stops=[0, 2])),
    "a space that merged with the answer": (
        "only_eos_scored",
        ONE,
        lambda: merged("Answer: ", "Paris"),
        lambda: merged("Answer:", " Paris"),
    ),
    "a space that merged with a first word": (
        "unscored_answer_start",
        ONE,
        lambda: merged("Answer: ", "Paris, of course"),
        lambda: merged("Answer:", " Paris, of course"),
    ),
    "EOS that pads blocks": (
        "eos_not_learned",
        None,
        lambda: s.causal(s.blocks(end=True), lambda t, m: HidesEos(t, mlm=False)),
        lambda: s.causal(s.blocks(end=True)),
    ),
    "no mask for an encoder": (
        "attended_padding",
        None,
        lambda: s.classifier(collator=s.without("attention_mask", Padding(load(BERT)))),
        s.classifier,
    ),
    "a mask of ones over padding": (
        "attended_padding",
        ONE,
        lambda: s.classifier(
            lambda row: {name: [*row[name], int(name == "attention_mask")] for name in row if name != "label"}
        ),
        s.classifier,
    ),
    "left padding without a mask": (
        "attended_padding",
        ALL,
        lambda: s.default_collated(s.stored_padded("left", with_mask=False)),
        CORRECT["stored with padding"],
    ),
    "scored EOS as padding": (
        "scored_padding",
        ALL,
        lambda: s.default_collated(s.stored_padded(with_mask=False, scores_padding=True)),
        CORRECT["stored with padding"],
    ),
    "left padding on GPT-2": (
        "wrong_positions",
        None,
        lambda: left("GPT2LMHeadModel", upstreams),
        lambda: left("GPT2LMHeadModel", s.tried),
    ),
    "positions from 0 on RoBERTa": (
        "wrong_positions",
        None,
        lambda: parts_of(s.packed_roberta(lambda t, m: Masking(t, attention="mask"))),
        lambda: s.packed_roberta(lambda t, m: Masking(t, model=m)),
    ),
    "a collator that was tried on another model": (
        "wrong_positions",
        None,
        lambda: other_model(False),
        lambda: other_model(True),
    ),
    "packed rows under NEFTune": (
        "unsuitable_packing",
        None,
        lambda: s.packed(neftune_noise_alpha=5),
        lambda: s.packed(),
    ),
    "a reward model with another pad id": (
        "wrong_pad_token",
        None,
        lambda: s.reward(s.preferences(), pad_id=7),
        CORRECT["trl: rewards"],
    ),
    "a classifier with another pad id": (
        "wrong_pad_token",
        None,
        lambda: s.classifier(name=gpt2(), architecture="GPT2ForSequenceClassification", pad_token_id=0),
        CORRECT["classes on a decoder"],
    ),
    "masking for a causal model": (
        "wrong_objective",
        ALL,
        lambda: s.masked(name=ROBERTA, architecture="LlamaForCausalLM"),
        lambda: s.masked(lambda t, m: Causal(t), ROBERTA, "LlamaForCausalLM"),
    ),
    "next tokens for a masked model": (
        "wrong_objective",
        ALL,
        lambda: s.masked(lambda t, m: Masking(t, mlm=False)),
        s.masked,
    ),
    "next tokens for T5": ("wrong_objective", ALL, lambda: denoising(Causal), s.translation),
    "no labels": ("no_labels", ALL, lambda: s.causal(collator=lambda t, m: Padding(t)), s.causal),
    "a NaN label": (
        "bad_label",
        ONE,
        lambda: s.classifier(lambda row: {"label": np.nan}, label=float, num_labels=1),
        CORRECT["regression"],
    ),
    "a span outside its row": (
        "bad_label",
        ONE,
        lambda: s.questions(lambda row: {"end_positions": len(row["input_ids"])}),
        lambda: s.questions(lambda row: {"start_positions": 0, "end_positions": 0}),
    ),
    "a loss_mask that Trainer removes": (
        "ignored_loss_mask",
        ALL,
        lambda: s.causal(s.instructions("loss_mask"), upstreams),
        CORRECT["causal, with a prompt"],
    ),
    "a loss_mask that the loss ignores": (
        "ignored_loss_mask",
        ALL,
        lambda: s.causal(s.instructions("loss_mask"), upstreams, kind=s.own_loss(1), **KEEP),
        lambda: s.causal(s.instructions("loss_mask"), upstreams, kind=s.own_loss(1, "loss_mask"), **KEEP),
    ),
    "a loss that does not shift": (
        "misaligned_labels",
        ALL,
        lambda: s.causal(kind=s.own_loss(0)),
        lambda: s.causal(kind=s.own_loss(1)),
    ),
    "a loss that shifts twice": (
        "misaligned_labels",
        ALL,
        lambda: s.causal(kind=s.own_loss(2)),
        lambda: s.causal(kind=s.own_loss(1)),
    ),
    "shifted labels": ("misaligned_labels", ALL, lambda: s.causal(s.shifted_documents(), seq2seq_collator), s.causal),
    "scored placeholders": ("scored_placeholders", ALL[1::2], lambda: s.images(ignores_placeholders=False), s.images),
    "too many placeholders": (
        "failed_step",
        ONE,
        lambda: s.images(lambda row: {"input_ids": [5, s.IMAGE, *row["input_ids"][1:]]}),
        s.images,
    ),
    "a column named source": ("failed_step", ALL, lambda: with_source(**KEEP), with_source),
    "a packed batch on a reward head": (
        "packed_classification",
        ALL,
        lambda: packed_classes(True),
        lambda: packed_classes(False),
    ),
    "a leak": (
        "leak",
        None,
        lambda: s.packed(
            model=s.build("BloomForCausalLM", gpt2()), collator=lambda t, m: Causal(t, attention="positions")
        ),
        lambda: s.causal(model=s.build("BloomForCausalLM", gpt2())),
    ),
    "449 labels for Whisper": (
        "bad_id",
        ONE,
        lambda: s.speech(lambda row: {"labels": [50258, *[100] * 448, 50257]}),
        lambda: s.speech(lambda row: {"labels": [50258, *[100] * 447, 50257]}),
    ),
    "a third token type": (
        "bad_id",
        ONE,
        lambda: s.classifier(lambda row: {"token_type_ids": [2] * len(row["input_ids"])}),
        s.classifier,
    ),
    "features that are not finite": (
        "failed_step",
        ONE,
        lambda: s.speech(lambda row: {"input_features": row["input_features"] * np.nan}),
        s.speech,
    ),
    "Whisper's start token twice": ("doubled_start", ALL, lambda: s.speech(names_start=False), s.speech),
    "a prompt of -100 for a decoder": (
        "padded_decoder_input",
        ONE,
        lambda: s.translation(lambda row: {"labels": [-100, -100, *row["labels"]]}),
        s.translation,
    ),
    "a decoder's labels padded on the left": (
        "padded_decoder_input",
        None,
        lambda: s.translation(side="left", with_model=False),
        lambda: s.translation(with_model=False),
    ),
}
QUICK = {
    "causal",
    "packed",
    "chats",
    "pairs",
    "masked",
    "translation",
    "run_clm's blocks",
    "a scored user",
    "no labels",
}


def assert_clean(report):
    assert report.rows == {} and "crashed" not in str(report) and report.tokens, str(report)


@pytest.mark.parametrize("name", s.cases(CORRECT, QUICK))
def test_a_correct_setup_has_no_finding(name):
    setup = CORRECT[name]()
    report = s.run(setup)
    assert_clean(report)
    assert isinstance(setup, dict) or not s.unchecked(report), str(report)


@pytest.mark.parametrize("name", s.cases(FAULTS, QUICK))
def test_a_planted_fault_is_named_and_its_fix_works(name):
    code, rows, faulty, fixed = FAULTS[name]
    report = s.run(faulty())
    assert list(report.rows) == [code] and not report.ok and "crashed" not in str(report), str(report)
    assert report.rows[code] if rows is None else report.rows[code] == rows, str(report)
    assert "Fix: " in str(report) and "{remake}" not in str(report)
    if fixed not in CORRECT.values():
        assert_clean(s.run(fixed()))


def test_each_code_has_a_planted_fault():
    planted = {fault[0] for fault in (*FAULTS.values(), *general.FAULTS.values(), *sampled.FAULTS.values())}
    assert planted == set(CHECKS) - {"unreadable_batches"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("template", TEMPLATES)
def test_chats_with_tools_on_stock_templates(template):
    tokenizer = tokenizer_for(template)
    records = [{"messages": PLAIN}, {"messages": REASONED}, {"messages": WITH_CALL, "tools": TOOLS}]
    for turns in ("all", "last"):
        rows = kit.tokenize_chats(records, tokenizer, turns=turns, on_error="skip")
        assert bool(rows) == (template != "gemma4_v6")  # That template serves none of these conversations.
        if rows:
            assert_clean(kit.audit(rows, Causal(tokenizer)))
