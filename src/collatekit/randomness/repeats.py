"""Noticing that examples come round again, in constant memory that all workers share."""

import numpy as np

from ..backends import Array
from ..rows.ragged import Ragged

_NEW_BATCHES, _REPEATED_BATCHES, _COUNTERS = range(3)
_SAMPLE = 8192
SLOTS = _COUNTERS + _SAMPLE
# If a program looks at one batch, each worker collates up to three. The first epoch then repeats those.
_PREFETCHED_BATCHES = 3
# `to_tf_dataset` probes a collator with 20 batches of one random row, and programs call it more than once.
_SINGLE_ROW_PATIENCE = 40


class RepeatWatch:
    """Each slot keeps the largest fingerprint that has fallen into it, which makes a uniform sample of any dataset.

    A larger one is surely new and an equal one surely a repeat. Many repeats with nothing new between them are a
    second pass; duplicate rows come mixed with new ones.
    """

    def __init__(self, slots: Array) -> None:
        self._counters, self._slots = slots[:_COUNTERS], slots[_COUNTERS:]
        self.saw_new = False
        self._repeats: set[int] = set()
        self._calls = 0
        self._largest_batch = 0

    def sees_second_pass(self, fingerprints: Array) -> bool:
        single = len(fingerprints) == 1
        if single:
            fingerprints = ~fingerprints  # kept apart, so that a probe does not make real batches look seen
        self._largest_batch = max(self._largest_batch, len(fingerprints))
        slots = (fingerprints % np.uint64(_SAMPLE)).astype(np.intp)
        known = self._slots[slots]
        if (fingerprints > known).any():
            np.maximum.at(self._slots, slots, fingerprints)
            self._repeats.clear()
            self._calls, self.saw_new = 0, True
            self._counters[:] = self._counters[_NEW_BATCHES] + 1, 0
            return False
        self._repeats.update(fingerprints[fingerprints == known].tolist())
        self._calls += 1
        self._counters[_REPEATED_BATCHES] += 1
        third_pass = self._counters[_REPEATED_BATCHES] > self._counters[_NEW_BATCHES]
        if self._calls <= _PREFETCHED_BATCHES and not third_pass:
            return False
        if single and self._calls <= _SINGLE_ROW_PATIENCE:
            return False
        sampled = int(np.count_nonzero(self._slots))
        # A large dataset has more chances for a streak of duplicates, so it needs a longer one.
        convincing = max(self._largest_batch, 4, sampled.bit_length() - 4)
        return len(self._repeats) >= max(2, min(convincing, sampled))


def rough_fingerprints(ids: Ragged, pad_id: int) -> Array:
    """64 bits for each row that has tokens, whatever their order and padding, at a fraction of the hash's cost."""
    mixed = (ids.values.astype(np.int64) - pad_id).view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(29)
    return np.compress(ids.lengths, ids.rows.sum(mixed, np.uint64) * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(8))
