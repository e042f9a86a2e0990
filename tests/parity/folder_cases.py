"""Runs on collatekit here, and on real releases of transformers in other processes."""

import importlib

from tests.support import tiny_tokenizer

TEXT = "w5 [MASK]w7 w50 w51 w52 <new> w6"


def facts(library, folder, keywords=()):
    module = importlib.import_module(library)
    kind = module.AutoTokenizer if library == "transformers" else module.PreTrainedTokenizerFast
    tokenizer = kind.from_pretrained(folder, **dict(keywords))
    named = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    ids = tokenizer(TEXT)["input_ids"]
    return {
        "named": {name: (getattr(tokenizer, name), getattr(tokenizer, f"{name}_id")) for name in named},
        "special": sorted(tokenizer.all_special_ids),
        "ids": ids,
        "text": tokenizer.decode(ids, skip_special_tokens=True),
        "template": tokenizer.chat_template,
        "limit": tokenizer.model_max_length,
    }


def implied(library, folder):
    module = importlib.import_module(library)
    kind = module.AutoTokenizer if library == "transformers" else module.PreTrainedTokenizerFast
    tokenizer = kind.from_pretrained(folder)
    return list(tokenizer.model_input_names), tokenizer.padding_side


def save(folder, settings):
    tiny_tokenizer(importlib.import_module("transformers"), **settings).save_pretrained(folder)


def save_as(name, folder):
    """Save the tokenizer in `folder` again, as one of transformers' own classes."""
    getattr(importlib.import_module("transformers"), name)(tokenizer_file=f"{folder}/tokenizer.json").save_pretrained(
        folder
    )
