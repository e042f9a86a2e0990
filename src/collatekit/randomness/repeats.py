"""Noticing that examples come round again, in constant memory that all workers share."""

import numpy as np

from ..backends import Array

SLOTS = 8192
# `to_tf_dataset` probes a collator with 20 batches of one random row, and programs call it more than once.
_SINGLE_ROW_PATIENCE = 40


class RepeatWatch:
    """Each slot keeps the largest fingerprint that has fallen into it, which makes a uniform sample of any dataset.

    A larger one is surely new and an equal one surely a repeat. Many repeats with nothing new between them are a
    second pass; duplicate rows come mixed with new ones.
    """

    def __init__(self, slots: Array) -> None:
        self._slots = slots
        self._repeats: set[int] = set()
        self._calls = 0
        self._largest_batch = 0

    def comes_round(self, fingerprints: Array) -> bool:
        single = len(fingerprints) == 1
        if single:
            fingerprints = ~fingerprints  # kept apart, so that a probe does not make real batches look seen
        self._largest_batch = max(self._largest_batch, len(fingerprints))
        slots = (fingerprints % np.uint64(SLOTS)).astype(np.intp)
        known = self._slots[slots]
        if (fingerprints > known).any():
            np.maximum.at(self._slots, slots, fingerprints)
            self._repeats.clear()
            self._calls = 0
            return False
        self._repeats.update(fingerprints[fingerprints == known].tolist())
        self._calls += 1
        if single and self._calls <= _SINGLE_ROW_PATIENCE:
            return False
        sampled = int(np.count_nonzero(self._slots))
        # A large dataset has more chances for a streak of duplicates, so it needs a longer one.
        convincing = max(self._largest_batch, 4, sampled.bit_length() - 4)
        return len(self._repeats) >= max(2, min(convincing, sampled))
