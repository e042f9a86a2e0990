"""Padding for collators: vectorised for a tokenizer with the stock `pad`, and through its own `pad` for any other."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..backends import NUMPY, Backend, get_backend
from ..columns.container import new_batch
from ..columns.layout import Layout, pads_left
from ..columns.reading import read_ragged
from ..columns.stacking import row_lengths
from ..columns.table import Table
from .calls import deliver
from .column_padding import Padder
from .dtypes import for_backend
from .overrides import is_stock
from .pad_arrays import pad_to_arrays
from .pad_request import pad_request
from .pad_routes import pad_table

_ADVICE = "Asking-to-pad-a-fast-tokenizer"


def pad_without_fast_tokenizer_warning(tokenizer: Any, *pad_args: Any, **pad_kwargs: Any) -> Any:
    """`tokenizer.pad`, without the advice of 4.x to pad while tokenizing."""
    given = getattr(tokenizer, "deprecation_warnings", {})
    before, given[_ADVICE] = given.get(_ADVICE, False), True
    try:
        return tokenizer.pad(*pad_args, **pad_kwargs)
    finally:
        given[_ADVICE] = before


def pad_with(
    tokenizer: Any, table: Table, backend: Backend, pad_values: Mapping[str, Any] | None, **settings: Any
) -> tuple[Any, Layout | None]:
    """The padded batch, of arrays or finished tensors, and where the ids went if that is known.

    `settings` are those of `padding`, `max_length` and `pad_to_multiple_of` that upstream's collator passes on.
    """
    if is_stock(tokenizer, "pad"):
        padding, max_length = settings.get("padding", True), settings.get("max_length")
        request = pad_request(tokenizer, padding, max_length, settings["pad_to_multiple_of"])
        columns, layout = pad_to_arrays(tokenizer, table, request, backend, pad_values)
        return new_batch(columns), layout

    table = Table(table)
    named = {name: rows for name in pad_values or () if (rows := table.take(name)) is not None}
    # Since 5.0, such a `pad` knows neither TensorFlow nor JAX.
    through = NUMPY if backend.name in ("tf", "jax") else backend
    batch = pad_without_fast_tokenizer_warning(tokenizer, table.rows(), **settings, return_tensors=through.name)
    for name, value in batch.items() if through is not backend else ():
        if isinstance(value, np.ndarray):
            batch[name] = for_backend(name, value, backend, literal=value.dtype in (np.int64, np.float64))
    layout = None
    lengths = row_lengths(table["input_ids"]) if "input_ids" in table else None
    if lengths is not None and len(getattr(batch.get("input_ids"), "shape", ())) == 2:
        layout = Layout("input_ids", lengths, batch["input_ids"].shape[1], pads_on_left(tokenizer))
    for name, rows in named.items():
        column = read_ragged(name, rows)
        fitting = layout or Layout(name, column.lengths, max(column.lengths), pads_on_left(tokenizer))
        batch[name] = Padder(fitting, backend, None, pad_values or {}).other_column(name, column)
    return batch, layout


def pads_on_left(tokenizer: Any) -> bool:
    return pads_left(getattr(tokenizer, "padding_side", "right"))


def rectangular(layout: Layout | None, table: Table, name: str = "input_ids") -> Layout:
    """The layout, for a collator that cannot go on with ragged rows. Without one, this raises about the first."""
    return layout or Layout(name, read_ragged(name, table.require(name)).lengths, None, False)


def padding_settings(collator: Any) -> dict[str, Any]:
    return {name: getattr(collator, name) for name in ("padding", "max_length", "pad_to_multiple_of")}


def pad_as_asked(collator: Any, table: Table, return_tensors: str | None) -> Any:
    """The finished batch. With `return_tensors=None`, it holds lists."""
    tokenizer, settings = collator.tokenizer, padding_settings(collator)
    if return_tensors is not None:
        backend = get_backend(return_tensors)
        return deliver(pad_with(tokenizer, table, backend, collator.pad_values, **settings)[0], backend, table)
    if is_stock(tokenizer, "pad"):
        batch = pad_table(tokenizer, table, pad_request(tokenizer, *settings.values()), None, collator.pad_values)
    else:
        batch = pad_without_fast_tokenizer_warning(tokenizer, table.rows(), **settings, return_tensors=None)
    return deliver(batch, NUMPY, table)
