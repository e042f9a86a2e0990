"""Odd but plausible programs, each made from a number. They run here, and on the real transformers elsewhere."""

import contextlib
import dataclasses
import importlib
import random
import types
import warnings

import numpy as np
import torch

from tests.parity.cases import seed_globals, tokenizer_of
from tests.support import described, framework_of

PADDING, SEQ2SEQ, TAGGING, CHOICES = (
    f"DataCollator{name}" for name in ("WithPadding", "ForSeq2Seq", "ForTokenClassification", "ForMultipleChoice")
)
MASKING, PERMUTATION, WORDS = (
    f"DataCollatorFor{name}" for name in ("LanguageModeling", "PermutationLanguageModeling", "WholeWordMask")
)
DEFAULT, FLATTENING = "DefaultDataCollator", "DataCollatorWithFlattening"
KINDS = [PADDING, SEQ2SEQ, TAGGING, CHOICES, MASKING, MASKING, PERMUTATION, WORDS, DEFAULT, FLATTENING, "pad"]

# Names that a subclass may well have, with values that would do harm if we took them for ours.
OWN_ATTRIBUTES = {
    "rng": [np.random.default_rng(0), None, 7],
    "min_masked": [3, "many"],
    "id_column": ["doc"],
    "padding_free": [True],
    "pad_values": [{"input_ids": 9, "labels": 7}, [0, 1]],
    "model": ["bert"],
    "attention": ["full"],
    "position_ids_start": [5],
    "word_labels": ["all"],
    "concat_columns": [("input_ids",)],
    "seed": [3],
    "generator": ["mine"],
    **{name: [1] for name in ("mask", "set_epoch", "_collate", "_mask", "_rates", "_examples", "_epoch", "_stream")},
}
UPSTREAMS_OWN = {
    MASKING: {"seed", "generator"},
    WORDS: {"seed", "generator"},
    SEQ2SEQ: {"model"},
    FLATTENING: {"position_ids_start"},
}
WAYS = ["before", "after", "class", "field", "property", "parameter", "post_init"]


@dataclasses.dataclass
class Program:
    kind: str
    framework: str | None
    rows: list
    options: dict
    side: str
    own: dict  # a subclass's attributes: by name, how it sets them and to what
    dataclass: bool
    device: str
    dtype: torch.dtype

    def column(self, name):
        return [row[name] for row in self.rows if isinstance(row, dict) and name in row]


class Sized(types.SimpleNamespace):
    def __len__(self):
        return len(self.input_ids)


def make(number):
    draw = random.Random(number)
    kind = draw.choice(KINDS)
    framework = draw.choice(["pt", "pt", "np", *[None] * (kind in ("pad", PADDING))])
    names = sorted(OWN_ATTRIBUTES.keys() - UPSTREAMS_OWN.get(kind, set()))
    chosen = draw.sample(names, draw.choice([0, 0, 1, 3])) if kind != "pad" else []
    return Program(
        kind,
        framework,
        _rows(draw, kind, framework),
        _options(draw, kind),
        draw.choice(["right", "right", "left"]),
        {name: (draw.choice(WAYS), draw.choice(OWN_ATTRIBUTES[name])) for name in chosen},
        draw.random() < 0.5,
        draw.choice(["cpu"] * 4 + ["meta"]),
        draw.choice([torch.float32] * 3 + [torch.float64, torch.bfloat16, torch.float16]),
    )


