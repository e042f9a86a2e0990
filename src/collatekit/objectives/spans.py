"""T5's span corruption."""

import numpy as np

from ..backends import Array
from ..rows.ragged import Ragged, Rows


def noise_counts(lengths: Array, density: float, mean_span: float) -> tuple[Array, Array]:
    """The noise tokens and spans for rows of these lengths. The arithmetic is float64, and ties round to even."""
    noise = np.clip(np.rint(lengths * density), 1, lengths - 1)
    spans = np.clip(np.rint(noise / mean_span), 1, np.minimum(noise, lengths - noise))
    long_enough = lengths >= 2
    return noise.astype(np.int64) * long_enough, spans.astype(np.int64) * long_enough


def _run_lengths(priorities: Array, clean: Array, noise: Array, spans: Array) -> tuple[Array, Array]:
    """Split each row's clean tokens, and its noise, into `spans` runs by cutting at uniformly chosen gaps."""
    parts = Rows(np.stack([clean, noise], axis=1).ravel())
    gaps = np.ones(parts.total, bool)
    gaps[parts.firsts()] = False
    run_starts = np.flatnonzero(~gaps | parts.smallest(priorities, gaps, spans.repeat(2) - 1))
    lengths = np.diff(run_starts, append=parts.total)
    is_noise = parts.spread(np.arange(len(parts)) % 2 == 1)[run_starts]
    in_corrupted_row = parts.spread(spans.repeat(2) > 0)[run_starts]
    return lengths[~is_noise & in_corrupted_row], lengths[is_noise]


def corrupt_spans(
    priorities: Array, ids: Ragged, noise: Array, spans: Array, sentinels: Array, eos_id: int
) -> tuple[Array, Array]:
    """The inputs, with a sentinel for each span, and the labels, with each span after its sentinel."""
    clean = ids.lengths - noise
    clean_runs, noise_runs = _run_lengths(priorities, clean, noise, spans)
    by_row = Rows(spans)
    marks = sentinels[by_row.positions()]

    # Runs alternate and the last is noise, so each span ends where the runs up to it do.
    pairs = clean_runs + noise_runs
    uncorrupted_before = (ids.lengths * (spans == 0)).cumsum()
    span_starts = pairs.cumsum() - noise_runs + by_row.spread(uncorrupted_before)
    in_spans = Rows(noise_runs)
    noisy = in_spans.spread(span_starts) + in_spans.positions()

    inputs = ids.values.copy()
    inputs[span_starts] = marks
    kept = np.ones(len(inputs), bool)
    kept[noisy] = False
    kept[span_starts] = True
    labels = np.insert(ids.values[noisy], in_spans.starts, marks)
    inputs = np.insert(inputs[kept], (clean + spans).cumsum(), eos_id)
    return inputs, np.insert(labels, (noise + spans).cumsum(), eos_id)
