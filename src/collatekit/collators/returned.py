"""Checking what a transform returns, and telling its kinds of columns apart."""

import reprlib
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..backends import Array
from ..columns.batch import Batch, Value
from ..columns.conventions import PadValues, usual_filler
from ..columns.errors import bad_length, how_to_batch, unknown_filler
from ..columns.layout import Layout
from ..columns.media import pad_later_axis
from ..columns.ragged import Ragged
from ..columns.stacking import is_opaque, stack_numbers
from ..columns.values import is_sequence, to_integers

if TYPE_CHECKING:
    from collatekit import Collator


class Returned(NamedTuple):
    aligned: dict[str, Ragged]  # one entry for each token of the ids
    own_width: dict[str, Ragged]
    per_example: dict[str, Value]


def sort_columns(collator: "Collator", batch: Batch, returned: Mapping[str, Value]) -> Returned:
    method = f"{type(collator).__name__}.transform"
    ids = returned.get("input_ids") if isinstance(returned, Mapping) else None
    if not isinstance(ids, Ragged) or ids.values.ndim != 1:
        found = f"{ids!r:.60} for 'input_ids'" if isinstance(returned, Mapping) else f"{returned!r:.60}"
        raise ValueError(f"{method} returned {found}. Return a dict with a flat Ragged there, as ids.like(values) is.")
    count, examples = len(batch[batch.main]), ids.rows
    if not len(ids) or (batch.packing is not None and len(ids) != count):
        raise ValueError(f"{method} returned {len(ids)} rows of 'input_ids' for {count} examples. Return one for each.")
    if ids.values.dtype != np.int64:
        ids = ids.like(to_integers("input_ids", ids.values, ids.lengths.tolist()))
    result = Returned({"input_ids": ids}, {}, {})
    for name, column in returned.items():
        if name == "input_ids":
            continue
        if not isinstance(column, Ragged):
            result.per_example[name] = _counted(method, name, column, {count, len(ids)})
        elif name in collator.own_width:
            if len(column) != len(ids):
                raise ValueError(
                    f"{method} returned {len(column)} rows of {name!r} and {len(ids)} of 'input_ids'. Return as many."
                )
            result.own_width[name] = column
        elif name in batch.table and not goes_with_ids(collator, batch, name) and column is batch[name]:
            result.per_example[name] = column
        elif column.rows.matches(examples):
            result.aligned[name] = column
        else:
            raise _misfit(method, name, column, ids)
    return result


def goes_with_ids(collator: "Collator", batch: Batch, name: str) -> bool:
    """Whether a column of the rows has one entry for each token, and a filler."""
    has_filler = name in (collator.pad_values or ()) or usual_filler(name, 0) is not None
    return has_filler and batch.main == "input_ids" and batch.is_aligned(name)


def passed_on(collator: "Collator", batch: Batch, *used: str) -> dict[str, Value]:
    """The columns that belong to each example as a whole, apart from those that a transform has `used`."""
    return {name: batch[name] for name in batch if name not in used and not goes_with_ids(collator, batch, name)}


def _counted(method: str, name: str, column: object, counts: Collection[int]) -> Array | list[object]:
    if isinstance(column, (np.ndarray, list)) and is_sequence(column) and len(column) in counts:
        return column
    raise ValueError(
        f"{method} returned {reprlib.repr(column)} for {name!r}, but there are {min(counts)} examples. Return one "
        "value for each example or, for one for each token, a Ragged such as ids.like(values)."
    )


def stacked(name: str, column: Value, pad_values: PadValues, ids: Layout | None) -> Array | list[object]:
    """A column with one value for each example, in memory of its own. It is padded only if `pad_values` names it."""
    if isinstance(column, Ragged):
        lengths = column.lengths.tolist()
        if len(set(lengths)) > 1 and name not in pad_values:
            raise unknown_filler(name, lengths)
        column = Layout(name, lengths, max(lengths), False).place(column.values, pad_values.get(name))
        if name not in pad_values:
            return column
    if is_opaque(column):
        return list(column)
    padded = pad_later_axis(name, column, pad_values[name], ids) if name in pad_values else None
    return stack_numbers(name, column, how_to_batch(name)) if padded is None else padded


def _misfit(method: str, name: str, column: Ragged, ids: Ragged) -> ValueError:
    fix = f"Give it one entry for each token, or set own_width = ({name!r},) on the class."
    if len(column) != len(ids):
        return ValueError(f"{method} returned {len(column)} rows of {name!r} and {len(ids)} of 'input_ids'. {fix}")
    row = int((column.lengths != ids.lengths).argmax())
    return bad_length(name, row, column.lengths[row], f"but {method} returned {ids.lengths[row]} 'input_ids'", fix)
