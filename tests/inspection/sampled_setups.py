"""Set-ups for the checks that read a sample: correct ones, and faults that look like them."""

import codecs
import copy
import html
import itertools
import json

import numpy as np
import torch
from torch.nn.functional import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    kl_div,
    nll_loss,
    normalize,
    one_hot,
    pad,
)

import collatekit as kit
from tests.chat.support import SMOL, assistant, tokenizer_for, user
from tests.inspection import records as r
from tests.inspection import setups as s
from tests.inspection.setups import Padding, gpt2, load
from tests.inspection.test_general_checks import with_loss as with_own_loss
from tests.support import BERT

RANKING = "MultipleNegativesRankingLoss"


def each(records, change, step=1):
    return [row | change(row) if not number % step else row for number, row in enumerate(records)]


def sft(records, original=None, tokenizer=None, **settings):
    return {"dataset": s.sft(records, tokenizer, **settings), "original": original or records}


def answers(change, step=1, tokenizer=None):
    return sft(each(r.exchanges(), lambda row: {"completion": change(row["completion"])}, step), None, tokenizer)


def turns(change, tokenizer=None):
    return sft(each(r.chats(), lambda row: {"messages": change(*row["messages"])}), None, tokenizer)


def with_call(asked, answer, arguments=dict):
    call = {
        "type": "function",
        "function": {"name": "look_up", "arguments": arguments({"buyer": asked["content"].split()[2]})},
    }
    return [asked, answer | {"tool_calls": [call]}]


def with_context(template):
    records = [{"context": s.text(n, 20), "question": row["prompt"], **row} for n, row in enumerate(r.exchanges())]
    return sft([{"prompt": template.format(**one), "completion": one["completion"]} for one in records], records)


def documents(encode, words=20):
    records = [{"text": s.text(number, words)} for number in range(24)]
    return r.language_model([{"input_ids": [*encode(one["text"]), gpt2().eos_token_id]} for one in records], records)


def masked_halves(first):
    parts = ([gpt2()(text)["input_ids"] for text in row.values()] for row in r.exchanges())
    end = [gpt2().eos_token_id]
    return s.causal(
        [{"input_ids": a + b + end, "completion_mask": [first] * len(a) + [1 - first] * len(b) + [1]} for a, b in parts]
    )


def by_name(table, **config):
    def encode(record):
        return r.encoded({"text": record["text"], "label": table[record["sentiment"]]})

    return r.classifier(r.named_reviews(), encode, config={"id2label": dict(enumerate(r.MOODS))} | config)


def three_names(table, **config):
    records = [row | {"topic": "abc"[number % 3] * 3} for number, row in enumerate(r.reviews())]
    records = [{"text": row["text"], "topic": row["topic"]} for row in records]
    return r.classifier(records, lambda row: r.encoded(row | {"label": table[row["topic"][0]]}), config=config)


def relabelled(labels):
    remaining = iter(labels)
    return r.classifier(encode=lambda record: r.encoded(record | {"label": next(remaining)}))


def rated(convert):
    records = [{"text": row["text"], "score": min(number / 40, 1.0)} for number, row in enumerate(r.reviews())]
    return r.classifier(
        records, lambda row: r.encoded(row | {"label": convert(row["score"])}), config={"num_labels": 1}
    )


def several_labels(problem_type):
    records = [row | {"label": [float(row["label"]), float(n % 2), 1.0]} for n, row in enumerate(r.reviews())]
    setup = r.classifier(records, config={"num_labels": 3, "problem_type": "multi_label_classification"})
    return r.with_loss(binary_cross_entropy_with_logits if problem_type == "several" else cross_entropy, lambda: setup)


def text_pairs(**options):
    records = [row | {"premise": s.text(number)} for number, row in enumerate(r.reviews())]
    return r.classifier(
        records, lambda row: {**load(BERT)(row["premise"], row["text"], **options), "label": row["label"]}
    )


def long_reviews(is_late):
    def filler(number):
        return " ".join(s.text(number + part, 20) for part in range(0, 160, 20)) + " "

    records = r.reviews(64, before=filler)
    if not is_late:
        records = [row | {"text": f"{row['text']} {filler(n)}"} for n, row in enumerate(r.reviews(64))]
    return r.classifier(records, lambda record: r.encoded(record, truncation=True, max_length=128))


def collated(change):
    def collate(rows):
        return Padding(load(BERT))(change(rows))

    return r.classifier(collator=collate)


def sorted_inputs(rows):
    ordered = sorted(rows, key=lambda row: row["input_ids"])
    return [one | {"label": row["label"]} for one, row in zip(ordered, rows, strict=True)]


def hidden_prompt(is_hidden):
    def collate(rows):
        batch = s.Causal(gpt2())(rows)
        return {**batch, "attention_mask": (batch["labels"] != -100).long()} if is_hidden else batch

    return s.causal(
        s.instructions(), lambda *_: collate, extras={"processing_class": gpt2()}, remove_unused_columns=False
    )


def rated_pairs(label_of_a_match):
    rows = r.pairs(label=lambda number: label_of_a_match if number % 2 else 1 - label_of_a_match)
    rows = [row if number % 2 else row | {"positive": s.text(number)} for number, row in enumerate(rows)]
    return s.embedder(rows, "ContrastiveLoss")


def batch_of(size):
    trainer = s.embedder(r.pairs(), RANKING)
    trainer.args.per_device_train_batch_size = trainer._train_batch_size = size
    return trainer


def scored_pairs(better, worse):
    return s.reward(each(s.preferences(), lambda row: {"score_chosen": better, "score_rejected": worse}))


