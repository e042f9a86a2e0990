"""What is stored of a release. `python -m tests.releases.record` writes the files of the current version."""

import dataclasses
import importlib
import inspect
import json
import pickle
from pathlib import Path

import numpy as np
import transformers

import collatekit
from tests.chat.support import SMOL
from tests.collators.kinds import OwnMasking
from tests.support import FRAMEWORKS, described, lists, random_rows, rows_of, tiny_tokenizer
from tests.training import tiny_model
from tests.unpadding.support import build, examples, padded

STORED = Path(__file__).parent.parent / "stored"
MODULES = ["collatekit", "collatekit.data.data_collator", "collatekit.tokenization_utils_base"]


def public_callables():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}:{name}"
            if module is not collatekit and name in collatekit.__all__:
                yield path, None  # only the import path is new
            elif inspect.isfunction(value):
                yield path, value
            elif inspect.isclass(value) and value.__module__.startswith(("collatekit", "transformers")):
                for member in dir(value):
                    method = getattr(value, member)
                    public = member in ("__init__", "__call__") or not member.startswith("_")
                    public &= name != "Batch" and (name, member) != (
                        "Report",
                        "__init__",
                    )
                    if public and inspect.isroutine(method) and "collatekit" in str(getattr(method, "__module__", "")):
                        yield f"{path}.{member}", method


def parameters(function):
    """Each parameter's name, kind and, if it has one, default."""
    return [
        [name, parameter.kind.name, *([] if parameter.default is parameter.empty else [repr(parameter.default)])]
        for name, parameter in inspect.signature(function).parameters.items()
    ]


SENTINELS = [f"<extra_id_{number}>" for number in range(5)]
IDS = [[5, 6, 7, 8, 9, 10, 3], [11, 12, 3], [13, 14, 15, 16, 3]]


def per_token(value):
    return [[value(place) for place in range(len(row))] for row in IDS]


ROWS = {
    "ids": rows_of(input_ids=IDS),
    "bare": IDS,
    "one": {"input_ids": IDS[0]},
    "empty": rows_of(input_ids=[IDS[1], []]),
    "padded": rows_of(input_ids=[[5, 6, 7, 3, 0], [0, 0, 8, 9, 3]], attention_mask=[[1, 1, 1, 1, 0], [0, 0, 1, 1, 1]]),
    "pad ids": rows_of(input_ids=[[5, 6, 7, 3, 0, 0], [8, 0, 9, 10, 11, 3]]),
    "masks": rows_of(
        input_ids=IDS,
        labels=per_token(lambda place: 20 + place),
        completion_mask=per_token(lambda place: int(place > 0)),
        assistant_masks=per_token(lambda place: int(place != 2)),
        special_tokens_mask=per_token(lambda place: 0),
    ),
    "others": rows_of(
        input_ids=IDS,
        token_type_ids=per_token(lambda place: place % 2),
        loss_mask=per_token(lambda place: place / 4),
        weight=[0.5, 1.0, 2.0],
        id=[7, 8, 9],
        source=["a", "b", "c"],
    ),
    "arrays": rows_of(
        input_ids=[np.array(row, np.uint16) for row in IDS],
        token_type_ids=[np.ones(len(row), np.int8) for row in IDS],
        loss_mask=[np.ones(len(row), np.float64) for row in IDS],
        pixels=[np.ones(2, np.uint8)] * 3,
    ),
    "tags": rows_of(input_ids=IDS, tags=per_token(lambda place: place)),
}
FIRST_ROWS = list(ROWS)
ROWS |= {
    "packed": rows_of(input_ids=[IDS[0] + IDS[1], IDS[2]], seq_lengths=[[7, 3], [5]]),
    "pairs": rows_of(prompt_ids=[[20], [21], [22]], chosen_ids=IDS, rejected_ids=IDS[::-1], margin=[0.5, 1.0, 2.0]),
    "prompts": rows_of(input_ids=IDS, labels=[[-100, -100, *row[2:]] for row in IDS]),
    "restarting": rows_of(input_ids=[IDS[1] + IDS[2], IDS[1]], position_ids=[[0, 1, 2, 0, 1, 2, 3, 4], [0, 1, 2]]),
}


@dataclasses.dataclass
class Call:
    kind: str
    rows: str
    options: dict
    settings: dict = dataclasses.field(default_factory=dict)  # of the tokenizer
    epoch: int = 0

    def __call__(self):
        tokenizer = tiny_tokenizer(collatekit, eos_token="[SEP]", extra_special_tokens=SENTINELS, **self.settings)
        collator = getattr(collatekit, self.kind)(tokenizer, **self.options)
        if "seed" in self.options:
            collator.set_epoch(self.epoch)
        batch = collator(ROWS[self.rows])
        return json.loads(json.dumps(described(batch), default=bytes.decode))


