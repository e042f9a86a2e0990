"""The speed of packed data: `pack`, and batches from a `datasets.Dataset`."""

import collections
import functools
import importlib
from collections.abc import Iterable
from typing import Any

import numpy as np

import collatekit
from collatekit.backends import Array

from .planning import CAPACITY, chat_lengths, seconds_in_turns, table, with_range
from .workloads import tokenizer

_HEADER = ["Work", "Ours", "Against", "Times as fast, with the range"]


def _dataset(lengths: Array) -> Any:
    """In chunks of 1,000 rows, as `datasets.map` writes them."""
    arrow, datasets = importlib.import_module("pyarrow"), importlib.import_module("datasets")
    datasets.disable_progress_bars()
    offsets, draw = np.append(0, lengths.cumsum()), np.random.default_rng(0)
    columns = {
        "input_ids": draw.integers(5, 30_000, offsets[-1], np.int32),
        "attention_mask": np.ones(offsets[-1], np.int8),
    }
    table = arrow.table({name: arrow.ListArray.from_arrays(offsets, values) for name, values in columns.items()})
    return datasets.Dataset(arrow.Table.from_batches(table.to_batches(1000)), fingerprint="tokens")


def _cells(work: str, seconds: Array, peer: str, tokens: int) -> list[str]:
    """`seconds` has our time and the peer's, for each round."""
    ours, theirs = (f"{tokens / np.median(own):,.0f} tokens/s" for own in seconds.T)
    return [work, ours, f"{theirs}, {peer}", with_range(seconds[:, 1] / seconds[:, 0])]


def _packing_a_table() -> list[str]:
    lengths = chat_lengths(100_000)
    dataset, trl = _dataset(lengths), importlib.import_module("trl")
    works = lambda: collatekit.pack(dataset.data.table, CAPACITY), lambda: trl.pack_dataset(dataset, CAPACITY)
    work = "`pack` on an Arrow table of 100,000 examples"
    return _cells(work, seconds_in_turns(works, 3), "`trl.pack_dataset`", lengths.sum())


def _exhaust(batches: Iterable[object]) -> None:
    collections.deque(batches, maxlen=0)


def _reading() -> list[str]:
    lengths = chat_lengths(10_000)
    dataset, loader = _dataset(lengths), importlib.import_module("torch").utils.data.DataLoader
    collator = collatekit.DataCollatorForCausalLM(tokenizer(), attention="positions")
    packed = collatekit.PackedDataset(dataset, CAPACITY)
    loaders = [loader(packed, 16, collate_fn=collator), loader(dataset, 56, shuffle=True, collate_fn=collator)]
    seconds = seconds_in_turns([functools.partial(_exhaust, one) for one in loaders], 5)
    return _cells("Batches of 32,000 tokens from a `datasets.Dataset`", seconds, "its Python rows", lengths.sum())


def report() -> str:
    return table(_HEADER, [_packing_a_table(), _reading()])
