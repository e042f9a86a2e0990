"""Values that the model has no embedding, class or position for."""

from typing import TYPE_CHECKING

import numpy as np

from ..backends import Array
from ..rows.conventions import IGNORED_LABEL
from ..rows.ragged import Ragged

if TYPE_CHECKING:
    from .block import Block


def out_of_range(block: "Block") -> Array:
    """The places of the rows that have such a value. The model is never run on them."""
    subject, ids, own = block.subject, block.ids, block.own_labels
    is_bad = (ids.lengths > subject.position_limit) | _outside(ids, subject.id_limit, *subject.placeholder_ids)
    limit = subject.class_limit if block.objective in ("tokens", "classes") else subject.label_limit
    if block.has_labels.any():
        is_bad |= _outside(block.given_labels, limit, IGNORED_LABEL, *subject.placeholder_ids)
    if "token_type_ids" in block.keys:
        is_bad |= _outside(block.column("token_type_ids", 0), subject.limit("type_vocab_size"))
    if "position_ids" in block.keys:
        is_bad |= _outside(block.column("position_ids", 0), subject.limit("max_position_embeddings"))
    own_is_bad = _outside(own.labels, limit, IGNORED_LABEL)
    if block.objective == "seq2seq":
        own_is_bad |= block.decoder_targets.lengths > subject.limit("max_target_positions", "max_position_embeddings")
    return np.concatenate([block.owners[is_bad], own.owners[own_is_bad]])


def _outside(column: Ragged, limit: float, *allowed: int) -> Array:
    values = column.values
    if values.dtype.kind == "f":
        return np.zeros(len(column), bool)
    is_outside = (values < 0) | (values >= limit)
    for value in allowed:
        is_outside &= values != value
    return column.rows.sum(is_outside) > 0 if is_outside.any() else np.zeros(len(column), bool)
