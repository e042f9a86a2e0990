"""`padding_free=True`: the examples in one row, with their positions and boundaries."""

from typing import Any

from ..backends import Backend
from ..columns.conventions import holds_ids
from ..columns.table import Table, all_none
from ..columns.tokens import TokenColumns, boundaries, packed_rows
from .dtypes import for_backend
from .unpadded_columns import stack_column

_FIX = "If it has one entry for each token, name it in pad_values. Otherwise remove it."


def pack(columns: TokenColumns, others: Table, backend: Backend, multiple: int | None) -> dict[str, Any]:
    """`columns` have one entry for each token and hold no padding. `others` have one for each example."""
    if multiple is not None:
        raise ValueError(
            f"padding_free=True pads nothing, so pad_to_multiple_of={multiple} cannot hold. Leave one out."
        )
    rows = packed_rows(columns["input_ids"].lengths)
    flat = {name: column.values for name, column in columns.items()} | {"position_ids": rows.positions()}
    batch = {
        name: for_backend(name, values[None].astype("int64") if holds_ids(name) else values[None], backend)
        for name, values in flat.items()
    }
    for name, per_example in others.items():
        if not all_none(per_example):
            batch[name] = stack_column(name, per_example, backend, fix=_FIX)
    return batch | boundaries(rows)
