"""Where pickles look for the causal collator. Columns beside its own fare as in the padding collator."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._mirror.column_padding import Padder
from ..._mirror.dtypes import for_backend, is_literal
from ..._mirror.overrides import stock
from ..._mirror.released import CallsByFramework
from ..._mirror.unpadded_columns import per_example_columns
from ...backends import Backend
from ...collators.arrangement import Arrangement, length_limits
from ...collators.base import converted
from ...collators.causal import CausalLM
from ...columns.conventions import LABEL_COLUMNS, LOSS_MASKS, TOKENIZER_NOTES, holds_ids, pad_or_eos_id, usual_filler
from ...columns.layout import column_bytes
from ...columns.square_masks import padded_squares, take_square_masks
from ...columns.stacking import fitted
from ...columns.table import Features, all_none, read_table

if TYPE_CHECKING:
    from collatekit import BatchEncoding


@stock
@dataclass
class DataCollatorForCausalLM(CallsByFramework, CausalLM):
    """Next-token prediction that knows padding by its position, so that a real EOS is always learned.

    Labels are the supplied `labels` or else the ids, and -100 wherever `attention_mask`, `completion_mask` or
    `assistant_masks` is 0 or the token is in `ignore_token_ids`. Its other options are those of `Collator`.
    """

    def _collate(self, features: Features, backend: Backend) -> "BatchEncoding[Any]":
        table = read_table(features, "input_ids", self.concat_columns)
        squares = take_square_masks(table)
        batch = self._batch(table)
        for name in TOKENIZER_NOTES:
            table.discard(name)
        table.require_all(self)
        limit, width = length_limits(self)
        if self.padding_free or width or (limit is not None and batch["input_ids"].lengths.max() > limit):
            batch.drop_padding()  # otherwise rows that came padded keep their width
        returned = self.transform(batch, self._random(batch, backend))
        others = {
            name: rows for name, rows in table.items() if name not in returned and name not in ("labels", *LOSS_MASKS)
        }
        others = {
            name: rows for name, rows in others.items() if not (all_none(rows) and usual_filler(name, None) is not None)
        }
        arranged = Arrangement(self, batch, returned, backend, sum(map(column_bytes, others.values())))

        columns = arranged.columns
        for name, value in columns.items():
            if name in table and name not in ("input_ids", "labels") and isinstance(value, np.ndarray):
                if arranged.is_packed:
                    columns[name] = fitted(name, value.astype(np.int64) if holds_ids(name) else value, backend)
                else:
                    columns[name] = for_backend(name, value, backend, is_literal(table[name]) or name in LABEL_COLUMNS)
            else:
                columns[name] = converted(name, value, backend)
        if squares is not None:
            columns["attention_mask"] = padded_squares(squares, arranged.layout, backend)
        if arranged.is_packed:
            columns |= per_example_columns(others, backend)
        elif others:
            padder = Padder(arranged.layout, backend, pad_or_eos_id(self.tokenizer), self.pad_values or {})
            columns |= padder.pad_table(others, {})
        return arranged.delivered(columns)
