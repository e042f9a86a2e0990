"""Plans and the sampler, beside trl and lightbinpack. Times are processor time."""

import gc
import importlib
import time
import tracemalloc
from collections.abc import Callable, Sequence, Sized
from typing import NamedTuple

import numpy as np

from collatekit.backends import Array
from collatekit.packing.plan import Plan, PlanKind
from collatekit.packing.sampler import TokenBudgetSampler

CAPACITY, MAX_TOKENS, MILLION = 2048, 16_384, 1_000_000
ROWS_IN_A_STEP = 8


def chat_lengths(count: int) -> Array:
    lengths: Array = np.random.default_rng(0).lognormal(np.log(400), 0.9, count).astype(np.int64).clip(1, CAPACITY)
    return lengths


def two_tasks(count: int) -> tuple[Array, Array]:
    """The lengths of half chat and half a task of 20 to 60 tokens, and which examples are of the short task."""
    random = np.random.default_rng(1)
    is_short = random.permutation(count) < count // 2
    return np.where(is_short, random.integers(20, 61, count), chat_lengths(count)), is_short


class Mixing(NamedTuple):
    rows: int
    steps_without_a_task: float
    spread_of_examples: float  # the standard deviation of the examples in a step, divided by their mean


def mixing(lengths: Array, is_short: Array, kind: PlanKind) -> Mixing:
    """How evenly the full steps of one epoch see the two tasks."""
    indices, counts = Plan(lengths, CAPACITY, kind).arrange(0, 0).flat()
    steps = np.arange(len(counts)).repeat(counts) // ROWS_IN_A_STEP
    full_steps = len(counts) // ROWS_IN_A_STEP
    examples, short = np.bincount(steps)[:full_steps], np.bincount(steps, is_short[indices])[:full_steps]
    return Mixing(len(counts), float(np.mean((short == 0) | (short == examples))), examples.std() / examples.mean())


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
    """trl packs each 1,000 examples by themselves, so parts give the same rows in less memory."""
    return sum(trl_rows(trl_dataset(lengths[start : start + 50_000])) for start in range(0, len(lengths), 50_000))


def _shuffled_plan(lengths: Array, capacity: int = CAPACITY, kind: PlanKind = "tight") -> object:
    return Plan(lengths, capacity, kind).arrange(0, 0).flat()


def best_seconds(work: Callable[[], object], rounds: int = 5) -> float:
    """The best round. The garbage collector is off, because its passes would slow only a peer that returns lists."""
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


def seconds_in_turns(works: Sequence[Callable[[], object]], rounds: int) -> Array:
    """One row for each round. A turn is the better of two calls, as the first may have to get new memory."""
    return np.array([[best_seconds(work, 2) for work in works] for _ in range(rounds)])


def with_range(ratios: Array) -> str:
    return f"{np.median(ratios):.1f} ({ratios.min():.1f} to {ratios.max():.1f})"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _rows() -> str:
    cases = {
        "Chat": chat_lengths(MILLION),
        "Half chat, half 20 to 60": two_tasks(MILLION)[0],
        "Uniform in 513 to 1,024": np.random.default_rng(0).integers(513, 1025, MILLION),
    }
    lines = []
    for name, lengths in cases.items():
        counts = [len(Plan(lengths, CAPACITY)), len(Plan(lengths, CAPACITY, "mixed"))]
        counts += [_trl_rows_in_parts(lengths), lightbinpack_rows(lengths.tolist())]
        least = -(-int(lengths.sum()) // CAPACITY)
        lines.append([name, *(f"{count / least - 1:.3%}" for count in counts)])
    subject = "Rows above `ceil(tokens / capacity)`, a million examples"
    return table([subject, '`"tight"`', '`"mixed"`', "trl", "lightbinpack"], lines)


def _mixing() -> str:
    lengths, is_short = two_tasks(100_000)
    tight, mixed = mixing(lengths, is_short, "tight"), mixing(lengths, is_short, "mixed")
    return table(
        [
            f"Half chat and half 20 to 60 tokens, 100,000 examples, {ROWS_IN_A_STEP} rows a step",
            '`"tight"`',
            '`"mixed"`',
        ],
        [
            ["Steps that lack a task", f"{tight.steps_without_a_task:.1%}", f"{mixed.steps_without_a_task:.1%}"],
            [
                "Standard deviation of the examples in a step, as a share of the mean",
                *(f"{one.spread_of_examples:.0%}" for one in (tight, mixed)),
            ],
            ["Rows", f"{tight.rows:,}", f"{mixed.rows:,}, {mixed.rows / tight.rows - 1:.2%} more"],
        ],
    )


def _speed_of(name: str, lengths: Array, capacity: int = CAPACITY, rounds: int = 5) -> list[str]:
    """Each side gets the form of lengths that it reads fastest."""
    listed = lengths.tolist()
    works = [
        lambda: _shuffled_plan(lengths, capacity),
        lambda: _shuffled_plan(lengths, capacity, "mixed"),
        lambda: lightbinpack_rows(listed, capacity),
    ]
    tight, mixed, peer = seconds_in_turns(works, rounds).T
    return [name, f"{np.median(tight) * 1000:,.1f} ms", with_range(mixed / tight), with_range(peer / tight)]


def _speed() -> str:
    lines = [
        _speed_of("A thousand chat lengths", chat_lengths(1000)),
        _speed_of("A million", chat_lengths(MILLION)),
        _speed_of("Ten million", chat_lengths(10 * MILLION), rounds=2),
        _speed_of("A million, half chat and half 20 to 60", two_tasks(MILLION)[0]),
        _speed_of(
            "A million of 100,000 lengths, at 131,072", np.random.default_rng(0).integers(1, 100_001, MILLION), 2**17, 2
        ),
    ]
    header = ["A shuffled plan", '`"tight"`', '`"mixed"`, times as long', "lightbinpack, times as long"]
    # Most of our time is NumPy's sort, which is several times as slow where NumPy has no vector code for it.
    vectors = ", ".join(np.show_config("dicts")["SIMD Extensions"].get("found", [])) or "none"
    return (
        f"{table(header, lines)}\n\nRatios are medians, with their range. NumPy's extra vector instructions: {vectors}."
    )


def _peak_megabytes(kind: PlanKind) -> float:
    lengths = chat_lengths(10 * MILLION)
    tracemalloc.start()
    _shuffled_plan(lengths, kind=kind)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return (peak + lengths.nbytes) / 1e6


def _memory() -> str:
    tight, mixed = _peak_megabytes("tight"), _peak_megabytes("mixed")
    return f'Peak memory for ten million, with the lengths: {tight:.0f} MB for `"tight"`, {mixed:.0f} MB for `"mixed"`.'


def _sampler() -> str:
    lengths = chat_lengths(100_000)
    sampler = TokenBudgetSampler(lengths, MAX_TOKENS)
    first = list(sampler)
    sampler.set_epoch(1)
    again = len({*map(frozenset, first)} & {*map(frozenset, sampler)}) / len(first)
    return (
        f"`TokenBudgetSampler`, 100,000 examples in batches of {MAX_TOKENS:,} tokens: "
        f"{padding_share(first, lengths):.2%} is padding, and {again:.1%} of the batches recur in the next epoch."
    )


def report() -> str:
    return "\n\n".join([_rows(), _mixing(), _speed(), _memory(), _sampler()])
