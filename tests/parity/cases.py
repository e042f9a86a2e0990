"""A case is data, which the same code runs on collatekit here and on the real transformers in another process."""

import dataclasses
import functools
import hashlib
import importlib
import random
import sys
import warnings
from base64 import urlsafe_b64encode
from importlib import metadata
from pathlib import Path

import numpy as np

from tests.support import described, lists, tensor, tiny_tokenizer


@dataclasses.dataclass(frozen=True)
class Case:
    name: str  # of a collator, or "pad"
    framework: str | None
    batches: list
    options: dict = dataclasses.field(default_factory=dict)
    side: str = "right"
    form: tuple | None = None  # the framework and dtype that the rows' lists are stored in
    tokenizer_settings: tuple = ()
    method: str = "__call__"

    def on(self, framework):
        return dataclasses.replace(self, framework=framework)


def stored(value, form):
    if isinstance(value, dict):
        return {name: stored(column, form) for name, column in value.items()}
    if not isinstance(value, list):
        return value
    if form is None:
        return list(value)
    is_whole = not value or np.array(value).dtype.kind == "i"
    return tensor(value, form[0], form[1] if is_whole else np.float32)


@functools.cache
def tokenizer_of(library, side, settings):
    return tiny_tokenizer(importlib.import_module(library), padding_side=side, **dict(settings))


def seed_globals(framework):
    random.seed(1)
    np.random.seed(2)
    if framework == "pt":
        importlib.import_module("torch").manual_seed(3)
    if framework == "tf":
        importlib.import_module("tensorflow").random.set_seed(4)


def build(library, case):
    tokenizer = tokenizer_of(library, case.side, case.tokenizer_settings)
    options = case.options | {"return_tensors": case.framework}
    if case.name == "pad":
        return functools.partial(tokenizer.pad, **options)
    kind = getattr(importlib.import_module(library), case.name)
    takes_tokenizer = case.name not in ("DefaultDataCollator", "DataCollatorWithFlattening")
    collator = kind(tokenizer, **options) if takes_tokenizer else kind(**options)
    if takes_tokenizer and not hasattr(collator, "tokenizer"):
        collator.tokenizer = tokenizer  # upstream's DataCollatorForSOP forgets its arguments
    return getattr(collator, case.method)


def outputs(library, case):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        call = build(library, case)
        seed_globals(case.framework)
        for batch in case.batches:
            if case.method != "__call__":
                padded = tensor(batch, case.framework, np.int64)
                yield {"result": list(call(padded)), "argument afterwards": padded}
            else:
                yield call(
                    stored(batch, case.form) if isinstance(batch, dict) else [stored(r, case.form) for r in batch]
                )


def run(library, case):
    return [described(batch) for batch in outputs(library, case)]


def values(library, case):
    return [lists(batch) for batch in outputs(library, case)]


def word_helpers(library, offsets, special, chosen):
    kind = importlib.import_module(library).DataCollatorForLanguageModeling
    words, no_start = kind._calc_word_ids_and_prob_mask(offsets, special)
    return described([words, no_start, kind._whole_word_mask(words, chosen)])


def provenance():
    """Whose code a reference process runs: its version, and whether its files are the ones that pip installed."""
    import transformers
    from transformers import tokenization_utils_base
    from transformers.data import data_collator

    functions = [
        tokenization_utils_base.BatchEncoding.to,
        transformers.PreTrainedTokenizerFast.pad,
        transformers.PreTrainedTokenizerFast._pad,
        data_collator.DataCollatorForLanguageModeling.torch_call,
        transformers.default_data_collator,
    ]
    recorded = {file.locate(): file.hash for file in metadata.distribution("transformers").files}
    intact = []
    for path in (Path(function.__code__.co_filename) for function in functions):
        digest = urlsafe_b64encode(hashlib.sha256(path.read_bytes()).digest()).rstrip(b"=").decode()
        intact.append(path in recorded and recorded[path].value == digest)
    return transformers.__version__, intact, "collatekit" in sys.modules
