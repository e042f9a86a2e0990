"""Records whose targets depend on their inputs, as in real data, and trainers that are made from them."""

import itertools
import random

import datasets
import torch
from torch.nn.functional import cross_entropy

import collatekit as kit
from tests.chat.support import assistant, user
from tests.inspection import setups as s
from tests.inspection.setups import Padding, load
from tests.support import BERT, T5

NAMES = ["Anna", "Boris", "Chloe", "Dmitri", "Elena", "Farid", "Greta", "Hiroshi", "Ingrid", "Jamal", "Katya", "Liam"]
CITIES = ["Lisbon", "Oslo", "Nairobi", "Kyoto", "Toronto", "Ljubljana", "Dublin", "Hanoi", "Tbilisi", "Perth", "Quito"]
THINGS = [
    "kettle",
    "backpack",
    "keyboard",
    "lamp",
    "jacket",
    "blender",
    "tent",
    "monitor",
    "chair",
    "camera",
    "watch",
    "printer",
    "bicycle",
]
OPINIONS = [["broke at once", "feels cheap", "never worked"], ["works beautifully", "is sturdy", "was a bargain"]]
MOODS, TAGS = ["negative", "positive"], ["O", "B-PER", "B-LOC", "I-PER", "I-LOC"]


def facts(count=48, seed=0):
    return random.Random(seed).sample(list(itertools.product(NAMES, CITIES, THINGS)), count)


def reviews(count=48, seed=0, before=lambda number: ""):
    draw = random.Random(seed)
    labels = [draw.randrange(2) for _ in range(count)]
    return [
        {"text": f"{before(n)}{name} says the {thing} from {city} {draw.choice(OPINIONS[label])}.", "label": label}
        for n, ((name, city, thing), label) in enumerate(zip(facts(count, seed), labels, strict=True))
    ]


def named_reviews():
    return [{"text": one["text"], "sentiment": MOODS[one["label"]]} for one in reviews()]


def exchanges():
    return [
        {
            "prompt": f"What did {name} buy in {city}, if not a {thing}?",
            "completion": f" {name} bought a {thing} in {city}.",
        }
        for name, city, thing in facts()
    ]


def chats():
    return [{"messages": [user(one["prompt"]), assistant(one["completion"].strip())]} for one in exchanges()]


def pairs(**more):
    return [
        {"query": one["prompt"], "positive": one["completion"]} | {name: make(n) for name, make in more.items()}
        for n, one in enumerate(exchanges())
    ]


def encoded(record, **options):
    return {**load(BERT)(record["text"], **options), "label": record["label"]}


def classifier(records=None, encode=encoded, evaluation=None, model=None, collator=None, config=None, **settings):
    records = records or reviews()
    model = model or s.build("BertForSequenceClassification", load(BERT), **config or {})
    extras = {"eval_dataset": evaluation and list(map(encode, evaluation)), "processing_class": load(BERT)}
    extras |= settings.pop("extras", {})
    made = s.trainer(model, collator or Padding(load(BERT)), list(map(encode, records)), extras=extras, **settings)
    return {"dataset": made, "original": records}


def with_loss(loss, make=classifier):
    setup = make()
    setup["dataset"].compute_loss_func = lambda outputs, labels, num_items_in_batch=None: loss(outputs.logits, labels)
    return setup


class HeadInAList(torch.nn.Module):
    def __init__(self, container):
        super().__init__()
        self.body, self.heads = s.build("BertModel", load(BERT)), container([torch.nn.Linear(16, 2)])

    def forward(self, input_ids, attention_mask, labels):
        return {"loss": cross_entropy(self.heads[0](self.body(input_ids, attention_mask)[1]), labels)}


class TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = s.build("BertModel", load(BERT)), torch.nn.Linear(16, 4)

    def forward(self, input_ids, attention_mask, long_labels, short_labels):
        both = zip(
            self.head(self.body(input_ids, attention_mask)[1]).chunk(2, 1), (long_labels, short_labels), strict=True
        )
        return {"loss": sum(cross_entropy(*one, reduction="sum") for one in both)}


def two_tasks():
    def encode(record):
        ids, labels = load(BERT)(record["text"]), [record["label"], -100]
        return dict(
            zip(["long_labels", "short_labels"], labels[:: 1 if len(ids.input_ids) > 12 else -1], strict=True), **ids
        )

    return classifier(encode=encode, model=TwoHeads())


class OwnHead(torch.nn.Module):
    def __init__(self, pool, body="BertModel"):
        super().__init__()
        self.body, self.head, self.pool = s.build(body, load(BERT)), torch.nn.Linear(16, 2), pool

    def forward(self, input_ids, attention_mask, labels):
        logits = self.head(self.pool(self.body(input_ids, attention_mask)[0], attention_mask[..., None]))
        return {"loss": cross_entropy(logits, labels), "logits": logits}


def masked_mean(states, mask):
    return (states * mask).sum(1) / mask.sum(1)


def first_pieces(word_ids, tags):
    return [-100 if word is None or word == word_ids[at - 1] else tags[word] for at, word in enumerate(word_ids)]


