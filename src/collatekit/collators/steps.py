"""The five steps from rows to a batch: read, transform, truncate, lay out and emit. `Collator._collate` calls them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..backends import Array, Backend, convert_arrays, new_batch
from ..errors import check_count
from ..layout.forms import Form, facts_of, left_padding_inputs, needs_one_row
from ..layout.limits import packed_inputs
from ..layout.media import has_position_axes, joined_media
from ..layout.padded import ExtraSize, Layout, PackedLayout, pads_left, round_up
from ..randomness.named import Keys, Random
from ..rows.conventions import IGNORED_LABEL, holds_ids, pad_or_eos_id, required_pad_id, usual_filler
from ..rows.ragged import Ragged, Rows
from ..rows.stacking import fitted
from ..rows.table import Features, Table, deliver, read_table, warn_dropped
from .batch import Batch, Value
from .returned import Columns, sort_columns, stacked, warn_of_rows_without_targets
from .truncation import truncate_columns

if TYPE_CHECKING:
    from collatekit import BatchEncoding, Collator

Layouts = dict[str, Layout]  # of the ids, and of each column that has its own width


def length_limits(options: "Collator") -> tuple[int | None, int | None]:
    """The most tokens that an example keeps, and the width that was asked for."""
    limit = None if options.max_length is None else check_count("max_length", options.max_length)
    padding: object = options.padding
    if padding is True or padding == "longest":
        return limit, None
    if padding != "max_length":
        raise ValueError(f'padding={padding!r} is unknown. Use True or "max_length". For none, pass padding_free=True.')
    if limit is None:
        raise ValueError('padding="max_length" needs a length to pad to. Pass max_length too.')
    if options.padding_free:
        raise ValueError(
            'padding_free=True cannot be used with padding="max_length". For one shape, use PackedDataset.'
        )
    return limit, limit


def expects_packed(attention: str | None) -> bool:
    return attention is not None and attention != "refused"


class Steps:
    """One call of a collator. The steps are no methods of the collator, whose names belong to its subclasses.

    `options` is the collator itself, unless only some of its attributes count as options.
    """

    batch: Batch

    def __init__(self, collator: "Collator", backend: Backend) -> None:
        self.owner: object = collator  # Each warning is given once for it.
        self.collator, self.options, self.backend = collator, self.options_of(collator), backend
        self._keys: Keys | None = None

    @classmethod
    def options_of(cls, collator: "Collator") -> "Collator":
        is_ours = "_collatekit_steps" in vars(type(collator))
        return collator if is_ours else cls.options_of_subclass(collator)

    @staticmethod
    def options_of_subclass(collator: "Collator") -> "Collator":
        return collator

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is not None and self._keys is not None:  # A refused batch leaves the generator as it was.
            self._keys.undo()

    # 1. Read.

    def read(self, features: Features) -> Batch:
        """The rows as checked columns, with one entry for each example and no padding."""
        batch = self.read_batch(self.read_table(features, self.options.main_column))
        batch.drop_padding()
        return batch

    def read_table(self, features: Features, main: str) -> Table:
        return read_table(features, main, self.options.concat_columns, self.options.pad_values)

    def read_batch(self, table: Table) -> Batch:
        options = self.options
        expected = expects_packed(options.attention)
        self.batch = Batch(table, options.main_column, options.id_column, options.own_width, expected)
        self.is_packed = bool(options.padding_free) or self.batch.packing is not None
        return self.batch

    # 2. Transform.

    def transform(self, batch: Batch) -> Columns:
        """The batch holds what `transform` returns, and the columns that `passed_back` adds."""
        returned = self.options.transform(batch, self.random(batch[batch.main]))
        columns = sort_columns(self.options, batch, returned, self.owner)
        if "labels" in columns.aligned:
            labels = columns.aligned["labels"] if self.options.predicts_next else None
            warn_of_rows_without_targets(self.owner, batch, labels)
        if batch.table.late:
            warn_dropped(self.owner, batch.table.late)
        return columns._replace(passed_back=passed) if (passed := self.passed_back(returned)) else columns

    def random(self, ids: Ragged) -> Random:
        self._keys = Keys(self.collator, self.options, self.batch.names, self.backend, self.collator._generator)
        return Random(ids, self._keys)

    def passed_back(self, returned: Mapping[str, Value]) -> Mapping[str, Any]:
        """The stored columns that `transform` left out, but that join the batch. Only the causal collator has any."""
        return {}

    # 3. Truncate.

    def truncate(self, columns: Columns) -> Columns:
        limit, self.width = length_limits(self.options)
        return columns if limit is None else truncate_columns(self.options, self.batch, columns, limit, self.owner)

    # 4. Lay out.

    def lay_out(self, columns: Columns) -> tuple[Columns, Layouts]:
        """Where each token goes. A packed batch has no place for an empty example, so that leaves all columns."""
        counts = None
        if self.is_packed:
            columns, counts = self._packed_rows(columns)
        extra = ExtraSize(len(columns.aligned) - ("attention_mask" in columns.aligned), columns.other_bytes(self.width))
        layouts = {"input_ids": self.layout("input_ids", columns.ids.rows, counts, self.pads_left(), extra)}
        for name, column in columns.own_width.items():
            layouts[name] = self.layout(name, column.rows, counts, False, ExtraSize())
        return columns, layouts

    def _packed_rows(self, columns: Columns) -> tuple[Columns, list[int]]:
        """Also return how many examples each row of the batch gets."""
        attention, packing, lengths = self.options.attention, self.batch.packing, columns.ids.rows.sizes
        if isinstance(attention, Form) and attention.try_again is not None:
            attention.try_again(attention)
        self.is_flat = bool(self.options.padding_free) or needs_one_row(attention)
        counts = [len(lengths)] if packing is None or self.is_flat else packing.counts
        self.width = None if self.is_flat else self.width or self.batch.planned_width
        if all(lengths) or not any(lengths):
            return columns, counts
        has_tokens = columns.ids.lengths > 0
        return columns.of_examples(has_tokens), Rows(counts).sum(has_tokens).tolist()

    def pads_left(self) -> bool:
        return pads_left(getattr(self.options.tokenizer, "padding_side", "right"))

    def layout(self, name: str, examples: Rows, counts: list[int] | None, left: bool, extra: ExtraSize) -> Layout:
        multiple = self.options.pad_to_multiple_of
        if counts is not None:
            return PackedLayout(name, examples, counts, self.width, multiple, extra)
        return Layout(name, examples.sizes, round_up(self.width or max(examples.sizes), multiple), left, extra)

    # 5. Emit.

    def emit(self, columns: Columns, layouts: Layouts) -> "BatchEncoding[Any]":
        """The arrays that the layouts describe, with the inputs that say what each token may see."""
        self.fillers = {**self.options.fillers, **(self.options.pad_values or {})}
        layout, positions = layouts["input_ids"], self.batch.table.get("position_ids")
        if positions is not None and has_position_axes("position_ids", positions, layout.lengths):
            self.fillers.setdefault("position_ids", 0)  # They then get the order of axes that the model reads.
        arrays = self._token_arrays(columns, layout)
        for name, column in columns.own_width.items():
            arrays[name] = self.placed(name, column, own := layouts[name])
            if isinstance(own, PackedLayout):
                arrays |= {f"{name}_position_ids": own.positions(), f"{name}_segment_ids": own.segment_ids()}
        for name, value in columns.per_example.items():
            arrays[name] = stacked(name, value, self.fillers, None if self.is_packed else layout)
        if isinstance(layout, PackedLayout):
            arrays |= self._packed_inputs(layout)
        elif self.options.attention is not None and "position_ids" not in arrays:
            arrays |= left_padding_inputs(self.options.attention, _present(columns, layout), layout.left)
        one_row = not self.is_packed and layout.shape[0] == 1
        return self.delivered(self.converted(arrays, columns, layout), one_row, columns.copies)

    def _token_arrays(self, columns: Columns, layout: Layout) -> dict[str, Any]:
        aligned, replaced = columns.aligned, ("attention_mask", "position_ids") if self.is_packed else ()
        arrays = {"input_ids": self.placed("input_ids", columns.ids, layout)}
        if not self.is_packed and "attention_mask" not in aligned:
            arrays["attention_mask"] = layout.attention_mask(np.int64, self.fillers)
        for name, column in aligned.items():
            if name != "input_ids" and name not in replaced:
                arrays[name] = self.placed(name, column, layout)
        if "labels" in aligned and (self.is_packed or layout.left or "attention_mask" in aligned):
            self._ignore_first_labels(arrays["labels"], columns, layout)
        return arrays

    def placed(self, name: str, column: Ragged, layout: Layout, holds_tokens: bool = False) -> Array:
        if layout.is_full or name in self.fillers:
            return layout.place(column.values, self.fillers.get(name))
        if not holds_tokens and not name.endswith("input_ids"):
            return layout.place(column.values, usual_filler(name, None) or 0)
        pad_id = pad_or_eos_id(tokenizer := self.options.tokenizer)
        return layout.place(column.values, required_pad_id(tokenizer) if pad_id is None or pad_id < 0 else int(pad_id))

    def _ignore_first_labels(self, labels: Array, columns: Columns, layout: Layout) -> None:
        """A next-token label must not be predicted from another example, or from padding."""
        predicts_next, ids, given = self.options.predicts_next, columns.ids, columns.aligned["labels"].values
        if not predicts_next and (shifts := facts_of(self.options.attention).shifts_labels) is not None:
            predicts_next = predicts_next if shifts and predicts_next is None else shifts
        if predicts_next is False or labels.ndim != 2 or not labels.size:
            return
        chosen = True if predicts_next else ids.rows.sum((given != IGNORED_LABEL) & (given != ids.values)) == 0
        if isinstance(layout, PackedLayout):
            labels.put(layout.first_cells if chosen is True else np.compress(chosen, layout.first_cells), IGNORED_LABEL)
        else:
            firsts = _present(columns, layout).argmax(1)
            rows = np.flatnonzero(firsts * chosen)
            labels[rows, firsts[rows]] = IGNORED_LABEL

    def _packed_inputs(self, layout: PackedLayout) -> dict[str, Any]:
        options = self.options
        if self.batch.table.media and facts_of(options.attention).text_only:
            raise ValueError(
                "This model builds its own positions or masks for images, so rows with images cannot be packed. "
                "Pad instead: leave out padding_free and PackedDataset."
            )
        return packed_inputs(
            options.attention,
            layout,
            self.backend,
            owner=self.owner,
            is_flat=self.is_flat,
            predicts_next=options.predicts_next,
            start=check_count("position_ids_start", options.position_ids_start, least=0),
            with_seq_idx=options.return_seq_idx,
        )

    def converted(self, arrays: dict[str, Any], columns: Columns, layout: Layout) -> dict[str, Any]:
        return {name: in_our_dtype(name, value, self.backend) for name, value in arrays.items()}

    def delivered(self, arrays: dict[str, Any], one_row: bool, copies: int = 1) -> "BatchEncoding[Any]":
        """The batch in the backend's tensors. Images come once for each of the `copies` that a row has become."""
        batch, table = new_batch(arrays), self.batch.table
        batch = deliver(batch, self.backend, table) if one_row else convert_arrays(batch, self.backend)
        if table.media:
            batch.update(joined_media({name: rows * copies for name, rows in table.media.items()}, self.backend))
        return batch


def _present(columns: Columns, layout: Layout) -> Array:
    """The cells that hold neither our padding nor the rows' own."""
    given = columns.aligned.get("attention_mask")
    return layout.filled if given is None else layout.place(given.values != 0, False)


def in_our_dtype(name: str, value: Any, backend: Backend) -> Any:
    """An array in the dtype that our own collators give: the default float for float64, and int64 for ids."""
    if not isinstance(value, np.ndarray) or (value.dtype == np.int64 and not backend.narrows_integers):
        return value
    if value.dtype.kind == "f" and value.itemsize == 8:
        return backend.default_floats(value)
    is_narrow = value.dtype.kind == "i" and value.itemsize < 8 and holds_ids(name)  # torch's losses take only int64.
    return fitted(name, value.astype(np.int64) if is_narrow else value, backend)
