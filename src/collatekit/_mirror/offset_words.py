"""The two whole-word helpers of upstream's language-modeling collator, for subclasses that call them."""

from typing import Any

import numpy as np

from ..backends import Array, to_numpy
from ..columns.conventions import NO_WORD
from ..columns.ragged import Rows
from ..objectives.words import joined_by_offsets, word_starts


def words_from_offsets(offsets: Array, special_tokens_mask: Array) -> tuple[Array, Array]:
    """Each token's word, counted from 1 in each row, and the tokens that start none."""
    ordinary = special_tokens_mask == 0
    rows = Rows([ordinary.shape[1]] * len(ordinary))
    starts = word_starts(joined_by_offsets(offsets.reshape(-1, 2)), ordinary.ravel(), rows).reshape(ordinary.shape)
    return np.where(ordinary, starts.cumsum(1), NO_WORD), ~starts


def widen_to_words(word_ids: Array, mask: Any) -> Array:
    """Every token of a word that has a token in `mask`."""
    rows = zip(word_ids, to_numpy(mask).astype(bool), strict=True)
    return np.array([np.isin(words, words[chosen]) & (words != NO_WORD) for words, chosen in rows])