def shifted_answers():
    rows = r.exchanges()
    return sft([row | {"completion": rows[number - 1]["completion"]} for number, row in enumerate(rows)])


def ciphers(shift):
    records = [{"en": row["prompt"], "xx": codecs.encode(row["prompt"], "rot13")} for row in r.exchanges()]
    targets = iter(np.roll([row["xx"] for row in records], shift).tolist())
    return r.translator(lambda row: (row["en"], next(targets)), records)


def few_shots():
    rows = r.exchanges()
    shown = ["".join(row.values()) for row in rows]
    return sft([row | {"prompt": f"{shown[at - 1]}\n{row['prompt']}"} for at, row in enumerate(rows)], rows)


def growing_chats():
    chats = r.chats()[:16]
    return sft([{"messages": one} for one in itertools.accumulate(row["messages"] for row in chats)], chats)


def renamed_roles(roles):
    texts = [("Hello there, I have a question.", *row.values(), "Thank you, that was all.") for row in r.exchanges()]
    records = [[{"from": ("gpt", "human")[at % 2], "value": text} for at, text in enumerate(own)] for own in texts]
    records = [{"conversations": own[: 3 + (roles["gpt"] == "user")]} for own in records]
    rows = [[{"role": roles[one["from"]], "content": one["value"]} for one in row["conversations"]] for row in records]
    return sft([{"messages": row} for row in rows], records)


def unknown_words():
    texts = [f"{s.text(number, 60)} \N{SNOWMAN}" for number in range(24)]
    return s.masked(rows=[dict(load(BERT)(text, return_special_tokens_mask=True)) for text in texts])


def short_dataset():
    setup = r.classifier()
    setup["dataset"].train_dataset = r.ShortDataset(setup["dataset"].train_dataset)
    return setup


def two_halves():
    def padded(text):
        return gpt2()(text, padding="max_length", max_length=24)

    rows = [{**padded(row["prompt"]), "labels": padded(row["completion"])["input_ids"]} for row in r.exchanges()]
    return s.causal(rows, lambda *_: kit.default_data_collator, extras={"processing_class": gpt2()})


def two_answers():
    """The better answer is the second one in every third record."""
    both = ([row["completion"], f" {s.text(number)}"] for number, row in enumerate(r.exchanges()))
    return [
        (row["prompt"], own[:: 1 if n % 3 else -1], not n % 3)
        for n, (row, own) in enumerate(zip(r.exchanges(), both, strict=True))
    ]


def picked(records, sides_of):
    rows = [dict(zip(["chosen", "rejected"], sides_of(row), strict=True), prompt=row["prompt"]) for row in records]
    return {"dataset": s.reward(rows), "original": records}


def arena(is_second):
    records = [{"prompt": asked, "a": a, "b": b, "winner": f"model_{'ab'[at]}"} for asked, (a, b), at in two_answers()]
    return picked(records, lambda row: [row["a"], row["b"]][:: -1 if is_second(row) else 1])


def rated_answers(read):
    records = [
        {"prompt": asked, "all": [{"text": one, "rating": "10" if n == at else "3"} for n, one in enumerate(both)]}
        for asked, both, at in two_answers()
    ]
    return picked(
        records, lambda row: [one["text"] for one in sorted(row["all"], key=lambda one: read(one["rating"]))][::-1]
    )


def sides_as_rows(is_desirable):
    records = [{"prompt": asked, "chosen": both[at], "rejected": both[1 - at]} for asked, both, at in two_answers()]
    halves = [{"prompt": row["prompt"], "completion": row[side]} for side in ("chosen", "rejected") for row in records]
    return s.kto([row | {"label": is_desirable(n)} for n, row in enumerate(halves)]) | {"original": records}


def squashed(highest):
    return r.with_loss(
        lambda logits, labels: (logits[:, 0].sigmoid() - labels).square().mean(),
        lambda: rated(lambda score: highest * score),
    )


def divergence(prepare):
    return r.with_loss(lambda x, labels: kl_div(prepare(x), one_hot(labels, 2).float(), reduction="batchmean"))


def decoder_ids(split):
    def collate(rows):
        batch = stock(rows)
        ids, labels = split(batch["labels"])
        return {**batch, "decoder_input_ids": ids.clamp(min=0), "labels": labels.contiguous()}

    setup = r.translator(lambda row: (row["source"], row["target"]))
    stock, setup["dataset"].data_collator = setup["dataset"].data_collator, collate
    setup["dataset"].processing_class = stock.tokenizer
    return setup


def joined_records(join):
    texts = ["".join(row.values()) for row in r.exchanges()]
    rows = [dict(gpt2()(join(texts[at : at + 3]) + gpt2().eos_token)) for at in range(0, 48, 3)]
    return r.language_model(rows, r.exchanges())


def masked_twice():
    rows = [load(BERT)(s.text(number, 30), return_special_tokens_mask=True) for number in range(48)]
    for row in rows:
        row["input_ids"][3:-1:6] = [load(BERT).mask_token_id] * len(row["input_ids"][3:-1:6])
    return s.masked(rows=list(map(dict, rows)), remove_unused_columns=False)


def shortened_answers(kept):
    rows = each(r.exchanges(), lambda row: {"completion": " " + " ".join(row["completion"].split()[kept])})
    return sft(rows, r.exchanges())


def extracts():
    records = [{"text": f"{row['completion'].strip()} {s.text(number)}"} for number, row in enumerate(r.exchanges())]
    return r.translator(
        lambda row: (f"<extra_id_0>{row['text'].split('.', 1)[1]}", row["text"].split(".")[0] + "."), records
    )