def calls():
    causal, spans = "DataCollatorForCausalLM", "DataCollatorForSpanCorruption"
    for framework in FRAMEWORKS:
        on = {"return_tensors": framework}
        for options in ({}, {"max_length": 4}, {"pad_to_multiple_of": 4}, {"padding_free": True}):
            yield from (Call(causal, rows, options | on) for rows in FIRST_ROWS if rows != "tags")
            yield Call(causal, "tags", options | on | {"pad_values": {"tags": -7}})
        for rng in ("stream", "example"):
            yield from (Call(spans, rows, {"seed": 1, "rng": rng, "noise_density": 0.4} | on) for rows in FIRST_ROWS)
    yield Call(causal, "tags", {"return_tensors": "np"})
    for settings in ({"padding_side": "left"}, {"truncation_side": "left"}, {"pad_token": None}):
        for options in ({"pad_to_multiple_of": 3}, {"max_length": 3}, {"max_length": 3, "padding_free": True}):
            yield from (Call(causal, rows, options, settings) for rows in ("padded", "masks", "others"))
    for settings in ({}, {"padding_side": "left"}, {"pad_token": "[SEP]"}):
        for options in ({}, {"mean_span_length": 1}, {"pad_to_multiple_of": 8}, {"seed": 2}):
            seeded = {"seed": 1, "noise_density": 0.5} | options
            yield from (Call(spans, rows, seeded, settings) for rows in ("ids", "pad ids"))
    for options in ({}, {"rng": "example"}, {"rng": "example", "id_column": "id"}):
        yield Call(spans, "others", {"seed": 1, "noise_density": 0.5, "mean_span_length": 1.5} | options, epoch=3)
    yield from _calls_since_0_2()
    yield from _calls_since_0_3()
    yield from _calls_since_0_4()


def _calls_since_0_2():
    causal, seeded = "DataCollatorForCausalLM", {"seed": 1, "rng": "example"}
    for options in ({"attention": form} for form in ("positions", "flash", "mask", "square_mask", "segments")):
        yield Call(causal, "packed", options | {"pad_to_multiple_of": 4})
        yield Call("DataCollatorForLanguageModeling", "packed", options | seeded | {"position_ids_start": 2})
    yield Call(causal, "ids", {"padding": "max_length", "max_length": 8, "ignore_token_ids": [6]})
    yield Call(causal, "others", {"padding_free": True, "attention": "flash", "return_seq_idx": True})
    yield Call(causal, "arrays", {"concat_columns": ["pixels"]})
    for on in ({"return_tensors": framework} for framework in FRAMEWORKS):
        yield Call("Collator", "others", on)
        yield Call("DataCollatorForPreference", "pairs", on)
        yield Call("DataCollatorForSequences", "pairs", on | {"columns": ["chosen_ids", "rejected_ids"]})
        for drawing in (seeded, {"seed": 1}):
            yield Call("DataCollatorForFillInTheMiddle", "masks", on | drawing | {"marks": [97, 98, 99], "rate": 0.9})
            yield Call("DataCollatorForMaskedDiffusion", "masks", on | drawing, epoch=2)


def _calls_since_0_3():
    for options in ({"attention": form} for form in ("positions", "flash", "mask", "segments")):
        yield Call("DataCollatorForCausalLM", "restarting", options)
        yield Call("DataCollatorForLanguageModeling", "restarting", options | {"seed": 1, "rng": "example"})
    yield Call("DataCollatorForCausalLM", "ids", {}, {"padding_side": "left"})


def _calls_since_0_4():
    yield Call("DataCollatorForLanguageModeling", "ids", {"mlm": False}, {"pad_token": "[SEP]"})
    yield Call("DataCollatorForLanguageModeling", "prompts", {"mlm": False})
    yield Call("DataCollatorForCausalLM", "prompts", {"pad_to_multiple_of": 4})


def chat_calls():
    """The records and the keywords of calls of `tokenize_chats`, with SmolLM2's tokenizer."""
    turns = [("system", "Be brief."), ("user", "A colour?"), ("assistant", "Teal."), ("user", "More?")]
    messages = [{"role": role, "content": text} for role, text in [*turns, ("assistant", " No.\n")]]
    yield [{"messages": messages}], {}
    yield [{"messages": messages, "id": 7}], {"turns": "last", "keep_columns": ["id"]}
    yield [{"messages": [*messages[:2], messages[2] | {"weight": 0}, *messages[3:]]}], {}
    yield [{"conversations": [{"from": "human", "value": "A bird?"}, {"from": "gpt", "value": "The wren."}]}], {}
    yield [{"instruction": "Add them.", "input": "2, 3", "output": "5", "history": [["Hi.", "Hello."]]}], {}
    yield [{"prompt": "The sky is", "completion": " blue."}], {}
    yield [{"prompt": messages[:2], "chosen": messages[2:3], "rejected": messages[4:]}], {}
    parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages[1:]]
    yield [{"system": "Be brief.", "messages": parts}], {}
    yield [{"messages": messages}, {"messages": messages[1:3]}], {"record_column": "record"}


