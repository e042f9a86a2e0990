"""Warning once of rows that teach a model nothing, since a loss of 0.0 raises no error."""

import functools
import operator
from collections.abc import Mapping

import numpy as np

from ..backends import Array
from ..columns.batch import Batch
from ..columns.conventions import IGNORED_LABEL, LOSS_MASKS
from ..columns.errors import has_warned, warn_once
from ..columns.ragged import Ragged

_AUDIT = "collatekit.audit(dataset, collator) finds all such rows."


def warn_of_masks(owner: object, batch: Batch, labels: Ragged | None) -> None:
    """`labels` are given for an objective in which chance has no part."""
    masks = [name for name in LOSS_MASKS if name in batch]
    if not (masks or (labels is not None and "labels" in batch)) or has_warned(owner, "masks"):
        return
    if labels is None:
        masks = [name for name in masks if batch.is_aligned(name)]
        if not masks:
            return
        rows = batch[masks[0]].rows
        targets = functools.reduce(operator.and_, (batch[name].values != 0 for name in masks))
    else:
        rows, targets = labels.rows, labels.values != IGNORED_LABEL
    lost = (rows.sum(targets) == 0) & (rows.lengths > 0)
    if lost.any():
        causes = {
            "assistant_masks": "the chat template has no {% generation %} marks",
            "completion_mask": "its answer is empty, or was cut off when it was tokenized",
        }
        cause = next((causes[name] for name in reversed(masks)), "its answer was cut off when it was tokenized")
        columns = " and ".join(masks or ["labels"])
        warn_once(
            owner, f"Row {_row(batch, lost)} has no target, by its {columns}. Most likely {cause}. {_AUDIT}", "masks"
        )


def warn_of_truncation(owner: object, batch: Batch, whole: Mapping[str, Ragged], cut: Mapping[str, Ragged]) -> None:
    name, ignored = ("labels", IGNORED_LABEL) if "labels" in whole else ("completion_mask", 0)
    if name in whole and whole[name].values.ndim == 1 and not has_warned(owner, "truncation"):
        before, after = (columns[name].like(columns[name].values != ignored).sum() for columns in (whole, cut))
        if (lost := (before > 0) & (after == 0)).any():
            message = (
                f"Row {_row(batch, lost)} has no target left once it is cut to max_length. Most likely its prompt "
                f'fills that: raise max_length, or set tokenizer.truncation_side = "left". {_AUDIT}'
            )
            warn_once(owner, message, "truncation")


def _row(batch: Batch, lost: Array) -> int:
    example = int(lost.argmax()) % len(batch[batch.main])
    return example if batch.packing is None else int(np.searchsorted(np.cumsum(batch.packing.counts), example, "right"))
