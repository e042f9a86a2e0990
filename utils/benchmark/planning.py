"""Plans and the sampler against their targets, beside trl and lightbinpack. Times are of the processor."""

import gc
import importlib
import time
import tracemalloc
from collections.abc import Callable, Sequence, Sized

import numpy as np

from collatekit.backends import Array
from collatekit.packing.plan import Plan
from collatekit.packing.sampler import TokenBudgetSampler

CAPACITY, MAX_TOKENS, MILLION = 2048, 16_384, 1_000_000


def chat_lengths(count: int) -> Array:
    lengths: Array = np.random.default_rng(0).lognormal(np.log(400), 0.9, count).astype(np.int64).clip(1, CAPACITY)
    return lengths


def padding_share(batches: Sequence[Sequence[int]], lengths: Array) -> float:
    return float(1 - lengths.sum() / sum(len(batch) * lengths[batch].max() for batch in batches))


def lightbinpack_rows(lengths: list[int], capacity: int = CAPACITY) -> int:
    return len(importlib.import_module("lightbinpack").obfd(lengths, capacity))


def trl_dataset(lengths: Array) -> Sized:
    """trl plans only while it packs, so it needs tokens. These take a byte each."""
    arrow, datasets = importlib.import_module("pyarrow"), importlib.import_module("datasets")
    ids = arrow.ListArray.from_arrays(np.append(0, lengths.cumsum()), np.zeros(lengths.sum(), np.int8))
    # Without a fingerprint, all the tokens would be copied and hashed to make one.
    dataset: Sized = datasets.Dataset(arrow.table({"input_ids": ids}), fingerprint="lengths")
    return dataset


def trl_rows(dataset: Sized) -> int:
    importlib.import_module("datasets").disable_progress_bars()
    return len(importlib.import_module("trl").pack_dataset(dataset, CAPACITY))


def _trl_rows_in_parts(lengths: Array) -> int:
    """It packs each 1,000 examples by themselves, so parts give the same rows in less memory."""
    return sum(trl_rows(trl_dataset(lengths[start : start + 50_000])) for start in range(0, len(lengths), 50_000))


def _shuffled_plan(lengths: Array, capacity: int = CAPACITY) -> object:
    return Plan(lengths, capacity).arrange(0, 0).flat()


def best_seconds(work: Callable[[], object], rounds: int = 5) -> float:
    """The best round. The garbage collector is off, as its passes would slow only a peer that returns lists."""
    times = []
    gc.disable()
    try:
        for _ in range(rounds):
            start = time.process_time()
            work()
            times.append(time.process_time() - start)
    finally:
        gc.enable()
    return min(times)


def _times(lengths: Array, capacity: int = CAPACITY, rounds: int = 5) -> tuple[float, float]:
    """Ours and lightbinpack's, each from the form of lengths that it reads fastest."""
    listed = lengths.tolist()
    ours = best_seconds(lambda: _shuffled_plan(lengths, capacity), rounds)
    return ours, best_seconds(lambda: lightbinpack_rows(listed, capacity), rounds)


def _line(work: str, ours: str, trl: str = "", lightbinpack: str = "", target: str = "", met: bool = True) -> str:
    return f"| {work} | {ours} | {trl} | {lightbinpack} | {target}{'' if met else ' **missed**'} |"


def _row_counts(lengths: Array) -> tuple[int, int, int]:
    return len(Plan(lengths, CAPACITY)), _trl_rows_in_parts(lengths), lightbinpack_rows(lengths.tolist())


def _tightness() -> list[str]:
    lengths = chat_lengths(MILLION)
    chat, uniform = _row_counts(lengths), _row_counts(np.random.default_rng(0).integers(513, 1025, MILLION))
    above = [rows / -(-int(lengths.sum()) // CAPACITY) - 1 for rows in chat]
    saved = 1 - uniform[0] / uniform[2]
    return [
        _line(
            "Rows above `ceil(tokens / capacity)`, a million examples",
            f"{above[0]:.3%}",
            f"{above[1]:.3%}",
            f"{above[2]:.3%}",
            "0.03%, and no more than a peer",
            above[0] <= 0.0003 and chat[0] == min(chat),
        ),
        _line(
            "Rows for a million lengths uniform in 513 to 1,024",
            f"{uniform[0]:,}, {saved:.1%} fewer",
            f"{uniform[1]:,}",
            f"{uniform[2]:,}",
            "5% fewer than lightbinpack's best fit",
            saved >= 0.05 and uniform[0] == min(uniform),
        ),
    ]


def _speed() -> list[str]:
    ours, theirs = _times(chat_lengths(MILLION))
    many = chat_lengths(10 * MILLION)
    ours_for_many, theirs_for_many = _times(many, rounds=2)
    tracemalloc.start()
    _shuffled_plan(many)
    megabytes = (tracemalloc.get_traced_memory()[1] + many.nbytes) / 1e6
    tracemalloc.stop()
    small = _times(chat_lengths(1000))
    distinct = _times(np.random.default_rng(0).integers(1, 100_001, MILLION), 131_072, rounds=2)
    return [
        _line(
            "A shuffled plan for a million examples",
            f"{ours:.3f} s, {theirs / ours:.1f} times as fast",
            lightbinpack=f"{theirs:.3f} s",
            target="Twice as fast",
            met=theirs >= 2 * ours,
        ),
        _line(
            "Ten million examples",
            f"{ours_for_many:.2f} s, {ours_for_many / ours:.0f} times as long; {megabytes:.0f} MB with the lengths",
            lightbinpack=f"{theirs_for_many:.2f} s",
            target="In step (at most 15 times); under 500 MB",
            met=ours_for_many <= 15 * ours and megabytes < 500,
        ),
        _line("A thousand examples", f"{small[0] * 1000:.2f} ms", lightbinpack=f"{small[1] * 1000:.2f} ms"),
        _line("A million of 100,000 lengths, at 131,072", f"{distinct[0]:.2f} s", lightbinpack=f"{distinct[1]:.2f} s"),
    ]


def _sampler() -> str:
    lengths = chat_lengths(100_000)
    sampler = TokenBudgetSampler(lengths, MAX_TOKENS)
    first = list(sampler)
    sampler.set_epoch(1)
    again = len({*map(frozenset, first)} & {*map(frozenset, sampler)}) / len(first)
    padding = padding_share(first, lengths)
    return _line(
        f"Padding in `TokenBudgetSampler`'s batches of {MAX_TOKENS:,} tokens, 100,000 examples",
        f"{padding:.2%}; {again:.1%} of batches recur",
        target="Under 1%, with other batches each epoch",
        met=padding < 0.01 and again < 0.01,
    )


def report() -> str:
    header = ["| Work | Ours | trl | lightbinpack | Target |", "|---" * 5 + "|"]
    return "\n".join([*header, *_tightness(), *_speed(), _sampler()])