def weighted_prompt():
    def collate(rows):
        batch = s.Causal(gpt2())(rows)
        ids, mask = batch["input_ids"], batch["attention_mask"]
        weights = torch.where(batch["labels"] < 0, 0.1, 1.0) * mask
        return {**batch, "labels": ids.masked_fill(mask == 0, -100), "weights": weights}

    def weighted_loss(model, batch):
        logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1]
        return (cross_entropy(logits.mT, batch["labels"][:, 1:], reduction="none") * batch["weights"][:, 1:]).mean()

    trainer = with_own_loss(weighted_loss, scored_from(0)["dataset"].train_dataset, lambda *_: collate)
    trainer.processing_class = gpt2()
    return trainer


def mend(damage):
    return sft(
        [{"prompt": damage(row["completion"]) + "\nMended:", "completion": row["completion"]} for row in r.exchanges()]
    )


def listed_classes(more=lambda row: ""):
    prompts = (f"Is it negative or positive? {row['text']}{more(row)}\nAnswer:" for row in r.named_reviews())
    return sft(
        [
            {"prompt": one, "completion": f" {row['sentiment']}"}
            for one, row in zip(prompts, r.named_reviews(), strict=True)
        ]
    )


def own_head(pool, body="BertModel"):
    return r.classifier(model=r.OwnHead(pool, body))


def wrongly_decoded(text):
    return f"{text} It\u2019s caf\u00e9 time.".encode().decode("latin-1")


def ranker(sides, is_in_turn=False):
    def collate(rows):
        order = itertools.product(rows, ("chosen", "rejected"))
        texts = [row["prompt"] + row[side] for row, side in order]
        return gpt2()(texts if is_in_turn else texts[::2] + texts[1::2], padding=True, return_tensors="pt")

    def pairwise(model, batch):
        better, worse = sides(model(**batch).logits[:, 0])
        return (worse - better).sigmoid().mean()

    return with_own_loss(
        pairwise,
        s.preferences(),
        lambda *_: collate,
        model=s.build("LlamaForSequenceClassification", gpt2(), num_labels=1),
    )


def weighted(weights):
    records = [row for number, row in enumerate(r.reviews(96)) if not row["label"] or not number % 5]
    return r.with_loss(
        lambda logits, labels: cross_entropy(logits, labels, torch.tensor(weights)), lambda: r.classifier(records)
    )


def padded_tags(is_masked):
    def tagging(model, batch):
        losses = cross_entropy(
            model(batch["input_ids"], batch["attention_mask"]).logits.mT, batch["labels"], reduction="none"
        )
        return (losses * batch["attention_mask"] if is_masked else losses).sum()

    made = r.tagger()["dataset"]
    collator = kit.DataCollatorForTokenClassification(load(BERT), label_pad_token_id=0)
    trainer = with_own_loss(tagging, made.train_dataset, lambda *_: collator, model=made.model, tokenizer=load(BERT))
    trainer.processing_class = load(BERT)
    return trainer


def padded_targets(ignore_index):
    setup = r.with_loss(
        lambda logits, labels: cross_entropy(logits.mT, labels, ignore_index=ignore_index),
        lambda: r.translator(lambda row: (row["source"], row["target"])),
    )
    setup["dataset"].data_collator.label_pad_token_id = 0
    return setup


def scored_from(start):
    rows = []
    for record in r.exchanges():
        prompt, ids = (
            gpt2()(text)["input_ids"] for text in (record["prompt"], "".join(record.values()) + gpt2().eos_token)
        )
        rows.append({"input_ids": ids, "labels": [-100] * (len(prompt) + start) + ids[len(prompt) + start :]})
    return r.language_model(rows, r.exchanges())


def programs(clean):
    records = [{"text": f"def {thing}_of_{name}(x):\n    return x.{city}\n"} for name, city, thing in r.facts()]
    return sft(each(records, lambda row: {"text": clean(row["text"])}), records)


def cleaned(removed):
    def encode(record):
        return r.encoded(record | {"text": " ".join(word for word in record["text"].split() if word not in removed)})

    words = [["was not", "was never"], ["was so", "was always"]]
    records = [
        {"text": f"{name} says the {thing} {words[n % 2][n % 4 // 2]} good.", "label": n % 2}
        for n, (name, _, thing) in enumerate(dict.fromkeys((name, 0, thing) for name, _, thing in r.facts(90)))
    ]
    return r.classifier(records, encode)


def reward_pairs(is_in_turn):
    def collate(rows):
        ids = [{"input_ids": row[side]} for row in rows for side in ("chosen_ids", "rejected_ids")]
        return dict(load(SMOL).pad(ids if is_in_turn else ids[::2] + ids[1::2], return_tensors="pt"))

    trainer = s.reward(s.preferences())
    trainer.data_collator = collate
    return trainer


def windows_of_documents():
    records, rows = [{"text": " ".join(s.text(number + part, 20) for part in (0, 40, 80))} for number in range(24)], []
    for ids in (gpt2()(one["text"] + gpt2().eos_token)["input_ids"] for one in records):
        for start in range(0, len(ids) - 16, 32):
            window, context = ids[start : start + 48], 16 * bool(start)
            rows.append({"input_ids": window, "labels": [-100] * context + window[context:]})
    return r.language_model(rows, records)


def masked_blocks():
    records = [{"text": s.text(number, 20)} for number in range(60)]
    ids = [token for one in records for token in load(BERT)(one["text"])["input_ids"]]
    rows = [{"input_ids": ids[start : start + 64]} for start in range(0, len(ids), 64)]
    return {"dataset": s.masked(rows=rows), "original": records}


