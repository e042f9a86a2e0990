"""Where to cut examples, longest first, into padded batches. The cuts depend on the histogram alone."""

import heapq

import numpy as np

from ..backends import Array
from .histogram import Histogram


def batch_offsets(widths: Histogram, max_tokens: int, world_size: int) -> Array:
    """The start of each batch, and the end of the last. The number of batches is a multiple of `world_size`."""
    starts: list[int] = []
    start = examples = 0
    for width, count in widths.items():
        examples += count
        size = max_tokens // width
        opened = range(start, examples, size)
        starts += opened
        start += len(opened) * size
    missing = -len(starts) % world_size
    if len(starts) + missing > examples:
        raise _too_few_examples(examples, len(starts), max_tokens, world_size)
    if missing:
        starts += _halving_cuts(np.array([*starts, examples]), missing)
    return np.sort(np.array([*starts, examples], np.int64))


def _halving_cuts(offsets: Array, count: int) -> list[int]:
    """Halve the batch with the most examples, `count` times."""
    batches = list(zip((-np.diff(offsets)).tolist(), offsets[:-1].tolist(), strict=True))
    heapq.heapify(batches)
    cuts = []
    for _ in range(count):
        negated_size, start = heapq.heappop(batches)
        half = -negated_size // 2
        heapq.heappush(batches, (-half, start))
        heapq.heappush(batches, (negated_size + half, start + half))
        cuts.append(start + half)
    return cuts


def _too_few_examples(examples: int, batches: int, max_tokens: int, world_size: int) -> ValueError:
    if examples < world_size:
        return ValueError(
            f"world_size={world_size} is more than the number of examples, {examples}, so a rank would get no batch. "
            "Use fewer ranks or more examples."
        )
    return ValueError(
        f"At max_tokens={max_tokens}, {examples:,} examples need {batches:,} batches, which world_size={world_size} "
        f"ranks cannot share equally. Raise max_tokens, or leave out {examples % world_size} of the examples."
    )
