from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ..._mirror.calls import OneAlgorithm, deliver, read_batch
from ..._mirror.column_padding import Padder
from ..._mirror.dtypes import for_backend
from ..._mirror.flat_row import pack
from ..._mirror.overrides import stock
from ..._mirror.pad_request import required_pad_id
from ..._mirror.tokenizer_padding import pads_on_left
from ...backends import Backend
from ...columns.container import convert_arrays, new_batch
from ...columns.conventions import IGNORED_LABEL, PadValues
from ...columns.errors import check_count
from ...columns.layout import Layout, Room, column_bytes, round_up
from ...columns.reading import Ragged
from ...columns.segments import Segments
from ...columns.table import Features, Table
from ...columns.tokens import TokenColumns, drop_padding, take_token_columns, truncate
from ...columns.values import to_integers

_LOSS_MASKS = ("completion_mask", "assistant_masks")


@stock
@dataclass
class DataCollatorForCausalLM(OneAlgorithm):
    """Next-token prediction that knows padding by its position, so that a real EOS is always learned.

    Labels are the supplied `labels` or else the ids, and -100 wherever `attention_mask`, `completion_mask` or
    `assistant_masks` is 0. Rows are cut to `max_length` on the tokenizer's `truncation_side`.
    """

    tokenizer: Any
    _: KW_ONLY
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    padding_free: bool = False
    return_tensors: str = "pt"
    pad_values: PadValues | None = None

    def _collatekit_batch(self, features: Features, backend: Backend) -> Any:
        table = read_batch(features)
        table.require("input_ids")
        for name in ("special_tokens_mask", "offset_mapping"):
            table.discard(name)
        table.require_all(self)
        columns = take_token_columns(table, ("attention_mask", "labels", *_LOSS_MASKS), self.pad_values or ())
        columns["labels"] = _labels(columns)
        limit = None if self.max_length is None else check_count("max_length", self.max_length)
        too_long = limit is not None and max(columns["input_ids"].lengths) > limit
        if too_long or self.padding_free:
            columns = drop_padding(columns)  # padding must not take the place of tokens
        if too_long and limit is not None:
            columns = truncate(columns, limit, getattr(self.tokenizer, "truncation_side", "right") == "left")
        if self.padding_free:
            labels = columns["labels"]
            labels.values[Segments(labels.lengths).firsts()] = IGNORED_LABEL
            return convert_arrays(new_batch(pack(columns, table, backend, self.pad_to_multiple_of)), backend)
        return deliver(new_batch(self._padded(columns, table, backend)), backend, table)

    def _padded(self, columns: TokenColumns, others: Table, backend: Backend) -> dict[str, Any]:
        ids = columns.pop("input_ids")
        width = round_up(max(ids.lengths), self.pad_to_multiple_of)
        layout = Layout(
            "input_ids",
            ids.lengths,
            width,
            pads_on_left(self.tokenizer),
            Room(len(columns) + 1, sum(map(column_bytes, others.values()))),
        )
        # Padding is never read or scored, so EOS serves where there is no pad token.
        filler = self.tokenizer.pad_token_id
        fillers = self.pad_values or {}
        filler = self.tokenizer.eos_token_id if filler is None else filler
        if filler is None and not layout.is_full:
            required_pad_id(self.tokenizer)
        attention = columns.pop("attention_mask", None)
        fixed = {
            "input_ids": layout.place(ids.values, fillers.get("input_ids", filler)),
            "attention_mask": layout.place(
                np.ones_like(ids.values) if attention is None else attention.values, fillers.get("attention_mask", 0)
            ),
            "labels": layout.place(columns.pop("labels").values, fillers.get("labels", IGNORED_LABEL)),
        }
        batch = {name: for_backend(name, array.astype(np.int64, copy=False), backend) for name, array in fixed.items()}
        return batch | Padder(layout, backend, filler, self.pad_values or {}).pad_table(columns | others, {})


def _labels(columns: TokenColumns) -> Ragged:
    values, lengths, _ = columns.get("labels", columns["input_ids"])
    labels = to_integers("labels", values, lengths).copy()
    masks = [columns.get("attention_mask"), *(columns.pop(name, None) for name in _LOSS_MASKS)]
    for mask in masks:
        if mask is not None:
            labels[mask.values == 0] = IGNORED_LABEL
    return Ragged(labels, lengths)
