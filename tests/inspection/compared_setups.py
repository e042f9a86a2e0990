"""Set-ups in which only a comparison of the whole row with its record tells a fault from an unusual choice."""

import json
import random
import re
from itertools import permutations

import datasets
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

import collatekit as kit
from tests.chat.support import SMOL, assistant, call, system, tokenizer_for, tool, user
from tests.inspection import records as r
from tests.inspection import setups as s
from tests.inspection.sampled_setups import each, sft
from tests.inspection.setups import gpt2, load
from tests.training import arguments


def dialogues(reasons=""):
    def exchange(name, city, thing):
        answer = f"{reasons}Well, {name} bought a {thing} for 20 coins in {city}."
        return [user(f"What did {name} buy in {city}, if not a {thing}?"), assistant(answer)]

    facts = r.facts(96)
    return [{"messages": [turn for one in facts[at : at + 3] for turn in exchange(*one)]} for at in range(0, 96, 3)]


def rearranged(change):
    return sft(each(dialogues(), lambda row: {"messages": change(row["messages"])}), dialogues())


def printed(write, tokenizer=None):
    return sft([{"text": write(row["messages"])} for row in dialogues()], dialogues(), tokenizer)


def without_special_tokens(turns):
    return load(SMOL).decode(load(SMOL).apply_chat_template(turns, return_dict=False), skip_special_tokens=True)


def one_row_an_answer():
    return sft([{"messages": row["messages"][:end]} for row in dialogues() for end in (2, 4, 6)], dialogues())


def instructed(role):
    rule = "You answer as briefly as you can, and politely."
    records = each(dialogues(), lambda row: {"messages": [system(rule), *row["messages"]]})
    return sft(each(records, lambda row: {"messages": [role(rule), *row["messages"][1:]]}), records)


def sentences():
    return [
        {
            "prompt": f"Who has a {thing} from {city}, {name}?",
            "completion": f" Well, {name} left 2 of the {thing}s in a café in {city}.",
        }
        for name, city, thing in r.facts()
    ]


def cleaned(clean, column="completion", keeps_both=False):
    rows = each(sentences(), lambda row: {column: clean(row[column])})
    return sft(rows, each(sentences(), lambda row: {"plain": clean(row[column])} if keeps_both else {}))


def separated(is_scored):
    rows, end = [], [load(SMOL).eos_token_id]
    for prompt, answer in (load(SMOL)(list(row.values()))["input_ids"] for row in r.exchanges()):
        labels = [-100] * len(prompt) + (end if is_scored else [-100]) + answer + end
        rows.append({"input_ids": prompt + end + answer + end, "labels": labels})
    return {"dataset": s.causal(rows, tokenizer=load(SMOL)), "original": r.exchanges()}


def formats(chosen, rejected):
    records = [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": f" {s.text(n)}"}
        for n, row in enumerate(r.exchanges())
    ]
    rows = [
        {"chosen": chosen(row["prompt"], row["chosen"]), "rejected": rejected(row["prompt"], row["rejected"])}
        for row in records
    ]
    return {"dataset": s.reward(rows), "original": records}


def as_question(prompt, answer):
    return f"Question: {prompt}\nAnswer:{answer}"


def two_columns(read, other="text"):
    records = [{"title": s.text(n), other: row["text"], "label": row["label"]} for n, row in enumerate(r.reviews(64))]
    return r.classifier(records, lambda row: r.encoded({"text": read(row), "label": row["label"]}))


def priced(parse, write="{:,}".format):
    draw = random.Random(0)
    records = [{"text": row["text"], "price": write(draw.randrange(100, 1500))} for row in r.reviews()]
    return r.classifier(records, lambda row: r.encoded(row | {"label": parse(row["price"])}), config={"num_labels": 1})


