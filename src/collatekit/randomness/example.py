"""`rng="example"`: draws that are a function of seed, epoch and example.

This is a stored format, specified in docs/reference/mask-format.md. A change to any number here is a new version.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Generic

import numpy as np

from ..backends import NUMPY_OPS, Array, ArrayOps, Native
from ..rows.ragged import Ragged, Rows
from .draws import Runs, TokenDraws
from .murmur import INTEGERS, derive_key, murmur, scramble

FORMAT_VERSION = 1

Names = Sequence[int | str]  # of the examples, from `id_column`


@functools.lru_cache(maxsize=16)
def _epoch_key(seed: int, epoch: int) -> tuple[int, int]:
    return derive_key(INTEGERS, seed, epoch, FORMAT_VERSION)


def _digest(name: int | str) -> bytes:
    text = f"i{name}" if isinstance(name, int) else f"s{name}"
    return hashlib.blake2s(text.encode("utf-8", "surrogateescape"), digest_size=8).digest()


class ExampleDraws(Generic[Native]):
    """Every token has two words of its own: the first selects it, and the second says what happens to it.

    `keys` are its example's, and `places` are its scrambled position in that example.
    """

    def __init__(self, ops: ArrayOps[Native], keys: tuple[Native, Native], places: Native, first: Native) -> None:
        self.ops, self._keys, self._places, self.first = ops, keys, places, first

    @classmethod
    def for_padded(
        cls, ops: ArrayOps[Native], seed: int, epoch: int | Native, ids: Native, real: Native
    ) -> "ExampleDraws[Native]":
        """For padded arrays of any framework. `real` marks the examples' tokens; `epoch` may be a traced scalar."""
        if isinstance(epoch, int):
            lanes = tuple(map(ops.word, _epoch_key(seed, epoch)))
        else:
            lanes = derive_key(ops, seed, ops.word(epoch, ids), ops.word(FORMAT_VERSION))
        ones = ops.word(real)
        places, tokens = scramble(ops, ops.wrap(ops.row_cumsum(ones) - ones)), scramble(ops, ops.word(ids))
        low, high = (ops.row_sum(murmur(ops, lane, places, tokens) * ones) for lane in lanes)
        return cls(ops, (low, high), places, murmur(ops, low, places, scramble(ops, high)))

    def _below(self, words: Native, probability: float) -> Native:
        bound = int(probability * 2**32)
        return words < self.ops.word(bound) if bound < 2**32 else words >= self.ops.word(0)

    def select(self, candidates: Native, probability: float) -> Native:
        return self._below(self.first, probability) & candidates

    def actions(self, like: Native, hide: float, swap: float) -> tuple[Native, Native | None]:
        self.second = murmur(self.ops, self._keys[1], self._places, scramble(self.ops, self._keys[0]))
        hidden = self._below(self.second, hide)
        return hidden, None if hide == 1 or swap == 0 else self._below(self.second, hide + swap) & ~hidden

    def random_ids(self, ids: Native, chosen: Native, size: int, special: Runs) -> Native:
        ops = self.ops
        ordinary = size - sum(min(end, size) - start for start, end in special if start < size)
        if ordinary < 1:
            raise ValueError("All tokens are special, so no random token can be drawn. Pass random_replace_prob=0.")
        drawn = ops.cast_like((self.first ^ self.second) % ops.word(ordinary), ids)
        for start, end in special:  # from "the n-th ordinary token" to its id
            drawn = ops.where(drawn >= start, drawn + (end - start), drawn)
        return drawn


@functools.lru_cache(maxsize=4)
def _scrambled_positions(size: int) -> Array:
    return np.asarray(scramble(NUMPY_OPS, np.arange(size, dtype=np.uint32)))


def scrambled_places(rows: Rows) -> Array:
    """Each token's position in its row, as the hash takes it."""
    lengths = rows.sizes
    table = _scrambled_positions(1 << max(lengths).bit_length())
    return np.concatenate([table[:length] for length in lengths])


def scrambled_names(names: Names) -> Array:
    """Two words for each."""
    return np.asarray(scramble(NUMPY_OPS, np.frombuffer(b"".join(map(_digest, names)), "<u4")))


def example_keys(seed: int, epoch: int, ids: Ragged, names: Names | None, places: Array | None = None) -> Array:
    """The two halves of each example's key, as two rows."""
    ops = NUMPY_OPS
    lanes = np.array(_epoch_key(seed, epoch), np.uint32)[:, None]  # One pass hashes with both halves of the key.
    if names is not None:
        words = scrambled_names(names)
        return np.asarray(murmur(ops, lanes, words[0::2], words[1::2]))
    places = scrambled_places(ids.rows) if places is None else places
    return ids.rows.sum(murmur(ops, lanes, places, scramble(ops, ops.word(ids.values))), np.uint32)


class RowDraws(ExampleDraws[Array]):
    """For NumPy arrays that hold the examples' tokens end to end."""

    def __init__(self, seed: int, epoch: int, ids: Ragged, names: Names | None) -> None:
        ops, rows = NUMPY_OPS, ids.rows
        places = scrambled_places(rows)
        self._rows, self.keys = rows, example_keys(seed, epoch, ids, names, places)
        low, high = self.keys
        first = murmur(ops, rows.spread(low), places, rows.spread(scramble(ops, high)))
        super().__init__(ops, (low, high), places, first)

    def narrowed(self, like: Array, indices: Array) -> TokenDraws[Array]:
        counts = indices.searchsorted(self._rows.ends) - indices.searchsorted(self._rows.starts)
        keys = self._keys[0].repeat(counts), self._keys[1].repeat(counts)
        return ExampleDraws(self.ops, keys, self._places[indices], self.first[indices])

    def priorities(self, like: Array) -> Array:
        return np.asarray(self.first)

    def permutation(self, row: int, size: int) -> Array:
        start = self._rows.starts[row]
        return np.argsort(self.first[start : start + size], kind="stable")

    def row_integers(self, row: int) -> Callable[[int], int]:
        places = _scrambled_positions(1 << int(2 * self._rows.lengths[row]).bit_length())
        low, high = (key[row : row + 1] for key in self._keys)
        words = iter(murmur(self.ops, high, places, scramble(self.ops, low)))
        return lambda bound: int(next(words)) % bound
