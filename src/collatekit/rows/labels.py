"""What labels and loss masks mean: which tokens are targets, and from where they are predicted."""

import functools
import re

import numpy as np

from ..backends import Array
from .conventions import IGNORED_LABEL, LOSS_MASKS
from .ragged import Ragged

# All of these are 0 where a token is no target. `loss_mask` may also hold weights, so it stays in the batch.
APPLIED_MASKS = (*LOSS_MASKS, "loss_mask")
_LIKE_A_LOSS_MASK = re.compile("(loss|label|target|train|assistant|completion|response|answer).*(?<!attention)_masks?$")


@functools.lru_cache(maxsize=256)
def looks_like_a_loss_mask(name: str) -> bool:
    return _LIKE_A_LOSS_MASK.search(str(name)) is not None


def are_own_ids(labels: Ragged, ids: Array) -> Array:
    """For each example, whether each label is -100 or its own token. Only a model that shifts them learns from such."""
    return np.logical_not(labels.rows.sum((labels.values != IGNORED_LABEL) & (labels.values != ids)))


def count_targets(is_target: Ragged, predicts_next: bool | None) -> Array:
    """For each example. Nothing stands before its first token, so a next-token model has no target there."""
    counts = is_target.sum()
    if predicts_next:
        counts[is_target.lengths > 0] -= is_target.values[is_target.rows.firsts()]
    return counts
