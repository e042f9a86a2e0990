"""Every collator of the core, found without being listed, and rows that suit it."""

import dataclasses
import inspect
import re

import collatekit
from docs.examples.mixture_of_denoisers import TAGS, MixtureOfDenoisers
from docs.examples.text_infilling import TextInfilling
from tests.support import random_rows, tiny_tokenizer

MARKS = [
    *(f"<extra_id_{number}>" for number in range(100)),
    *TAGS.values(),
    "<fim_prefix>",
    "<fim_suffix>",
    "<fim_middle>",
]


@dataclasses.dataclass(kw_only=True)
class DropWords(collatekit.Collator):
    own_width = ("labels",)
    rate: float = 0.1

    def transform(self, batch, random):
        ids = batch["input_ids"]
        noisy = ids.spread(random.per_row("noisy") < 0.5)
        return {"input_ids": ids.keep(~noisy | (random.per_token("drop") >= self.rate)), "labels": ids}


class Echo(collatekit.Collator):
    def transform(self, batch, random):
        return {"input_ids": batch["input_ids"], "labels": batch["input_ids"]}


class OwnMasking(collatekit.DataCollatorForLanguageModeling):
    """Stored pickles name this class."""


EXPORTED = [getattr(collatekit, name) for name in collatekit.__all__]
KINDS = [kind for kind in EXPORTED if inspect.isclass(kind) and issubclass(kind, collatekit.Collator)]
KINDS += [DropWords, Echo, TextInfilling, MixtureOfDenoisers]


def marked_tokenizer(**settings):
    return tiny_tokenizer(collatekit, eos_token="[SEP]", extra_special_tokens=MARKS, **settings)


TOKENIZER = marked_tokenizer()


def build(kind, tokenizer=TOKENIZER, **options):
    """Any argument without a default is a list of columns."""
    parameters = list(inspect.signature(kind).parameters.values())[1:]
    required = {item.name: ["query_ids"] for item in parameters if item.default is item.empty}
    collator = kind(tokenizer, **{"seed": 0, "return_tensors": "np"} | required | options)
    collator.set_epoch(0)
    return collator


def rows_for(kind, count=12):
    """With the columns that the collator says are missing."""
    rows = [{} for _ in range(count)]
    for seed in range(5):
        try:
            build(kind)([row | {"unused": 0} for row in rows])
        except ValueError as error:
            name = re.match(r"Column '(\w+)' is missing", str(error))[1]
            rows = [
                row | {name: new["input_ids"]} for row, new in zip(rows, random_rows(count, 6, 30, seed), strict=True)
            ]
    return rows