def _options(draw, kind):
    def computed(value):
        return draw.choice([value, value, torch.tensor(value), np.array(value), np.array(value)[()]])

    choices = {}
    if kind in (PADDING, SEQ2SEQ, TAGGING, CHOICES, "pad"):
        choices = {"padding": ["max_length", "longest", False], "max_length": [4, 8], "pad_to_multiple_of": [1, 4]}
    if kind in (SEQ2SEQ, TAGGING):
        choices["label_pad_token_id"] = [0, -1]
    if kind in (MASKING, WORDS):
        choices = {"mlm_probability": [0.3, 0.5, 1], "pad_to_multiple_of": [4], "seed": [1, 2]}
        choices |= {"mask_replace_prob": [0.5, 0.75], "random_replace_prob": [0, 0.125]}
    if kind == MASKING:
        choices |= {"mlm": [False], "whole_word_mask": [True]}
    if kind == PERMUTATION:
        choices = {"plm_probability": [0.25, 0.5], "max_span_length": [1, 3]}
    if kind == FLATTENING:
        choices = {"separator_id": [-1], "position_ids_start": [2], "return_seq_idx": [True]}
        choices |= {"return_flash_attn_kwargs": [True], "return_position_ids": [False]}
    picked = {name: draw.choice(values) for name, values in choices.items() if draw.random() < 0.35}
    return {name: computed(value) if type(value) in (int, float) else value for name, value in picked.items()}


def _rows(draw, kind, framework):
    count, longest = draw.randint(1, 4), draw.choice([1, 2, 3, 4, 4, 6])
    equal = draw.random() < (0.9 if kind in (DEFAULT, PERMUTATION) else 0.5)
    lengths = [longest if equal else draw.randint(kind != FLATTENING, longest) for _ in range(count)]
    forms = [list] * 5 + [tuple, np.array, torch.tensor, lambda row: np.array(row, np.int32)]
    form = draw.choice([*forms, lambda row: np.array(row, ">i8")])

    def tokens(length, high=100):
        return [draw.randrange(high) for _ in range(length)]

    if kind == CHOICES:
        rows = [{"input_ids": [form(tokens(length)), form(tokens(longest))]} for length in lengths]
    else:
        rows = [{"input_ids": form(tokens(length))} for length in lengths]
    if kind in (MASKING, WORDS, PERMUTATION) and draw.random() < 0.2:
        return [row["input_ids"] for row in rows]

    numbers = [0, 1, 0.0, 1.0, 0.25, True, np.True_, np.int64(1), np.int32(0), np.float32(0.5), np.float64(1)]
    numbers += [np.array(1), np.array([1]), torch.tensor(1), torch.tensor([1]), torch.tensor(0.5), torch.tensor(True)]

    def one_kind_of_number():
        first = draw.choice(numbers)
        return lambda length: first if draw.random() < 0.9 else draw.choice(numbers[:6])

    def for_each_token(high):
        own_form = form if draw.random() < 0.7 else draw.choice(forms)
        return lambda length: own_form(tokens(length, high))

    def mixed(length):
        return [draw.choice([0, 0, 0.0])] * (length - 1) + [draw.choice([0, 0.0])] * bool(length)

    per_token = {
        **{name: for_each_token(2) for name in ("attention_mask", "token_type_ids", "special_tokens_mask")},
        **{name: for_each_token(2) for name in ("loss_mask", "mm_token_type_ids", "decoder_attention_mask")},
        **{name: for_each_token(9) for name in ("position_ids", "word_ids", "tags", "chinese_ref")},
        "offset_mapping": lambda length: [(2 * place, 2 * place + draw.randint(1, 2)) for place in range(length)],
    }
    others = [
        ("labels", for_each_token(9)),
        ("labels", mixed),
        ("labels", lambda length: mixed(3)),
        ("label_ids", lambda length: [0, 1.5]),
        ("label_ids", lambda length: form([0, 1])),
        *((name, one_kind_of_number()) for name in ("label", "label", "labels", "weight", "id")),
        ("position_ids", lambda length: form([tokens(4, 9) for _ in range(3)])),
        ("word_ids", lambda length: [None, *tokens(length)][:length]),
        ("scores", lambda length: [0.1, 0.7]),
        ("pixels", lambda length: np.full((2, 2), 0.1, np.float32)),
        ("pixels", lambda length: torch.ones(2, dtype=torch.float64)),
        ("source", lambda length: "wiki"),
        ("words", lambda length: ["a"] * length),
        ("meta", lambda length: {"a": 1}),
        ("nothing", lambda length: None),
        ("label", lambda length: None),
    ]
    columns = draw.sample(sorted(per_token.items()), draw.choice([0, 1, 1, 2])) + draw.sample(others, draw.randrange(3))
    if kind in (SEQ2SEQ, TAGGING, FLATTENING) and draw.random() < 0.6:
        columns.append(("labels", for_each_token(9)))
    if kind == CHOICES:
        columns = [(name, lambda length, make=make: [make(length), make(longest)]) for name, make in columns[:1]]
        columns.append((draw.choice(["label", "labels"]), one_kind_of_number()))
    for name, value in dict(columns).items():
        missing = draw.randrange(count) if draw.random() < 0.15 else None
        for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
            if index != missing:
                row[name] = value(length)
    return rows