def tagger(align=first_pieces, with_original=True):
    records, rows = [], []
    for number, (name, city, thing) in enumerate(facts()):
        words = ["then"] * (number % 3) + [name, "took", "the", thing, "to", city, "today"][: 6 + number % 2]
        records.append({"tokens": words, "ner_tags": [1 if one == name else 2 * (one == city) for one in words]})
        encoding = load(BERT)(words, is_split_into_words=True)
        rows.append({**encoding, "labels": align(encoding.word_ids(), records[-1]["ner_tags"])})
    model = s.build("BertForTokenClassification", load(BERT), id2label=dict(enumerate(TAGS)))
    made = s.trainer(model, kit.DataCollatorForTokenClassification(load(BERT)), rows)
    return {"dataset": made, "original": records if with_original else None}


def answer_spans(move=(0, 0), **options):
    records, rows = [], []
    for number, (name, city, thing) in enumerate(facts()):
        context = f"{s.text(number, 2 + number % 20)} {name} took the {thing} to {city} and left it there."
        records.append(
            {"question": f"Where is the {thing} of {name}?", "context": context, "answers": {"text": [city]}}
        )
        windows = load(BERT)([records[-1]["question"]], [context], **options)
        for at in range(len(windows["input_ids"])):
            ends = [windows.char_to_token(at, context.index(city) + step, 1) for step in (0, len(city) - 1)]
            start, end = (0, 0) if None in ends else (one + step for one, step in zip(ends, move, strict=True))
            row = {name: windows[name][at] for name in ("input_ids", "token_type_ids", "attention_mask")}
            rows.append(row | {"start_positions": start, "end_positions": end})
    made = s.trainer(s.build("BertForQuestionAnswering", load(BERT)), Padding(load(BERT)), rows)
    return {"dataset": made, "original": records}


def choices(question_of=lambda number, choice: number, is_turned=lambda number: 0, moves_label=True):
    records = [
        {"question": f"{name} has left the {thing} in {city}. Where is it?", "options": CITIES[:2], "label": at % 2}
        for at, (name, city, thing) in enumerate(facts())
    ]
    asked = [[records[question_of(number, at)]["question"] for at in (0, 1)] for number in range(len(records))]
    rows = []
    for number, (own, one) in enumerate(zip(asked, records, strict=True)):
        options = one["options"][:: -1 if is_turned(number) else 1]
        rows.append({**load(BERT)(own, options), "label": one["label"] ^ (is_turned(number) and moves_label)})
    made = s.trainer(s.build("BertForMultipleChoice", load(BERT)), kit.DataCollatorForMultipleChoice(load(BERT)), rows)
    return {"dataset": made, "original": records}


class ShortDataset(list):
    def __len__(self):
        return 3


def translator(encode, records=None):
    records = records or [{"source": one["prompt"], "target": one["completion"].strip()} for one in exchanges()]
    rows = [dict(load(T5)(source, text_target=target)) for source, target in map(encode, records)]
    model = s.build("T5ForConditionalGeneration", load(T5))
    return {"dataset": s.trainer(model, s.Seq2Seq(load(T5), model), rows), "original": records}


def language_model(rows, original=None):
    return {"dataset": s.causal(rows), "original": original}


def blocks(step, size=32, context=0):
    records = [{"text": s.text(number, 20)} for number in range(40)]
    ids = [token for one in records for token in s.gpt2()(one["text"] + s.gpt2().eos_token)["input_ids"]]
    cuts = [ids[start : start + size] for start in range(0, len(ids) - size, step)][: 2 * len(ids) // size]
    return language_model([{"input_ids": cut, "labels": [-100] * context + cut[context:]} for cut in cuts], records)


def masking(mask=None, share=0.25, copies_first=True, spares_special=True, is_drawn_twice=False):
    def collate(rows):
        batch = load(BERT).pad(rows, return_tensors="pt")
        ids = batch["input_ids"]
        chosen = (torch.rand(ids.shape, generator=draws) < share) & (ids > (102 if spares_special else 0))
        masked = ids.masked_fill(chosen.roll(int(is_drawn_twice), 1), mask or load(BERT).mask_token_id)
        return {**batch, "input_ids": masked, "labels": (ids if copies_first else masked).masked_fill(~chosen, -100)}

    draws, rows = torch.Generator().manual_seed(0), [dict(load(BERT)(s.text(number, 20))) for number in range(48)]
    return s.masked(lambda *_: collate, rows=rows, extras={"processing_class": load(BERT)})


def stream(records):
    setup = classifier(records, max_steps=6)
    setup["dataset"].train_dataset = datasets.Dataset.from_list(setup["dataset"].train_dataset).to_iterable_dataset()
    return setup["dataset"]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, is_split):
        self.rows, self.is_split = list(map(encoded, reviews())), is_split

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(self.rows[worker.id :: worker.num_workers] if worker and self.is_split else self.rows)


def with_workers(is_split):
    model = s.build("BertForSequenceClassification", load(BERT))
    return s.trainer(model, Padding(load(BERT)), Stream(is_split), max_steps=6, dataloader_num_workers=2)


def optimized(part):
    setup = classifier()
    setup["dataset"].optimizer = torch.optim.AdamW(setup["dataset"].model.get_submodule(part).parameters())
    return setup
