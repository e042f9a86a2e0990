"""The last two steps from rows to a batch: lay out and emit. The masking collator packs with these too."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..backends import Array, Backend, convert_arrays, new_batch
from ..errors import check_count
from ..layout.forms import checked_form, facts_of, form_inputs, left_padding_inputs, needs_one_row, takes_left_padding
from ..layout.limits import form_for_groups, form_for_images, relies_on_unpad, usable_form
from ..layout.media import has_position_axes, joined_media
from ..layout.padded import ExtraSize, Layout, PackedLayout, pads_left, round_up
from ..rows.conventions import IGNORED_LABEL, holds_ids, pad_or_eos_id, required_pad_id, usual_filler
from ..rows.labels import are_own_ids
from ..rows.ragged import Ragged, Rows
from ..rows.stacking import fitted
from ..rows.table import deliver
from ..tokenizer_protocol import Tokenizer
from .batch import Batch
from .model_option import PackingOptions
from .returned import Columns, stacked

if TYPE_CHECKING:
    from collatekit import BatchEncoding

Layouts = dict[str, Layout]  # of the ids, and of each column that has its own width
Arrays = dict[str, object]  # the columns of a batch: mostly arrays, but also finished tensors, text and numbers


class PlacingSteps:
    """A subclass sets these attributes, and reads the rows into `batch`."""

    owner: object  # the collator, which gives each warning once
    options: PackingOptions
    tokenizer: Tokenizer
    backend: Backend
    predicts_next: bool | None
    fillers: dict[str, float | Sequence[float]]
    batch: Batch
    width: int | None = None  # the width that was asked for

    # 4. Lay out.

    def lay_out(self, columns: Columns) -> tuple[Columns, Layouts]:
        """Where each token goes. A packed batch has no place for an empty example, so that leaves all columns."""
        counts, self.is_packed = None, bool(self.options.padding_free) or self.batch.packing is not None
        if self.is_packed:
            columns, counts = self._packed_rows(columns)
        aligned = columns.aligned
        has_others = columns.own_width or columns.per_example or columns.passed_back
        other_bytes = columns.other_bytes(self.width) if has_others else 0
        extra = ExtraSize(len(aligned) - ("attention_mask" in aligned), other_bytes)
        side = getattr(self.tokenizer, "padding_side", "right")
        left = side != "right" and pads_left(side) and self.may_pad_left(with_labels="labels" in aligned)
        layouts = {"input_ids": self.layout("input_ids", aligned["input_ids"].rows, counts, left, extra)}
        for name, column in columns.own_width.items():
            layouts[name] = self.layout(name, column.rows, counts, False, ExtraSize())
        return columns, layouts

    def _packed_rows(self, columns: Columns) -> tuple[Columns, list[int]]:
        """Also return how many examples each row of the batch gets."""
        packing, lengths = self.batch.packing, columns.ids.rows.sizes
        self.form = usable_form(checked_form(self.options.attention), self.predicts_next)
        if self.batch.is_grouped:
            self.form = form_for_groups(self.form, self.backend)
        is_flat = bool(self.options.padding_free) or needs_one_row(self.form)
        counts = [len(lengths)] if packing is None or is_flat else packing.counts
        self.width = None if is_flat else self.width or self.batch.planned_width
        if all(lengths) or not any(lengths):
            return columns, counts
        has_tokens = columns.ids.lengths > 0
        return columns.of_examples(has_tokens), Rows(counts).sum(has_tokens).tolist()

    def may_pad_left(self, with_labels: bool) -> bool:
        """Many models count padding on the left as positions, which changes their loss. On the right, none does."""
        return not with_labels or "position_ids" in self.batch.table or takes_left_padding(self.options.attention)

    def layout(self, name: str, examples: Rows, counts: list[int] | None, left: bool, extra: ExtraSize) -> Layout:
        multiple = self.options.pad_to_multiple_of
        if counts is not None:
            return PackedLayout(name, examples, counts, self.width, multiple, extra)
        width = self.width or max(examples.sizes)
        return Layout(name, examples.sizes, width if multiple is None else round_up(width, multiple), left, extra)

    # 5. Emit.

    def emit(self, columns: Columns, layouts: Layouts) -> "BatchEncoding":
        """The arrays that the layouts describe, with the inputs that say what each token may see."""
        layout, positions = layouts["input_ids"], self.batch.table.get("position_ids")
        if positions is not None and has_position_axes("position_ids", positions, layout.lengths):
            self.fillers.setdefault("position_ids", 0)  # They then get the order of axes that the model reads.
        arrays: Arrays = {**self._token_arrays(columns, layout)}
        for name, column in columns.own_width.items():
            arrays[name] = self.placed(name, column, own := layouts[name])
            if isinstance(own, PackedLayout):
                arrays |= {f"{name}_position_ids": own.positions(), f"{name}_segment_ids": own.segment_ids()}
        for name, value in columns.per_example.items():
            arrays[name] = stacked(name, value, self.fillers, None if self.is_packed else layout)
        needs_unpad = False
        if isinstance(layout, PackedLayout):
            with_images = arrays.keys() if self.batch.table.media else ()
            needs_unpad = relies_on_unpad(self.form.facts, layout, self.owner, with_images)
            arrays |= self._packed_inputs(layout)
        elif self.options.attention is not None and "position_ids" not in arrays:
            arrays |= left_padding_inputs(self.options.attention, _present(columns, layout), layout.left)
        one_row = not self.is_packed and layout.shape[0] == 1
        batch = self.delivered(self.converted(arrays, columns, layout), one_row, columns.copies)
        if needs_unpad:
            batch["input_ids"] = self.backend.only_for_unpad(batch["input_ids"], self.batch.is_grouped)
        return batch

    def _token_arrays(self, columns: Columns, layout: Layout) -> dict[str, Array]:
        aligned, replaced = columns.aligned, ("attention_mask", "position_ids") if self.is_packed else ()
        arrays = {"input_ids": self.placed("input_ids", aligned["input_ids"], layout)}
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
        pad_id = pad_or_eos_id(tokenizer := self.tokenizer)
        return layout.place(column.values, required_pad_id(tokenizer) if pad_id is None or pad_id < 0 else int(pad_id))

    def _ignore_first_labels(self, labels: Array, columns: Columns, layout: Layout) -> None:
        """A next-token label must not be predicted from another example, or from padding."""
        predicts_next = self.predicts_next
        if not predicts_next and (shifts := facts_of(self.options.attention).shifts_labels) is not None:
            predicts_next = predicts_next if shifts and predicts_next is None else shifts
        if predicts_next is False or labels.ndim != 2 or not labels.size:
            return
        chosen = True if predicts_next else are_own_ids(columns.aligned["labels"], columns.ids.values)
        if isinstance(layout, PackedLayout):
            labels.put(layout.first_cells if chosen is True else np.compress(chosen, layout.first_cells), IGNORED_LABEL)
        else:
            firsts = _present(columns, layout).argmax(1)
            rows = np.flatnonzero(firsts * chosen)
            labels[rows, firsts[rows]] = IGNORED_LABEL

    def _packed_inputs(self, layout: PackedLayout) -> Arrays:
        form, start = self.form, check_count("position_ids_start", self.options.position_ids_start, least=0)
        if start:
            form = form.with_facts(start=start)
        if self.batch.table.media:
            form = form_for_images(form, layout)
        if self.options.return_seq_idx:
            form = form.with_facts(needs_seq_idx=True)
        return form_inputs(form, layout, self.backend)

    def converted(self, arrays: Arrays, columns: Columns, layout: Layout) -> Arrays:
        return {name: in_our_dtype(name, value, self.backend) for name, value in arrays.items()}

    def delivered(self, arrays: Arrays, one_row: bool, copies: int = 1) -> "BatchEncoding":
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


def in_our_dtype(name: str, value: object, backend: Backend) -> object:
    """An array in the dtype that our own collators give: the default float for float64, and int64 for ids."""
    if not isinstance(value, np.ndarray) or (value.dtype == np.int64 and not backend.narrows_integers):
        return value
    if value.dtype.kind == "f" and value.itemsize == 8:
        return backend.default_floats(value)
    is_narrow = value.dtype.kind == "i" and value.itemsize < 8 and holds_ids(name)  # torch's losses take only int64.
    return fitted(name, value.astype(np.int64) if is_narrow else value, backend)
