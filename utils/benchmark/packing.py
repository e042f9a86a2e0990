"""The speed of packed data: `pack`, batches from a `datasets.Dataset`, and training."""

import collections
import functools
import importlib
from collections.abc import Iterable
from typing import Any

import numpy as np

import collatekit
from collatekit.backends import Array

from .planning import CAPACITY, best_seconds, chat_lengths, seconds_in_turns, table, with_range
from .workloads import tokenizer

_HEADER = ["Work", "Ours", "Against", "Times as fast, with the range"]


def _dataset(lengths: Array, vocabulary: int = 30_000) -> Any:
    """In chunks of 1,000 rows, as `datasets.map` writes them."""
    arrow, datasets = importlib.import_module("pyarrow"), importlib.import_module("datasets")
    datasets.disable_progress_bars()
    offsets, draw = np.append(0, lengths.cumsum()), np.random.default_rng(0)
    columns = {
        "input_ids": draw.integers(5, vocabulary, offsets[-1], np.int32),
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


def _training(device: str) -> list[list[str]]:
    """One pass over the same examples, in batches of about as many real tokens."""
    torch, transformers = importlib.import_module("torch"), importlib.import_module("transformers")
    lengths = chat_lengths(64 if device == "cpu" else 2048)
    dataset = _dataset(lengths, 1000)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1000, **sizes)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    collator = collatekit.DataCollatorForCausalLM(tokenizer(), model=model)

    def one_pass(loader: Iterable[Any]) -> None:
        for batch in loader:
            loss = model(**batch.to(device)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()  # This waits for the device.

    loader = functools.partial(torch.utils.data.DataLoader, collate_fn=collator)
    by_length = collatekit.TokenBudgetSampler(lengths, 5 * CAPACITY)
    loaders = [
        loader(collatekit.PackedDataset(dataset, CAPACITY), 5),
        loader(dataset, 16),
        loader(dataset, batch_sampler=by_length),
    ]
    seconds = np.array([[best_seconds(functools.partial(one_pass, one), 1) for one in loaders] for _ in range(3)])
    work = f"Training a Llama of two layers on the {'CPU' if device == 'cpu' else 'GPU'}"
    return [
        _cells(work, seconds[:, [0, 1]], "random padded batches of 16", lengths.sum()),
        _cells("The same", seconds[:, [0, 2]], "batches grouped by length", lengths.sum()),
    ]


def training(device: str) -> str:
    return table(_HEADER, _training(device))


def report() -> str:
    return table(_HEADER, [_packing_a_table(), _reading(), *_training("cpu")])
