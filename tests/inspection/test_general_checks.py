"""The general checks on real trainers. Each fault is named for its cause, and is gone once its fix is applied."""

import copy
import functools

import datasets
import peft
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import collatekit as kit
from tests.chat.support import SMOL, assistant, tokenizer_for, user
from tests.images import support as images
from tests.inspection import setups as s
from tests.inspection.setups import ALL, Causal, Padding, Seq2Seq, gpt2, load, text
from tests.support import BERT, ROBERTA, T5

KEEP = {"remove_unused_columns": False}
END = "<|im_end|>"


def changed(records, change, step=1):
    """Each `step`th record gets the columns that `change` makes from it and its number."""
    return [row | change(row, number) if not number % step else row for number, row in enumerate(records)]


def long_answers(step=1):
    return changed(s.completions(), lambda row, n: {"completion": f" {text(n + 50, 20)}" * 5}, step)


def long_prompts():
    return changed(s.completions(), lambda row, n: {"prompt": f"{text(n, 20)} " * 5 + "Answer:"}, 3)


def with_original(records, **settings):
    return {"dataset": s.sft(records, **settings), "original": records}


def formatted(original, **settings):
    records = [{"q": row["prompt"], "a": row["completion"]} for row in long_answers(2)]
    trainer = s.sft(records, extras={"formatting_func": lambda row: row["q"] + row["a"]}, **settings)
    return {"dataset": trainer, "original": records if original else None}


def rated(records=None):
    return changed(records or s.completions(), lambda row, n: {"label": n % 2 == 0})


def chats(question="user", answer="assistant", before="", end=None, name=None):
    def messages(n):
        said = f"{before}Well, {text(n + 30, 5)}" if end is None or n % 4 else end
        return [{"role": question, "content": text(n)}, {"role": answer, "content": said}]

    return s.sft([{"messages": messages(n)} for n in ALL], name and tokenizer_for(name), max_length=None)


def rendered(render, **settings):
    return s.sft([{"text": render([user(text(n)), assistant(text(n + 30, 5))])} for n in ALL], **settings)


def template(messages, **options):
    return load(SMOL).apply_chat_template(messages, tokenize=False, **options)


def similar(label=lambda n: n % 2, start=0, **others):
    columns = {"label": label, **others} if label else others
    return [
        {"query": text(n), "passage": text(n + 60, 20)} | {name: make(n) for name, make in columns.items()}
        for n in range(start, start + 24)
    ]


def classes(label=lambda n: n % 2, words=text, evaluation=None, name=BERT, model=None, **options):
    def rows(numbers):
        return numbers and [{**load(name)(words(n), **options), "label": label(n), "text": words(n)} for n in numbers]

    model = model or s.build("BertForSequenceClassification", load(name))
    return s.trainer(model, Padding(load(name)), rows(ALL), extras={"eval_dataset": rows(evaluation)})


def tagger(label):
    rows = [dict(load(BERT)(text(n))) for n in ALL]
    rows = changed(rows, lambda row, n: {"labels": [-100, *map(label, row["input_ids"][1:-1]), -100]})
    model = s.build("BertForTokenClassification", load(BERT))
    return s.trainer(model, kit.DataCollatorForTokenClassification(load(BERT)), rows)


def summaries(target=lambda n: text(n + 30), **options):
    rows = [
        {**load(T5)(f"summarize: {text(n)}"), "labels": load(T5)(target(n), **options)["input_ids"], "goal": target(n)}
        for n in ALL
    ]
    model = s.build("T5ForConditionalGeneration", load(T5))
    return s.trainer(model, Seq2Seq(load(T5), model), rows)


