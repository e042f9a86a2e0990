"""What is stored of a release. `python -m tests.trainer.released` writes the files of the current version."""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

import numpy as np

import collatekit
from tests.support import FRAMEWORKS, described, rows_of, tiny_tokenizer

STORED = Path(__file__).parent / "stored"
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
                    if public and inspect.isroutine(method) and "collatekit" in str(getattr(method, "__module__", "")):
                        yield f"{path}.{member}", method


def parameters(function):
    """Each parameter's name, kind and, if it has one, default."""
    return [
        [name, parameter.kind.name, *([] if parameter.default is parameter.empty else [repr(parameter.default)])]
        for name, parameter in inspect.signature(function).parameters.items()
    ]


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


@dataclasses.dataclass
class Call:
    kind: str
    rows: str
    options: dict
    settings: dict = dataclasses.field(default_factory=dict)  # of the tokenizer
    epoch: int = 0

    def __call__(self):
        sentinels = [f"<extra_id_{number}>" for number in range(5)]
        tokenizer = tiny_tokenizer(collatekit, eos_token="[SEP]", extra_special_tokens=sentinels, **self.settings)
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
            yield from (Call(causal, rows, options | on) for rows in ROWS if rows != "tags")
            yield Call(causal, "tags", options | on | {"pad_values": {"tags": -7}})
        for rng in ("stream", "example"):
            yield from (Call(spans, rows, {"seed": 1, "rng": rng, "noise_density": 0.4} | on) for rows in ROWS)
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


def write(name, entries):
    with open(STORED / f"{name}-{collatekit.__version__}.jsonl", "x") as file:
        file.writelines(json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries)


def read(name):
    paths = sorted(STORED.glob(f"{name}-*.jsonl"))
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


if __name__ == "__main__":
    write("signatures", ([path, function and parameters(function)] for path, function in public_callables()))
    write("outputs", ([dataclasses.asdict(call), call()] for call in calls()))
