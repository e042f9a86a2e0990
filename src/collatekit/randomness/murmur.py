"""Austin Appleby's MurmurHash3 (x86, 32 bits) of a few whole words, on the words of any framework."""

from ..backends import Ops, Words
from ..backends.interface import WORD_MASK


class _IntegerOps(Ops[int]):
    def word(self, value: int, like: int | None = None) -> int:
        return value & WORD_MASK


INTEGERS = _IntegerOps()


def _rotate(ops: Ops[Words], words: Words, bits: int) -> Words:
    """It may overwrite `words`."""
    left, right = ops.words(bits, 32 - bits)
    carried = ops.shift_right(words, right)
    words = ops.wrap(ops.shift_left(words, left))
    words |= carried
    return words


def scramble(ops: Ops[Words], word: Words) -> Words:
    """The part of the hash that depends on one word alone, so that several hashes can share it."""
    return ops.wrap(_rotate(ops, ops.wrap(word * ops.word(0xCC9E2D51)), 15) * ops.word(0x1B873593))


def murmur(ops: Ops[Words], seed: Words, *scrambled: Words) -> Words:
    """The hash of the scrambled words. The seed and the first word together have the shape of the result."""
    state, wrap, shift_right = seed, ops.wrap, ops.shift_right
    five, addend, first_factor, second_factor = ops.words(5, 0xE6546B64, 0x85EBCA6B, 0xC2B2AE35)
    thirteen, sixteen = ops.words(13, 16)
    for word in scrambled:
        state = _rotate(ops, state ^ word, 13)
        state *= five
        state += addend
        state = wrap(state)
    state ^= ops.word(4 * len(scrambled))
    for shift, factor in ((sixteen, first_factor), (thirteen, second_factor)):
        state ^= shift_right(state, shift)
        state *= factor
        state = wrap(state)
    state ^= shift_right(state, sixteen)
    return state


def derive_key(ops: Ops[Words], seed: int, *words: Words) -> tuple[Words, Words]:
    """64 bits from a 64-bit seed and further words."""
    message = [scramble(ops, word) for word in ops.words(seed, seed >> 32) + words]
    return murmur(ops, ops.word(1), *message), murmur(ops, ops.word(2), *message)
