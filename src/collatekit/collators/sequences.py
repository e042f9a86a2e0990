"""Several texts in a row, such as a query with its positives and negatives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..backends import Backend
from ..errors import FOR_PACKED_ROWS, bad_value
from ..layout.padded import ExtraSize, pads_left
from ..layout.unpacking import find_packing, take_text
from ..randomness.named import Random
from ..rows.conventions import mask_name
from ..rows.ragged import Ragged
from ..rows.table import Table
from ..rows.values import Column, ListColumn, depth, is_sequence
from .base import Collator
from .batch import Batch
from .placing import Layouts, in_our_dtype
from .preparing import Steps, cutter, truncates_left
from .returned import Columns, one_for_each_example, returned_ids, stacked

if TYPE_CHECKING:
    from collatekit import BatchEncoding


class _SequenceSteps(Steps):
    """Each text has a width and a mask of its own, and there is no column of `input_ids` that others follow."""

    options: "DataCollatorForSequences"

    def __init__(self, collator: "DataCollatorForSequences", backend: Backend) -> None:
        super().__init__(collator, backend)
        self.main = collator.columns[0]
        if collator.padding_free:
            raise ValueError("DataCollatorForSequences cannot put its texts into one flat row. Leave padding_free out.")

    def batch_of(self, table: Table) -> Batch:
        names = self.options.columns
        if "input_ids" in table and not _is_nested(table["input_ids"]):
            packing = find_packing(table)
            if packing is not None and max(packing.counts) > 1:
                raise ValueError(f"DataCollatorForSequences cannot keep packed examples apart. {FOR_PACKED_ROWS}")
        self._count = len(table.require(names[0]))
        self._nested = {name for name in names if _is_nested(table.require(name))}
        texts = {
            name: _take_sequences(table, name) if name in self._nested else take_text(table, name) for name in names
        }
        batch = Batch(table, self.options, self.main, list(table), texts)  # No other column lines up with them.
        table.refuse_gaps()
        return batch

    def transform(self, batch: Batch) -> Columns:
        first = batch[self.options.columns[0]]
        by_row = Ragged(first.values, first.lengths.reshape(self._count, -1).sum(1))
        self.random = Random(by_row, (self.options, batch.names, self.backend))
        returned, method = self.options.transform(batch, self.random), f"{type(self.owner).__name__}.transform"
        columns = Columns({}, {name: returned_ids(method, returned, name) for name in self.options.columns}, {})
        for name, column in returned.items():
            if name in columns.own_width:
                if len(column) % self._count or (name not in self._nested and len(column) != self._count):
                    raise ValueError(f"{method} returned {len(column)} rows of {name!r}. Return {len(batch[name])}.")
            elif isinstance(column, Ragged):
                columns.per_example[name] = column
            else:
                columns.per_example[name] = one_for_each_example(method, name, column, {self._count})
        return columns

    def truncate(self, columns: Columns) -> Columns:
        if (limit := self.limit) is None:
            return columns
        texts, left = columns.own_width.items(), truncates_left(self.tokenizer)
        return columns._replace(own_width={name: cutter(text.rows, limit, left)(text) for name, text in texts})

    def lay_out(self, columns: Columns) -> tuple[Columns, Layouts]:
        texts, left = columns.own_width.items(), pads_left(getattr(self.tokenizer, "padding_side", "right"))
        return columns, {name: self.layout(name, text.rows, None, left, ExtraSize(1)) for name, text in texts}

    def emit(self, columns: Columns, layouts: Layouts) -> "BatchEncoding":
        arrays = {}
        for name, text in columns.own_width.items():
            layout, mask = layouts[name], mask_name(name)
            shape = (self._count, len(text) // self._count, layout.width) if name in self._nested else layout.shape
            arrays[name] = self.placed(name, text, layout, holds_tokens=True).reshape(shape)
            arrays[mask] = layout.attention_mask(np.int64, self.fillers, mask).reshape(shape)
        others = {name: stacked(name, value, self.fillers, None) for name, value in columns.per_example.items()}
        converted = {name: in_our_dtype(name, value, self.backend) for name, value in (arrays | others).items()}
        return self.delivered(converted, one_row=True)


@dataclass
class DataCollatorForSequences(Collator):
    """Pads several texts in each row, such as a query with its positives and negatives, each to its own width.

    Each text gets its own mask: `query_attention_mask` for `query_input_ids`, `query_ids` or `query`. A column with a
    list of sequences in each row gives (rows, most sequences, width), and the mask is 0 for those that a row lacks.
    A subclass's `transform` gets such a column as one `Ragged`, with that many sequences for each row.

    Args:
        tokenizer: It gives the pad token, and the sides to pad and to truncate on.
        columns: The names of the columns that hold token ids.

    The other arguments are those of `Collator`. This collator does not pack.

    Example:
        >>> import collatekit
        >>> tokenizer = collatekit.PreTrainedTokenizerFast.from_pretrained("google-t5/t5-small")
        >>> collator = collatekit.DataCollatorForSequences(tokenizer, ["query_ids", "answer_ids"])
        >>> batch = collator([{"query_ids": [5, 6], "answer_ids": [7]}, {"query_ids": [8], "answer_ids": [9]}])
        >>> batch["query_ids"].tolist(), batch["query_attention_mask"].tolist()
        ([[5, 6], [8, 0]], [[1, 1], [1, 0]])
    """

    columns: Sequence[str]

    _collatekit_steps = _SequenceSteps

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.columns, str) or len({*map(mask_name, self.columns)}) < max(len(self.columns), 1):
            raise ValueError(f"columns={self.columns!r} must be a list of different names, such as ['query_ids'].")


def _is_nested(rows: Column) -> bool:
    return type(rows) is not ListColumn and any(depth(row) > 1 for row in rows)


def _take_sequences(table: Table, name: str) -> Ragged:
    """All sequences of a nested column, with empty ones where a row has fewer than the others."""
    most = max(len(row) for row in table[name] if is_sequence(row))
    flat = Table()
    for column, rows in ((name, table[name]), (mask_name(name), table.take(mask_name(name)))):
        sequences: list[object] = []
        for index, row in enumerate(() if rows is None else rows):
            if not is_sequence(row) or (len(row) and depth(row) < 2):
                problem = "is not a list of sequences, but other rows have such lists"
                raise bad_value(column, index, row, problem, "Put it in a list, or give [] for none.")
            sequences += [*row, *[[]] * (most - len(row))]
        flat.update({} if rows is None else {column: sequences})
    try:
        return take_text(flat, name)
    except ValueError as error:
        raise ValueError(f"{error} That row number counts {most} sequences for each of your rows.") from None
