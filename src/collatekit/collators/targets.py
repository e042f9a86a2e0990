"""Examples without a target. Each only wastes its compute, but a batch of nothing else has no loss to learn from."""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..backends import Array
from ..errors import warn_once
from ..rehearsal import is_rehearsal
from ..rows.conventions import IGNORED_LABEL
from ..rows.labels import APPLIED_MASKS, count_targets
from ..rows.ragged import Ragged
from .batch import Batch

if TYPE_CHECKING:
    from collatekit import Collator

_WHY_NO_TARGET = {
    "assistant_masks": "The chat template probably has no {% generation %} marks. Use collatekit.tokenize_chats.",
    "labels": "Its answer was probably cut off when it was tokenized.",
}
_EMPTY_ANSWER = "Its answer is probably empty, or was cut off when it was tokenized."


def check_masks_leave_targets(collator: "Collator", batch: Batch, labels: Ragged) -> None:
    causes = [name for name in APPLIED_MASKS if name in batch.table and batch.is_aligned(name)]
    if collator.predicts_next and (causes or "labels" in batch.table):
        is_target: Array | None = labels.values != IGNORED_LABEL
    else:
        labels, is_target = batch.main_ids, _allowed_by_masks(batch)
    if is_target is not None and not (counts := labels.rows.sum(is_target)).all():
        causes = causes or ["labels"]
        why = f": its {' and '.join(causes)} leave no token to score. {_WHY_NO_TARGET.get(causes[-1], _EMPTY_ANSWER)}"
        _report(collator, batch, counts, labels.lengths, why, "masks")


def check_cut_leaves_targets(
    collator: "Collator",
    batch: Batch,
    whole: dict[str, Ragged],
    kept: dict[str, Ragged],
    cut: Callable[[Ragged], Ragged],
) -> None:
    """`kept` is what is left of the `whole` columns, and `cut` cuts another column likewise."""
    name, ignored = ("labels", IGNORED_LABEL) if "labels" in whole else ("completion_mask", 0)
    if name not in kept or kept[name].values.ndim != 1 or kept[name].rows.sum(kept[name].values != ignored).min() > 1:
        return
    by_chance = collator.predicts_next is False  # Chance chooses its labels, so only the masks count.
    is_target = _allowed_by_masks(batch) if by_chance else whole[name].values != ignored
    if is_target is None or (by_chance and batch.main_ids.rows.sizes != whole[name].rows.sizes):
        return
    targets = whole[name].like(is_target)
    if not (counts := count_targets(cut(targets), collator.predicts_next)).all():
        why = (
            " left after it is cut to max_length, probably because its prompt is that long. Raise max_length, or set "
            'tokenizer.truncation_side = "left".'
        )
        _report(collator, batch, counts, count_targets(targets, collator.predicts_next), why, "truncation")


def _allowed_by_masks(batch: Batch) -> Array | None:
    masks = [batch[name].values != 0 for name in APPLIED_MASKS if name in batch.table and batch.is_aligned(name)]
    return functools.reduce(operator.and_, masks) if masks else None


def _report(owner: object, batch: Batch, counts: Array, counts_before: Array, why: str, kind: str) -> None:
    lost = (counts == 0) & (counts_before > 0)
    if lost.any() and not is_rehearsal():  # `show` and the audit look at such rows.
        message = (
            f"Row {batch.row_of(lost)} has no target{why} collatekit.audit(dataset, collator) finds all such rows."
        )
        if not counts.any():
            raise ValueError(f"No row of this batch has a target, so its loss would be 0 or NaN. {message}")
        warn_once(owner, message, kind)
