"""Checking what a transform returns, and telling its kinds of columns apart."""

import reprlib
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..backends import Array
from ..columns.batch import Batch, Value
from ..columns.conventions import usual_filler
from ..columns.errors import bad_length, unknown_filler
from ..columns.ragged import Ragged, segments_of
from ..columns.stacking import is_opaque, stack_numbers
from ..columns.values import is_sequence, to_integers

if TYPE_CHECKING:
    from collatekit import Collator


class Returned(NamedTuple):
    aligned: dict[str, Ragged]  # one entry for each token of the ids
    own_width: dict[str, Ragged]
    per_example: dict[str, Array | list[object]]  # in memory of their own


def sort_columns(collator: "Collator", batch: Batch, returned: Mapping[str, Value]) -> Returned:
    method = f"{type(collator).__name__}.transform"
    ids = returned.get("input_ids") if isinstance(returned, Mapping) else None
    if not isinstance(ids, Ragged) or ids.values.ndim != 1:
        found = f"{ids!r:.60} for 'input_ids'" if isinstance(returned, Mapping) else f"{returned!r:.60}"
        raise ValueError(f"{method} returned {found}. Return a dict with a flat Ragged there, as ids.like(values) is.")
    count, examples = len(batch[batch.main]), segments_of(ids)
    if not len(ids) or (batch.packing is not None and len(ids) != count):
        raise ValueError(f"{method} returned {len(ids)} rows of 'input_ids' for {count} examples. Return one for each.")
    if ids.values.dtype != np.int64:
        ids = ids.like(to_integers("input_ids", ids.values, ids.lengths.tolist()))
    result = Returned({"input_ids": ids}, {}, {})
    for name, column in returned.items():
        if name == "input_ids":
            continue
        if not isinstance(column, Ragged):
            result.per_example[name] = _per_example(method, name, column, {count, len(ids)})
        elif name in collator.own_width:
            if len(column) != len(ids):
                raise ValueError(
                    f"{method} returned {len(column)} rows of {name!r} and {len(ids)} of 'input_ids'. Return as many."
                )
            result.own_width[name] = column
        elif name in batch.table and not goes_with_ids(collator, batch, name) and column is batch[name]:
            result.per_example[name] = _stacked(name, column)
        elif segments_of(column).matches(examples):
            result.aligned[name] = column
        else:
            raise _misfit(method, name, column, ids)
    return result


def goes_with_ids(collator: "Collator", batch: Batch, name: str) -> bool:
    """Whether a column of the rows has one entry for each token, and a filler."""
    has_filler = name in (collator.pad_values or ()) or usual_filler(name, 0) is not None
    return has_filler and batch.is_aligned(name)


def _per_example(method: str, name: str, column: object, counts: Collection[int]) -> Array | list[object]:
    if isinstance(column, (np.ndarray, list)) and is_sequence(column) and len(column) in counts:
        return list(column) if isinstance(column, list) and is_opaque(column) else stack_numbers(name, column)
    raise ValueError(
        f"{method} returned {reprlib.repr(column)} for {name!r}, but there are {min(counts)} examples. Return one "
        "value for each example or, for one for each token, a Ragged such as ids.like(values)."
    )


def _stacked(name: str, column: Ragged) -> Array:
    lengths = column.lengths.tolist()
    if len(set(lengths)) > 1:
        raise unknown_filler(name, lengths)
    return column.values.reshape(len(lengths), lengths[0], *column.values.shape[1:]).copy()


def _misfit(method: str, name: str, column: Ragged, ids: Ragged) -> ValueError:
    fix = f"Give it one entry for each token, or set own_width = ({name!r},) on the class."
    if len(column) != len(ids):
        return ValueError(f"{method} returned {len(column)} rows of {name!r} and {len(ids)} of 'input_ids'. {fix}")
    row = int((column.lengths != ids.lengths).argmax())
    return bad_length(name, row, column.lengths[row], f"but {method} returned {ids.lengths[row]} 'input_ids'", fix)
