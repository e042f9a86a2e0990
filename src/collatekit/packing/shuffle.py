"""The shuffles of docs/reference/plan-format.md. The sorted keys are distinct, so every sort gives one result."""

import numpy as np

from ..backends import Array
from ..randomness.murmur import INTEGERS, derive_key

VERSION = 1

_EXAMPLES, _GROUPS = 1, 2
_FACTORS = (0xCC9E2D51, 0x85EBCA6B, 0xC2B2AE35, 0x1B873593)
_BLOCK = 2**15  # This many words stay in the processor's cache through all rounds.


class Permutation:
    """Maps each 32-bit word to a different one, in place. Without a key, it changes nothing."""

    def __init__(self, key: tuple[int, int] | None = None) -> None:
        self._rounds = [] if key is None else list(zip(key * 2, _FACTORS, strict=True))

    def apply(self, words: Array) -> Array:
        for block in _blocks(words):
            for key, factor in self._rounds:
                block ^= np.uint32(key)
                block *= np.uint32(factor)
                block ^= block >> np.uint32(16)
        return words

    def undo(self, words: Array) -> Array:
        for block in _blocks(words):
            for key, factor in reversed(self._rounds):
                block ^= block >> np.uint32(16)
                block *= np.uint32(pow(factor, -1, 2**32))
                block ^= np.uint32(key)
        return words


def _blocks(words: Array) -> list[Array]:
    return [words[start : start + _BLOCK] for start in range(0, len(words), _BLOCK)]


def epoch_permutations(seed: int, epoch: int) -> tuple[Permutation, Permutation]:
    """The permutation of the examples, and the permutation of the rows or batches that they form."""
    examples, groups = (derive_key(INTEGERS, int(seed), int(epoch), VERSION, use) for use in (_EXAMPLES, _GROUPS))
    return Permutation(examples), Permutation(groups)


def sort_pairs(major: Array, minor: Array) -> tuple[Array, Array]:
    """Sort two arrays of 32-bit words together. One sort of 64-bit keys is several times as fast as `argsort`."""
    pairs = np.empty((len(major), 2), "<u4")  # In this byte order, the second word of a key is its high one.
    pairs[:, 1], pairs[:, 0] = major, minor
    pairs.view("<u8").reshape(-1).sort()
    return pairs[:, 1], pairs[:, 0]


def longest_first(lengths: Array, ties: Permutation) -> Array:
    """The indices of unsigned lengths, longest first. Equal lengths are in the order of their permuted indices."""
    _, permuted = sort_pairs(~lengths, ties.apply(np.arange(len(lengths), dtype=np.uint32)))
    return ties.undo(permuted.copy())
