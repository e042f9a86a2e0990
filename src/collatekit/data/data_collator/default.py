"""Stacking rows that need no padding."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._mirror.calls import DataCollatorMixin, collator_framework, deliver
from ..._mirror.dtypes import for_backend
from ..._mirror.overrides import stock
from ..._mirror.unpadded_columns import stack_column, stack_loosely, stack_natively
from ...backends import NUMPY, Backend, get_backend, to_numpy
from ...columns.conventions import LABEL_COLUMNS
from ...columns.stacking import is_text, row_lengths, stack_numbers
from ...columns.table import all_none, read_features, warn_dropped
from ...columns.values import first_fraction, is_sequence

_FIX = "This collator does not pad: use DataCollatorWithPadding, or pad while tokenizing."


def default_data_collator(features: Any, return_tensors: str = "pt") -> dict[str, Any]:
    """Stack each column. `label` and `label_ids` become `labels`; text and `None` are left out."""
    return _stack_rows(features, return_tensors, None)


def torch_default_data_collator(features: Any) -> dict[str, Any]:
    return default_data_collator(features, "pt")


def tf_default_data_collator(features: Any) -> dict[str, Any]:
    return default_data_collator(features, "tf")


def numpy_default_data_collator(features: Any) -> dict[str, Any]:
    return default_data_collator(features, "np")


@stock
@dataclass
class DefaultDataCollator(DataCollatorMixin):
    """`default_data_collator` as an object that remembers its framework."""

    return_tensors: str = "pt"

    def __call__(self, features: Any, return_tensors: str | None = None) -> Any:
        return _stack_rows(features, self.return_tensors if return_tensors is None else return_tensors, self)


def _stack_rows(features: Any, return_tensors: str, owner: object) -> dict[str, Any]:
    backend = get_backend(collator_framework(return_tensors))
    table = read_features(features, owner)
    if table.bare:
        raise ValueError('Row 0 is a bare sequence, with no column names. Wrap each row: {"input_ids": row}.')
    for name in [name for name, rows in table.items() if type(rows) is list and rows[0] is None]:
        if not all_none(table.pop(name)):
            warn_dropped(owner, [name])

    # Only upstream's TensorFlow path gives a column named `labels` the dtypes of labels.
    label_names = ("label", "label_ids", "labels") if backend.name == "tf" else ("label", "label_ids")
    labels = {name: table.pop(name) for name in label_names if name in table}
    batch = {}
    if labels:
        batch["labels"] = _labels(*next(iter(labels.items())), backend)
    for name, rows in table.items():
        first = rows[0]
        if (stacked := stack_natively(name, rows, backend)) is not None:
            batch[name] = stacked
        elif is_text([first]) and not is_sequence(first) and (isinstance(first, str) or not backend.holds_text):
            continue
        elif backend is NUMPY and name not in LABEL_COLUMNS and len(set(row_lengths(rows) or ())) < 2:
            batch[name] = stack_loosely(name, rows)
        else:
            batch[name] = stack_column(name, rows, backend, fix=_FIX)
    return deliver(batch, backend, table)  # type: ignore[no-any-return]


def _labels(name: str, rows: Any, backend: Backend) -> Any:
    """Whole numbers as int64 and others as float32, with the exceptions that upstream makes."""
    first = rows[0]
    native = (NUMPY if backend.name == "jax" else backend).owns(first)
    if name == "label_ids" and native and backend.name != "tf":
        return stack_column("labels", rows, backend, fix=_FIX)
    values = stack_numbers(name, rows, _FIX)
    whole = to_numpy(first).dtype.kind in "biu" and first_fraction(values) is None
    if name == "label" and values.ndim > 1 and backend.name != "tf":
        # Several labels for one row are the targets of a multi-label loss, which takes floats.
        one_number = native and values[0].size == 1
        whole = whole and one_number
        if one_number and backend.name == "pt":
            values = values.reshape(-1)
    return for_backend(name, values.astype(np.int64 if whole or not values.size else np.float32), backend)