def with_reference(make):
    trainer = s.dpo(s.preferences())
    trainer.ref_model = make(trainer.model)
    return trainer


def two_tables():
    def encode(record):
        return r.encoded(record | {"label": r.MOODS.index(record["sentiment"]) ^ (record["text"] < "G")})

    return r.classifier(r.named_reviews(), encode)


CORRECT = {
    "a reference of its own": lambda: with_reference(copy.deepcopy),
    "a collator of its own for trl's pairs": lambda: reward_pairs(False),
    "windows of documents": windows_of_documents,
    "masked blocks": masked_blocks,
    "a loss on pairs": lambda: ranker(lambda scores: scores.chunk(2)),
    "a loss on pairs in turn": lambda: ranker(lambda scores: (scores[::2], scores[1::2]), is_in_turn=True),
    "more weight for the rare class": lambda: weighted([1.0, 5.0]),
    "tags whose padding the loss leaves out": lambda: padded_tags(True),
    "targets whose padding the loss leaves out": lambda: padded_targets(0),
    "a mask at the answer": lambda: scored_from(0),
    "programs": lambda: programs(str),
    "a cleaner that keeps the clues": lambda: cleaned({"the", "was"}),
    "exchanges": lambda: sft(r.exchanges()),
    "chats": lambda: sft(r.chats()),
    "a context in the prompt": lambda: with_context("{context}\n{question}"),
    "tool calls": lambda: turns(with_call, tokenizer_for("qwen2_5")),
    "notes beside the content": lambda: turns(lambda asked, answer: [asked | {"name": "Ann Lee"}, answer]),
    "damaged prompts that the model mends": lambda: mend(
        lambda text: wrongly_decoded(text.lower())[::-1] + "\u00c3\u00a9"
    ),
    "answers that restore the case": lambda: mend(str.lower),
    "a prompt that lists the classes": listed_classes,
    "extracted answers that may be None": lambda: answers(
        lambda text: " None" if "Anna" in text else text.split(" in")[-1]
    ),
    "a scored answer": lambda: masked_halves(0),
    "whole documents": lambda: documents(lambda text: gpt2()(text)["input_ids"]),
    "blocks": lambda: r.blocks(32),
    "windows with context": lambda: r.blocks(16, context=16),
    "removed duplicates": lambda: sft(r.exchanges(), r.exchanges() * 2),
    "a split original": lambda: r.classifier(r.reviews()[:32], evaluation=r.reviews()[32:]) | {"original": r.reviews()},
    "a shuffled original": lambda: r.classifier() | {"original": r.reviews()[::-1]},
    "reviews": lambda: r.classifier(evaluation=r.reviews(seed=1)),
    "sorted rows that the trainer shuffles": lambda: r.classifier(sorted(r.reviews(), key=lambda row: row["label"])),
    "a shuffled stream": lambda: r.stream(r.reviews()),
    "a stream that is split among workers": lambda: r.with_workers(True),
    "named classes": lambda: by_name({"negative": 0, "positive": 1}),
    "three classes": lambda: three_names({"a": 0, "b": 1, "c": 2}, num_labels=3),
    "merged classes": lambda: three_names({"a": 0, "b": 1, "c": 1}),
    "ratings": lambda: rated(float),
    "several labels": lambda: several_labels("several"),
    "pairs of texts": text_pairs,
    "a cut that keeps what decides": lambda: long_reviews(is_late=False),
    "a collator that sorts whole rows": lambda: collated(lambda rows: sorted(rows, key=lambda row: row["input_ids"])),
    "a visible prompt": lambda: hidden_prompt(False),
    "a smoothed loss": lambda: r.with_loss(lambda logits, labels: cross_entropy(logits, labels, label_smoothing=0.2)),
    "a loss on log-probabilities": lambda: r.with_loss(lambda logits, labels: nll_loss(logits.log_softmax(1), labels)),
    "a loss on probabilities": lambda: r.with_loss(
        lambda x, labels: (x.softmax(1) - one_hot(labels, 2)).square().mean()
    ),
    "a tagger's own loss": lambda: r.with_loss(lambda x, labels: cross_entropy(x.transpose(1, 2), labels), r.tagger),
    "a head of its own": lambda: own_head(r.masked_mean),
    "an optimizer for the head alone": lambda: r.optimized("classifier"),
    "tags": r.tagger,
    "tags without their records": lambda: r.tagger(with_original=False),
    "spans": r.answer_spans,
    "spans in windows": lambda: r.answer_spans(
        truncation="only_second", max_length=36, stride=8, return_overflowing_tokens=True
    ),
    "translations": lambda: r.translator(lambda row: (row["source"], row["target"])),
    "translations without a common word": lambda: ciphers(0),
    "examples from other records in the prompt": few_shots,
    "choices": r.choices,
    "a filter by a column": lambda: sft(
        r.exchanges()[::3], [row | {"is_good": not n % 3} for n, row in enumerate(r.exchanges())]
    ),
    "a sentence of the source as the target": extracts,
    "a small weight for the prompt": weighted_prompt,
    "the first sentence as the answer": lambda: sft(
        r.exchanges(), each(r.exchanges(), lambda row: {"completion": f"{row['completion']} Hope this helps!"})
    ),
    "shuffled choices": lambda: r.choices(is_turned=lambda number: number % 3 == 0),
    "the winner as the chosen answer": lambda: arena(lambda row: row["winner"] == "model_b"),
    "the best of rated answers": lambda: rated_answers(int),
    "sides as rows": lambda: sides_as_rows(lambda number: number < 48),
    "a rating within the range of the sigmoid": lambda: squashed(1),
    "kl_div on log-probabilities": lambda: divergence(lambda logits: logits.log_softmax(1)),
    "layers in a ModuleList": lambda: r.classifier(model=r.HeadInAList(torch.nn.ModuleList)),
    "two tasks with a label each": r.two_tasks,
    "a decoder's own ids": lambda: decoder_ids(lambda labels: (pad(labels, (1, 0)), pad(labels, (0, 1), value=-100))),
    "times beside the content": lambda: turns(lambda *both: [one | {"at": "2024-05-01 10:30:00"} for one in both]),
    "records that are joined by hand": lambda: joined_records(gpt2().eos_token.join),
    "roles by their names": lambda: renamed_roles({"human": "user", "gpt": "assistant"}),
    "a filter that drops a quarter": lambda: sft(r.exchanges()[12:], r.exchanges()),
    "a mask of special tokens that Trainer removes": unknown_words,
    "masks": r.masking,
    "half of the tokens masked": lambda: r.masking(share=0.5),
    "in-batch negatives": lambda: batch_of(8),
    "triplets": lambda: s.embedder(r.pairs(negative=s.text), "TripletLoss"),
    "similar pairs": lambda: rated_pairs(1),
    "scored pairs": lambda: scored_pairs(8, 3),
}