def chat_rows(records, options):
    return lists(collatekit.tokenize_chats(records, transformers.AutoTokenizer.from_pretrained(SMOL), **options))


def pickles():
    """Objects that have been used, each with what it gave next."""
    tokenizer = tiny_tokenizer(collatekit, eos_token="[SEP]", extra_special_tokens=SENTINELS)
    masked, seeded = tiny_model("masked"), {"seed": 1, "rng": "example"}
    unpadded = build("mamba")
    collatekit.unpad(unpadded)
    windowed = build("mistral", sliding_window=3)
    collators = [
        (collatekit.DataCollatorForCausalLM(tokenizer, model=unpadded), "packed"),
        (collatekit.DataCollatorForCausalLM(tokenizer, model=windowed, attention="mask"), "packed"),
        (collatekit.DataCollatorWithPadding(tokenizer, concat_columns=["pixels"]), "arrays"),
        (collatekit.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=1), "ids"),
        (collatekit.DataCollatorForLanguageModeling(tokenizer, model=masked, **seeded), "packed"),
        (collatekit.DataCollatorForCausalLM(tokenizer, model=tiny_model("causal")), "packed"),
        (collatekit.DataCollatorForSpanCorruption(tokenizer, noise_density=0.5, seed=1), "ids"),
        (collatekit.DataCollatorForFillInTheMiddle(tokenizer, marks=(97, 98, 99), seed=1), "ids"),
        (collatekit.DataCollatorForMaskedDiffusion(tokenizer, return_tensors="np", **seeded), "ids"),
        (collatekit.DataCollatorForPreference(tokenizer), "pairs"),
        (collatekit.DataCollatorForSequences(tokenizer, ["chosen_ids"], pad_values={"rejected_ids": 0}), "pairs"),
        (OwnMasking(tokenizer, mlm_probability=0.5, min_masked=2, **seeded), "ids"),
    ]
    stored = {"collators": [], "batches": [], "iterables": []}
    for collator, name in collators:
        rows = [{column: row[column] for column in row if column != "prompt_ids"} for row in ROWS[name]]
        if hasattr(collator, "set_epoch"):
            collator.set_epoch(3)
        collator(rows)
        stored["collators"].append((pickle.loads(pickle.dumps(collator)), rows, lists(collator(rows))))
    batch = tokenizer(["w5 w6", "w7"], ["w8", "w9"], padding=True, return_tensors="pt")
    stored["batches"].append((pickle.dumps(batch), lists(batch), batch.word_ids()))
    rows = random_rows(20, 1, 20)
    lengths = [len(row["input_ids"]) for row in rows]
    for iterable in (
        collatekit.PackedDataset(rows, 16, overflow="split"),
        collatekit.PackedDataset(rows, 16, overflow="drop", plan="mixed"),
        collatekit.PackedDataset([row | {"user": at // 3} for at, row in enumerate(rows)], 40, group_by="user"),
        collatekit.TokenBudgetSampler(lengths, 40),
    ):
        iterable.set_epoch(3)
        stored["iterables"].append((pickle.dumps(iterable), lists(list(iterable))))
    return stored | {"models": list(unpadded_models()), "reports": list(reports(tokenizer))}


def unpadded_models():
    """Each with a batch, its loss, and the handle's counts after that call."""
    batch = padded(examples((9, 2, 14), prefix=20))
    for model in build("llama"), build("lfm2"):
        handle, loss = collatekit.unpad(model), model(**batch).loss.item()
        yield pickle.dumps(model), lists(batch), loss, handle.tokens_given, handle.tokens_computed


def reports(tokenizer):
    """Each with the rows of its findings."""
    rows = [row | {"labels": [-100] * len(row["input_ids"])} for row in random_rows(4, 3, 9)] + random_rows(20, 3, 9)
    rows = [{"labels": row["input_ids"]} | row for row in rows]
    report = collatekit.audit(rows, collatekit.DataCollatorForSeq2Seq(tokenizer))
    yield pickle.dumps(report), report.rows


def write(name, entries):
    with open(STORED / f"{name}-{collatekit.__version__}.jsonl", "x") as file:
        file.writelines(json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries)


def read(name):
    paths = sorted(STORED.glob(f"{name}-*.jsonl"))
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


if __name__ == "__main__":
    write("signatures", ([path, function and parameters(function)] for path, function in public_callables()))
    known = [call for call, _ in read("outputs")]
    write("outputs", [[dataclasses.asdict(call), call()] for call in calls() if dataclasses.asdict(call) not in known])
    known = [call for *call, _ in read("chats")]
    write("chats", [[*call, chat_rows(*call)] for call in chat_calls() if list(call) not in known])
    with open(STORED / f"pickles-{collatekit.__version__}.pickle", "xb") as file:
        pickle.dump(pickles(), file)
