"""From the columns that a transform returns to arrays: checked, truncated, and padded or packed."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..attention.forms import facts_of
from ..attention.packer import is_flat, left_padded_positions, packed_inputs
from ..backends import Array, Backend
from ..columns.batch import Batch, Value
from ..columns.container import convert_arrays, deliver, new_batch
from ..columns.conventions import IGNORED_LABEL, PadValues, pad_or_eos_id, required_pad_id, usual_filler
from ..columns.errors import bad_length, check_count
from ..columns.layout import ExtraSize, Layout, PackedLayout, column_bytes, round_up
from ..columns.media import has_media, joined_media
from ..columns.ragged import Ragged, Rows
from ..tokenizer_protocol import Tokenizer
from .lost_targets import warn_of_masks, warn_of_truncation
from .returned import sort_columns, stacked

if TYPE_CHECKING:
    from collatekit import BatchEncoding, Collator


def length_limits(collator: "Collator") -> tuple[int | None, int | None]:
    """The most tokens that an example keeps, and the width that was asked for."""
    limit = None if collator.max_length is None else check_count("max_length", collator.max_length)
    padding: object = collator.padding
    if padding is True or padding == "longest":
        return limit, None
    if padding != "max_length":
        raise ValueError(f'padding={padding!r} is unknown. Use True or "max_length"; for none, padding_free=True.')
    if limit is None:
        raise ValueError('padding="max_length" needs that length. Pass max_length too.')
    if collator.padding_free:
        raise ValueError('padding_free=True has no padding="max_length". For fixed shapes, use PackedDataset.')
    return limit, limit


class Arrangement:
    """`columns` are the arrays of the batch, and `layout` says where the ids went."""

    def __init__(
        self,
        collator: "Collator",
        batch: Batch,
        returned: Mapping[str, Value],
        backend: Backend,
        more_bytes: int = 0,
        owner: object = None,
        pad_values: PadValues | None = None,
    ) -> None:
        self._collator, self._batch, self._backend = collator, batch, backend
        self._fillers = {**collator.fillers, **((collator.pad_values or {}) if pad_values is None else pad_values)}
        limit, self._width = length_limits(collator)
        aligned, own, per_example = sort_columns(collator, batch, returned)
        if "labels" in aligned and owner is None:
            warn_of_masks(collator, batch, aligned["labels"] if collator.predicts_next else None)
        if limit is not None:
            whole, aligned = aligned, _truncated(aligned, limit, truncates_left(collator.tokenizer))
            if aligned is not whole and collator.predicts_next is not False:  # else chance may be the cause
                warn_of_truncation(collator, batch, whole, aligned)
            if aligned is not whole and batch.table.media:
                _check_placeholders(collator, batch, whole["input_ids"], aligned["input_ids"])
            own = {name: _truncated({name: column}, limit, False)[name] for name, column in own.items()}
        self.is_packed = bool(collator.padding_free) or batch.packing is not None
        self._is_flat = self.is_packed and is_flat(collator)
        if self._is_flat:
            self._width = None
        elif batch.packing is not None:
            self._width = self._width or batch.planned_width
        size = 0
        for column in own.values():
            size += 8 * len(column) * max(*column.rows.sizes, self._width or 0)
        extra = ExtraSize(
            len(aligned) - ("attention_mask" in aligned),
            more_bytes + size + sum(map(_bytes, per_example.values())),
        )
        examples = aligned["input_ids"].rows
        self._examples = len(examples)
        self.layout = self._layout("input_ids", examples, collator._pads_left(), extra)

        self.columns: dict[str, Any] = {"input_ids": self._placed("input_ids", aligned["input_ids"], self.layout)}
        if not self.is_packed and "attention_mask" not in aligned:
            self.columns["attention_mask"] = self.layout.attention_mask(np.int64, self._fillers)
        for name, column in aligned.items():
            if name != "input_ids" and not (self.is_packed and name in ("attention_mask", "position_ids")):
                self.columns[name] = self._placed(name, column, self.layout)
        if "labels" in aligned:
            self._ignore_first_labels(aligned)
        for name, column in own.items():
            self._add_own_width(name, column)
        for name, value in per_example.items():
            self.columns[name] = stacked(name, value, self._fillers, None if self.is_packed else self.layout)
        if batch.table.media and self.is_packed and facts_of(collator.attention).text_only:
            raise ValueError("This model cannot be packed with images, whose positions or masks it makes itself. Pad.")
        if isinstance(self.layout, PackedLayout):
            self.columns |= packed_inputs(collator, owner or collator, self.layout, collator.predicts_next, backend)
        elif collator.attention is not None and "position_ids" not in self.columns:
            self.columns |= left_padded_positions(collator, self._present(aligned), self.layout.left)

    def delivered(self, columns: dict[str, Any]) -> "BatchEncoding[Any]":
        batch = new_batch(columns)
        one_row = not self.is_packed and self.layout.shape[0] == 1
        table = self._batch.table
        batch = deliver(batch, self._backend, table) if one_row else convert_arrays(batch, self._backend)
        if table.media:  # once for each row that an example has become
            batch.update(
                joined_media(
                    {name: rows * (self._examples // len(rows)) for name, rows in table.media.items()}, self._backend
                )
            )
        return batch

    def _layout(self, name: str, examples: Rows, left: bool, extra: ExtraSize) -> Layout:
        multiple, packing = self._collator.pad_to_multiple_of, self._batch.packing
        if not self.is_packed:
            lengths = examples.sizes
            return Layout(name, lengths, round_up(self._width or max(lengths), multiple), left, extra)
        groups = [len(examples)] if packing is None or self._is_flat else packing.counts
        return PackedLayout(name, examples, groups, self._width, multiple, extra)

    def _placed(self, name: str, column: Ragged, layout: Layout) -> Array:
        return layout.place(column.values, None if layout.is_full else self._filler(name))

    def _filler(self, name: str) -> object:
        if name in self._fillers:
            return self._fillers[name]
        if name.endswith("input_ids"):
            return padding_id(self._collator.tokenizer)
        return usual_filler(name, None) or 0

    def _add_own_width(self, name: str, column: Ragged) -> None:
        layout = self._layout(name, column.rows, False, ExtraSize())
        self.columns[name] = self._placed(name, column, layout)
        if isinstance(layout, PackedLayout):
            self.columns |= {f"{name}_position_ids": layout.positions(), f"{name}_segment_ids": layout.segment_ids()}

    def _present(self, aligned: Mapping[str, Ragged]) -> Array:
        """The cells that are no padding, ours or the rows' own."""
        given = aligned.get("attention_mask")
        return self.layout.filled if given is None else self.layout.place(given.values != 0, False)

    def _ignore_first_labels(self, aligned: Mapping[str, Ragged]) -> None:
        """In place: a next-token label must not be predicted from another example, or from padding."""
        layout, labels, predicts_next = self.layout, self.columns["labels"], self._collator.predicts_next
        follows_something = self.is_packed or layout.left or "attention_mask" in aligned
        if not follows_something or predicts_next is False or labels.ndim != 2 or not labels.size:
            return
        examples, chosen = aligned["input_ids"].rows, None
        if predicts_next is None:
            given = aligned["labels"].values
            chosen = examples.sum((given != IGNORED_LABEL) & (given != aligned["input_ids"].values)) == 0
        if isinstance(layout, PackedLayout):
            cells = layout.first_cells()
            labels.put(cells if chosen is None else np.compress(chosen[examples.lengths > 0], cells), IGNORED_LABEL)
        else:
            firsts = self._present(aligned).argmax(1)
            rows = np.flatnonzero(firsts if chosen is None else firsts * chosen)
            labels[rows, firsts[rows]] = IGNORED_LABEL


