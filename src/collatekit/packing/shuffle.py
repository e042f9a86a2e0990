"""The orders of docs/plan-format.md. Only distinct keys are sorted, so every sorting algorithm agrees."""

import sys

import numpy as np

from ..backends import Array
from ..randomness.murmur import INTEGERS, derive_key

VERSION = 1

_EXAMPLES, _GROUPS = 1, 2
_FACTORS = (0xCC9E2D51, 0x85EBCA6B, 0xC2B2AE35, 0x1B873593)
_LOW, _HIGH = (0, 1) if sys.byteorder == "little" else (1, 0)
_BLOCK = 2**15  # words that stay in the cache through all rounds


class Permutation:
    """A bijection of the 32-bit words that works in place. Without a key it is the identity."""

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
    """One for the examples, and one for the rows or batches that they form."""
    examples, groups = (derive_key(INTEGERS, int(seed), int(epoch), VERSION, use) for use in (_EXAMPLES, _GROUPS))
    return Permutation(examples), Permutation(groups)


def sort_pairs(major: Array, minor: Array) -> tuple[Array, Array]:
    """Two arrays of words, sorted together. As one 64-bit key they sort several times as fast as `argsort` does."""
    pairs = np.empty((len(major), 2), np.uint32)
    pairs[:, _HIGH], pairs[:, _LOW] = major, minor
    pairs.view(np.uint64).reshape(-1).sort()
    return pairs[:, _HIGH], pairs[:, _LOW]


def longest_first(lengths: Array, ties: Permutation) -> Array:
    """The indices of unsigned lengths. The permuted index breaks ties, and gives the index back afterwards."""
    _, permuted = sort_pairs(~lengths, ties.apply(np.arange(len(lengths), dtype=np.uint32)))
    return ties.undo(permuted.copy())


def shuffled_range(count: int, permutation: Permutation) -> Array:
    permuted = permutation.apply(np.arange(count, dtype=np.uint32))
    permuted.sort()
    return permutation.undo(permuted)
