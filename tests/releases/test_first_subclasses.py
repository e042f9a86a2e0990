"""Subclasses that were written for 0.1.0 may use names that `Collator` took later."""

import dataclasses
import pickle
import warnings

import pytest
import torch

from collatekit import DataCollatorForCausalLM as Causal
from collatekit import DataCollatorForSpanCorruption as Spans
from tests.collators.kinds import TOKENIZER
from tests.support import lists, random_rows

ROWS = random_rows(3)
OWN = [
    ("transform", str.upper),
    ("transform", None),
    ("transform", torch.nn.ReLU()),
    ("padding", False),
    ("padding", 3),
    ("padding", "max_length"),
    ("attention", "sdpa"),
    ("attention", True),
    ("id_column", "uid"),
    ("concat_columns", "text"),
    ("position_ids_start", None),
    ("fillers", None),
    ("model", "gpt2"),
]


def as_field(base, name, value):
    return dataclasses.make_dataclass("Mine", [(name, object, dataclasses.field(default=value))], bases=(base,))


def as_class_attribute(base, name, value):
    return type("Mine", (base,), {name: staticmethod(value) if value is str.upper else value})


def set_after(base, name, value):
    def __init__(self, *args, **kwargs):
        base.__init__(self, *args, **kwargs)
        setattr(self, name, value)

    return type("Mine", (base,), {"__init__": __init__})


def set_before(base, name, value):
    def __init__(self, *args, **kwargs):
        setattr(self, name, value)
        base.__init__(self, *args, **kwargs)

    return type("Mine", (base,), {"__init__": __init__})


@pytest.mark.parametrize("subclass", [as_field, as_class_attribute, set_after, set_before])
@pytest.mark.parametrize(
    ("base", "name", "value"),
    [(base, *own) for base in (Causal, Spans) for own in OWN if (base, own[0]) != (Spans, "id_column")]
    + [(Causal, "rng", 7), (Causal, "seed", "text"), (Spans, "max_length", "auto")],
)
def test_a_value_that_is_no_option_stays_the_subclasss_own(subclass, base, name, value):
    seeded = {"seed": 0} if base is Spans else {}
    with warnings.catch_warnings(action="error"):
        collator = subclass(base, name, value)(TOKENIZER, **seeded)
        assert lists(collator(ROWS)) == lists(base(TOKENIZER, **seeded)(ROWS))
    assert getattr(collator, name) is value


class WithMethods(Causal):
    def transform(self, row):
        return {"input_ids": row["input_ids"][:3]}

    def attention(self, batch):
        return batch["attention_mask"].sum()

    def __call__(self, features):
        batch = super().__call__([self.transform(row) for row in features])
        return {"tokens": self.attention(batch), **batch}


def test_methods_of_those_names():
    batch = pickle.loads(pickle.dumps(WithMethods(TOKENIZER)))(ROWS)
    assert batch["tokens"] == 9 and lists(batch["labels"]) == [row["input_ids"][:3] for row in ROWS]


class SetsItsLength(Spans):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.max_length = 5


@pytest.mark.parametrize("kind", [as_field(Spans, "max_length", 5), SetsItsLength])
def test_a_value_that_is_an_option_counts_as_one_and_gets_a_warning(kind):
    with pytest.warns(UserWarning, match="sets 'max_length'.*rename it") as caught:
        collator = kind(TOKENIZER, seed=0)
        batch, _ = collator(ROWS), collator(ROWS)
    with warnings.catch_warnings(action="error"):
        assert lists(batch) == lists(type("Mine", (Spans,), {})(TOKENIZER, seed=0, max_length=5)(ROWS))
    assert len(caught) == 1


def test_mistakes_are_still_named():
    for name, value in {"attention": "sdpa", "padding": "max_length", "rng": "exmaple", "id_column": "id"}.items():
        with pytest.raises(ValueError, match=f"{name}=.{value}"):
            type("Mine", (Causal,), {})(TOKENIZER, **{name: value})
    with pytest.warns(UserWarning, match="transform is not called"):
        type("Mine", (Causal,), {"transform": lambda self, batch: batch})(TOKENIZER)(ROWS)