def padding_id(tokenizer: Tokenizer) -> int:
    found = pad_or_eos_id(tokenizer)
    return required_pad_id(tokenizer) if found is None or found < 0 else int(found)


def truncates_left(tokenizer: Tokenizer) -> bool:
    return getattr(tokenizer, "truncation_side", "right") == "left"


def _bytes(column: Value) -> int:
    if isinstance(column, Ragged):
        return len(column) * int(column.lengths.max()) * column.values[:1].nbytes
    return column_bytes(column)


def _check_placeholders(collator: "Collator", batch: Batch, whole: Ragged, cut: Ragged) -> None:
    """A model puts each image's features into as many placeholders. If those are not known, any token may be one."""
    named = (getattr(collator.tokenizer, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    ignored = getattr(collator, "ignore_token_ids", None)
    known = [*(() if ignored is None else ignored), *(index for index in named if index is not None)]
    if known:
        lost = whole.like(np.isin(whole.values, known)).sum() != cut.like(np.isin(cut.values, known)).sum()
    else:
        with_media = [any(map(has_media, values)) for values in zip(*batch.table.media.values(), strict=True)]
        lost = (whole.lengths != cut.lengths) & np.resize(with_media, len(whole))
    if lost.any():
        row = int(lost.argmax())
        problem = f"and cutting it to {collator.max_length} {'would' if known else 'may'} cut an image's placeholders"
        fix = "Raise max_length, or filter such rows out" + ("." if known else ", or name them in ignore_token_ids.")
        raise bad_length("input_ids", row, int(whole.lengths[row]), problem, fix)


def _truncated(columns: dict[str, Ragged], limit: int, left: bool) -> dict[str, Ragged]:
    """Columns that line up, cut together."""
    rows = next(iter(columns.values())).rows
    if max(rows.sizes) <= limit:
        return columns
    kept = Rows(np.minimum(rows.lengths, limit))
    indices = kept.indices(rows.ends - kept.lengths if left else rows.starts)
    return {name: Ragged(column.values[indices], kept) for name, column in columns.items()}