def new_token(mean_resizing=True, **lora):
    tokenizer, model = copy.deepcopy(load(SMOL)), s.build("LlamaForCausalLM", load(SMOL), tie_word_embeddings=True)
    tokenizer.add_tokens(["<call>"], special_tokens=True)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=mean_resizing)
    records = changed(s.completions(), lambda row, n: {"completion": "<call>" + row["completion"]})
    return s.sft(records, tokenizer, model, {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM", **lora)})


def adapted_classifier(**lora):
    model = s.build("BertForSequenceClassification", load(BERT))
    return classes(model=peft.get_peft_model(model, peft.LoraConfig(**lora)))


def with_optimizer(of_its_own):
    trainer = classes()
    trainer.optimizer = torch.optim.SGD((trainer if of_its_own else classes()).model.parameters())
    return trainer


def head_loss(loss, label=lambda n: n / 24):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels", None)
            return loss(model(**inputs).logits, labels).square().mean()

    rows = [dict(load(BERT)(text(n))) | ({"label": label(n)} if label else {}) for n in ALL]
    return s.trainer(s.build("BertForSequenceClassification", load(BERT), num_labels=1), Padding(load(BERT)), rows, Own)


def weighted(first):
    def loss(outputs, labels, num_items_in_batch=None):
        return cross_entropy(outputs.logits, labels, torch.tensor([first, 1]), reduction="none").mean()

    rows = [dict(load(BERT)(text(n))) | {"label": n % 2} for n in ALL]
    model = s.build("BertForSequenceClassification", load(BERT))
    return s.trainer(model, Padding(load(BERT)), rows, extras={"compute_loss_func": loss})


def unmasked(is_mended=False):
    rows = changed([dict(load(BERT)(text(n, 20))) for n in ALL], lambda row, n: {"labels": row["input_ids"]})
    kind = kit.DataCollatorForLanguageModeling if is_mended else kit.DataCollatorForTokenClassification
    rows = [{"input_ids": row["input_ids"]} for row in rows] if is_mended else rows
    return s.trainer(s.build("BertForMaskedLM", load(BERT)), kind(load(BERT)), rows)


def kept_end(max_length=None):
    asked = [" ".join(text(n + part, 20) for part in (0, 30, 60, 90)) for n in ALL]
    records = [{"prompt": [user(asked[n])], "completion": [assistant(text(n + 120, 5))]} for n in ALL]
    return s.sft(records, max_length=max_length, truncation_mode="keep_end")


def word_tags(**options):
    rows = []
    for n in ALL:
        encoded, tags = load(BERT)(text(n).split(), is_split_into_words=True), [n % 2] * len(text(n).split())
        padding = [] if options else [-100] * (len(encoded.input_ids) - len(tags))
        rows.append({**encoded, "word_ids": encoded.word_ids(), "labels": tags + padding})
    collator = kit.DataCollatorForTokenClassification(load(BERT), **options)
    return s.trainer(
        s.build("BertForTokenClassification", load(BERT)), collator, rows, remove_unused_columns=not options
    )


def frozen():
    trainer = s.causal()
    trainer.model.requires_grad_(False)
    return trainer


def with_loss(loss, rows=None, collator=None, **settings):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss(model, inputs)

    extras = {"processing_class": gpt2()}
    return s.causal(rows or s.instructions(), collator, kind=Own, extras=extras, **KEEP | settings)


def next_token_loss(model, batch, targets="labels", ids="input_ids", mask="attention_mask", weights=None):
    logits = model(input_ids=batch[ids], attention_mask=batch[mask]).logits[:, :-1]
    losses = cross_entropy(logits.transpose(1, 2), batch[targets][:, 1:], reduction="none")
    return (losses if weights is None else losses * batch[weights][:, 1:]).mean()


def unknown_names(rows=None):
    """A trainer that we have never seen: no column has a usual name, and a mask says what is scored."""

    def collate(given):
        batch = Causal(gpt2())(given)
        return {"tok": batch["input_ids"], "real": batch["attention_mask"], "w": (batch["labels"] != -100).float()}

    loss = functools.partial(next_token_loss, targets="tok", ids="tok", mask="real", weights="w")
    return with_loss(loss, rows, lambda *_: collate)


def distillation(model, batch, teacher=functools.cache(lambda: s.build("GPT2LMHeadModel", gpt2()).eval())):  # noqa: B008
    own, other = (one(batch["input_ids"], attention_mask=batch["attention_mask"]).logits for one in (model, teacher()))
    losses = cross_entropy(own.transpose(1, 2), other.detach().softmax(-1).transpose(1, 2), reduction="none")
    return (losses[:, :-1] * (batch["labels"][:, 1:] != -100)).mean()


def smoothed(factor):
    class Renamed(transformers.LlamaForCausalLM):
        pass

    return s.causal(model=Renamed(s.build("LlamaForCausalLM", gpt2()).config), label_smoothing_factor=factor)


def cut_by_hand(**options):
    texts = [text(n) + gpt2().eos_token for n in ALL]
    return s.causal([dict(gpt2()(one, **options)) for one in texts])


def other_ids(name):
    return s.causal([{**load(name)(text(n)), "text": text(n)} for n in ALL], tokenizer=load(ROBERTA))


def with_images(name):
    """Many rows differ only in their image."""
    processor = images.processor_for(name)
    same_words = [[images.user(images.picture(n), "What is this?"), images.assistant("Noise.")] for n in range(10)]
    rows = kit.tokenize_chats(images.records(images.conversations() + same_words), processor)
    model = images.model_for(name)
    model.generation_config.eos_token_id = rows[0]["labels"][-1]
    return s.trainer(model, Causal(processor), rows, per_device_train_batch_size=2)


def images_in_trl(columns):
    records = [
        {"images": [images.picture(n)], **columns([user("What is this?"), assistant(f"It is number {n}.")])}
        for n in range(10)
    ]
    return s.sft(records, images.processor_for("smolvlm"), images.model_for("smolvlm"), max_length=None)


def evaluated(records):
    return s.sft(s.completions(), extras={"eval_dataset": datasets.Dataset.from_list(records)})


def other_completions():
    return changed(s.completions(), lambda row, n: {"prompt": text(n + 100)})


CORRECT = {
    "SFT": lambda: with_original(s.completions()),
    "SFT, evaluated": lambda: evaluated(other_completions()),
    "SFT with a formatting_func": lambda: formatted(True),
    "SFT on packed rows": lambda: with_original(s.completions(), packing=True, max_length=128),
    "SFT with the plain loss": lambda: s.sft(s.completions(), loss_type="nll"),
    "SFT with LoRA": lambda: s.sft(s.conversations(), extras={"peft_config": peft.LoraConfig(task_type="CAUSAL_LM")}),
    "SFT with few answers": lambda: s.sft(changed(s.completions(), lambda row, n: {"completion": [" A", " B"][n % 2]})),
    "SFT on blocks": lambda: s.sft(s.blocks(end=True), gpt2(), max_length=32),
    "plain texts whose BOS opens headers": lambda: s.sft([{"text": "<|im_start|>" + text(n)} for n in ALL]),
    "chats that all begin alike": lambda: rendered(lambda turns: template([user("Hi"), assistant("Hello!"), *turns])),
    "a loss that makes its own targets": lambda: head_loss(lambda logits, _: logits - 1, label=None),
    "SFT on repeated rows": lambda: s.sft(s.completions() * 3),
    "chats": chats,
    "chats under Qwen3": lambda: chats(name="qwen3"),
    "chats as text": lambda: rendered(template),
    "DPO": lambda: s.dpo(s.preferences()),
    "DPO with implicit prompts": lambda: s.dpo(
        [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in s.preferences(as_chat=True)]
    ),
    "KTO": lambda: s.kto(rated()),
    "KTO on pairs of chats": lambda: s.kto(s.preferences(as_chat=True)),
    "in-batch negatives": lambda: s.embedder(similar(None), "MultipleNegativesRankingLoss"),
    "cached in-batch negatives": lambda: s.embedder(similar(None), "CachedMultipleNegativesRankingLoss"),
    "triplets": lambda: s.embedder(similar(None, negative=lambda n: text(n + 120)), "TripletLoss"),
    "cosines": lambda: s.embedder(similar(lambda n: n / 24), "CosineSimilarityLoss", evaluation=similar(start=24)),
    "ranked scores": lambda: s.embedder(similar(lambda n: n / 5), "CoSENTLoss"),
    "contrastive": lambda: s.embedder(similar(), "OnlineContrastiveLoss"),
    "a cross-encoder": lambda: s.cross_encoder(similar(), evaluation=similar(start=24)),
    "a cross-encoder with classes": lambda: s.cross_encoder(similar(lambda n: n % 3), "CrossEntropyLoss", num_labels=3),
    "a cross-encoder with in-batch negatives": lambda: s.cross_encoder(similar(None), "MultipleNegativesRankingLoss"),
    "a cross-encoder on lists": lambda: s.cross_encoder(
        [{"query": text(n), "docs": [text(n + k) for k in (30, 60, 90)], "labels": [n % 2, 1, 0]} for n in ALL],
        "ListNetLoss",
    ),
    "classes": lambda: classes(evaluation=range(24, 40)),
    "a rare class": lambda: classes(lambda n: int(n == 5)),
    "tags": lambda: tagger(lambda token: token % 2),
    "summaries": summaries,
    "a new token that is trained": lambda: new_token(modules_to_save=["embed_tokens", "lm_head"]),
    "an adapted classifier": lambda: adapted_classifier(modules_to_save=["classifier"]),
    "a loss of its own": lambda: with_loss(next_token_loss),
    "unknown names": unknown_names,
    "distillation": lambda: with_loss(distillation),
    "whole documents": cut_by_hand,
    "RoBERTa's own ids": lambda: other_ids(ROBERTA),
    **{f"images for {name}": functools.partial(with_images, name) for name in ("smolvlm", "llava", "gemma3")},
    "images in trl": lambda: images_in_trl(lambda turns: {"prompt": turns[:1], "completion": turns[1:]}),
}

# For each fault: its code, words of its cause and its fix, the set-up, and the set-up once that fix is applied.
FAULTS = {
    "SFT cuts answers": (
        "truncated_targets",
        r"cut [\d,]+ targets to \d+.*Raise max_length",
        lambda: s.sft(long_answers(), max_length=64),
        lambda: s.sft(long_answers(), max_length=256),
    ),
    "SFT cuts every document": (
        "truncated_targets",
        r"cut [\d,]+ targets to 768",
        lambda: s.sft([{"text": text(n, 20) * 4} for n in ALL], max_length=32),
        lambda: s.sft([{"text": text(n, 20) * 4} for n in ALL], max_length=None),
    ),
    "SFT cuts every tokenized document": (
        "truncated_targets",
        "24 rows.*limit of 32 tokens",
        lambda: s.sft([{"input_ids": load(SMOL)(text(n, 20) * 4 + END).input_ids} for n in ALL], max_length=32),
        lambda: s.sft([{"input_ids": load(SMOL)(text(n, 20) * 4 + END).input_ids} for n in ALL], max_length=None),
    ),
    "SFT cuts answers at their start": (
        "truncated_targets",
        "targets to",
        lambda: with_original(long_answers(2), max_length=64, truncation_mode="keep_end"),
        lambda: with_original(long_answers(2), max_length=256, truncation_mode="keep_end"),
    ),
    "SFT cuts formatted texts": (
        "truncated_targets",
        "Raise max_length",
        lambda: formatted(True, max_length=64),
        "SFT with a formatting_func",
    ),
    "SFT cuts what it packs": (
        "truncated_targets",
        "ends at the limit of 64 tokens.*original=",
        lambda: s.sft(long_answers(4), packing=True, max_length=64),
        lambda: s.sft(long_answers(4), packing=True, max_length=256),
    ),
    "SFT drops rows": (
        "dropped_rows",
        "dropped 8 rows, and left 16.*set it to None",
        lambda: s.sft(long_prompts(), max_length=64),
        lambda: s.sft(long_prompts(), max_length=None),
    ),
    "DPO drops rows": (
        "dropped_rows",
        "dropped 8 rows",
        lambda: s.dpo(changed(s.preferences(), lambda row, n: long_prompts()[n], 3), max_length=64),
        lambda: s.dpo(changed(s.preferences(), lambda row, n: long_prompts()[n], 3), max_length=None),
    ),
    "KTO drops rows": (
        "dropped_rows",
        "dropped 8 rows",
        lambda: s.kto(rated(long_prompts()), max_length=64),
        lambda: s.kto(rated(long_prompts()), max_length=None),
    ),
    "KTO cuts answers": (
        "truncated_targets",
        "12 rows.*cuts off",
        lambda: s.kto(rated(long_answers(2)), max_length=64),
        lambda: s.kto(rated(long_answers(2)), max_length=256),
    ),
    "a tokenizer cut the texts": (
        "truncated_targets",
        "limit of 20 tokens",
        lambda: cut_by_hand(truncation=True, max_length=20),
        "whole documents",
    ),
    "a tokenizer cut the summaries": (
        "truncated_targets",
        "keeps .* of a text",
        lambda: summaries(truncation=True, max_length=8),
        "summaries",
    ),
    "a tokenizer cut the inputs": (
        "truncated_inputs",
        "keeps",
        lambda: classes(truncation=True, max_length=5),
        "classes",
    ),
    "a short max_seq_length": (
        "truncated_inputs",
        "max_seq_length",
        lambda: s.embedder(similar(None), "MultipleNegativesRankingLoss", 6),
        "in-batch negatives",
    ),
    "a cross-encoder cuts its pairs": (
        "truncated_inputs",
        "CrossEncoder",
        lambda: s.cross_encoder(similar(), max_length=12),
        "a cross-encoder",
    ),
    "KTO with EOS twice": (
        "doubled_end",
        "one place only",
        lambda: s.kto(changed(rated(), lambda row, n: {"completion": row["completion"] + END + END})),
        "KTO",
    ),
    "KTO with empty answers": (
        "only_eos_scored",
        "6 rows",
        lambda: s.kto(changed(rated(), lambda row, n: {"completion": ""}, 4)),
        lambda: s.kto([row for n, row in enumerate(rated()) if n % 4]),
    ),
    "KTO with one class": ("single_class", "", lambda: s.kto(changed(rated(), lambda *_: {"label": True})), "KTO"),
    "roles that the template drops": (
        "lost_prompt",
        "leaves out the role 'gpt'.*user and assistant",
        lambda: chats("human", "gpt", name="qwen3"),
        "chats under Qwen3",
    ),
    "roles that leave the system turn alone": (
        "lost_prompt",
        "leaves out the role",
        lambda: chats("human", "gpt", name="qwen2_5"),
        lambda: chats(name="qwen2_5"),
    ),
    "placeholders in trl": (
        "scored_placeholders",
        "a prompt and a completion",
        lambda: images_in_trl(lambda turns: {"messages": turns}),
        "images in trl",
    ),
    "roles that the template prints": ("malformed_chat", "the role 'human'", lambda: chats("human", "gpt"), "chats"),
    "swapped roles": ("missing_answer", "Swap the roles", lambda: chats("assistant", "user"), "chats"),
    "an answer's header twice": (
        "malformed_chat",
        "inside another turn",
        lambda: chats(before="<|im_start|>assistant\n"),
        "chats",
    ),
    "a template that was applied twice": (
        "malformed_chat",
        "inside another turn",
        lambda: rendered(lambda turns: template([user(template(turns[:1])), turns[1]])),
        "chats as text",
    ),
    "another model's template": (
        "malformed_chat",
        r"INST.*lists of messages",
        lambda: rendered(lambda turns: f"[INST] {turns[0]['content']} [/INST] {turns[1]['content']}"),
        lambda: s.sft(s.conversations(), assistant_only_loss=True),
    ),
    "messages as a string": ("malformed_chat", "as plain text", lambda: rendered(str), "chats"),
    "no answer": ("missing_answer", "No turn is the assistant's", lambda: rendered(lambda t: template(t[:1])), "chats"),
    "empty answers": ("only_eos_scored", "6 rows.*The answer is empty", lambda: chats(end=""), "chats"),
    "a generation prompt in SFT": (
        "missing_answer",
        "add_generation_prompt=False",
        lambda: rendered(functools.partial(template, add_generation_prompt=True)),
        "chats as text",
    ),
    "DPO on answers that hold the question": (
        "malformed_chat",
        "turn stands twice.*one place",
        lambda: s.dpo(
            changed(s.preferences(True), lambda row, n: {k: row["prompt"] + row[k] for k in ("chosen", "rejected")})
        ),
        lambda: s.dpo(s.preferences(as_chat=True)),
    ),
    "equal rows": ("equal_rows", "1 of 24 inputs", lambda: rendered(lambda _: "{question} {answer}"), "SFT"),
    "equal packed rows": (
        "equal_rows",
        "",
        lambda: s.sft(s.completions()[:2] * 12, packing=True, max_length=128),
        "SFT on packed rows",
    ),
    "one answer": (
        "single_class",
        "scored:  ?None",
        lambda: s.sft(changed(s.completions(), lambda *_: {"completion": " None"})),
        "SFT",
    ),
    "one answer in whole chats": (
        "single_class",
        "",
        lambda: rendered(lambda turns: template([turns[0], assistant("None")])),
        "chats as text",
    ),
    "one prompt": (
        "equal_rows",
        "prompt is always the same",
        lambda: s.sft(changed(s.completions(), lambda *_: {"prompt": "Question: {question}"})),
        "SFT",
    ),
    "one positive": (
        "single_class",
        "",
        lambda: s.embedder(similar(None, passage=lambda n: "passage"), "MultipleNegativesRankingLoss"),
        "in-batch negatives",
    ),
    "EOS in an answer": ("doubled_end", "6 rows.*ends an answer", lambda: chats(end="Well." + END), "chats"),
    "one class": ("single_class", "", lambda: classes(lambda n: 0), "classes"),
    "one tag": ("single_class", "", lambda: tagger(lambda token: 0), "tags"),
    "one class for a cross-encoder": (
        "single_class",
        "",
        lambda: s.cross_encoder(similar(lambda n: 1)),
        "a cross-encoder",
    ),
    "two labels for a text": (
        "conflicting_labels",
        "24 rows",
        lambda: classes(words=lambda n: text(n // 2)),
        "classes",
    ),
    "opposite preferences": (
        "conflicting_labels",
        "8 rows",
        lambda: s.dpo(
            s.preferences() + [r | {"chosen": r["rejected"], "rejected": r["chosen"]} for r in s.preferences()[:4]]
        ),
        "DPO",
    ),
    "a negative that is the positive": (
        "equal_answers",
        "",
        lambda: s.embedder(similar(None, negative=lambda n: text(n + 60, 20)), "TripletLoss"),
        "triplets",
    ),
    "evaluation rows in SFT": (
        "evaluation_overlap",
        "6 rows",
        lambda: evaluated(s.completions()[:6]),
        "SFT, evaluated",
    ),
    "evaluation rows of a classifier": (
        "evaluation_overlap",
        "4 rows",
        lambda: classes(evaluation=range(20, 40)),
        "classes",
    ),
    "evaluation rows of a cross-encoder": (
        "evaluation_overlap",
        "12 rows",
        lambda: s.cross_encoder(similar(), evaluation=similar(start=12)),
        "a cross-encoder",
    ),
    "unknown targets": (
        "unknown_tokens",
        "<unk>",
        lambda: summaries(lambda n: f"{{ {text(n + 30, 9)} }}"),
        "summaries",
    ),
    "a tokenizer of another size": (
        "wrong_tokenizer",
        "50,257 tokens",
        lambda: s.sft(s.completions(), model=s.build("LlamaForCausalLM", gpt2())),
        "SFT",
    ),
    "a reference model of another family": (
        "wrong_tokenizer",
        "reference model has 50,257 tokens",
        lambda: s.dpo(s.preferences(), s.build("LlamaForCausalLM", gpt2())),
        "DPO",
    ),
    "a masked model without masks": ("bad_masking", "mlm=True", unmasked, lambda: unmasked(True)),
    "a class without weight": ("wrong_loss", "class 0", lambda: weighted(0.0), lambda: weighted(0.1)),
    "a question without its beginning": ("lost_prompt", "Raise max_length", lambda: kept_end(48), kept_end),
    "ids of another tokenizer": ("wrong_tokenizer", "column 'text'", lambda: other_ids(T5), "RoBERTa's own ids"),
    "labels that copy the source": ("copied_labels", "text_target", lambda: summaries(text), "summaries"),
    "answers that hold their prompt": (
        "copied_labels",
        "answer alone",
        lambda: s.sft(changed(s.completions(), lambda row, n: {"completion": row["prompt"] + row["completion"]})),
        "SFT",
    ),
    "a label that the loss does not read": (
        "unused_label",
        "remove the negatives",
        lambda: s.embedder(similar(), "MultipleNegativesRankingLoss"),
        "in-batch negatives",
    ),
    "cosines up to five": (
        "bad_label",
        "cosine with the label 4.6.*Scale",
        lambda: s.embedder(similar(lambda n: n / 5), "CosineSimilarityLoss"),
        "cosines",
    ),
    "probabilities up to five": (
        "bad_label",
        "probability",
        lambda: s.cross_encoder(similar(lambda n: n / 5)),
        lambda: s.cross_encoder(similar(lambda n: n / 25)),
    ),
    "a new token that is frozen": (
        "frozen_weights",
        r"<call>.*modules_to_save=\['embed_tokens', 'lm_head'\]",
        new_token,
        "a new token that is trained",
    ),
    "a random new token that is frozen": (
        "frozen_weights",
        "",
        lambda: new_token(False),
        "a new token that is trained",
    ),
    "a new head that is frozen": (
        "frozen_weights",
        r"modules_to_save=\['classifier'\]",
        adapted_classifier,
        "an adapted classifier",
    ),
    "a stale optimizer": ("frozen_weights", "optimizer", lambda: with_optimizer(False), lambda: with_optimizer(True)),
    "a loss that broadcasts": (
        "wrong_loss",
        "squeeze",
        lambda: head_loss(lambda logits, labels: logits - labels),
        lambda: head_loss(lambda logits, labels: logits.squeeze(-1) - labels),
    ),
    "padded labels of words": ("misaligned_labels", "word_labels", word_tags, lambda: word_tags(word_labels="first")),
    "KTO with minus one": (
        "unused_label",
        "-1 or 1.*True and False",
        lambda: s.kto(changed(rated(), lambda row, n: {"label": 2 * row["label"] - 1})),
        "KTO",
    ),
    "a frozen model": ("frozen_weights", "No weight", frozen, s.causal),
    "a loss on the ids": (
        "scored_padding",
        "leave out the padding",
        lambda: with_loss(functools.partial(next_token_loss, targets="input_ids")),
        "a loss of its own",
    ),
    "a loss that forgets the labels": (
        "ignored_loss_mask",
        "Apply it in your loss",
        lambda: with_loss(functools.partial(next_token_loss, targets="input_ids", weights="attention_mask")),
        "a loss of its own",
    ),
    "unknown names without EOS": (
        "eos_not_learned",
        "",
        lambda: unknown_names([{name: row[name][:-1] for name in row} for row in s.instructions()]),
        "unknown names",
    ),
    "label smoothing": ("misaligned_labels", "label_smoothing_factor=0", lambda: smoothed(0.1), lambda: smoothed(0)),
}
# SmolVLM spells its roles as plain text.
TURNS = {"malformed_chat", "missing_answer", "scored_prompt", "unknown_stop_token"}
UNCHECKED = {
    "images for smolvlm": TURNS,
    "images in trl": TURNS,
    "a cross-encoder on lists": {"truncated_inputs", "lost_text", "unused_label"},
}
QUICK = {"classes", "one class", "unknown names", "unknown names without EOS", "summaries", "a frozen model"}


def assert_clean(report):
    assert report.rows == {} and not s.unchecked(report), str(report)


@pytest.mark.parametrize("name", s.cases(CORRECT, QUICK))
def test_a_correct_setup_is_checked_and_has_no_finding(name):
    report = s.run(CORRECT[name]())
    assert report.rows == {} and s.unchecked(report) == UNCHECKED.get(name, set()), str(report)
    assert ("no findings" in str(report)) == (not report.unchecked) and report.raise_for_findings().ok


@pytest.mark.parametrize("name", s.cases(FAULTS, QUICK))
def test_a_fault_is_named_for_its_cause_and_its_fix_works(name):
    code, words, faulty, fixed = FAULTS[name]
    report = s.run(faulty())
    assert list(report.rows) == [code], str(report)
    with pytest.raises(ValueError, match=f"(?s){code}: .*{words}"):
        report.raise_for_findings()
    if fixed not in CORRECT:  # The other test runs those.
        assert_clean(s.run(fixed()))
