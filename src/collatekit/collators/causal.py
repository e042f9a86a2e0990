"""Next-token prediction."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from ..backends import Array
from ..layout.padded import Layout
from ..layout.square_masks import padded_squares
from ..layout.unpacking import take_square_masks
from ..randomness.named import Random
from ..rows.conventions import IGNORED_LABEL, LOSS_MASKS, TOKENIZER_NOTES, usual_filler
from ..rows.labels import APPLIED_MASKS, looks_like_a_loss_mask
from ..rows.ragged import Ragged
from ..rows.table import Table, all_none
from ..rows.values import Column, to_integers
from .base import Collator
from .batch import Batch, Value
from .placing import Arrays, PlacingSteps, in_our_dtype
from .preparing import Steps
from .returned import Columns, refuse_left_behind

_MADE_ANEW = ("input_ids", "labels", *LOSS_MASKS, *TOKENIZER_NOTES)


class CausalSteps(Steps):
    """This collator can replace `DataCollatorWithPadding`, so it keeps stored padding and passes all columns on."""

    # It converts the rows' other columns as that collator does. The package names it, so the core need not import it.
    convert_stored: ClassVar[Callable[[PlacingSteps, Arrays, Mapping[str, Column], Layout], Arrays]]

    def batch_of(self, table: Table) -> Batch:
        self._square_masks = take_square_masks(table)
        self.batch = batch = Batch(table, self.options, "input_ids", self.options.own_width)
        for name in {*table, *table.gaps}.intersection(TOKENIZER_NOTES):
            table.discard(name)
        if table.gaps:
            table.refuse_gaps()
        if batch.padding is not None:  # It stays, with its width, unless an option or the model needs another layout.
            widest = max(batch.main_ids.rows.sizes)
            if self.options.padding_free or self.width or widest > (self.limit or widest):
                batch.drop_padding()
            elif batch.is_padded_left() and not self.may_pad_left(with_labels=True):
                batch.drop_padding()
                self.width = widest
        return batch

    def transform(self, batch: Batch) -> Columns:
        """The stored columns that the objective left out join the batch as they are."""
        columns = super().transform(batch)
        passed_back = {
            name: rows
            for name, rows in batch.table.items()
            if name not in _MADE_ANEW and name not in columns.aligned
            if name not in columns.per_example and name not in columns.own_width
            if not (all_none(rows) and usual_filler(name, None) is not None)
        }
        return columns._replace(passed_back=passed_back) if passed_back else columns

    def converted(self, arrays: Arrays, columns: Columns, layout: Layout) -> Arrays:
        stored: Arrays = {}
        for name, value in arrays.items():
            if name in self.batch.table and name not in ("input_ids", "labels") and isinstance(value, np.ndarray):
                stored[name] = value
            else:
                arrays[name] = in_our_dtype(name, value, self.backend)
        if self._square_masks is not None:
            arrays["attention_mask"] = padded_squares(self._square_masks, layout, self.backend)
        if columns.passed_back and self.batch.padding_has_moved(layout):
            refuse_left_behind(self.batch, columns.passed_back, "the tokens move when their stored padding is dropped")
        if stored or columns.passed_back:
            arrays |= CausalSteps.convert_stored(self, stored, columns.passed_back, layout)
        return arrays


@dataclass
class DataCollatorForCausalLM(Collator):
    """Pads or packs rows for next-token prediction. It knows padding by its position, so a real EOS is always learned.

    The labels are the rows' `labels`, or else their ids. A label is -100 wherever `attention_mask`, `completion_mask`,
    `assistant_masks` or `loss_mask` is 0. The labels are not shifted, since the model does that.

    Args:
        tokenizer: It gives the pad token, or else EOS, and the side to truncate on. Padding goes on the left only if
            the tokenizer says so and `model` has shown that it obeys position ids. With the processor of a
            vision-language model, rows may have `images` or that processor's outputs. Placeholders are never scored.
        ignore_token_ids: Tokens that are never scored, such as the placeholders of images.

    The other arguments are those of `Collator`. For packed rows, pass `model=model`.

    Example:
        >>> import collatekit
        >>> tokenizer = collatekit.PreTrainedTokenizerFast.from_pretrained("google-t5/t5-small")
        >>> rows = {"input_ids": [[5, 6, 1], [7, 1]], "completion_mask": [[0, 1, 1], [0, 1]]}
        >>> collatekit.DataCollatorForCausalLM(tokenizer)(rows)["labels"].tolist()
        [[-100, 6, 1], [-100, 1, -100]]
    """

    _: KW_ONLY
    ignore_token_ids: Sequence[int] | None = None

    predicts_next = True
    _collatekit_steps: ClassVar[type[Steps]] = CausalSteps

    def transform(self, batch: Batch, random: Random) -> dict[str, Value]:
        ids = batch.main_ids
        columns: dict[str, Ragged] = {"input_ids": ids}
        ignored, labels = [], ids.values
        for name in batch:
            if name in APPLIED_MASKS:
                ignored.append(batch.aligned(name).values == 0)
            if name == "labels":
                labels, columns[name] = batch.aligned(name).values, ids  # It keeps its place among the columns.
            elif name not in _MADE_ANEW and batch.goes_with_ids(name):
                columns[name] = batch[name]
        if labels.dtype != np.int64:
            labels = to_integers("labels", labels, ids.rows.sizes)
        if batch.padding is not None:
            ignored.append(batch.padding)
            columns["attention_mask"] = ids.like((~batch.padding).astype(np.int64))
        if self.ignore_token_ids is not None:
            ignored.append(np.isin(ids.values, list(self.ignore_token_ids)))
        if ignored:
            labels = np.where(functools.reduce(operator.or_, ignored), IGNORED_LABEL, labels)
        for name in filter(looks_like_a_loss_mask, columns):
            _check_is_applied(name, columns[name].values, labels)
        return {**columns, "labels": Ragged(labels, ids.rows)}


def _check_is_applied(name: str, mask: Array, labels: Array) -> None:
    if mask.ndim == 1 and ((mask == 0) & (labels != IGNORED_LABEL)).any():
        raise ValueError(
            f"Column {name!r} looks like a loss mask, but tokens would be scored where it is 0. If those tokens are no "
            "targets, rename it to 'completion_mask'. Otherwise remove it, or give it a name such as 'extra_mask'."
        )
