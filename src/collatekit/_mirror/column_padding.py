"""Padding a whole table: the ids, the columns that go with them, and whatever else the rows hold."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..backends import NUMPY, Array, Backend
from ..columns.conventions import LABEL_COLUMNS, POSITIONAL_FILLERS, usual_filler
from ..columns.errors import bad_length, bad_value
from ..columns.integer_lists import constant_bit
from ..columns.layout import Layout
from ..columns.reading import Ragged, check_aligned, read_ragged
from ..columns.stacking import is_text, row_lengths
from ..columns.table import all_none
from ..columns.values import leaves, to_python
from .dtypes import for_backend, literal_integer
from .unpadded_columns import stack_column, stack_loosely


class Padder(NamedTuple):
    layout: Layout
    backend: Backend
    pad_id: int | None
    pad_values: Mapping[str, Any]
    via_lists: bool = False  # see `stack_column`

    def pad_table(self, table: Mapping[str, Any], token_fillers: Mapping[str, Any]) -> dict[str, Any]:
        """Pad the columns in `token_fillers` as far as the ids, and the others as their names suggest."""
        batch = {}
        for name, rows in table.items():
            if name in token_fillers:
                if not all_none(rows):
                    batch[name] = self.token_column(name, rows, self.pad_values.get(name, token_fillers[name]))
            elif (column := self.other_column(name, rows)) is not None:
                batch[name] = column
        return batch

    def attention_mask(self) -> Array:
        return self.layout.filled.astype(literal_integer(self.backend))

    def token_column(self, name: str, rows: Any, filler: Any) -> Array:
        layout = self.layout
        bit = constant_bit(rows) if filler == 0 else None
        if bit is not None and list(map(len, rows)) == layout.lengths:
            return self.attention_mask() if bit else np.zeros(layout.shape, literal_integer(self.backend))
        values, lengths, _ = read_ragged(name, rows)
        if lengths != layout.lengths:
            # A mask may cover a prefix too, as in prompt tuning. It is then longer by the same amount in every row.
            surplus = lengths[0] - layout.lengths[0]
            if any(own - ids != surplus for own, ids in zip(lengths, layout.lengths, strict=True)):
                check_aligned(name, lengths, layout.lengths)
            layout = Layout(name, lengths, layout.width + surplus, layout.left)
        if not layout.is_full:
            if values.ndim > 1:
                fix = "Give each row one flat sequence or, for multiple choice, use DataCollatorForMultipleChoice."
                raise bad_value(name, 0, (lengths[0], *values.shape[1:]), "is its shape, which cannot be padded", fix)
            if values.dtype.kind == "b":
                values = values.astype(np.int64)  # upstream appends the integer 0
        return for_backend(name, layout.place(values, filler), self.backend, literal=True)

    def other_column(self, name: str, rows: Any) -> Any:
        """`None` for a column that is left out."""
        requested = name in self.pad_values
        if type(rows) is Ragged:
            return self._padded(name, rows, self.pad_values[name] if requested else usual_filler(name, self.pad_id))
        # NumPy programs rely on arrays of objects for whatever is ragged or no number.
        loose = self.backend is NUMPY and not requested and name not in LABEL_COLUMNS
        if all_none(rows) and not loose:
            return None
        lengths = row_lengths(rows)
        ragged = lengths is not None and len(set(lengths)) > 1
        if lengths is not None and not is_text(rows):
            positional = name in POSITIONAL_FILLERS
            follows_ids = (requested or positional) and lengths == self.layout.lengths
            if loose and follows_ids:
                follows_ids = not ragged and not self.layout.is_full and None not in leaves(to_python(rows))
            if follows_ids or (ragged and not loose):
                if positional:
                    check_aligned(name, lengths, self.layout.lengths)
                filler = self.pad_values[name] if requested else usual_filler(name, self.pad_id)
                if filler is None:
                    raise _unknown_filler(name, lengths)
                return self._padded(name, read_ragged(name, rows), filler)
        if loose:
            return stack_loosely(name, rows, via_lists=self.via_lists)
        stacked = stack_column(name, rows, self.backend, via_lists=self.via_lists)
        if self.backend.name == "pt" and self.backend.owns(stacked) and lengths != self.layout.lengths:
            # Upstream's `torch.tensor(rows)` reads a tensor of one value, such as a class label, as that value.
            return stacked.reshape(-1) if stacked.numel() == len(rows) else stacked
        return stacked

    def _padded(self, name: str, column: Ragged, filler: Any) -> Array:
        layout = self.layout
        if column.lengths != layout.lengths:
            layout = Layout(name, column.lengths, max(column.lengths), layout.left)
        literal = column.literal or self.via_lists or name in LABEL_COLUMNS
        return for_backend(name, layout.place(column.values, filler), self.backend, literal)


def _unknown_filler(name: str, lengths: list[int]) -> ValueError:
    row = next(index for index, length in enumerate(lengths) if length != lengths[0])
    fix = f"Say what to pad it with, as in pad_values={{{name!r}: 0}}, or remove the column."
    return bad_length(name, row, lengths[row], f"but row 0 has {lengths[0]}", fix)
