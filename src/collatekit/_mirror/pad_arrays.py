"""Padding a table into NumPy arrays that are ready for a backend."""

from typing import Any

from ..backends import NUMPY, Backend, backend_of
from ..columns.conventions import PadValues
from ..columns.errors import bad_value
from ..columns.layout import ExtraSize, Layout, column_bytes, fits_one_width
from ..columns.reading import read_flat
from ..columns.stacking import row_lengths
from ..columns.table import Table, all_none
from ..columns.values import first_leaf, to_integers, to_python
from ..tokenizer_protocol import Tokenizer
from .column_padding import Padder
from .overrides import is_stock
from .pad_lists import apply_pad_values, pad_rows
from .pad_request import PadRequest
from .unpadded_columns import are_numbers, stack_column, stack_loosely


def check_ids(name: str, ids: Any) -> Backend | None:
    """The framework that the ids are stored in, if any."""
    leaf = first_leaf(ids)
    if type(leaf) is int:
        return None
    if isinstance(leaf, (float, str, bytes)):
        raise bad_value(name, 0, leaf, "is not a token id", "Pass the integers that the tokenizer returns.")
    return backend_of(leaf)


def take_masks_to_stack(table: Table) -> Any:
    """Remove and return per-row attention masks of two or more axes, which are stacked as they are."""
    masks = table.get("attention_mask")
    if (
        type(masks) is list
        and type(masks[0]) is not list
        and all(len(getattr(mask, "shape", ())) > 1 for mask in masks)
    ):
        return table.pop("attention_mask")
    return None


def pad_to_arrays(
    tokenizer: Tokenizer,
    table: Table,
    request: PadRequest,
    backend: Backend,
    pad_values: PadValues | None,
    extra: ExtraSize,
    owner: object = None,
) -> tuple[dict[str, Any], Layout | None]:
    """The padded columns and their layout. There is none where NumPy holds rows that stayed ragged."""
    main = tokenizer.model_input_names[0]
    via_lists = check_ids(main, table.require(main)) is not None
    left = request.pads_left(tokenizer)
    table = table.copy()
    square_masks = take_masks_to_stack(table)
    fillers = request.fillers(tokenizer)
    if "attention_mask" in table and all_none(table["attention_mask"]):
        del table["attention_mask"]

    vectorised = is_stock(tokenizer, "_pad")
    if vectorised:
        ids, lengths = read_flat(main, table[main])
        if ids.dtype.kind == "f" and main == "input_ids":
            to_integers(main, ids, lengths)  # only to refuse fractions: upstream keeps the dtype
        width = request.width(max(lengths))
        vectorised = backend is not NUMPY or fits_one_width(lengths, width)
    if not vectorised:
        if via_lists:
            table = Table(
                {name: rows if are_numbers(rows) else list(map(to_python, rows)) for name, rows in table.items()}
            )
        table, lengths = pad_rows(tokenizer, table, request)
        widths = list(map(len, table[main]))
        pad_values = dict(pad_values or {})
        refilled = {name: pad_values.pop(name) for name in fillers.keys() & pad_values.keys()}
        apply_pad_values(table, refilled, fillers, lengths, widths, left)
        if backend is NUMPY and len(set(widths)) > 1:
            return {name: stack_loosely(name, rows) for name, rows in table.items()}, None
        width = Layout(main, widths, request.width(max(lengths)), left).width
        fillers = {}

    others = [rows for name, rows in table.items() if name not in fillers and name != main]
    columns = extra.columns + len(table) - len(others) - ("attention_mask" in table or "attention_mask" not in fillers)
    more = sum(column_bytes(rows, (width or 0) * (row_lengths(rows) == lengths)) for rows in others) if others else 0
    layout = Layout(main, lengths, width, left, ExtraSize(columns, extra.bytes + more))
    padder = Padder(layout, backend, request.pad_id, pad_values or {}, via_lists, owner)
    batch = padder.pad_table(table, fillers, {main: ids} if vectorised else None)
    if square_masks is not None:
        batch["attention_mask"] = stack_column("attention_mask", square_masks, backend)
    elif "attention_mask" in fillers and "attention_mask" not in batch:
        batch["attention_mask"] = padder.attention_mask()
    return batch, layout