def rescored(relabel):
    scores = [random.Random(number).random() for number in range(48)]
    records = [{"text": row["text"], "score": score} for row, score in zip(r.reviews(), scores, strict=True)]
    labels = iter(relabel(scores))
    return r.classifier(records, lambda row: r.encoded(row | {"label": next(labels)}), config={"num_labels": 1})


def beside_a_score(label, score, **config):
    draw = random.Random(0)
    records = [{"text": row["text"], "grade": label(row, draw), "score": score(draw)} for row in r.reviews(96)]
    return r.classifier(records, lambda row: r.encoded(row | {"label": row["grade"]}), config=config)


def prefilled():
    rows = each(sentences(), lambda row: {"prompt": f"{row['prompt']} Well,", "completion": row["completion"][6:]})
    return sft(rows, sentences())


def without_their_role():
    records = each(r.exchanges(), lambda row: {"completion": f"Assistant:{row['completion']}"})
    return {"dataset": s.causal(kit.tokenize_chats(r.chats(), load(SMOL)), tokenizer=load(SMOL)), "original": records}


def starred(label):
    records = [{"text": row["text"], "stars": 1 + 3 * row["label"] + n % 2} for n, row in enumerate(r.reviews())]
    config = {"id2label": dict(enumerate(r.MOODS))}
    return r.classifier(records, lambda row: r.encoded(row | {"label": int(label(row["stars"]))}), config=config)


def abbreviated(names):
    records = [{"text": row["text"], "sentiment": row["sentiment"][:3]} for row in r.named_reviews()]
    config = {"id2label": dict(enumerate(map(str.upper, r.MOODS)))}
    return r.classifier(records, lambda row: r.encoded(row | {"label": names.index(row["sentiment"])}), config=config)


def graded(loss, grades=4):
    records = [row | {"label": number % grades} for number, row in enumerate(r.reviews())]
    return r.with_loss(loss, lambda: r.classifier(records, config={"num_labels": 3}))


def ordinal(logits, labels):
    return binary_cross_entropy_with_logits(logits, (labels[:, None] > torch.arange(3)).float())


def many_reviews(count):
    """Each pair of words is in hundreds of records, so only all of a row's words tell its record."""
    draw, records = random.Random(0), {}
    while len(records) < count:
        label, (name, other), (city, town) = draw.randrange(2), draw.sample(r.NAMES, 2), draw.sample(r.CITIES, 2)
        thing, opinion = draw.choice(r.THINGS), draw.choice(r.OPINIONS[label])
        text = f"{name} of {city} tells {other} that the {thing} from {town} {opinion}."
        records[text] = {"text": text, "label": label, "shop": "ab"[2 * len(records) > count]}
    return list(records.values())


def large(select, label=lambda row: row["label"], count=6000):
    records = many_reviews(count)
    return r.classifier(select(records), lambda row: r.encoded(row | {"label": label(row)})) | {"original": records}


def shuffled(records):
    return random.Random(1).sample(records, len(records))