def garbled(words, change, step=1, tokenizer=None):
    return "garbled_text", words, lambda: answers(change, step, tokenizer and tokenizer()), "exchanges"


def loss(words, function, make=r.classifier):
    return "wrong_loss", words, lambda: r.with_loss(function, make), "a smoothed loss"


def masks(words, **options):
    return "bad_masking", words, lambda: r.masking(**options), "masks"


# For each fault: its code, words of its cause and its fix, the set-up, and the correct one that has the fix.
FAULTS = {
    "ids in the wrong dtype": (
        "unusual_tokens",
        "second id is 0",
        lambda: s.causal(
            each(
                s.blocks(end=True),
                lambda row: dict.fromkeys(
                    ["input_ids", "labels"], np.int32(row["input_ids"][:16]).view(np.uint16).tolist()
                ),
            )
        ),
        "blocks",
    ),
    "a reference that is the model": (
        "wrong_loss",
        "deepcopy",
        lambda: with_reference(copy.copy),
        "a reference of its own",
    ),
    "two tables of classes": ("changed_labels", "same 'sentiment'", two_tables, "named classes"),
    "an unscored first word": (
        "changed_labels",
        "first word",
        lambda: r.tagger(lambda ids, tags: r.first_pieces([word or None for word in ids], tags)),
        "tags",
    ),
    "pairs in turn for trl": (
        "wrong_loss",
        "all chosen rows",
        lambda: reward_pairs(True),
        "a collator of its own for trl's pairs",
    ),
    "scored observations": (
        "misplaced_mask",
        "observation",
        lambda: answers(lambda text: f"Action Input: shop\nObservation: 3 rows\nFinal Answer:{text}"),
        "exchanges",
    ),
    "a word that is never scored": (
        "misplaced_mask",
        "not by id",
        lambda: s.causal(
            each(s.documents(), lambda row: {"labels": [-100 if one == 262 else one for one in row["input_ids"]]})
        ),
        "whole documents",
    ),
    "only the first answer": (
        "misplaced_mask",
        "last one is not.*tokenize_chats",
        lambda: s.causal(
            each(s.chat_rows(), lambda row: {"labels": row["labels"][:-8] + [-100] * 8}), tokenizer=load(SMOL)
        ),
        "chats",
    ),
    "a class that only the evaluation has": (
        "renumbered_classes",
        "class 2",
        lambda: r.classifier(evaluation=each(r.reviews(seed=1), lambda row: {"label": 2}, 3), config={"num_labels": 3}),
        "reviews",
    ),
    "weights that Trainer removes": (
        "dropped_column",
        "'weight'",
        lambda: r.with_loss(cross_entropy, lambda: r.classifier(encode=lambda row: r.encoded(row) | {"weight": 2.0})),
        "a smoothed loss",
    ),
    "a loss on pairs with the wrong sign": (
        "wrong_loss",
        "chosen answers",
        lambda: ranker(lambda scores: scores.chunk(2)[::-1]),
        "a loss on pairs",
    ),
    "halves of pairs in turn": (
        "wrong_loss",
        "all chosen rows",
        lambda: ranker(lambda scores: scores.chunk(2), True),
        "a loss on pairs in turn",
    ),
    "more weight for the common class": (
        "wrong_loss",
        "Invert",
        lambda: weighted([5.0, 1.0]),
        "more weight for the rare class",
    ),
    "scored padding of tags": (
        "scored_padding",
        "",
        lambda: padded_tags(False),
        "tags whose padding the loss leaves out",
    ),
    "scored padding of targets": (
        "scored_padding",
        "",
        lambda: padded_targets(-100),
        "targets whose padding the loss leaves out",
    ),
    "a mask that ends late": (
        "unscored_answer_start",
        "beginning of 'completion'",
        lambda: scored_from(3),
        "a mask at the answer",
    ),
    "a mask that ends early": ("misplaced_mask", "end of the prompt", lambda: scored_from(-5), "a mask at the answer"),
    "programs in one line": (
        "garbled_text",
        "white space",
        lambda: programs(lambda text: " ".join(text.split())),
        "programs",
    ),
    "a cleaner that removes the clues": (
        "lost_text",
        "tell the label",
        lambda: cleaned({"not", "never", "so", "always"}),
        "a cleaner that keeps the clues",
    ),
    "near copies in the evaluation set": (
        "evaluation_overlap",
        "most of the same text",
        lambda: r.classifier(
            long := r.reviews(before=s.text), evaluation=each(long[:16], lambda row: {"text": f"{row['text']} Thanks!"})
        ),
        "reviews",
    ),
    "ties": ("inverted_labels", "ties", lambda: scored_pairs(5, 5), "scored pairs"),
    "a negative margin": (
        "inverted_labels",
        "label is negative",
        lambda: s.embedder(r.pairs(negative=s.text, label=lambda n: -1.0 - n), "MarginMSELoss"),
        "triplets",
    ),
    "swapped prefixes": (
        "unsuitable_column",
        "Swap the prefixes",
        lambda: s.embedder(
            each(r.pairs(), lambda row: {"query": f"passage: {row['query']}", "positive": f"query: {row['positive']}"}),
            RANKING,
        ),
        "in-batch negatives",
    ),
    "answers that are errors": garbled("is an error", lambda text: " Error code: 429", 8),
    "always the first option": garbled("Shuffle the options", lambda text: f" A.{text}"),
    "a tokenizer's marks": garbled("tokenizer.decode", lambda text: " ".join(gpt2().tokenize(text))),
    "paths": garbled("Read the file", lambda text: f"/data/{'_'.join(text.split())}txt"),
    "visible targets": ("bad_masking", "not masked", lambda: r.masking(is_drawn_twice=True), "masks"),
    "answers that are nan": garbled("missing value", lambda text: " nan", 8),
    "answers that are None": garbled("missing value", lambda text: " None", 8),
    "bytes": garbled("Decode the bytes", lambda text: f" {text.encode()}"),
    "a list of one answer": garbled("list with one", lambda text: f" {[text]}"),
    "an answer's record": garbled("Python object", lambda text: f" { ({'text': [text], 'answer_start': [3]}) }"),
    "the wrong encoding": garbled("UTF-8", wrongly_decoded, 4),
    "joined letters": garbled("Each letter", " ".join),
    "HTML escapes": garbled("html.unescape", lambda text: html.escape(f'{text} "Good"')),
    "escaped line breaks": garbled("Line breaks", lambda text: f"{text}\\nBye."),
    "a role in the answer": garbled("its role", lambda text: f" Assistant:{text}"),
    "a foreign end token": garbled("tokenizer.eos_token", lambda text: f"{text}</s>", 1, gpt2),
    "a gap in a prompt": (
        "garbled_text",
        "missing value",
        lambda: sft(
            each(r.exchanges(), lambda row: {"prompt": f"Hint None. {row['prompt']}"}),
            each(r.exchanges(), lambda row: {"hint": None}),
        ),
        "exchanges",
    ),
    "arguments that are encoded twice": (
        "garbled_text",
        "json.loads",
        lambda: turns(lambda *both: with_call(*both, json.dumps), tokenizer_for("qwen2_5")),
        "tool calls",
    ),
    "words without spaces": (
        "garbled_text",
        "lost their spaces",
        lambda: documents(lambda text: [token for word in text.split() for token in gpt2()(word)["input_ids"]]),
        "whole documents",
    ),
    "a token for each letter": (
        "unusual_tokens",
        "tokenized again",
        lambda: documents(lambda text: [token for letter in text for token in gpt2()(letter)["input_ids"]]),
        "whole documents",
    ),
    "no start token": (
        "unusual_tokens",
        "add_special_tokens=True",
        lambda: r.classifier(encode=lambda record: r.encoded(record, add_special_tokens=False)),
        "reviews",
    ),
    "no token types": (
        "unusual_tokens",
        "token_type_ids",
        lambda: text_pairs(return_token_type_ids=False),
        "pairs of texts",
    ),
    "a forgotten context": ("lost_text", "'context'", lambda: with_context("{question}"), "a context in the prompt"),
    "tool calls that the template drops": (
        "lost_text",
        "tool_calls.*does not print",
        lambda: turns(with_call),
        "tool calls",
    ),
    "reasoning that the template drops": (
        "lost_text",
        "reasoning_content",
        lambda: turns(lambda asked, answer: [asked, answer | {"reasoning_content": "I have to recall this purchase."}]),
        "chats",
    ),
    "later turns that are lost": (
        "lost_text",
        "all of its turns",
        lambda: sft(
            r.chats(),
            each(
                r.chats(), lambda row: {"messages": [*row["messages"], user("And?"), assistant("That was all of it.")]}
            ),
        ),
        "chats",
    ),
    "a target's first letter": (
        "lost_text",
        "inside a word",
        lambda: r.translator(lambda row: (row["source"], row["target"][0])),
        "translations",
    ),
    "swapped source and target": (
        "swapped_columns",
        "write 'source'",
        lambda: r.translator(lambda row: (row["target"], row["source"])),
        "translations",
    ),
    "the negative before the positive": (
        "swapped_columns",
        "order of the columns",
        lambda: s.embedder(
            [{name: row[name] for name in ("query", "negative", "positive")} for row in r.pairs(negative=s.text)],
            "TripletLoss",
        ),
        "triplets",
    ),
    "a chosen answer with the lower score": (
        "inverted_labels",
        "score_chosen",
        lambda: scored_pairs(3, 8),
        "scored pairs",
    ),
    "an id as the anchor": (
        "unsuitable_column",
        "'query_id'.*select_columns",
        lambda: s.embedder([{"query_id": f"q{number}", **row} for number, row in enumerate(r.pairs())], RANKING),
        "in-batch negatives",
    ),
    "a source as the negative": (
        "unsuitable_column",
        "'origin'",
        lambda: s.embedder(r.pairs(origin=lambda n: "web"), RANKING),
        "in-batch negatives",
    ),
    "three positives for all": (
        "unsuitable_column",
        "no_duplicates",
        lambda: s.embedder(r.pairs(positive=lambda number: s.text(number % 3)), RANKING),
        "in-batch negatives",
    ),
    "distances as labels": ("inverted_labels", "lower is their label", lambda: rated_pairs(0), "similar pairs"),
    "answers of the row before": ("mismatched_answers", "prompt of row 47", shifted_answers, "exchanges"),
    "translations that are one line out of step": (
        "mismatched_answers",
        "two records",
        lambda: ciphers(1),
        "translations without a common word",
    ),
    "a history that is never reset": ("equal_rows", "empty list", growing_chats, "chats"),
    "ids that do not spell the original": (
        "wrong_tokenizer",
        "'text'",
        lambda: documents(lambda text: load(SMOL)(text)["input_ids"], words=None),
        "whole documents",
    ),
    "choices with other rows' questions": (
        "mismatched_answers",
        "different questions",
        lambda: r.choices(lambda number, choice: number - choice),
        "choices",
    ),
    "roles that changed places": (
        "swapped_columns",
        "what the user says",
        lambda: renamed_roles({"human": "assistant", "gpt": "user"}),
        "roles by their names",
    ),
    "a dataset with the wrong length": ("dropped_rows", "left 3", short_dataset, "reviews"),
    "an answer as the labels of its question": ("misaligned_labels", "Join the prompt", two_halves, "exchanges"),
    "shuffled choices with their old label": (
        "inverted_labels",
        "'label' points to",
        lambda: r.choices(is_turned=lambda number: number % 3 == 0, moves_label=False),
        "shuffled choices",
    ),
    "always the second answer": (
        "inverted_labels",
        "'winner' points to",
        lambda: arena(lambda row: row["winner"] != "a"),
        "the winner as the chosen answer",
    ),
    "ratings that are sorted as text": (
        "inverted_labels",
        "'rating' points to",
        lambda: rated_answers(str),
        "the best of rated answers",
    ),
    "labels that take turns, and sides that do not": (
        "inverted_labels",
        "chosen or rejected",
        lambda: sides_as_rows(lambda number: number % 2 == 0),
        "sides as rows",
    ),
    "a rating beyond the sigmoid": (
        "wrong_loss",
        "best output is the same",
        lambda: squashed(5),
        "a rating within the range of the sigmoid",
    ),
    "kl_div on logits": (
        "wrong_loss",
        "without a limit",
        lambda: divergence(lambda logits: logits),
        "kl_div on log-probabilities",
    ),
    "layers in a plain list": (
        "wrong_loss",
        "never trained",
        lambda: r.classifier(model=r.HeadInAList(list)),
        "layers in a ModuleList",
    ),
    "a norm over the rows": (
        "wrong_loss",
        "one row change",
        lambda: own_head(lambda *both: normalize(r.masked_mean(*both), dim=0)),
        "a head of its own",
    ),
    "a decoder without its start token": (
        "misaligned_labels",
        "start token",
        lambda: decoder_ids(lambda labels: (labels[:, :-1], labels[:, 1:])),
        "a decoder's own ids",
    ),
    "texts that are cut by letters": (
        "lost_text",
        "inside a word",
        lambda: sft([{"text": "".join(row.values())[:-3]} for row in r.exchanges()], r.exchanges()),
        "exchanges",
    ),
    "rows that are masked twice": (
        "bad_masking",
        "target is the mask token",
        masked_twice,
        "masks",
    ),
    "answers without their first word": (
        "lost_text",
        "middle of its record's sentence",
        lambda: shortened_answers(slice(1, None)),
        "the first sentence as the answer",
    ),
    "answers without their last words": (
        "lost_text",
        "middle of its record's sentence",
        lambda: shortened_answers(slice(-2)),
        "the first sentence as the answer",
    ),
    "a batch of records that is printed as one": (
        "dropped_rows",
        "left 16",
        lambda: joined_records(str),
        "records that are joined by hand",
    ),
    "a class's name in the text": (
        "label_in_input",
        "which is its target",
        lambda: r.classifier(each(r.reviews(), lambda row: {"text": f"{row['text']} Stars: {row['label']}"})),
        "reviews",
    ),
    "a class's name in the prompt": (
        "label_in_input",
        "",
        lambda: listed_classes(lambda row: f" ({row['sentiment']})"),
        "a prompt that lists the classes",
    ),
    "an answer in its prompt": (
        "copied_labels",
        "leave it out of the prompt",
        lambda: sft(
            [
                row | {"prompt": f"{s.text(n, 20)} {row['prompt']}{row['completion']} Answer:"}
                for n, row in enumerate(r.exchanges())
            ]
        ),
        "exchanges",
    ),
    "evaluation classes with other numbers": (
        "renumbered_classes",
        "one table",
        lambda: r.classifier(evaluation=each(r.reviews(seed=1), lambda row: {"label": 1 - row["label"]})),
        "reviews",
    ),
    "labels of other rows": (
        "changed_labels",
        "same 'label'",
        lambda: relabelled([row["label"] for row in r.reviews()][::-1]),
        "reviews",
    ),
    "classes against id2label": (
        "changed_labels",
        "id2label has",
        lambda: by_name({"negative": 1, "positive": 0}),
        "named classes",
    ),
    "a class that falls to a default": (
        "changed_labels",
        "2 of the model's 3",
        lambda: three_names({"a": 0, "b": 1, "c": 0}, num_labels=3),
        "three classes",
    ),
    "classes as amounts": (
        "changed_labels",
        "num_labels",
        lambda: three_names({"a": 0.0, "b": 1.0, "c": 2.0}, num_labels=1),
        "three classes",
    ),
    "ratings without fractions": (
        "changed_labels",
        "fraction",
        lambda: rated(lambda score: float(int(score))),
        "ratings",
    ),
    "tags that ignore pieces": (
        "changed_labels",
        "'ner_tags'",
        lambda: r.tagger(lambda ids, tags: [-100, *tags] + [0] * (len(ids) - len(tags) - 2) + [-100]),
        "tags",
    ),
    "an ignored O": (
        "changed_labels",
        "tag 0",
        lambda: r.tagger(lambda *both: [tag or -100 for tag in r.first_pieces(*both)]),
        "tags",
    ),
    "tags one token early": (
        "misaligned_labels",
        "beside it",
        lambda: r.tagger(lambda *both: [*r.first_pieces(*both)[1:], -100], with_original=False),
        "tags without their records",
    ),
    "B on each piece": (
        "misaligned_labels",
        "I- tag",
        lambda: r.tagger(lambda ids, tags: [-100 if at is None else tags[at] for at in ids]),
        "tags",
    ),
    "a span with one more token": ("changed_labels", "its last token", lambda: r.answer_spans((0, 1)), "spans"),
    "answers that are cut off": (
        "changed_labels",
        "return_overflowing_tokens",
        lambda: r.answer_spans(truncation="only_second", max_length=36),
        "spans in windows",
    ),
    "a cut that loses what decides": (
        "truncated_inputs",
        "Raise the max_length",
        lambda: long_reviews(is_late=True),
        "a cut that keeps what decides",
    ),
    "blocks that step by one": ("dropped_rows", "of the original's text", lambda: r.blocks(1), "blocks"),
    "blocks with gaps": ("dropped_rows", "of the original's text", lambda: r.blocks(96), "blocks"),
    "a filter that drops half": (
        "dropped_rows",
        "Check your filters",
        lambda: sft(r.exchanges()[::2], r.exchanges()),
        "exchanges",
    ),
    "a sorted stream": (
        "sorted_rows",
        "changes 1 time",
        lambda: r.stream(sorted(r.reviews(), key=lambda row: row["label"])),
        "a shuffled stream",
    ),
    "a stream in each worker": (
        "equal_rows",
        "get_worker_info",
        lambda: r.with_workers(False),
        "a stream that is split among workers",
    ),
    "a collator that sorts the inputs alone": (
        "mixed_rows",
        "another order",
        lambda: collated(sorted_inputs),
        "a collator that sorts whole rows",
    ),
    "a collator that cuts to the shortest row": (
        "mixed_rows",
        "of their rows' tokens",
        lambda: r.classifier(
            r.reviews(before=lambda number: s.text(number) * (number % 2)),
            collator=lambda rows: Padding(load(BERT))(
                [
                    {"input_ids": row["input_ids"][: min(len(one["input_ids"]) for one in rows)], "label": row["label"]}
                    for row in rows
                ]
            ),
        ),
        "reviews",
    ),
    "a hidden prompt": ("hidden_tokens", "label to -100", lambda: hidden_prompt(True), "a visible prompt"),
    "an inverted mask": ("scored_prompt", "Invert the mask", lambda: masked_halves(1), "a scored answer"),
    "chunks as turns": (
        "malformed_chat",
        "Join its chunks",
        lambda: turns(lambda asked, answer: [asked, *map(assistant, answer["content"].split())]),
        "chats",
    ),
    "labels that are copied after masking": masks("Copy the labels before", copies_first=False),
    "masked special tokens": masks("Special tokens", spares_special=False),
    "too many masks": masks("are targets", share=0.85),
    "another mask token": masks("The id 2000", mask=2000),
    "softmax twice": loss("Remove the softmax", lambda logits, labels: cross_entropy(logits.softmax(1), labels)),
    "nll_loss on logits": loss("no log-probabilities", lambda logits, labels: nll_loss(logits + 1, labels)),
    "a softmax over the batch": loss("last axis", lambda logits, labels: nll_loss(logits.log_softmax(0), labels)),
    "the wrong sign": loss("lowers the logits", lambda logits, labels: -cross_entropy(logits, labels)),
    "a view in place of a transpose": loss(
        "reshape has mixed", lambda x, labels: cross_entropy(x.view(len(x), 5, -1), labels), r.tagger
    ),
    "an ignored class": loss(
        "class 0", lambda logits, labels: cross_entropy(logits, labels, ignore_index=0, reduction="sum")
    ),
    "several labels as one choice": ("bad_label", "add up to", lambda: several_labels("one"), "several labels"),
    "a batch of one pair": ("wrong_loss", "batch size", lambda: batch_of(1), "in-batch negatives"),
    "a mean over the padding": (
        "wrong_loss",
        "More padding",
        lambda: own_head(lambda states, mask: states.mean(1)),
        "a head of its own",
    ),
    "a decoder's first token": (
        "wrong_loss",
        "first token",
        lambda: own_head(lambda states, mask: states[:, 0], "LlamaModel"),
        "a head of its own",
    ),
    "a detached body": (
        "wrong_loss",
        "detach",
        lambda: own_head(lambda *both: r.masked_mean(*both).detach()),
        "a head of its own",
    ),
    "an optimizer without the head": (
        "frozen_weights",
        "lacks classifier",
        lambda: r.optimized("bert"),
        "an optimizer for the head alone",
    ),
    "no learning rate": ("wrong_updates", "0% of the weights", lambda: r.classifier(learning_rate=0.0), "reviews"),
}
