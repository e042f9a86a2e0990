"""Where words start. Each finder marks the tokens that go on with the word before them."""

import numpy as np

from ..backends import Array
from ..errors import bad_length
from ..rows.ragged import Ragged, Rows


def previous(values: Array) -> Array:
    """Each entry's predecessor. The first entry stands in for its own."""
    return np.concatenate([values[:1], values[:-1]])


def joined_by_offsets(offsets: Array) -> Array:
    """Tokens that touch in the text are one word."""
    return np.asarray(offsets[:, 0] == previous(offsets[:, 1]))


def joined_by_word_ids(word_ids: Array) -> Array:
    return np.asarray(word_ids == previous(word_ids))


def word_starts(joined: Array, ordinary: Array, rows: Rows) -> Array:
    """A word holds ordinary tokens alone, and stays within its row."""
    continues = joined & previous(ordinary)
    continues[rows.firsts()] = False
    return np.asarray(ordinary & ~continues)


def label_tokens(name: str, labels: Ragged, word_ids: Ragged, every_token: bool, filler: object) -> Array:
    """One label for each token, from one for each word. A row may hold any stretch of its text's words."""
    words, rows = word_ids.values, word_ids.rows
    beyond = words >= rows.spread(labels.lengths)
    if beyond.any():
        row = int(rows.ends.searchsorted(beyond.argmax(), "right"))
        problem = f"but the row's word_ids go up to {words[beyond.argmax()]}"
        raise bad_length(name, row, int(labels.lengths[row]), problem, "Give the row one label for each word.")
    chosen = words >= 0 if every_token else word_starts(joined_by_word_ids(words), words >= 0, rows)
    spread = np.full((len(words), *labels.values.shape[1:]), filler, labels.values.dtype)
    spread[chosen] = labels.values[(words + rows.spread(labels.rows.starts))[chosen]]
    return spread
