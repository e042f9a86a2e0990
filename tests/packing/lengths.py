"""Lengths as real datasets have them, measures of a plan, and the rows that trl and lightbinpack need."""

import importlib
from collections.abc import Sequence, Sized
from typing import NamedTuple

import numpy as np

from collatekit.backends import Array
from collatekit.packing.plan import Plan, PlanKind

CAPACITY = 2048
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
    arrangement = Plan(lengths, CAPACITY, kind).arrange(0, 0)
    indices, counts = arrangement.values, arrangement.lengths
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
