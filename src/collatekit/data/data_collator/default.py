"""Stacking rows that need no padding."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._mirror.calls import DataCollatorMixin
from ..._mirror.padding.unpadded_columns import (
    Stacked,
    single_values_as_numbers,
    stack_column,
    stack_loosely,
    stack_natively,
)
from ..._mirror.refusals import refuse_packed_rows, refuse_position_axes
from ..._mirror.subclassing.overrides import replacement, stock
from ...backends import NUMPY, Backend, backend_of, collator_framework, get_backend, to_numpy
from ...pickles import PickledAsData
from ...rows.conventions import LABEL_COLUMNS
from ...rows.packed_rows import refuse_planned_rows
from ...rows.stacking import fits, fitted, stack_numbers
from ...rows.table import Features, all_none, deliver, read_features, refuse_dropping, warn_dropped
from ...rows.values import PYTHON_NUMBERS, Column, first_fraction, first_leaf, is_opaque, is_sequence, row_lengths

_FIX = "This collator does not pad. Use DataCollatorWithPadding, or pad while tokenizing."


def default_data_collator(features: Features, return_tensors: str = "pt") -> dict[str, Any]:
    """Stack rows that already have the same shape. Nothing is padded.

    The column `label` or `label_ids` becomes `labels`. Columns of text or of `None` are left out.

    Args:
        features: A list of rows, or a mapping of columns.
        return_tensors: The framework of the batch: "pt", "tf", "np" or "jax".

    Example:
        >>> from collatekit import default_data_collator
        >>> rows = [{"input_ids": [5, 6], "label": 1}, {"input_ids": [7, 8], "label": 0}]
        >>> batch = default_data_collator(rows, "np")
        >>> batch["input_ids"].tolist(), batch["labels"].tolist()
        ([[5, 6], [7, 8]], [1, 0])
    """
    return _dispatch(features, return_tensors, None)


def torch_default_data_collator(features: Features) -> dict[str, Any]:
    """Stack rows of the same shape into torch tensors, as `default_data_collator` does.

    Args:
        features: A list of rows, or a mapping of columns.

    Example:
        >>> from collatekit import torch_default_data_collator
        >>> torch_default_data_collator([{"label": 1}, {"label": 0}])["labels"]
        tensor([1, 0])
    """
    return _stack_rows(features, "pt", None)


def tf_default_data_collator(features: Features) -> dict[str, Any]:
    """Stack rows of the same shape into TensorFlow tensors, as `default_data_collator` does.

    Args:
        features: A list of rows, or a mapping of columns.

    Example:
        >>> from collatekit import tf_default_data_collator
        >>> tf_default_data_collator([{"label": 1}, {"label": 0}])["labels"].numpy()
        array([1, 0])
    """
    return _stack_rows(features, "tf", None)


def numpy_default_data_collator(features: Features) -> dict[str, Any]:
    """Stack rows of the same shape into NumPy arrays, as `default_data_collator` does.

    Args:
        features: A list of rows, or a mapping of columns.

    Example:
        >>> from collatekit import numpy_default_data_collator
        >>> numpy_default_data_collator([{"label": 1}, {"label": 0}])["labels"]
        array([1, 0])
    """
    return _stack_rows(features, "np", None)


@stock
@dataclass
class DefaultDataCollator(DataCollatorMixin, PickledAsData):
    """Stacks rows that already have the same shape. It is `default_data_collator` with a fixed framework.

    Args:
        return_tensors: The framework of the batch: "pt", "tf", "np" or "jax".

    Example:
        >>> from collatekit import DefaultDataCollator
        >>> rows = [{"input_ids": [5, 6], "label": 1}, {"input_ids": [7, 8], "label": 0}]
        >>> DefaultDataCollator("np")(rows)["input_ids"].tolist()
        [[5, 6], [7, 8]]
    """

    return_tensors: str = "pt"

    def __call__(self, features: Features, return_tensors: str | None = None) -> dict[str, Any]:
        """Make a batch.

        Args:
            features: A list of rows, or a mapping of columns.
            return_tensors: The framework for this call. The default is the collator's own.
        """
        return_tensors = self.return_tensors if return_tensors is None else return_tensors
        if (patch := replacement(default_data_collator)) is not None:
            return patch(features, return_tensors)
        return _dispatch(features, return_tensors, self)


_HELPERS = {"pt": torch_default_data_collator, "tf": tf_default_data_collator, "np": numpy_default_data_collator}


def _dispatch(features: Features, return_tensors: str, owner: object) -> dict[str, Any]:
    name = collator_framework(return_tensors)
    patch = replacement(_HELPERS[name]) if name in _HELPERS else None
    return _stack_rows(features, name, owner) if patch is None else patch(features)


def _stack_rows(features: Features, return_tensors: str, owner: object) -> dict[str, Any]:
    backend = get_backend(return_tensors)
    table = read_features(features)
    refuse_planned_rows(table)
    if table.bare:
        raise ValueError(
            'Row 0 is a sequence, but this collator needs column names. Pass each row as {"input_ids": row}.'
        )
    refuse_position_axes(table)
    if "position_ids" not in table:  # This collator adds no mask, so positions that restart still mark the examples.
        refuse_packed_rows(None, table)
    # Upstream leaves out what is `None` or text in row 0, whichever rows have it.
    for name in table.gaps:
        if table.source[0][name] is None:
            table[name] = [row.get(name) for row in table.source]
        elif isinstance(table.source[0][name], str):
            table.discard(name)
    for name in [name for name, rows in table.items() if type(rows) is list and rows[0] is None]:
        if not all_none(rows := table[name]):
            refuse_dropping(name, rows)
            warn_dropped(owner, [name])
        table.discard(name)
    if "label" in table:
        table.discard("label_ids")
    table.require_all(owner)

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
        elif isinstance(first, str) or (
            not backend.holds_text and not isinstance(first, dict) and not is_sequence(first) and is_opaque([first])
        ):
            continue
        elif backend is NUMPY and name not in LABEL_COLUMNS and len(set(row_lengths(rows) or ())) < 2:
            batch[name] = stack_loosely(name, rows)
        else:
            is_number = type(first) in PYTHON_NUMBERS or isinstance(first, np.generic)
            batch[name] = stack_column(name, rows, backend, as_numbers=is_number, fix=_FIX)
    return deliver(batch, backend, table)


def _labels(name: str, rows: Column, backend: Backend) -> Stacked:
    """Whole numbers as int64 and others as float32, with the exceptions that upstream makes."""
    first = rows[0]
    native = (NUMPY if backend.name == "jax" else backend).owns(first)
    if name == "label_ids" and native and backend.name != "tf":
        return stack_column("labels", rows, backend, fix=_FIX)
    values = stack_numbers(name, single_values_as_numbers(rows, backend) if name == "label" else rows, _FIX)
    leaf = first_leaf(first) if name != "label" or backend.name == "tf" else first
    # Upstream treats the booleans of Python and torch as integers, but not those of NumPy.
    kinds = "iu" if isinstance(leaf, np.bool_) or (isinstance(leaf, np.ndarray) and backend.name != "np") else "biu"
    whole = to_numpy(leaf).dtype.kind in kinds and first_fraction(values) is None
    if (name, backend.name) == ("label_ids", "np") and backend_of(leaf) not in (None, NUMPY):
        whole = whole and not fits(values, -(2**24), 2**24)  # Upstream makes floats; keep them if exact.
    if name == "label" and values.ndim > 1 and backend.name != "tf":
        # Several labels for one row are the targets of a multi-label loss, which takes floats.
        one_number = native and values[0].size == 1
        whole = whole and one_number
    return fitted(name, values.astype(np.int64 if whole or not values.size else np.float32), backend)