def many_contexts(template, count=4000):
    draw, words = (
        random.Random(0),
        sorted({word for n in range(60) for word in s.text(n, 50).split() if word.isalpha()}),
    )
    contexts = [" ".join(draw.choices(words, k=30)) + "." for _ in range(count // 4)]
    asked = [(contexts[at // 4], " ".join(draw.choices(words, k=7))) for at in range(count)]
    records = [
        {"context": one, "question": f"{own}?", "response": f"Yes, {' '.join(own.split()[::-2])}."}
        for one, own in asked
    ]
    parts = ((template.format(**row), f" {row['response']}") for row in shuffled(records))
    rows = [s.answered(*both) for both in parts]
    return {
        "dataset": rows,
        "collator": s.Causal(gpt2()),
        "model": s.build("LlamaForCausalLM", gpt2()),
        "original": records,
    }


def ending_in_short_rows():
    records = [{"text": f"Note {number}: {s.text(number % 90, 60 if number % 9 else 1)}"} for number in range(530)]
    kept = shuffled([one for number, one in enumerate(records) if number % 9] + records[:369:9]) + records[513::9]
    rows = [dict(gpt2()(one["text"] + gpt2().eos_token)) for one in kept]
    return {
        "dataset": rows,
        "collator": s.Causal(gpt2()),
        "model": s.build("LlamaForCausalLM", gpt2()),
        "original": records,
    }


def both_directions(count=1500):
    """Both languages are made up. The sample rarely has both rows of one record."""
    draw = random.Random(0)
    slots = [["".join(draw.choices("bcdefghiklmnop", k=5)) for _ in range(5)] for _ in range(10)]
    records = [{"en": " ".join(map(draw.choice, slots))} for _ in range(count)]
    records = each(records, lambda row: {"xx": " ".join(word[::-1] + "a" for word in row["en"].split())})
    rows = [s.answered(f"{row[one]} =", f" {row[other]}") for row in records for one, other in permutations(row)]
    return r.language_model(shuffled(rows), records)


def filtered_among_copies():
    """Every third record stays. A few rows are closer to a record that the filter dropped than to their own."""
    records = [row | {"keep": int(at % 3 == 0)} for at, row in enumerate(many_reviews(600))]
    kept = [row for row in records if row["keep"]]
    copies = [row | {"keep": 0} for row in kept[:4]]
    records = [row | {"text": f"Yes, {row['text']}"} if row in kept[:4] else row for row in records] + copies
    return r.classifier(kept) | {"original": records}


def split_pairs(prompt_of):
    rule = system("You answer as briefly as you can, and politely.")
    records = [
        {"chosen": [rule, *row["messages"]], "rejected": [rule, row["messages"][0], assistant(s.text(number))]}
        for number, row in enumerate(r.chats())
    ]
    rows = [{"prompt": prompt_of(row["chosen"])} | {side: row[side][-1:] for side in row} for row in records]
    return {"dataset": s.dpo(rows), "original": records}


def masked_until(end_of):
    records = [{"question": row["prompt"], "solution": row["completion"]} for row in r.exchanges()]
    rows = [s.answered(row["question"], row["solution"]) for row in records]
    for row in rows:
        end = end_of(row["completion_mask"].count(0))
        row["completion_mask"] = [int(at >= end) for at in range(len(row["input_ids"]))]
    return r.language_model(rows, records)


def exams(letter_of=lambda number: number, is_shuffled=False):
    draw, records, rows = random.Random(0), [], []
    for name, city, thing in r.facts():
        cities = draw.sample([*draw.sample(sorted({*r.CITIES} - {city}), 3), city], 4)
        question = f"Where did {name} buy the {thing} of {city[:2]}?"
        records.append({"question": question, "choices": cities, "answer": cities.index(city)})
        cities = draw.sample(cities, 4) if is_shuffled else cities
        options = "".join(f"\n({letter}) {one}" for letter, one in zip("ABCD", cities, strict=True))
        rows.append(
            {"prompt": [user(question + options)], "completion": [assistant("ABCD"[letter_of(cities.index(city))])]}
        )
    return sft(rows, records)


def two_tools(store, unit=(), **columns):
    def exchange(number, name, city, thing):
        asked = call("find_shop", city=city, **dict(unit)) if number % 2 else call("get_price", thing=thing)
        return [user(f"Help {name} to buy a {thing} in {city}."), assistant("", tool_calls=[asked])]

    records = [{"messages": exchange(number, *fact), **columns} for number, fact in enumerate(r.facts())]
    return {"dataset": s.sft(store(records), tokenizer_for("qwen2_5")), "original": records}


def as_json(records):
    return datasets.Dataset.from_list(records, on_mixed_types="use_json")


def offering(*names):
    return two_tools(as_json, tools=json.dumps([tool(name, city="string") for name in names]))


def corrected(make):
    def chat(name, city, thing):
        wrong = assistant(f"I guess that {name} stayed at home.", weight=0)
        return [
            user(f"Where did {name} buy the {thing}?"),
            wrong,
            user("Think again."),
            assistant(f"It was in {city}."),
        ]

    return make([{"messages": chat(*fact)} for fact in r.facts()])


def by_tokenize_chats(records):
    return {"dataset": s.causal(kit.tokenize_chats(records, load(SMOL)), tokenizer=load(SMOL)), "original": records}


def thanked(last):
    records = each(r.chats(), lambda row: {"messages": [*row["messages"], user("Great, thanks.")]})
    turns = [row["messages"] for row in records]
    return sft([{"prompt": one[:last], "completion": [assistant(one[last]["content"])]} for one in turns], records)


def zipped(shift):
    chats = [row["messages"] for row in r.chats()]
    rejected = ([chats[at - shift][0], assistant(s.text(at))] for at in range(len(chats)))
    rows = [{"chosen": one, "rejected": other} for one, other in zip(chats, rejected, strict=True)]
    return {"dataset": s.reward(rows), "original": rows}


def odds_ratio(write):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    rows = [
        write([user(row["prompt"])], [assistant(row["completion"].strip())], [assistant(s.text(at))])
        for at, row in enumerate(r.exchanges())
    ]
    data = datasets.Dataset.from_list([dict(zip(("prompt", "chosen", "rejected"), one, strict=True)) for one in rows])
    settings = arguments(s._FOLDER.name, ORPOConfig, bf16=False, remove_unused_columns=False)
    return ORPOTrainer(
        s.build("LlamaForCausalLM", load(SMOL)), settings, train_dataset=data, processing_class=load(SMOL)
    )


def as_text(prompt, *answers):
    start = load(SMOL).apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
    return [start, *(f"{one[0]['content']}<|im_end|>" for one in answers)]


def with_a_robust_loss(setup):
    return r.with_loss(lambda logits, labels: torch.nn.functional.l1_loss(logits[:, 0], labels), lambda: setup)


def with_gaps(keeps_them):
    scores = [-999.0 if number % 16 == 3 else 1.0 + number % 5 for number in range(48)]
    records = [row | {"label": one} for row, one in zip(r.reviews(), scores, strict=True) if keeps_them or one > 0]
    return r.classifier(records, config={"num_labels": 1})


CORRECT = {
    "exams": exams,
    "calls of listed tools": lambda: offering("find_shop", "get_price"),
    "marks that are obeyed": lambda: corrected(by_tokenize_chats),
    "the answer before the thanks": lambda: thanked(-2),
    "pairs with one question": lambda: zipped(0),
    "ORPO on text": lambda: odds_ratio(as_text),
    "exams with shuffled options": lambda: exams(is_shuffled=True),
    "calls as JSON": lambda: two_tools(as_json),
    "an argument that is null on purpose": lambda: two_tools(as_json, {"distance": None}),
    "ratings without gaps": lambda: with_gaps(False),
    "outliers under a robust loss": lambda: with_a_robust_loss(with_gaps(True)),
    "both directions of many translations": both_directions,
    "a filter among records that are alike": filtered_among_copies,
    "pairs whose prompt has all earlier turns": lambda: split_pairs(lambda turns: turns[:-1]),
    "a mask over the whole question": lambda: masked_until(int),
    "filtered texts that end in short ones": ending_in_short_rows,
    "dialogues": lambda: rearranged(list),
    "a shuffled original of dialogues": lambda: sft(dialogues(), dialogues()[::-1]),
    "a row for each answer": one_row_an_answer,
    "reasoning that only the last answer keeps": lambda: sft(
        dialogues(f"<think>\n{s.text(3, 40)}\n</think>\n\n"), None, tokenizer_for("qwen3")
    ),
    "records with the newest turn first": lambda: sft(
        dialogues(), each(dialogues(), lambda row: {"messages": row["messages"][::-1]})
    ),
    "turns with plain names": lambda: printed(
        lambda turns: "\n".join(f"{one['role']}: {one['content']}" for one in turns)
    ),
    "turns as lines for a base model": lambda: printed(
        lambda turns: "\n".join(one["content"] for one in turns), gpt2()
    ),
    "a system prompt that the user gives": lambda: instructed(user),
    "whole sentences": lambda: cleaned(str),
    "cleaned prompts": lambda: cleaned(lambda text: re.sub(r"[^\w ]", "", text.lower()), "prompt"),
    "a record with a cleaned target": lambda: cleaned(str.lower, keeps_both=True),
    "an end token as a separator": lambda: separated(False),
    "sides in one format": lambda: formats(as_question, as_question),
    "the column that tells the label": lambda: two_columns(lambda row: row["text"]),
    "an explanation that is left out": lambda: two_columns(lambda row: row["title"], "explanation"),
    "prices": lambda: priced(lambda price: float(price.replace(",", "")) / 1000),
    "prices in thousands": lambda: priced(lambda price: price / 1000, int),
    "negated scores": lambda: rescored(lambda scores: [-one for one in scores]),
    "ratings beside an unrelated score": lambda: beside_a_score(
        lambda row, draw: float(draw.randrange(5)), lambda draw: draw.randrange(9), num_labels=1
    ),
    "moods beside an unrelated score": lambda: beside_a_score(
        lambda row, draw: row["label"], lambda draw: draw.randrange(200), id2label=dict(enumerate(r.MOODS))
    ),
    "answers that the prompt begins": prefilled,
    "answers whose role was taken off": without_their_role,
    "escaped accents": lambda: cleaned(json.dumps),
    "stars as moods": lambda: starred(lambda stars: stars > 3),
    "short names of classes": lambda: abbreviated(["neg", "pos"]),
    "an ordinal loss": lambda: graded(ordinal),
    "an ordinal loss without its last grade": lambda: graded(ordinal, 3),
    "many shuffled rows": lambda: large(shuffled),
    "the last shop of many rows": lambda: large(lambda records: [one for one in records if one["shop"] == "b"]),
    "many rows with shared contexts": lambda: many_contexts("{context}\n{question}"),
}


def cleaner(words, clean):
    return "garbled_text", f"lost its record's {words}", lambda: cleaned(clean), "whole sentences"


# For each fault: its code, words of its cause and its fix, the set-up, and the correct one that has the fix.
FAULTS = {
    "a renamed tool": (
        "lost_text",
        "not in its list",
        lambda: offering("find_shop", "ask_cost"),
        "calls of listed tools",
    ),
    "marks that trl ignores": (
        "ignored_loss_mask",
        "tokenize_chats",
        lambda: corrected(lambda records: sft(records, assistant_only_loss=False)),
        "marks that are obeyed",
    ),
    "the thanks as the answer": (
        "swapped_columns",
        "the user says",
        lambda: thanked(-1),
        "the answer before the thanks",
    ),
    "pairs with two questions": ("different_prompts", "questions", lambda: zipped(1), "pairs with one question"),
    "ORPO on messages": ("doubled_end", "answers as text", lambda: odds_ratio(lambda *all: all), "ORPO on text"),
    "a letter that is off by one": ("inverted_labels", "'answer' points", lambda: exams(lambda at: at - 1), "exams"),
    "calls that Arrow has merged": ("garbled_text", "other tools", lambda: two_tools(list), "calls as JSON"),
    "a number for a missing rating": ("bad_label", "missing value", lambda: with_gaps(True), "ratings without gaps"),
    "prices that are not scaled": ("bad_label", "Scale the labels", lambda: priced(float, int), "prices in thousands"),
    "exchanges in the wrong order": (
        "swapped_columns",
        "another order",
        lambda: rearranged(lambda turns: turns[4:] + turns[:4]),
        "dialogues",
    ),
    "lost middle turns": (
        "lost_text",
        "Some turns",
        lambda: rearranged(lambda turns: turns[:2] + turns[4:]),
        "dialogues",
    ),
    "earlier answers as the user's": (
        "swapped_columns",
        "user says what the assistant",
        lambda: rearranged(lambda turns: [*(user(one["content"]) for one in turns[:-1]), turns[-1]]),
        "dialogues",
    ),
    "a system prompt as an answer": (
        "swapped_columns",
        "what the system says",
        lambda: instructed(assistant),
        "dialogues",
    ),
    "turns without markers": (
        "lost_text",
        "where a turn ends.*chat template",
        lambda: printed(lambda turns: " ".join(one["content"] for one in turns)),
        "dialogues",
    ),
    "a chat without its special tokens": (
        "lost_text",
        "where a turn ends",
        lambda: printed(without_special_tokens),
        "dialogues",
    ),
    "answers in lower case": cleaner("capitals", str.lower),
    "answers without punctuation": cleaner("punctuation", lambda text: re.sub(r"[^\w ]", "", text)),
    "answers without digits": cleaner("numbers", lambda text: re.sub(r"\d", "", text)),
    "answers without stop words": cleaner("small words", lambda text: re.sub(r" (the|of|in|a)\b", "", text)),
    "answers in ASCII": cleaner("accents", lambda text: text.encode("ascii", "ignore").decode()),
    "a scored end token after the prompt": (
        "misplaced_mask",
        "between the prompt and the answer",
        lambda: separated(True),
        "an end token as a separator",
    ),
    "sides in two formats": (
        "label_in_input",
        "different formats",
        lambda: formats(as_question, str.__add__),
        "sides in one format",
    ),
    "one side as a chat": (
        "label_in_input",
        "different formats",
        lambda: formats(
            lambda prompt, answer: (
                load(SMOL).apply_chat_template([user(prompt), assistant(answer)], tokenize=False).strip()
            ),
            str.__add__,
        ),
        "sides in one format",
    ),
    "pairs whose prompt is the first turn": (
        "lost_text",
        "without its question",
        lambda: split_pairs(lambda turns: turns[:1]),
        "pairs whose prompt has all earlier turns",
    ),
    "a mask over half of the question": (
        "misplaced_mask",
        "end of the prompt",
        lambda: masked_until(lambda length: length // 2),
        "a mask over the whole question",
    ),
    "the wrong column": (
        "lost_text",
        "'text' that tell the label",
        lambda: two_columns(lambda row: row["title"]),
        "the column that tells the label",
    ),
    "prices that end at their comma": (
        "changed_labels",
        "order of 'price'",
        lambda: priced(lambda price: float(price.split(",")[0]) / 1000),
        "prices",
    ),
    "scores on two scales": (
        "changed_labels",
        "order of 'score'",
        lambda: rescored(lambda scores: [one * (1 if at % 2 else 100) for at, one in enumerate(scores)]),
        "ratings",
    ),
    "scores of other rows": ("changed_labels", "order of 'score'", lambda: rescored(sorted), "ratings"),
    "stars with the opposite sense": (
        "changed_labels",
        "id2label has",
        lambda: starred(lambda stars: stars < 3),
        "stars as moods",
    ),
    "short names with the opposite sense": (
        "changed_labels",
        "id2label has",
        lambda: abbreviated(["pos", "neg"]),
        "short names of classes",
    ),
    "a class too many for a loss of its own": (
        "bad_id",
        "num_labels",
        lambda: graded(cross_entropy),
        "an ordinal loss",
    ),
    "many shuffled rows with other labels": (
        "changed_labels",
        "same 'label'",
        lambda: large(shuffled, lambda row: len(row["text"]) % 2),
        "many shuffled rows",
    ),
    "many shuffled rows without their context": (
        "lost_text",
        "'context'",
        lambda: many_contexts("{question}"),
        "many rows with shared contexts",
    ),
}
