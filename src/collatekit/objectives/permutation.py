"""XLNet's permutation language modeling: spans to predict, and an order to predict them in."""

import numpy as np

from ..backends import Array
from ..randomness.draws import Draws
from ..rows.ragged import Rows

UNORDERED = -1


def draw_spans(draws: Draws, rows: Rows, probability: float, max_span: int) -> Array:
    """Walk each row in steps of span / probability tokens, with one span somewhere in each step."""
    chosen = np.zeros(rows.total, bool)
    for row, (start, end) in enumerate(zip(rows.starts.tolist(), rows.ends.tolist(), strict=True)):
        below, tokens, cursor = draws.row_integers(row), chosen[start:end], 0
        while cursor < len(tokens):
            span = 1 + below(max_span)
            step = int(span / probability)
            first = cursor + below(step - span + 1)
            tokens[first : first + span] = True
            cursor += step
    return chosen


def draw_ranks(draws: Draws, rows: Rows) -> Array:
    """Each token's place in the order. Both halves of a row share one shuffle, so that XLNet's memory cannot leak."""
    ranks = []
    for row, length in enumerate(rows.lengths.tolist()):
        half = draws.permutation(row, (length + 1) // 2)
        ranks.append(np.concatenate([half, half + len(half)])[:length])
    return np.concatenate(ranks).astype(np.int32)


def permutation_mask(ranks: Array, targets: Array) -> Array:
    """1 at `[row, i, j]` where token i may not see token j: j is a target that does not come before i."""
    hidden_from = np.where(targets, ranks, UNORDERED - 1)
    mask = np.empty((*ranks.shape, ranks.shape[1]), np.float32)
    np.less_equal(ranks[:, :, None], hidden_from[:, None, :], out=mask)
    return mask


def identity_mapping(count: int, width: int) -> Array:
    mapping = np.zeros((count, width * width), np.float32)
    mapping[:, :: width + 1] = 1
    return mapping.reshape(count, width, width)