def _subclass(base, program):
    def named(*ways):
        return {name: value for name, (way, value) in program.own.items() if way in ways}

    def assign(self, *ways):
        for name, value in named(*ways).items():
            setattr(self, name, value)

    members = named("class") | {name: property(lambda _, own=own: own) for name, own in named("property").items()}
    if program.dataclass and program.kind not in (WORDS, FLATTENING):

        def post_init(self):
            assign(self, "before")
            getattr(base, "__post_init__", id)(self)
            assign(self, "after", "post_init", "parameter")

        fields = [(n, object, dataclasses.field(default_factory=lambda v=v: v)) for n, v in named("field").items()]
        namespace = members | {"__post_init__": post_init}
        return dataclasses.make_dataclass("Own", fields, bases=(base,), namespace=namespace), {}

    def init(self, *args, **kwargs):
        for name in named("parameter"):
            setattr(self, name, kwargs.pop(name))
        assign(self, "before")
        base.__init__(self, *args, **kwargs)
        assign(self, "after", "post_init", "field")

    return type("Own", (base,), members | {"__init__": init}), named("parameter")


@contextlib.contextmanager
def torch_defaults(device, dtype=torch.float32):
    torch.set_default_device(None if device == "cpu" else device)
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_device(None)
        torch.set_default_dtype(torch.float32)


def seen(value):
    """`described`, with the device and the dtypes that NumPy lacks."""
    if hasattr(value, "keys"):
        return type(value).__name__, {name: seen(column) for name, column in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value).__name__, [seen(item) for item in value]
    if framework_of(value) == "pt":
        return "pt", str(value.dtype), tuple(value.shape), value.tolist(), value.device.type
    return described(value)


def _call(library, number, device):
    program = make(number)
    tokenizer = tokenizer_of(library, program.side, ())
    options = program.options | {"return_tensors": program.framework}
    rows = program.rows
    if program.kind == DEFAULT and number % 3 == 0:
        rows = [Sized(**row) for row in rows]
    with warnings.catch_warnings(action="ignore"), torch_defaults(device, program.dtype):
        if program.kind == "pad":
            return tokenizer.pad(rows, **options), {}
        kind, parameters = getattr(importlib.import_module(library), program.kind), {}
        if program.own:
            kind, parameters = _subclass(kind, program)
        collator = kind(*[tokenizer] * (program.kind not in (DEFAULT, FLATTENING)), **options, **parameters)
        seed_globals("pt")
        return collator(rows), {name: getattr(collator, name) is own for name, (_, own) in program.own.items()}


def run(library, number):
    """The batch and whether the subclass kept its attributes, or the error.

    On "meta" torch has no values and checks no shapes, so those come from a run on the CPU.
    """
    try:
        batch, kept = _call(library, number, "cpu")
        container, columns = seen(batch)
        for name, value in _call(library, number, "meta")[0].items() if make(number).device == "meta" else ():
            if framework_of(value) == "pt":
                columns[name] = (*columns[name][:-1], value.device.type)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return (container, columns), kept


def run_all(library, numbers):
    return [run(library, number) for number in numbers]
