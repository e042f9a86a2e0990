"""The causal collator, in the module that its pickles name. Other columns fare as they do in the padding collator."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._mirror.dtypes import for_backend, is_literal
from ..._mirror.padding.columns import Padder
from ..._mirror.padding.unpadded_columns import per_example_columns
from ..._mirror.released import ReleasedCollator, ReleasedSteps
from ..._mirror.subclassing.overrides import stock
from ...backends import Backend
from ...collators.batch import Batch, Value
from ...collators.causal import CausalLM
from ...collators.returned import Columns, refuse_left_behind
from ...collators.steps import in_our_dtype, length_limits
from ...layout.padded import Layout
from ...layout.square_masks import padded_squares
from ...layout.unpacking import take_square_masks
from ...rows.conventions import LABEL_COLUMNS, LOSS_MASKS, TOKENIZER_NOTES, holds_ids, pad_or_eos_id, usual_filler
from ...rows.stacking import fitted
from ...rows.table import Features, all_none
from ...rows.values import Column

if TYPE_CHECKING:
    from collatekit import BatchEncoding


class _CausalSteps(ReleasedSteps):
    """What this collator took over from the padding collator, and keeps for the programs that rely on it."""

    def read(self, features: Features) -> Batch:
        table = self.read_table(features, "input_ids")
        self._square_masks = take_square_masks(table)
        batch = self.read_batch(table)
        for name in TOKENIZER_NOTES:
            table.discard(name)
        table.require_all(self.owner)
        # Rows that came padded keep their padding and their width, unless an option sets another width.
        limit, width = length_limits(self.options)
        if self.options.padding_free or width or (limit is not None and max(batch["input_ids"].rows.sizes) > limit):
            batch.drop_padding()
        return batch

    def passed_back(self, returned: Mapping[str, Value]) -> Mapping[str, Column]:
        used = (*returned, "labels", *LOSS_MASKS)
        others = ((name, rows) for name, rows in self.batch.table.items() if name not in used)
        return {name: rows for name, rows in others if not (all_none(rows) and usual_filler(name, None) is not None)}

    def converted(self, arrays: dict[str, Any], columns: Columns, layout: Layout) -> dict[str, Any]:
        table, backend = self.batch.table, self.backend
        for name, value in arrays.items():
            if name not in table or name in ("input_ids", "labels") or not isinstance(value, np.ndarray):
                arrays[name] = in_our_dtype(name, value, backend)
            elif self.is_packed:
                arrays[name] = fitted(name, value.astype(np.int64) if holds_ids(name) else value, backend)
            else:
                arrays[name] = for_backend(name, value, backend, is_literal(table[name]) or name in LABEL_COLUMNS)
        if self._square_masks is not None:
            arrays["attention_mask"] = padded_squares(self._square_masks, layout, backend)
        if not columns.passed_back:
            return arrays
        if self.batch.padding_has_moved(layout):
            refuse_left_behind(self.batch, columns.passed_back, "the tokens move when their stored padding is dropped")
        if self.is_packed:
            return arrays | per_example_columns(columns.passed_back, backend)
        padder = Padder(layout, backend, pad_or_eos_id(self.options.tokenizer), self.fillers)
        return arrays | padder.pad_table(columns.passed_back, {})


@stock
@dataclass
class DataCollatorForCausalLM(ReleasedCollator, CausalLM):
    """Pads or packs rows for next-token prediction. It knows padding by its position, so a real EOS is always learned.

    The labels are the rows' `labels`, or else their ids. A label is -100 wherever `attention_mask`, `completion_mask`
    or `assistant_masks` is 0. The labels are not shifted, since the model does that.

    Args:
        tokenizer: It gives the pad token, or else EOS, and the sides to pad and to truncate on.
        ignore_token_ids: Tokens that are never scored, such as the placeholders of images.

    The other arguments are those of `Collator`. For packed rows, pass `model=model`.

    Example:
        >>> import collatekit
        >>> tokenizer = collatekit.PreTrainedTokenizerFast.from_pretrained("google-t5/t5-small")
        >>> rows = {"input_ids": [[5, 6, 1], [7, 1]], "completion_mask": [[0, 1, 1], [0, 1]]}
        >>> collatekit.DataCollatorForCausalLM(tokenizer)(rows)["labels"].tolist()
        [[-100, 6, 1], [-100, 1, -100]]
    """

    _collatekit_steps = _CausalSteps
    _collatekit_first_options = ("max_length", "pad_to_multiple_of", "padding_free", "pad_values")

    def _collatekit_batch(self, features: Features, backend: Backend) -> "BatchEncoding[Any]":
        return self._collate(features, backend)
