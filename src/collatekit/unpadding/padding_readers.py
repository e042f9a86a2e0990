"""Heads and losses that read padding, as far as that shows before the call."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..backends import Array, Tensor
from ..models.config import text_config
from ..rows.conventions import IGNORED_LABEL
from .call import Call, StepAside
from .patch import Module

_PAD_RIGHT = 'Pad on the right, with tokenizer.padding_side = "right".'


def check_padding_is_unread(
    model: Module, body: Module, head_arguments: Mapping[str, Any], call: Call, causal: bool
) -> None:
    """Step aside if the result of this call depends on the hidden states at padding."""
    padding = ~call.present.reshape(call.shape)
    if not padding.any():
        return
    kinds = " ".join(kind.__name__ for kind in type(model).__mro__)
    if "start_positions" in head_arguments:
        reason = "the loss of a question-answering head takes a softmax over all cells, padding included"
        raise StepAside(reason, "Batch examples of similar length instead, with TokenBudgetSampler.")

    shifts = causal and "TokenClassification" not in kinds
    if (_scored_cells(head_arguments, call, shifts) & padding).any():
        advice = (
            "Give padding the label -100. After padding on the left, a causal model also needs it on the first token."
        )
        raise StepAside("the labels score cells of padding", advice)

    classifies = "SequenceClassification" in kinds or "MultipleChoice" in kinds
    if padding[:, 0].any() and (getattr(body, "pooler", None) is not None or (classifies and not causal)):
        raise StepAside("the model pools the first cell of each row, which is padding", _PAD_RIGHT)
    if classifies and causal and padding[np.arange(len(padding)), _pooled_columns(model, call)].any():
        advice = "Pass input_ids, and set model.config.pad_token_id to the id that the batch is padded with."
        raise StepAside("the head takes a cell of padding for the last token of its row", advice)
    summary = getattr(getattr(model, "sequence_summary", None), "summary_type", None)
    if summary == "mean" or (summary == "last" and padding[:, -1].any()):
        raise StepAside(f"the head's summary_type {summary!r} reads padding", 'Use summary_type="first".')


def _scored_cells(head_arguments: Mapping[str, Any], call: Call, shifts: bool) -> Array:
    name = "shift_labels" if "shift_labels" in head_arguments else "labels"
    labels: Tensor = head_arguments.get(name)
    # Labels of floats are those of whole rows, whose number may equal the width by chance.
    if not torch.is_tensor(labels) or labels.shape != call.shape or labels.is_floating_point():
        return np.zeros(call.shape, bool)
    scored: Array = labels.numpy(force=True) != IGNORED_LABEL
    if shifts and name == "labels":  # Most causal heads score the cell before a label, and BART's the cell itself.
        scored[:, :-1] |= scored[:, 1:].copy()
    return scored


def _pooled_columns(model: Module, call: Call) -> Array:
    """A causal classifier reads the last cell whose id is not the config's pad id."""
    pad_id, last = getattr(text_config(model.config), "pad_token_id", None), call.shape[1] - 1
    if pad_id is None or "input_ids" not in call.arguments:
        return np.full(call.shape[0], last)
    return np.asarray(((call.on_host("input_ids") != pad_id).reshape(call.shape) * np.arange(last + 1)).argmax(1))
