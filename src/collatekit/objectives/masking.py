"""Masked language modeling: select tokens or words, then hide, swap or keep each selected token."""

from typing import NamedTuple

import numpy as np

from ..backends import Array, ArrayOps, Native
from ..errors import check_probability
from ..randomness.draws import Draws, TokenDraws
from ..rows.conventions import IGNORED_LABEL
from ..rows.ragged import Rows
from .vocabulary import Vocabulary

_ROUNDING = 1e-9


class Rates(NamedTuple):
    select: float
    hide: float
    swap: float

    @classmethod
    def checked(cls, select: object, hide: object, swap: object) -> "Rates":
        rates = cls(
            check_probability("mlm_probability", select),
            check_probability("mask_replace_prob", hide),
            check_probability("random_replace_prob", swap),
        )
        if rates.hide + rates.swap > 1 + _ROUNDING:
            raise ValueError(
                f"mask_replace_prob={hide} and random_replace_prob={swap} add up to more than 1, but both are "
                "shares of the masked tokens. Lower one of them."
            )
        return rates


def replace_tokens(
    ops: ArrayOps[Native],
    draws: TokenDraws[Native],
    ids: Native,
    selected: Native,
    rates: Rates,
    vocabulary: Vocabulary,
) -> Native:
    hidden, swapped = draws.actions(ids, rates.hide, rates.swap)
    inputs = ops.where(hidden & selected, ops.cast_like(vocabulary.mask_id, ids), ids)
    if swapped is None:
        return inputs
    swapped = swapped & selected
    return ops.where(swapped, draws.random_ids(ids, swapped, vocabulary.size, vocabulary.special), inputs)


def corrupt(
    ops: ArrayOps[Native],
    draws: TokenDraws[Native],
    ids: Native,
    selected: Native,
    rates: Rates,
    vocabulary: Vocabulary,
) -> tuple[Native, Native]:
    """The inputs and labels, in any framework and of any shape."""
    labels = ops.where(selected, ids, ops.cast_like(IGNORED_LABEL, ids))
    return replace_tokens(ops, draws, ids, selected, rates, vocabulary), labels


def select_words(
    draws: Draws, rows: Rows, ordinary: Array, starts: Array | None, probability: float, at_least: int
) -> Array:
    """Select among the `ordinary` tokens: words if `starts` marks their first tokens, and otherwise single tokens."""
    candidates = ordinary if starts is None else starts
    selected = draws.select(candidates, probability)
    if at_least:
        missing = at_least - rows.sum(selected)
        if (missing > 0).any():
            remaining = candidates & ~selected & rows.spread(missing > 0)
            selected = selected | rows.smallest(draws.priorities(selected), remaining, missing)
    return selected if starts is None else spread_over_words(selected, starts) & ordinary


def spread_over_words(selected: Array, starts: Array) -> Array:
    """Give every token the value of the word start at or before it."""
    edges = starts.nonzero()[0]
    spread = np.zeros(len(starts), bool)
    if len(edges):
        spread[edges[0] :] = selected[edges].repeat(np.append(edges[1:], len(starts)) - edges)
    return spread


def fill_budget(order: Array, sizes: Array, budget: int) -> Array:
    """Take words in the given order, passing over those that no longer fit, until `budget` tokens are taken."""
    taken = np.zeros(len(sizes), bool)
    while budget and len(order):
        fitting = int(np.searchsorted(sizes[order].cumsum(), budget, "right"))
        taken[order[:fitting]] = True
        budget -= int(sizes[order[:fitting]].sum())
        order = order[fitting:]
        order = order[sizes[order] <= budget]
    return taken
