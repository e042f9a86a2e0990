"""How many tokens `group_by` would save, by keeping the examples together that a shuffle scatters over the batches."""

import collections

import numpy as np

from ..layout.shared import SHORTEST_PREFIX
from ..rows.ragged import Ragged

_MOST_BLOCKS = 2**16
_GROUPED_BATCH = 32  # A batch of grouped rows holds about this many examples, or more.


class ScatteredPrefixes:
    """Counts how many examples have each block of tokens. A block is known by a hash of the prefix that it ends.

    Of large data, only the blocks whose hash is a multiple of `_step` are kept, and each stands for that many.
    """

    def __init__(self) -> None:
        self._blocks: collections.Counter[int] = collections.Counter()
        self._step = 1
        self._examples = self._batches = self._tokens_in_no_block = 0

    def add(self, ids: Ragged, batches: int) -> None:
        positions = ids.positions()
        factors = np.random.default_rng(0).integers(2**63, size=ids.lengths.max(initial=0))
        sums = np.append(0, ((ids.values + 1) * factors[positions]).cumsum())  # They wrap round, as a hash may.
        ends = np.flatnonzero(positions % SHORTEST_PREFIX == SHORTEST_PREFIX - 1)
        hashes = (sums[ends + 1] - sums[ends - positions[ends]]) >> 16
        self._blocks.update(hashes[hashes % self._step == 0].tolist())
        while len(self._blocks) > _MOST_BLOCKS:
            self._step *= 2
            self._blocks = collections.Counter({key: n for key, n in self._blocks.items() if not key % self._step})
        self._examples, self._batches = self._examples + len(ids), self._batches + batches
        self._tokens_in_no_block += int((ids.lengths % SHORTEST_PREFIX).sum())

    def saving(self) -> float:
        """The share of the tokens that `unpad` computes in shuffled batches."""
        if not self._blocks:
            return 0
        counts = np.fromiter(self._blocks.values(), np.float64)
        # A block is computed once in each batch that has it.
        scattered = self._batches * (1 - (1 - 1 / self._batches) ** counts)
        together = np.ceil(counts / max(self._examples / self._batches, _GROUPED_BATCH))
        # What most examples have, such as the system prompt, needs no groups to be shared.
        saved = (scattered - together).clip(0)[2 * counts <= self._examples].sum()
        return float(saved / (scattered.sum() + self._tokens_in_no_block / (SHORTEST_PREFIX * self._step)))
