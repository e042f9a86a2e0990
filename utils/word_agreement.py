"""How often word boundaries from the vocabulary agree with `word_ids()`: `python -m utils.word_agreement`."""

import inspect
import json.decoder
import sysconfig
import textwrap
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from collatekit import PreTrainedTokenizerFast
from collatekit.objectives.spelling import spelling_of
from collatekit.objectives.words import joined_by_word_ids, word_starts
from collatekit.rows.ragged import Rows

MODELS = ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]


def english() -> list[str]:
    """Python's manual, as it is laid out."""
    return list(topics.values())


def code() -> list[str]:
    return [inspect.getsource(module) for module in (inspect, json.decoder, textwrap)]


def chinese() -> list[str]:
    """The samples in CPython's own codec tests, which not every distribution installs."""
    folder = Path(sysconfig.get_path("stdlib"), "test", "cjkencodings")
    return [(folder / f"{name}-utf8.txt").read_text("utf-8") for name in ("gb2312", "gbk", "big5")]


def agreement(tokenizer: Any, texts: list[str]) -> tuple[float, int]:
    """The share of ordinary tokens for which both say the same about starting a word, and their number."""
    batch = tokenizer(texts, verbose=False)
    rows, ids = Rows(list(map(len, batch["input_ids"]))), np.concatenate(batch["input_ids"])
    words = np.array([-1 if word is None else word for row in range(len(texts)) for word in batch.word_ids(row)])
    ordinary = ~np.isin(ids, tokenizer.all_special_ids)
    ours = word_starts(spelling_of(tokenizer).joined(ids, rows, ordinary), ordinary, rows)
    theirs = word_starts(joined_by_word_ids(words), ordinary, rows)
    return float((ours == theirs)[ordinary].mean()), int(ordinary.sum())


if __name__ == "__main__":
    print("| Tokenizer | English | Code | Chinese |\n|---|---|---|---|")
    for model in MODELS:
        results = [
            agreement(PreTrainedTokenizerFast.from_pretrained(model), texts()) for texts in (english, code, chinese)
        ]
        print(f"| {model} | " + " | ".join(f"{share:.2%} of {count:,}" for share, count in results) + " |")
