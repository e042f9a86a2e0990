"""Austin Appleby's MurmurHash3 (x86, 32 bits) of a few whole words, on the words of any framework."""

from ..backends import Ops, Tensor

Pair = tuple[Tensor, Tensor]

INTEGERS = Ops()


def scramble(ops: Ops, word: Tensor) -> Tensor:
    """The part of the hash that depends on one word alone, so that several hashes can share it."""
    return ops.wrap(ops.rotate(ops.wrap(word * ops.word(0xCC9E2D51)), 15) * ops.word(0x1B873593))


def murmur(ops: Ops, seed: Tensor, *scrambled: Tensor) -> Tensor:
    """The hash of the scrambled words. The seed and the first word together have the shape of the result."""
    state, wrap, shift_right = seed, ops.wrap, ops.shift_right
    five, addend, first_factor, second_factor = ops.words(5, 0xE6546B64, 0x85EBCA6B, 0xC2B2AE35)
    for word in scrambled:
        state = ops.rotate(state ^ word, 13)
        state *= five
        state += addend
        state = wrap(state)
    state ^= ops.word(4 * len(scrambled))
    for shift, factor in ((16, first_factor), (13, second_factor)):
        state ^= shift_right(state, shift)
        state *= factor
        state = wrap(state)
    state ^= shift_right(state, 16)
    return state


def derive_key(ops: Ops, seed: int, *words: Tensor) -> Pair:
    """64 bits from a 64-bit seed and further words."""
    message = [scramble(ops, word) for word in (ops.word(seed), ops.word(seed >> 32), *words)]
    return murmur(ops, ops.word(1), *message), murmur(ops, ops.word(2), *message)
