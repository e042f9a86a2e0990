"""Where words start. Each finder marks the tokens that go on with the word before them."""

import numpy as np

from ..backends import Array
from ..columns.segments import Segments


def previous(values: Array) -> Array:
    """Each entry's predecessor. The first entry stands in for its own."""
    return np.concatenate([values[:1], values[:-1]])


def joined_by_offsets(offsets: Array) -> Array:
    """Tokens that touch in the text are one word."""
    return np.asarray(offsets[:, 0] == previous(offsets[:, 1]))


def joined_by_word_ids(word_ids: Array) -> Array:
    return np.asarray(word_ids == previous(word_ids))


def word_starts(joined: Array, ordinary: Array, rows: Segments) -> Array:
    """A word holds ordinary tokens alone, and stays within its row."""
    continues = joined & previous(ordinary)
    continues[rows.firsts()] = False
    return np.asarray(ordinary & ~continues)
