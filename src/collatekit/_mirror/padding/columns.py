"""Pads a whole table into arrays: the ids, the columns that go with them, and whatever else the rows hold."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from ...backends import NUMPY, Array, Backend, Tensor, backend_of, new_batch
from ...collators.placing import Arrays, PlacingSteps
from ...errors import bad_value, how_to_batch, uneven, unknown_filler, warn_once
from ...layout.media import is_media, pad_later_axis
from ...layout.padded import ExtraSize, Layout, column_bytes, fits_one_width
from ...rows.conventions import (
    LABEL_COLUMNS,
    POSITIONAL_FILLERS,
    TOKENIZER_MASKS,
    PadValues,
    belongs_to_other_ids,
    holds_ids,
    marks_tokens,
    pad_or_eos_id,
    usual_filler,
)
from ...rows.reading import check_aligned, constant_bit, read_flat
from ...rows.table import Table, all_none
from ...rows.values import Column, depth, first_leaf, is_opaque, leaves, row_lengths, to_integers, to_python
from ..calls import Batched
from ..dtypes import for_backend, is_literal, literal_integer
from ..refusals import refuse_position_axes
from ..subclassing.overrides import is_stock
from .lists import pad_rows
from .request import PadRequest
from .unpadded_columns import Stacked, are_numbers, stack_column, stack_loosely

_TEXT_LABELS = (
    "Column {name!r} holds text, so it stays a list, and a model cannot compute a loss from it. Turn the labels into "
    "class numbers, for example with dataset.class_encode_column({name!r}), or rename the column."
)
_PACKED_FIX = "Name the column in pad_values (one entry for each token) or concat_columns (images), or remove it."


class Padded(NamedTuple):
    batch: Batched
    layout: Layout | None = None  # Where the ids went. There is none for lists, and for NumPy rows that stayed ragged.
    stored: tuple[Array, list[int]] | None = None  # The rows' flat ids and lengths, if only our code padded them.


class Padder(NamedTuple):
    """Pads the columns of one batch, once the layout of its ids is known."""

    layout: Layout
    backend: Backend
    pad_id: int | None
    pad_values: PadValues
    via_lists: bool = False  # See `stack_column`.
    owner: object = None  # The collator, which gives each warning once.

    def token_column(self, name: str, rows: Column, filler: object, values: Array | None) -> Tensor:
        """Pad a column that always goes with the ids. `values` are its own, if they were read already."""
        layout, filler = self.layout, self.pad_values.get(name, filler)
        bit = constant_bit(rows) if filler == 0 and name in TOKENIZER_MASKS else None
        if bit is not None and list(map(len, rows)) == layout.lengths:
            dtype = literal_integer(self.backend)
            mask: Array = layout.filled.astype(dtype) if bit else np.zeros(layout.shape, dtype)
            return mask
        values, lengths = read_flat(name, rows) if values is None else (values, layout.lengths)
        if lengths != layout.lengths:
            # A mask may cover a prefix too, as in prompt tuning. It is then longer by the same amount in every row.
            surplus = lengths[0] - layout.lengths[0]
            if any(own - ids != surplus for own, ids in zip(lengths, layout.lengths, strict=True)):
                check_aligned(name, lengths, layout.lengths)
            layout = Layout(name, lengths, layout.width + surplus, layout.left)
        if not layout.is_full:
            if values.ndim > 1:
                fix = "Give each row one flat sequence or, for multiple choice, use DataCollatorForMultipleChoice."
                raise bad_value(name, 0, (lengths[0], *values.shape[1:]), "is its shape, but it needs one axis", fix)
            if values.dtype.kind == "b":
                values = values.astype(np.int64)  # Upstream appends the integer 0.
        return for_backend(name, layout.place(values, filler), self.backend, literal=True)

    def other_column(self, name: str, rows: Column, names: Collection[str] = ()) -> Stacked | None:
        """Pad or stack a column as its name suggests, or return `None` to leave it out. `names` are all columns."""
        requested = name in self.pad_values
        # With NumPy, upstream makes an object array of a column that is ragged or holds no numbers.
        loose = self.backend is NUMPY and not requested
        if all_none(rows):
            return stack_loosely(name, rows) if loose else None
        lengths = row_lengths(rows)
        if is_opaque(rows):
            if name in LABEL_COLUMNS and isinstance(first_leaf(rows), (str, bytes)) and not self.backend.holds_text:
                warn_once(self.owner, _TEXT_LABELS.format(name=name))
        elif lengths is not None:
            is_ragged, filler = len(set(lengths)) > 1, self._filler(name)
            may_have_axes = requested or (is_ragged and not loose and marks_tokens(name))
            if may_have_axes and (padded := pad_later_axis(name, rows, filler, self.layout)) is not None:
                return for_backend(name, padded, self.backend, self.via_lists or is_literal(rows))
            if not is_ragged:
                if lengths == self.layout.lengths and (requested or self._follows_ids(name, rows, names)):
                    return self.padded(name, rows)
            elif name in LABEL_COLUMNS and not requested:
                labels = self.padded(name, rows)
                if lengths == self.layout.lengths or "int" in str(labels.dtype):
                    return labels
                if not loose:  # A multi-label loss would silently take the filler -100 for a target.
                    fix = "Give every row one float for each class: 1.0 where it has that class, and 0.0 elsewhere."
                    raise uneven(name, lengths, fix)
            elif not loose:
                if name in POSITIONAL_FILLERS:
                    check_aligned(name, lengths, self.layout.lengths)
                # Mllama's cross-attention mask pads its axis of images on the right, so its images have to match.
                return self.padded(name, rows, on_right=is_media(name) and "aspect_ratio_ids" in names)
        if loose and (name not in LABEL_COLUMNS or len(set(lengths or ())) > 1):
            return stack_loosely(name, rows, via_lists=self.via_lists)
        # A tensor with one element is read as a number, unless it may belong to the only token of its row.
        is_listed = self.via_lists and any(map(backend_of, rows))
        as_numbers = (name == "label" or lengths != self.layout.lengths) and not is_listed
        fix = how_to_batch(name)
        return stack_column(name, rows, self.backend, via_lists=self.via_lists, as_numbers=as_numbers, fix=fix)

    def _follows_ids(self, name: str, rows: Column, names: Collection[str]) -> bool:
        if name == "word_ids" and None in leaves(to_python(rows)):
            return self.backend is not NUMPY
        return not self.layout.is_full and follows_ids(name, rows[0], names)

    def _filler(self, name: str) -> object:
        return self.pad_values.get(name, usual_filler(name, self.pad_id))

    def padded(self, name: str, rows: Column, on_right: bool = False) -> Tensor:
        """Pad to the width of the ids if the column has one entry for each token, and otherwise to its longest row."""
        (values, lengths), layout, filler = read_flat(name, rows), self.layout, self._filler(name)
        if filler is None and len(set(lengths)) > 1:
            raise unknown_filler(name, lengths)
        if lengths != layout.lengths or is_media(name):
            layout = Layout(name, lengths, max(lengths), layout.left and not on_right)
        literal = self.via_lists or name in LABEL_COLUMNS or is_literal(rows)
        return for_backend(name, layout.place(values, filler), self.backend, literal)


def follows_ids(name: str, row: object, names: Collection[str]) -> bool:
    """Whether a column that is as long as the ids in every row has an entry for each token, and not by chance."""
    known = name in POSITIONAL_FILLERS or (marks_tokens(name) and not belongs_to_other_ids(name, names))
    return known and depth(row) == (2 if name == "offset_mapping" else 1)


def check_ids(name: str, ids: object) -> Backend | None:
    """The framework that the ids are stored in, if any."""
    leaf = first_leaf(ids)
    if type(leaf) is int:
        return None
    if isinstance(leaf, (float, str, bytes)):
        raise bad_value(name, 0, leaf, "is not a token id", "Tokenize the text, and pass the integer ids.")
    return backend_of(leaf)


def take_masks_to_stack(table: Table) -> Column | None:
    """Remove and return per-row attention masks of two or more axes, which are stacked as they are."""
    masks = table.get("attention_mask")
    may_be_tensors = type(masks) is list and type(masks[0]) is not list
    has_more_axes = may_be_tensors and all(len(getattr(mask, "shape", ())) > 1 for mask in masks or ())
    return table.pop("attention_mask") if has_more_axes else None


def pad_to_arrays(
    request: PadRequest, table: Table, backend: Backend, extra: ExtraSize, owner: object = None
) -> Padded:
    main, fillers, left, pad_values = request.main, request.fillers(), request.pads_left(), request.pad_values
    via_lists = check_ids(main, table.require(main)) is not None
    if "position_ids" not in pad_values:
        refuse_position_axes(table)
    table = table.copy()
    square_masks = take_masks_to_stack(table)
    if "attention_mask" in table and all_none(table["attention_mask"]):
        del table["attention_mask"]

    ids = None
    if is_stock(request.tokenizer, "_pad"):
        ids, lengths = read_flat(main, table[main])
        if ids.dtype.kind == "f" and main == "input_ids":
            to_integers(main, ids, lengths)  # This only refuses fractions, since upstream keeps the dtype.
        width = request.width(max(lengths))
    if ids is None or (backend is NUMPY and not fits_one_width(lengths, width)):
        if via_lists:  # The new table forgets the keys that only some rows have.
            table = Table(
                {name: rows if are_numbers(rows) else [*map(to_python, rows)] for name, rows in table.items()}
            )
        refilled = {name: filler for name, filler in pad_values.items() if name in fillers}
        pad_values = {name: filler for name, filler in pad_values.items() if name not in fillers}
        table, lengths = pad_rows(request._replace(pad_values=refilled), table)
        widths = list(map(len, table[main]))
        if backend is NUMPY and len(set(widths)) > 1:
            return Padded(new_batch({name: stack_loosely(name, rows) for name, rows in table.items()}))
        width, fillers = Layout(main, widths, request.width(max(lengths)), left).width, {}

    adds_mask = "attention_mask" in fillers and "attention_mask" not in table
    columns, size = extra.columns + adds_mask - 1, extra.bytes  # The layout counts the ids itself.
    for name, rows in table.items():
        if name in fillers or name == main:
            columns += 1
        else:
            size += column_bytes(rows, (width or 0) * (row_lengths(rows) == lengths))
    layout = Layout(main, lengths, width, left, ExtraSize(columns, size))
    padder = Padder(layout, backend, request.pad_id, pad_values, via_lists, owner)
    batch: dict[str, Stacked] = {}
    for name, rows in table.items():
        if name not in fillers:
            if (column := padder.other_column(name, rows, table)) is not None:
                batch[name] = column
        elif not all_none(rows):
            batch[name] = padder.token_column(name, rows, fillers[name], ids if name == main else None)
    if square_masks is not None:
        batch["attention_mask"] = stack_column("attention_mask", square_masks, backend)
    elif adds_mask:
        batch["attention_mask"] = layout.attention_mask(literal_integer(backend), pad_values)
    return Padded(new_batch(batch), layout, None if ids is None else (ids, lengths))


def convert_stored(steps: PlacingSteps, placed: Arrays, others: Mapping[str, Column], layout: Layout) -> Arrays:
    """How the causal and the masking collator pass the rows' other columns on: as the padding collator does.

    The columns in `placed` have their shape already. The `others` are as they were stored.
    """
    backend, table = steps.backend, steps.batch.table
    for name, value in placed.items():
        if isinstance(value, np.ndarray):
            value = value.astype(np.int64, copy=False) if steps.is_packed and holds_ids(name) else value
            literal = not steps.is_packed and (is_literal(table[name]) or name in LABEL_COLUMNS)
            placed[name] = for_backend(name, value, backend, literal)
    for name, rows in others.items():
        if not steps.is_packed:
            padder = Padder(layout, backend, pad_or_eos_id(steps.tokenizer), steps.fillers)
            if (column := padder.other_column(name, rows, others)) is not None:
                placed[name] = column
        elif not all_none(rows):  # Each example of a packed batch has one value.
            placed[name] = stack_column(name, rows, backend, fix=_PACKED_FIX)
    return placed
