"""A batch as checked columns, with one entry for each example and no padding."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeAlias, cast

import numpy as np

from ..backends import Array
from ..errors import TRAINER_DROPS_IT, bad_value
from ..layout.media import has_position_axes, is_media
from ..layout.padded import Layout
from ..layout.unpacking import take_attention_mask, take_packing
from ..rows.conventions import LOSS_MASKS, holds_ids, usual_filler
from ..rows.packed_rows import SeqLengths
from ..rows.ragged import Ragged, Rows
from ..rows.reading import check_aligned, read_flat, read_integers
from ..rows.stacking import stack_numbers
from ..rows.table import Table, all_none
from ..rows.values import Column, depth, is_opaque, is_sequence, row_lengths, to_integers, to_numbers, to_python
from .model_option import PackingOptions

# A ragged column, an array of one number for each example, or a list of text.
Value: TypeAlias = Ragged | Array | list[Any]


class Batch(Mapping[str, Any]):
    """The columns of some rows, as `Collator.transform` gets them. It maps names to columns, and you do not build one.

    A column of sequences is a `Ragged`, one of numbers is an array, and one of text is a list. Each has one entry for
    each example, and a row that came packed counts as several examples. Padding is gone from the ids, and from the
    columns that line up with them. A column is read and checked when you first ask for it. Only the mapping is
    public. The other members serve collatekit's own collators, and may change.

    Example:
        >>> import collatekit
        >>> class Peek(collatekit.Collator):
        ...     def transform(self, batch, random):
        ...         print(batch["input_ids"], batch["weight"])
        ...         return batch
        >>> tokenizer = collatekit.PreTrainedTokenizerFast.from_pretrained("google-t5/t5-small")
        >>> batch = Peek(tokenizer)([{"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0], "weight": 0.5}])
        Ragged([[5, 6]]) [0.5]
    """

    def __init__(
        self,
        table: Table,
        options: PackingOptions,
        main: str = "input_ids",
        unaligned: Collection[str] = (),
        texts: Mapping[str, Ragged] | None = None,
    ) -> None:
        """`texts` are columns of ids that were read already, and `main` is one of them."""
        ids = texts[main] if texts else Ragged(*read_integers(main, table.require(main)))
        self.table, self.main, self.main_ids, self.stored_lengths = table, main, ids, ids.rows.sizes
        self.stored_ids = ids.values
        self._pad_values = options.pad_values or {}
        self.kept: Array | None = None  # for each stored token, whether it is in `main_ids`
        self._aligned = dict.fromkeys(unaligned, False) | {main: True}
        if "labels" in table and (labels := table.take("labels")) is not None:
            table["labels"] = labels
        self.columns_read: dict[str, Value] = {main: ids, **(texts or {})}
        has_marks = main == "input_ids" and not texts  # Only then can the rows be padded or packed.
        present = take_attention_mask(table, self.stored_lengths) if has_marks else None
        self.padding = None if present is None else ~present  # for each token, whether the rows' own mask covers it
        self.planned_width, self.is_grouped, self.packing = None, False, None
        if has_marks and ("seq_lengths" in table or "position_ids" in table or table.gaps or table.late):
            self.planned_width, self.is_grouped = _planned(table)
            self.packing = take_packing(table, ids.rows, present, options.attention not in (None, "refused"))
        if self.packing is not None:
            self._cut(self.packing.present, self.packing.examples)
            counts, whole = self.packing.counts, [name for name in table if not self.is_aligned(name)]
            table.update({name: _per_example(name, table[name], counts) for name in whole})
            table.media = {name: _media_per_example(rows, counts) for name, rows in table.media.items()}
        self.names = None if options.id_column is None else take_names(table, options.id_column)

    def __getitem__(self, name: str) -> Any:
        if name not in self.columns_read:
            self.columns_read[name] = self._read(name, self.table.require(name))
        return self.columns_read[name]

    def __contains__(self, name: object) -> bool:
        return not all_none(rows) if (rows := self.table.get(cast(str, name))) is not None else name in self.table.gaps

    def __iter__(self) -> Iterator[str]:
        return iter([*(name for name, rows in self.table.items() if not all_none(rows)), *self.table.gaps])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def is_aligned(self, name: str) -> bool:
        """Whether the column has one entry for each token, and not by chance."""
        if name not in self._aligned:
            self._aligned[name] = self._lines_up(name, self.table.get(name))
        return self._aligned[name]

    def _lines_up(self, name: str, rows: Column | None) -> bool:
        if rows is None or row_lengths(rows) != self.stored_lengths or is_opaque(rows):
            return False
        if (
            len(set(self.stored_lengths)) == 1
            and depth(rows[0]) > 1
            and (is_media(name) or has_position_axes(name, rows, self.stored_lengths))
        ):
            return False  # Three channels or axes can stand beside three tokens.
        by_chance = self.packing is not None and self.packing.counts == self.stored_lengths  # examples of one token
        return not by_chance or usual_filler(name, 0) is not None

    def goes_with_ids(self, name: str) -> bool:
        """Whether a stored column has one entry for each token, and a value to pad it with."""
        has_filler = name in self._pad_values or usual_filler(name, 0) is not None
        return has_filler and self.main == "input_ids" and self.is_aligned(name)

    def aligned(self, name: str) -> Ragged:
        """A column that has to have one entry for each token, so that nothing about it needs to be found out."""
        if self._aligned.get(name) and isinstance(known := self.columns_read.get(name), Ragged):
            return known
        rows = self.table.require(name)
        if self.packing is not None and not self.is_aligned(name):
            raise bad_value(name, 0, rows[0], "has one entry for each example", "Give it one entry for each token.")
        values, lengths = _read_sequences(name, rows)
        if lengths != self.stored_lengths:
            check_aligned(name, lengths, self.stored_lengths)
        column = Ragged(values if self.kept is None else values[self.kept], self.main_ids.rows)
        self._aligned[name], self.columns_read[name] = True, column
        return column

    def optional_ids(self, name: str) -> Ragged | None:
        """Take another column of token ids out of the batch. A row may lack it, or hold `None`."""
        rows = self.table.take_optional(name, None)
        if type(rows) is list:
            rows = [[] if row is None else row for row in rows]
        return None if rows is None else Ragged(*read_integers(name, rows))

    def is_padded_left(self) -> bool:
        if self.padding is None:
            return False
        has_tokens = self.main_ids.rows.sum(~self.padding) > 0
        return bool(self.padding[self.main_ids.rows.starts[has_tokens]].any())

    def drop_padding(self) -> None:
        if self.padding is not None:
            self._cut(~self.padding, Rows(self.main_ids.rows.sum(~self.padding)))

    def padding_has_moved(self, layout: Layout) -> bool:
        """Whether stored padding was dropped, and the layout moves the tokens to other cells."""
        if self.kept is None:
            return False
        stored = Rows(self.stored_lengths)
        places = stored.spread(np.arange(len(stored)))[self.kept], stored.positions()[self.kept]
        return not np.array_equal(places, layout.filled.nonzero())

    def row_of(self, examples: Array) -> int:
        """The stored row that the first of the marked examples came from."""
        example = int(examples.argmax()) % len(self.main_ids)
        return example if self.packing is None else int(self.packing.row_numbers()[example])

    def _cut(self, kept: Array | None, rows: Rows) -> None:
        ids = self.main_ids.values
        self.kept, self.padding = kept, None
        self.main_ids = Ragged(ids if kept is None else ids[kept], rows)
        self.columns_read = {self.main: self.main_ids}

    def _read(self, name: str, rows: Column) -> Value:
        if is_opaque(rows):
            return list(to_python(rows))
        if not any(map(is_sequence, rows)):
            return stack_numbers(name, rows)
        inner = {np.shape(row[0]) for row in rows if is_sequence(row) and len(row)} if depth(rows[0]) > 1 else ()
        if len(inner) > 1 and () not in inner:
            return [to_numbers(name, index, row) for index, row in enumerate(rows)]  # ragged along a later axis
        return self.aligned(name) if self.is_aligned(name) else Ragged(*_read_sequences(name, rows))


def _read_sequences(name: str, rows: Column) -> tuple[Array, list[int]]:
    values, lengths = read_integers(name, rows) if name.endswith("input_ids") else read_flat(name, rows)
    return to_integers(name, values, lengths) if values.dtype.kind == "u" and holds_ids(name) else values, lengths


def _planned(table: Table) -> tuple[int | None, bool]:
    """The width that a `PackedDataset` packed these rows for, and whether it packed them by groups."""
    stated = table.get("seq_lengths", [row.get("seq_lengths") for row in table.source])
    ours = [row for row in stated if type(row) is SeqLengths]
    return max((row.width or 0 for row in ours), default=0) or None, any(row.is_grouped for row in ours)


def _per_example(name: str, rows: Column, counts: list[int]) -> list[object]:
    """In a packed row, a column without an entry for each token has one for each example, or one for the row."""
    if row_lengths(rows) == counts:
        return [entry for row in rows for entry in row]
    if name in (*LOSS_MASKS, "labels") and is_sequence(rows[0]):
        fix = "Give it one entry for each token, or one for each example."
        raise bad_value(name, 0, rows[0], "fits neither the ids nor the examples of the packed rows", fix)
    return [row for row, count in zip(rows, counts, strict=True) for _ in range(count)]


def _media_per_example(rows: list[object], counts: list[int]) -> list[object]:
    """A packed row has a list with an entry for each example, or one array that is joined already."""
    entries: list[object] = []
    for row, count in zip(rows, counts, strict=True):
        entries += row if type(row) is list and len(row) == count else [row, *[None] * (count - 1)]
    return entries


def take_names(table: Table, id_column: str | None) -> list[int | str] | None:
    """Remove `id_column` from the table, and return its values."""
    if id_column is None:
        return None
    table.refuse_gaps([id_column])
    if id_column not in table:
        raise ValueError(
            f"Column {id_column!r}, the id_column, is missing. Row 0 has only {list(table)}. {TRAINER_DROPS_IT}"
        )
    names = []
    for row, name in enumerate(to_python(table.pop(id_column))):
        if isinstance(name, bool) or not isinstance(name, (int, str, bytes)):
            raise bad_value(
                id_column, row, name, "cannot identify an example", "Give every row an integer or a string."
            )
        names.append(name.decode("utf-8", "surrogateescape") if isinstance(name, bytes) else name)
    return names
