"""Packed data against its targets: `pack`, batches from a `datasets.Dataset`, and training."""

import collections
import functools
import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

import collatekit
from collatekit.backends import Array

from .planning import CAPACITY, best_seconds, chat_lengths
from .workloads import tokenizer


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


def _ratio(work: str, ours: float, theirs: float, peer: str, target: float, unit: str = "s") -> str:
    ratio = theirs / ours if unit == "s" else ours / theirs
    cells = f"{ours:.3g} {unit}, {ratio:.1f} times as fast", f"{theirs:.3g} {unit}, {peer}"
    return f"| {work} | {' | '.join(cells)} | {target} times{'' if ratio >= target else ' **missed**'} |"


def _best_in_turns(works: Sequence[Callable[[], object]], rounds: int) -> Array:
    """Twice a turn, since the first call may have to get its memory back from the system."""
    return np.asarray(np.min([[best_seconds(work, 2) for work in works] for _ in range(rounds)], 0))


def _packing_a_table() -> str:
    dataset, trl = _dataset(chat_lengths(100_000)), importlib.import_module("trl")
    works = lambda: collatekit.pack(dataset.data.table, CAPACITY), lambda: trl.pack_dataset(dataset, CAPACITY)
    ours, theirs = _best_in_turns(works, 3)
    return _ratio("`pack` on an Arrow table of 100,000 examples", ours, theirs, "`trl.pack_dataset`", 10)


def _exhaust(batches: Iterable[object]) -> None:
    collections.deque(batches, maxlen=0)


def _reading() -> str:
    lengths = chat_lengths(10_000)
    dataset, loader = _dataset(lengths), importlib.import_module("torch").utils.data.DataLoader
    collator = collatekit.DataCollatorForCausalLM(tokenizer(), attention="positions")
    packed = collatekit.PackedDataset(dataset, CAPACITY)
    loaders = [loader(packed, 16, collate_fn=collator), loader(dataset, 56, shuffle=True, collate_fn=collator)]
    ours, theirs = lengths.sum() / _best_in_turns([functools.partial(_exhaust, one) for one in loaders], 5) / 1e6
    work = "Batches of 32,000 tokens from a `datasets.Dataset`"
    return _ratio(work, ours, theirs, "its Python rows", 4, "million tokens/s")


def training(device: str = "cpu") -> str:
    """One pass over the same examples, in batches of about as many real tokens."""
    torch, transformers = importlib.import_module("torch"), importlib.import_module("transformers")
    lengths = chat_lengths(64 if device == "cpu" else 2048)
    dataset = _dataset(lengths, 1000)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1000, **sizes)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    collator = collatekit.DataCollatorForCausalLM(tokenizer(), model=model)

    def rate(data: object, batch_size: int) -> float:
        def one_pass() -> None:
            for batch in torch.utils.data.DataLoader(data, batch_size, collate_fn=collator):
                loss = model(**batch.to(device)).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                loss.item()  # waits for the device

        return float(lengths.sum() / best_seconds(one_pass, rounds=2) / 1e3)

    ours, theirs = rate(collatekit.PackedDataset(dataset, CAPACITY), 5), rate(dataset, 16)
    work = f"Training a Llama of two layers on the {'CPU' if device == 'cpu' else 'GPU'}"
    return _ratio(work, ours, theirs, "random padded batches of 16", 2.5, "thousand real tokens/s")


def report() -> str:
    header = ["| Work | Ours | Against | Target |", "|---" * 4 + "|"]
    return "\n".join([*header, _packing_a_table(), _reading(), training()])
